//! The one exception to the verdict: a failure that only tests in quarantine have caused.
//!
//! Frameworks exit with a status when a test fails. So a step that fails is judged at once, by the
//! result files that it wrote itself, and if it is excused the run goes on with its next step.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result};
use benchyard_agent::protocol::Exit;
use tokio::time::timeout;

use super::findings::{Findings, id_of};
use crate::ids::{RunId, TestId};
use crate::job::attempt::{Attempt, TRANSFER};
use crate::job::collect::{Stamps, stamps};
use crate::job::verdict::{Results, TIMED_OUT};
use crate::job::{Runs, Summary};
use crate::lab::{JobAction, Variant, cell_label};
use crate::results::{Test, full_name};
use crate::store::{Run, RunFilter, RunState};

const NAMED: usize = 5;
const LOOKED_BACK: u32 = 300;

/// One job's tests in quarantine.
struct Excuses {
    job: String,
    statuses: Vec<u8>,
    tests: HashSet<TestId>,
}

impl Runs {
    /// Among a job's latest runs, the latest with tests that is wanted.
    async fn with_tests(&self, job: &str, wanted: impl Fn(&Run, &Summary) -> bool) -> Result<Option<RunId>> {
        for run in self.pool.store.runs(RunFilter { job: Some(job), ..RunFilter::default() }, LOOKED_BACK).await? {
            let summary = Summary::of(&run)?;
            if summary.tests.total > 0 && wanted(&run, &summary) {
                return Ok(Some(run.id));
            }
        }
        Ok(None)
    }

    /// Whether most of these tests are the job's. Two projects may well give one test the same name.
    async fn is_suite_of(&self, job: &str, tests: &[Test]) -> Result<bool> {
        let Some(latest) = self.with_tests(job, |_, _| true).await? else { return Ok(false) };
        let known: HashSet<_> = self.pool.store.packed_tests(latest).await?.iter().map(|test| test.name_id).collect();
        Ok(tests.iter().filter(|test| known.contains(&id_of(test))).count() * 2 > tests.len())
    }
}

