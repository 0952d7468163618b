//! A job's `rolling`: repeats its latest pass, one run at a time, while nothing else wants the benches.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tracing::warn;

use super::repeat::draft;
use crate::ids::RunId;
use crate::job::{Cause, Order, Runs};
use crate::lab::{Job, Rolling, cell_label};
use crate::moment::Moment;
use crate::store::Run;

/// Nothing announces that a job was resumed.
const RECHECK: Duration = Duration::from_secs(10);
const AFTER_A_FAULT: Duration = Duration::from_secs(60);
const GIVING_WAY: Duration = Duration::from_millis(250);

fn is_rolling(run: &Run) -> bool {
    run.repeat_of.is_some() && Cause::of(run).is_ok_and(|cause| cause.is_some_and(|cause| cause.rolling))
}

impl Runs {
    fn rolling_jobs(&self) -> Vec<(Arc<Job>, Rolling)> {
        self.jobs().into_iter().filter_map(|job| job.rolling.map(|rolling| (job, rolling))).collect()
    }

    async fn await_rolling_jobs(&self) -> Vec<(Arc<Job>, Rolling)> {
        let mut lab = self.pool.lab_changes();
        loop {
            match self.rolling_jobs() {
                none if none.is_empty() => _ = lab.changed().await,
                jobs => return jobs,
            }
        }
    }

    pub(super) async fn roll_for_ever(self: Arc<Self>) {
        let (mut verdicts, mut lab) = (self.verdicts.subscribe(), self.pool.lab_changes());
        loop {
            let mut nap = RECHECK;
            for (job, rolling) in self.await_rolling_jobs().await {
                match self.roll(&job, rolling).await {
                    Ok(left) => nap = nap.min(left),
                    Err(error) => warn!(job = job.name, "cannot start a rolling run: {error:#}"),
                }
            }
            tokio::select! {
                _ = verdicts.changed() => {}
                _ = lab.changed() => {}
                () = tokio::time::sleep(nap) => {}
            }
        }
    }

    /// Starts a repeat in the cell that has waited longest. Returns how long nothing is due.
    async fn roll(self: &Arc<Self>, job: &Job, rolling: Rolling) -> Result<Duration> {
        let store = &self.pool.store;
        let is_busy = store.unfinished_runs_of(&job.name).await?.iter().any(|run| !run.held);
        if is_busy || store.pauses().await?.contains_key(&job.name) {
            return Ok(RECHECK);
        }
        let (passes, mut turns) = (store.last_passes(&job.name).await?, Vec::new());
        for &pass in job.cells().iter().filter_map(|cell| passes.get(&cell_label(cell))) {
            let batch = RunId::derived(&["rolling", &pass.to_string()]);
            let (done, last, last_fault) = store.judged_in_batch(batch).await?;
            let due = last.map(|at| at + rolling.pause.0).max(last_fault.map(|at| at + AFTER_A_FAULT));
            turns.extend((done < rolling.times.into()).then_some((due.unwrap_or_default(), pass, batch)));
        }
        let Some((due, pass, batch)) = turns.into_iter().min() else { return Ok(RECHECK) };
        if due > Moment::now() {
            return Ok(due.since(Moment::now()));
        }
        let former = self.get(pass).await?;
        let cause = Cause::of(&former)?.context("it has no cause")?;
        let cause = Cause { user: None, rerun_of: Some(pass), rolling: true, ..cause };
        // On the roles as they are now: building a former version is no use of spare capacity.
        let mut order = Order { like: Vec::new(), ..Order::of(&former)? };
        self.enqueue(vec![draft(&former, &mut order, &cause, batch)?]).await.map(|()| RECHECK)
    }

    pub(super) async fn give_way_for_ever(self: Arc<Self>) {
        loop {
            if let Err(error) = self.give_way(self.await_rolling_jobs().await).await {
                warn!("cannot see whether rolling runs are in the way: {error:#}");
                tokio::time::sleep(RECHECK).await;
            }
            tokio::time::sleep(GIVING_WAY).await;
        }
    }

    /// Cancels the rolling runs that hold benches or a turn for which somebody else waits.
    async fn give_way(&self, jobs: Vec<(Arc<Job>, Rolling)>) -> Result<()> {
        let (store, leases, mut in_the_way) = (&self.pool.store, self.pool.in_the_way(), Vec::new());
        if !leases.is_empty() {
            for run in store.unfinished_runs().await? {
                if run.lease.is_some_and(|lease| leases.contains(&lease)) {
                    in_the_way.push(self.whole(&run).await?);
                }
            }
        }
        for (job, limit) in jobs.iter().filter_map(|(job, _)| Some((job, job.concurrency?))) {
            let mut unfinished = store.unfinished_runs_of(&job.name).await?;
            unfinished.retain(|run| !run.held);
            in_the_way.extend((unfinished.len() > limit as usize).then_some(unfinished).into_iter().flatten());
        }
        for live in in_the_way.iter().filter(|run| is_rolling(run)).filter_map(|run| self.live(run.id)) {
            live.cancel("a rolling run gives way to others");
        }
        Ok(())
    }
}
