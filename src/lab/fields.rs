//! Reads typed values from nodes. A fault is noted and reading goes on, so one run finds many.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use super::node::{Name, Node, Scalar, Value};
use super::{Address, Condition, Place, Problem, Template, render};
use crate::units::Span;
use crate::yaml;

const MAX_PROBLEMS: usize = 100;

/// The problems of one image, recipe or role.
#[derive(Default)]
pub struct Report(RefCell<Vec<Problem>>);

impl Report {
    pub fn add(&self, problem: Problem) {
        let mut all = self.0.borrow_mut();
        match all.len() {
            ..MAX_PROBLEMS => all.push(problem),
            MAX_PROBLEMS => all.push(problem.place.problem("further problems are left out; mend the others first")),
            _ => {}
        }
    }

    /// Whether further problems would be left out.
    pub fn is_full(&self) -> bool {
        self.0.borrow().len() > MAX_PROBLEMS
    }

    pub fn into_problems(self) -> Vec<Problem> {
        self.0.into_inner()
    }

    pub fn root<'a>(&'a self, key: &'a str, node: &'a Node) -> Field<'a> {
        Field { key, node, report: self }
    }
}

/// A value and its key. Whenever a method returns `None`, it has reported why.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub key: &'a str,
    pub node: &'a Node,
    pub report: &'a Report,
}

impl<'a> Field<'a> {
    pub fn complain(self, message: impl Into<String>) {
        self.report.add(self.node.place.problem(message));
    }

    pub fn refuse<T>(self, message: impl Into<String>) -> Option<T> {
        self.complain(message);
        None
    }

    fn expected<T>(self, what: &str) -> Option<T> {
        let found = match &self.node.value {
            Value::Null => "nothing".to_owned(),
            Value::Scalar(text, Scalar::Quoted) => format!("the quoted text `{text:.40}`"),
            Value::Scalar(text, _) => format!("`{text:.40}`"),
            Value::List(_) if what == "text" => "a list; quote a value that starts with `[`".into(),
            Value::Map(_) if what == "text" => "a map; quote a value with `: ` or `{`".into(),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "a map".to_owned(),
        };
        self.refuse(format!("`{}` takes {what}, but here is {found}", self.key))
    }

    pub fn is_map(self) -> bool {
        matches!(self.node.value, Value::Map(_))
    }

