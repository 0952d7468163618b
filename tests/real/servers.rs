//! Several servers on one PostgreSQL database.

use std::process::Command;
use std::time::Duration;

use benchyard::ids::ServerId;
use benchyard::store::{self, Roster, Store};
use benchyard::term::Term;
use rustix::process::Signal;
use serde_json::json;

use crate::http::Client;
use crate::postgres::Postgres;
use crate::server::Server;
use crate::support::{HOST, PERSON, run, until};
use crate::witness::Witness;
use crate::yard::{Flavour, Yard, benchyard, tiny};

fn shared(flavour: Flavour, postgres: &Postgres, more: serde_json::Value) -> Yard {
    let lab = [("roles/r.yaml", &*tiny("pool: { warm: 1 }"))];
    let yard =
        Yard::stopped(flavour, json!({ "database": postgres.create("yard"), "storage": { "url": "./shared" } }), &lab);
    yard.configure("benchyard.yaml", more);
    yard
}

on!(a_server_takes_over_from_one_that_is_frozen_or_killed: Podman; also Kubernetes, Remote);
fn a_server_takes_over_from_one_that_is_frozen_or_killed(flavour: Flavour) {
    let postgres = Postgres::start();
    let mut yard = shared(flavour, &postgres, json!({ "runs": { "heartbeat": "10s" } }));
    let (a, mut b) = (Server::start(&mut yard, "benchyard"), Server::start(&mut yard, "b"));
    assert!(yard.by("servers").text().lines().any(|line| line.contains(&a.url) && line.contains("leads")));
    assert_eq!([a.readiness(), b.readiness()], [200; 2]);

    // All of this goes through the one that stands by.
    yard.by("lease r --name mine").exits(0);
    let mut person = Command::new("timeout");
    person.args(["120", "python3", "-c", PERSON, "re\"\"sized", "resized"]).arg(benchyard()).args(["shell", "mine"]);
    let login = [("BENCHYARD_URL", yard.url.clone()), ("BENCHYARD_TOKEN", yard.token())];
    run(person.envs(login.clone())).exits(5);
    std::fs::write(yard.path("config"), yard.by("ssh-config").text()).unwrap();
    let copy = "head -c 3000000 /dev/urandom > a; $0 cp a mine:/a; ssh -F config mine cat /a | cmp - a";
    run(Command::new("sh").args(["-ec", copy]).arg(benchyard()).envs(login).current_dir(yard.path(""))).exits(0);
    let witness = Witness::start(&yard, "r");
    yard.git("checkout -q -b draft");
    yard.push(&[("roles/draft.yaml", &tiny(""))]);
    yard.git("checkout -q main");
    yard.by("lease draft --ref draft --name unmerged").exits(0);

    // When it wakes, the witness's heartbeats are overdue by its clock.
    a.process().signal(Signal::STOP);
    let meanwhile = yard.background("run r -- mkdir /used");
    b.await_lead();
    meanwhile.finish().exits(0);
    yard.by("reset unmerged").exits(0);
    yard.by("release unmerged").exits(0);
    yard.push(&[("roles/new.yaml", &tiny(""))]);
    yard.by("run new -- true").exits(0);
    a.process().signal(Signal::CONT);
    until("it stand by", || a.process().said(), |said| said.contains("stands by"));
    witness.finish(&yard);

    yard.url = a.url.clone();
    let witness = Witness::start(&yard, "r");
    // A takeover needs no git host.
    std::fs::rename(yard.path("lab"), yard.path("away")).unwrap();
    b.kill();
    witness.finish(&yard);
    yard.sh("mine", "test -e /a").exits(0);
    yard.by("run new -- true").exits(0);
    yard.warm("r", 1);
    yard.assert_no_leak(2);
    assert_eq!(yard.get("runs").as_array().unwrap().iter().filter(|run| run["state"] == "passed").count(), 5);
}

