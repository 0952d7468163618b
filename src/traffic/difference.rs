//! Where two responses differ. Pure.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;

use serde_json::{Map, Value};

use super::case::{Body, Response, kind, tree};
use super::endpoint::is_id;
use super::redact::REMOVED;

#[derive(Debug, PartialEq)]
enum Sort {
    /// A value that varies must still keep its type.
    Type,
    Value,
    Generated,
}

#[derive(Debug, PartialEq)]
pub struct Difference {
    /// Such as `/items/0/id`.
    place: String,
    /// The same with `*` for each index, and with `?` after a key that only one side has.
    pattern: String,
    sort: Sort,
    words: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", if self.place.is_empty() { "the body" } else { &self.place }, self.words)
    }
}

impl Difference {
    pub fn varies(&self, patterns: &BTreeSet<String>) -> bool {
        self.sort != Sort::Type && patterns.contains(&self.pattern)
    }

    /// Nothing at or below an ignored place counts.
    pub fn is_ignored(&self, ignored: &[String]) -> bool {
        ignored.iter().any(|above| {
            let mut words = self.place.split('/');
            above.split('/').all(|wanted| words.next().is_some_and(|word| wanted == word || wanted == "*"))
        })
    }
}

/// An id, a UUID or a time.
fn looks_generated(pattern: &str, expected: &Value, found: &Value) -> bool {
    let alike = |(one, other): (&str, &str)| one.len() >= 16 && one.len() == other.len() && is_id(one) && is_id(other);
    pattern.ends_with("/id") || expected.as_str().zip(found.as_str()).is_some_and(alike)
}

fn walk(expected: &Value, found: &Value, place: &str, pattern: &str, all: &mut Vec<Difference>) {
    let mut differs = |place: &str, pattern: &str, sort, words| {
        all.push(Difference { place: place.into(), pattern: pattern.into(), sort, words });
    };
    let shown = |value: &Value| format!("{:.200}", value.to_string());
    let could_be_secret = |value: &Value| value.is_number() || value.as_str().is_some_and(|text| !text.is_empty());
    match (expected, found) {
        _ if expected == found => {}
        _ if (expected == REMOVED || found == REMOVED) && could_be_secret(expected) && could_be_secret(found) => {}
        (Value::Object(expected), Value::Object(found)) => {
            let below = |above: &str, key: &str| format!("{above}/{}", key.replace('~', "~0").replace('/', "~1"));
            for (one, other, words) in [(expected, found, "missing, and was"), (found, expected, "new, with")] {
                for (key, value) in one.iter().filter(|(key, _)| !other.contains_key(*key)) {
                    let presence = below(pattern, if is_id(key) { "*" } else { key }) + "?";
                    differs(&below(place, key), &presence, Sort::Value, format!("{words} {}", shown(value)));
                }
            }
            for (key, (expected, found)) in
                expected.iter().filter_map(|(key, value)| Some((key, (value, found.get(key)?))))
            {
                walk(expected, found, &below(place, key), &below(pattern, key), all);
            }
        }
        (Value::Array(expected), Value::Array(found)) => {
            if expected.len() != found.len() {
                differs(place, pattern, Sort::Value, format!("has {} items, and had {}", found.len(), expected.len()));
            }
            for (index, (expected, found)) in expected.iter().zip(found).enumerate() {
                walk(expected, found, &format!("{place}/{index}"), &format!("{pattern}/*"), all);
            }
        }
        // 1 and 1.0 are one number in JSON.
        (Value::Number(one), Value::Number(other))
            if one.is_f64() != other.is_f64() && one.as_f64() == other.as_f64() => {}
        _ => {
            let sort = match () {
                () if kind(expected) != kind(found) => Sort::Type,
                () if looks_generated(pattern, expected, found) => Sort::Generated,
                () => Sort::Value,
            };
            differs(place, pattern, sort, format!("is {}, and was {}", shown(found), shown(expected)));
        }
    }
}

/// Text goes by its lines, so that one which varies doesn't hide the others.
fn compared(body: &Option<Body>) -> Cow<'_, Value> {
    let Some(Body::Text(text)) = body else { return tree(body) };
    let lines: Map<_, _> =
        (1..).zip(text.lines()).map(|(number, line)| (format!("line {number}"), line.into())).collect();
    Cow::Owned(lines.into())
}

fn status(response: &Response) -> String {
    response
        .grpc_status
        .iter()
        .fold(response.status.to_string(), |http, grpc| format!("{http} with gRPC status {grpc}"))
}

pub fn differences(expected: &Response, found: &Response) -> Vec<Difference> {
    let mut all = Vec::new();
    if status(expected) != status(found) {
        let words = format!("is {}, and was {}", status(found), status(expected));
        all.push(Difference { place: "the status".into(), pattern: String::new(), sort: Sort::Type, words });
    }
    walk(&compared(&expected.body), &compared(&found.body), "", "", &mut all);
    all
}

/// The places in which two answers to one request differ.
pub fn varying(one: &Response, other: &Response) -> BTreeSet<String> {
    let all = if status(one) == status(other) { differences(one, other) } else { Vec::new() };
    all.into_iter().filter(|difference| difference.sort != Sort::Type).map(|difference| difference.pattern).collect()
}

/// Those of the places that differ in which both look generated, for when there is no second answer to go by.
pub fn generated(expected: &Response, found: &Response) -> BTreeSet<String> {
    let all = differences(expected, found).into_iter();
    all.filter(|difference| difference.sort == Sort::Generated).map(|difference| difference.pattern).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_differs_between_two_answers_is_excused_and_only_for_its_type() {
        let answer = |body| Response { status: 200, grpc_status: None, body: Some(Body::Json(body)) };
        let recorded =
            answer(json!({ "at": 1, "id": "a", "gone": 0, "key": REMOVED, "rows": [{ "id": 1, "price": 5.0 }] }));
        let first = answer(json!({ "at": "2", "id": "b", "key": "k", "rows": [{ "id": 2, "price": 6 }, 0] }));
        let second = answer(json!({ "at": "3", "id": "c", "key": "k", "rows": [{ "id": 3, "price": 6 }, 0] }));
        let (mut found, varies) = (differences(&recorded, &first), varying(&first, &second));
        found.retain(|difference| !difference.varies(&varies));
        assert_eq!(
            found.iter().map(ToString::to_string).collect::<Vec<_>>(),
            [
                "/gone: missing, and was 0",
                "/at: is \"2\", and was 1",
                "/rows: has 2 items, and had 1",
                "/rows/0/price: is 6, and was 5.0"
            ]
        );
        assert_eq!(
            found.iter().filter(|difference| difference.is_ignored(&["/rows/*".into(), "/go".into()])).count(),
            1
        );
    }

    #[test]
    fn neither_an_optional_key_nor_a_removed_value_hides_a_loss() {
        let answer = |body| Response { status: 200, grpc_status: None, body: Some(Body::Json(body)) };
        let (recorded, first) =
            (answer(json!({ "price": 5, "token": REMOVED })), answer(json!({ "token": null, "cached": true })));
        let (mut found, varies) = (differences(&recorded, &first), varying(&first, &answer(json!({ "token": null }))));
        found.retain(|difference| !difference.varies(&varies));
        assert_eq!(found.iter().map(|difference| &*difference.place).collect::<Vec<_>>(), ["/price", "/token"]);
    }
}
