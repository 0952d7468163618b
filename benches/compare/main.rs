//! Times Benchyard and its baselines in one run, on the same Debian guest. Run `scripts/bench`.

mod baseline;
mod events;
mod workload;

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use baseline::Baseline;

const BENCHYARD: &str = env!("CARGO_BIN_EXE_benchyard");
/// Lets a machine that has just started come to rest before it is measured.
const REST: Duration = Duration::from_secs(10);

fn sh(script: &str) -> Result<String> {
    output(Command::new("sh").args(["-ec", script]))
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    let (out, err) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{command:?} failed:\n{out}{err}");
    Ok(out.trim().into())
}

fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let started = Instant::now();
    work().map(|_| started.elapsed().as_secs_f64())
}

/// Measurements of one thing, in order of size.
struct Sample(Vec<f64>);

impl Sample {
    fn of(count: usize, measure: impl FnMut(usize) -> Result<f64>) -> Result<Sample> {
        let mut values = (0..count).map(measure).collect::<Result<Vec<_>>>()?;
        values.sort_by(f64::total_cmp);
        Ok(Sample(values))
    }

    fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    fn show(&self, unit: &str) -> String {
        let digits = if self.median() < 10.0 { 3 } else { 1 };
        format!(
            "{:.digits$} {unit} ({:.digits$} to {:.digits$}, n={})",
            self.median(),
            self.0[0],
            self.0[self.0.len() - 1],
            self.0.len()
        )
    }
}

/// The memory that a VM's QEMU shares with no other process.
fn private_mebibytes(domain: &str) -> Result<f64> {
    let pid = fs::read_to_string(format!("/run/libvirt/qemu/{domain}.pid"))?;
    let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", pid.trim()))?;
    let private = rollup
        .lines()
        .filter(|line| line.starts_with("Private_"))
        .filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok());
    Ok(private.sum::<f64>() / 1024.0)
}

struct Server(Child);

impl Server {
    fn by(&self, line: &str) -> Result<String> {
        let token = fs::read_to_string("data/admin.token")?;
        output(
            Command::new(BENCHYARD)
                .args(line.split(' '))
                .env("BENCHYARD_TOKEN", token.trim())
                .env("BENCHYARD_URL", "http://127.0.0.1:7070"),
        )
    }

    /// Waits until there are just `warm` benches, all warm, and returns their domains.
    fn at_rest(&self, warm: usize) -> Result<Vec<String>> {
        for _ in 0..3000 {
            let benches: Vec<Value> = self
                .by("benches --json")
                .ok()
                .map(|json| serde_json::from_str(&json))
                .transpose()?
                .unwrap_or(vec![Value::Null]);
            if benches.len() == warm && benches.iter().all(|bench| bench["state"] == "warm") {
                return Ok(sh("virsh -q list --name")?
                    .lines()
                    .filter(|name| name.starts_with("benchyard-"))
                    .map(String::from)
                    .collect());
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        anyhow::bail!("the pools did not come to rest:\n{}", self.by("pools")?)
    }

    fn set_warm(&self, warm: usize) -> Result<Vec<String>> {
        fs::write("lab/roles/plain.yaml", workload::role("ssh", &format!("pool: {{ warm: {warm} }}")))?;
        commit()?;
        self.by("run plain --require-current -- true")?;
        self.at_rest(warm)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The sandbox removes its machines.
        _ = self.0.kill();
    }
}

fn commit() -> Result<String> {
    sh(
        "cd lab; git add -A; git -c user.name=Benchmark -c user.email=benchmark@example.com commit -q --allow-empty -m change",
    )
}

fn main() -> Result<()> {
    ensure!(std::env::var_os("BENCHYARD_SANDBOX").is_some(), "run scripts/bench");
    if std::env::args().any(|word| word == "events") {
        return events::measure();
    }
    let dir = tempfile::tempdir()?;
    std::env::set_current_dir(&dir)?;
    output(Command::new(BENCHYARD).args(["init", "."]))?;
    sh("rm lab/roles/*; ssh-keygen -q -t ed25519 -N '' -f key")?;
    for (path, content) in workload::files(&fs::read_to_string("key.pub")?) {
        fs::create_dir_all(Path::new(path).parent().context("no folder")?)?;
        fs::write(path, content)?;
    }
    commit()?;
    let server = Server(Command::new(BENCHYARD).arg("serve").stderr(fs::File::create("server.log")?).spawn()?);
    server.at_rest(0)?;

    eprintln!("building the image");
    server.by("run baseline -- true")?;
    let baseline = Baseline::from_snapshot(!server.by("doctor")?.contains("VMs are emulated"))?;
    server.set_warm(0)?;

    eprintln!("measuring Benchyard");
    let run_true = |warm| {
        server.at_rest(warm)?;
        seconds(|| server.by("run plain -- true"))
    };
    let empty = Sample::of(21, |_| run_true(0))?;
    let idle = server.set_warm(3)?;
    std::thread::sleep(REST);
    let clone_memory = Sample::of(idle.len(), |index| private_mebibytes(&idle[index]))?;
    let warm = Sample::of(21, |_| run_true(3))?;
    server.set_warm(0)?;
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

    println!(
        "{}; guests run {}.\n",
        sh("echo $(nproc) cores, $(sed -n 's/^model name.*: //p' /proc/cpuinfo | head -1)")?,
        if baseline.kvm { "under KVM" } else { "emulated" }
    );
    println!("| Path | Benchyard | Baseline | | Ratio | Target |\n|---|---|---|---|---|---|");
    for (path, ours, name, theirs, unit, target) in [
        ("`run -- true`, warm pool", warm, "`ssh true`", ssh, "s", 4),
        ("`run -- true`, empty pool", empty, "boot, then `ssh true`", boot, "s", 25),
        ("30-step recipe", recipe, "Ansible, pipelining", ansible, "s", 30),
        ("Private memory of an idle clone", clone_memory, "`virsh restore`", restored_memory, "MiB", 3),
    ] {
        let ratio = theirs.median() / ours.median();
        let verdict = if ratio >= f64::from(target) { "met" } else { "missed" };
        println!(
            "| {path} | {} | {name} | {} | {ratio:.1}x | {target}x, {verdict} |",
            ours.show(unit),
            theirs.show(unit)
        );
    }
    Ok(())
}
