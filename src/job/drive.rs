//! Takes one run from the queue to its verdict. Each stage can be repeated, so after a restart
//! the run simply goes on from the state that is stored.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use benchyard_agent::frame::Kind;
use benchyard_agent::protocol::{Access, Exit};
use tokio::time::timeout;
use tracing::{error, info};

use super::collect::{Collector, Stamps};
use super::log::Log;
use super::verdict::{Ending, Results, Summary, verdict};
use super::{Live, Order, Runs, WORK, outcomes};
use crate::guest::{self, Event, Guest};
use crate::ids::BenchId;
use crate::moment::Moment;
use crate::pool::{Leased, Refusal};
use crate::store::{Lease, LeaseFate, LeaseState, Run, RunState};

/// How long past the time-out the agent may take to report it.
const PATIENCE: Duration = Duration::from_secs(90);
const TRANSFER: Duration = Duration::from_secs(1800);
const MAX_LOSSES: u32 = 100;

struct Driver<'a> {
    runs: &'a Runs,
    run: &'a Run,
    order: &'a Order,
    live: &'a Live,
}

type Outcome = (Ending, Results, Vec<String>);

fn without_results(ending: Ending) -> Outcome {
    (ending, Results::default(), Vec::new())
}

impl Runs {
    pub(super) async fn drive(self: Arc<Self>, run: Run, live: Arc<Live>) {
        match Order::of(&run) {
            Ok(order) => Driver { runs: &self, run: &run, order: &order, live: &live }.drive().await,
            Err(error) => error!(run = %run.id, "cannot read a run: {error:#}"),
        }
        self.folders.clear_pending(run.id);
        self.live.lock().remove(&run.id);
        live.over.send_replace(true);
    }
}