#[test]
fn a_local_provider_waits_for_its_server_and_then_serves_the_new_leader() {
    let postgres = Postgres::start();
    let mut yard = shared(Flavour::Libvirt, &postgres, json!({}));
    let (mut a, b) = (Server::start(&mut yard, "benchyard"), Server::start(&mut yard, "b"));
    let witness = Witness::start(&yard, "r");
    a.stop();
    b.await_lead();
    let queued = yard.background("run r -- sh -ec 'mkdir /used; GATE'");
    until("it told why", || queued.said(), |said| said.contains("waits for the server there"));
    a.restart(&mut yard);
    witness.finish(&yard);
    yard.gate.hold().pass();
    queued.finish().exits(0);

    yard.by("lease r r --name pair").exits(0);
    yard.sh("pair-r", "echo hello > /root/index.html; httpd -h /root").exits(0);
    assert_eq!(yard.sh("pair-r-2", "wget -q -O - r").text(), "hello");
    yard.by("release pair").exits(0);
    assert!(b.leads() && !a.leads());
    yard.warm("r", 1);
    yard.assert_no_leak(1);
}

#[test]
fn runs_outlast_the_database_being_killed() {
    let mut postgres = Postgres::start();
    let mut yard = shared(Flavour::Podman, &postgres, json!({ "runs": { "heartbeat": "4s" } }));
    let server = Server::start(&mut yard, "benchyard");
    let (witness, ends_meanwhile) = (Witness::start(&yard, "r"), yard.background("run r -- GATE"));
    let held = yard.gate.hold();
    postgres.kill();
    held.pass();
    let asks_meanwhile = yard.background("run r -- mkdir /used");
    until("it unready", || server.readiness(), |status| *status == 503);
    assert_eq!(Client::new(&yard.url).send("GET", "/healthz", None).status, 200);
    postgres.restart();
    witness.finish(&yard);
    [ends_meanwhile, asks_meanwhile].into_iter().for_each(|run| _ = run.finish().exits(0));
    assert_eq!(yard.warm("r", 1)["error"], json!(null));
    yard.assert_no_leak(1);

    // PostgreSQL takes no NUL.
    assert_eq!(yard.request("DELETE", "/api/v1/leases/a%00b", &yard.token(), None).0, 422);
    assert_eq!(yard.get("audit")[0]["subject"], "a\u{fffd}b");
    let once = yard.caller(&yard.token()).with("Idempotency-Key: 1");
    for (path, wish) in [("leases", json!({ "roles": ["r"] })), ("runs", json!({ "role": "r", "command": ["true"] }))] {
        let ask = || {
            serde_json::from_str::<serde_json::Value>(
                &once.send("POST", &format!("/api/v1/{path}"), Some(wish.clone())).body,
            )
            .unwrap()
        };
        assert_eq!(ask()["id"].as_str().unwrap(), ask()["id"]);
    }
}

#[test]
fn servers_trust_each_other_alone_and_refuse_what_would_lose_data() {
    let postgres = Postgres::start();
    let web = json!({ "tls": { "certificate": "cert.pem", "key": "key.pem" }, "proxies": [] });
    let mut yard = Yard::stopped(Flavour::Podman, json!({ "database": postgres.url("yard"), "web": web }), &[]);
    crate::signing_in::certify(&yard.path(""));
    let refusal =
        |yard: &Yard, line: &str, cause: &str| _ = run(yard.local().args(line.split(' '))).exits(1).says(cause);
    refusal(&yard, "serve", "database \"yard\" does not exist");
    assert!(run(yard.local().arg("doctor")).exits(1).out.contains("FAILED  cannot open the database"));
    postgres.create("yard");
    let mut a = Server::start(&mut yard, "benchyard");
    yard.configure("b.yaml", json!({ "listen": "127.0.0.1:0", "data": "data-b" }));
    refusal(&yard, "serve", "a server is running on the data folder");
    refusal(&yard, "serve --config b.yaml", "several servers need `storage`");
    refusal(&yard, "purge --config b.yaml", "stop them first");
    a.stop();

    yard.configure("benchyard.yaml", json!({ "storage": { "url": "./shared" } }));
    a.restart(&mut yard);
    until("the lab's commit stored", || postgres.sql("yard", "SELECT 1 FROM followed_lab").text(), |row| row == "1");
    run(yard.local().args(["init", "other"])).exits(0);
    for (key, value, cause) in [
        ("storage", json!({ "url": "./elsewhere" }), "is not the one that this installation has used"),
        ("providers", json!({ "there": { "kind": "podman" } }), "it has the provider `here`"),
        ("lab", json!({ "url": "other/lab" }), "the same `lab`"),
    ] {
        yard.configure("b.yaml", json!({ "listen": "127.0.0.1:0", "data": "data-b", key: value }));
        refusal(&yard, "serve --config b.yaml", cause);
    }
    let b = Server::start(&mut yard, "b");
    let admin = Client::new(&b.url).sent_from("127.0.0.9").bearer(&yard.token());
    crate::signing_in::certify(&yard.path(""));
    assert_eq!(admin.with("Benchyard-Visitor: 192.0.2.1:1").send("POST", "/api/v1/lab/fetch", None).status, 200);
    assert!(admin.send("GET", "/api/v1/audit", None).body.contains("\"address\":\"127.0.0.9\""));
    let list = |client: &Client| {
        client
            .with("Benchyard-Epoch: 9000000000000000")
            .send("POST", "/.benchyard/providers/here", Some(json!("List")))
            .status
    };
    assert_eq!([list(&admin), list(&admin.with("Benchyard-Server: guess"))], [404, 503]);

    drop(a);
    b.await_lead();
    let installation = postgres.sql("yard", "SELECT id FROM installation").text();
    postgres.sql("yard", "UPDATE installation SET id = '000000000000'").exits(0);
    until(
        "it stop",
        || b.process().said(),
        |said| said.contains("error: cannot open") && said.contains("another installation"),
    );
    drop(b);
    postgres.sql("yard", &format!("UPDATE installation SET id = '{installation}'")).exits(0);
    yard.configure("forgotten.yaml", json!({ "storage": null }));
    refusal(&yard, "serve --config forgotten.yaml", "put `storage` back");
    postgres.sql("yard", "UPDATE _sqlx_migrations SET version = 9999 WHERE version = 1").exits(0);
    refusal(&yard, "serve", "a newer Benchyard has written it");
    postgres.sql("yard", "UPDATE _sqlx_migrations SET version = 1 WHERE version = 9999").exits(0);
}

