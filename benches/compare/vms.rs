//! Warm and empty pools, recipes and memory, against plain libvirt on the same Debian guest.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::baseline::Baseline;
use crate::{BENCHYARD, Comparison, Sample, Server, commit, output, seconds, sh, workload};

/// Lets a machine that has just started come to rest before it is measured.
pub const REST: Duration = Duration::from_secs(10);

/// The memory that a VM's QEMU shares with no other process.
pub fn private_mebibytes(domain: &str) -> Result<f64> {
    let pid = fs::read_to_string(format!("/run/libvirt/qemu/{domain}.pid"))?;
    let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", pid.trim()))?;
    let private = rollup
        .lines()
        .filter(|line| line.starts_with("Private_"))
        .filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok());
    Ok(private.sum::<f64>() / 1024.0)
}

/// Returns the warm benches' domains.
pub fn set_warm(server: &Server, warm: usize) -> Result<Vec<String>> {
    fs::write("lab/roles/plain.yaml", workload::role("ssh", &format!("pool: {{ warm: {warm} }}")))?;
    commit()?;
    server.by("run plain --require-current -- true")?;
    server.at_rest(warm)?;
    Ok(sh("virsh -q list --name")?.lines().filter(|name| name.starts_with("benchyard-")).map(String::from).collect())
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
    set_warm(&server, 0)?;
    Ok((server, baseline))
}

pub fn measure() -> Result<Vec<Comparison>> {
    let (server, baseline) = set_up()?;
    eprintln!("measuring Benchyard");
    let run_true = |warm| {
        server.at_rest(warm)?;
        seconds(|| server.by("run plain -- true"))
    };
    let empty = Sample::of(21, |_| run_true(0))?;
    let idle = set_warm(&server, 3)?;
    std::thread::sleep(REST);
    let clone_memory = Sample::of(idle.len(), |index| private_mebibytes(&idle[index]))?;
    let warm = Sample::of(21, |_| run_true(3))?;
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
    let restored_memory = Sample::of(1, |_| baseline.restored_memory())?;
    let ansible = Sample::of(1, |_| baseline.playbook())?;

    println!("Guests run {}.", if baseline.kvm { "under KVM" } else { "emulated" });
    Ok(vec![
        ("`run -- true`, warm pool", warm, "`ssh true`", ssh, "s", 4),
        ("`run -- true`, empty pool", empty, "boot, then `ssh true`", boot, "s", 25),
        ("30-step recipe", recipe, "Ansible, pipelining", ansible, "s", 30),
        ("Private memory of an idle clone", clone_memory, "`virsh restore`", restored_memory, "MiB", 3),
    ])
}
