//! The one function that gives every run its verdict.

use benchyard_agent::protocol::Exit;
use serde::{Deserialize, Serialize};

use super::progress::StepRecord;
use super::reliability::Findings;
use super::shards::ShardEnd;
use crate::results::{Counts, Report};
use crate::store::{Run, RunState};

/// The exit status for every fault of ours.
pub const ERRORED: u8 = 125;
pub const TIMED_OUT: u8 = 124;
const KILLED: u8 = 128 + 9;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// Benchyard or the bench failed.
    Fault(String),
    Cancelled(String),
    Exited(Exit),
}

impl Ending {
    /// The place of its rule in [`verdict`].
    pub fn rank(&self) -> u8 {
        match self {
            Ending::Fault(_) => 0,
            Ending::Cancelled(_) => 1,
            Ending::Exited(Exit { timed_out: true, .. }) => 2,
            Ending::Exited(Exit { status: 1.., .. }) => 3,
            Ending::Exited(_) => 4,
        }
    }
}

/// What the declared result files held.
#[derive(Default)]
pub struct Results {
    pub declared: bool,
    pub report: Report,
    /// Why they can't be trusted to be all.
    pub problem: Option<String>,
    /// The tests that the run's shards have stored, and `report` therefore lacks.
    pub of_shards: Counts,
    pub findings: Findings,
}

impl Results {
    pub fn counts(&self) -> Counts {
        let mut counts = self.report.counts();
        counts += self.of_shards;
        counts
    }
}

/// What is stored of a finished run, beside its state.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub exit_code: Option<u8>,
    /// Why it did not pass.
    pub reason: Option<String>,
    pub notes: Vec<String>,
    pub tests: Counts,
    pub kept: bool,
    pub steps: Vec<Option<StepRecord>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<ShardEnd>,
    #[serde(default)]
    pub findings: Findings,
}

impl Summary {
    /// Empty until the run is over.
    pub fn of(run: &Run) -> anyhow::Result<Summary> {
        Ok(run.summary.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default())
    }
}

/// The state, the exit status and the reason. The first rule that matches decides.
pub fn verdict(ending: &Ending, results: &Results) -> (RunState, u8, Option<String>) {
    let counts = results.counts();
    let broken = (counts.failed + counts.errored).saturating_sub(results.findings.excused);
    let (state, status, reason) = match ending {
        Ending::Fault(why) => (RunState::Errored, ERRORED, why.clone()),
        Ending::Cancelled(why) => (RunState::Cancelled, ERRORED, why.clone()),
        Ending::Exited(Exit { timed_out: true, .. }) => (RunState::Failed, TIMED_OUT, "the command timed out".into()),
        Ending::Exited(Exit { status: KILLED, .. }) => (
            RunState::Failed,
            KILLED,
            "the command was killed, as happens when the role's `size.memory` runs out".into(),
        ),
        &Ending::Exited(Exit { status: status @ 1.., .. }) => {
            (RunState::Failed, status, format!("the command exited with status {status}"))
        }
        Ending::Exited(_) => match (&results.problem, &results.report.aborted) {
            (Some(problem), _) => (RunState::Errored, ERRORED, problem.clone()),
            _ if results.declared && counts.total == 0 => {
                (RunState::Errored, ERRORED, "the result files hold no test".into())
            }
            _ if broken > 0 => (RunState::Failed, 1, format!("{broken} of {} tests failed", counts.total)),
            (None, Some(why)) => (RunState::Failed, 1, why.clone()),
            (None, None) => return (RunState::Passed, 0, None),
        },
    };
    (state, status, Some(reason))
}

#[cfg(test)]
mod tests {
    use super::*;
    use RunState::*;

    #[test]
    fn the_first_matching_rule_decides() {
        let exited = |status, timed_out| Ending::Exited(Exit { status, timed_out });
        let tap = |text: &str| Results {
            declared: true,
            report: crate::results::parse(text.as_bytes()).unwrap(),
            ..Results::default()
        };
        let unreadable = |text| Results { problem: Some("cut".into()), ..tap(text) };
        let (passing, failing) = ("1..1\nok\n", "1..1\nnot ok\n");
        let excusing = |results| Results { findings: Findings { excused: 1, ..Findings::default() }, ..results };
        for (ending, results, expected) in [
            (Ending::Fault("gone".into()), tap(failing), (Errored, 125)),
            (exited(143, true), unreadable(passing), (Failed, 124)),
            (exited(7, false), unreadable(passing), (Failed, 7)),
            (exited(0, false), unreadable(failing), (Errored, 125)),
            (exited(0, false), tap("1..0\n"), (Errored, 125)),
            (exited(0, false), tap(failing), (Failed, 1)),
            (exited(0, false), tap("1..2\nok\nBail out!\n"), (Failed, 1)),
            (exited(0, false), excusing(tap(failing)), (Passed, 0)),
            (exited(0, false), excusing(tap("1..2\nnot ok\nnot ok\n")), (Failed, 1)),
            (exited(0, false), excusing(unreadable(failing)), (Errored, 125)),
            (exited(139, false), excusing(tap(failing)), (Failed, 139)),
            (exited(0, false), tap(passing), (Passed, 0)),
            (exited(0, false), Results::default(), (Passed, 0)),
        ] {
            let (state, status, reason) = verdict(&ending, &results);
            assert_eq!((state, status), expected);
            assert_eq!(reason.is_none(), state == Passed);
        }
    }
}
