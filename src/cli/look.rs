//! The commands that look and steer.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::Method;

use super::client::Client;
use super::screen::{print, print_json, print_table, say};
use crate::ids::RunId;
use crate::moment::Moment;
use crate::pool::{BenchStatus, LabStatus, PoolStatus, ProviderStatus};
use crate::store::{Phase, RunState};
use crate::units::Span;
use crate::web::leases::LeaseView;
use crate::web::runs::{Page, RunView};
pub use crate::web::word;

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// To the second, or to the minute once it is long.
pub fn roughly(span: Duration) -> Span {
    let seconds = span.as_secs();
    Span(Duration::from_secs(if seconds < 600 { seconds } else { seconds / 60 * 60 }))
}

pub fn age(at: Moment) -> String {
    roughly(Moment::now().since(at)).to_string()
}

pub async fn pools(client: &Client, json: bool) -> Result<()> {
    let pools: Vec<PoolStatus> = client.get(&["pools"]).await?;
    if json {
        return print_json(&pools);
    }
    let row = |pool: &PoolStatus| {
        let state = match (&pool.error, &pool.building, &pool.short) {
            (_, Some(doing), _) => format!("building {}: {doing}", pool.lab_version.as_deref().unwrap_or_default()),
            (Some(_), ..) if pool.version.is_some() => "serving, but see below".into(),
            (Some(_), ..) => "broken; see below".into(),
            (_, _, Some(why)) => why.lines().next().unwrap_or_default().into(),
            _ if pool.version.is_none() => "built when first asked for".into(),
            _ if pool.version != pool.lab_version => "behind the lab; its build waits for room".into(),
            _ => String::new(),
        };
        let [warm, leased, starting, waiting] =
            [pool.warm, pool.leased, pool.starting, pool.waiting].map(|count| count.to_string());
        [pool.role.clone(), or_dash(pool.version.as_ref()), warm, leased, starting, waiting, state]
    };
    print_table(["ROLE", "VERSION", "WARM", "LEASED", "STARTING", "WAITING", ""], pools.iter().map(row))?;
    pools
        .iter()
        .filter_map(|pool| Some((&pool.role, pool.error.as_ref()?)))
        .try_for_each(|(role, error)| print(format_args!("\n{role}: {error}")))?;
    let (lab, providers): (LabStatus, Vec<ProviderStatus>) =
        tokio::try_join!(client.get(&["lab"]), client.get(&["providers"]))?;
    lab.error.inspect(|error| say(format_args!("the lab stays at commit {:.12}: {error}", lab.commit)));
    for provider in providers {
        provider
            .error
            .iter()
            .chain(&provider.notices)
            .for_each(|notice| say(format_args!("provider {}: {notice}", provider.name)));
    }
    Ok(())
}

pub async fn benches(client: &Client, json: bool) -> Result<()> {
    let benches: Vec<BenchStatus> = client.get(&["benches"]).await?;
    if json {
        return print_json(&benches);
    }
    let row = |bench: BenchStatus| {
        let left = bench.expires_at.map(|at| roughly(at.since(Moment::now())));
        [
            bench.id.to_string(),
            or_dash(bench.name),
            bench.role,
            bench.role_version,
            bench.provider,
            bench.phase.filter(|&phase| phase != Phase::Running).map_or(word(bench.state), word),
            or_dash(bench.lease),
            or_dash(left),
            bench.doing.unwrap_or_default(),
        ]
    };
    print_table(
        ["BENCH", "NAME", "ROLE", "VERSION", "PROVIDER", "STATE", "LEASE", "LEFT", ""],
        benches.into_iter().map(row),
    )
}

pub async fn leases(client: &Client, json: bool) -> Result<()> {
    let leases: Vec<LeaseView> = client.get(&["leases"]).await?;
    if json {
        return print_json(&leases);
    }
    let row = |lease: LeaseView| {
        let left = lease.grace_until.or(lease.expires_at).map(|at| roughly(at.since(Moment::now())));
        let benches = lease.benches.iter().map(|bench| bench.name.as_str()).collect::<Vec<_>>().join(" ");
        [
            lease.id.to_string(),
            or_dash(lease.name),
            lease.grace_until.map_or(word(lease.state), |_| "recoverable".into()),
            lease.owner,
            word(lease.priority),
            or_dash(left),
            lease.waiting.map_or(benches, |waiting| waiting.reason),
        ]
    };
    print_table(["LEASE", "NAME", "STATE", "USER", "PRIORITY", "LEFT", "BENCHES"], leases.into_iter().map(row))
}

#[derive(clap::Args)]
pub struct Runs {
    /// Only this job's
    #[arg(long)]
    job: Option<String>,
    /// Only those in this state
    #[arg(long, value_enum)]
    state: Option<crate::store::RunState>,
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1000))]
    limit: u32,
    /// Only those older than this run
    #[arg(long, value_name = "RUN")]
    before: Option<RunId>,
    /// List the repeats of this run, which are otherwise left out
    #[arg(long, value_name = "RUN")]
    repeats_of: Option<RunId>,
}

