//! Jobs: steps, matrices, several benches, `after`, schedules, retries and re-runs.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

/// Oldest first.
pub fn runs_of(yard: &Yard, job: &str) -> Vec<Value> {
    yard.get(&format!("runs?job={job}&limit=1000")).as_array().unwrap().iter().rev().cloned().collect()
}

/// Waits until the job has just this many runs, all over.
#[track_caller]
pub fn finished(yard: &Yard, job: &str, count: usize) -> Vec<Value> {
    let over = |runs: &Vec<Value>| runs.len() >= count && runs.iter().all(|run| run["finished_at"].is_string());
    let runs = until(&format!("{count} finished runs of {job}"), || runs_of(yard, job), over);
    assert_eq!(runs.len(), count, "{runs:#?}");
    runs
}

fn id(run: &Value) -> &str {
    run["id"].as_str().unwrap()
}

fn step_states(run: &Value) -> Vec<&str> {
    run["steps"].as_array().unwrap().iter().map(|step| step["state"].as_str().unwrap()).collect()
}

const BUILD: &str = r#"
role: r
matrix: { region: [eu, us] }
parameters: { greeting: hello, speed: { default: fast, choices: [fast, slow] } }
secrets: [KEY]
env: { WHO: job, WHERE: job }
steps:
  - run: |
      echo "$BENCHYARD_JOB $BENCHYARD_MATRIX_REGION $BENCHYARD_PARAM_GREETING $WHO $WHERE" | tee out
      printf %.7s "$KEY"; sleep 0.1; echo "${KEY#???????}"
    env: { WHERE: step }
  - run: printf '1..1\nok 1 - %s\n' "$KEY" > r.tap
results: [r.tap]
artifacts: [out]
"#;

const FAILING: &str = r#"
role: r
steps:
  - run: printf '1..1\nnot ok\n' > r.tap
  - { name: hang, run: sleep 600, timeout: 200ms }
  - run: echo never
  - { run: echo tidied | tee out; exit 3, always: true }
results: [r.tap]
artifacts: [out]
keep: { for: 1h }
"#;

#[test]
fn a_job_runs_its_steps_in_each_cell_and_starts_its_follower() {
    let settings = json!({ "secrets": { "KEY": { "env": "SERVER_SECRET", "jobs": ["build"] } } });
    let files = [
        ("roles/r.yaml", &*tiny("pool: { warm: 2 }")),
        ("jobs/build.yaml", BUILD),
        ("jobs/failing.yaml", FAILING),
        ("jobs/next.yaml", "role: r\non: { after: [build, failing] }\nsteps: [run: 'cat upstream/region=*/out']"),
        ("jobs/greedy.yaml", "role: r\nsecrets: [KEY]\nsteps: [run: 'echo $KEY']"),
        ("jobs/broken.yaml", "role: r\nstep: []"),
    ];
    let yard = Yard::with(Flavour::Podman, settings, &files);
    let listed = yard.by("jobs").text();
    assert!(listed.contains("jobs/broken.yaml:2:1: unknown key `step`; did you mean `steps`?"), "{listed}");
    assert!(listed.contains("secret KEY is not for job greedy"), "{listed}");
    yard.by("start broken").exits(125).says("jobs/broken.yaml:2:1");
    yard.by("start biuld").exits(125).says("did you mean `build`?");
    yard.by("runs --job biuld").exits(1).says("did you mean `build`?");
    yard.by("start build --param greting=x").exits(125).says("did you mean `greeting`?");
    yard.by("start build --param speed=warp").exits(125).says("one of: fast, slow");
    let greedy = yard.by("start greedy --follow --json").exits(125).says("secret KEY is not for job greedy").json();
    assert_eq!(greedy[0]["notes"], json!([]), "it was retried");
    yard.by("logs greedy").exits(1).says(&format!("`benchyard logs {}` shows the last", id(&greedy[0])));
    yard.by("start greedy --ref main").exits(125).says("give it a `checkout`");

    let failed =
        yard.by("start failing --follow --json").exits(124).says("step 2 (hang): the command timed out").json();
    assert_eq!(step_states(&failed[0]), ["passed", "failed", "skipped", "failed"]);
    assert_eq!((&failed[0]["tests"]["failed"], &failed[0]["notes"]), (&json!(1), &json!([])));
    assert_eq!(yard.get(&format!("runs/{}/files", id(&failed[0])))[0]["path"], "out");
    assert_eq!(yard.sh(failed[0]["lease"].as_str().unwrap(), "cat /work/out").text(), "tidied");

    let built = yard.by("start build --follow --param 'greeting=$(id); {{ x }}'").exits(0).says("--- step 2 of 2");
    let [eu, us] = ["eu", "us"].map(|region| format!("build {region} $(id); {{{{ x }}}} job step\n"));
    assert_eq!(built.out, format!("{eu}***\n{us}***\n"));
    let cells = finished(&yard, "build", 2);
    assert_eq!(yard.get(&format!("runs/{}/tests", id(&cells[0])))[0]["name"], "***");
    let next = finished(&yard, "next", 1).remove(0);
    assert_eq!(next["cause"]["after"]["runs"], json!([id(&cells[0]), id(&cells[1])]));
    assert_eq!(yard.by(&format!("logs {}", id(&next))).out, eu + &us);
    yard.flavour.sh(&format!("! grep -r hunter2-secret {}", yard.path("data").display())).exits(0);
}

