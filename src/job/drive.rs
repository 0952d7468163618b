//! Takes one run from the queue to its verdict. Each stage can be repeated, so after a restart
//! the run simply goes on from the state that is stored.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::time::timeout;
use tracing::{error, info, warn};

use super::attempt::{Attempt, Secrets, process_id};
use super::progress::{PASS, Progress};
use super::queue::Effects;
use super::shards::ShardEnd;
use super::verdict::{Ending, Results, Summary, verdict};
use super::{Live, Order, Runs, outcomes};
use crate::ids::RunId;
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::store::{LeaseFate, LeaseState, Run, RunState, is_outage};

pub(super) struct Driver<'a> {
    pub runs: &'a Arc<Runs>,
    /// As it was when this server took it up.
    pub run: &'a Run,
    pub order: Order,
    pub live: &'a Live,
    pub progress: Mutex<Progress>,
}

pub(super) type Outcome = (Ending, Results, Vec<String>);

pub(super) fn without_results(ending: Ending) -> Outcome {
    (ending, Results::default(), Vec::new())
}

/// Marks what another try would not mend, such as a mistake in the server's settings.
pub(super) fn for_good(error: anyhow::Error) -> anyhow::Error {
    if is_outage(&error) { error } else { Refusal::Invalid(format!("{error:#}")).into() }
}

pub(super) fn is_for_good(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(Refusal::Invalid(_) | Refusal::NotFound(_) | Refusal::TooLarge(_) | Refusal::Forbidden(_))
    )
}

impl Runs {
    /// Without `known`, the run is read first.
    pub(super) async fn drive(self: Arc<Self>, id: RunId, mut known: Option<Run>, live: Arc<Live>) {
        let mut pause = Duration::from_secs(1);
        while let Err(error) = self.take_up(id, known.take(), &live).await {
            if !is_outage(&error) {
                error!(run = %id, "cannot read a run: {error:#}");
                // It stays claimed, or it would be taken up again and again.
                live.over.send_replace(true);
                return;
            }
            warn!(run = %id, "going on once this is over: {error:#}");
            // What it has half collected may be what fills the disk.
            _ = self.folders.begin_files(id);
            tokio::time::sleep(pause).await;
            pause = (pause + Duration::from_millis(500)).min(Duration::from_secs(10));
        }
        self.folders.clear_pending(id);
        self.live.lock().remove(&id);
        live.over.send_replace(true);
    }

    async fn take_up(self: &Arc<Self>, id: RunId, known: Option<Run>, live: &Live) -> Result<()> {
        let run = match known {
            Some(run) => run,
            None => self.get(id).await?,
        };
        if run.state.is_final() {
            return Ok(());
        }
        run.cancelled.as_ref().inspect(|why| live.cancel(why));
        Driver { runs: self, run: &run, order: Order::of(&run)?, live, progress: Progress::of(&run)?.into() }
            .drive()
            .await
    }
}

