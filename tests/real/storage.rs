//! `storage`: a server whose data folder has nothing of a run goes on with it, and an outage only delays it.

use std::fs;
use std::process::{Child, Stdio};

use serde_json::json;

use crate::jobs::finished;
use crate::s3::S3;
use crate::support::{run, until};
use crate::yard::{Flavour, Yard, tiny};

/// Makes about 1 MiB, and prints it so many times.
fn much(times: usize) -> (String, String) {
    let piece: String = (1..=150_000).map(|number| format!("{number}\n")).collect();
    (format!("seq 150000 > /piece; for i in $(seq {times}); do cat /piece; done"), piece.repeat(times))
}

/// A client whose output goes to the file `out`.
fn client(yard: &Yard, arguments: &[&str]) -> Child {
    let out = fs::File::create(yard.path("out")).unwrap();
    yard.client(arguments).stdout(out).stderr(Stdio::inherit()).spawn().unwrap()
}

fn await_output(yard: &Yard, size: usize) {
    until("more output", || yard.path("out").metadata().unwrap().len(), |&seen| seen >= size as u64);
}

/// Kills the server, and starts one that has only its database.
fn take_over(yard: &mut Yard) {
    yard.kill();
    for folder in ["runs", "pending", "builds", "copies"] {
        _ = fs::remove_dir_all(yard.path("data").join(folder));
    }
    yard.serve();
}

fn keys(s3: &S3, part: &str) -> Vec<String> {
    s3.keys().into_iter().filter(|key| key.contains(part)).collect()
}

