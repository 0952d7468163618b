//! Enters each finished run into its job's trends, and compares it with the runs like it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use benchyard_agent::protocol::Exit;
use serde_json::json;
use sha2::{Digest, Sha256};
use tracing::{info, warn};

use super::compare::{Comparison, Flake, Outcomes, is_nearly_all};
use crate::ids::{RunId, TestId};
use crate::job::outcomes::outcome_of;
use crate::job::{Cause, Order, Runs, Summary};
use crate::lab::{Checkout, Job};
use crate::moment::Moment;
use crate::results::{Outcome, full_name};
use crate::store::{FlakyTest, Line, Quarantine, Run, RunState, Tally, is_outage};

const SAFETY_NET: Duration = Duration::from_secs(60);

/// What a run adds to its job's trends. A repeat by hand was chosen for its outcome, and would skew them.
fn lines(run: &Run, cause: &Cause, summary: &Summary) -> Vec<(Line, Tally)> {
    let mut whole = Tally::default();
    summary.findings.levels.values().for_each(|tally| whole += *tally);
    let once = |tally: Tally, clean: bool| Tally { runs: 1, clean: (clean && tally.failed == 0).into(), ..tally };
    let whole = once(whole, run.state == RunState::Passed);
    let levels = summary.findings.levels.iter().map(|(level, tally)| (Line::Level(level.clone()), once(*tally, true)));
    match run.repeat_of {
        Some(_) => cause.rolling.then_some((Line::Rolling, whole)).into_iter().collect(),
        None => levels.chain([(Line::Runs, whole)]).collect(),
    }
}

/// Whether its tests had their chance: nothing timed out or was killed.
fn ran_its_course(summary: &Summary) -> bool {
    let exits = summary.steps.iter().filter_map(|step| Some((*step)?.end?.0));
    let whole = Exit { status: summary.exit_code.unwrap_or_default(), timed_out: false };
    exits.chain([whole]).all(|exit| !exit.timed_out && exit.status < crate::job::verdict::TIMED_OUT)
}

impl Runs {
    pub(super) async fn review_for_ever(self: Arc<Self>) {
        let mut verdicts = self.verdicts.subscribe();
        loop {
            match self.review_next().await {
                Ok(true) => {}
                Ok(false) => _ = tokio::time::timeout(SAFETY_NET, verdicts.changed()).await,
                Err(error) => {
                    warn!("cannot look for flaky tests: {error:#}");
                    tokio::time::sleep(Duration::from_secs(5)).await;
                }
            }
        }
    }

    /// False if no run waits for it.
    async fn review_next(&self) -> Result<bool> {
        let store = &self.pool.store;
        let Some(id) = store.next_unreviewed().await? else { return Ok(false) };
        match self.review(id).await {
            // It would hold up all that follow.
            Err(error) if !is_outage(&error) => {
                warn!(run = %id, "a run is left out of its tests' health: {error:#}");
                let mut tx = store.begin().await?;
                store.mark_reviewed(&mut tx, id).await?;
                tx.commit().await?;
            }
            reviewed => reviewed?,
        }
        Ok(true)
    }

    async fn review(&self, id: RunId) -> Result<()> {
        let (store, run) = (&self.pool.store, self.get(id).await?);
        let (summary, cause) = (Summary::of(&run)?, Cause::of(&run)?.context("it has no cause")?);
        let job = Order::of(&run)?.job.context("it has no job")?;
        // A request that makes a test flaky must not thereby get it quarantined, and pass.
        let counts = matches!(run.state, RunState::Passed | RunState::Failed) && !cause.is_proposed();
        let (mut compared, mut flakes, mut quarantines) = (None, Vec::new(), Vec::new());
        if counts && ran_its_course(&summary) && self.has_sound_shards(id).await? {
            let digest = self.sameness(&run, &job, &cause).await?;
            let stored = store.comparison(digest.as_deref().unwrap_or_default()).await?;
            let mut comparison: Comparison =
                stored.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
            let now = Outcomes { retried: summary.findings.retried.clone(), ..self.outcomes(id).await? };
            let passed_last = match comparison.last_run.filter(|_| comparison.needs_last_run(&now)) {
                Some(last) => self.outcomes(last).await?.passed,
                None => HashSet::new(),
            };
            flakes = comparison.add(&now, &passed_last);
            compared = digest.zip(Some(serde_json::to_string(&comparison)?));
        }
        // In a monitor, a retry would excuse the outage that follows it.
        let rules = self.quarantine_rules(&job).filter(|_| job.monitor.is_none());
        for flake in flakes.iter().filter(|_| rules.is_some()) {
            quarantines.extend(self.to_quarantine(&job, flake).await?.map(|new| (new, flake.failed_in)));
        }

        let (at, mut tx) = (run.finished_at.unwrap_or_else(Moment::now), store.begin().await?);
        if !store.mark_reviewed(&mut tx, id).await? {
            return Ok(());
        }
        for (line, tally) in lines(&run, &cause, &summary).into_iter().filter(|_| counts) {
            store.add_to_trend(&mut tx, &job.name, at, &line, tally).await?;
        }
        if let Some((digest, comparison)) = compared {
            store.put_comparison(&mut tx, &digest, &comparison).await?;
        }
        for Flake { test, failed_in, failures, .. } in flakes {
            store
                .add_flake(&mut tx, failed_in, &FlakyTest { job: job.name.clone(), test, failures, last_at: at })
                .await?;
        }
        for (rules, (new, failed_in)) in rules.iter().cycle().zip(quarantines) {
            if self.open_quarantine(&mut tx, rules, &new, Some(failed_in)).await? {
                info!(job = new.job, test = new.name, "quarantined a flaky test");
            }
        }
        Ok(tx.commit().await?)
    }