impl Runs {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        let runs: Vec<RunView> = client
            .call(
                Method::GET,
                &["runs"],
                &Page {
                    job: self.job,
                    state: self.state,
                    limit: Some(self.limit),
                    before: self.before,
                    repeats_of: self.repeats_of,
                },
            )
            .await?;
        if json {
            return print_json(&runs);
        }
        let row = |run: RunView| {
            let took = run.started_at.map(|at| Span(run.finished_at.unwrap_or(Moment::now()).since(at)));
            let tests = (run.tests.total > 0).then(|| format!("{}/{}", run.tests.passed, run.tests.total));
            let command = shlex::try_join(run.command.iter().map(String::as_str))
                .unwrap_or_default()
                .replace('\n', " ")
                .chars()
                .take(60)
                .collect();
            let what = run.cause.as_ref().map_or(command, |cause| format!("{}: {cause}", run.title()));
            [
                run.id.to_string(),
                run.role,
                word(run.state),
                or_dash(run.exit_code),
                or_dash(tests),
                age(run.created_at),
                or_dash(took),
                what,
            ]
        };
        print_table(["RUN", "ROLE", "STATE", "EXIT", "PASSED", "AGE", "TOOK", "WHAT"], runs.into_iter().map(row))
    }
}

#[derive(clap::Args)]
pub struct Logs {
    #[arg(value_name = "RUN|ROLE")]
    of: String,
    /// Go on until the run or the build is over
    #[arg(long, short)]
    follow: bool,
}

impl Logs {
    async fn of_role(&self, client: &Client) -> Result<()> {
        let mut shown = String::new();
        loop {
            // Asked first, so that the log that follows is complete.
            let pools: Vec<PoolStatus> = if self.follow { client.get(&["pools"]).await? } else { Vec::new() };
            let log = client.once(client.request(Method::GET, &["pools", &self.of, "log"])).await?.text().await?;
            let whole_lines = &log[..log.rfind('\n').map_or(0, |end| end + 1)];
            whole_lines.strip_prefix(&shown).unwrap_or(whole_lines).lines().try_for_each(print)?;
            shown = whole_lines.into();
            if !pools.iter().any(|pool| pool.role == self.of && pool.building.is_some()) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    pub async fn execute(self, client: &Client) -> Result<()> {
        if self.of.parse::<RunId>().is_err() {
            return match self.of_role(client).await {
                Err(error) => Err(super::jobs::instead_of_logs(client, &self.of).await.unwrap_or(error)),
                shown => shown,
            };
        }
        super::run::follow(client, &self.of, self.follow, false, || ()).await?;
        let run: RunView = client.get(&["runs", &self.of]).await?;
        run.notes.iter().for_each(say);
        if run.state == RunState::Queued {
            let why = run.waiting.map(|waiting| format!(": {}", waiting.reason)).unwrap_or_default();
            say(format_args!("run {0} has not started{why}; `benchyard logs {0} --follow` waits for it", run.id));
        }
        run.reason.inspect(|reason| say(format_args!("run {} {}: {reason}", run.id, word(run.state))));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Download {
    run: RunId,
    /// The folder to put them in [default: the run's id]
    dir: Option<PathBuf>,
    /// Fetch them with the log and the report as RUN.tar.gz, by default into this folder
    #[arg(long)]
    archive: bool,
}

impl Download {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let id = self.run.to_string();
        if self.archive {
            let archive = client.once(client.request(Method::GET, &["runs", &id, "archive"])).await?;
            let file = self.dir.unwrap_or(".".into()).join(format!("{id}.tar.gz"));
            return super::run::save(archive, &file).await.and_then(|()| print(file.display()));
        }
        let RunView { state, .. } = client.get(&["runs", &id]).await?;
        ensure!(
            state.is_final(),
            "run {id} is {}, and its files are collected at its end; `benchyard logs {id} --follow` waits for that",
            word(state)
        );
        super::run::download(client, self.run, &self.dir.unwrap_or(id.into())).await
    }
}

pub async fn cancel(client: &Client, id: RunId, json: bool) -> Result<()> {
    let run: RunView = client.call(Method::POST, &["runs", &id.to_string(), "cancel"], &()).await?;
    let too_late = if run.state == RunState::Cancelled { "" } else { " before it could be cancelled" };
    say(format_args!("run {id} {}{too_late}", word(run.state)));
    if json { print_json(&run) } else { Ok(()) }
}

pub async fn junit(client: &Client, run: RunId) -> Result<()> {
    let xml = client.once(client.request(Method::GET, &["runs", &run.to_string(), "junit"])).await?.text().await?;
    print(xml.trim_end())
}

pub async fn approve(client: &Client, id: RunId, json: bool) -> Result<()> {
    let run: RunView = client.call(Method::POST, &["runs", &id.to_string(), "approve"], &()).await?;
    say(format_args!("run {id} is approved; `benchyard logs {id}` shows its output"));
    if json { print_json(&run) } else { Ok(()) }
}

pub async fn rebuild(client: &Client, role: &str) -> Result<()> {
    client.once(client.request(Method::POST, &["pools", role, "rebuild"])).await?;
    say(format_args!(
        "role {role} is due for a new build; `benchyard pools` and `benchyard logs {role}` show how far it is"
    ));
    Ok(())
}
