//! How far a run is. It is stored whenever a step begins.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use benchyard_agent::protocol::Exit;
use serde::{Deserialize, Serialize};

use super::collect::Stamps;
use super::shards::Share;
use super::{Order, Summary};
use crate::ids::BenchId;
use crate::moment::Moment;
use crate::store::Run;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// What ended each earlier attempt.
    pub faults: Vec<String>,
    pub notes: Vec<String>,
    /// The bench in each slot that is used, and the result files that it had before the first step.
    pub prepared: BTreeMap<usize, (BenchId, Stamps)>,
    /// `None` for a step that was skipped.
    pub steps: Vec<Option<StepRecord>>,
    /// Of the run's time-out. Our own downtime does not count.
    pub spent: Duration,
    /// Where the latest step's heading starts in the log.
    pub logged: u64,
    /// A shard's test files.
    pub share: Option<Share>,
    /// The result files from before the latest step, unless that is the first or nothing can excuse it.
    pub stamps: Option<Stamps>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StepRecord {
    pub started_at: Moment,
    pub allowed: Duration,
    /// Where its output starts in the log.
    pub output: u64,
    pub end: Option<(Exit, Moment)>,
    /// It failed only because tests in quarantine did.
    #[serde(default)]
    pub excused: bool,
}

pub const PASS: Exit = Exit { status: 0, timed_out: false };

impl Progress {
    pub fn of(run: &Run) -> Result<Progress> {
        Ok(run.progress.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default())
    }

    /// The first step that failed.
    pub fn failure(&self) -> Option<(usize, Exit)> {
        let exit = |step: Option<StepRecord>| Some(step.filter(|step| !step.excused)?.end?.0);
        self.steps
            .iter()
            .enumerate()
            .filter_map(|(index, step)| Some((index, exit(*step)?)))
            .find(|(_, exit)| *exit != PASS)
    }

    /// The start of the next attempt.
    pub fn after(mut self, fault: &anyhow::Error) -> Progress {
        self.faults.push(format!("{fault:#}"));
        Progress { faults: self.faults, logged: self.logged, ..Progress::default() }
    }

    pub fn all_notes(&self) -> Vec<String> {
        let faults = (1..).zip(&self.faults).map(|(number, why)| format!("attempt {number} was given up: {why}"));
        faults.chain(self.notes.iter().cloned()).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    Waiting,
    Running,
    Passed,
    Failed,
    Skipped,
    /// The run was cancelled or errored under it.
    Stopped,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct StepView {
    pub name: String,
    /// Null unless the job names its benches.
    pub bench: Option<String>,
    pub state: StepState,
    pub exit_code: Option<u8>,
    pub timed_out: bool,
    /// Where its output starts, as an `offset` into the run's log.
    pub log_offset: Option<u64>,
    pub started_at: Option<Moment>,
    pub finished_at: Option<Moment>,
}

impl StepView {
    /// Those of the latest attempt. A sharded run takes none itself.
    pub fn all(run: &Run, order: &Order, summary: &Summary) -> Result<Vec<StepView>> {
        if order.is_sharded() {
            return Ok(Vec::new());
        }
        let (over, progress) = (run.state.is_final(), Progress::of(run)?);
        let records = if over { &summary.steps } else { &progress.steps };
        let views = order.steps(run.slot).into_iter().enumerate().map(|(index, step)| {
            let record = records.get(index).copied().flatten();
            let (exit, finished_at) = record.and_then(|record| record.end).unzip();
            let state = match (record, exit) {
                (None, _) if over || index < records.len() => StepState::Skipped,
                (None, _) => StepState::Waiting,
                (_, None) if over => StepState::Stopped,
                (_, None) => StepState::Running,
                (_, Some(PASS)) => StepState::Passed,
                (Some(StepRecord { excused: true, .. }), _) => StepState::Passed,
                (_, Some(_)) => StepState::Failed,
            };
            StepView {
                name: step.title(),
                bench: order.bench_name(step.bench).map(str::to_owned),
                state,
                exit_code: exit.map(|exit| exit.status),
                timed_out: exit.is_some_and(|exit| exit.timed_out),
                log_offset: record.map(|record| record.output),
                started_at: record.map(|record| record.started_at),
                finished_at,
            }
        });
        Ok(views.collect())
    }
}
