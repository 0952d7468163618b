//! The API as a program sees it.

use serde_json::{Value, json};

use crate::yard::{Flavour, Yard, tiny};

#[test]
fn every_route_is_described_and_refuses_in_one_shape() {
    let yard = Yard::start(Flavour::Podman, &[]);
    assert_eq!(yard.request("GET", "/healthz", "", None).0, 200);
    let text = yard.request("GET", "/api/v1/openapi.json", "", None).1;
    let document: Value = serde_json::from_str(&text).unwrap();
    for name in text.split("\"#/components/schemas/").skip(1).map(|rest| rest.split('"').next().unwrap()) {
        assert!(document["components"]["schemas"][name].is_object(), "{name} is used and not described");
    }
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.len() > 20);
    for (path, operations) in paths {
        for (method, operation) in operations.as_object().unwrap() {
            for parameter in
                operation["parameters"].as_array().into_iter().flatten().filter(|one| one["name"] != "Idempotency-Key")
            {
                let in_path = path.contains(&format!("{{{}}}", parameter["name"].as_str().unwrap()));
                assert_eq!(parameter["in"], if in_path { "path" } else { "query" }, "{path}: {parameter}");
            }
            let (method, path) = (method.to_uppercase(), path.replace(['{', '}'], ""));
            let (status, body) = yard.request(&method, &path, &yard.token(), Some("{"));
            assert!(!body.contains("as JSON") || operation["requestBody"].is_object(), "{method} {path} reads a body");
            let answer: Value = serde_json::from_str(&body).unwrap();
            assert!(
                status < 300 || (400..500).contains(&status) && answer["error"].is_string(),
                "{method} {path}: {status} {body}"
            );
        }
    }
}

#[test]
fn a_run_needs_only_http() {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny(""))]);
    let call =
        |method, path: &str, body: Option<&str>| yard.request(method, &format!("/api/v1/{path}"), &yard.token(), body);
    let (status, run) = call(
        "POST",
        "runs",
        Some(
            &json!({ "role": "r", "command": ["sh", "-c", "echo '<b>hi'; echo a > a"], "artifacts": ["a"] })
                .to_string(),
        ),
    );
    assert_eq!(status, 201);
    let id = serde_json::from_str::<Value>(&run).unwrap()["id"].as_str().unwrap().to_owned();
    assert_eq!(call("GET", &format!("runs/{id}/log?follow=true"), None), (200, "<b>hi\n".into()));
    assert_eq!(yard.get(&format!("runs/{id}"))["state"], "passed");
    assert_eq!(call("GET", &format!("runs/{id}/file?path=a"), None), (200, "a\n".into()));
    for path in ["../log", "../../../admin.token", "/etc/passwd"] {
        let (status, body) = call("GET", &format!("runs/{id}/file?path={path}"), None);
        assert!(status == 422 && body.contains("leaves the run's folder"), "{body}");
    }
    let (status, body) = call("POST", "leases", Some(r#"{"roles": ["r"], "tll": "1h"}"#));
    assert!(status == 422 && body.contains("unknown field `tll`"), "{body}");
    assert!(call("POST", "leases", Some(r#"[["r"]]"#)).1.contains("expected a JSON object"));
    assert_eq!(call("POST", "runs", Some(&" ".repeat((2 << 20) + 1))).0, 413);
}

#[test]
fn a_simulated_provider_serves_a_large_pool_and_says_that_it_runs_nothing() {
    let providers = json!({ "providers": { "pretend": { "kind": "simulated" } } });
    let yard = Yard::with(Flavour::Podman, providers, &[("roles/r.yaml", &tiny("pool: { warm: 100 }"))]);
    yard.warm("r", 100);
    yard.by("run r -- false").exits(1);
    assert!(yard.provider("pretend")["notices"][0].as_str().unwrap().contains("runs nothing"));
}
