//! An edit to the last of five recipes, against the least that it could take.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use benchyard::pool::BuildStep;
use serde_json::Value;

use crate::{BENCHYARD, Row, Sample, Server, commit, output, seconds, sh, workload};

const TARGET: f64 = 1.5;
const SETTINGS: &str = "providers:
  vms: { kind: libvirt, capacity: { cpus: 10 }, start_ahead: 0 }
  containers: { kind: podman, capacity: { cpus: 10 } }
layer_after: 0s
images: { debian_sources: ['deb [trusted=yes] http://198.51.100.2/debian {suite} main'] }";

fn write(path: &str, content: &str) -> Result<()> {
    fs::create_dir_all(Path::new(path).parent().context("no folder")?)?;
    Ok(fs::write(path, content)?)
}

/// The seconds that the role's newest build spent on the last recipe, on its freeze and on its first clone.
fn floor(server: &Server, role: &str) -> Result<f64> {
    let versions: Value = serde_json::from_str(&server.by(&format!("versions {role} --json"))?)?;
    let snapshot = versions[0]["builds"][0]["snapshot"].as_str().context("no build")?;
    let mut sum = 0.0;
    for line in fs::read_to_string(format!("data/builds/{snapshot}.steps"))?.lines() {
        let BuildStep { title, place, took, .. } = serde_json::from_str(line)?;
        let took = took.unwrap_or_default().as_secs_f64();
        if place.is_none() {
            eprintln!("  {took:6.3} s  {title}");
        }
        let of_last = place.is_some_and(|place| place.starts_with("recipes/last/"));
        if of_last || title == "freezing the snapshot" || title == "cloning the snapshot" {
            sum += took;
        }
    }
    Ok(sum)
}

fn compare(server: &Server, role: &str, path: &str, recipe: &str) -> Result<Row> {
    let edit = |edition: usize| {
        write("lab/recipes/last/recipe.yaml", &format!("{recipe}  - run: touch /edition-{edition}\n"))?;
        seconds(|| {
            commit().and_then(|_| {
                server.by(&format!("run {role} --require-current --wait 1h -- test -e /edition-{edition}"))
            })
        })
    };
    let mut floors = Vec::new();
    let ours = Sample::of(3, |round| {
        server.at_rest(0)?;
        let took = edit(round)?;
        let log = server.by(&format!("logs {role}"))?;
        ensure!(log.contains("from a layer: one, two, three, four ("), "it used no layer:\n{log}");
        floors.push(floor(server, role)?);
        Ok(took)
    })?;
    let floor = Sample::of(floors.len(), |round| Ok(floors[round]))?;
    let ratio = ours.median() / floor.median();
    Ok(Row {
        path: format!("Edit to the last of 5 recipes, {path}"),
        ours: ours.show("s"),
        baseline: format!("that recipe, a freeze and a clone: {}", floor.show("s")),
        target: format!("{ratio:.2}x of it, against {TARGET}x"),
        met: ratio <= TARGET,
    })
}

pub fn measure() -> Result<Vec<Row>> {
    output(Command::new(&*BENCHYARD).args(["init", "."]))?;
    workload::files("").into_iter().try_for_each(|(path, content)| write(path, &content))?;
    sh("rm lab/roles/* lab/jobs/*; mv lab/recipes/thirty lab/recipes/last")?;
    let thirty = fs::read_to_string("lab/recipes/last/recipe.yaml")?;
    for (path, content) in [
        ("./benchyard.yaml", SETTINGS),
        ("lab/recipes/one/recipe.yaml", "steps: [package: [nginx, rsync]]"),
        ("lab/recipes/two/recipe.yaml", "steps: [service: nginx]"),
        ("lab/recipes/three/recipe.yaml", "steps: [user: shop]"),
        ("lab/recipes/four/recipe.yaml", "steps: [run: head -c 100M /dev/zero >/srv/data]"),
    ] {
        write(path, content)?;
    }
    commit()?;
    let (server, mut rows) = (Server::start()?, Vec::new());
    server.at_rest(0)?;
    for (kind, shown) in [("vm", "VM"), ("container", "container")] {
        eprintln!("building the role as a {shown}");
        write("lab/recipes/last/recipe.yaml", &thirty)?;
        // Its own name, or the role would move, and serve from where it was meanwhile.
        let role = format!("five-{kind}");
        sh("rm -f lab/roles/*")?;
        write(
            &format!("lab/roles/{role}.yaml"),
            &workload::role("one, two, three, four, last", &format!("runs_on: {kind}")),
        )?;
        commit()?;
        server.by(&format!("run {role} --require-current --wait 1h -- true"))?;
        rows.push(compare(&server, &role, &format!("of 30 small steps, {shown}"), &thirty)?);
        rows.push(compare(
            &server,
            &role,
            &format!("which installs a package, {shown}"),
            "steps:\n  - package: tree\n",
        )?);
    }
    Ok(rows)
}