impl Driver<'_> {
    async fn drive(&self) {
        let outcome = tokio::select! {
            performed = self.perform() => performed.unwrap_or_else(|error| without_results(Ending::Fault(format!("{error:#}")))),
            why = self.live.cancellation() => without_results(Ending::Cancelled(why)),
            () = self.silence() => without_results(Ending::Cancelled("its client stopped sending heartbeats".into())),
        };
        if !matches!(outcome.0, Ending::Exited(_)) && !self.order.owns_lease {
            // The bench lives on, so the command must not. If it can't be reached, its time-out ends it.
            _ = timeout(Duration::from_secs(10), self.stop_command()).await;
        }
        self.finish(outcome).await;
    }

    /// Counted from this server's start, so our own downtime is not blamed on the client.
    async fn silence(&self) {
        let patience = if self.order.heartbeat { self.runs.pool.settings.runs.heartbeat.0 } else { Duration::MAX };
        while timeout(patience, self.live.heartbeat.notified()).await.is_ok() {}
    }

    async fn stop_command(&self) -> Result<()> {
        let leased = self.runs.pool.lease_by_id(self.run.lease.context("no lease")?).await?.leased(self.run.slot)?;
        Ok(self.runs.pool.reach(leased).await?.stop(&self.run.id.to_string()).await?)
    }

    /// The run's bench, unless that or another of its own lease has gone.
    fn bench_in(&self, lease: &Lease, expected: Option<BenchId>) -> Result<Leased> {
        let leased = lease.leased(self.run.slot)?;
        ensure!(expected.is_none_or(|bench| bench == leased.bench), "its bench was reset");
        // A test may well stop one of the others, but none may vanish under it.
        let lost = lease.slots.iter().find(|slot| slot.bench.is_some() && slot.phase.is_none());
        if let Some(slot) = lost.filter(|_| self.order.owns_lease) {
            bail!("bench {} is gone: {}", slot.name, slot.note.as_deref().unwrap_or_default());
        }
        Ok(leased)
    }

    async fn perform(&self) -> Result<Outcome> {
        let pool = &self.runs.pool;
        let mut changes = pool.lease_changes.subscribe(self.run.lease.context("no lease")?);
        let leased = loop {
            let lease = pool.lease_by_id(self.run.lease.context("no lease")?).await?;
            if lease.state != LeaseState::Waiting {
                break self.bench_in(&lease, self.run.bench)?;
            }
            changes.fired().await;
        };
        let lease_ends = async {
            loop {
                changes.fired().await;
                self.bench_in(&pool.lease_by_id(self.run.lease.context("no lease")?).await?, Some(leased.bench))
                    .context("the run lost its bench")?;
            }
        };
        tokio::select! {
            biased;
            ended = lease_ends => ended,
            outcome = self.work(leased) => outcome,
        }
    }

    async fn work(&self, leased: Leased) -> Result<Outcome> {
        let Driver { runs, run, order, .. } = *self;
        let (stale, started) = match (&run.progress, run.started_at) {
            (Some(stale), Some(started)) => (serde_json::from_str(stale)?, started),
            _ => {
                while order.upload && !runs.folders.upload(run.id).exists() {
                    self.live.uploaded.notified().await;
                }
                let prepare = async |guest| {
                    runs.pool.await_running(leased.bench).await?;
                    self.prepare(guest).await
                };
                let prepared = timeout(TRANSFER, self.on_bench(leased, prepare)).await;
                let stale = prepared.context("the bench did not take the upload within half an hour")??;
                let now = Moment::now();
                let mut tx = runs.pool.store.begin().await?;
                runs.pool.store.advance_run(&mut tx, run.id, (leased.bench, leased.snapshot), &serde_json::to_string(&stale)?).await?;
                tx.commit().await?;
                (stale, now)
            }
        };
        // The agent keeps the time, but a guest's word is not enough.
        let left = (started + order.timeout.0).since(Moment::now()) + PATIENCE;
        let followed = timeout(left, self.on_bench(leased, |guest| self.follow(guest))).await;
        let exit = followed.context("the bench did not end the command at its time-out")??;
        let collect = |guest: Guest| {
            let stale = &stale;
            async move {
                let mut collector = Collector::new(
                    &guest,
                    runs.folders.files(run.id),
                    runs.pool.settings.runs.max_artifacts,
                    runs.folders.mask(run.id)?,
                );
                let results = collector.collect(order, stale).await?;
                Ok((Ending::Exited(exit), results, collector.notes))
            }
        };
        match order.results.is_empty() && order.artifacts.is_empty() {
            true => Ok(without_results(Ending::Exited(exit))),
            false => {
                let collected = timeout(TRANSFER, self.on_bench(leased, collect)).await;
                collected
                    .context("the bench did not hand over the run's files within half an hour")?
                    .context("cannot collect the run's files")
            }
        }
    }

    /// Repeats a stage on a new connection whenever the old one is lost.
    async fn on_bench<T, F: Future<Output = Result<T>>>(
        &self,
        leased: Leased,
        stage: impl Fn(Guest) -> F,
    ) -> Result<T> {
        let mut losses = 0;
        while losses < MAX_LOSSES {
            let error = match async { stage(self.runs.pool.reach(leased).await?).await }.await {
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

    async fn prepare(&self, guest: Guest) -> Result<Stamps> {
        if self.order.upload {
            let archive = tokio::fs::File::open(self.runs.folders.upload(self.run.id)).await?;
            guest.unpack(WORK, None, tokio::io::BufReader::with_capacity(1 << 20, archive)).await?;
        } else {
            guest.put_directory(WORK, Access::default()).await?;
        }
        Ok(guest.list(WORK, &self.order.results).await?.into_iter().map(|entry| (entry.path, entry.stamp)).collect())
    }

    /// Starts the command unless it was started before, and logs it to its end.
    async fn follow(&self, guest: Guest) -> Result<Exit> {
        let (folders, id) = (&self.runs.folders, self.run.id);
        let mut log = Log::open(&folders.log(id))?;
        if let Some(exit) = log.exit {
            return Ok(exit);
        }
        let mut spec = folders.spec(id)?;
        spec.as_mut().map(|spec| spec.env.entry("BENCHYARD_RUN".into()).or_insert(id.to_string()));
        let mut process = guest.attach(&id.to_string(), spec, log.length).await?;
        folders.started(id)?;
        let limit = self.runs.pool.settings.runs.max_log;
        loop {
            match process.next().await? {
                Event::Output(frame) => {
                    ensure!(
                        log.length + frame.encoded_len() <= limit.0,
                        "the command's output is over this server's limit of {limit} (`runs.max_log`)"
                    );
                    log.append(frame.kind, &frame.payload)?;
                }
                Event::Exit(exit) => return log.append(Kind::Exit, &serde_json::to_vec(&exit)?).map(|()| exit),
            }
            self.live.over.send_modify(|_| ());
            process.acknowledge(log.length).await?;
        }
    }

    async fn finish(&self, (ending, results, mut notes): Outcome) {
        let (pool, run) = (&self.runs.pool, self.run);
        let (state, status, reason) = verdict(&ending, &results);
        notes.extend(results.problem.clone().filter(|problem| Some(problem) != reason.as_ref()));
        let cap = pool.settings.leases.max_kept;
        // Also when results are missing: that is just when somebody wants to look.
        let keep =
            self.order.keep_on_failure.filter(|_| state != RunState::Passed && matches!(ending, Ending::Exited(_)));
        let fate = match keep {
            _ if !self.order.owns_lease => LeaseFate::Stays,
            Some(span) => LeaseFate::Kept { until: Moment::now() + span.0, cap },
            None => LeaseFate::Released,
        };
        let tests = results.report.counts();
        let summary = |kept: bool| {
            let refused = keep
                .filter(|_| !kept)
                .map(|_| format!("the bench was not kept: {cap} are kept already (`leases.max_kept`); release one"));
            let notes = notes.iter().cloned().chain(refused).collect();
            Ok(serde_json::to_string(&Summary { exit_code: Some(status), reason: reason.clone(), notes, tests, kept })?)
        };
        let stored: Vec<_> = results.report.tests.into_iter().map(outcomes::to_stored).collect();
        let store = || async {
            let mut tx = pool.store.begin().await?;
            if let Some(run) = pool.store.finish_run(&mut tx, run, state, fate, &stored, summary).await? {
                self.runs.announce(&mut tx, &run).await?;
                tx.commit().await?;
            }
            anyhow::Ok(())
        };
        while let Err(error) = store().await {
            error!(run = %run.id, "cannot store a verdict: {error:#}");
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        info!(run = %run.id, ?state, status, reason, "finished");
        let Some(lease) = run.lease else { return };
        match pool.lease_by_id(lease).await {
            Ok(lease) if lease.state != LeaseState::Active => pool.ended(&lease),
            _ => pool.wake(),
        }
    }
}
