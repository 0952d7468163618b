//! `jobs`, `start`, `rerun` and `pause`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use reqwest::Method;

use super::client::Client;
use super::run::{conclude, follow};
use super::screen::{Wait, age, or_dash, print, print_json, print_table, roughly, say, word};
use super::variable;
use crate::ids::RunId;
use crate::job::{ERRORED, JobStatus, StartWish};
use crate::moment::Moment;
use crate::store::RunState;
use crate::web::runs::RunView;

pub async fn list(client: &Client, json: bool) -> Result<()> {
    let jobs: Vec<JobStatus> = client.get(&["jobs"]).await?;
    if json {
        return print_json(&jobs);
    }
    let row = |job: &JobStatus| {
        let last = job.last_run.as_ref();
        let on = match job.cells {
            0 => "broken; see below".into(),
            _ if job.on.is_empty() => "by hand".into(),
            _ => job.on.join("; "),
        };
        let on = job.paused_by.iter().fold(on, |on, user| format!("paused by {user}; {on}"));
        [
            job.name.clone(),
            or_dash(last.map(|run| run.id)),
            or_dash(last.map(|run| word(run.state))),
            or_dash(last.map(|run| age(run.created_at))),
            or_dash(job.next_due.map(|due| roughly(due.since(Moment::now())))),
            on,
        ]
    };
    print_table(["JOB", "LAST RUN", "STATE", "AGE", "DUE IN", "STARTS"], jobs.iter().map(row))?;
    for job in &jobs {
        let watching = job.watch_errors.iter().map(|(what, error)| format!("cannot watch {what}: {error}"));
        let lines: String = job.problems.iter().cloned().chain(watching).map(|line| format!("\n  {line}")).collect();
        if !lines.is_empty() {
            print(format_args!("\n{}:{lines}", job.name))?;
        }
    }
    Ok(())
}

/// What to tell someone who has asked for the logs of a job, if `name` is one.
pub async fn instead_of_logs(client: &Client, name: &str) -> Option<anyhow::Error> {
    let jobs: Vec<JobStatus> = client.get(&["jobs"]).await.ok()?;
    let mend = match jobs.into_iter().find(|job| job.name == name)?.last_run {
        Some(last) => {
            format!("`benchyard logs {}` shows the last, and `benchyard runs --job {name}` lists all", last.id)
        }
        None => format!("`benchyard start {name} --follow` makes the first"),
    };
    Some(anyhow!("{name} is a job, and logs belong to its runs; {mend}"))
}

#[derive(clap::Args)]
pub struct Pause {
    job: String,
    /// Resume it, with one run for each ref, package or followed job that has changed meanwhile
    #[arg(long)]
    undo: bool,
}

impl Pause {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let (name, method) = (&self.job, if self.undo { Method::DELETE } else { Method::PUT });
        client.once(client.request(method, &["jobs", name, "pause"])).await?;
        say(match self.undo {
            true => format!("job {name} starts runs again"),
            false => format!("job {name} starts no new run; `benchyard pause {name} --undo` resumes it"),
        });
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Following {
    /// Show the output, and exit as `run` does, with the status of the first run that did not pass
    #[arg(long, short)]
    follow: bool,
}

#[derive(clap::Args)]
pub struct Start {
    job: String,
    /// Give one of the job's parameters a value
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
    param: Vec<(String, String)>,
    /// Check out this branch, tag or commit instead of the job's own
    #[arg(long = "ref", value_name = "REF")]
    reference: Option<String>,
    #[command(flatten)]
    following: Following,
}

impl Start {
    pub async fn execute(self, client: &Client, json: bool) -> Result<u8> {
        let wish = StartWish { parameters: self.param.into_iter().collect(), reference: self.reference };
        let mut runs: Vec<RunView> = client.post(&["jobs", &self.job, "start"], &wish).await?;
        let status = self.following.see(client, &mut runs, json).await?;
        if json { print_json(&runs).map(|()| status) } else { Ok(status) }
    }
}

#[derive(clap::Args)]
pub struct Rerun {
    run: RunId,
    #[command(flatten)]
    following: Following,
}

impl Rerun {
    pub async fn execute(self, client: &Client, json: bool) -> Result<u8> {
        let mut runs: [RunView; 1] = [client.post(&["runs", &self.run.to_string(), "rerun"], &()).await?];
        let status = self.following.see(client, &mut runs, json).await?;
        if json { print_json(&runs[0]).map(|()| status) } else { Ok(status) }
    }
}

impl Following {
    /// Prints the runs' ids, or follows one after the other to its verdict. Leaving cancels none.
    async fn see(&self, client: &Client, runs: &mut [RunView], json: bool) -> Result<u8> {
        if !self.follow {
            return runs.iter().filter(|_| !json).try_for_each(|run| print(run.id)).map(|()| 0);
        }
        for run in runs.iter_mut() {
            let (id, mut wait) = (run.id.to_string(), Wait::default());
            say(format_args!("run {id} of {}", run.title()));
            let mut pause = Duration::from_millis(20);
            while run.state == RunState::Queued {
                run.waiting.as_ref().inspect(|waiting| wait.show(waiting));
                tokio::time::sleep(pause).await;
                (*run, pause) = (client.get(&["runs", &id]).await?, (pause * 2).min(Duration::from_secs(1)));
            }
            wait.end();
            follow(client, &id, true, json, || ()).await?;
            *run = client.get(&["runs", &id]).await?;
            conclude(client, run, false).await?;
        }
        Ok(runs.iter().map(|run| run.exit_code.unwrap_or(ERRORED)).find(|&status| status != 0).unwrap_or(0))
    }
}