const BUILD: &str = "role: r\nartifacts: ['odd*']
steps: [run: echo one, run: \"echo two; GATE; echo made > 'odd %?#1'\"]";

#[test]
fn a_server_with_an_empty_data_folder_loses_nothing() {
    let s3 = S3::start();
    let lab = [
        ("roles/r.yaml", &*tiny("recipes: mark")),
        ("recipes/mark/recipe.yaml", "steps: [run: echo marked]"),
        ("jobs/build.yaml", BUILD),
        ("jobs/next.yaml", "role: r\non: { after: [build] }\nsteps: [run: 'cat upstream/odd*']"),
    ];
    let mut yard = Yard::with(Flavour::Podman, json!({ "check_every": "1s" }), &lab);
    let former = yard.by("--json run r --artifacts f -- sh -c 'echo former | tee f'").exits(0).json();
    let former = former["id"].as_str().unwrap();
    yard.stop();
    yard.configure("benchyard.yaml", json!({ "storage": s3.settings() }));
    yard.serve();
    assert_eq!(yard.by(&format!("logs {former}")).text(), "former");
    until("the former run move", || yard.path("data/runs").join(former).exists(), |exists| !exists);
    until("the build's log stored", || keys(&s3, "/builds/"), |keys| keys.len() == 2);

    // Its provider is drained, so the run has its upload and no bench.
    yard.by("drain here").exits(0);
    let upload = b"0123456".repeat(1_300_000);
    fs::create_dir(yard.path("up")).and_then(|()| fs::write(yard.path("up/large"), &upload)).unwrap();
    let ((print, printed), gate) = (much(20), yard.gate.command());
    let script = format!("{print}; {gate}; {print}; {gate}; mv large back; printf '1..1\\nok 1 - %s\\n' $WORD > r.tap");
    let options = "run r --upload up --secret-env WORD=open-sesame --results r.tap --artifacts back -- sh -ec";
    let mut running = client(&yard, &options.split(' ').chain([&*script]).collect::<Vec<_>>());
    until("the upload stored", || keys(&s3, "/pending/"), |keys| keys.len() == 3);
    take_over(&mut yard);
    yard.by("drain here --undo").exits(0);
    // More than the agent keeps, and then in full flow.
    let held = yard.gate.hold();
    await_output(&yard, printed.len());
    take_over(&mut yard);
    held.pass();
    await_output(&yard, printed.len() * 5 / 4);
    take_over(&mut yard);
    yard.gate.hold().pass();
    assert!(running.wait().unwrap().success());
    assert!(fs::read_to_string(yard.path("out")).unwrap() == printed.repeat(2), "the output has gaps or repeats");
    let id = yard.get("runs")[0]["id"].as_str().unwrap().to_owned();

    yard.by("start build").exits(0);
    let held = yard.gate.hold();
    take_over(&mut yard);
    assert!(yard.by(&format!("logs {id}")).exits(0).out == printed.repeat(2));
    assert_eq!(yard.get(&format!("runs/{id}/excerpt?from=0"))["pieces"][0][0].as_str().unwrap()[..4], *"1\n2\n");
    assert_eq!(yard.get(&format!("runs/{id}/tests"))[0]["name"], "***");
    for run in [&id, former] {
        yard.by(&format!("download {run} down")).exits(0);
    }
    assert!(fs::read(yard.path("down/back")).unwrap() == upload);
    assert_eq!(fs::read_to_string(yard.path("down/f")).unwrap(), "former\n");
    assert_eq!(yard.by(&format!("logs {former}")).text(), "former");
    assert!(yard.request("GET", "/api/v1/pools/r/log", &yard.token(), None).1.contains("| marked"));
    held.pass();
    for (job, output) in [("next", "made"), ("build", "one\ntwo")] {
        assert_eq!(yard.by(&format!("logs {}", finished(&yard, job, 1)[0]["id"].as_str().unwrap())).text(), output);
    }

    let copies = || fs::read_dir(yard.path("data/copies")).unwrap().collect::<Vec<_>>();
    until("the copies go", copies, Vec::is_empty);
    yard.stop();
    yard.configure(
        "benchyard.yaml",
        json!({ "retention": { "logs": { "size": "1B" }, "artifacts": { "size": "1B" } } }),
    );
    yard.serve();
    let own = format!("yard/{}", yard.prefix.strip_prefix("benchyard-").unwrap());
    for leftover in ["pending/r-000000000000.json", "builds/s-000000000000.log"] {
        s3.put(&format!("{own}/{leftover}")).exits(0);
    }
    until("the leftovers go", || keys(&s3, "-000000000000."), Vec::is_empty);
    let builds = format!("{own}/builds/");
    let left = || s3.keys().into_iter().filter(|key| !key.starts_with(&builds)).collect::<Vec<_>>();
    until("an empty bucket", left, |keys| keys == &["foreign", &format!("{own}/mark")]);
    yard.by(&format!("logs {id}")).exits(1).says("expired at");
}

#[test]
fn an_outage_only_delays_a_run_and_wrong_keys_are_told() {
    let mut s3 = S3::start();
    let mut wrong = s3.settings();
    wrong["secret_key"] = wrong["access_key"].clone();
    let mut yard = Yard::stopped(Flavour::Podman, json!({ "storage": wrong }), &[("roles/r.yaml", &tiny(""))]);
    run(yard.local().arg("serve")).exits(1).says("check `storage.access_key`");
    assert!(run(yard.local().arg("doctor")).exits(1).out.contains("check `storage.access_key`"));
    yard.configure("benchyard.yaml", json!({ "storage": s3.settings() }));
    yard.serve();

    let ((print, printed), gate) = (much(24), yard.gate.command());
    let script = format!("echo begun; {gate}; {print}; echo kept > f");
    let mut running =
        client(&yard, &["run", "r", "--artifacts", "f", "--download", "down", "--", "sh", "-ec", &script]);
    let held = yard.gate.hold();
    until("a quiet command's output stored", || keys(&s3, "/logs/"), |keys| !keys.is_empty());
    s3.kill();
    held.pass();
    await_output(&yard, 3 << 20);
    until("a complaint", || yard.server_log(), |log| log.contains("did not take logs/"));
    let asks = yard.background("run r -- true");
    until("it told why", || asks.said(), |said| said.contains("did not take pending/"));
    take_over(&mut yard);
    assert!(yard.server_log().contains("runs wait until it answers"));
    assert_eq!(yard.get("runs")[0]["state"], "running");
    s3.restart();
    asks.finish().exits(0);
    assert!(running.wait().unwrap().success());
    assert!(fs::read_to_string(yard.path("out")).unwrap() == format!("begun\n{printed}"));
    assert_eq!(fs::read_to_string(yard.path("down/f")).unwrap(), "kept\n");
    assert_eq!(yard.get("runs")[1]["notes"], json!([]));
}

/// Prints the figures of docs/storage.md.
#[test]
#[ignore = "scripts/test --all"]
fn short_runs_are_timed_with_and_without_storage() {
    let s3 = S3::start();
    let yards = [json!({}), json!({ "storage": s3.settings() })]
        .map(|settings| Yard::with(Flavour::Podman, settings, &[("roles/r.yaml", &tiny("pool: { warm: 1 }"))]));
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..21 {
        for (yard, times) in yards.iter().zip(&mut times) {
            yards.iter().for_each(|yard| _ = yard.warm("r", 1));
            let started = std::time::Instant::now();
            yard.by("run r -- true").exits(0);
            times.push(started.elapsed());
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    println!("medians: {:?} without storage, {:?} with S3", times[0][10], times[1][10]);
    assert_eq!(keys(&s3, "/logs/").len(), 21);
}
