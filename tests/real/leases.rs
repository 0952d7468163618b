//! Queues, lifetimes, health and capacity.

use rustix::process::Signal;
use serde_json::json;

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

on!(promise_5_whoever_waits_is_told_why_and_where: Podman; also Libvirt);
fn promise_5_whoever_waits_is_told_why_and_where(flavour: Flavour) {
    let yard = Yard::start(flavour, &[("roles/r.yaml", &tiny("pool: { max: 1 }"))]);
    yard.by("lease r --name first").exits(0);
    let second = yard.background("lease r --name second");
    until(
        "first place",
        || second.said(),
        |said| said.contains("number 1 in the queue): role r is at its `max` of 1, with 1 leased"),
    );
    let third = yard.background("run r -- true");
    until("second place", || third.said(), |said| said.contains("number 2 in the queue): role r is at its `max`"));
    assert_eq!(yard.pool("r")["waiting"], 2);
    assert!(yard.by("leases").text().contains("second  waiting"));
    yard.by("lease r --wait 200ms").exits(1).says("gave up waiting: role r is at its `max`");

    yard.by("release first").exits(0);
    second.finish().exits(0);
    until("moving up", || third.said(), |said| said.contains("number 1 in the queue"));
    yard.by("release second").exits(0);
    third.finish().exits(0);
}

on!(capacity_is_respected_and_idle_benches_give_way: Podman; also Libvirt);
fn capacity_is_respected_and_idle_benches_give_way(flavour: Flavour) {
    let lab = [
        ("roles/idle.yaml", &*tiny("pool: { warm: 5 }")),
        ("roles/r.yaml", &*tiny("")),
        ("roles/huge.yaml", "image: tiny\nsize: { memory: 1TiB }"),
    ];
    let yard = Yard::with(flavour, json!({ "here": { "capacity": { "cpus": 2 } } }), &lab);
    assert!(yard.warm("idle", 2)["short"].as_str().unwrap().contains("provider here is full"));
    yard.by("run huge -- true").exits(125).says("needs 1 CPU and 1TiB");
    yard.by("lease r r r").exits(1).says("needs 3 CPUs");
    yard.by("lease r r --name pair").exits(0);
    assert_eq!(yard.machines().len(), 2);
    yard.by("lease idle --wait 300ms").exits(1).says("provider here is full");
    yard.by("release pair").exits(0);
    yard.warm("idle", 2);
}

#[test]
fn a_lease_expires_unless_it_is_extended() {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("pool: { warm: 2 }"))]);
    yard.warm("r", 2);
    yard.by("lease r --name long --ttl 5s").exits(0);
    let extended = yard.by("extend long --ttl 1h --json").exits(0).json();
    assert_eq!(yard.by("extend long --ttl 1s --json").json()["expires_at"], extended["expires_at"]);
    yard.by("lease r --name long").exits(1).says("is taken");
    yard.by("extend long --ttl 30d").exits(1).says("leases.max_ttl");
    yard.by("lease r --name short --ttl 5s").exits(0);
    until("the expiry", || yard.get("leases/short"), |lease| lease["state"] == "expired");
    yard.sh("short", "true").exits(125).says("expired at");
    yard.by("extend short").exits(1).says("expired at");
    yard.sh("long", "true").exits(0);
    yard.assert_no_leak(3);
}

on!(a_killed_or_interrupted_client_frees_its_bench: Podman; also Libvirt);
fn a_killed_or_interrupted_client_frees_its_bench(flavour: Flavour) {
    let yard = Yard::with(flavour, json!({ "runs": { "heartbeat": "4s" } }), &[("roles/r.yaml", &tiny(""))]);
    yard.by("lease r --name stages").exits(0);
    for (line, signal, reason) in [
        ("r", Signal::KILL, "heartbeats"),
        ("r", Signal::INT, "was cancelled"),
        ("--lease stages", Signal::KILL, "heartbeats"),
    ] {
        let mut client = yard.background(&format!("run {line} -- sh -c 'echo started; exec sleep 600'"));
        client.line();
        client.signal(signal);
        client.finish().exits(if signal == Signal::INT { 130 } else { -1 });
        let run = until("the run's end", || yard.get("runs")[0].clone(), |run| run["state"] == "cancelled");
        assert!(run["reason"].as_str().unwrap().contains(reason), "{run}");
        yard.assert_no_leak(1);
    }
    yard.sh("stages", "! pidof sleep").exits(0);
    // Nor does one that dies in the queue get to keep a bench.
    yard.push(&[("roles/single.yaml", &tiny("pool: { max: 1 }"))]);
    yard.by("lease single --name first").exits(0);
    let waiter = yard.background("lease single --name dead");
    until("it waiting", || waiter.said(), |said| said.contains("in the queue"));
    drop(waiter);
    yard.by("release first").exits(0);
    until("its lease's end", || yard.get("leases/dead"), |lease| lease["state"] == "expired");
    // A client that lives keeps a run that is quiet for longer.
    yard.by("run r -- sleep 6").exits(0);
}

