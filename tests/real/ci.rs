//! The examples in `docs/ci.md`.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::support::{Running, run};
use crate::yard::{Flavour, Yard, benchyard, tiny};

/// The first code block under a heading.
fn example(heading: &str) -> &'static str {
    let section = include_str!("../../docs/ci.md").split_once(&format!("## {heading}\n")).unwrap().1;
    section.split("```").nth(1).unwrap().split_once('\n').unwrap().1
}

#[test]
fn a_runner_needs_only_curl() {
    let yard = Yard::start(Flavour::Podman, &[("roles/web.yaml", &tiny("pool: { warm: 1 }"))]);
    let (checkout, tools) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let start = |script: &str, tests: &str| {
        fs::write(checkout.path().join("run-tests"), tests).unwrap();
        let mut sh = Command::new("sh");
        sh.args(["-ec", script]).env("BENCHYARD_URL", &yard.url).env("BENCHYARD_TOKEN", yard.token());
        Running::start(sh.env("TMPDIR", tools.path()).current_dir(&checkout))
    };
    let report = |inside: &str| {
        format!("echo testing; echo '<testsuite><testcase name=\"t\">{inside}</testcase></testsuite>' >junit.xml")
    };
    let curl = example("curl alone");
    assert_eq!(start(curl, &report("")).finish().text(), "testing");
    start(curl, &report("<failure/>")).finish().exits(1);
    assert!(fs::read_to_string(checkout.path().join("junit.xml")).unwrap().contains("<failure/>"));
    let mut cancelled = start(curl, "echo begun; sleep 1000");
    assert_eq!(cancelled.line(), "begun");
    cancelled.signal(Signal::TERM);
    cancelled.finish().exits(143);
    assert_eq!(yard.get("runs")[0]["state"], "cancelled");

    let (status, refusal) = yard.request("GET", "/api/v1/client", &yard.token(), None);
    assert!(status == 404 && refusal.contains("beside its program"), "{refusal}");
    run(Command::new("cp").arg(env!("CARGO_BIN_EXE_benchyard-client")).arg(benchyard().parent().unwrap())).exits(0);
    start(example("The client"), &report("")).finish().exits(0).says("1 passed");
    assert!(!fs::read_to_string(checkout.path().join("junit.xml")).unwrap().contains("<failure/>"));
    let client = tools.path().join("benchyard");
    run(Command::new(&client).arg("serve")).exits(1).says("client-only");
    let dynamic = run(Command::new("readelf").arg("--dynamic").arg(&client)).text();
    let needed: Vec<_> = dynamic.lines().filter(|line| line.contains("(NEEDED)")).collect();
    let is_basic = |line: &&str| ["[libc.", "[libm.", "[libgcc_s.", "[ld-linux"].iter().any(|name| line.contains(name));
    assert!(!needed.is_empty() && needed.iter().all(is_basic), "{needed:#?}");
}
