//! Every runner at a glance.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::IncidentView;
use super::incident::runner_title;
use super::rules::last_beat;
use crate::ids::RunId;
use crate::job::{Runs, is_picture};
use crate::lab::{Check, cell_label};
use crate::moment::Moment;
use crate::store::{Ended, RunState};
use crate::units::Span;

/// How many of a run's failed tests may give its screenshot.
const SEARCHED_FAILURES: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum RunnerState {
    Idle,
    Queued,
    Running,
    Paused,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct RunnerView {
    pub job: String,
    pub cell: String,
    pub state: RunnerState,
    /// The run that is queued or running.
    pub run: Option<RunId>,
    pub last_result: Option<RunnerResult>,
    /// The last run that did not pass.
    pub last_failure: Option<RunnerResult>,
    /// A picture among that run's files.
    pub screenshot: Option<String>,
    /// When its heartbeat is missed, unless a run ends first.
    pub deadline: Option<Moment>,
    /// The open ones.
    pub incidents: Vec<IncidentView>,
    pub paused_by: Option<String>,
    pub silenced_until: Option<Moment>,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct RunnerResult {
    pub run: RunId,
    pub state: RunState,
    pub finished_at: Moment,
    pub duration: Option<Span>,
}

impl From<&Ended> for RunnerResult {
    fn from(&Ended { id, state, started_at, finished_at, .. }: &Ended) -> RunnerResult {
        let duration = started_at.map(|at| Span(Duration::from_millis(finished_at.since(at).as_millis() as u64)));
        RunnerResult { run: id, state, finished_at, duration }
    }
}

impl RunnerView {
    pub fn title(&self) -> String {
        runner_title(&self.job, &self.cell)
    }
}

impl Runs {
    /// That of a failed test, or else any.
    async fn screenshot(&self, run: RunId) -> Result<Option<String>> {
        let mut pictures: Vec<_> = self.files(run).await?.into_iter().map(|file| file.path).collect();
        pictures.retain(|path| is_picture(path));
        let failed = self.first_failed_tests(run, SEARCHED_FAILURES).await?;
        let mut attached = failed.into_iter().flat_map(|test| test.more.attachments);
        Ok(attached.find(|path| pictures.contains(path)).or(pictures.into_iter().next()))
    }

    /// One job's runners or all.
    pub async fn board(&self, only: Option<&str>) -> Result<Vec<RunnerView>> {
        let (store, now, mut board) = (&self.pool.store, Moment::now(), Vec::new());
        let (mut runners, pauses, incidents) = (self.runners().await?, store.pauses().await?, self.incidents(0).await?);
        for job in
            self.monitored_jobs(&runners).await?.into_iter().filter(|job| only.is_none_or(|only| only == job.name))
        {
            let Some(monitor) = &job.monitor else { continue };
            let beats = monitor
                .rules
                .iter()
                .filter_map(|rule| if let Check::Heartbeat(span) = rule.check { Some(span) } else { None });
            let (beat, unfinished) = (beats.min(), store.unfinished_runs_of(&job.name).await?);
            for cell in job.cells().iter().map(cell_label) {
                let runner = runners.remove(&(job.name.clone(), cell.clone())).unwrap_or_default();
                let known = self.monitors.of(&job.name, &cell);
                let recent = self.recent(&known, &job.name, &cell).await?;
                let failure = recent.iter().find(|run| run.state != RunState::Passed);
                // The board is worth showing while the storage is away.
                let screenshot = match failure {
                    Some(run) => {
                        known.screenshot.get_or_try_init(|| self.screenshot(run.id)).await.ok().cloned().flatten()
                    }
                    None => None,
                };
                let run = unfinished.iter().find(|run| run.cell == cell && run.repeat_of.is_none());
                let paused_by = runner.paused_by.or(pauses.get(&job.name).cloned());
                let watched = runner.watched_since.filter(|_| paused_by.is_none());
                board.push(RunnerView {
                    job: job.name.clone(),
                    state: match run.map(|run| run.state) {
                        _ if paused_by.is_some() => RunnerState::Paused,
                        Some(RunState::Running) => RunnerState::Running,
                        Some(_) => RunnerState::Queued,
                        None => RunnerState::Idle,
                    },
                    run: run.map(|run| run.id),
                    last_result: recent.first().map(Into::into),
                    last_failure: failure.map(Into::into),
                    screenshot,
                    deadline: watched.zip(beat).map(|(since, beat)| last_beat(&recent, since) + beat.0),
                    incidents: incidents
                        .iter()
                        .filter(|one| one.job == job.name && one.cell == cell)
                        .cloned()
                        .collect(),
                    paused_by,
                    silenced_until: runner.silenced_until.filter(|&until| until > now),
                    cell,
                });
            }
        }
        Ok(board)
    }
}
