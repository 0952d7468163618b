//! Tokens, turns, quotas, and pools that follow demand.

use serde_json::json;

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

#[test]
fn five_hundred_queued_runs_do_not_block_a_tester() {
    let yard =
        Yard::with(Flavour::Podman, json!({ "here": { "capacity": { "cpus": 1 } } }), &[("roles/r.yaml", &tiny(""))]);
    let [nightly, tester] = ["nightly", "tester"].map(|name| yard.by(&format!("token create {name}")).text());
    yard.by("lease r --name plug").exits(0);
    for _ in 0..500 {
        yard.caller(&nightly).send("POST", "/api/v1/runs", Some(json!({ "role": "r", "command": ["true"] }))).value();
    }
    assert_eq!(yard.pool("r")["waiting"], 500);

    let asked = yard.background_with(&tester, "lease r --name tester");
    until("second place", || asked.said(), |said| said.contains("number 2 in the queue"));
    let urgent = yard.background("lease r --name urgent --priority high");
    until("first place", || urgent.said(), |said| said.contains("number 1 in the queue"));
    yard.by("release plug").exits(0);
    urgent.finish().exits(0);
    assert_eq!(yard.pool("r")["waiting"], 501);
    yard.by("release urgent").exits(0);
    asked.finish().exits(0);
    assert_eq!(yard.pool("r")["waiting"], 499);
}

#[test]
fn a_token_has_its_users_leases_its_priority_and_its_quota() {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("pool: { warm: 2 }"))]);
    let [laptop, ci, other] = ["laptop --user qa", "ci --user qa --priority low", "other"]
        .map(|wish| yard.by(&format!("token create {wish}")).text());
    let with = |token: &str, line: &str| yard.background_with(token, line).finish();
    yard.by("token create other").exits(1).says("there is a token other already");
    assert!(!yard.by("token list --json").text().contains(&laptop));

    with(&laptop, "lease r --name mine").exits(0);
    let id = with(&ci, "run --lease mine --json -- true").exits(0).json()["id"].as_str().unwrap().to_owned();
    let cancel = format!("cancel {id}");
    for line in [
        "exec mine -- true",
        "run --lease mine -- true",
        "cp mine:/etc/passwd .",
        "release mine",
        "extend mine",
        "stop mine",
        "reset mine",
        "console mine",
        &cancel,
    ] {
        assert_ne!(with(&other, line).says("belongs to qa").status, 0, "{line}");
    }
    for path in ["ssh", "ports/22"] {
        assert_eq!(yard.request("GET", &format!("/api/v1/benches/mine/{path}"), &other, None).0, 403);
    }
    assert!(!with(&other, "ssh-config").text().contains("mine") && with(&ci, "ssh-config").text().contains("mine"));
    assert_eq!(with(&other, "token list --json").exits(0).json(), json!([]));
    with(&other, "token revoke ci").exits(1).says("you have no token `ci`");
    for line in ["token create more", "quota user:qa 9", "drain here", "rebuild r"] {
        with(&other, line).exits(1).says("an admin");
    }
    with(&ci, "lease r --priority normal").exits(1).says("so high a priority");

    yard.by("quota user:qb 1").exits(1).says("there is no user qb");
    yard.push(&[("jobs/j.yaml", "role: r\nsteps: [run: 'true']")]);
    yard.by("token create jobs").exits(1).says("owns the benches of all jobs");
    yard.by("quota token:job:j 0").exits(0);
    yard.by("start j --follow").exits(125).says("the quota of token job:j is 0");
    yard.by("quota token:job:j none").exits(0);
    for holder in ["user:jobs", "user:qa", "token:admin:web"] {
        yard.by(&format!("quota {holder} 9")).exits(0);
        yard.by(&format!("quota {holder} none")).exits(0);
    }
    for holder in ["token:job:k", "token:qa:web", "user:admin:web", "token:jobs"] {
        yard.by(&format!("quota {holder} 9")).exits(1).says("there is no");
    }
    yard.by("quota 'user:*' 2").exits(0);
    assert_eq!(
        yard.by("quota token:laptop 1 --json").json()[1],
        json!({ "holder": "token:laptop", "benches": 1, "leased": 1 })
    );
    yard.warm("r", 2);
    with(&laptop, "lease r --wait 200ms").exits(1).says("token laptop may have 1 at a time");
    assert_eq!(with(&ci, "lease r --json").exits(0).json()["priority"], "low");
    with(&other, "lease r r r").exits(1).says("the quota of user other is 2");
    let third = yard.background_with(&ci, "lease r");
    until("it waiting", || third.said(), |said| said.contains("user qa may have 2 at a time"));
    with(&other, "run r -- true").exits(0);
    yard.by("quota 'user:*' none").exits(0);
    third.finish().exits(0);

    yard.by("token revoke laptop").exits(0);
    with(&laptop, "pools").exits(1).says("token is missing or wrong");
    yard.sh("mine", "true").exits(0);
}

#[test]
fn an_automatic_pool_follows_demand_down_to_zero() {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("pool: { warm: auto, remember: 1h }"))]);
    assert_eq!(yard.pool("r")["version"], json!(null));
    yard.by("lease r r r --name burst").exits(0);
    yard.warm("r", 1);
    yard.by("release burst").exits(0);
    yard.warm("r", 3);
    yard.push(&[("roles/r.yaml", &tiny("pool: { warm: auto, remember: 1s }"))]);
    yard.assert_no_leak(0);
}
