//! Faults of the server's own host. The soak has those of all the rest.

use std::fs;

use serde_json::json;

use crate::support::until;
use crate::witness::Witness;
use crate::yard::{Flavour, Yard, tiny};

/// A small file system in place of a folder.
pub struct Disk(String);

impl Disk {
    pub fn at(folder: &std::path::Path, size: &str) -> Disk {
        let folder = folder.display().to_string();
        Flavour::Podman.sh(&format!("mkdir {folder}; mount -t tmpfs -o size={size} disk {folder}")).exits(0);
        Disk(folder)
    }

    pub fn fill(&self) {
        Flavour::Podman.sh(&format!("cat /dev/zero >> {}/filler", self.0)).exits(1).says("No space left");
    }

    pub fn free(&self) {
        fs::remove_file(format!("{}/filler", self.0)).unwrap();
    }
}

#[test]
fn a_full_disk_holds_runs_up_and_loses_none() {
    let mut yard = Yard::stopped(Flavour::Podman, json!({}), &[("roles/r.yaml", &tiny("pool: { warm: 1 }"))]);
    let disk = Disk::at(&yard.path("data"), "64m");
    yard.serve();
    let (witness, mut talks) = (Witness::start(&yard, "r"), yard.background("run r -- sh -c 'GATE; seq 50000'"));
    let held = yard.gate.hold();
    disk.fill();
    held.pass();
    let asks = yard.background("run r -- mkdir /used");
    until("it told why", || asks.said(), |said| said.contains("trying again"));
    disk.free();
    asks.finish().exits(0);
    (1..=50_000).for_each(|number| assert_eq!(talks.line(), number.to_string()));
    talks.finish().exits(0);
    witness.finish(&yard);
    yard.warm("r", 1);
    yard.assert_no_leak(1);
}

#[test]
fn a_stepped_clock_ends_no_lease_and_no_run() {
    let mut yard = Yard::stopped(Flavour::Podman, json!({}), &[("roles/r.yaml", &tiny("network: none"))]);
    let offset = yard.path("offset");
    fs::write(&offset, "+0").unwrap();
    yard.variables = vec![
        ("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1".into()),
        ("FAKETIME_TIMESTAMP_FILE", offset.display().to_string()),
        ("FAKETIME_CACHE_DURATION", "1".into()),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ("NO_FAKE_STAT", "1".into()),
    ];
    yard.serve();
    yard.by("lease r --name mine --ttl 1h").exits(0);
    let witness = Witness::start(&yard, "r");
    let expiry = || yard.get("leases/mine")["expires_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let at_first = expiry();
    for (step, noticed) in [("+48h", "the clock has jumped ahead"), ("-48h", "the clock has been set back")] {
        fs::write(&offset, step).unwrap();
        until("the step noticed", || yard.server_log(), |log| log.contains(noticed));
        until("the lease follow", || expiry().duration_since(at_first).as_mins(), |moved| (moved - 48 * 60).abs() < 2);
        yard.by("run r -- mkdir /used").exits(0);
        yard.sh("mine", "true").exits(0);
    }
    witness.finish(&yard);
}
