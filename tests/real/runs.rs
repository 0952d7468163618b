//! `benchyard run`, and promise 6: whose failure it was.

use std::fs;

use serde_json::json;

use crate::support::run;
use crate::yard::{Flavour, Yard, tiny};

const PASSING: &str = r#"<testsuite name="s"><testcase name="good"/></testsuite>"#;
const FAILING: &str = r#"<testsuite name="s"><testcase name="good"/><testcase name="bad"><failure message="1 != 2"/>
    <system-out>[[ATTACHMENT|../shots/bad [1].png]] [[ATTACHMENT|/etc/passwd]]</system-out></testcase></testsuite>"#;

fn start(flavour: Flavour, settings: serde_json::Value) -> Yard {
    let yard = Yard::with(flavour, settings, &[("roles/r.yaml", &tiny("pool: { warm: 2 }"))]);
    for (name, content) in [
        ("passing", PASSING),
        ("failing", FAILING),
        ("cut", &PASSING[..40]),
        ("empty", "<testsuites/>"),
        ("old/r.xml", PASSING),
        ("shots/bad [1].png", "png"),
    ] {
        let path = yard.path("job").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    yard
}

on!(promise_6_the_verdict_says_whose_failure_it_was: Podman; also Libvirt);
fn promise_6_the_verdict_says_whose_failure_it_was(flavour: Flavour) {
    let yard = start(flavour, json!({}));
    for (options, script, state, status, reason) in [
        ("--results '*.xml'", "cp passing r.xml", "passed", 0, "1 passed"),
        ("--results '*.xml'", "cp failing r.xml", "failed", 1, "FAILED s > bad: 1 != 2"),
        ("--results '*.xml'", "cp passing r.xml; exit 7", "failed", 7, "exited with status 7"),
        ("--results '*.xml'", "kill -9 $$", "failed", 137, "no result file matches"),
        (
            "--results '*.xml' --timeout 1s",
            "cp passing r.xml; sleep 600",
            "failed",
            124,
            "(1 test: 1 passed): the command timed out",
        ),
        ("--results '*.xml'", "true", "errored", 125, "no result file matches `*.xml`"),
        ("--results '*.xml' --results '*.tap'", "cp passing r.xml", "errored", 125, "no result file matches `*.tap`"),
        ("--results '*.xml'", "cp passing a.xml; cp cut r.xml", "errored", 125, "cannot read the result file r.xml"),
        ("--results '*.xml'", "cp empty r.xml", "errored", 125, "hold no test"),
        ("--results 'old/*.xml'", "chmod -R a+w .", "errored", 125, "old/r.xml was there before the command started"),
        ("--results 'old/*.xml'", "cp passing old/r.xml", "passed", 0, "1 passed"),
        ("--results '*.xml'", "cp passing /tmp/r; ln -s /tmp/r r.xml", "errored", 125, "leaves the working folder"),
    ] {
        let ran =
            yard.by(&format!("run r --json --upload job {options} -- sh -c '{script}'")).exits(status).says(reason);
        assert_eq!(ran.json()["state"], state, "{script}");
    }
    yard.by("run r -- no-such-program").exits(127).says("no-such-program: command not found");

    let mut doomed = yard.background("run r -- sh -c 'echo started; sleep 600'");
    doomed.line();
    yard.kill_machine(yard.get("runs")[0]["bench"]["id"].as_str().unwrap());
    doomed.finish().exits(125).says("errored").says("its machine has stopped");
    yard.warm("r", 2);
    yard.assert_no_leak(2);
}

on!(results_log_and_artifacts_are_stored: Podman; also Libvirt);
fn results_log_and_artifacts_are_stored(flavour: Flavour) {
    let mut yard = start(flavour, json!({}));
    let script = "mkdir -p reports out/deep; cp failing reports/r.xml; echo data > out/deep/a.log; ln -s /etc/passwd out/link; echo said; echo complained >&2";
    let ran = yard.by(&format!("run r --json --upload job --results reports/*.xml --artifacts out --download got --link https://ci.example.com/1 -- sh -c '{script}'"));
    let ran = ran
        .exits(1)
        .says("out/link was not collected: it leaves the working folder")
        .says("attachment /etc/passwd was not collected");
    let id = ran.json()["id"].as_str().unwrap().to_owned();
    assert_eq!(fs::read_to_string(yard.path("got/out/deep/a.log")).unwrap(), "data\n");

    std::os::unix::fs::symlink(yard.path("job"), yard.path("got/link")).unwrap();
    yard.by("run r --artifacts '**' --download got -- sh -c 'mkdir .git link; touch .git/config link/planted'")
        .exits(0)
        .says("was not downloaded");
    assert!(!yard.path("got/.git").exists() && !yard.path("job/planted").exists());

    yard.kill();
    yard.serve();
    let files: Vec<_> =
        yard.get(&format!("runs/{id}/files")).as_array().unwrap().iter().map(|file| file["path"].clone()).collect();
    assert_eq!(files, ["attachments/shots/bad [1].png", "out/deep/a.log", "reports/r.xml"]);
    let tests = yard.get(&format!("runs/{id}/tests"));
    assert_eq!((&tests[0]["name"], &tests[0]["outcome"]), (&json!("good"), &json!("passed")));
    assert_eq!(
        (&tests[1]["message"], &tests[1]["attachments"]),
        (&json!("1 != 2"), &json!(["attachments/shots/bad [1].png"]))
    );
    assert_eq!(yard.by(&format!("logs {id}")).says("complained").text(), "said");
    let listed = yard.by("runs --json").json()[1].clone();
    assert_eq!(listed["tests"], json!({ "total": 2, "passed": 1, "failed": 1, "errored": 0, "skipped": 0 }));
    assert_eq!((&listed["job"], &listed["link"]), (&json!(null), &json!("https://ci.example.com/1")));
    assert!(yard.get(&format!("runs/{id}/environment"))["image_digest"].as_str().unwrap().starts_with("sha256:"));
}

on!(arguments_output_and_secrets_pass_as_they_should: Podman; also Libvirt);
fn arguments_output_and_secrets_pass_as_they_should(flavour: Flavour) {
    let yard = start(flavour, json!({}));
    let words = ["a b", "", "$HOME", "'\"", "*", "--json", "line\nbreak"];
    let ran = run(yard.client(&["run", "r", "--", "printf", "<%s>"]).args(words)).exits(0);
    assert_eq!(ran.out, words.map(|word| format!("<{word}>")).concat());

    let bytes: Vec<u8> = (0..300_000u32).map(|number| (number * 7 % 256) as u8).collect();
    fs::write(yard.path("job/binary"), &bytes).unwrap();
    fs::write(yard.path("job/.env"), "KEY=1").unwrap();
    let ran = yard
        .by("run r --upload job -- sh -ec 'test ! -e .env; cat binary; echo apart >&2'")
        .exits(0)
        .says("leaving out .env")
        .says("apart");
    assert!(ran.bytes == bytes);

    let script = "echo $PLAIN $KEY; printf open-; sleep 0.2; echo sesame; echo $KEY >&2";
    let ran = run(yard
        .client(&["run", "r", "--env", "PLAIN=seen", "--secret-env", "KEY", "--", "sh", "-c", script])
        .env("KEY", "open-sesame"));
    assert_eq!(ran.says("***").text(), "seen ***\n***");
    let leaky = r#"printf "1..1\nnot ok - sent $KEY\n" > r.tap"#;
    yard.by(&format!("run r --secret-env KEY=open-sesame --results r.tap -- sh -c '{leaky}'"))
        .exits(1)
        .says("FAILED sent ***");
    run(std::process::Command::new("grep").args(["-r", "open-sesame"]).arg(yard.path("data"))).exits(1);

    // Stages share a lease and its folder, and none is judged by another's results.
    yard.by("lease r --name stages").exits(0);
    yard.by("run --lease stages --upload job --results r.xml -- cp passing r.xml").exits(0);
    yard.by("run r --lease stages --results r.xml -- test -e r.xml").exits(125).says("was there before");
    yard.sh("stages", "test -e passing").exits(0);
}

#[test]
fn floods_end_at_the_stated_limits() {
    let yard = start(
        Flavour::Podman,
        json!({ "runs": { "max_log": "1MiB", "max_upload": "64KiB", "max_artifacts": "64KiB" } }),
    );
    yard.by("run r -- yes").exits(125).says("runs.max_log");
    yard.by("run r --artifacts '*' -- sh -c 'head -c 100000 /dev/zero > big; echo > small'")
        .exits(0)
        .says("big was not collected")
        .says("runs.max_artifacts");
    fs::write(yard.path("job/big"), vec![0; 20 << 20]).unwrap();
    yard.by("run r --upload job -- true").exits(125).says("runs.max_upload");
    assert_eq!(fs::read_dir(yard.path("data/pending")).unwrap().count(), 0);
    yard.by("run r -- true").exits(0);
}
