//! A run's test files, split over benches.

use std::fs;

use serde_json::{Value, json};

use crate::jobs::finished;
use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

/// Runs each file, and reports it as pytest does: by a class, and with no `file`. `took` is only reported.
const RUNNER: &str = r#"
test "$(cat "$BENCHYARD_SHARD_FILES")" = "$(printf '%s\n' "$@")" || exit 9
echo "shard $BENCHYARD_SHARD/$BENCHYARD_SHARDS" | tee out
for file; do
    took=1 more=
    . "./$file"
    echo "<testcase classname='$(echo "${file%.py}" | tr / .)' name='t' time='$took'>$more</testcase>" >> cases
done
echo "<testsuite name='pytest'>$(cat cases)</testsuite>" > r.xml
"#;

const RUN: &str = "run r --json --upload job --results r.xml --artifacts out";

fn write_tests(yard: &Yard, tests: &[(&str, &str)]) {
    _ = fs::remove_dir_all(yard.path("job"));
    fs::create_dir_all(yard.path("job/t")).unwrap();
    fs::write(yard.path("job/run"), RUNNER).unwrap();
    for (name, script) in tests {
        fs::write(yard.path(&format!("job/t/test_{name}.py")), script.replace("GATE", &yard.gate.command())).unwrap();
    }
}

fn all(list: &Value, key: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

fn of(yard: &Yard, run: &Value, what: &str) -> Value {
    yard.get(&format!("runs/{}/{what}", run["id"].as_str().unwrap()))
}

/// The files that each shard has run.
fn split(yard: &Yard, run: &Value) -> Vec<String> {
    let files = |shard| {
        let suites = all(&of(yard, shard, "tests"), "suite");
        suites.iter().map(|suite| suite.as_str().unwrap().replace("t.test_", "")).collect::<Vec<_>>().join("|")
    };
    run["shards"].as_array().unwrap().iter().map(files).collect()
}

#[test]
fn files_are_split_by_their_durations_and_merged_into_one_run() {
    // Fewer benches than shards.
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("pool: { warm: 1, max: 1 }"))]);
    let failing = "more='<failure message=\"no\"/>'";
    write_tests(&yard, &[("a", "took=90"), ("b c", failing), ("d", ""), ("gone", "took=500")]);
    let ran = yard.by(&format!("{RUN} --shards 2 --download got --keep-on-failure 1h -- sh run"));
    let first =
        ran.exits(1).says("FAILED t.test_b c > t: no").says("1 of 4 tests failed").says("shard 2's bench").json();
    assert_eq!(split(&yard, &first), ["a|d", "b c|gone"]);
    assert_eq!(all(&of(&yard, &first, "tests"), "outcome"), ["passed", "passed", "failed", "passed"]);
    assert_eq!(all(&yard.get("runs"), "id"), [first["id"].clone()]);
    for number in [1, 2] {
        let out = fs::read_to_string(yard.path(&format!("got/shard-{number}/out"))).unwrap();
        assert_eq!(out, format!("shard {number}/2\n"));
    }
    let (id, kept) = (first["id"].as_str().unwrap(), first["shards"][1]["bench"].as_str().unwrap());
    let log = yard.by(&format!("logs {id}")).says("--- shard 2 of 2: 't/test_b c.py' t/test_gone.py");
    assert_eq!(log.text(), "shard 1/2\nshard 2/2");
    let (_, page) = yard.request("GET", &format!("/runs/{id}"), &yard.token(), None);
    let link = format!("href=\"runs/{}\">Shard 2", first["shards"][1]["id"].as_str().unwrap());
    assert!(page.contains(&link) && page.contains("shard-2/out") && page.contains("t.test_b c"), "{page}");
    assert_eq!(yard.sh(kept, "cat /work/out").text(), "shard 2/2");
    yard.by(&format!("release {kept}")).exits(0);

    // The first shard's bench is the only one, so it can't be kept.
    write_tests(&yard, &[("a", "exit 7"), ("b c", ""), ("d", ""), ("new", "")]);
    let ran = yard.by(&format!("{RUN} --shards 2 --keep-on-failure 1h -- sh run {{files}}")).exits(7);
    let second = ran.says("shard 1: the command exited with status 7").says("other shards were waiting").json();
    assert_eq!(split(&yard, &second), ["", "b c|d|new"]);

    let ran = yard.by(&format!("{RUN} --shards 8 --test-files t/*new* -- sh -c 'sh run \"$@\"'")).exits(0);
    assert_eq!(split(&yard, &ran.says("shard 1/1").says("only 1 of the 8 shards").json()), ["new"]);
    let none = yard.by(&format!("{RUN} --shards 8 --test-files t --test-files u/* -- true")).exits(125);
    assert_eq!(none.says("no test file matches `u/*`").json()["state"], "errored");

    yard.by("run r --shards 0 -- true").exits(125).says("1 to 64 shards");
    yard.by("run r --shards 2 -- sh -c 'pytest {files}'").exits(125).says("an argument of its own");
    yard.warm("r", 1);
    yard.assert_no_leak(1);
}

