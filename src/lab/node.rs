//! YAML as a tree with places. Derived structs would stop at a file's first fault, and would
//! forget how a number was written.

use std::fmt;
use std::sync::Arc;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess};
use serde_saphyr::{Location, Spanned};

use super::{Place, Problem};
use crate::yaml;

/// Of a value or a key in memory, beside its text.
const OVERHEAD: u64 = 64;

pub struct Node {
    pub place: Place,
    pub value: Value,
}

impl Node {
    /// About the bytes that it takes once it is read. A map's keys count again for each key below them,
    /// because an attribute's place is kept under its whole path.
    pub fn weight(&self) -> u64 {
        self.weight_below(0)
    }

    fn weight_below(&self, path: u64) -> u64 {
        let entry = |(key, node): &(Name, Node)| {
            let path = path + OVERHEAD + key.text.len() as u64;
            path + node.weight_below(path)
        };
        OVERHEAD
            + match &self.value {
                Value::Null => 0,
                Value::Scalar(text, _) => text.len() as u64,
                Value::List(items) => items.iter().map(Node::weight).sum(),
                Value::Map(entries) => entries.iter().map(entry).sum(),
            }
    }
}

pub enum Value {
    Null,
    /// The text as it is written, and what YAML takes it for.
    Scalar(String, Scalar),
    List(Vec<Node>),
    Map(Vec<(Name, Node)>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scalar {
    Text,
    Quoted,
    Number,
    Bool(bool),
}

/// A key, or a reference to an image, a recipe or a role.
#[derive(Clone)]
pub struct Name {
    pub text: String,
    pub place: Place,
}

pub fn parse(file: &str, bytes: &[u8]) -> Result<Node, Problem> {
    let problem = |error: yaml::Error| {
        let (line, column) = (error.line, error.column);
        Place { file: file.into(), line, column }.problem(error.message)
    };
    let text = yaml::decode(file, bytes).map_err(problem)?;
    let root = yaml::parse_decoded(file, &text).map_err(|mut error| {
        let line = text.lines().nth(error.line - 1).unwrap_or_default();
        if [": {{", "- {{", "[{{", ", {{"].iter().any(|start| line.contains(start)) {
            error.message += "; a value that starts with `{{` needs quotes around it";
        }
        problem(error)
    })?;
    Ok(Document { file: file.into(), text }.node(root))
}

struct Document {
    file: Arc<str>,
    text: String,
}

impl Document {
    fn place(&self, at: Location) -> Place {
        Place { file: self.file.clone(), line: (at.line() as usize).max(1), column: (at.column() as usize).max(1) }
    }

    fn written(&self, at: Location) -> Option<&str> {
        let start = at.span().byte_offset()? as usize;
        self.text.get(start..start + at.span().byte_len()? as usize)
    }

    fn node(&self, raw: Spanned<Raw>) -> Node {
        let written = self.written(raw.defined).unwrap_or_default();
        let value = match raw.value {
            Raw::Null => Value::Null,
            Raw::Typed(kind) => Value::Scalar(written.to_owned(), kind),
            // A block's text may start with a quote too, but then keeps it.
            Raw::Text(text) if written.starts_with(['"', '\'']) && !written.starts_with(&text) => {
                Value::Scalar(text, Scalar::Quoted)
            }
            Raw::Text(text) => Value::Scalar(text, Scalar::Text),
            Raw::List(items) => Value::List(items.into_iter().map(|raw| self.node(raw)).collect()),
            Raw::Map(entries) => {
                let entry = |(key, value): (Spanned<String>, _)| {
                    let place = self.place(key.defined);
                    (Name { text: key.value, place }, self.node(value))
                };
                Value::Map(entries.into_iter().map(entry).collect())
            }
        };
        Node { place: self.place(raw.defined), value }
    }
}

enum Raw {
    Null,
    Typed(Scalar),
    Text(String),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor)
    }
}

struct Visitor;

macro_rules! numbers {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, _: $type) -> Result<Raw, E> {
            Ok(Raw::Typed(Scalar::Number))
        }
    )*};
}

impl<'de> de::Visitor<'de> for Visitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list or a map")
    }

    numbers!(visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Raw, E> {
        Ok(Raw::Typed(Scalar::Bool(value)))
    }

    fn visit_str<E>(self, text: &str) -> Result<Raw, E> {
        Ok(Raw::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Raw, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Raw, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Raw::Map)
    }
}
