//! How different two exchanges of one endpoint are. Headers don't count. Pure.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::case::{Case, kind, tree};
use super::endpoint::is_id;

/// What a level counts for, against the one above it.
const DEEPER: f64 = 0.5;
const RESPONSE: f64 = 0.75;
/// So that a comparison takes the same time for any size.
const MAX_CHARACTERS: usize = 64;
const MAX_ITEMS: usize = 8;

/// A map's keys may be ids.
fn key(written: &str) -> &str {
    if is_id(written) { "{id}" } else { written }
}

/// A list has those of its items.
fn top_keys(value: &Value) -> BTreeSet<&str> {
    let objects =
        value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_object);
    objects.flat_map(Map::keys).map(|written| key(written)).collect()
}

/// Cases of different shapes are different, whatever their values.
pub fn shape(Case { request, response, .. }: &Case) -> String {
    let (asked, answered, query) =
        (tree(&request.body), tree(&response.body), request.query.keys().map(|name| key(name)));
    let bodies = [&asked, &answered].map(|body| (kind(body), top_keys(body)));
    format!("{} {:?} {:?} {bodies:?}", response.status, response.grpc_status, query.collect::<BTreeSet<_>>())
}

/// Each place and its type, as in `/items/*/id number`.
pub fn places(value: &Value, path: &mut String, found: &mut impl FnMut(&str)) {
    let length = path.len();
    path.extend([" ", kind(value)]);
    found(path);
    let mut below = |word: &str, inner: &Value| {
        path.truncate(length);
        path.extend(["/", word]);
        places(inner, path, found);
    };
    match value {
        Value::Array(items) => items.iter().for_each(|item| below("*", item)),
        Value::Object(fields) => fields.iter().for_each(|(name, inner)| below(key(name), inner)),
        _ => {}
    }
    path.truncate(length);
}

/// Levenshtein's, as a share of the longer. Of long texts, only the start of what differs is compared.
fn between_texts(one: &str, other: &str) -> f64 {
    let (mut one, mut other, longer) = (one.as_bytes(), other.as_bytes(), one.len().max(other.len()));
    while let (Some((first, rest)), Some((same, others))) = (one.split_first(), other.split_first())
        && first == same
    {
        (one, other) = (rest, others);
    }
    while let (Some((last, rest)), Some((same, others))) = (one.split_last(), other.split_last())
        && last == same
    {
        (one, other) = (rest, others);
    }
    let differing = one.len().max(other.len());
    let [one, other] = [one, other].map(|text| text[..text.len().min(MAX_CHARACTERS)].to_vec());
    let edits = strsim::generic_levenshtein(&one, &other) as f64;
    edits / differing.clamp(1, MAX_CHARACTERS) as f64 * differing as f64 / longer.max(1) as f64
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0u32), |(sum, count), value| (sum + value, count + 1));
    sum / f64::from(count.max(1))
}

fn between_maps(one: &Map<String, Value>, other: &Map<String, Value>) -> f64 {
    let weighed = |(key, value): (&String, &Value)| match other.get(key) {
        Some(same) if kind(same) == kind(value) && (value.is_object() || value.is_array()) => {
            DEEPER * between(value, same)
        }
        Some(same) => between(value, same),
        None => 1.0,
    };
    mean(one.iter().map(weighed).chain(other.keys().filter(|key| !one.contains_key(*key)).map(|_| 1.0)))
}

/// From 0 to 1.
fn between(one: &Value, other: &Value) -> f64 {
    let apart =
        |one: f64, other: f64| ((one - other).abs() / one.abs().max(other.abs()).max(f64::MIN_POSITIVE)).min(1.0);
    match (one, other) {
        (Value::String(one), Value::String(other)) => between_texts(one, other),
        (Value::Object(one), Value::Object(other)) => between_maps(one, other),
        (Value::Array(one), Value::Array(other)) => {
            let lengths = apart(one.len() as f64, other.len() as f64);
            lengths
                + (1.0 - lengths) * mean(one.iter().zip(other).take(MAX_ITEMS).map(|(one, other)| between(one, other)))
        }
        _ => one.as_f64().zip(other.as_f64()).map_or(f64::from(one != other), |(one, other)| apart(one, other)),
    }
}

/// From 0 to 1, for cases of one shape.
pub fn distance(one: &Case, other: &Case) -> f64 {
    let (asked, again) = (&one.request, &other.request);
    let request = [
        between_texts(&asked.path, &again.path),
        between_maps(&asked.query, &again.query),
        between(&tree(&asked.body), &tree(&again.body)),
    ];
    let response = between(&tree(&one.response.body), &tree(&other.response.body));
    RESPONSE * response + (1.0 - RESPONSE) * request.into_iter().fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn strings_go_by_levenshtein_and_deeper_levels_count_less() {
        assert!((between_texts("kitten", "sitting") - 3.0 / 7.0).abs() < 1e-9);
        assert!(between_texts(&format!("{0}a{0}", "x".repeat(500)), &format!("{0}b{0}", "x".repeat(500))) < 0.001);
        let nested = |depth, text: &str| (0..depth).fold(json!(text), |inner, _| json!({ "a": inner }));
        assert_eq!([1, 2, 3].map(|depth| between(&nested(depth, "x"), &nested(depth, "y"))), [1.0, 0.5, 0.25]);
    }
}