    /// Each has a bench of its own, which can be broken alone.
    async fn has_sound_shards(&self, run: RunId) -> Result<bool> {
        let shards = self.pool.store.shards(run).await?;
        let summaries =
            shards.iter().filter(|shard| shard.started_at.is_some()).map(Summary::of).collect::<Result<Vec<_>>>()?;
        Ok(summaries.iter().all(|shard| {
            let failed = (shard.tests.failed + shard.tests.errored) as usize;
            ran_its_course(shard) && (failed < 3 || !is_nearly_all(failed, failed + shard.tests.passed as usize))
        }))
    }

    /// Whether a failure from after a quarantine's end is of the newest code, which would have the fix.
    async fn is_relapse(&self, job: &Job, failed: &Run, closed_at: Moment) -> Result<bool> {
        let cause = Cause::of(failed)?.unwrap_or_default();
        let seen_at = cause.seen_at.unwrap_or(failed.created_at);
        if failed.created_at < closed_at || self.pool.store.is_overtaken(failed, seen_at).await? {
            return Ok(false);
        }
        let (Some(checkout), Some(commit), Some(_)) = (&job.checkout, &cause.commit, cause.rerun_of) else {
            return Ok(true);
        };
        let head = Checkout { reference: Some(commit.reference.clone()), ..checkout.clone() };
        Ok(self.resolve(&head).await.is_ok_and(|head| head.id == commit.id))
    }

    /// The same for runs that should end alike. `None` for a monitor's, whose subject changes without a commit.
    async fn sameness(&self, run: &Run, job: &Job, cause: &Cause) -> Result<Option<String>> {
        let Some(lease) = self.lease_of(run).await?.filter(|_| job.monitor.is_none()) else { return Ok(None) };
        let mut roles = Vec::new();
        for snapshot in lease.slots.iter().filter_map(|slot| slot.snapshot) {
            roles.push(self.pool.store.snapshot(snapshot).await?.version);
        }
        let inputs = (cause.commit.as_ref().map(|commit| &commit.id), &cause.package, &cause.after, &cause.parameters);
        // With none of those, its steps fetch what they test, and only its own repeats are like it.
        let event = match (&cause.commit, &cause.package, &cause.after) {
            (None, None, None) => Some(self.get(run.repeat_of.unwrap_or(run.id)).await?.batch),
            _ => None,
        };
        let all = json!([job.name, run.cell, roles, inputs, event, job.steps, job.env, job.shards]);
        Ok(Some(hex::encode(Sha256::digest(all.to_string()))))
    }

    async fn outcomes(&self, run: RunId) -> Result<Outcomes> {
        let mut outcomes = Outcomes { run, passed: HashSet::new(), failed: [].into(), retried: [].into() };
        for test in self.pool.store.packed_tests(run).await? {
            match outcome_of(&test)? {
                Outcome::Passed => _ = outcomes.passed.insert(test.name_id),
                Outcome::Failed | Outcome::Errored => _ = outcomes.failed.insert(test.name_id),
                Outcome::Skipped => {}
            }
        }
        outcomes.failed.iter().for_each(|test| _ = outcomes.passed.remove(test));
        Ok(outcomes)
    }

    /// `None` if it is in quarantine, or has come out and this is no relapse.
    async fn to_quarantine(&self, job: &Job, flake: &Flake) -> Result<Option<Quarantine>> {
        let (all, failed) = (self.pool.store.quarantines_of(flake.test).await?, self.get(flake.failed_in).await?);
        match all.into_iter().find(|former| former.job == job.name).map(|former| former.closed_at) {
            Some(Some(closed_at)) if self.is_relapse(job, &failed, closed_at).await? => {}
            Some(_) => return Ok(None),
            None => {}
        }
        let reason = match flake.passed_in == failed.id {
            true => format!("it passed only on retry in run {}", failed.id),
            false => {
                format!("it failed in run {} and passed in run {}, with nothing changed", failed.id, flake.passed_in)
            }
        };
        Ok(Some(Quarantine::new(&job.name, flake.test, self.name_in(failed.id, flake.test).await?, reason)))
    }

    /// Also before the name is indexed.
    async fn name_in(&self, run: RunId, test: TestId) -> Result<String> {
        let found = self.tests_where(run, |packed| packed.name_id == test).await?.pop().context("a test is missing")?;
        Ok(full_name(&found.suite, &found.name))
    }
}
