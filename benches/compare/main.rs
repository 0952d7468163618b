//! Times Benchyard and its baselines in one run. Run `scripts/bench`.

mod baseline;
mod browsers;
mod clients;
mod containers;
mod database;
mod events;
mod hand_over;
mod history;
mod layers;
mod memory;
mod pages;
mod pods;
mod results;
mod scale;
mod shards;
mod traffic;
mod transfers;
mod vms;
mod workload;

use std::fs;

use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// `BENCHYARD_BINARY` picks another build.
static BENCHYARD: LazyLock<String> =
    LazyLock::new(|| std::env::var("BENCHYARD_BINARY").unwrap_or(env!("CARGO_BIN_EXE_benchyard").into()));

/// The path, our sample, the baseline, its sample, the unit, and the ratio to reach.
type Comparison = (&'static str, Sample, &'static str, Sample, &'static str, u32);

struct Row {
    path: String,
    ours: String,
    baseline: String,
    target: String,
    met: bool,
}

impl Row {
    /// A figure with no target.
    fn report(path: &str, ours: String) -> Row {
        Row { path: path.into(), ours, baseline: String::new(), target: String::new(), met: true }
    }
}

impl From<Comparison> for Row {
    fn from((path, ours, name, theirs, unit, target): Comparison) -> Row {
        let ratio = theirs.median() / ours.median();
        Row {
            path: path.into(),
            ours: ours.show(unit),
            baseline: format!("{name}: {}", theirs.show(unit)),
            target: format!("{ratio:.1}x, against {target}x"),
            met: ratio >= f64::from(target),
        }
    }
}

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

async fn until<T>(what: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    for _ in 0..3000 {
        if let Ok(done) = attempt().await {
            return Ok(done);
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    attempt().await.with_context(|| format!("waited in vain for {what}"))
}

/// Measurements of one thing, in order of size.
#[derive(Clone)]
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

struct Server(Child);

impl Server {
    fn start() -> Result<Server> {
        Ok(Server(Command::new(&*BENCHYARD).arg("serve").stderr(fs::File::create("server.log")?).spawn()?))
    }

    fn by(&self, line: &str) -> Result<String> {
        self.by_program(&BENCHYARD, line)
    }

    fn by_program(&self, program: &str, line: &str) -> Result<String> {
        let token = fs::read_to_string("data/admin.token")?;
        output(
            Command::new(program)
                .args(line.split(' '))
                .env("BENCHYARD_TOKEN", token.trim())
                .env("BENCHYARD_URL", "http://127.0.0.1:7070"),
        )
    }

    /// Waits until there are just `warm` benches, all warm.
    fn at_rest(&self, warm: usize) -> Result<()> {
        for _ in 0..3000 {
            let benches: Vec<Value> = self
                .by("benches --json")
                .ok()
                .map(|json| serde_json::from_str(&json))
                .transpose()?
                .unwrap_or(vec![Value::Null]);
            if benches.len() == warm && benches.iter().all(|bench| bench["state"] == "warm") {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        anyhow::bail!("the pools did not come to rest:\n{}", self.by("pools")?)
    }

    /// Gives the role `plain` this text and this many warm benches.
    fn set_warm(&self, role: &str, warm: usize) -> Result<()> {
        fs::write("lab/roles/plain.yaml", format!("{role}\npool: {{ warm: {warm} }}\n"))?;
        commit()?;
        self.by("run plain --require-current -- true")?;
        self.at_rest(warm)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The sandbox removes its machines.
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn commit() -> Result<String> {
    sh(
        "cd lab; git add -A; git -c user.name=Benchmark -c user.email=benchmark@example.com commit -q --allow-empty -m change",
    )
}

fn main() -> Result<()> {
    ensure!(std::env::var_os("BENCHYARD_SANDBOX").is_some(), "run scripts/bench");
    let dir = tempfile::tempdir()?;
    std::env::set_current_dir(&dir)?;
    println!("{}.", sh("echo $(nproc) cores, $(sed -n 's/^model name.*: //p' /proc/cpuinfo | head -1)")?);
    let rows = match std::env::args().nth(1).as_deref() {
        Some("vms") => vms::measure()?,
        Some("browsers") => browsers::measure()?,
        Some("traffic") => traffic::measure()?,
        Some("containers") => containers::measure()?,
        Some("events") => events::measure()?,
        Some("hand-over") => hand_over::measure()?,
        Some("history") => history::measure()?,
        Some("layers") => layers::measure()?,
        Some("results") => results::measure()?,
        Some("scale") => scale::measure()?,
        Some("shards") => shards::measure()?,
        Some("transfers") => transfers::measure()?,
        Some("pages") => pages::measure()?,
        Some("pods") => pods::measure()?,
        _ => anyhow::bail!("run scripts/bench"),
    };
    println!("\n| Path | Benchyard | Baseline | Target |\n|---|---|---|---|");
    for Row { path, ours, baseline, target, met } in rows {
        let verdict = if target.is_empty() {
            ""
        } else if met {
            ": met"
        } else {
            ": missed"
        };
        println!("| {path} | {ours} | {baseline} | {target}{verdict} |");
    }
    Ok(())
}