impl Attempt<'_> {
    /// Those of the run's job. For `benchyard run`, those of each job on its role.
    async fn candidates(&self) -> Result<Vec<Excuses>> {
        let (runs, order, mut all) = (self.driver.runs, &self.driver.order, Vec::new());
        if order.no_quarantine || order.results.is_empty() {
            return Ok(all);
        }
        let open = runs.pool.store.open_quarantines(order.job.as_ref().map(|job| job.name.as_str())).await?;
        for name in open.iter().map(|open| &open.job).collect::<BTreeSet<_>>() {
            let rules = match (&order.job, runs.job(name)) {
                (Some(job), _) => runs.quarantine_rules(job),
                (None, Ok(job)) => {
                    let role = runs.pool.store.snapshot(self.benches[&self.run.slot].snapshot).await?.role;
                    let has_role = job.cells().iter().any(|cell| job.roles(cell).contains(&Variant::of(&role).role));
                    job.quarantine.clone().filter(|_| has_role)
                }
                (None, Err(_)) => None,
            };
            let tests = open.iter().filter(|open| open.job == *name).map(|open| open.test).collect();
            all.extend(rules.map(|rules| Excuses { job: name.clone(), statuses: rules.statuses, tests }));
        }
        Ok(all)
    }

    /// The candidate that excuses most of these tests' failures, and how many it leaves.
    async fn choose(&self, candidates: Vec<Excuses>, tests: &[Test]) -> Result<Option<(Excuses, usize)>> {
        let (failed, mut fitting): (Vec<_>, _) =
            (tests.iter().filter(|test| test.is_failure()).map(id_of).collect(), Vec::new());
        for excuses in candidates {
            let left = failed.iter().filter(|test| !excuses.tests.contains(test)).count();
            if left < failed.len()
                && (self.driver.order.job.is_some() || self.driver.runs.is_suite_of(&excuses.job, tests).await?)
            {
                fitting.push((excuses, left));
            }
        }
        Ok(fitting.into_iter().min_by_key(|(_, left)| *left))
    }

    pub(in crate::job) async fn stamps_before(&self, index: usize) -> Result<Option<Stamps>> {
        let (order, step) = (&self.driver.order, &self.steps[index]);
        let has_rules = || order.job.as_ref().is_some_and(|job| self.driver.runs.quarantine_rules(job).is_some());
        if index == 0 || !matches!(step.action, JobAction::Run(_)) || !has_rules() {
            return Ok(None);
        }
        self.on_bench(step.bench, |guest| async move { stamps(&guest, &order.results).await }).await.map(Some)
    }

    pub(in crate::job) async fn is_excused(&self, index: usize, exit: Exit) -> Result<bool> {
        let (step, progress) = (&self.steps[index], &self.driver.progress);
        if exit.timed_out || !(1..TIMED_OUT).contains(&exit.status) || !matches!(step.action, JobAction::Run(_)) {
            return Ok(false);
        }
        let candidates = self.candidates().await?;
        let stale = match index {
            0 => Some(progress.lock().prepared[&step.bench].1.clone()),
            _ => progress.lock().stamps.clone(),
        };
        let Some(stale) = &stale.filter(|_| !candidates.is_empty()) else { return Ok(false) };
        let read = |guest| async move {
            let mut collector = self.collector()?;
            collector.collect(&guest, None, &self.driver.order.results, &[], stale).await?;
            Ok(collector.whole_report())
        };
        let read = timeout(TRANSFER, self.on_bench(step.bench, read)).await;
        let tests =
            read.context("the bench did not hand over a step's results within half an hour")??.unwrap_or_default();
        let Some((excuses, 0)) = self.choose(candidates, &tests).await? else { return Ok(false) };
        let objection = if !excuses.statuses.contains(&exit.status) {
            format!("status {} is not among job {}'s `quarantine.statuses`", exit.status, excuses.job)
        } else if self.stopped_early(&excuses.job, &tests).await? {
            "the tests seem to have stopped there; let the framework go on after a failure".into()
        } else {
            return Ok(true);
        };
        progress.lock().notes.push(format!("only tests in quarantine failed, but {objection}"));
        Ok(false)
    }

    /// Whether a test is missing that followed a failed one in the job's last run without a failure.
    async fn stopped_early(&self, job: &str, tests: &[Test]) -> Result<bool> {
        let (runs, order) = (self.driver.runs, &self.driver.order);
        let cell = order.job.as_ref().map(|_| cell_label(&order.cell));
        let is_whole = |run: &Run, summary: &Summary| {
            run.state == RunState::Passed
                && summary.findings.excused == 0
                && cell.as_ref().is_none_or(|cell| *cell == run.cell)
        };
        let Some(whole) = runs.with_tests(job, is_whole).await? else { return Ok(false) };
        let (before, present): (_, HashSet<_>) =
            (runs.pool.store.packed_tests(whole).await?, tests.iter().map(id_of).collect());
        // A shard or a command by hand may have just some of the files.
        let runs_all = order.job.is_some() && order.shard.is_none();
        for (failed, id) in tests.iter().filter(|test| test.is_failure()).map(|test| (test, id_of(test))) {
            let next = before.iter().skip_while(|test| test.name_id != id).find(|test| test.name_id != id);
            if let Some(next) = next.filter(|next| !present.contains(&next.name_id))
                && (runs_all
                    || runs.pool.store.unpack_tests(&[*next]).await?.iter().any(|next| next.suite == failed.suite))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Adds the findings, and gives a note on the failures that don't count.
    pub(in crate::job) async fn appraise(&self, results: Results) -> Result<(Results, Option<String>)> {
        let (tests, order) = (&results.report.tests, &self.driver.order);
        let has_failures = tests.iter().any(Test::is_failure);
        let excuses = if has_failures { self.choose(self.candidates().await?, tests).await? } else { None };
        let note = excuses.as_ref().map(|(Excuses { job, tests: excused, .. }, _)| {
            let failures = tests.iter().filter(|test| test.is_failure() && excused.contains(&id_of(test)));
            let names: BTreeSet<_> =
                failures.map(|test| format!("{:.200}", full_name(&test.suite, &test.name))).collect();
            let more = names.len().checked_sub(NAMED + 1).map(|more| format!("{} more", more + 1));
            let names: Vec<_> = names.into_iter().take(NAMED).chain(more).collect();
            format!("failed in job {job}'s quarantine, which doesn't count: {}", names.join(", "))
        });
        if order.job.is_none() && excuses.is_none() {
            return Ok((results, None));
        }
        let levels = order.job.as_ref().map(|job| job.levels.clone()).unwrap_or_default();
        let quarantined = excuses.map(|(excuses, _)| excuses.tests).unwrap_or_default();
        let find = move || Results { findings: Findings::of(&results.report.tests, &levels, &quarantined), ..results };
        Ok((tokio::task::spawn_blocking(find).await?, note))
    }
}