on!(dead_and_sick_idle_benches_are_replaced: Podman; also Libvirt);
fn dead_and_sick_idle_benches_are_replaced(flavour: Flavour) {
    // Ready when first asked, and not a few checks later.
    let sick = tiny("pool: { warm: 1 }\nready: echo >> /checks; test $(wc -l < /checks) -le 2\nready_timeout: 1s");
    let yard = Yard::with(flavour, json!({ "check_every": "500ms" }), &[("roles/r.yaml", &tiny("pool: { warm: 1 }"))]);
    yard.warm("r", 1);
    yard.assert_no_leak(1);
    let dead = yard.benches().pop_first().unwrap();
    yard.kill_machine(&dead);
    until("the dead bench gone", || yard.benches(), |benches| !benches.contains(&dead));
    yard.by("run r -- true").exits(0);

    // A leased machine that has stopped keeps its files.
    let leased = yard.by("lease r --name gone --json").exits(0).json();
    yard.kill_machine(leased["benches"][0]["id"].as_str().unwrap());
    until("the stop noticed", || yard.get("leases/gone"), |lease| lease["benches"][0]["phase"] == "stopped");
    yard.sh("gone", "true").exits(125).says("is stopped (its machine has stopped); `benchyard power on gone`");

    yard.push(&[("roles/sick.yaml", &sick)]);
    until("a failed check", || yard.server_log(), |log| log.contains("replacing an idle bench: `echo >> /checks"));
    yard.by("run sick -- true").exits(0);
}

#[test]
fn failed_runs_keep_their_benches_up_to_the_cap() {
    let yard = Yard::with(Flavour::Podman, json!({ "leases": { "max_kept": 1 } }), &[("roles/r.yaml", &tiny(""))]);
    yard.by("run r --keep-on-failure 1h -- true").exits(0);
    let kept = yard
        .by("run r --json --keep-on-failure 1h -- sh -c 'echo clue > evidence; exit 2'")
        .exits(2)
        .says("is kept until")
        .json();
    let bench = kept["bench"]["id"].as_str().unwrap();
    yard.by("run r --keep-on-failure 1h -- false").exits(1).says("leases.max_kept");
    assert_eq!(yard.sh(bench, "cat evidence").text(), "clue");
    yard.assert_no_leak(1);
    yard.by(&format!("release {bench}")).exits(0);
    yard.by("run r --keep-on-failure 500ms -- false").exits(1);
    yard.assert_no_leak(0);
}

#[test]
fn another_image_or_no_snapshot_gives_the_same_role() {
    let recipe = "steps: [run: 'cat /proc/sys/kernel/random/uuid > /applied']";
    let lab = [
        ("roles/r.yaml", &*tiny("recipes: stamp\nsnapshot: false")),
        ("recipes/stamp/recipe.yaml", recipe),
        ("images/other.yaml", &*crate::yard::tiny_image()),
    ];
    let yard = Yard::start(Flavour::Podman, &lab);
    assert_ne!(yard.by("run r -- cat /applied").text(), yard.by("run r -- cat /applied").text());
    assert!(yard.parts().iter().all(|part| part.starts_with("image-")), "{:?}", yard.parts());
    assert_eq!(yard.by("lease r --image other --json").exits(0).json()["benches"][0]["role"], "r@other");
    yard.by("lease r --image othr").exits(1).says("no image `othr`; did you mean `other`?");
}

#[test]
fn an_image_of_podmans_own_is_used_and_left_alone() {
    let name = "localhost/somebody-elses:1";
    let import = format!(
        "podman import -q --change 'ENV FLAVOUR=mint' --change 'USER 1234' {} {name}",
        crate::support::fixture("tiny/rootfs.tar")
    );
    Flavour::Podman.sh(&import).exits(0);
    let lab = [
        ("images/own.yaml", &*format!("container: {name}")),
        ("roles/r.yaml", "image: own"),
        ("images/none.yaml", "container: localhost/none"),
    ];
    let yard = Yard::start(Flavour::Podman, &lab);
    assert_eq!(yard.by("run r -- sh -c 'echo $FLAVOUR $(id -u)'").text(), "mint 0");
    yard.by("run r --image none -- true").exits(125).says("cannot get the image localhost/none");
    drop(yard);
    Flavour::Podman.sh(&format!("podman image exists {name}")).exits(0);
}
