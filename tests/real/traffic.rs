//! Recording real services, and replaying against them.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::http::Client;
use crate::notifications::Receiver;
use crate::support::{Ran, Running, run, source, until};
use crate::yard::{Flavour, Yard, benchyard, tiny};

fn python(file: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new("/usr/bin/python3");
    command.arg(source(file)).args(arguments);
    command
}

/// With its URL.
fn serve(command: &mut Command) -> (Running, String) {
    let mut service = Running::start(command);
    let url = format!("http://127.0.0.1:{}", service.line());
    (service, url)
}

fn traffic(dir: &Path, line: &str) -> Command {
    let mut command = Command::new(benchyard());
    command.arg("traffic").args(line.split(' ')).current_dir(dir);
    command
}

/// `visit` gets the proxy's port.
fn record(command: &mut Command, visit: impl FnOnce(&str)) -> Ran {
    let proxy = Running::start(command.args(["--listen", "127.0.0.1:0", "--out", "cases", "--json"]));
    let said = until("the proxy", || proxy.said(), |said| said.ends_with('\n'));
    visit(said.trim().rsplit(':').next().unwrap());
    proxy.signal(Signal::INT);
    proxy.finish().exits(0)
}

fn cases(dir: &Path) -> String {
    fs::read_dir(dir.join("cases")).unwrap().map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect()
}

#[test]
fn a_services_traffic_shrinks_to_cases_that_catch_a_changed_field() {
    let (dir, library) = (tempfile::tempdir().unwrap(), || python("recipes/examples/files/library.py", &["0"]));
    let (dir, (_service, url)) = (dir.path(), serve(&mut library()));
    let visit = |port: &str| _ = run(&mut python("examples/visitors.py", &[port, "1000"])).exits(0);
    let totals = record(&mut traffic(dir, &format!("record --target {url}")), visit).json();
    assert!(totals["exchanges"] == 1000 && totals["endpoints"] == 4 && totals["cases"].as_u64() < Some(40), "{totals}");
    let kept = cases(dir);
    let rare = ["withdrawn", "locked", "there is no book", "\"books\": []", "too long"];
    assert!(rare.iter().all(|shape| kept.contains(shape)) && !kept.contains("hunter2"), "{kept}");

    let replay = |url: &str| run(&mut traffic(dir, &format!("replay cases --target {url} --junit out/report.xml")));
    let (_fresh, url) = serve(&mut library());
    replay(&url).exits(0).says("varies by itself: POST /loans /id");
    let (faulty, url) = serve(library().env("PROGRAM", "faulty"));
    let out = replay(&url).exits(1).out;
    assert!(out.contains("\n  /pages: is ") && !out.contains("/loans"), "{out}");
    let counts =
        run(Command::new(benchyard()).args(["report", "--json"]).arg(dir.join("out/report.xml"))).exits(1).json();
    assert_eq!(counts["total"], totals["cases"]);
    drop(faulty);
    assert!(replay(&url).exits(125).out.contains("the target did not answer"));
}

fn greeter(arguments: &[&str]) -> Command {
    python("tests/real/greeter.py", arguments)
}

fn folder_with_proto() -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let proto = "syntax = 'proto3'; package shop; service Greeter { rpc Greet (Visitor) returns (Greeting); }
        message Visitor { string name = 1; string password = 2; } message Greeting { string text = 1; int32 visits = 2; }";
    fs::write(dir.path().join("shop.proto"), proto).unwrap();
    dir
}

