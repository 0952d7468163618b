//! Flaky tests: finding them, their quarantine and their bugs.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::commits::Work;
use crate::gitea::Gitea;
use crate::pages::tester;
use crate::support::{run, until};
use crate::yard::{Flavour, Yard, tiny};

/// The server in the test's folder counts, so that a test fails just one time in five.
const SUITE: &str = r#"
import os, urllib.request
def test_adds(): pass
def test_pays(): assert not os.path.exists("regression"), "the total is wrong"
def test_ships_in_time(): assert urllib.request.urlopen(os.environ["DICE"]).read() != b"5", "@qa too late"
def test_ships_in_time_abroad(): pass
"#;
const DICE: &str = "
import http.server, itertools, sys
throws = itertools.cycle(b'12345')
class Dice(http.server.BaseHTTPRequestHandler):
    def do_GET(self): self.wfile.write(b'HTTP/1.0 200 OK\\r\\n\\r\\n%c' % next(throws))
server = http.server.HTTPServer((sys.argv[1], 0), Dice)
print(server.server_port, flush=True)
server.serve_forever()
";
const FLAKY: &str = "test_shop::test_ships_in_time";

#[test]
fn a_flaky_test_is_quarantined_until_its_bug_is_closed_and_a_regression_still_fails() {
    let (gitea, host) = (Gitea::start(), crate::support::HOST);
    let mut dice = crate::support::Running::start(Command::new("python3").args(["-c", DICE, host]));
    let (url, dice) = (format!("http://{}", gitea.address), format!("{host}:{}", dice.line()));
    let (work, key) = (Work::new(gitea.dir.path().join("work")), gitea.dir.path().join("token"));
    gitea.call("qa", "user/repos", Some(json!({ "name": "shop", "default_branch": "main" })));
    let token = gitea.call(
        "qa",
        "users/qa/tokens",
        Some(json!({ "name": "ci", "scopes": ["write:repository", "write:issue"] })),
    );
    fs::write(&key, token["sha1"].as_str().unwrap()).unwrap();
    fs::write(work.0.join("test_shop.py"), SUITE).unwrap();
    let push = |change: &str| {
        work.sh(&format!(
            "{change}; git add -A; git commit -qm change; git push -q {} main",
            gitea.url("qa", "qa/shop.git")
        ))
    };
    push("true");
    let settings = json!({
        "here": { "allow": [dice] },
        "forges": { "corp": { "kind": "gitea", "url": url, "token": { "file": key } } },
    });
    let job = |more: &str| {
        format!(
            "role: python\ncheckout: {{ repo: '{url}/qa/shop.git', ref: main }}\nenv: {{ DICE: 'http://{dice}' }}
steps: [run: pytest --junitxml r.xml, run: echo went on]\nresults: [r.xml]
level: L1\nlevels: {{ L2: '*::test_ships*' }}\nquarantine: {{ poll: 1s }}\n{more}"
        )
    };
    let yard = Yard::with(Flavour::Podman, settings, &[("jobs/shop.yaml", &job("rolling: { times: 4 }"))]);
    let bug = || gitea.call("qa", "repos/qa/shop/issues?state=all", None);
    let await_filed = || until("a bug", || yard.get("quarantines"), |open| open[0]["bug"] == 1)[0].clone();
    let start = || yard.by("start shop --follow --json");
    // Throws the dice until its next is the bad one.
    let doom = || while run(Command::new("curl").args(["-s", &dice])).text() != "4" {};

    let first = start().exits(0).json()[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(await_filed()["name"], FLAKY);
    let (title, body) = (bug()[0]["title"].clone(), bug()[0]["body"].as_str().unwrap().to_owned());
    assert_eq!(title, format!("Flaky test: `{FLAKY}`"));
    assert!(body.contains("@qa too late") && body.contains(&work.sh("git rev-parse HEAD")), "{body}");
    assert_eq!(yard.get(&format!("runs/{first}/repeats"))["runs"]["of"], 4);
    assert_eq!(yard.get("runs").as_array().unwrap().len(), 1, "repeats are not listed");
    yard.push(&[("jobs/shop.yaml", &job(""))]);

    doom();
    let excused = start().exits(0).says("quarantine").says("went on").json()[0].clone();
    assert!(excused["tests"]["failed"] == 1 && excused["quarantined"].as_array().unwrap().len() == 1, "{excused}");
    let by_hand = |flags: &str| {
        doom();
        let upload = work.0.display();
        yard.by(&format!(
            "run python --upload {upload} --env DICE=http://{dice} --results r.xml {flags} --junitxml r.xml"
        ))
    };
    by_hand("-- pytest").exits(0).says(FLAKY);
    by_hand("-- pytest -x").exits(1).says("seem to have stopped");
    fs::write(work.0.join("skipper.py"), yard.by("quarantine export shop --format pytest").text()).unwrap();
    by_hand("--no-quarantine -- python3 -m pytest -p skipper").exits(0).says("3 passed, 1 skipped");

    push("touch regression");
    doom();
    let failed = start().exits(1).says("the total is wrong").json()[0]["id"].as_str().unwrap().to_owned();
    push("rm regression");
    start().exits(0);
    let report = || yard.by("reliability shop --json").json();
    let report = until("the last review", report, |report| report["total"]["runs"]["runs"] == 4);
    let (total, offenders) = (&report["total"], report["offenders"].as_array().unwrap());
    assert!(
        offenders.len() == 1 && total["rolling"]["clean"] == 3 && total["levels"]["L2"]["failed"] == 2,
        "{report:#}"
    );

    let close = format!(
        "curl -fsS -X PATCH {} --json '{{\"state\": \"closed\"}}'",
        gitea.url("qa", "api/v1/repos/qa/shop/issues/1")
    );
    work.sh(&close);
    until("the test's return", || yard.get("quarantines"), |open| *open == json!([]));
    doom();
    start().exits(1).says("too late");
    await_filed();
    assert!(
        bug().as_array().unwrap().len() == 1 && bug()[0]["state"] == "open" && bug()[0]["comments"] == 1,
        "{}",
        bug()
    );

    let history = yard.by("history test_ships_in_time --job shop --json").json();
    let newest = &history["executions"][0];
    assert!(
        newest["flaky"] == true && newest["level"] == "L2" && newest["commit"] == work.sh("git rev-parse HEAD"),
        "{history:#}"
    );
    assert_eq!(history["executions"].as_array().unwrap().len(), 9);

    let browser = tester(&yard, "ann");
    browser.open(&format!("runs/{failed}"));
    browser.sees("#failures", "quarantined");
    browser.open(&format!("runs/{first}"));
    browser.sees("#repeats", "1 of 4, 25.0%");
    browser.click("Tests");
    browser.sees("#trends", "75%");
    browser.examine("tests");
    browser.click_in("*[@id='offenders']", FLAKY);
    browser.confirm("Lift");
    browser.sees("#quarantines", "lifted by ann");
    browser.examine("test");
    browser.fill("Reason", "again <b>");
    browser.click("Quarantine in shop");
    browser.sees("#quarantines", "again <b> (ann)");
}

/// Each test of `$1` passes, fails (`!`) or passes on retry (`?`).
const REPORT: &str = r#"
{ echo '<testsuite>'; for test in $1; do
  case $test in !*) inner='<failure/>' ;; \?*) inner='<flakyFailure/>' ;; *) inner= ;; esac
  echo "<testcase classname='s' name='${test#[!a-z]}'>$inner</testcase>"
