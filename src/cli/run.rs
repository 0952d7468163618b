//! `run`: the CI job's one command.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use benchyard_agent::files::passes_link;
use benchyard_agent::frame::Kind;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use reqwest::Method;

use super::client::{Client, body_reader};
use super::copy::archive_body;
use super::lease::Choice;
use super::report::failure_line;
use super::screen::{Output, Wait, print_json, say, say_if_behind, word};
use super::upload::Upload;
use super::{interruption, variable};
use crate::ids::RunId;
use crate::job::{ERRORED, RunFile, RunRequest, TestOutcome, inside};
use crate::store::RunState;
use crate::units::Span;
use crate::web::runs::{RunView, TestFilter};

const SHOWN_FAILURES: usize = 10;

#[derive(clap::Args)]
#[command(after_help = "Exits with the command's status; with 1 if a test failed, 124 at the time-out, and 125 if \
    Benchyard or the bench failed or declared results are missing.")]
pub struct Run {
    /// The command runs on the last one's bench, and reaches the others by their roles' names
    #[arg(required_unless_present = "lease", value_name = "ROLE")]
    roles: Vec<String>,
    /// Copy this folder into /work, where the command starts; without .git, .env and what .benchyardignore names
    #[arg(long, value_name = "DIR")]
    upload: Option<PathBuf>,
    /// JUnit, TRX or TAP files that the command writes
    #[arg(long, value_name = "GLOB")]
    results: Vec<String>,
    /// Other files to keep
    #[arg(long, value_name = "GLOB")]
    artifacts: Vec<String>,
    /// Split the test files over this many benches; each one's files follow the command, or replace its argument {files}
    #[arg(long, value_name = "COUNT", conflicts_with = "lease")]
    shards: Option<u32>,
    /// The files to split, where a leading ! excludes; by default those named like test_*.py or *.test.js
    #[arg(long, value_name = "GLOB", requires = "shards")]
    test_files: Vec<String>,
    /// Fetch result files and artifacts into this folder afterwards
    #[arg(long, value_name = "DIR")]
    download: Option<PathBuf>,
    /// Keep the bench of a failed run for this long
    #[arg(long, value_name = "TIME", conflicts_with = "lease")]
    keep_on_failure: Option<Span>,
    /// Set a variable; NAME alone passes on its value here
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Like --env, but masked in the output and not stored
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    secret_env: Vec<(String, String)>,
    /// End the command after this long
    #[arg(long, value_name = "TIME", default_value = "1h")]
    timeout: Span,
    /// Give up if there is no bench after this long
    #[arg(long, value_name = "TIME", default_value = "30m")]
    wait: Span,
    #[command(flatten)]
    choice: Choice,
    /// Run on this lease's bench, and leave it leased
    #[arg(long, value_name = "ID", conflicts_with = "Choice")]
    lease: Option<String>,
    /// Record where the run came from, such as the CI job's page
    #[arg(long, value_name = "URL")]
    link: Option<String>,
    /// Let tests in quarantine fail the run as others do
    #[arg(long)]
    no_quarantine: bool,
    /// The program and its arguments, passed as they are
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

impl Run {
    pub async fn execute(mut self, client: &Client, json: bool) -> Result<u8> {
        let upload = self.upload.as_deref().map(Upload::scan).transpose()?.map(Arc::new);
        if let Some(dir) = &self.download {
            std::fs::create_dir_all(dir).with_context(|| format!("cannot download into {}", dir.display()))?;
        }
        let Choice { image, reference, with_secrets, require_current, priority } = self.choice;
        let request = RunRequest {
            role: self.roles.pop(),
            with: self.roles,
            image,
            reference,
            with_secrets,
            priority,
            lease: self.lease,
            command: self.command,
            env: self.env.into_iter().collect(),
            secret_env: self.secret_env.into_iter().collect(),
            upload: upload.is_some(),
            results: self.results,
            artifacts: self.artifacts,
            shards: self.shards,
            test_files: self.test_files,
            keep_on_failure: self.keep_on_failure,
            timeout: self.timeout,
            wait: self.wait,
            require_current,
            heartbeat: true,
            link: self.link,
            no_quarantine: self.no_quarantine,
        };
        let mut interrupted = std::pin::pin!(interruption()?);
        let run: RunView = tokio::select! {
            run = client.create("runs", &request) => run?,
            status = &mut interrupted => return Ok(status),
        };
        let (id, wait) = (run.id.to_string(), Mutex::new(Wait::default()));
        let work = async {
            if let Some(upload) = upload {
                say(upload.describe());
                let body = archive_body(move |to| upload.write(to));
                client.insist(|| Ok(client.request(Method::PUT, &["runs", &id, "upload"]).body(body()?))).await?;
            }
            follow(client, &id, true, json, || wait.lock().end()).await?;
            client.get::<RunView>(&["runs", &id]).await
        };
        let outcome = tokio::select! {
            run = work => run.map_err(Err),
            failure = beat(client, &run, &wait) => Err(Err(failure)),
            status = &mut interrupted => Err(Ok(status)),
        };
        wait.lock().end();
        let run = match outcome {
            Ok(run) => run,
            Err(cut_short) => {
                // If this doesn't get through, the missing heartbeat ends the run.
                let cancel = client
                    .once(client.request(Method::POST, &["runs", &id, "cancel"]).timeout(Duration::from_secs(15)));
                cancel.await.inspect(|_| say(format_args!("cancelled run {id}"))).ok();
                return cut_short;
            }
        };
        let conclusion = async {
            conclude(client, &run, json).await?;
            match &self.download {
                Some(dir) => download(client, run.id, dir).await,
                None => Ok(()),
            }
        };
        tokio::select! {
            concluded = conclusion => concluded.map(|()| run.exit_code.unwrap_or(ERRORED)),
            status = interrupted => Ok(status),
        }
    }
}

pub async fn follow(
    client: &Client,
    id: &str,
    to_the_end: bool,
    all_to_stderr: bool,
    before_output: impl Fn(),
) -> Result<()> {
    let mut output = Output::new(all_to_stderr);
    let pass = async |frame: benchyard_agent::frame::Frame| {
        before_output();
        if frame.kind == Kind::Exit { Ok(()) } else { output.pass(&frame).await }
    };
    client.frames(&["runs", id, "log"], to_the_end, pass).await
}

/// Keeps the run alive, and shows why it waits. Returns only a failure.
async fn beat(client: &Client, run: &RunView, wait: &Mutex<Wait>) -> anyhow::Error {
    let slow = run.heartbeat.map_or(Duration::MAX, |span| span.0 / 4).min(Duration::from_secs(5));
    let (started, mut queued) = (std::time::Instant::now(), true);
    loop {
        let quick = (started.elapsed() / 10).clamp(Duration::from_millis(300), Duration::from_secs(2));
        tokio::time::sleep(if queued { slow.min(quick) } else { slow }).await;
        // One that a frozen server has swallowed must not be the last.
        let request = || Ok(client.request(Method::POST, &["runs", &run.id.to_string(), "heartbeat"]));
        let answer = match client.insist_within(Duration::from_secs(5), request).await {
            Ok(answer) => answer,
            Err(error) => return error,
        };
        match answer.json().await {
            Ok(RunView { waiting: Some(waiting), .. }) => wait.lock().show(&waiting),
            Ok(run) => {
                queued = run.state == RunState::Queued;
                wait.lock().end();
            }
            // It broke off, and only the asking matters.
            Err(_) => {}
        }
    }
}

pub async fn conclude(client: &Client, run: &RunView, json: bool) -> Result<()> {
    run.bench.iter().for_each(say_if_behind);
    run.notes.iter().for_each(say);
    if run.tests.failed + run.tests.errored > 0 {
        let failed: Vec<TestOutcome> = client
            .call(Method::GET, &["runs", &run.id.to_string(), "tests"], &TestFilter { failed: Some(true) })
            .await?;
        failed
            .iter()
            .filter(|test| !run.quarantined.contains(&test.id))
            .take(SHOWN_FAILURES)
            .filter_map(|test| failure_line(test.outcome, &test.suite, &test.name, &test.more.message))
            .for_each(say);
    }
    let own = ("the bench".to_owned(), run.kept_until.zip(run.bench.as_ref().map(|bench| bench.id)));
    let shards = (1..).zip(&run.shards);
    let shards = shards.map(|(number, shard)| (format!("shard {number}'s bench"), shard.kept_until.zip(shard.bench)));
    for (which, (until, id)) in shards.chain([own]).filter_map(|(which, kept)| Some((which, kept?))) {
        say(format_args!("{which} is kept until {until}: `benchyard shell {id}`, then `benchyard release {id}`"));
    }
    let tests = if run.tests.total > 0 { format!(" ({})", run.tests) } else { String::new() };
    let reason = run.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    say(format_args!("run {} {}{tests}{reason}", run.id, word(run.state)));
    if json { print_json(run) } else { Ok(()) }
}

pub async fn download(client: &Client, run: RunId, dir: &Path) -> Result<()> {
    let id = run.to_string();
    let files: Vec<RunFile> = client.get(&["runs", &id, "files"]).await?;
    let saved = Cell::new(0usize);
    let fetch = async |file: &RunFile| {
        // The names are a bench's, so they may neither follow a link here nor reach git's hooks.
        let safe =
            |path: &PathBuf| !passes_link(dir, path) && !path.iter().any(|part| part.eq_ignore_ascii_case(".git"));
        let Some(target) = inside(&file.path).filter(safe).map(|path| dir.join(path)) else {
            say(format_args!("{} was not downloaded: it would go into .git or through a link", file.path));
            return Ok(());
        };
        let response = client
            .insist(|| Ok(client.request(Method::GET, &["runs", &id, "file"]).query(&[("path", &file.path)])))
            .await?;
        save(response, &target).await.map(|()| saved.update(|count| count + 1))
    };
    futures_util::stream::iter(files.iter().map(Ok)).try_for_each_concurrent(8, fetch).await?;
    say(format_args!(
        "downloaded {} file{} to {}",
        saved.get(),
        if saved.get() == 1 { "" } else { "s" },
        dir.display()
    ));
    Ok(())
}

pub async fn save(response: reqwest::Response, file: &Path) -> Result<()> {
    let write = async {
        file.parent().map(std::fs::create_dir_all).transpose()?;
        tokio::io::copy_buf(&mut body_reader(response), &mut tokio::fs::File::create(file).await?).await
    };
    write.await.map(drop).with_context(|| format!("cannot write {}", file.display()))
}