#[test]
fn servers_on_two_hosts_find_each_other_through_a_database_with_tls_and_a_password() {
    let (mut postgres, password) = (Postgres::start(), "p@ss w/rd&+%");
    let providers = json!({ "here": { "kind": "podman", "host": "two" } });
    let settings = json!({ "database": postgres.expose("yard", password), "database_password": { "file": "password" },
        "storage": { "url": "./shared" }, "providers": providers, "server": { "host": "one" } });
    let mut yard = Yard::stopped(Flavour::Podman, settings, &[("roles/r.yaml", &tiny(""))]);
    std::fs::write(yard.path("password"), "hunter2\n").unwrap();
    assert!(!run(yard.local().arg("serve")).exits(1).says("password authentication failed").err.contains("hunter2"));
    std::fs::write(yard.path("password"), password).unwrap();
    let leader = Server::start(&mut yard, "benchyard");
    let queued = yard.background("run r -- mkdir /used");
    until("it told why", || queued.said(), |said| said.contains("waits for a server on host two"));

    yard.configure("benchyard.yaml", json!({ "listen": "0.0.0.0:0", "data": "data-two", "server": { "host": "two" } }));
    let _host = Server::start(&mut yard, "benchyard");
    queued.finish().exits(0);
    let two = yard.by("servers").text().lines().find(|line| line.starts_with("two")).unwrap().to_owned();
    assert!(two.contains(&format!("http://{HOST}:")) && two.contains("here") && leader.leads(), "{two}");
    yard.assert_no_leak(0);
}

#[tokio::test]
async fn a_former_leader_can_neither_write_nor_hold_up_its_successor() -> anyhow::Result<()> {
    let postgres = Postgres::start();
    let database = store::Postgres(postgres.create("yard").parse()?);
    let mut roster = Roster::open(database.clone()).await?;
    let mut take_over = async || {
        let seen = roster.look().await?.lead;
        let epoch = roster.seize(ServerId::random(), &seen).await?.unwrap();
        assert_eq!(roster.seize(ServerId::random(), &seen).await?, None);
        Store::lead(&database, Term::new(epoch, Duration::MAX)).await
    };
    let former = take_over().await?;
    let mut frozen = former.begin().await?;
    former.swap_observed(&mut frozen, ("job", "key"), None, Some("former")).await?;

    let successor = take_over().await?;
    let mut tx = successor.begin().await?;
    assert!(successor.swap_observed(&mut tx, ("job", "key"), None, Some("successor")).await?);
    tx.commit().await?;
    assert!(frozen.commit().await.is_err() && former.pause("job", "former").await.is_err());
    successor.pause("job", "successor").await?;
    assert_eq!(
        (&*successor.observed("job", "").await?["key"], &*successor.pauses().await?["job"]),
        ("successor", "successor")
    );
    Ok(())
}