#[test]
fn shards_outlive_a_restart_and_end_with_their_run() {
    let mut yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("pool: { max: 2 }"))]);
    write_tests(&yard, &[("a", "GATE; echo after a"), ("b", "GATE; echo after b"), ("c", "")]);
    let running = yard.background(&format!("{RUN} --shards 3 -- sh run"));
    let held = [yard.gate.hold(), yard.gate.hold()];
    until("the first shard's output", || running.said(), |said| said.contains("shard 1/3"));
    yard.kill();
    held.into_iter().for_each(|held| held.pass());
    yard.serve();
    let run = running.finish().exits(0).json();
    assert_eq!(split(&yard, &run), ["a", "b", "c"]);
    let log = yard.by(&format!("logs {}", run["id"].as_str().unwrap())).text();
    assert_eq!(log, "shard 1/3\nafter a\nshard 2/3\nafter b\nshard 3/3");

    let running = yard.background(&format!("{RUN} --shards 3 -- sh run"));
    let _held = [yard.gate.hold(), yard.gate.hold()];
    let run = yard.by(&format!("cancel --json {}", yard.get("runs")[0]["id"].as_str().unwrap())).json();
    assert_eq!(all(&run["shards"], "state"), ["cancelled"; 3]);
    running.finish().exits(125).says("cancelled: the run was cancelled");
    yard.assert_no_leak(0);
}

/// Its role has the test files.
const SUITE: &str = r#"
role: r
shards: 2
test_files: [t, '!t/helper']
steps:
  - run: test "$BENCHYARD_SHARD" = 1 || GATE
  - run: for file; do echo "ok - $file"; done > r.tap; echo "1..$#" >> r.tap; echo "$@" > out
results: [r.tap]
artifacts: [out]
"#;

#[test]
fn a_jobs_shard_that_loses_its_bench_starts_over_alone() {
    let files = [
        ("recipes/t/recipe.yaml", "steps: [run: 'mkdir -p /work/t; cd /work/t; touch a b c helper']"),
        ("roles/r.yaml", &*tiny("recipes: [t]")),
        ("jobs/suite.yaml", SUITE),
        ("jobs/next.yaml", "role: r\non: { after: suite }\nsteps: [run: 'cat upstream/shard-*/out']"),
    ];
    let yard = Yard::start(Flavour::Podman, &files);
    yard.by("start suite").exits(0);
    let _lost = yard.gate.hold();
    yard.kill_machine(yard.get("runs")[0]["shards"][1]["bench"].as_str().unwrap());
    yard.gate.hold().pass();
    let run = finished(&yard, "suite", 1).remove(0);
    assert_eq!((&run["state"], run["notes"].as_array().unwrap().len()), (&json!("passed"), 1), "{run:#}");
    assert!(run["notes"][0].as_str().unwrap().starts_with("shard 2: attempt 1 was given up"), "{run:#}");
    assert_eq!(all(&of(&yard, &run, "tests"), "name"), ["t/a", "t/c", "t/b"]);
    let next = finished(&yard, "next", 1).remove(0);
    assert_eq!(yard.by(&format!("logs {}", next["id"].as_str().unwrap())).text(), "t/a t/c\nt/b");
    yard.by(&format!("rerun {}", run["shards"][0]["id"].as_str().unwrap())).exits(125).says("is a shard");
}

on!(shards_keep_to_a_quota_a_time_out_and_a_wait: Podman; also Libvirt);
fn shards_keep_to_a_quota_a_time_out_and_a_wait(flavour: Flavour) {
    let yard = Yard::start(flavour, &[("roles/r.yaml", &tiny("pool: { warm: 2 }"))]);
    yard.by("quota user:* 1").exits(0);
    write_tests(&yard, &[("a", "exit 3"), ("b", "sleep 600")]);
    yard.by(&format!("{RUN} --shards 2 --timeout 2s -- sh run")).exits(124).says("the command timed out");
    let deaf = "printf '1..1\nok - all\n' > r.xml";
    yard.by(&format!("{RUN} --shards 2 -- sh -c \"{deaf}\"")).exits(0).says("every shard reported the same tests");

    yard.by("lease r").exits(0);
    let starved = yard.by(&format!("{RUN} --shards 2 --wait 1s -- sh run")).exits(125).says("may have 1 at a time");
    assert_eq!(all(&starved.json()["shards"], "state"), ["errored", "cancelled"]);
}
