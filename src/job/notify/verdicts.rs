//! Who hears of a run's verdict, and what they are told.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Notice;
use super::changes::Changes;
use super::text::Text;
use crate::ids::RunId;
use crate::job::{Cause, Order, Runs, Summary};
use crate::lab::{Cell, Job, NotifyOn};
use crate::moment::Moment;
use crate::results::Counts;
use crate::settings::Settings;
use crate::store::{Run, RunState, Series, Transaction};

const MAX_FAILED_TESTS: usize = 50;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    run: RunId,
    recovered: bool,
    last_pass: Option<RunId>,
}

/// A webhook's `data`.
#[derive(Serialize)]
pub struct Report {
    id: RunId,
    job: String,
    matrix: Cell,
    state: RunState,
    recovered: bool,
    reason: Option<String>,
    cause: Cause,
    tests: Counts,
    failed_tests: Vec<FailedTest>,
    since_last_pass: Option<Changes>,
    url: Option<String>,
    started_at: Option<Moment>,
    finished_at: Option<Moment>,
    #[serde(skip)]
    title: String,
    #[serde(skip)]
    notes: Vec<String>,
}

#[derive(Serialize)]
struct FailedTest {
    suite: String,
    name: String,
    message: String,
}

fn series(cause: &Cause) -> Series {
    cause.commit.as_ref().map_or_else(Series::default, |commit| Series {
        // A tag runs once, so the one before it is another tag.
        git_ref: if commit.reference.starts_with("refs/tags/") { "refs/tags/" } else { &commit.reference }.into(),
        proposed: commit.request.is_some() || cause.unwatched,
    })
}

fn title(run: &Run, cause: &Cause, recovered: bool) -> String {
    let cell = if run.cell.is_empty() { String::new() } else { format!(" ({})", run.cell) };
    let state = match run.state {
        RunState::Passed if recovered => "passes again",
        RunState::Passed => "passed",
        RunState::Failed => "failed",
        _ => "errored",
    };
    format!("{}{cell} {state}: {cause}", run.job.as_deref().unwrap_or_default())
}

/// The problems with a job's destinations.
pub(in crate::job) fn unknown_destinations(settings: &Settings, job: &Job) -> Vec<String> {
    let problem = |name: &String, takes_pagers: bool| match settings.destination(name) {
        Ok(known) if known.kind.is_pager() && !takes_pagers => {
            Some(format!("{name} {}", super::pagers::ONLY_INCIDENTS))
        }
        known => known.err().map(|error| error.to_string()),
    };
    let rules = job.monitor.iter().flat_map(|monitor| &monitor.rules);
    let of_rules = rules.flat_map(|rule| &rule.notify).filter_map(|name| problem(name, true));
    let problems: BTreeSet<_> =
        job.notify.iter().filter_map(|notify| problem(&notify.to, false)).chain(of_rules).collect();
    problems.into_iter().map(|problem| format!("cannot notify: {problem}")).collect()
}

impl Runs {
    /// A cancelled run has no verdict, so nobody hears of it.
    pub(in crate::job) async fn announce_verdict(&self, tx: &mut Transaction, run: &Run) -> Result<()> {
        if !run.state.is_final() || run.state == RunState::Cancelled {
            return Ok(());
        }
        let Some((job, cause)) = Order::of(run)?.job.zip(Cause::of(run)?) else { return Ok(()) };
        let (store, series) = (&self.pool.store, series(&cause));
        let before = store.record_verdict(tx, run, &series, cause.seen_at.unwrap_or(run.created_at)).await?;
        let passed = run.state == RunState::Passed;
        let recovered = passed && before.state.is_some_and(|state| state != RunState::Passed);
        let is_met = |on: &NotifyOn| match on {
            NotifyOn::Failure => !passed,
            NotifyOn::Recovery => recovered,
            NotifyOn::Always => true,
        };
        let told: BTreeSet<_> =
            job.notify.iter().filter(|notify| notify.on.iter().any(is_met)).map(|notify| &notify.to).collect();
        let notice = Notice::Verdict(Verdict { run: run.id, recovered, last_pass: before.last_pass });
        let (topic, about) =
            (format!("{} {}", job.name, run.cell), format!("{} {}", run.id, title(run, &cause, recovered)));
        for destination in told {
            for message in self.messages(destination, &topic, &about, &notice)? {
                store.enqueue(tx, &message).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn report(&self, verdict: &Verdict) -> Result<Report> {
        let run = self.get(verdict.run).await?;
        let (summary, cause) = (Summary::of(&run)?, Cause::of(&run)?.context("it is no job's run")?);
        let failed = self.first_failed_tests(run.id, MAX_FAILED_TESTS).await?.into_iter();
        let failed = failed.map(|test| FailedTest { suite: test.suite, name: test.name, message: test.more.message });
        let since_last_pass = match verdict.last_pass {
            Some(last_pass) => self.changes(last_pass, &run).await?,
            None => None,
        };
        Ok(Report {
            id: run.id,
            title: title(&run, &cause, verdict.recovered),
            matrix: Order::of(&run)?.cell,
            job: run.job.unwrap_or_default(),
            state: run.state,
            recovered: verdict.recovered,
            reason: summary.reason,
            notes: summary.notes,
            cause,
            tests: summary.tests,
            failed_tests: failed.collect(),
            since_last_pass,
            url: self.pool.settings.run_url(run.id),
            started_at: run.started_at,
            finished_at: run.finished_at,
        })
    }
}

impl Report {
    pub fn text(&self) -> Text {
        let mut text = Text { title: self.title.clone(), link: self.url.clone(), ..Text::default() };
        let mut reason = self.reason.as_deref().unwrap_or("passed").lines().map(|line| line.trim_start().to_owned());
        let heading = format!("Run {}: {}", self.id, reason.next().unwrap_or_default());
        let counts = (self.tests.total > 0).then(|| self.tests.to_string());
        text.say_with(heading, reason.chain(counts).chain(self.notes.iter().cloned()));
        let failed = self.failed_tests.iter().map(|FailedTest { suite, name, message }| {
            let (within, because) =
                (if suite.is_empty() { "" } else { " > " }, if message.is_empty() { "" } else { ": " });
            format!("{suite}{within}{name}{because}{message}")
        });
        text.list("Failed tests:", failed, (self.tests.failed + self.tests.errored) as usize);
        self.since_last_pass.iter().for_each(|changes| changes.describe(&mut text));
        text.say_with("Its output:", [format!("benchyard logs {}", self.id)]);
        text
    }
}
