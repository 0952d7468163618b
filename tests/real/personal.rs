//! A person's lease: sharing it, the warning, and the grace period.

use std::process::Command;

use serde_json::json;

use crate::smtp::Smtp;
use crate::support::{run, until};
use crate::yard::{Flavour, Yard, tiny};

/// Changes the server's database, which stands in for the passing of hours.
fn sql(yard: &Yard, statement: &str) {
    let script = "import sqlite3, sys\nwith sqlite3.connect(sys.argv[1], timeout=200) as db: db.execute(sys.argv[2])";
    run(Command::new("python3").args(["-c", script]).arg(yard.path("data/benchyard.db")).arg(statement)).exits(0);
}

fn wake(yard: &Yard) {
    yard.by("drain here --undo").exits(0);
}

fn expire(yard: &Yard, name: &str) {
    sql(yard, &format!("UPDATE leases SET deadline = 1 WHERE name = '{name}'"));
    wake(yard);
    until("its grace period", || yard.get(&format!("leases/{name}")), |lease| lease["grace_until"].is_string());
}

#[test]
fn a_colleague_uses_a_shared_lease_until_the_share_ends() {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny(""))]);
    let [ann, bob, _] = ["ann", "bob", "cy"].map(|name| yard.by(&format!("token create {name}")).text());
    let with = |token: &str, line: &str| yard.background_with(token, line).finish();
    with(&ann, "lease r --name b").exits(0);
    with(&bob, "share b bob").exits(1).says("has not shared it with bob");
    with(&ann, "share b bbo").exits(1).says("there is no user `bbo`");
    with(&ann, "share b ann").exits(1).says("name a colleague");
    for _ in 0..2 {
        assert_eq!(with(&ann, "share b bob --json").json()["shared_with"], json!(["bob"]));
    }
    with(&bob, "extend b").exits(0);
    assert!(yard.request("GET", "/api/v1/leases?mine=true", &bob, None).1.contains(&yard.bench_of("b")));
    let hosts = |token| with(token, "ssh-config").text().lines().nth(1).unwrap().to_owned();
    assert_eq!([hosts(&ann), hosts(&bob)], ["Host *.benchyard b", "Host *.benchyard"]);
    for line in ["release b", "reset b", "share b cy", "share b cy --undo"] {
        with(&bob, line).exits(1).says("only they or an admin");
    }

    let wait = "exec b -- sh -c 'echo in; until test -e /go; do sleep 0.1; done'";
    let [mut own, mut shared] = [&ann, &bob].map(|token| yard.background_with(token, wait));
    assert_eq!([own.line(), shared.line()], ["in", "in"]);
    with(&ann, "share b bob --undo").exits(0).says("shared with nobody");
    shared.finish().exits(125).says("has not shared it with bob");
    yard.sh("b", "touch /go").exits(0);
    own.finish().exits(0);

    with(&ann, "share b bob").exits(0);
    with(&bob, "share b bob --undo").exits(0).says("shared with nobody");
}

on!(an_expired_personal_bench_is_stopped_and_can_be_recovered: Podman; also Libvirt);
fn an_expired_personal_bench_is_stopped_and_can_be_recovered(flavour: Flavour) {
    let mut yard = Yard::start(flavour, &[("roles/r.yaml", &tiny("pool: { max: 1 }"))]);
    yard.by("lease r --name b --personal").exits(0);
    yard.sh("b", "echo mine > /note").exits(0);
    expire(&yard, "b");
    yard.sh("b", "true").exits(125).says("`benchyard extend l-");
    yard.by("run --lease b -- true").exits(125).says("recovers them");
    yard.by("power on b").exits(1).says("recovers them");
    yard.by("drain here --wait").exits(0).says("stopped benches of expired leases: 1");
    assert_eq!(yard.get("providers")[0]["used"]["cpus"], 0);
    yard.kill();
    yard.serve();
    wake(&yard);

    // It leaves its place in `max` to others, and waits for them.
    yard.by("lease r --name ci").exits(0);
    let extend = yard.background("extend b --json");
    until("it waiting", || extend.said(), |said| said.contains("at its `max` of 1"));
    yard.by("release ci").exits(0);
    assert_eq!(extend.finish().exits(0).says("bench b is running").json()["grace_until"], json!(null));
    assert_eq!(yard.sh("b", "cat /note").text(), "mine");
    if flavour.is_vm() {
        return;
    }

    // Most likely while it is still shutting down.
    expire(&yard, "b");
    yard.by("extend b").exits(0).says("bench b is running");
    expire(&yard, "b");
    sql(&yard, "UPDATE leases SET grace_until = 2 WHERE name = 'b'");
    wake(&yard);
    yard.assert_no_leak(0);
    yard.by("extend b").exits(1).says("expired at");
    assert_eq!(yard.get("leases/b")["grace_until"], json!(null));
}

#[test]
fn an_owner_is_mailed_once_for_each_deadline() {
    let smtp = Smtp::start();
    let settings = json!({ "smtp": smtp.settings(), "public_url": "https://by.example.com/" });
    let mut yard = Yard::with(Flavour::Podman, settings, &[("roles/r.yaml", &tiny(""))]);
    let approach = |yard: &Yard| {
        // To the microsecond, because a deadline that was told of once is not told of again.
        let deadline = benchyard::moment::Moment::now() + std::time::Duration::from_mins(14);
        sql(yard, &format!("UPDATE leases SET deadline = {}", deadline.micros()));
        wake(yard);
    };
    yard.by("lease r --name ci").exits(0);
    let owner = yard.by("lease r --name b --personal --json").exits(0).json()["owner"].as_str().unwrap().to_owned();
    yard.by(&format!("user set {owner} --email ann@example.com")).exits(0);
    approach(&yard);
    let link = format!("https://by.example.com/benches/{}", yard.bench_of("b"));
    assert_eq!(smtp.mail("bench b expires soon").says(&link).says("will be stopped").to, ["ann@example.com"]);
    let page = |yard: &Yard| yard.request("GET", "/benches/b", &yard.token(), None).1;
    assert!(page(&yard).contains("it is then stopped, and deleted 1d later"));
    let states = |yard: &Yard| {
        let all = yard.by("outbox --json").json();
        all.as_array().unwrap().iter().map(|message| message["state"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    until("it marked", || states(&yard), |states| states == &["sent"]);
    yard.stop();
    yard.serve();

    // A warning that can't leave before the lease is extended never does.
    yard.by("extend b").exits(0);
    std::fs::rename(smtp.path("password"), smtp.path("away")).unwrap();
    approach(&yard);
    until("the second warning", || states(&yard), |states| states.len() == 2);
    yard.by("extend b").exits(0);
    until("it withdrawn", || states(&yard), |states| states == &["replaced", "sent"]);
    std::fs::rename(smtp.path("away"), smtp.path("password")).unwrap();

    expire(&yard, "b");
    smtp.mail("bench b has expired and is stopped").says(&link).says("benchyard extend l-");
    assert!(page(&yard).contains("Extend it to get it back"));
    assert_eq!((smtp.mails().len(), states(&yard).len()), (2, 3));
    yard.by("release b").exits(0);
    yard.assert_no_leak(1);
}
