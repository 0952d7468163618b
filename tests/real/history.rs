//! What the server remembers: each role's versions and builds, and how the pools were used.

use serde_json::{Value, json};

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

const RECIPE: &str = "recipes/app/recipe.yaml";

fn column(rows: &Value, key: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn a_role_keeps_its_versions_their_differences_and_their_steps() {
    let lab = [("roles/r.yaml", &*tiny("recipes: app")), (RECIPE, "steps:\n  - run: echo one; GATE\n")];
    let mut yard = Yard::start(Flavour::Podman, &lab);
    let asked = yard.background("lease r --name b");
    until("the lease", || yard.pool("r"), |pool| pool["waiting"] == 1);
    let held = yard.gate.hold();
    let last = |steps: Value| steps.as_array().unwrap().last().cloned().unwrap_or_default();
    let step = until("its output", || last(yard.get("leases/b/steps")), |step| step["output"] == "one\n");
    assert_eq!((&step["outcome"], &step["place"]), (&json!("running"), &json!(format!("{RECIPE}:2"))));
    let versions = |yard: &Yard, count| {
        until("the versions", || yard.get("roles/r/versions"), |all| all.as_array().unwrap().len() == count)
    };
    let steps = |yard: &Yard, version: &Value| {
        let [version, build] = [&version["version"], &version["builds"][0]["snapshot"]].map(|id| id.as_str().unwrap());
        yard.get(&format!("roles/r/versions/{version}/builds/{build}"))
    };
    assert_eq!(last(steps(&yard, &versions(&yard, 1)[0])), step);
    held.pass();
    asked.finish().exits(0);
    assert_eq!(yard.get("leases/b/steps"), json!([]));
    until("its bench counted", || yard.get("roles/r/versions"), |all| all[0]["builds"][0]["benches"] == 1);

    // Commits that the server never had as its head count too, if they change the role.
    yard.stop();
    yard.push(&[(RECIPE, "steps:\n  - run: echo two\n")]);
    yard.push(&[("roles/other.yaml", &tiny(""))]);
    yard.push(&[(RECIPE, "steps:\n  - run: echo three; exit 3\n"), ("recipes/application/recipe.yaml", "steps: []")]);
    yard.serve();
    versions(&yard, 3);
    let failed = |all: &Value| all[0]["builds"][0]["state"] == "failed";
    let all = until("the failed build", || yard.get("roles/r/versions"), failed);
    assert_eq!(column(&all, "commit")[..2], ["HEAD", "HEAD~2"].map(|commit| yard.git(&format!("rev-parse {commit}"))));
    assert_eq!(
        (&all[1]["author"], &all[1]["subject"], &all[1]["builds"]),
        (&json!("Test"), &json!("change"), &json!([]))
    );
    let step = last(steps(&yard, &all[0]));
    assert!(step["outcome"] == "failed" && step["output"].as_str().unwrap().starts_with("three\n"), "{step}");
    let show = format!("versions r {}", all[0]["version"].as_str().unwrap());
    assert_eq!(column(&yard.by(&format!("{show} --json")).json(), "path"), [RECIPE]);
    assert!(yard.by(&show).text().ends_with("\n-  - run: echo two\n+  - run: echo three; exit 3"));
    assert!(yard.by("versions r").text().contains("serving on here"));
    yard.by("versions r 0123").exits(1).says("has no version `0123`");

    // A replaced snapshot goes, and its steps stay.
    yard.by("release b").exits(0);
    yard.push(&[(RECIPE, "steps: []")]);
    until("the new version", || yard.get("roles/r/versions"), |all| all[3]["builds"][0]["state"] == "retired");
    assert!(yard.by("versions r").text().contains("failed on here"));
    yard.assert_no_leak(0);
    let old = steps(&yard, &all[2]);
    let titles = column(&old, "title");
    for stage in ["preparing image tiny", "booting the image", "freezing the snapshot", "cloning the snapshot"] {
        assert!(titles.contains(&json!(stage)), "{old}");
    }
    assert!(column(&old, "took").iter().all(Value::is_string) && column(&old, "output").contains(&json!("one\n")));
}

#[test]
fn usage_counts_leases_and_warm_hits_across_a_restart() {
    let lab = [("roles/warm.yaml", &*tiny("pool: { warm: 2, max: 2 }")), ("roles/cold.yaml", &*tiny(""))];
    let mut yard = Yard::start(Flavour::Podman, &lab);
    let pool = yard.warm("warm", 2);
    assert_eq!((&pool["target"], &pool["image"]), (&json!(2), &json!("tiny")));
    yard.by("lease warm").exits(0);
    yard.by("run warm -- true").exits(0);
    yard.by("lease cold").exits(0);
    let check = |yard: &Yard| {
        for window in ["1h", "24h", "30d"] {
            let usage = yard.get(&format!("usage?window={window}"));
            let numbers = |key| column(&usage, key).iter().map(|count| count.as_u64().unwrap()).collect::<Vec<_>>();
            let [granted, hits] = ["granted", "warm_hits"].map(|key| numbers(key).iter().sum::<u64>());
            assert_eq!((numbers("warm").len(), granted, hits), (48, 3, 2), "{usage}");
            assert!(numbers("leased").iter().any(|&leased| leased > 0), "{usage}");
            assert!(column(&usage, "longest_wait").iter().any(|wait| *wait != usage[0]["longest_wait"]), "{usage}");
        }
    };
    check(&yard);
    yard.stop();
    yard.serve();
    check(&yard);
    assert_eq!(yard.request("GET", "/api/v1/usage?window=31d", &yard.token(), None).0, 422);
}
