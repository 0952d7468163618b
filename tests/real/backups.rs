//! Backups, restored, and the move to PostgreSQL.

use std::fs;

use serde_json::{Value, json};

use crate::postgres::Postgres;
use crate::support::{Ran, run, until};
use crate::witness::Witness;
use crate::yard::{Flavour, Yard, tiny};

fn local(yard: &Yard, line: &str) -> Ran {
    run(yard.local().args(line.split(' ')))
}

/// A finished run, its log, its tests and its files.
fn record(yard: &Yard, run: &str) -> (Value, String, String, Value) {
    let (log, tests) = (yard.by(&format!("logs {run}")).text(), yard.by(&format!("junit {run}")).text());
    (yard.get(&format!("runs/{run}"))["state"].clone(), log, tests, yard.get(&format!("runs/{run}/files")))
}

fn with_a_run() -> (Yard, String) {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("pool: { warm: 1 }"))]);
    let ran =
        yard.by(r#"run r --json --results r.tap -- sh -c 'printf "1..2\nok a\nnot ok b\n" | tee r.tap'"#).exits(1);
    let id = ran.json()["id"].as_str().unwrap().into();
    (yard, id)
}

#[test]
fn a_restore_brings_all_back_and_destroys_nothing_that_came_later() {
    let (mut yard, run) = with_a_run();
    yard.by("lease r --name early").exits(0);
    yard.warm("r", 1);
    local(&yard, "backup all.tar").exits(0);
    local(&yard, "backup all.tar").exits(1).says("it exists already");
    let before = record(&yard, &run);
    // This is the bench that the backup has as warm.
    yard.by("lease r --name late").exits(0);
    yard.sh("late", "mkdir /used").exits(0);
    yard.warm("r", 1);
    let (early, late, machines) = (yard.bench_of("early"), yard.bench_of("late"), yard.benches());
    local(&yard, "restore all.tar --replace").exits(1).says("a server is running");
    yard.kill();

    let whole = fs::read(yard.path("all.tar")).unwrap();
    fs::write(yard.path("cut.tar"), &whole[..whole.len() - 3 * 512]).unwrap();
    local(&yard, "restore cut.tar --replace").exits(1).says("not a whole backup");
    local(&yard, "restore all.tar").exits(1).says("--replace");
    fs::remove_dir_all(yard.path("data/runs")).unwrap();
    local(&yard, "restore all.tar --replace").exits(0).says("the former database is now");
    yard.serve();
    assert_eq!(record(&yard, &run), before);
    yard.sh("early", "true").exits(0);
    yard.by("run r -- mkdir /used").exits(0);
    let strays = json!(machines.iter().filter(|bench| **bench != early).collect::<Vec<_>>());
    until("the strays", || yard.provider("here"), |here| here["strays"] == strays);
    yard.stop();
    yard.serve();
    until("the strays", || yard.provider("here"), |here| here["strays"] == strays);
    yard.by("providers").exits(0).says(&late).says("benchyard sweep here");
    assert!(yard.machines().is_superset(&machines));
    yard.by("sweep here").exits(0);
    yard.by("release early").exits(0);
    yard.assert_no_leak(1);
}

#[test]
fn an_installation_moves_to_postgresql_and_backups_go_either_way() {
    let postgres = Postgres::start();
    let (mut yard, run) = with_a_run();
    let (before, witness) = (record(&yard, &run), Witness::start(&yard, "r"));
    yard.stop();
    local(&yard, "move-to-postgres").exits(1).says("name the new database first");
    yard.configure("sqlite.yaml", json!({}));
    yard.configure("benchyard.yaml", json!({ "database": postgres.create("first") }));
    local(&yard, "serve").exits(1).says("benchyard move-to-postgres");
    local(&yard, "move-to-postgres").exits(0);
    local(&yard, "serve --config sqlite.yaml").exits(1).says("is in PostgreSQL");
    yard.serve();
    witness.finish(&yard);
    assert_eq!((record(&yard, &run), &yard.provider("here")["strays"]), (before.clone(), &json!([])));

    local(&yard, "backup all.tar").exits(0);
    yard.stop();
    local(&yard, "restore all.tar").exits(1).says("holds an installation already");
    yard.configure("benchyard.yaml", json!({ "database": postgres.create("second") }));
    local(&yard, "serve").exits(1).says("does not hold installation");
    local(&yard, "restore benchyard.yaml").exits(1).says("did not write this file");
    Flavour::Podman.sh(&format!("gzip {}", yard.path("all.tar").display())).exits(0);
    for database in [json!(postgres.url("second")), json!(null)] {
        fs::remove_dir_all(yard.path("data")).unwrap();
        yard.configure("benchyard.yaml", json!({ "database": database }));
        local(&yard, "restore all.tar.gz").exits(0);
        yard.serve();
        assert_eq!(record(&yard, &run), before);
        yard.stop();
    }
}
