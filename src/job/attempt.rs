//! One try of a run, on one lease: prepare the benches, take the steps, collect the files.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use benchyard_agent::protocol::Access;
use tokio::time::timeout;

use super::collect::{Collector, Stamps, stamps};
use super::drive::{Driver, Outcome, without_results};
use super::progress::PASS;
use super::shards;
use super::verdict::Ending;
use super::{Cause, WORK};
use crate::guest::{self, Guest};
use crate::ids::{BenchId, RunId};
use crate::lab::{JobAction, JobStep};
use crate::pool::{Leased, Refusal};
use crate::store::{Lease, Run};

pub(super) const TRANSFER: Duration = Duration::from_secs(1800);
const MAX_LOSSES: u32 = 100;
/// Nothing announces a change whose commit got through although the database's answer didn't.
const RECHECK: Duration = Duration::from_secs(10);
const HEAD_START: Duration = Duration::from_millis(500);

pub(super) type Secrets = BTreeMap<String, String>;

pub(super) struct Attempt<'a> {
    pub driver: &'a Driver<'a>,
    pub run: &'a Run,
    pub cause: Option<Cause>,
    pub secrets: Secrets,
    pub steps: Vec<JobStep>,
    /// The bench in each slot that the run uses.
    pub benches: BTreeMap<usize, Leased>,
}

pub(super) fn process_id(run: RunId, step: usize) -> String {
    format!("{run}.{step}")
}

