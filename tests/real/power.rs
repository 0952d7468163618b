//! Rebooting, stopping, starting and resetting a leased bench.

use serde_json::json;

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

const RECIPE: &str = "
steps:
  - service: counter
    command: echo >> /starts; touch /run/up; exec sleep 9999
  - run: touch /run/first-boot
  - reboot: true
  - run: test ! -e /run/first-boot && echo rebooted > /built";

on!(a_bench_reboots_stops_and_is_reset_under_one_lease: Podman; also Libvirt);
fn a_bench_reboots_stops_and_is_reset_under_one_lease(flavour: Flavour) {
    let lab =
        [("roles/r.yaml", &*tiny("recipes: boots\nready: test -e /run/up")), ("recipes/boots/recipe.yaml", RECIPE)];
    let mut yard = Yard::with(flavour, json!({ "here": { "capacity": { "cpus": 1 } } }), &lab);
    let lease = yard.by("lease r --name b --json").exits(0).json();
    let identity = "cat /built /etc/machine-id /note; hostname";
    let before = yard.sh("b", &format!("echo mine > /note; touch /run/this-boot; {identity}")).text();
    assert!(before.starts_with("rebooted\n"), "{before}");
    let booted_anew = |yard: &Yard| {
        let seen =
            yard.sh("b", &format!("test ! -e /run/this-boot; touch /run/this-boot; pidof sleep >&2; {identity}"));
        assert_eq!(seen.text(), before);
    };

    // The server's death in the middle of it changes nothing.
    let change = Some(r#"{"change": "reboot"}"#);
    assert_eq!(yard.request("POST", "/api/v1/benches/b/changes", &yard.token(), change).0, 202);
    yard.kill();
    yard.serve();
    booted_anew(&yard);
    assert_eq!(yard.get("leases/b"), lease);
    if flavour.is_vm() {
        yard.sh("b", "echo '\x1b[1mon the console' > /dev/console; reboot");
        until(
            "its own reboot",
            || yard.sh("b", "test ! -e /run/this-boot -a -e /run/up").status,
            |&status| status == 0,
        );
        booted_anew(&yard);
    }

    // A stopped bench leaves its room to others, and waits for them.
    yard.by("stop b").exits(0).says("is stopped");
    yard.by("stop b").exits(0);
    yard.sh("b", "true").exits(125).says("`benchyard power on b`");
    if flavour.is_vm() {
        assert!(yard.by("console b").text().contains("\non the console\n"));
    }
    yard.by("lease r --name other").exits(0);
    let power = yard.background("power on b");
    until("it waiting", || power.said(), |said| said.contains("provider here is full"));
    yard.by("release other").exits(0);
    power.finish().exits(0).says("is running");
    booted_anew(&yard);

    let run = yard.by("run --lease b --json -- true").exits(0).json();
    let old = yard.bench_of("b");
    let reset = yard.by(&format!("reset {old} --json")).exits(0).json();
    assert_eq!((&reset["id"], &reset["expires_at"]), (&lease["id"], &lease["expires_at"]));
    yard.sh("b", "test ! -e /note").exits(0);
    yard.sh(&old, "true").exits(125);
    assert_eq!(yard.get(&format!("runs/{}", run["id"].as_str().unwrap()))["bench"]["id"], old);
    yard.assert_no_leak(1);

    // What its user has broken is reported, and the bench stays up to be looked at.
    if !flavour.is_vm() {
        yard.push(&[("roles/sick.yaml", &tiny("ready: test ! -e /broken\nready_timeout: 1s"))]);
        yard.by("release b").exits(0);
        yard.by("lease sick --name b").exits(0);
        yard.sh("b", "touch /broken").exits(0);
        yard.by("reboot b").exits(1).says("it has booted, but `test ! -e /broken`");
        yard.sh("b", "rm /broken").exits(0);
        yard.by("stop b").exits(0);
        yard.by("release b").exits(0);
        yard.assert_no_leak(0);
    }
}
