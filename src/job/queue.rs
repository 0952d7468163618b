//! Queues jobs' runs. Events are hints: what starts a run is a value that differs from the stored
//! one, and the new value and the runs of all cells are written in one guarded transaction.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Cause, Event, Order, Runs};
use crate::ids::RunId;
use crate::lab::{Cell, Job, cell_label};
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::store::{Run, Transaction};

/// A watched value that is no longer the stored one.
#[derive(Debug, Default)]
pub struct Observation {
    /// Starts with a word of the watcher's own, as in `git URL REF`.
    pub key: String,
    /// What the watcher read from the store.
    pub from: Option<String>,
    /// `None` forgets the key.
    pub to: Option<String>,
    /// `None` only stores.
    pub cause: Option<Cause>,
    /// Cancels the unfinished runs that this key started before.
    pub supersedes: bool,
    /// The new runs wait for [`Runs::approve`].
    pub held: bool,
}

/// What an event does to one of a job's lanes. The fields are those of an [`Observation`].
#[derive(Serialize, Deserialize)]
pub(super) struct Trigger {
    pub lane: String,
    pub cause: Option<Cause>,
    pub supersedes: bool,
    pub held: bool,
}

/// What is left to do once a transaction is committed.
#[derive(Default)]
pub(super) struct Effects {
    queued: Vec<Run>,
    superseded: Vec<(RunId, String)>,
}

impl Runs {
    /// Stores all changes and queues their runs. If any `from` is no longer what is stored, it
    /// does nothing and returns `None`: read again, and look again.
    pub async fn observe(self: &Arc<Self>, job: &Job, changes: Vec<Observation>) -> Result<Option<Vec<Run>>> {
        let (runs, job) = (self.clone(), job.clone());
        to_the_end(async move {
            let store = &runs.pool.store;
            let (mut tx, mut effects) = (store.begin().await?, Effects::default());
            for Observation { key, from, to, cause, supersedes, held } in changes {
                if !store.swap_observed(&mut tx, (&job.name, &key), from.as_deref(), to.as_deref()).await? {
                    return Ok(None);
                }
                runs.trigger(&mut tx, &job, Trigger { lane: key, cause, supersedes, held }, &mut effects).await?;
            }
            runs.commit(tx, effects).await.map(Some)
        })
        .await
    }

    /// Every run that a job starts by itself comes from here.
    pub(super) async fn trigger(
        &self,
        tx: &mut Transaction,
        job: &Job,
        mut trigger: Trigger,
        effects: &mut Effects,
    ) -> Result<()> {
        let store = &self.pool.store;
        if let Some(cause) = &mut trigger.cause
            && store.paused_by(tx, &job.name).await?.is_some()
        {
            let seen_at = *cause.seen_at.get_or_insert(Moment::now());
            return match cause.event {
                // Its next due time comes anyway.
                Event::Schedule => Ok(()),
                _ => store.defer(tx, (&job.name, &trigger.lane), &serde_json::to_string(&trigger)?, seen_at).await,
            };
        }
        let Trigger { lane, cause, supersedes, held } = trigger;
        if supersedes {
            let why = cause.as_ref().map_or("what started it is gone".into(), |by| format!("superseded by {by}"));
            let marked = store.supersede(tx, &job.name, &lane, &why).await?;
            effects.superseded.extend(marked.into_iter().map(|id| (id, why.clone())));
        }
        if let Some(cause) = cause {
            let cells = self.cells_to_start(tx, job, &cause).await?;
            effects.queued.extend(self.queue(tx, job, cells, cause, Some(&lane), held).await?);
        }
        Ok(())
    }

    /// Called in the transaction that queues, approves, starts or finishes a job's run, with the
    /// run as it is then stored. It holds the store's one writer, so it must write only through `tx`.
    pub(super) async fn announce(&self, tx: &mut Transaction, run: &Run) -> Result<()> {
        if run.repeat_of.is_none() {
            self.post_status(tx, run).await?;
            self.announce_verdict(tx, run).await?;
        }
        Ok(())
    }

    /// Returns the new runs.
    pub(super) async fn commit(self: &Arc<Self>, tx: Transaction, effects: Effects) -> Result<Vec<Run>> {
        tx.commit().await?;
        effects.queued.iter().for_each(|run| self.launch(run.clone()));
        for (id, why) in effects.superseded {
            self.live(id).inspect(|live| live.cancel(&why));
        }
        Ok(effects.queued)
    }

    /// One run for each cell. The caller launches them after the commit.
    pub(super) async fn queue(
        &self,
        tx: &mut Transaction,
        job: &Job,
        cells: Vec<Cell>,
        mut cause: Cause,
        lane: Option<&str>,
        held: bool,
    ) -> Result<Vec<Run>> {
        let defaults = job.parameters.iter().filter_map(|(name, known)| Some((name.clone(), known.default.clone()?)));
        cause.parameters = defaults.chain(cause.parameters).collect::<BTreeMap<_, _>>();
        cause.seen_at.get_or_insert(Moment::now());
        let mut queued = Vec::<Run>::new();
        for cell in cells {
            let mut run = Run {
                job: Some(job.name.clone()),
                cell: cell_label(&cell),
                cause: Some(serde_json::to_string(&cause)?),
                lane: lane.map(str::to_owned),
                held,
                ..Run::new(job.benches.len() - 1, serde_json::to_string(&Order::of_job(job, cell))?)
            };
            if let Some(former) = queued.last() {
                // Lists and queues go by this time, so no two share it.
                (run.batch, run.created_at) =
                    (former.batch, Moment::now().max(former.created_at + Duration::from_micros(1)));
            }
            self.pool.store.insert_run(tx, &run).await?;
            self.announce(tx, &run).await?;
            queued.push(run);
        }
        Ok(queued)
    }

    /// Lets a held run go, and all other cells of its event. The caller checks who may.
    pub async fn approve(self: &Arc<Self>, id: RunId) -> Result<Run> {
        let (runs, run) = (self.clone(), self.get(id).await?);
        let is_forks = Cause::of(&run)?.is_some_and(|cause| cause.untrusted && !cause.unwatched);
        ensure!(
            run.held || is_forks,
            Refusal::Conflict(format!("run {id} needs no approval; `benchyard runs` shows its state"))
        );
        ensure!(
            !(run.held && run.state.is_final()),
            Refusal::Conflict(format!("run {id} is over; `benchyard rerun {id}` asks again"))
        );
        to_the_end(async move {
            let mut tx = runs.pool.store.begin().await?;
            for run in runs.pool.store.approve(&mut tx, run.batch).await? {
                runs.announce(&mut tx, &run).await?;
            }
            tx.commit().await?;
            run.job.inspect(|job| runs.turns.fire(job));
            runs.get(id).await
        })
        .await
    }
}

/// A caller that leaves between the commit and the launch must not strand a run.
pub(super) async fn to_the_end<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await?
}
