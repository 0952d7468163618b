//! A run's tests, between the results' model and the store's.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Runs;
use crate::ids::RunId;
use crate::results::{Outcome, Test};
use crate::store::StoredTest;

/// The stored number of an outcome is its place here.
const OUTCOMES: [Outcome; 4] = [Outcome::Passed, Outcome::Failed, Outcome::Errored, Outcome::Skipped];

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct TestOutcome {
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

pub fn to_stored(test: Test) -> StoredTest {
    let Test { suite, name, outcome, duration, retries, message, details, attachments } = test;
    // Reasons for skipping are the same in every run, and stay in the result file.
    let message = if outcome == Outcome::Skipped { String::new() } else { message };
    let more = Some(More { retries, message, details, attachments }).filter(|more| *more != More::default());
    StoredTest {
        suite,
        name,
        outcome: OUTCOMES.iter().take_while(|known| **known != outcome).count() as u8,
        millis: duration.as_millis().try_into().unwrap_or(u32::MAX),
        details: more.map(|more| serde_json::json!(more).to_string()),
    }
}

impl Runs {
    pub async fn tests(&self, id: RunId) -> Result<Vec<TestOutcome>> {
        let from_stored = |StoredTest { suite, name, outcome, millis, details }| {
            let outcome = *OUTCOMES.get(usize::from(outcome)).context("a stored outcome is unknown")?;
            let more = details.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
            Ok(TestOutcome { suite, name, outcome, milliseconds: millis, more })
        };
        self.pool.store.tests(self.get(id).await?.id).await?.into_iter().map(from_stored).collect()
    }
}