#[test]
fn a_run_ends_at_its_jobs_time_out_and_after_its_last_retry() {
    let late = "role: r\ntimeout: 300ms
steps: [{ run: sleep 600, timeout: 1h }, run: 'true', { run: sleep 0.4, always: true }]";
    // A container ends with its first process.
    let doomed = "role: r\nretries: 1\nsteps: [run: kill 1; sleep 600]";
    let files = [("roles/r.yaml", &*tiny("")), ("jobs/late.yaml", late), ("jobs/doomed.yaml", doomed)];
    let yard = Yard::start(Flavour::Podman, &files);
    let doomed = yard.background("start doomed --follow --json");
    let late = yard.by("start late --follow --json").exits(124).json();
    assert_eq!(step_states(&late[0]), ["failed", "skipped", "passed"]);
    let doomed = doomed.finish().exits(125).says("attempt 1 was given up");
    assert_eq!((&doomed.json()[0]["state"], doomed.err.matches("--- step 1").count()), (&json!("errored"), 2));
    yard.assert_no_leak(0);
}

/// Only the reboot frees the port for the second web server.
const PAIR: &str = r#"
benches: { server: r, client: r }
steps:
  - { on: server, run: 'echo kept > page; printf "1..1\nok\n" > server.tap; httpd -p 8000 -h /etc' }
  - { on: server, reboot: true }
  - { on: server, run: 'httpd -p 8000 -h /work' }
  - run: wget -q -O page http://server:8000/page; cat page; printf '1..1\nok\n' > client.tap
results: [server.tap, client.tap]
artifacts: [page]
"#;

on!(a_job_has_steps_on_several_benches_and_reboots_one: Podman);
fn a_job_has_steps_on_several_benches_and_reboots_one(flavour: Flavour) {
    let yard = Yard::start(flavour, &[("roles/r.yaml", &tiny("")), ("jobs/pair.yaml", PAIR)]);
    let ran = yard.by("start pair --follow").exits(0).says("step 2 of 4 on server: reboot").says("2 passed");
    assert_eq!(ran.out, "kept\n");
    let files = yard.get(&format!("runs/{}/files", id(&runs_of(&yard, "pair")[0])));
    let paths: Vec<_> = files.as_array().unwrap().iter().map(|file| &file["path"]).collect();
    assert_eq!(paths, ["client/client.tap", "client/page", "server/page", "server/server.tap"]);
}