impl Attempt<'_> {
    pub async fn make(driver: &Driver<'_>, run: &Run, secrets: Secrets) -> Result<Outcome> {
        let (pool, id) = (&driver.runs.pool, run.lease.context("it has no lease")?);
        driver.runs.folders.take_up(driver.whole_id()).await?;
        let mut changes = pool.lease_changes.subscribe(id);
        let lease = pool.await_answer(id).await?;
        let steps = driver.order.steps(run.slot);
        let slots = steps.iter().map(|step| step.bench).chain([run.slot]);
        let benches = slots.map(|slot| Ok((slot, lease.leased(slot)?))).collect::<Result<_>>()?;
        let attempt = Attempt { driver, run, cause: Cause::of(run)?, secrets, steps, benches };
        attempt.check(&lease)?;
        let lease_ends = async {
            loop {
                _ = timeout(RECHECK, changes.fired()).await;
                attempt.check(&pool.lease_by_id(id).await?).context("the run lost its bench")?;
            }
        };
        tokio::select! {
            biased;
            ended = lease_ends => ended,
            outcome = attempt.before_refill(attempt.work(&lease)) => outcome,
        }
    }

    /// Fails if one of the run's benches, or another of its own lease, has gone.
    fn check(&self, lease: &Lease) -> Result<()> {
        for (slot, leased) in &self.benches {
            let expected = self.driver.progress.lock().prepared.get(slot).map_or(leased.bench, |(bench, _)| *bench);
            ensure!(lease.leased(*slot)?.bench == expected, "its bench was reset");
        }
        // A test may well stop one of the others, but none may vanish under it.
        let lost = lease.slots.iter().find(|slot| slot.bench.is_some() && slot.phase.is_none());
        if let Some(slot) = lost.filter(|_| self.driver.order.owns_lease) {
            bail!("bench {} is gone: {}", slot.name, slot.note.as_deref().unwrap_or_default());
        }
        Ok(())
    }

    async fn work(&self, lease: &Lease) -> Result<Outcome> {
        let Driver { runs, order, progress, .. } = self.driver;
        if progress.lock().prepared.is_empty() {
            let mut changes = runs.changes.subscribe(self.driver.whole_id());
            while order.upload && !runs.folders.upload(self.driver.whole_id()).exists() {
                changes.fired().await;
            }
            let notes = self.driver.examine(lease, self.cause.as_ref()).await?;
            let all = futures_util::future::try_join_all(self.benches.keys().map(|&slot| self.prepare(slot)));
            let prepared =
                timeout(TRANSFER, all).await.context("the bench did not take its files within half an hour")??;
            let share = self.share().await?;
            if share.as_ref().is_some_and(|share| share.files.is_empty()) {
                return Ok(without_results(Ending::Cancelled(shards::SPARE.into())));
            }
            let mut progress = progress.lock();
            progress.share = share;
            (progress.prepared, progress.notes) = (self.benches.keys().copied().zip(prepared).collect(), notes);
        }
        self.take_steps().await?;
        let differences = self.compare_packages(lease).await;
        progress.lock().notes.extend(differences);
        let ending = || Ending::Exited(progress.lock().failure().map_or(PASS, |(_, exit)| exit));
        if order.results.is_empty() && order.artifacts.is_empty() {
            return Ok(without_results(ending()));
        }
        let collect = |_| async { Ok(self.collect().await?.finish(order)) };
        let collected = timeout(TRANSFER, self.on_bench(self.run.slot, collect)).await;
        let (results, notes) = collected
            .context("the bench did not hand over the run's files within half an hour")?
            .context("cannot collect the run's files")?;
        let (results, remark) = self.appraise(results).await?;
        // So many would push other runs' files out of `retention`.
        let is_routine = self.cause.as_ref().is_some_and(|cause| cause.rolling)
            && progress.lock().failure().is_none()
            && results.problem.is_none()
            && results.findings.failed.is_empty();
        if !is_routine {
            runs.folders.publish_files(self.run.id).await?;
        }
        Ok((ending(), results, remark.into_iter().chain(notes).collect()))
    }

    /// Making the next bench takes more CPU than a checkout or a short command, and on a small host would
    /// double their time. The end of a run wakes the pool too.
    async fn before_refill<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = Box::pin(work);
        if let Ok(done) = timeout(HEAD_START, &mut work).await {
            return done;
        }
        self.driver.runs.pool.wake();
        work.await
    }

    /// Repeats a stage on a new connection whenever the old one is lost.
    pub async fn on_bench<T, F: Future<Output = Result<T>>>(
        &self,
        slot: usize,
        stage: impl Fn(Guest) -> F,
    ) -> Result<T> {
        let mut losses = 0;
        while losses < MAX_LOSSES {
            let error = match async { stage(self.driver.runs.pool.reach(self.benches[&slot]).await?).await }.await {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            match (error.downcast_ref(), error.downcast_ref()) {
                (Some(guest::Error::Lost), _) => losses += 1,
                // The command goes on meanwhile, and the stage's own time-out ends the wait.
                (_, Some(Refusal::Away(_))) => {}
                _ => return Err(error),
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        bail!("the connection to the bench was lost {MAX_LOSSES} times")
    }

    /// Whether a command runs there, and so needs the run's files and may leave some.
    pub fn runs_on(&self, slot: usize) -> bool {
        self.steps.iter().any(|step| step.bench == slot && matches!(step.action, JobAction::Run(_)))
    }

    async fn prepare(&self, slot: usize) -> Result<(BenchId, Stamps)> {
        let (Driver { runs, order, .. }, bench) = (self.driver, self.benches[&slot].bench);
        let prepare = |guest: Guest| async move {
            runs.pool.await_running(bench).await?;
            if order.upload {
                let archive = tokio::fs::File::open(runs.folders.upload(self.driver.whole_id())).await?;
                guest.unpack(WORK, None, tokio::io::BufReader::with_capacity(1 << 20, archive)).await?;
            } else {
                guest.put_directory(WORK, Access::default()).await?;
            }
            if let Some((job, cause)) = order.job.as_ref().zip(self.cause.as_ref()).filter(|_| self.runs_on(slot)) {
                if let Some((checkout, commit)) = job.checkout.as_ref().zip(cause.commit.as_ref()) {
                    runs.check_out(&guest, checkout, commit).await?;
                }
                if job.client {
                    super::client::put_on(&guest).await?;
                }
                if let Some(upstream) = &cause.after {
                    runs.bring_files(&guest, upstream).await?;
                }
            }
            Ok((bench, stamps(&guest, &order.results).await?))
        };
        self.on_bench(slot, prepare).await
    }

    pub fn collector(&self) -> Result<Collector> {
        let runs = self.driver.runs;
        let mask =
            runs.folders.mask(self.driver.whole_id())?.into_iter().chain(self.secrets.values().cloned()).collect();
        Ok(Collector::new(runs.folders.begin_files(self.run.id)?, runs.pool.settings.runs.max_artifacts, mask))
    }

    async fn collect(&self) -> Result<Collector> {
        let (Driver { runs, order, progress, .. }, mut collector) = (self.driver, self.collector()?);
        let slots: Vec<_> = self.benches.keys().copied().filter(|&slot| self.runs_on(slot)).collect();
        for slot in &slots {
            let (guest, stale) = (runs.pool.reach(self.benches[slot]).await?, progress.lock().prepared[slot].1.clone());
            let bench = order.bench_name(*slot).filter(|_| slots.len() > 1).map(str::to_owned);
            let folder = order.shard.map(shards::folder).into_iter().chain(bench).reduce(|all, last| all + "/" + &last);
            collector.collect(&guest, folder.as_deref(), &order.results, &order.artifacts, &stale).await?;
        }
        Ok(collector)
    }
}
