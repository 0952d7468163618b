//! Leases of several benches.

use serde_json::json;

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

const SERVER: &str = "
steps:
  - directory: /srv
  - service: httpd
    command: httpd -f -p 5432 -h /srv
  - run: hostname > /srv/index.html
    each_bench: true";

on!(the_benches_of_a_lease_reach_each_other_and_no_others: Podman, Libvirt; also Kubernetes, Rootless);
fn the_benches_of_a_lease_reach_each_other_and_no_others(flavour: Flavour) {
    let lab = [
        ("roles/db.yaml", &*tiny("recipes: server\nnetwork: none\nready: wget -q -O - localhost:5432")),
        ("roles/client.yaml", &*tiny("")),
        ("recipes/server/recipe.yaml", SERVER),
    ];
    let mut yard = Yard::with(flavour, json!({ "here": { "capacity": { "cpus": 4 } } }), &lab);
    yard.by("lease db client --name a").exits(0);
    yard.by("lease client client --name b").exits(0);
    yard.by("lease db client --name a-db").exits(1).says("`a-db` is taken");
    let fetch =
        |yard: &Yard, from: &str, place: &str| yard.sh(from, &format!("timeout 20 wget -q -O - {place}")).text();
    let own = yard.sh("a-db", "hostname").text();
    for name in ["db", "a-db", &own] {
        assert_eq!(fetch(&yard, "a-client", &format!("{name}:5432")), own);
    }
    yard.sh("a-client", "echo back > /tmp/index.html; httpd -p 61000 -h /tmp").exits(0);
    assert_eq!(fetch(&yard, "a-db", "client:61000"), "back");

    let address = yard.sh("a-client", "awk '$2 == \"db\" { print $1 }' /etc/hosts").text();
    if let Some(cluster) = &yard.cluster {
        // This cluster enforces no policy, so the object is all there is to check.
        let members =
            yard.get("leases/a")["benches"].as_array().unwrap().iter().map(|bench| bench["id"].clone()).collect();
        let policy = cluster
            .sh(&format!("kubectl get networkpolicy {} --output json", yard.machine_name(&yard.bench_of("a"))))
            .json();
        let peers = json!([{ "podSelector": {
            "matchLabels": { "benchyard/owner": format!("{}-here", yard.prefix) },
            "matchExpressions": [{ "key": "benchyard/bench", "operator": "In", "values": serde_json::Value::Array(members) }],
        } }]);
        assert_eq!(
            (&policy["spec"]["ingress"], &policy["spec"]["egress"]),
            (&json!([{ "from": peers }]), &json!([{ "to": peers }]))
        );
    } else {
        yard.sh("b-client-2", &format!("! timeout 3 wget -q -O - {address}:5432")).exits(0);
    }

    // A run waits until there is room for all its benches.
    let run = yard.background("run db client -- wget -q -O - db:5432");
    until("it waiting", || run.said(), |said| said.contains("provider here is full"));
    yard.by("release b").exits(0);
    let served = run.finish().text();
    assert!(served.starts_with("db-") && served != own, "{served}");

    // They stay joined across a restart of the server, a reset and a reboot.
    yard.kill();
    yard.serve();
    assert_eq!(fetch(&yard, "a-client", "db:5432"), own);
    yard.by("drain here").exits(0);
    yard.by("reset a-db").exits(1).says("stays as it is");
    yard.by("drain here --undo").exits(0);
    yard.by("reset a-db").exits(0);
    let fresh = yard.sh("a-db", "hostname").text();
    assert!(fresh != own && fetch(&yard, "a-client", "db:5432") == fresh);
    if flavour != Flavour::Kubernetes {
        yard.by("reboot a-db").exits(0);
        assert_eq!(fetch(&yard, "a-client", "db:5432"), fresh);
    }
    yard.by("release a").exits(0);
    yard.assert_no_leak(0);
}

#[test]
fn leases_that_want_the_same_benches_in_opposite_orders_are_all_served() {
    let role = tiny("pool: { max: 1 }");
    let yard = Yard::start(Flavour::Podman, &[("roles/a.yaml", &role), ("roles/b.yaml", &role)]);
    let clients = ["a b", "b a", "a", "b a", "b"].map(|roles| yard.background(&format!("run {roles} -- true")));
    clients.into_iter().for_each(|client| _ = client.finish().exits(0));
}
