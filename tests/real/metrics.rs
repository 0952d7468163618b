//! `/metrics` and the example alerts, judged by Prometheus's own tool.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::{program, run, source, until};
use crate::yard::{Flavour, Yard, tiny};

fn promtool(script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("\"$0\" {script}")]).arg(program("prometheus/bin/promtool"));
    shell
}

fn series(text: &str) -> BTreeMap<String, f64> {
    let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
}

/// The metrics that a text names. A histogram's parts count as one.
fn names(text: &str) -> BTreeSet<&str> {
    text.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_')
        .filter(|word| word.starts_with("benchyard_") || word.starts_with("process_"))
        .map(|name| ["_bucket", "_sum", "_count"].iter().find_map(|part| name.strip_suffix(part)).unwrap_or(name))
        .collect()
}

#[test]
fn the_example_alerts_fire_when_they_should() {
    run(promtool("test rules alerts.test.yaml").current_dir(source("tests/real"))).exits(0);
    let [alerts, tests] =
        ["deploy/alerts.yaml", "tests/real/alerts.test.yaml"].map(|file| fs::read_to_string(source(file)).unwrap());
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname=\"{alert}\"")), "{alert} has no test");
    }
}

#[test]
fn the_metrics_follow_what_happens_and_are_those_of_the_alerts_and_the_manual() {
    let settings = json!({
        "smtp": { "host": "127.0.0.1", "port": 1, "tls": "none", "from": "yard@example.com" },
    });
    let lab = [("roles/r.yaml", &*tiny("pool: { warm: 1, max: 1 }")), ("roles/bad.yaml", "image: nowhere")];
    let yard = Yard::with(Flavour::Podman, settings, &lab);
    let viewer = yard.by("token create prometheus --access viewer").text();
    let scrape = || yard.request("GET", "/metrics", &viewer, None).1;
    let shows = |wanted: &[(&str, f64)]| {
        let holds = |all: &BTreeMap<_, _>| {
            wanted.iter().all(|(name, value)| all.get(&format!("benchyard_{name}")) == Some(value))
        };
        until(&format!("{wanted:?}"), || series(&scrape()), holds)
    };

    shows(&[
        (r#"benches{role="r",state="warm"}"#, 1.0),
        (r#"benches_wanted_warm{role="r"}"#, 1.0),
        (r#"role_broken{role="r"}"#, 0.0),
        (r#"role_broken{role="bad"}"#, 1.0),
        (r#"provider_up{provider="here"}"#, 1.0),
        (r#"provider_capacity_cpus{provider="here"}"#, 16.0),
        (r#"provider_used_memory_bytes{provider="here"}"#, f64::from(128 << 20)),
        (r#"runs_finished_total{verdict="failed"}"#, 0.0),
        ("lab_fetch_failing", 0.0),
        ("lab_problems", 1.0),
        // The mail to whoever broke the role, which no server takes.
        (r#"outbox_messages{state="waiting"}"#, 1.0),
    ]);

    let first = yard.background("run r -- GATE");
    let held = yard.gate.hold();
    let second = yard.background("run r -- false");
    shows(&[
        (r#"benches{role="r",state="leased"}"#, 1.0),
        (r#"benches_awaited{role="r"}"#, 1.0),
        (r#"runs{state="running"}"#, 1.0),
        (r#"runs{state="queued"}"#, 1.0),
        ("leases_waiting", 1.0),
    ]);
    until("a wait", || series(&scrape())["benchyard_leases_oldest_wait_seconds"], |wait| *wait >= 1.0);
    held.pass();
    first.finish().exits(0);
    second.finish().exits(1);
    shows(&[
        (r#"runs_finished_total{verdict="passed"}"#, 1.0),
        (r#"runs_finished_total{verdict="failed"}"#, 1.0),
        (r#"runs{state="running"}"#, 0.0),
        (r#"hand_over_wait_seconds_bucket{le="0.5"}"#, 1.0),
        ("hand_over_wait_seconds_count", 2.0),
        ("warm_hand_overs_total", 1.0),
        ("leases_oldest_wait_seconds", 0.0),
    ]);

    yard.git("rm -q roles/bad.yaml");
    yard.push(&[]);
    until("no series of a deleted role", scrape, |text| !text.contains("\"bad\""));
    fs::rename(yard.path("lab"), yard.path("gone")).unwrap();
    let all = shows(&[("lab_fetch_failing", 1.0)]);
    for (less, more) in
        [("benchyard_data_free_bytes", "benchyard_data_size_bytes"), ("process_open_fds", "process_max_fds")]
    {
        assert!(3.0 < all[less] && all[less] < all[more], "{all:?}");
    }
    assert!((1e7..1e9).contains(&all["process_resident_memory_bytes"]), "{all:?}");

    let text = scrape();
    fs::write(yard.path("scrape"), &text).unwrap();
    run(promtool("check metrics <scrape").current_dir(yard.path(""))).exits(0);
    let [alerts, manual] =
        ["deploy/alerts.yaml", "docs/monitoring.md"].map(|file| fs::read_to_string(source(file)).unwrap());
    assert_eq!(names(&alerts).difference(&names(&text)).next(), None, "an alert names what is not exported");
    assert_eq!(names(&manual), names(&text));
}
