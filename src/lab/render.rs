//! Renders templates and evaluates conditions.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, LazyLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior, Value};

use super::attributes::Attributes;
use super::reads::{self, MAX_CHAIN, Scan};
use super::{Condition, Facts, Place, Problem, Role, Template, apart};
use crate::yaml;

const FUEL: u64 = 1_000_000;
const MAX_OUTPUT: usize = 16 << 20;

/// The shell's `${#x}` would open a Jinja comment. The engine sees a stand-in of the same length.
const SHELL_LENGTH: &str = "${#";
const STAND_IN: &str = "$\0#";

static ENGINE: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut engine = Environment::new();
    let syntax = SyntaxConfig::builder().keep_trailing_newline(true).build();
    engine.set_syntax(syntax.expect("the default delimiters are valid"));
    engine.set_undefined_behavior(UndefinedBehavior::Strict);
    engine.set_auto_escape_callback(|_| AutoEscape::None);
    engine.set_fuel(Some(FUEL));
    engine.set_recursion_limit(100);
    // Only in this mode do errors name what is undefined.
    engine.set_debug(true);
    // It prints every attribute, including those that a version leaves out.
    engine.remove_global("debug");
    engine.set_formatter(|out, _, value| Ok(out.write_str(&text(value)?)?));
    engine.add_filter("string", |value: &Value| defined(value).and_then(text));
    engine.add_filter("quote", quote);
    // The built-in one turns an undefined value into empty text, even in strict mode.
    for name in ["e", "escape"] {
        engine.add_filter(name, |state: &mut minijinja::State, value: &Value| {
            minijinja::filters::escape(state, defined(value)?)
        });
    }
    engine
});

fn defined(value: &Value) -> Result<&Value, Error> {
    if value.is_undefined() {
        // The engine's own error knows the value's name; ours would not.
        value.get_attr("")?;
    }
    Ok(value)
}

/// The engine would print Python's `True` and `None`, which no configuration file wants.
fn text(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::None => {
            let detail = "the value is null; set the attribute, or write \"\" for empty text";
            Err(Error::new(ErrorKind::InvalidOperation, detail))
        }
        _ => Ok(value.to_string()),
    }
}

/// One word for sh, or one for each item of a list.
fn quote(value: &Value) -> Result<String, Error> {
    let word = |value: &Value| {
        let text = text(defined(value)?)?.replace(STAND_IN, SHELL_LENGTH);
        let quoted = shlex::try_quote(&text).map(Cow::into_owned);
        quoted.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    };
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let words: Result<Vec<_>, _> = value.try_iter()?.map(|item| word(&item)).collect();
            Ok(words?.join(" "))
        }
        _ => word(value),
    }
}

/// What templates see: a role's attributes, `facts` and `secrets`.
#[derive(Clone)]
pub struct Scope {
    shared: Arc<BTreeMap<String, Value>>,
    context: Value,
}

impl Scope {
    pub fn new(role: &Role, facts: &Facts) -> Self {
        Self::of(&role.attributes, facts)
    }

    pub(super) fn of(attributes: &Attributes, facts: &Facts) -> Self {
        let mut shared: BTreeMap<_, _> =
            attributes.iter().map(|(key, value)| (key.clone(), Value::from(Serde(value)))).collect();
        shared.insert("facts".to_owned(), Serde(facts).into());
        let bare = Self { shared: Arc::new(shared), context: Value::UNDEFINED };
        bare.with_secrets(&BTreeMap::new())
    }

    /// The same scope, with exactly these secrets.
    pub fn with_secrets(&self, secrets: &BTreeMap<String, String>) -> Self {
        let mut context = BTreeMap::clone(&self.shared);
        context.insert("secrets".to_owned(), Serde(secrets).into());
        Self { shared: self.shared.clone(), context: context.into() }
    }

    pub fn render(&self, template: &Template) -> Result<String, Problem> {
        self.try_render(template).map_err(|error| problem(template, &error))
    }

