//! What a result file says, whatever its format.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::limits::{MAX_ATTACHMENTS, MAX_PATH_BYTES};

/// The tests of one file, or of several merged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub tests: Vec<Test>,
    /// Why the run did not complete, or failed outside any test. It fails the run whatever the
    /// counts are.
    pub aborted: Option<String>,
}

impl Report {
    pub fn merge(&mut self, other: Report) {
        match self.tests.is_empty() {
            true => self.tests = other.tests,
            false => self.tests.extend(other.tests),
        }
        match (&mut self.aborted, other.aborted) {
            (_, None) => {}
            // A run may have thousands of files, each with a reason.
            (Some(ours), Some(_)) if ours.len() > super::limits::MAX_MESSAGE_BYTES => {}
            (Some(ours), Some(theirs)) => {
                ours.push_str("; ");
                ours.push_str(&theirs);
            }
            (ours @ None, theirs) => *ours = theirs,
        }
    }

    pub fn counts(&self) -> Counts {
        Counts::of(&self.tests)
    }

    /// Keeps a file's first reason: later ones mostly follow from it.
    pub(super) fn abort(&mut self, reason: impl FnOnce() -> String) {
        self.aborted.get_or_insert_with(reason);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Test {
    pub suite: String,
    pub name: String,
    /// What may name its test file, besides `suite`. It is no part of its identity.
    pub source: Option<Arc<str>>,
    pub outcome: Outcome,
    pub duration: Duration,
    /// Attempts beyond the first.
    pub retries: u32,
    /// Why it failed, or was skipped or retried.
    pub message: String,
    /// Trace and output, kept only for failed, errored or retried tests.
    pub details: String,
    /// Paths as the file wrote them: unchecked, and possibly absolute.
    pub attachments: Vec<String>,
}

impl Test {
    pub fn new(suite: String, name: String, outcome: Outcome, duration: Duration) -> Self {
        Self {
            suite,
            name,
            source: None,
            outcome,
            duration,
            retries: 0,
            message: String::new(),
            details: String::new(),
            attachments: Vec::new(),
        }
    }

    pub fn is_failure(&self) -> bool {
        self.outcome.is_failure()
    }

    /// Its duration as it is stored. The limit also keeps sums of absurd ones from overflowing.
    pub fn milliseconds(&self) -> u32 {
        self.duration.as_millis().try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn attach(&mut self, path: &str) {
        let path = path.trim();
        if (1..=MAX_PATH_BYTES).contains(&path.len())
            && self.attachments.len() < MAX_ATTACHMENTS
            && !path.contains(char::is_control)
            && !self.attachments.iter().any(|known| known == path)
        {
            self.attachments.push(path.to_owned());
        }
    }
}

/// How a test ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    Errored,
    Skipped,
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        matches!(self, Outcome::Failed | Outcome::Errored)
    }
}

/// How people name a test.
pub fn full_name(suite: &str, name: &str) -> String {
    if suite.is_empty() { name.into() } else { format!("{suite}::{name}") }
}

/// How many tests ended each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub total: u64,
    pub passed: u64,
    pub failed: u64,
    pub errored: u64,
    pub skipped: u64,
}

impl Counts {
    pub fn of(tests: &[Test]) -> Self {
        let mut counts = Self::default();
        for test in tests {
            counts.total += 1;
            match test.outcome {
                Outcome::Passed => counts.passed += 1,
                Outcome::Failed => counts.failed += 1,
                Outcome::Errored => counts.errored += 1,
                Outcome::Skipped => counts.skipped += 1,
            }
        }
        counts
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Counts) {
        self.total += other.total;
        self.passed += other.passed;
        self.failed += other.failed;
        self.errored += other.errored;
        self.skipped += other.skipped;
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.total == 1 { "" } else { "s" };
        write!(f, "{} test{plural}", self.total)?;
        let mut separator = ':';
        for (count, word) in
            [(self.passed, "passed"), (self.failed, "failed"), (self.errored, "errored"), (self.skipped, "skipped")]
        {
            if count > 0 {
                write!(f, "{separator} {count} {word}")?;
                separator = ',';
            }
        }
        Ok(())
    }
}