#[test]
fn protobuf_over_plain_http_is_recorded_and_replayed() {
    let dir = folder_with_proto();
    let (dir, (_service, url)) = (dir.path(), serve(&mut greeter(&["http", "Hello"])));
    let types = "--proto shop.proto --message /doors/{id}=shop.Visitor,shop.Greeting";
    let visit = |port: &str| {
        let client = Client::new(&format!("http://127.0.0.1:{port}")).with("Content-Type: application/x-protobuf");
        let answer = client.try_send("POST", "/doors/7", Some("\n\x06reader\x12\x07hunter2".into())).unwrap();
        assert_eq!(answer.body, "\n\x0cHello reader");
    };
    assert_eq!(record(&mut traffic(dir, &format!("record --target {url} {types}")), visit).json()["cases"], 1);
    let kept = cases(dir);
    assert!(kept.contains(r#""text": "Hello reader""#) && !kept.contains("hunter2"), "{kept}");
    let replay = |url: &str| run(&mut traffic(dir, &format!("replay cases --target {url} {types}")));
    assert_eq!(replay(&url).text(), "1 test: 1 passed");
    let (_changed, url) = serve(&mut greeter(&["http", "Hi"]));
    assert!(replay(&url).exits(1).out.contains(r#"/text: is "Hi reader", and was "Hello reader""#));
}

#[test]
fn unary_grpc_is_recorded_and_replayed() {
    let dir = folder_with_proto();
    let (dir, (_service, url)) = (dir.path(), serve(&mut greeter(&["serve", "Hello"])));
    let visit = |port: &str| assert_eq!(run(&mut greeter(&["call", port])).text(), "Hello reader\nNOT_FOUND");
    assert_eq!(
        record(&mut traffic(dir, &format!("record --target {url} --proto shop.proto")), visit).json()["cases"],
        2
    );
    let kept = cases(dir);
    assert!(
        kept.contains("Hello reader") && kept.contains("\"grpc_status\": 5") && !kept.contains("hunter2"),
        "{kept}"
    );
    let replay = |url: &str| run(&mut traffic(dir, &format!("replay cases --target {url} --proto shop.proto")));
    assert_eq!(replay(&url).text(), "2 tests: 2 passed");
    let (_changed, url) = serve(&mut greeter(&["serve", "Hi"]));
    assert!(replay(&url).exits(1).out.contains(r#"/text: is "Hi reader", and was "Hello reader""#));
}

#[test]
fn a_replay_contacts_its_target_alone() {
    let (dir, target, other) = (tempfile::tempdir().unwrap(), Receiver::new(), Receiver::new());
    let place = other.url().replace("http:", "");
    let case = serde_json::json!({ "endpoint": "POST /", "cases": [{
        "request": { "method": "POST", "path": place, "body": { "json": { "password": "<removed>" } } },
        "response": { "status": 307 },
    }] });
    fs::write(dir.path().join("own.JSON"), format!("\u{feff}{case}")).unwrap();
    let line = format!("replay . --target {} --secret password=given --header X-Own:1", target.url());
    let replay = Running::start(
        traffic(dir.path(), &line).env("http_proxy", other.url()).env_remove("no_proxy").env_remove("NO_PROXY"),
    );
    let posted = target.next();
    assert_eq!(posted.headers["x-own"], "1");
    assert_eq!(posted.answer(&format!("307 Moved\r\nLocation: {}", other.url()), "")["password"], "given");
    replay.finish().exits(0);
    assert!(other.is_untouched());
}

#[test]
fn a_service_on_a_bench_is_recorded_and_replayed() {
    let recipe =
        "steps: [{ run: 'mkdir /www; echo one > /www/index.html' }, { service: web, command: httpd -f -p 81 -h /www }]";
    let role = tiny("recipes: web81\nready: wget -qO- 127.0.0.1:81");
    let yard = Yard::start(Flavour::Podman, &[("recipes/web81/recipe.yaml", recipe), ("roles/r.yaml", &role)]);
    yard.by("lease r --name b").exits(0);
    let visit =
        |port: &str| assert_eq!(Client::new(&format!("http://127.0.0.1:{port}")).send("GET", "/", None).body, "one\n");
    let totals: Value =
        record(&mut yard.client(&["traffic", "record", "--bench", "b", "--target", "http://localhost:81"]), visit)
            .json();
    assert_eq!(totals["cases"], 1);
    yard.sh("b", "echo two > /www/index.html").exits(0);
    let out = yard.by("traffic replay cases --bench b --target http://localhost:81").exits(1).out;
    assert!(out.contains(r#"/line 1: is "two", and was "one""#), "{out}");
}
