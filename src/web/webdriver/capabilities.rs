//! What a client asks of a new session. Pure.

use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
struct Wish {
    capabilities: Choices,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Choices {
    always_match: Map<String, Value>,
    first_match: Vec<Map<String, Value>>,
}

/// The role of the first choice that names one, and the rest of that choice.
pub fn choose(wish: &[u8], is_role: impl Fn(&str) -> bool) -> Result<(String, Value), String> {
    let Wish { capabilities } =
        serde_json::from_slice(wish).map_err(|error| format!("this asks for no W3C session: {error}"))?;
    let Choices { always_match, first_match } = capabilities;
    let mut named = Vec::new();
    for mut choice in first_match.into_iter().chain([Map::new()]) {
        choice.extend(always_match.clone());
        // The driver knows its browser under a name of its own.
        if let Some(Value::String(name)) = choice.remove("browserName") {
            named.push((name.to_ascii_lowercase(), choice.into()));
        }
    }
    // If none is a role, leasing the first says which there are.
    let chosen = named.iter().position(|(name, _)| is_role(name)).unwrap_or(0);
    named.into_iter().nth(chosen).ok_or("`browserName` must name a role".into())
}

/// Whether a session that was opened with `had` has all that is `wanted`.
pub fn covers(had: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Null => true,
        // Selenium's own are only for its grid.
        Value::Object(fields) => fields.iter().all(|(key, value)| key.starts_with("se:") || covers(&had[key], value)),
        Value::Array(items) => items.iter().all(|item| had.as_array().is_some_and(|own| own.contains(item))),
        _ => had == wanted,
    }
}

/// They are on the bench's loopback, and a client would try its own.
pub fn hide_addresses(capabilities: &mut Value) {
    if let Value::Object(fields) = capabilities {
        fields.retain(|key, _| key != "webSocketUrl" && !key.ends_with("debuggerAddress"));
        fields.values_mut().for_each(hide_addresses);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_choice_that_is_a_role_counts() {
        let wish = json!({ "capabilities": {
            "alwaysMatch": { "a": 1 },
            "firstMatch": [{ "browserName": "firefox" }, { "browserName": "Chrome", "b": 2 }],
        } });
        let chosen = choose(wish.to_string().as_bytes(), |name| name == "chrome");
        assert_eq!(chosen, Ok(("chrome".into(), json!({ "a": 1, "b": 2 }))));
        assert!(choose(br#"{"capabilities": {}}"#, |_| true).unwrap_err().contains("browserName"));
    }

    #[test]
    fn a_prepared_session_serves_only_who_asks_for_no_more() {
        let had =
            json!({ "pageLoadStrategy": "normal", "goog:chromeOptions": { "args": ["--headless", "--no-sandbox"] } });
        for (wanted, serves) in [
            (json!({ "pageLoadStrategy": "normal", "browserVersion": null, "se:name": "a" }), true),
            (json!({ "goog:chromeOptions": { "args": ["--headless"], "extensions": [] } }), true),
            (json!({ "goog:chromeOptions": { "args": ["--lang=de"] } }), false),
            (json!({ "goog:chromeOptions": { "prefs": { "a": 1 } } }), false),
            (json!({ "pageLoadStrategy": "eager" }), false),
            (json!({ "acceptInsecureCerts": true }), false),
        ] {
            assert_eq!(covers(&had, &wanted), serves, "{wanted}");
        }
    }
}