done; echo '</testsuite>'; } > "${2:-r.xml}"
"#;

#[test]
fn a_quarantine_excuses_nothing_but_its_own_tests_failures() {
    let job = "role: r\nparameters: { one: 'true', two: 'true' }\nresults: ['*.xml']\nquarantine: { max: 2 }
steps: [run: eval \"$BENCHYARD_PARAM_ONE\", run: eval \"$BENCHYARD_PARAM_TWO\"]";
    let recipe = "steps: [{ file: /bin/report, source: report, mode: '0755' }]";
    let yard = Yard::start(
        Flavour::Podman,
        &[
            ("recipes/report/recipe.yaml", recipe),
            ("recipes/report/files/report", &format!("#!/bin/sh\nset -f{REPORT}")),
            ("roles/r.yaml", &tiny("recipes: report\npool: { warm: 1 }")),
            ("jobs/j.yaml", job),
        ],
    );
    let start = |one: &str, two: &str| {
        run(&mut yard.client(&[
            "start",
            "j",
            "--follow",
            "--json",
            "-p",
            &format!("one={one}"),
            "-p",
            &format!("two={two}"),
        ]))
    };
    let first: Value = start("report '?a b c d'", "true").exits(0).json();
    until("a quarantine for the retry", || yard.get("quarantines"), |open| open[0]["name"] == "s::a");
    for (one, two, status) in [
        ("report '!a b c d'; exit 1", "true", 0),
        ("report '!a !b c d'; exit 1", "true", 1),
        ("report '!a !b c d'", "true", 1),
        ("report '!a b c d'; exit 2", "true", 2),
        ("report '!a b c d'; kill -SEGV $$", "true", 139),
        ("report '!a b c d'; echo '<cut' > other.xml; exit 1", "true", 1),
        ("report '!a b c d'; exit 1", "exit 1", 1),
        ("report '!a b c d'; exit 1", "rm r.xml", 125),
        ("report 'b c d'", "report '!a b' two.xml; exit 1", 0),
    ] {
        assert_eq!(start(one, two).status, status, "{one}, then {two}");
    }
    yard.by("run r --results r.xml -- report '!a b c'").exits(0);
    yard.by("run r --results r.xml --no-quarantine -- report '!a b c'").exits(1);
    yard.by("run r --results r.xml -- report '!a of another project'").exits(1);

    yard.by("quarantine add j s::b --reason slow").exits(0);
    yard.by("quarantine add j s::c --reason slow").exits(1).says("quarantine.max");
    yard.by("quarantine lift j s::a").exits(0);
    assert_eq!(yard.by("quarantine export j").text(), "s::b");
    let repeated = yard.by(&format!("repeat {} --times 2", first[0]["id"].as_str().unwrap())).text();
    assert!(repeated.contains("0 of 2, 0.0% (0.0% to 65.8%)"), "{repeated}");
}

#[test]
fn a_rolling_run_gives_its_bench_to_whoever_waits() {
    let job = "role: r\nsteps: [run: GATE]\nrolling: true";
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("pool: { max: 1 }")), ("jobs/j.yaml", job)]);
    let first = yard.by("start j").text();
    yard.gate.hold().pass();
    let _rolling = yard.gate.hold();
    yard.by("run r --priority low -- true").exits(0);
    let repeats = yard.get(&format!("runs?repeats_of={first}&state=cancelled"));
    assert_eq!(repeats[0]["reason"], "a rolling run gives way to others");
    yard.gate.hold();
}
