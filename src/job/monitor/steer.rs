//! What on-call people do to runners, and which runners an event starts.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::RunnerView;
use super::incident::runner_title;
use crate::job::start::check_parameters;
use crate::job::{Cause, Event, Runs};
use crate::lab::{Cell, Job, cell_label};
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::store::{Run, Token, Transaction};
use crate::units::Span;

/// A silence must not be forgotten for good.
const LONGEST_SILENCE: Duration = Duration::from_hours(30 * 24);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum RunnerChange {
    /// Cancel its unfinished runs, and start a new one
    Restart,
    /// Start no runs and check no rules; its incidents end
    Pause,
    Resume,
    /// Go on, but tell nobody of its incidents for a time
    Silence,
    Unsilence,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunnerWish {
    pub change: RunnerChange,
    /// Such as `region=eu`. Default: all of the job's.
    pub cell: Option<String>,
    /// Of a silence. Default: 1h.
    #[serde(rename = "for")]
    pub span: Option<Span>,
}

/// The cell of this label, or else all that have each `axis=value` in it.
fn chosen(job: &Job, wanted: Option<&str>) -> Result<Vec<Cell>, Refusal> {
    let (mut cells, Some(wanted)) = (job.cells(), wanted) else { return Ok(job.cells()) };
    let has = |cell: &Cell, part: &str| {
        part.split_once('=').is_some_and(|(axis, value)| cell.get(axis.trim()).is_some_and(|own| own == value.trim()))
    };
    let example = cells.first().map(cell_label).filter(|label| !label.is_empty());
    cells.retain(|cell| cell_label(cell) == wanted || wanted.split(',').all(|part| has(cell, part)));
    let mend = example.map_or("it has no matrix".into(), |label| format!("write one like `{label}`"));
    let none = || Refusal::Field("cell", format!("job {} has no cell `{wanted}`; {mend}", job.name));
    Some(cells).filter(|cells| !cells.is_empty()).ok_or_else(none)
}

impl Runs {
    /// A monitor leaves out paused cells. Its schedule also passes over a cell that is still at work,
    /// which would else pile up runs, and take the benches of the others.
    pub(in crate::job) async fn cells_to_start(
        &self,
        tx: &mut Transaction,
        job: &Job,
        cause: &Cause,
    ) -> Result<Vec<Cell>> {
        let (store, mut cells) = (&self.pool.store, job.cells());
        if job.monitor.is_some() {
            let mut left_out = store.paused_cells(tx, &job.name).await?;
            if cause.event == Event::Schedule {
                left_out.extend(store.busy_cells(tx, &job.name).await?);
            }
            cells.retain(|cell| !left_out.contains(&cell_label(cell)));
        }
        Ok(cells)
    }

    /// Oldest first, repeats aside.
    pub(super) async fn unfinished_in(&self, job: &str, cell: &str) -> Result<Vec<Run>> {
        let mut runs = self.pool.store.unfinished_runs_of(job).await?;
        runs.retain(|run| run.cell == cell && run.repeat_of.is_none());
        Ok(runs)
    }

    /// Returns the runners that it was meant for.
    pub async fn change_runners(
        self: &Arc<Self>,
        caller: &Token,
        name: &str,
        wish: RunnerWish,
    ) -> Result<Vec<RunnerView>> {
        caller.may_steer(name)?;
        let (store, job) = (&self.pool.store, self.job(name)?);
        ensure!(job.monitor.is_some(), Refusal::Conflict(format!("job {name} has no `monitor`")));
        let span = wish.span.map_or(Duration::from_hours(1), |span| span.0);
        let is_silence = wish.change == RunnerChange::Silence;
        ensure!(is_silence || wish.span.is_none(), Refusal::Field("for", "only a silence lasts for a time".into()));
        ensure!(span <= LONGEST_SILENCE, Refusal::Field("for", "a silence lasts at most 30d".into()));
        let cells = chosen(&job, wish.cell.as_deref())?;
        let labels: Vec<_> = cells.iter().map(cell_label).collect();
        for cell in &labels {
            match wish.change {
                RunnerChange::Pause => store.pause_runner(name, cell, Some(&caller.user)).await?,
                RunnerChange::Resume => store.pause_runner(name, cell, None).await?,
                RunnerChange::Silence => store.silence_runner(name, cell, Some(Moment::now() + span)).await?,
                RunnerChange::Unsilence => store.silence_runner(name, cell, None).await?,
                RunnerChange::Restart => {}
            }
        }
        match wish.change {
            RunnerChange::Restart => self.restart(caller, job, cells).await?,
            // Or it would seem to have been resumed.
            RunnerChange::Resume => self.refuse_if_paused(&mut store.begin().await?, name).await?,
            _ => {}
        }
        self.monitors.changed.notify_one();
        let mut board = self.board(Some(name)).await?;
        board.retain(|runner| labels.contains(&runner.cell));
        Ok(board)
    }

    async fn restart(self: &Arc<Self>, caller: &Token, job: Arc<Job>, cells: Vec<Cell>) -> Result<()> {
        let (store, name, labels): (_, _, Vec<_>) =
            (&self.pool.store, &job.name, cells.iter().map(cell_label).collect());
        check_parameters(&job, &[].into())
            .map_err(|why| Refusal::Invalid(format!("cannot restart job {name}: {why}")))?;
        // Nothing is cancelled for a run that could not start.
        let mut tx = store.begin().await?;
        self.refuse_if_paused(&mut tx, name).await?;
        if let Some(cell) = store.paused_cells(&mut tx, name).await?.iter().find(|cell| labels.contains(cell)) {
            Err(Refusal::Conflict(format!("{} is paused; resume it first", runner_title(name, cell))))?;
        }
        tx.rollback().await?;
        let mut stalled = store.unfinished_runs_of(name).await?;
        stalled.retain(|run| labels.contains(&run.cell) && run.repeat_of.is_none());
        futures_util::future::try_join_all(stalled.iter().map(|run| self.cancel(run.id))).await?;
        self.start_cells(job, cells, Cause { user: Some(caller.user.clone()), ..Cause::default() }).await.map(drop)
    }
}