#[test]
fn runs_take_turns_survive_a_crash_and_start_over_on_a_fresh_bench() {
    let job = "role: r\nconcurrency: 1\nretries: 1\nmatrix: { n: [1, 2, 3] }
steps: [run: 'echo once >> count', run: 'echo before; GATE; echo after', run: 'cat count']";
    // Its runs error at once, with no bench.
    let tick = "role: r\non: { schedule: '* * * * * *' }\nsecrets: [MISSING]\nsteps: [run: 'true']";
    let slow = "role: r\non: { schedule: '* * * * * *' }\nconcurrency: 1\nsteps: [run: sleep 600]";
    let role = tiny("pool: { warm: 1 }");
    let files = [("roles/r.yaml", &*role), ("jobs/j.yaml", job), ("jobs/tick.yaml", tick), ("jobs/slow.yaml", slow)];
    let mut yard = Yard::start(Flavour::Podman, &files);
    let ids = yard.by("start j").text();
    let ids: Vec<_> = ids.lines().collect();
    let held = yard.gate.hold();
    let runs = runs_of(&yard, "j");
    assert_eq!(step_states(&runs[0]), ["passed", "running", "waiting"]);
    assert_eq!((&runs[2]["lease"], &runs[2]["waiting"]["position"]), (&Value::Null, &json!(2)));
    yard.by(&format!("logs {}", ids[1])).exits(0).says("has not started: its job has `concurrency: 1`");
    yard.by(&format!("download {}", ids[1])).exits(1).says("is queued, and its files are collected at its end");
    yard.by(&format!("cancel {}", ids[1])).exits(0).says("cancelled");
    until("a scheduled run", || runs_of(&yard, "tick").len(), |&count| count > 0);

    yard.kill();
    let down = jiff::Timestamp::now().as_second();
    held.pass();
    let up = until("three missed due times", || jiff::Timestamp::now().as_second(), |&now| now >= down + 3);
    yard.serve();
    let _held = yard.gate.hold();
    let first = yard.by(&format!("logs {}", ids[0]));
    assert_eq!((&*first.out, first.err.matches("--- step").count()), ("before\nafter\nonce\n", 3));

    let doomed = runs_of(&yard, "j")[2]["bench"]["id"].clone();
    yard.kill_machine(doomed.as_str().unwrap());
    yard.gate.hold().pass();
    let runs = finished(&yard, "j", 3);
    assert_eq!(runs.iter().map(|run| &run["state"]).collect::<Vec<_>>(), ["passed", "cancelled", "passed"]);
    assert_ne!(runs[2]["bench"]["id"], doomed);
    let last =
        yard.by(&format!("logs {}", ids[2])).says("starting over on a fresh bench").says("attempt 1 was given up");
    assert_eq!(last.out, "before\nbefore\nafter\nonce\n");

    let second = |run: &Value| run["cause"]["due"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
    let look = || runs_of(&yard, "tick").iter().map(second).collect::<Vec<_>>();
    let due = until("the schedule go on", look, |due| due.last() > Some(&up));
    assert_eq!(due.iter().collect::<BTreeSet<_>>().len(), due.len(), "{due:?}");
    assert!(due.iter().filter(|due| (down + 1..=up).contains(due)).count() <= 1, "{due:?}");
    let slow = until("a second slow run", || runs_of(&yard, "slow"), |runs| runs.len() > 1);
    assert_eq!(slow.iter().map(|run| &run["state"]).collect::<Vec<_>>(), ["running", "queued"]);
    yard.push(&[("jobs/tick.yaml", ""), ("jobs/slow.yaml", "")]);
    slow.iter().rev().for_each(|run| drop(yard.by(&format!("cancel {}", id(run))).exits(0)));
    yard.warm("r", 1);
    yard.assert_no_leak(1);
}

#[test]
fn a_rerun_has_the_former_role_version_and_names_packages_that_differ() {
    // The tiny image has no package manager, so this one lists a package that is new in each build.
    let recipe = |mark: &str| {
        format!(
            "steps:\n  - run: echo {mark} > /etc/mark; printf '#!/bin/sh\\necho shop-%s\\n' $(hostname) > /bin/apk; chmod +x /bin/apk"
        )
    };
    let job = "matrix: { role: [r], image: [other] }\nparameters: { p: {} }\nsteps: [run: 'echo $BENCHYARD_PARAM_P; cat /etc/mark']";
    let files = [
        ("roles/r.yaml", &*tiny("recipes: [mark]")),
        ("images/other.yaml", &crate::yard::tiny_image()),
        ("recipes/mark/recipe.yaml", &recipe("old")),
        ("jobs/j.yaml", job),
    ];
    let yard = Yard::start(Flavour::Podman, &files);
    yard.by("start j").exits(125).says("add `--param p=VALUE`");
    let first = yard.by("start j --follow --json -p p=given").exits(0).json()[0].clone();
    assert_eq!(first["role"], "r@other");
    yard.push(&[("recipes/mark/recipe.yaml", &recipe("new")), ("jobs/j.yaml", &job.replace("echo", "exit 1;"))]);
    let again = yard.by(&format!("rerun {} --follow", id(&first))).exits(0);
    assert_eq!(again.says("packages differ from run r-").says("shop").out, "given\nold\n");
    let again = finished(&yard, "j", 2).remove(1);
    assert_eq!(again["bench"]["role_version"], first["bench"]["role_version"]);
    assert_eq!(again["cause"]["rerun_of"], first["id"]);
}
