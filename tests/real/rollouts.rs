//! Promises 3, 4 and 8: what a push to the lab does to the pools.

use serde_json::json;

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

const RECIPE: &str = "recipes/app/recipe.yaml";

fn release(number: u32, more: &str) -> String {
    format!("steps:\n  - file: /release\n    content: '{number}'\n{more}")
}

fn start(flavour: Flavour) -> Yard {
    let yard = Yard::start(
        flavour,
        &[("roles/r.yaml", &tiny("recipes: app\npool: { warm: 2, max: 2 }")), (RECIPE, &release(1, ""))],
    );
    yard.warm("r", 2);
    yard
}

on!(promise_3_a_change_rolls_out_with_no_gap: Podman; also Libvirt);
fn promise_3_a_change_rolls_out_with_no_gap(flavour: Flavour) {
    let yard = start(flavour);
    let old = yard.pool("r")["version"].clone();
    yard.push(&[(RECIPE, &release(2, "  - run: GATE"))]);
    let build = yard.gate.hold();
    let log = yard.background("logs r --follow");

    assert_eq!(yard.by("run r -- cat /release").says("behind the lab").text(), "1");
    until("the old version refilled", || yard.pool("r"), |pool| pool["warm"] == 2);
    let current = yard.background("run r --require-current -- cat /release");
    until("why it waits", || current.said(), |said| said.contains("is being built: run wget"));
    drop(current);
    yard.by(&format!("cancel {}", yard.get("runs")[0]["id"].as_str().unwrap())).exits(0);

    build.pass();
    let look = || {
        let pool = yard.pool("r");
        assert!(pool["warm"] != 0, "a gap: {pool}");
        pool
    };
    until("the new version", look, |pool| pool["version"] != old);
    assert!(log.finish().text().ends_with("this version now serves"));
    for _ in 0..3 {
        let ran = yard.by("run r -- cat /release");
        assert!(!ran.err.contains("behind"), "{}", ran.err);
        assert_eq!(ran.text(), "2");
    }
    yard.warm("r", 2);
    yard.assert_no_leak(2);
}

on!(promise_3_a_broken_change_takes_nothing_down: Podman; also Libvirt);
fn promise_3_a_broken_change_takes_nothing_down(flavour: Flavour) {
    let mut yard = start(flavour);
    yard.push(&[(RECIPE, &release(2, "  - run: GATE; echo no such table >&2; exit 3"))]);
    yard.gate.hold().pass();
    let error = until("the failure", || yard.pool("r")["error"].clone(), |error| error.is_string());
    for part in ["recipes/app/recipe.yaml:4:5", "exit status 3", "| no such table"] {
        assert!(error.as_str().unwrap().contains(part), "{error}");
    }
    assert!(yard.by("logs r").text().contains("| no such table"));
    assert_eq!(yard.by("run r -- cat /release").says("behind the lab").text(), "1");
    assert_eq!(yard.get("runs")[0]["bench"]["behind_lab"], true);

    // It is tried again by itself, each time after a longer pause.
    yard.gate.hold().pass();
    until("the second failure", || yard.server_log(), |log| log.contains("\"retry_in\":\"20s\""));
    yard.by("run r --require-current -- true").exits(125).says("no such table");

    // A file that doesn't even parse: the old version still serves, also after a restart.
    yard.push(&[(RECIPE, "steps: [oops"), ("roles/other.yaml", &tiny("pool: { warm: 1 }"))]);
    yard.warm("other", 1);
    yard.stop();
    yard.serve();
    for _ in 0..3 {
        assert_eq!(yard.by("run r -- cat /release").says("behind the lab").text(), "1");
    }
    yard.by("lease r --require-current").exits(1).says("recipes/app/recipe.yaml:1:");

    yard.push(&[(RECIPE, &release(3, ""))]);
    assert_eq!(yard.by("run r --require-current -- cat /release").text(), "3");
    assert_eq!(yard.warm("r", 2)["error"], json!(null));
    yard.assert_no_leak(3);
}

