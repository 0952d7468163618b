//! One exchange, as its endpoint's file has it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    /// How many exchanges it stands for.
    #[serde(default)]
    pub count: u64,
    /// Cases are replayed in this order.
    #[serde(default)]
    pub first_seen: Timestamp,
    pub request: Request,
    pub response: Response,
    /// By hand: the places in the response that must only keep their types, such as `/items/*/id`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub varies: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub method: String,
    pub path: String,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub query: Form,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<Body>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Response {
    pub status: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grpc_status: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<Body>,
}

/// A name that repeats has a list.
pub type Form = Map<String, Value>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Body {
    Json(Value),
    Form(Form),
    Text(String),
    Protobuf {
        message: String,
        fields: Value,
    },
    /// Of a response that is none of those, such as a picture.
    Sha256(String),
}

pub fn read_form(encoded: &[u8]) -> anyhow::Result<Form> {
    let mut form = Form::new();
    for (name, value) in form_urlencoded::parse(encoded) {
        anyhow::ensure!(!name.contains('\u{fffd}') && !value.contains('\u{fffd}'), "its form or query is not UTF-8");
        match form.entry(name).or_insert(Value::Null) {
            Value::Array(values) => values.push(value.into()),
            none @ Value::Null => *none = value.into(),
            one => *one = json!([one.take(), value]),
        }
    }
    Ok(form)
}

pub fn write_form(form: &Form) -> String {
    let mut encoded = form_urlencoded::Serializer::new(String::new());
    for (name, values) in form {
        for value in values.as_array().map_or(std::slice::from_ref(values), Vec::as_slice) {
            encoded.append_pair(name, &value.as_str().map_or_else(|| value.to_string(), String::from));
        }
    }
    encoded.finish()
}

impl Request {
    /// Its path and query.
    pub fn place(&self) -> String {
        if self.query.is_empty() { self.path.clone() } else { format!("{}?{}", self.path, write_form(&self.query)) }
    }
}

/// What is compared of a body.
pub fn tree(body: &Option<Body>) -> Cow<'_, Value> {
    match body {
        None => Cow::Owned(Value::Null),
        Some(Body::Json(fields) | Body::Protobuf { fields, .. }) => Cow::Borrowed(fields),
        Some(Body::Form(form)) => Cow::Owned(form.clone().into()),
        Some(Body::Text(text) | Body::Sha256(text)) => Cow::Owned(text.as_str().into()),
    }
}

pub fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
