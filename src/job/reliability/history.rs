//! One test across runs. It is read from the runs' packed outcomes, so it costs no space of its own.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::ids::{RunId, TestId};
use crate::job::outcomes::outcome_of;
use crate::job::{Cause, Runs, Summary};
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::results::{Outcome, full_name};
use crate::store::{Quarantine, Repeats, RunFilter};

/// A page ends with so many runs that have the test, or after so many runs or tests in all.
const FOUND: usize = 25;
const MAX_RUNS: usize = 500;
const MAX_TESTS: u64 = 2_000_000;

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct NamedTest {
    pub id: TestId,
    pub suite: String,
    pub name: String,
}

impl std::fmt::Display for NamedTest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&full_name(&self.suite, &self.name))
    }
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct TestHistory {
    pub test: NamedTest,
    /// Past ones too; newest first.
    pub quarantines: Vec<Quarantine>,
    /// Newest first.
    pub executions: Vec<Execution>,
    /// The `before` of the next page, which may be empty.
    pub older: Option<RunId>,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Execution {
    pub run: RunId,
    pub job: Option<String>,
    pub cell: String,
    /// As its job has it now.
    pub level: Option<String>,
    pub outcome: Outcome,
    /// It has also passed where it failed here, or it passed on retry.
    pub flaky: bool,
    pub milliseconds: u32,
    pub commit: Option<String>,
    pub role_version: Option<String>,
    pub repeat_of: Option<RunId>,
    pub at: Moment,
}

impl Runs {
    pub async fn search_tests(&self, text: &str) -> Result<Vec<NamedTest>> {
        let found = self.pool.store.search_tests(&format!("{text:.1000}"), 50).await?;
        Ok(found.into_iter().map(|(id, suite, name)| NamedTest { id, suite, name }).collect())
    }

    /// One whose name is not indexed yet stands under its id.
    pub(super) async fn named_tests(&self, ids: &[TestId]) -> Result<Vec<NamedTest>> {
        let names = self.pool.store.interned_names(ids).await?;
        let named = |&id: &TestId| {
            let (suite, name) = names.get(&id).cloned().unwrap_or((String::new(), id.to_string()));
            NamedTest { id, suite, name }
        };
        Ok(ids.iter().map(named).collect())
    }

    pub(super) async fn named_test(&self, id: TestId) -> Result<NamedTest> {
        let unknown = || Refusal::NotFound(format!("no run has had a test {id}"));
        let (suite, name) = self.pool.store.interned_names(&[id]).await?.remove(&id).ok_or_else(unknown)?;
        Ok(NamedTest { id, suite, name })
    }

    /// In one job's runs or in all.
    pub async fn test_history(&self, id: TestId, job: Option<&str>, before: Option<RunId>) -> Result<TestHistory> {
        let (store, test) = (&self.pool.store, self.named_test(id).await?);
        let (flaky, mut quarantines) = (store.flaky_runs(id).await?, store.quarantines_of(id).await?);
        quarantines.retain(|quarantine| job.is_none_or(|job| job == quarantine.job));
        let mut history = TestHistory { test, quarantines, executions: Vec::new(), older: before };
        let (mut runs, mut tests) = (0, 0);
        loop {
            let filter = RunFilter { job, state: None, before: history.older, repeats: Repeats::With };
            let page = store.runs(filter, FOUND as u32 + 1).await?;
            if page.is_empty() {
                // A job that has left the lab keeps its runs.
                job.filter(|_| history.older.is_none()).map(|job| self.require_job(job)).transpose()?;
                return Ok(TestHistory { older: None, ..history });
            }
            for run in page {
                if history.executions.len() >= FOUND || runs >= MAX_RUNS || tests >= MAX_TESTS {
                    return Ok(history);
                }
                let total = Summary::of(&run)?.tests.total;
                (history.older, runs, tests) = (Some(run.id), runs + 1, tests + total);
                let found = if total > 0 {
                    store.packed_tests_where(run.id, |test| test.name_id == id).await?
                } else {
                    Vec::new()
                };
                for packed in found.into_iter().take(FOUND) {
                    let role_version = match run.snapshot {
                        Some(snapshot) => Some(store.snapshot(snapshot).await?.version),
                        None => None,
                    };
                    let level = match history.executions.iter().find(|known| known.job == run.job) {
                        Some(known) => known.level.clone(),
                        None => self.level_of(run.job.as_deref(), &history.test),
                    };
                    history.executions.push(Execution {
                        run: run.id,
                        job: run.job.clone(),
                        cell: run.cell.clone(),
                        level,
                        outcome: outcome_of(&packed)?,
                        flaky: flaky.contains(&run.id),
                        milliseconds: packed.millis,
                        commit: Cause::of(&run)?.and_then(|cause| Some(cause.commit?.id)),
                        role_version,
                        repeat_of: run.repeat_of,
                        at: run.finished_at.unwrap_or(run.created_at),
                    });
                }
            }
        }
    }

    fn level_of(&self, job: Option<&str>, test: &NamedTest) -> Option<String> {
        let job = self.job(job?).ok()?;
        job.levels.matcher()(&test.to_string()).map(String::from)
    }
}
