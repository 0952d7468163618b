//! What a job's run goes through before it has benches: approval, its turn, its commit and its lease.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::attempt::Secrets;
use super::drive::Driver;
use super::{Cause, JOBS_USER, OVERHEAD, Order, Runs, for_good, shards};
use crate::lab::{Job, Variant};
use crate::pool::{LeaseRequest, Refusal, Waiting};
use crate::store::{Lease, NewLease, Run, Snapshot, Token};

/// How soon a waiting run sees that the lab has raised its job's `concurrency`.
const RECHECK: Duration = Duration::from_secs(30);

/// Whom a job leases as.
pub fn token_of(job: &Job) -> Token {
    Token { name: format!("job:{}", job.name), user: JOBS_USER.into(), priority: job.priority, ..Token::default() }
}

impl Runs {
    /// The commit of the lab that gives this snapshot's version, unless the head does.
    pub(super) fn former_commit(&self, snapshot: Snapshot) -> Option<String> {
        let variant = Variant::of(&snapshot.role);
        let head = self.pool.roles().catalog.role(&Variant { commit: None, unmerged: false, ..variant }.to_string());
        let unchanged = head.is_some_and(|role| role.is_ok_and(|role| role.version == snapshot.version));
        (!unchanged).then(|| variant.commit.unwrap_or(&snapshot.lab_commit).to_owned())
    }

    /// The lab's word counts, not that of the run's copy of its job.
    fn concurrency(&self, job: &Job) -> Option<u32> {
        self.job(&job.name).map_or(job.concurrency, |job| job.concurrency)
    }

    /// Fills in what the event left open. The first cell's answer holds for all, and for re-runs.
    async fn pin(&self, job: &Job, mut cause: Cause) -> Result<Cause> {
        if let (Some(checkout), None) = (&job.checkout, &cause.commit) {
            cause.commit = Some(self.resolve(checkout).await?);
        }
        if cause.package.is_none() {
            cause.package = self.packages.newest(job).await?;
        }
        Ok(cause)
    }

    /// Why a job's run may not ask for benches yet.
    pub async fn held_up(&self, run: &Run, order: &Order) -> Result<Option<Waiting>> {
        if run.held {
            return Ok(Some(Waiting { position: 0, reason: "an admin has to approve it".into() }));
        }
        let Some(limit) = order.job.as_ref().and_then(|job| self.concurrency(job)) else { return Ok(None) };
        let before = (self.pool.store.runs_ahead(run).await? as usize).checked_sub(limit as usize);
        let reason = format!("its job has `concurrency: {limit}`, and other runs come first");
        Ok(before.map(|before| Waiting { position: before + 1, reason }))
    }
}

impl Driver<'_> {
    /// Returns the run once it has a lease, which may still be waiting.
    pub async fn admit(&self, job: &Job) -> Result<(Run, Secrets)> {
        let (runs, pool) = (self.runs, &self.runs.pool);
        let mut turn = runs.turns.subscribe(job.name.clone());
        loop {
            let run = runs.get(self.run.id).await?;
            // It may have been superseded between its commit and its launch.
            if let Some(why) = &run.cancelled {
                self.live.cancel(why);
                return std::future::pending().await;
            }
            if run.lease.is_none() && runs.held_up(&run, &self.order).await?.is_some() {
                _ = tokio::time::timeout(RECHECK, turn.fired()).await;
                continue;
            }
            let cause = Cause::of(&run)?.context("it has no cause")?;
            let reveal = |name: &String| {
                pool.settings.secret_for_job(&job.name, name).map(|value| (name.clone(), value)).map_err(for_good)
            };
            let secrets = job.secrets.iter().filter(|_| !cause.untrusted).map(reveal).collect::<Result<_, _>>()?;
            if run.lease.is_some() {
                return Ok((run, secrets));
            }
            let pinned = runs.pin(job, cause.clone()).await?;
            if pinned != cause {
                pool.store.pin_cause(&run, &serde_json::to_string(&pinned)?).await?;
            }
            let (mut lease, limit) = (self.draft(job).await?, runs.concurrency(job));
            if self.order.is_sharded() {
                let run = Run { cause: Some(serde_json::to_string(&pinned)?), ..run };
                pool.store.admit_shards(&run, limit, &shards::draft(&run, &lease)?, &pool.terms()).await?;
                continue;
            }
            // A shard that starts over queues behind all the others.
            let before = self.order.sharding.as_ref().map_or(0, |sharding| sharding.count - 1);
            lease.wait = shards::wait_behind(before, lease.wait, &self.order);
            pool.store.admit(&run, limit, &lease, &pool.terms()).await?;
        }
    }

    async fn draft(&self, job: &Job) -> Result<NewLease> {
        let (pool, order, token) = (&self.runs.pool, &self.order, token_of(job));
        let afterwards = job.steps.iter().filter(|step| step.always).map(|step| step.allowed(Duration::ZERO));
        let ttl = job.timeout.0 + afterwards.sum::<Duration>() + OVERHEAD;
        pool.check_ttl("a time-out", job.timeout.0)?;
        let mut wishes = Vec::new();
        for (slot, role) in job.roles(&order.cell).into_iter().enumerate() {
            let reference = match order.like.get(slot) {
                Some(&former) => self.runs.former_commit(pool.store.snapshot(former).await?),
                None => None,
            };
            let wish = LeaseRequest {
                roles: vec![role.into()],
                name: None,
                image: order.cell.get("image").cloned(),
                reference,
                with_secrets: false,
                priority: None,
                ttl,
                wait: job.wait.0,
                require_current: !order.like.is_empty(),
                personal: false,
                tentative: false,
            };
            wishes.push((order.bench_name(slot).unwrap_or(role).into(), wish));
        }
        pool.draft_together(&token, wishes).await
    }

    /// Refuses benches that the run must not have, and says how they differ from what was meant.
    pub async fn examine(&self, lease: &Lease, cause: Option<&Cause>) -> Result<Vec<String>> {
        let (Some(job), Some(cause)) = (&self.order.job, cause) else { return Ok(Vec::new()) };
        let (pool, stranger, mut notes) = (&self.runs.pool, cause.stranger(), Vec::new());
        if cause.untrusted && !job.secrets.is_empty() {
            notes.push(format!("{stranger} gets no secrets, so it ran without {}", job.secrets.join(", ")));
        }
        for (index, slot) in lease.slots.iter().enumerate() {
            let (now, role) = (lease.leased(index)?.snapshot, Variant::of(&slot.role).role);
            ensure!(
                !cause.untrusted || !pool.holds_secrets(now).await?,
                Refusal::Invalid(format!(
                    "the recipes of role {role} use secrets, which {stranger} could read on the bench; test it on a role without any"
                ))
            );
            let Some(&former) = self.order.like.get(index).filter(|&&former| former != now) else { continue };
            let version = pool.store.snapshot(former).await?.version;
            if slot.version.as_ref() != Some(&version) {
                notes.push(format!("role {role} could not be had at version {version}: its image has changed"));
            }
        }
        Ok(notes)
    }
}
