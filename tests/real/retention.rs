//! What the server removes by itself, and what it doesn't.

use serde_json::json;

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

on!(what_is_old_or_too_much_is_removed: Podman; also Libvirt);
fn what_is_old_or_too_much_is_removed(flavour: Flavour) {
    let limits = json!({ "logs": { "size": "150KiB" }, "artifacts": { "age": "1ms" }, "snapshots": { "size": "1B" } });
    let lab = [("roles/r.yaml", &*tiny("recipes: mark")), ("recipes/mark/recipe.yaml", "steps: [run: echo >/mark]")];
    let yard = Yard::with(flavour, json!({ "retention": limits, "check_every": "500ms" }), &lab);
    let status =
        |run: &str, what: &str| yard.request("GET", &format!("/api/v1/runs/{run}/{what}"), &yard.token(), None).0;
    yard.by("lease r --name b").exits(0);
    let mut unfinished = yard.background("run --lease b -- sh -c 'echo begun; GATE; echo ended'");
    assert_eq!(unfinished.line(), "begun");
    let (held, oldest) = (yard.gate.hold(), yard.get("runs")[0]["id"].as_str().unwrap().to_owned());
    let [old, new] = [(); 2].map(|()| {
        let run = yard.by("--json run --lease b --artifacts out -- sh -c 'yes | head -c 100000 | tee out'").exits(0);
        run.json()["id"].as_str().unwrap().to_owned()
    });

    until("the older log go", || status(&old, "log"), |status| *status == 410);
    until("the newer files go", || status(&new, "files"), |status| *status == 410);
    until("the folder go", || yard.path(&format!("data/runs/{old}")).exists(), |exists| !exists);
    yard.by(&format!("logs {old}")).exits(1).says("expired at").says("`retention.logs`");
    yard.by(&format!("download {new}")).exits(1).says("`retention.artifacts`");
    assert_eq!(yard.get(&format!("runs/{old}"))["state"], "passed");
    assert_eq!(yard.by(&format!("logs {new}")).exits(0).bytes.len(), 100_000);
    held.pass();
    unfinished.finish().exits(0);
    assert_eq!(yard.by(&format!("logs {oldest}")).text(), "begun\nended");

    // The snapshot was over the limit all along, but a bench was using it.
    assert!(yard.pool("r")["version"].is_string());
    yard.by("release b").exits(0);
    until("the snapshot go", || yard.pool("r"), |pool| pool["version"].is_null());
    yard.assert_no_leak(0);
    if !flavour.is_vm() {
        yard.by("run r -- test -e /mark").exits(0);
    }
}
