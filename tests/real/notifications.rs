//! Mail, chat, webhooks, badges and the JUnit export.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::{Value, json};

use crate::smtp::{PASSWORD, Smtp};
use crate::support::{run, until};
use crate::yard::{Flavour, Yard, tiny};

const CHAT_KEY: &str = "the-chats-own-key";

/// Stands for a chat or a webhook's receiver; the test answers each request itself.
pub struct Receiver(TcpListener);

pub struct Posted {
    stream: TcpStream,
    pub headers: BTreeMap<String, String>,
    body: String,
}

impl Receiver {
    pub fn new() -> Receiver {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Receiver(listener)
    }

    pub fn url(&self) -> String {
        format!("http://{}/hooks", self.0.local_addr().unwrap())
    }

    fn webhook(&self) -> Value {
        json!({ "kind": "webhook", "url": self.url(), "secret": { "env": "SERVER_SECRET" } })
    }

    pub fn is_untouched(&self) -> bool {
        self.0.accept().is_err()
    }

    #[track_caller]
    pub fn next(&self) -> Posted {
        let mut reader = BufReader::new(until("a request", || self.0.accept(), Result::is_ok).unwrap().0);
        let lines = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let headers: BTreeMap<String, String> =
            lines.filter_map(|line| line.split_once(": ").map(|(name, value)| (name.into(), value.into()))).collect();
        let mut body = String::new();
        reader.by_ref().take(headers["content-length"].parse().unwrap()).read_to_string(&mut body).unwrap();
        Posted { stream: reader.into_inner(), headers, body }
    }
}

