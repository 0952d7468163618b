//! A run's tests, between the results' model and the store's.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Cause, Event, Order, Runs, Summary};
use crate::ids::{RunId, TestId};
use crate::results::{Outcome, Test};
use crate::store::{PackedTest, Run, Store, StoredTest, TestPack};

/// The stored number of an outcome is its place here.
const OUTCOMES: [Outcome; 4] = [Outcome::Passed, Outcome::Failed, Outcome::Errored, Outcome::Skipped];

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct TestOutcome {
    pub id: TestId,
    pub suite: String,
    pub name: String,
    pub outcome: Outcome,
    pub milliseconds: u32,
    #[serde(flatten)]
    pub more: More,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct More {
    pub retries: u32,
    pub message: String,
    pub details: String,
    /// Paths among the run's files.
    pub attachments: Vec<String>,
}

impl From<Test> for TestOutcome {
    fn from(test: Test) -> TestOutcome {
        let milliseconds = test.milliseconds();
        let Test { suite, name, outcome, retries, message, details, attachments, .. } = test;
        let more = More { retries, message, details, attachments };
        TestOutcome { id: TestId::of(&suite, &name), suite, name, outcome, milliseconds, more }
    }
}

pub async fn pack_tests(store: &Store, tests: Vec<Test>) -> TestPack {
    if tests.is_empty() {
        return TestPack::default();
    }
    let store = store.clone();
    match tokio::task::spawn_blocking(move || store.pack_tests(tests.into_iter().map(to_stored).collect())).await {
        Ok(pack) => pack,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The server is stopping.
        Err(_) => std::future::pending().await,
    }
}

fn to_stored(test: Test) -> StoredTest {
    let millis = test.milliseconds();
    let Test { suite, name, outcome, retries, message, details, attachments, .. } = test;
    // Reasons for skipping are the same in every run, and stay in the result file.
    let message = if outcome == Outcome::Skipped { String::new() } else { message };
    let more = Some(More { retries, message, details, attachments }).filter(|more| *more != More::default());
    StoredTest {
        suite,
        name,
        outcome: OUTCOMES.iter().take_while(|known| **known != outcome).count() as u8,
        millis,
        details: more.map(|more| serde_json::json!(more).to_string()),
    }
}

pub(super) fn outcome_of(test: &PackedTest) -> Result<Outcome> {
    OUTCOMES.get(usize::from(test.outcome)).copied().context("a stored outcome is unknown")
}

pub(super) fn has_failed(test: &PackedTest) -> bool {
    outcome_of(test).is_ok_and(Outcome::is_failure)
}

fn from_stored((stored, packed): (StoredTest, &PackedTest)) -> Result<TestOutcome> {
    let StoredTest { suite, name, millis, details, .. } = stored;
    let more = details.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
    Ok(TestOutcome { id: packed.name_id, suite, name, outcome: outcome_of(packed)?, milliseconds: millis, more })
}

/// How far back a run is looked for to compare with.
const MEMORY: u32 = 30;

/// A stretch of a run's tests, in this order: new failures, known ones, the rest.
#[derive(Default)]
pub struct RankedTests {
    /// With each failure, whether it is new.
    pub tests: Vec<(TestOutcome, Option<bool>)>,
    pub compared_with: Option<RunId>,
}

impl Runs {
    pub(super) async fn intern_for_ever(self: Arc<Self>) {
        loop {
            match self.pool.store.intern_test_names().await {
                Ok(()) => self.pool.store.test_names_arrived().await,
                Err(error) => {
                    warn!("cannot index the names of tests: {error:#}");
                    tokio::time::sleep(Duration::from_secs(10)).await;
                }
            }
        }
    }

    pub async fn tests(&self, id: RunId) -> Result<Vec<TestOutcome>> {
        self.tests_where(id, |_| true).await
    }

    /// Those that failed or errored. No other test's name is read.
    pub async fn failed_tests(&self, id: RunId) -> Result<Vec<TestOutcome>> {
        self.tests_where(id, has_failed).await
    }

    /// The details of all failures may take hundreds of megabytes.
    pub(super) async fn first_failed_tests(&self, id: RunId, most: usize) -> Result<Vec<TestOutcome>> {
        let packed = self.pool.store.packed_tests_where(id, has_failed).await?;
        self.unpack(&packed[..packed.len().min(most)]).await
    }

    async fn unpack(&self, packed: &[PackedTest]) -> Result<Vec<TestOutcome>> {
        self.pool.store.unpack_tests(packed).await?.into_iter().zip(packed).map(from_stored).collect()
    }

    pub(super) async fn tests_where(
        &self,
        id: RunId,
        wanted: impl Fn(&PackedTest) -> bool,
    ) -> Result<Vec<TestOutcome>> {
        let packed = self.pool.store.packed_tests_where(self.get(id).await?.id, wanted).await?;
        self.unpack(&packed).await
    }

    pub async fn ranked_tests(&self, run: &Run, skip: usize, take: usize) -> Result<RankedTests> {
        let store = &self.pool.store;
        let mut packed = store.packed_tests(run.id).await?;
        let compared_with =
            if packed.iter().any(has_failed) { self.predecessor(&self.whole(run).await?).await? } else { None };
        let mut known = HashSet::new();
        if let Some(earlier) = compared_with {
            known.extend(store.packed_tests_where(earlier, has_failed).await?.into_iter().map(|test| test.name_id));
        }
        let is_new = |test: &PackedTest| has_failed(test).then(|| !known.contains(&test.name_id));
        packed.sort_by_cached_key(|test| std::cmp::Reverse(is_new(test)));
        let packed: Vec<_> = packed.into_iter().skip(skip).take(take).collect();
        let tests = self.unpack(&packed).await?.into_iter().zip(packed.iter().map(is_new)).collect();
        Ok(RankedTests { tests, compared_with })
    }

    /// The run before with tests: of the same command and ref, or else of any ref but a request's.
    async fn predecessor(&self, run: &Run) -> Result<Option<RunId>> {
        let line = |run: &Run| {
            let cause = Cause::of(run)?.unwrap_or_default();
            anyhow::Ok((cause.commit.map(|commit| commit.reference), cause.event == Event::PullRequest))
        };
        let (command, (own, _), mut other) = (Order::of(run)?.command, line(run)?, None);
        for earlier in self.pool.store.runs_before(run, MEMORY).await? {
            if Summary::of(&earlier)?.tests.total == 0 || Order::of(&earlier)?.command != command {
                continue;
            }
            match line(&earlier)? {
                (reference, _) if reference == own => return Ok(Some(earlier.id)),
                (_, false) => other = other.or(Some(earlier.id)),
                (_, true) => {}
            }
        }
        Ok(other)
    }
}
