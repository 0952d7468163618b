//! The starter lab's example jobs, and the WebDriver endpoint.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::http::Client;
use crate::support::{OUTSIDE, program, run, source, until};
use crate::yard::{Flavour, Yard};

/// With these of the starter lab's files again, and the client beside the server.
fn starter(flavour: Flavour, settings: Value, files: &[&str], more: &str) -> Yard {
    let mut yard = Yard::stopped(flavour, settings, &[]);
    let text =
        |name: &str| fs::read_to_string(source(name)).unwrap() + if name.starts_with("roles/") { more } else { "" };
    let texts: Vec<_> = files.iter().map(|name| text(name)).collect();
    yard.push(&files.iter().copied().zip(texts.iter().map(String::as_str)).collect::<Vec<_>>());
    yard.program = env!("CARGO_BIN_EXE_benchyard").into();
    yard.serve();
    yard
}

/// Each wrapper, a command for it, and why it must refuse.
const REFUSED: [(&str, &str); 10] = [
    ("time-machine 2040-01-01 /sbin/ldconfig -p", "is static"),
    ("printf '#!/usr/bin/env -S /sbin/ldconfig\\n' >s; chmod +x s; time-machine 2040-01-01 ./s", "is static"),
    ("time-machine 2040-01-01 su -c date", "gains privileges"),
    ("time-machine 2040-01-01 env -i date", "only starts another"),
    ("time-machine soonish date", "is not a date"),
    ("inject-fault --call write --file f --nth 2 --error EIO -- sh -c 'echo >f'", "1 write"),
    ("inject-fault --call write --file g --error EIO -- sh -c 'echo >f'", "calls on it: none"),
    ("inject-fault --call write --file f --error EIO -- sh -c '(echo >f); (echo >f)'", "several threads"),
    ("inject-fault --call wirte --file f --error EIO -- true", "wirte"),
    ("inject-fault --call write --file f --error ENOPE -- true", "ENOPE"),
];

on!(each_example_passes_the_right_program_and_fails_the_faulty_one: Podman; also Libvirt);
fn each_example_passes_the_right_program_and_fails_the_faulty_one(flavour: Flavour) {
    let files = [
        "roles/toolbox.yaml",
        "jobs/time-machine.yaml",
        "jobs/full-disk.yaml",
        "jobs/statistics.yaml",
        "jobs/replay.yaml",
    ];
    let yard = starter(flavour, json!({}), &files, "");
    yard.by("start time-machine --follow").exits(0).says("1 test: 1 passed");
    for (job, failures) in [
        ("full-disk", &["test_a_full_disk_leaves_the_old_file"][..]),
        ("statistics", &["were false positives", "test_choices_follow_their_weights"]),
        ("replay", &["/pages: is "]),
    ] {
        yard.by(&format!("start {job} --follow")).exits(0);
        let faulty = yard.by(&format!("start {job} --param program=faulty --follow")).exits(1);
        failures.iter().fold(faulty, |ran, failure| ran.says(failure));
    }
    yard.by("lease toolbox --name b").exits(0);
    for (script, why) in REFUSED {
        yard.sh("b", &format!("cd /tmp; {script}")).exits(125).says(why);
    }
    // Its children have its clock, which runs.
    let travel =
        "time-machine '1999-12-31 23:59:59' sh -c 'until [ $(date +%Y) != 1999 ]; do :; done; date +%F; exit 7'";
    assert_eq!(yard.sh("b", travel).exits(7).out, "2000-01-01\n");
    let waits = "import threading, time; threading.Event().wait(0.01); time.sleep(0.01); print(time.gmtime().tm_year)";
    assert_eq!(yard.sh("b", &format!("timeout 60 time-machine 1999-06-01 python3 -c '{waits}'")).text(), "1999");
}

#[test]
fn selenium_and_playwright_each_get_a_browser_of_their_own() {
    let wheels = format!("--no-index --find-links http://{OUTSIDE}/wheels/ --trusted-host {OUTSIDE}");
    let more = format!(
        "attributes:
  playwright: {{ pip_options: {wheels} }}
  chromium: {{ capabilities: {{ 'goog:chromeOptions': {{ args: [--user-agent=ahead] }} }} }}"
    );
    let mut yard = starter(Flavour::Podman, json!({}), &["roles/chrome.yaml", "jobs/playwright.yaml"], &more);
    let faulty = yard.by("start playwright --param program=faulty --follow --json").exits(1).json();
    let caller = yard.caller(&yard.token());
    let page = caller.send("GET", &format!("/runs/{}", faulty[0]["id"].as_str().unwrap()), None).body;
    let picture =
        page.split("<img src=\"").find_map(|rest| rest.split('"').next().filter(|link| link.ends_with(".png")));
    assert!(caller.send("GET", &format!("/{}", picture.unwrap()), None).body.contains("PNG"));
    yard.by("start playwright --follow").exits(0);

    let token = yard.by("token create selenium").text();
    let url = yard.url.replace("://", &format!("://token:{token}@")) + "/webdriver";
    let said = run(Command::new(program("selenium/bin/python")).arg(source("examples/browsers.py")).arg(&url)).text();
    assert_eq!(said, (0..6).map(|n| format!("['visitor-{n}'] uploaded file {n}")).collect::<Vec<_>>().join("\n"));
    assert_eq!(yard.get("leases"), json!([]));

    let selenium = Client::new(&url);
    let open =
        |wanted: Value| selenium.send("POST", "/session", Some(json!({ "capabilities": { "alwaysMatch": wanted } })));
    assert!(open(json!({ "browserName": "chrone" })).body.contains("did you mean `chrome`"));
    assert!(open(json!({ "browserName": "chrome", "pageLoadStrategy": "odd" })).body.contains("session not created"));
    assert_eq!(yard.get("leases"), json!([]));
    let session_with = |arguments: &[&str]| {
        let opened = open(json!({ "browserName": "chrome", "goog:chromeOptions": { "args": arguments } })).value();
        format!("/session/{}", opened["value"]["sessionId"].as_str().unwrap())
    };
    let user_agent = |client: &Client, session: &str| {
        let script = json!({ "script": "return navigator.userAgent", "args": [] });
        client.send("POST", &format!("{session}/execute/sync"), Some(script))
    };
    let usual = session_with(&[]);
    assert_eq!(user_agent(&selenium, &usual).value()["value"], "ahead");
    selenium.send("DELETE", &usual, None).value();
    let session = session_with(&["--user-agent=own"]);
    let ask = |client: &Client| user_agent(client, &session);
    let other = yard.url.replace("://", &format!("://:{}@", yard.by("token create other").text())) + "/webdriver";
    let strangers =
        [Client::new(&format!("{}/webdriver", yard.url)), Client::new(&other), selenium.with("Origin: null")];
    assert_eq!(strangers.map(|stranger| ask(&stranger).status), [401, 403, 403]);

    yard.kill();
    yard.configure("benchyard.yaml", json!({ "webdriver": { "idle": "8s" } }));
    yard.serve();
    assert_eq!(ask(&selenium).body, r#"{"value":"own"}"#);
    selenium.send("DELETE", &session, None);
    assert!(ask(&selenium).body.contains("invalid session id"));
    assert_eq!(open(json!({ "browserName": "chrome" })).status, 200);
    until("the idle session's end", || yard.get("leases"), |leases| *leases == json!([]));
}