    pub fn scalar(self) -> Option<&'a str> {
        match &self.node.value {
            Value::Scalar(text, _) => Some(text),
            _ => None,
        }
    }

    pub fn is_word(self, word: &str) -> bool {
        self.scalar().is_some_and(|text| text.eq_ignore_ascii_case(word))
    }

    pub fn text(self) -> Option<&'a str> {
        self.scalar().or_else(|| self.expected("text"))
    }

    /// Text that passes `test`; `what` says in words which does.
    pub fn text_that(self, test: impl Fn(&str) -> bool, what: &str) -> Option<&'a str> {
        let text = self.text()?;
        if !test(text) {
            return self.refuse(format!("`{text}` is not {what}"));
        }
        Some(text)
    }

    /// The value that goes with the word that is written; `what` is the words' kind.
    pub fn one_of<T: Copy>(self, what: &str, known: &[(&str, T)]) -> Option<T> {
        let (text, words): (_, Vec<_>) = (self.text()?, known.iter().map(|(word, _)| *word).collect());
        let found = known.iter().find(|(word, _)| *word == text).map(|(_, value)| *value);
        found.or_else(|| self.refuse(yaml::unknown(what, text, &words)))
    }

    pub fn address(self) -> Option<Address> {
        Address::parse(self.text()?).map_err(|why| self.complain(format!("`{}` can't be used: {why}", self.key))).ok()
    }

    pub fn name(self) -> Option<Name> {
        let text = self.text()?.to_owned();
        Some(Name { text, place: self.node.place.clone() })
    }

    pub fn boolean(self) -> Option<bool> {
        match self.node.value {
            Value::Scalar(_, Scalar::Bool(value)) => Some(value),
            _ => self.expected("`true` or `false`"),
        }
    }

    pub fn number(self, range: RangeInclusive<u32>) -> Option<u32> {
        if let Value::Scalar(text, _) = &self.node.value
            && let Ok(number) = text.parse()
            && range.contains(&number)
        {
            return Some(number);
        }
        let (least, most) = range.into_inner();
        self.expected(&format!("a whole number from {least} to {most}"))
    }

    pub fn at_least<T: FromStr<Err: Display> + Display + Ord>(self, least: T) -> Option<T> {
        match self.text()?.parse() {
            Ok(value) if value >= least => Some(value),
            Ok(_) => self.expected(&format!("at least {least}")),
            Err(error) => self.refuse(error.to_string()),
        }
    }

    pub fn duration(self) -> Option<Duration> {
        Some(self.at_least(Span(Duration::from_millis(1)))?.0)
    }

    fn unchecked_template(self) -> Option<Template> {
        let mut place = self.node.place.clone();
        place.column += usize::from(matches!(self.node.value, Value::Scalar(_, Scalar::Quoted)));
        Some(Template { source: self.text()?.to_owned(), place })
    }

    /// A template that may be empty.
    pub fn content(self) -> Option<Template> {
        let template = self.unchecked_template()?;
        let checked = render::check_template(&template);
        checked.map_err(|problem| self.report.add(problem)).ok()?;
        Some(template)
    }

    pub fn template(self) -> Option<Template> {
        if self.text()?.trim().is_empty() {
            return self.refuse(format!("`{}` is empty; give it a value", self.key));
        }
        self.content()
    }

    pub fn condition(self) -> Option<Condition> {
        let condition = Condition(self.unchecked_template()?);
        let checked = render::check_condition(&condition);
        checked.map_err(|problem| self.report.add(problem)).ok()?;
        Some(condition)
    }

    /// The items of a list. A lone value is a list of one.
    pub fn items(self) -> impl Iterator<Item = Field<'a>> {
        let nodes = match &self.node.value {
            Value::List(nodes) => nodes.as_slice(),
            Value::Null => &[],
            _ => std::slice::from_ref(self.node),
        };
        nodes.iter().map(move |node| Field { node, ..self })
    }

    /// A map with any keys.
    pub fn open_map(self) -> Option<Fields<'a>> {
        let entries = match &self.node.value {
            Value::Map(entries) => entries.as_slice(),
            Value::Null => &[],
            _ => return self.expected("a map of `key: value`"),
        };
        Some(Fields { whole: self, entries, misspelt: false })
    }

    pub fn map(self, known: &[&str]) -> Option<Fields<'a>> {
        let mut fields = self.open_map()?;
        for (key, _) in fields.entries {
            if !known.contains(&key.text.as_str()) {
                let message = yaml::unknown("key", &key.text, known);
                fields.misspelt = true;
                self.report.add(key.place.problem(message));
            }
        }
        Some(fields)
    }
}

#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub whole: Field<'a>,
    entries: &'a [(Name, Node)],
    /// Whether a key was unknown.
    pub misspelt: bool,
}

impl<'a> Fields<'a> {
    /// Each value, after the place of its key.
    pub fn iter(self) -> impl Iterator<Item = (&'a Place, Field<'a>)> {
        let report = self.whole.report;
        let entries = self.entries.iter();
        entries.map(move |(key, node)| (&key.place, report.root(&key.text, node)))
    }

    pub fn get(self, key: &str) -> Option<Field<'a>> {
        self.iter().map(|(_, field)| field).find(|field| field.key == key)
    }

    pub fn has(self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn read<T>(self, key: &str, read: impl FnOnce(Field<'a>) -> Option<T>) -> Option<T> {
        self.get(key).and_then(read)
    }

    pub fn list<T>(self, key: &str, read: impl FnMut(Field<'a>) -> Option<T>) -> Vec<T> {
        let items = self.get(key).into_iter().flat_map(Field::items);
        items.filter_map(read).collect()
    }

    /// Reports that a key is missing, unless an unknown one, already reported, may be it.
    pub fn lacks<T>(self, message: &str) -> Option<T> {
        if !self.misspelt {
            self.whole.complain(message);
        }
        None
    }
}
