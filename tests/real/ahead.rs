//! Clones that are started before anybody asks.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

#[test]
fn an_empty_pool_resumes_a_paused_clone_and_leaks_none() {
    let settings = json!({ "here": { "start_ahead": 1 } });
    let mut yard = Yard::with(Flavour::Libvirt, settings, &[("roles/r.yaml", &tiny(""))]);
    let next = |yard: &Yard, former: &str| {
        let is_new = |ahead: &BTreeSet<String>| ahead.len() == 1 && !ahead.contains(former);
        until("a clone started ahead", || yard.ahead(), is_new).pop_first().unwrap()
    };
    let serves = |yard: &Yard| {
        let script = "mkdir /used; hostname; date +%s";
        let began = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let said = yard.by(&format!("run r -- sh -ec '{script}'")).text();
        let (host, clock) = said.split_once('\n').unwrap();
        assert!(clock.parse::<u64>().unwrap() + 1 >= began, "its clock is behind");
        host.replacen('r', "b", 1)
    };
    serves(&yard);
    let first = next(&yard, "");
    assert_eq!(Flavour::Libvirt.sh(&format!("virsh domstate {}", yard.machine_name(&first))).text(), "paused");
    assert_eq!(serves(&yard), first);

    let killed = next(&yard, &first);
    yard.kill_machine(&killed);
    assert_eq!(serves(&yard), killed);

    let forgotten = next(&yard, &killed);
    yard.kill();
    yard.serve();
    let outdated = next(&yard, &forgotten);
    yard.assert_no_leak(1);

    yard.by("rebuild r").exits(0);
    let drained = next(&yard, &outdated);
    yard.assert_no_leak(1);

    yard.by("drain here").exits(0);
    until("it gone", || yard.machines(), |machines| !machines.contains(&drained));
}

#[test]
#[ignore = "scripts/test --all"]
fn only_the_pools_that_were_used_last_have_one() {
    let roles = [("roles/a.yaml", tiny("")), ("roles/b.yaml", tiny(""))];
    let roles = roles.each_ref().map(|(path, role)| (*path, role.as_str()));
    let yard = Yard::with(Flavour::Libvirt, json!({ "here": { "start_ahead": 1 } }), &roles);
    for role in ["a", "b"] {
        yard.by(&format!("run {role} -- true")).exits(0);
    }
    yard.assert_no_leak(1);
    let ahead = until("a clone started ahead", || yard.ahead(), |ahead| ahead.len() == 1).pop_first().unwrap();
    assert_eq!(yard.by("run b -- hostname").text(), ahead);
}