on!(promise_4_a_commit_without_a_new_version_replaces_no_bench: Podman; also Libvirt);
fn promise_4_a_commit_without_a_new_version_replaces_no_bench(flavour: Flavour) {
    let yard = start(flavour);
    yard.assert_no_leak(2);
    let (before, version) = (yard.benches(), yard.pool("r")["version"].clone());
    let role =
        tiny("# now three\ndescription: new words\nrecipes: [app]\npool: { warm: 3 }\nattributes: { unread: 1 }");
    yard.push(&[
        ("README.md", "hello"),
        ("roles/r.yaml", &role),
        (RECIPE, "\u{feff}steps: [{ content: '1', file: /release }]\r\n"),
    ]);
    assert_eq!(yard.warm("r", 3)["version"], version);
    assert!(yard.benches().is_superset(&before));

    yard.by("rebuild r").exits(0);
    until("all benches replaced", || yard.benches(), |now| now.is_disjoint(&before));
    assert_eq!(yard.warm("r", 3)["version"], version);
    yard.assert_no_leak(3);
}

on!(promise_8_deleting_a_role_ends_no_lease_and_leaves_nothing: Podman; also Libvirt);
fn promise_8_deleting_a_role_ends_no_lease_and_leaves_nothing(flavour: Flavour) {
    let yard = start(flavour);
    yard.by("lease r --name mine").exits(0);
    yard.git("rm -q roles/r.yaml");
    yard.push(&[]);
    until("only the leased bench", || yard.machines(), |machines| machines.len() == 1);
    assert_eq!(yard.sh("mine", "cat /release").text(), "1");
    yard.by("run r -- true").exits(125).says("the lab has no role `r`");
    yard.by("release mine").exits(0);
    until(
        "no disk, snapshot or image",
        || (yard.machines(), yard.parts()),
        |(machines, parts)| machines.is_empty() && parts.is_empty(),
    );
}

on!(promise_8_the_sweep_takes_only_our_leaks: Podman, Libvirt);
fn promise_8_the_sweep_takes_only_our_leaks(flavour: Flavour) {
    let neighbour = start(flavour);
    neighbour.assert_no_leak(2);
    let theirs = (neighbour.machines(), neighbour.parts());
    let mut yard = Yard::start(flavour, &[("roles/r.yaml", &tiny("pool: { warm: 1 }"))]);
    yard.warm("r", 1);
    let (leak, lookalike) = (yard.machine_name("b-000000000001"), yard.machine_name("b-by-hand"));
    let plant = match flavour.is_vm() {
        true => format!(
            "cd /var/lib/libvirt/images/{}-here; touch b-000000000002.qcow2 s-000000000003.ram
            for name in {lookalike} {leak}; do
                echo \"<domain type='qemu'><name>$name</name><memory>16384</memory><os><type>hvm</type></os></domain>\" | virsh create --paused /dev/stdin
            done",
            yard.prefix
        ),
        false => format!(
            "image=localhost/{0}-here:{1}; podman create --name {lookalike} $image true; podman create --name {leak} $image true
            podman tag $image localhost/{0}-here:s-000000000003",
            yard.prefix,
            yard.parts().first().unwrap()
        ),
    };
    yard.stop();
    flavour.sh(&plant).exits(0);
    yard.serve();
    let planted = |name: &String| name.contains("-00000000000");
    until(
        "the leaks gone",
        || (yard.machines(), yard.parts()),
        |(machines, parts)| !machines.iter().chain(parts).any(planted),
    );
    assert!(yard.machines().contains("b-by-hand"));
    assert_eq!((neighbour.machines(), neighbour.parts()), theirs);
    flavour.sh(&format!("{} {lookalike}", if flavour.is_vm() { "virsh destroy" } else { "podman rm" })).exits(0);
    yard.assert_no_leak(1);
}

#[test]
fn a_damaged_snapshot_is_rebuilt() {
    let yard = Yard::start(Flavour::Libvirt, &[("roles/r.yaml", &tiny(""))]);
    yard.by("run r -- true").exits(0);
    let state = yard.parts().into_iter().find(|part| part.ends_with(".state")).unwrap();
    std::fs::write(yard.path("data/providers/here/parts").join(&state), "garbage").unwrap();
    yard.by("run r -- true").exits(0);
    until("the damaged one gone", || yard.parts(), |parts| !parts.contains(&state));
}
