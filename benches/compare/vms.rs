//! Warm and empty pools, recipes and memory, against plain libvirt on the same Debian guest.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::baseline::Baseline;
use crate::memory::{cost_of_a_bench, private_mebibytes};
use crate::{BENCHYARD, Row, Sample, Server, commit, output, seconds, sh, workload};

/// Lets a machine that has just started come to rest before it is measured.
pub const REST: Duration = Duration::from_secs(10);

/// Returns the domain of the paused clone of `plain`, the role that was used last.
fn await_ahead(server: &Server) -> Result<String> {
    for _ in 0..600 {
        let providers: Value = serde_json::from_str(&server.by("providers --json")?)?;
        if let Some(bench) = providers[0]["ahead"][0].as_str() {
            return sh(&format!("virsh -q list --name | grep {bench}"));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    anyhow::bail!("no clone was started ahead")
}

/// Returns the warm benches' domains.
pub fn set_warm(server: &Server, warm: usize) -> Result<Vec<String>> {
    server.set_warm(&workload::role("ssh", ""), warm)?;
    Ok(sh("virsh -q list --state-running --name")?
        .lines()
        .filter(|name| name.starts_with("benchyard-"))
        .map(String::from)
        .collect())
}

/// A server with the role `plain` and no bench, and the same disk as a VM that has not booted.
pub fn set_up() -> Result<(Server, Baseline)> {
    output(Command::new(&*BENCHYARD).args(["init", "."]))?;
    sh("rm lab/roles/* lab/jobs/*; ssh-keygen -q -t ed25519 -N '' -f key")?;
    for (path, content) in workload::files(&fs::read_to_string("key.pub")?) {
        fs::create_dir_all(Path::new(path).parent().context("no folder")?)?;
        fs::write(path, content)?;
    }
    commit()?;
    let server = Server::start()?;
    server.at_rest(0)?;

    eprintln!("building the image");
    server.by("run baseline -- true")?;
    let baseline = Baseline::from_snapshot(!server.by("doctor")?.contains("VMs are emulated"))?;
    sh("rm lab/roles/baseline.yaml")?;
    set_warm(&server, 0)?;
    Ok((server, baseline))
}

/// Jobs one after the other, each on a clean VM. Returns the seconds for each.
fn in_a_row(server: &Server, jobs: u32) -> Result<f64> {
    let all = seconds(|| (0..jobs).try_for_each(|_| server.by("run plain -- mkdir /used").map(drop)))?;
    Ok(all / f64::from(jobs))
}

pub fn measure() -> Result<Vec<Row>> {
    let (server, baseline) = set_up()?;
    eprintln!("measuring Benchyard");
    let run_true = |warm| {
        server.at_rest(warm)?;
        seconds(|| server.by("run plain -- true"))
    };
    let empty = Sample::of(21, |_| await_ahead(&server).and_then(|_| run_true(0)))?;
    let ahead = await_ahead(&server)?;
    server.at_rest(0)?;
    let ahead_memory = Sample::of(1, |_| private_mebibytes(&ahead))?;
    let idle = set_warm(&server, 3)?;
    std::thread::sleep(REST);
    let clone_memory = Sample::of(idle.len(), |index| private_mebibytes(&idle[index]))?;
    let warm = Sample::of(21, |_| run_true(3))?;
    let jobs = Sample::of(1, |_| in_a_row(&server, 100))?;
    eprintln!("  empty: {}; warm: {}; in a row: {}", empty.show("s"), warm.show("s"), jobs.show("s"));
    let cost = cost_of_a_bench("VM", |warm| set_warm(&server, warm).map(drop))?;
    set_warm(&server, 0)?;
    let recipe = Sample::of(3, |round| {
        server.by(&format!("run thirty-{round} -- true"))?;
        server.at_rest(0)?;
        let log = server.by(&format!("logs thirty-{round}"))?;
        ensure!(log.matches("\nchanged").count() == 30, "not 30 changes:\n{log}");
        Ok(log
            .split_once("applied 30 steps in ")
            .and_then(|(_, rest)| rest.split_once('s'))
            .context("no total in the log")?
            .0
            .parse()?)
    })?;

    eprintln!("measuring the baselines");
    let boot = Sample::of(3, |_| baseline.boot())?;
    let ssh = Sample::of(21, |_| seconds(|| baseline.ssh_true()))?;
    let revert = baseline.reverts()?;
    let restores = Sample::of(1, |_| baseline.in_a_row(20))?;
    let restored_memory = Sample::of(1, |_| baseline.restored_memory())?;
    let ansible = Sample::of(1, |_| baseline.playbook())?;

    println!("Guests run {}.", if baseline.kvm { "under KVM" } else { "emulated" });
    let compared = [
        ("`run -- true`, warm pool", warm, "`ssh true`", ssh, "s", 8),
        ("`run -- true`, empty pool", empty.clone(), "boot, then `ssh true`", boot, "s", 60),
        ("`run -- true`, empty pool", empty, "`virsh snapshot-revert`, then `ssh true`", revert, "s", 8),
        ("Each of 100 jobs in a row", jobs, "`virsh restore`, ssh, `virsh destroy`", restores, "s", 3),
        ("30-step recipe", recipe, "Ansible, pipelining", ansible, "s", 30),
        ("Private memory of an idle clone", clone_memory, "`virsh restore`", restored_memory, "MiB", 3),
    ];
    let ahead = Row::report("Private memory of a clone started ahead", ahead_memory.show("MiB"));
    Ok(compared.into_iter().map(Row::from).chain([ahead, cost]).collect())
}