impl Driver<'_> {
    /// The run that its user knows, which has the upload and the command of all its shards.
    pub fn whole_id(&self) -> RunId {
        self.run.parent.unwrap_or(self.run.id)
    }

    /// Fails only for an outage, which is no reason to end a run.
    async fn drive(&self) -> Result<()> {
        let outcome = tokio::select! {
            biased;
            why = self.live.cancellation() => without_results(Ending::Cancelled(why)),
            () = self.silence() => without_results(Ending::Cancelled("its client stopped sending heartbeats".into())),
            performed = self.perform() => match performed {
                Err(error) if !is_outage(&error) => without_results(Ending::Fault(format!("{error:#}"))),
                performed => performed?,
            },
        };
        if !matches!(outcome.0, Ending::Exited(_)) && !self.order.owns_lease {
            // The bench lives on, so the command must not. If it can't be reached, its time-out ends it.
            _ = timeout(Duration::from_secs(10), self.stop_command()).await;
        }
        let (outcome, blame) = if self.order.is_sharded() { self.gather(outcome.0).await? } else { (outcome, None) };
        self.finish(outcome, blame).await;
        Ok(())
    }

    /// Our own downtime, and the database's, is not blamed on the client.
    async fn silence(&self) {
        let patience = if self.order.heartbeat { self.runs.pool.settings.runs.heartbeat.0 } else { Duration::MAX };
        let term = &self.runs.pool.store.term;
        while timeout(patience, self.live.heartbeat.notified()).await.is_ok() || !term.has_lasted(patience) {}
    }

    async fn stop_command(&self) -> Result<()> {
        let lease = self.runs.pool.lease_by_id(self.run.lease.context("it has no lease")?).await?;
        Ok(self.runs.pool.reach(lease.leased(self.run.slot)?).await?.stop(&process_id(self.run.id, 0)).await?)
    }

    async fn perform(&self) -> Result<Outcome> {
        let Some(job) = &self.order.job else { return self.attempt(self.run, Secrets::new()).await };
        loop {
            let attempt = async {
                let (run, secrets) = self.admit(job).await?;
                self.attempt(&run, secrets).await
            };
            match attempt.await {
                Err(fault) if !is_outage(&fault) && self.start_over(&fault, job.retries).await? => {}
                outcome => return outcome,
            }
        }
    }

    async fn attempt(&self, run: &Run, secrets: Secrets) -> Result<Outcome> {
        match self.order.is_sharded() {
            true => self.oversee().await.map(|()| without_results(Ending::Exited(PASS))),
            false => Attempt::make(self, run, secrets).await,
        }
    }

    /// Gives up the benches and all that was done on them, if another try could end otherwise.
    async fn start_over(&self, fault: &anyhow::Error, retries: u32) -> Result<bool> {
        let (pool, run, former) = (&self.runs.pool, self.runs.get(self.run.id).await?, self.progress.lock().clone());
        let lease = self.runs.lease_of(&run).await?;
        // Once there are shards, each starts over by itself.
        let given_up = lease.as_ref().is_some_and(|lease| {
            self.order.is_sharded() || !matches!(lease.state, LeaseState::Active | LeaseState::Lost)
        });
        // A second try could hide a failed test.
        if is_for_good(fault) || given_up || former.failure().is_some() || former.faults.len() >= retries as usize {
            return Ok(false);
        }
        info!(run = %run.id, "starting over: {fault:#}");
        let next = former.after(fault);
        self.runs.folders.clear_files(run.id).await?;
        pool.store.retry_run(&run, &serde_json::to_string(&next)?).await?;
        *self.progress.lock() = next;
        match lease {
            Some(lease) => pool.ended(&lease),
            None => tokio::time::sleep(Duration::from_secs(2)).await,
        }
        Ok(true)
    }

    /// `blame` words the reason, if a shard has decided it.
    async fn finish(&self, (ending, mut results, collected): Outcome, blame: Option<String>) {
        let (pool, run, job) = (&self.runs.pool, self.run, self.order.job.as_ref());
        if let Err(error) = self.runs.folders.ship_log(run.id).await {
            error!(run = %run.id, "cannot store the end of a log: {error:#}");
        }
        let progress = self.progress.lock().clone();
        // Only all shards together must hold a test.
        results.declared &= run.parent.is_none();
        let (state, status, reason) = verdict(&ending, &results);
        let mut reason = blame.or(reason);
        let mut notes = progress.all_notes();
        notes.extend(collected);
        notes.extend(results.problem.clone().filter(|problem| Some(problem) != reason.as_ref()));
        if let (Some(job), Some((index, _)), Ending::Exited(_)) = (job, progress.failure(), &ending) {
            reason = reason.map(|reason| format!("step {} ({}): {reason}", index + 1, job.steps[index].title()));
        }
        let (cap, longest) = (pool.settings.leases.max_kept, pool.settings.leases.max_ttl);
        // Also when results are missing: that is just when somebody wants to look.
        let wanted = state != RunState::Passed || job.and_then(|job| job.keep).is_some_and(|keep| keep.always);
        let owns_lease = self.order.owns_lease && !self.order.is_sharded();
        let mut keep =
            self.order.keep_on_failure.filter(|_| owns_lease && wanted && matches!(ending, Ending::Exited(_)));
        // A kept bench counts towards `max` and quotas, so the other shards might never get one.
        if let Some(whole) = run.parent.filter(|_| keep.is_some())
            && pool.store.has_waiting_shard(whole).await.unwrap_or(true)
        {
            keep = None;
            notes.push("the bench was not kept: other shards were waiting for one".into());
        }
        let fate = match keep {
            _ if !owns_lease => LeaseFate::Stays,
            Some(span) => LeaseFate::Kept { until: Moment::now() + span.min(longest).0, cap },
            None => LeaseFate::Released,
        };
        let (tests, shard) = (results.counts(), run.parent.map(|_| ShardEnd::of(&ending, &results, &progress)));
        let durations = self.durations(&ending, &results.report.tests, &progress);
        let summary = |kept: bool| {
            let refused = keep
                .filter(|_| !kept)
                .map(|_| format!("the bench was not kept: {cap} are kept already (`leases.max_kept`); release one"));
            let (notes, steps) = (notes.iter().cloned().chain(refused).collect(), progress.steps.clone());
            let (reason, shard, findings) = (reason.clone(), shard.clone(), results.findings.clone());
            let summary = Summary { exit_code: Some(status), reason, notes, tests, kept, steps, shard, findings };
            Ok(serde_json::to_string(&summary)?)
        };
        let stored = outcomes::pack_tests(&pool.store, results.report.tests).await;
        let store = || async {
            let mut tx = pool.store.begin().await?;
            let Some(run) = pool.store.finish_run(&mut tx, run.id, state, fate, &stored, summary).await? else {
                return Ok(None);
            };
            match &self.order.sharding {
                Some(_) if self.order.is_sharded() => pool.store.forget_split(&mut tx, run.id).await?,
                Some(sharding) => pool.store.put_file_durations(&mut tx, &sharding.scope, &durations).await?,
                None => {}
            }
            let mut followers = Effects::default();
            if run.job.is_some() {
                self.runs.announce(&mut tx, &run).await?;
                self.runs.queue_followers(&mut tx, &run, &mut followers).await?;
                if tests.total > 0 {
                    pool.store.await_review(&mut tx, run.id).await?;
                }
            }
            self.runs.commit(tx, followers).await?;
            anyhow::Ok(Some(run))
        };
        let finished = loop {
            match store().await {
                Ok(finished) => break finished,
                Err(error) => error!(run = %run.id, "cannot store a verdict: {error:#}"),
            }
            tokio::time::sleep(Duration::from_secs(2)).await;
        };
        match run.parent {
            Some(whole) => self.runs.changes.fire(&whole),
            None => finished.iter().for_each(|run| pool.store.events().finished(run.state)),
        }
        info!(run = %run.id, ?state, status, reason, "finished");
        if let Some(job) = &run.job {
            self.runs.turns.fire(job);
            self.runs.monitors.forget(job, &run.cell);
            self.runs.verdicts.send_replace(());
        }
        match self.runs.lease_of(finished.as_ref().unwrap_or(run)).await {
            Ok(Some(lease)) if lease.state != LeaseState::Active => pool.ended(&lease),
            _ => pool.wake(),
        }
    }
}