impl Posted {
    pub fn answer(mut self, status_and_headers: &str, body: &str) -> Value {
        write!(self.stream, "HTTP/1.0 {status_and_headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        serde_json::from_str(&self.body).unwrap()
    }

    pub fn accept(self) -> Value {
        self.answer("200 OK", "ok")
    }

    /// With the code that the docs give to receivers.
    fn verified(self) -> Posted {
        let docs = include_str!("../../docs/notifications.md");
        let code = docs.split("```python\n").nth(1).unwrap().split("```").next().unwrap();
        let call = "import json, sys\nheaders, body = json.loads(sys.argv[1]), sys.argv[2].encode()
print(is_genuine(b'hunter2-secret', headers, body), is_genuine(b'hunter2-secret', headers, body + b' '))";
        let script = format!("{code}\n{call}");
        let said = run(Command::new("python3").args(["-c", &script, &json!(self.headers).to_string(), &self.body]));
        assert_eq!(said.text(), "True False");
        self
    }
}

fn await_message(yard: &Yard, holds: impl Fn(&Value) -> bool) -> Value {
    let find = || yard.get("outbox").as_array().unwrap().iter().find(|message| holds(message)).cloned();
    until("a message", find, Option::is_some).unwrap()
}

fn await_empty_outbox(yard: &Yard) {
    let is_empty = |all: &Value| all.as_array().unwrap().iter().all(|message| message["state"] != "waiting");
    until("an empty outbox", || yard.get("outbox"), is_empty);
}

/// A role whose stand-in for apk lists one package.
fn role_with_libssl(version: &str) -> String {
    tiny(&format!("recipes: [listed]\nattributes: {{ libssl: '{version}' }}\npool: {{ warm: 2 }}"))
}

const LISTED: &str = "steps:
  - file: /bin/apk
    content: \"#!/bin/sh\\necho libssl={{ libssl }}\\n\"
    mode: '0755'
";

const PASSING: &str = r#"<testsuite name="cart"><testcase name="adds"/></testsuite>"#;
const FAILING: &str = r#"<testsuite name="cart"><testcase name="adds"/><testcase name="later"><skipped/></testcase>
    <testcase name="größe &lt;!channel&gt;"><failure message="1 != 2&#10;Bcc: other@example.com"/></testcase>
    <testcase name="pays"><error message="no database"/></testcase></testsuite>"#;

#[test]
fn a_failure_and_its_recovery_reach_people_despite_a_crash() {
    let (smtp, hook, chat) = (Smtp::start(), Receiver::new(), Receiver::new());
    let settings = json!({
        "public_url": "https://benchyard.example.com/",
        "public_badges": ["shop"],
        "git": { "./lab": {} },
        "smtp": smtp.settings(),
        "notify": {
            "qa": { "kind": "mail", "to": ["nobody@example.com", "QA <qa@example.com>"] },
            "hook": hook.webhook(),
            "chat": { "kind": "slack", "url": { "file": "chat.url" } },
        },
    });
    let mut yard = Yard::stopped(Flavour::Podman, settings, &[("recipes/listed/recipe.yaml", LISTED)]);
    fs::write(yard.path("chat.url"), format!("{}/{CHAT_KEY}\r\n", chat.url())).unwrap();
    let job = format!(
        "role: r\nmatrix: {{ region: [eu, us] }}\ncheckout: {{ repo: {}, ref: main }}
steps: [{{ run: 'cp results/$BENCHYARD_MATRIX_REGION r.xml' }}]\nresults: [r.xml]
notify: [qa, chat, qa-mial, {{ to: hook, on: [always] }}]",
        yard.path("lab").display()
    );
    yard.push(&[
        ("roles/r.yaml", &role_with_libssl("3.0")),
        ("jobs/shop.yaml", &job),
        ("jobs/private.yaml", "role: r\nsteps: [{ run: 'true' }]"),
        ("results/eu", PASSING),
        ("results/us", PASSING),
    ]);
    yard.serve();
    let badge = |yard: &Yard, word: &str| {
        let (status, svg) = yard.request("GET", "/badges/shop.svg", "", None);
        assert!(status == 200 && svg.contains(&format!("<title>shop: {word}</title>")), "{svg}");
        roxmltree::Document::parse(&svg).unwrap();
    };
    // The webhook's data on the cell eu.
    let start = |yard: &Yard| {
        yard.by("start shop").exits(0);
        let both = [(); 2].map(|()| hook.next().verified().accept()["data"].clone());
        both.into_iter().find(|data| data["matrix"]["region"] == "eu").unwrap()
    };
    badge(&yard, "unknown");
    let [private, unknown] =
        ["private", "none"].map(|job| yard.request("GET", &format!("/badges/{job}.svg"), "", None));
    assert!(private.0 == 404 && private == unknown);
    assert_eq!(yard.request("GET", "/api/v1/jobs/private/badge", &yard.token(), None).0, 200);
    assert!(yard.by("jobs").text().contains("no destination `qa-mial`"));
    let first = start(&yard);
    badge(&yard, "passing");

    let old = yard.pool("r")["version"].clone();
    fs::write(yard.path("lab/results/eu"), FAILING).unwrap();
    yard.git("commit -qam 'Round the sizes'");
    yard.push(&[("roles/r.yaml", &role_with_libssl("3.1"))]);
    let new = until("the new version", || yard.pool("r")["version"].clone(), |new| *new != old);
    fs::write(smtp.path("deferring"), "").unwrap();
    let failed = start(&yard);
    let id = failed["id"].as_str().unwrap();
    assert_eq!(failed["failed_tests"][1], json!({ "suite": "cart", "name": "pays", "message": "no database" }));
    badge(&yard, "failing");

    // The server dies with the mail deferred and the chat's message on its way.
    await_message(&yard, |message| message["error"].as_str().is_some_and(|error| error.contains("451")));
    await_message(&yard, |message| message["state"] == "sent" && message["about"].as_str().unwrap().starts_with(id));
    let unanswered = chat.next();
    yard.kill();
    fs::remove_file(smtp.path("deferring")).unwrap();
    yard.serve();
    let again = chat.next();
    assert_eq!(again.body, unanswered.body);
    assert!(again.accept()["text"].as_str().unwrap().contains("größe &lt;!channel&gt;: 1 != 2"));
    let mail = smtp.mail("shop (region=eu) failed");
    mail.says(&format!("https://benchyard.example.com/runs/{id}\n"))
        .says(&format!("benchyard logs {id}"))
        .says("  cart > größe <!channel>: 1 != 2")
        .says(&format!("Since the last pass, {}:", first["id"].as_str().unwrap()))
        .says(&format!("role r {} -> {}", old.as_str().unwrap(), new.as_str().unwrap()))
        .says("Round the sizes")
        .says("libssl 3.0 -> 3.1");
    assert!(mail.to == ["qa@example.com"] && !mail.headers.contains_key("bcc"), "{mail:?}");

    fs::write(yard.path("export.xml"), yard.by(&format!("junit {id}")).text()).unwrap();
    assert_eq!(yard.by("report --json export.xml").exits(1).json(), yard.get(&format!("runs/{id}"))["tests"]);
    let count = "import sys, junitparser\nxml = junitparser.JUnitXml.fromfile(sys.argv[1])
for _ in 'declared', 'counted':\n print(xml.tests, xml.failures, xml.errors, xml.skipped); xml.update_statistics()";
    assert_eq!(
        run(Command::new("/usr/bin/python3").args(["-c", count]).arg(yard.path("export.xml"))).text(),
        "4 1 1 1\n4 1 1 1"
    );

    // That an old commit still passes is no news of the branch.
    yard.by(&format!("rerun {}", first["id"].as_str().unwrap())).exits(0);
    let repeated = &hook.next().accept()["data"];
    assert_eq!((&repeated["state"], &repeated["recovered"]), (&json!("passed"), &json!(false)));
    badge(&yard, "failing");
    yard.by(&format!("approve {id}")).exits(1).says("needs no approval");

    yard.push(&[("results/eu", PASSING)]);
    assert_eq!(start(&yard)["recovered"], true);
    assert!(chat.next().accept()["text"].as_str().unwrap().contains("passes again"));
    smtp.mail("shop (region=eu) passes again");
    badge(&yard, "passing");
    await_empty_outbox(&yard);
    assert_eq!(smtp.mails().len(), 2, "only the failure and the recovery");
    let undelivered = yard.by("outbox --undelivered").text();
    assert!(undelivered.contains("no destination `qa-mial`") && undelivered.contains("no such user"), "{undelivered}");
}

#[test]
fn a_destination_can_be_tried_and_a_silent_one_holds_up_no_other() {
    let (smtp, silent, chat) = (Smtp::with("implicit"), Receiver::new(), Receiver::new());
    let settings = json!({
        "smtp": smtp.settings(),
        "notify": {
            "qa": { "kind": "mail", "to": ["qa@example.com"] },
            "silent": silent.webhook(),
            "chat": { "kind": "mattermost", "url": { "file": "chat.url" } },
        },
    });
    let mut yard = Yard::with(Flavour::Podman, settings, &[]);
    fs::write(yard.path("chat.url"), format!("{}/{CHAT_KEY}", chat.url())).unwrap();
    let waiting = yard.background("outbox test silent");
    let unanswered = silent.next();
    yard.by("outbox test qa").exits(0);
    smtp.mail("A test message");
    assert_eq!(unanswered.accept()["type"], "test");
    waiting.finish().exits(0);
    yard.by("outbox test qb").exits(1).says("no destination `qb`");
    let user = yard.by("token create user").text();
    assert_eq!(yard.request("GET", "/api/v1/outbox", &user, None).0, 403);
    assert_eq!(yard.request("POST", "/api/v1/destinations/qa/test", &user, None).0, 403);

    let trying = yard.background("outbox test chat --json");
    chat.next().answer("429 Too Many Requests\r\nRetry-After: 3600", "");
    let throttled = trying.finish().exits(1).says("429").json()[0].clone();
    let at = |key: &str| throttled[key].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
    assert!(at("retry_at") - at("created_at") >= 3600, "{throttled}");
    let trying = yard.background(&format!("outbox retry {}", throttled["id"]));
    chat.next().answer("404 Not Found", &format!("Cannot POST /hooks/{CHAT_KEY}"));
    trying.finish().exits(1).says("failed: it answered 404 Not Found: Cannot POST /hooks/***");

    fs::write(smtp.path("password"), "a-wrong-password").unwrap();
    let refused = yard.by("outbox test qa --json").exits(1).says("check `smtp.username` and `smtp.password`").json();
    fs::write(smtp.path("password"), PASSWORD).unwrap();
    yard.by(&format!("outbox retry {}", refused[0]["id"])).exits(0);

    // A server that offers no TLS, and one whose CA is unknown, get no login.
    let mut logs = String::new();
    for (other, cause) in [(Smtp::with("plain"), "STARTTLS"), (Smtp::start(), "`smtp.ca`")] {
        logs += &yard.server_log();
        yard.stop();
        let mut settings: Value = serde_json::from_slice(&fs::read(yard.path("benchyard.yaml")).unwrap()).unwrap();
        settings["smtp"] = other.settings();
        settings["smtp"]["ca"] = json!(smtp.path("ca.pem"));
        fs::write(yard.path("benchyard.yaml"), settings.to_string()).unwrap();
        yard.serve();
        yard.by("outbox test qa").exits(1).says(cause);
        assert!(smtp.path("login-tried").exists() && !other.path("login-tried").exists());
    }
    for secret in [CHAT_KEY, PASSWORD, "hunter2"] {
        assert!(!logs.contains(secret), "{logs}");
        run(Command::new("grep").args(["-r", secret]).arg(yard.path("data"))).exits(1);
    }
}

#[test]
fn a_broken_role_change_is_mailed_once_to_its_committer() {
    let smtp = Smtp::start();
    let role = tiny("recipes: [base2]\npool: { warm: 1 }");
    let files = [
        ("recipes/base2/recipe.yaml", "steps: [{ run: 'true' }]"),
        ("roles/a.yaml", &role),
        ("roles/b.yaml", &tiny("recipes: [base2]")),
    ];
    let mut yard = Yard::stopped(Flavour::Podman, json!({ "smtp": smtp.settings() }), &files);
    let commit = |yard: &Yard, committer: &str, recipe: &str| {
        fs::write(yard.path("lab/recipes/base2/recipe.yaml"), recipe).unwrap();
        yard.git(&format!("-c user.email={committer} commit -qam 'Tidy up'"));
        yard.git("rev-parse --short=12 HEAD")
    };
    // The server first sees it under somebody else's commit.
    let invalid = commit(&yard, "first@example.com", "steps: [{ rnu: 'true' }]");
    yard.push(&[("README.md", "unrelated")]);
    yard.serve();
    smtp.mail(&format!("{invalid} broke roles a, b")).says("Tidy up").says("recipes/base2/recipe.yaml:1");

    let failing = commit(&yard, "second@example.com", "steps: [{ run: 'echo out of luck; false' }]");
    smtp.mail(&format!("{failing} broke role a")).says("out of luck").says("benchyard logs a");
    await_empty_outbox(&yard);
    yard.kill();
    yard.serve();
    // Another role fails for the same commit, and then one more change shows that all this has been looked at.
    yard.by("lease b").exits(1);
    let last = commit(&yard, "third@example.com", "steps: 7");
    smtp.mail(&last);
    let told: Vec<_> = smtp.mails().into_iter().flat_map(|mail| mail.to).collect();
    assert_eq!(told, ["first@example.com", "second@example.com", "third@example.com"]);
}