    pub fn holds(&self, condition: &Condition) -> Result<bool, Problem> {
        self.try_holds(condition).map_err(|error| problem(&condition.0, &error))
    }

    pub(super) fn try_render(&self, template: &Template) -> Result<String, Error> {
        if is_plain(&template.source) {
            return Ok(template.source.clone());
        }
        match apart::render(&template.source, &self.context)? {
            Some(text) => Ok(text),
            None => render(&template.source, self.context.clone()),
        }
    }

    pub(super) fn try_holds(&self, Condition(template): &Condition) -> Result<bool, Error> {
        let value = ENGINE.compile_expression(&template.source)?.eval(self.context.clone())?;
        if value.is_undefined() {
            let detail = format!("`{}` is undefined", template.source.trim());
            return Err(Error::new(ErrorKind::UndefinedError, detail));
        }
        if let Some(word @ ("no" | "off" | "false")) = value.as_str() {
            let detail = format!("the text `{word}` would count as true; write a bare `false`");
            return Err(Error::new(ErrorKind::InvalidOperation, detail));
        }
        Ok(value.is_true())
    }
}

pub(super) fn render(source: &str, context: Value) -> Result<String, Error> {
    let (source, mut output) = (source.replace(SHELL_LENGTH, STAND_IN), Output(Vec::new()));
    ENGINE.template_from_str(&source)?.render_captured_to(context, &mut output)?;
    Ok(String::from_utf8_lossy(&output.0).replace(STAND_IN, SHELL_LENGTH))
}

struct Output(Vec<u8>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether the text has no Jinja in it, as most strings of most steps don't.
pub fn is_plain(source: &str) -> bool {
    !["{{", "{%", "{#"].iter().any(|open| source.contains(open))
}

fn check_chains(template: &Template, scan: &Scan<'_>) -> Result<(), Problem> {
    let Some(offset) = scan.too_long else {
        return Ok(());
    };
    let message = format!("over {MAX_CHAIN} operators or `elif`s follow each other; split them up");
    Err(place_in(template, offset).problem(message))
}

pub fn check_template(template: &Template) -> Result<(), Problem> {
    if is_plain(&template.source) {
        return Ok(());
    }
    check_chains(template, &reads::scan_template(&template.source))?;
    let source = template.source.replace(SHELL_LENGTH, STAND_IN);
    ENGINE.template_from_str(&source).map(drop).map_err(|error| {
        let mut problem = problem(template, &error);
        problem.message += "; put literal braces between `{% raw %}` and `{% endraw %}`";
        problem
    })
}

pub fn check_condition(Condition(template): &Condition) -> Result<(), Problem> {
    if template.source.trim_start().starts_with("{{") {
        return Err(template.place.problem("`when` is an expression already; remove `{{` and `}}`"));
    }
    check_chains(template, &reads::scan_expression(&template.source))?;
    ENGINE.compile_expression(&template.source).map(drop).map_err(|error| {
        let mut problem = problem(template, &error);
        problem.message += "; `when` takes a Jinja expression, and `only_if` a command";
        problem
    })
}

/// The place of a byte of the template. The lines of a YAML block all start in one column.
pub fn place_in(template: &Template, offset: usize) -> Place {
    let (lines, columns) = yaml::extent(template.source.get(..offset).unwrap_or_default());
    let Place { file, line, column } = template.place.clone();
    Place { file, line: line + lines, column: column + columns }
}

pub fn problem(template: &Template, error: &Error) -> Problem {
    let message = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "the template takes too long; shorten its loops".to_owned(),
        (ErrorKind::WriteFailure, _) => "the result is larger than 16MiB; shorten it".to_owned(),
        (ErrorKind::TemplateNotFound, _) => "a template can't load another; join them".to_owned(),
        (ErrorKind::UndefinedError | ErrorKind::EvalBlock, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    place_in(template, error.range().map_or(0, |range| range.start)).problem(message)
}
