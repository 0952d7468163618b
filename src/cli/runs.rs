//! `runs`, `logs`, `download`, `cancel`, `junit` and `approve`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::Method;

use super::client::Client;
use super::screen::{age, or_dash, print, print_json, print_table, say, word};
use crate::ids::RunId;
use crate::moment::Moment;
use crate::pool::PoolStatus;
use crate::store::RunState;
use crate::units::Span;
use crate::web::runs::{Page, RunView};

#[derive(clap::Args)]
pub struct Runs {
    /// Only this job's
    #[arg(long)]
    job: Option<String>,
    /// Only those in this state
    #[arg(long, value_enum)]
    state: Option<RunState>,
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
