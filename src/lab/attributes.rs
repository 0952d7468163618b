//! Attributes: reading them without changing them, and merging them.

use std::collections::HashMap;

use serde_json::{Number, Value as Json};

use super::Place;
use super::fields::Field;
use super::node::{Node, Scalar, Value};

pub type Attributes = serde_json::Map<String, Json>;

/// What one file sets.
#[derive(Default)]
pub struct Layer {
    pub values: Attributes,
    /// Of each key, by the keys that lead to it.
    pub places: HashMap<Vec<String>, Place>,
    pub weight: u64,
}

pub fn read(field: Field<'_>) -> Option<Layer> {
    let mut layer = Layer { weight: field.node.weight(), ..Layer::default() };
    for (place, Field { key, node, report }) in field.open_map()?.iter() {
        if matches!(key, "facts" | "secrets") {
            let message = format!("`{key}` is reserved for Benchyard's own; rename this attribute");
            report.add(place.problem(message));
        }
        layer.values.insert(key.to_owned(), json(node));
    }
    note_places(field.node, &[], &mut layer.places);
    Some(layer)
}

fn note_places(node: &Node, above: &[String], places: &mut HashMap<Vec<String>, Place>) {
    let Value::Map(entries) = &node.value else { return };
    for (key, inner) in entries {
        let path = [above, std::slice::from_ref(&key.text)].concat();
        note_places(inner, &path, places);
        places.insert(path, key.place.clone());
    }
}

pub fn json(node: &Node) -> Json {
    match &node.value {
        Value::Null => Json::Null,
        Value::Scalar(_, Scalar::Bool(value)) => Json::Bool(*value),
        Value::Scalar(text, Scalar::Number) => faithful_number(text).map_or_else(|| text.as_str().into(), Json::Number),
        Value::Scalar(text, _) => text.as_str().into(),
        Value::List(items) => items.iter().map(json).collect(),
        Value::Map(entries) => entries.iter().map(|(key, node)| (key.text.clone(), json(node))).collect(),
    }
}

/// A number only if a template prints it as it was written: `1.10` and `0644` stay text.
fn faithful_number(text: &str) -> Option<Number> {
    let number: Number = text.parse().ok()?;
    let printed = minijinja::Value::from(minijinja::value::Serde(&number)).to_string();
    (printed == text).then_some(number)
}

/// Maps merge deeply; anything else is replaced.
pub fn merge(base: &mut Attributes, over: &Attributes) {
    for (key, value) in over {
        match (base.get_mut(key), value) {
            (Some(Json::Object(base)), Json::Object(over)) => merge(base, over),
            _ => drop(base.insert(key.clone(), value.clone())),
        }
    }
}

/// Follows a dotted path as far as it goes. Returns the number of keys found, and the last value.
pub fn follow<'a>(attributes: &'a Attributes, path: &str) -> (usize, Option<&'a Json>) {
    let mut reached = (0, None);
    let mut map = Some(attributes);
    for key in path.split('.') {
        let Some(value) = map.and_then(|map| map.get(key)) else {
            break;
        };
        reached = (reached.0 + 1, Some(value));
        map = value.as_object();
    }
    reached
}
