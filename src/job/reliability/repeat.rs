//! Runs a finished run again and again on fresh benches, to measure how often it fails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::NamedTest;
use crate::ids::RunId;
use crate::job::start::again;
use crate::job::{Cause, Order, Runs, Summary};
use crate::pool::Refusal;
use crate::store::{Priority, Repeats, Run, RunFilter, RunState, Token};

const MAX_TIMES: u32 = 500;
/// How many of a run's repeats are counted, from the newest.
const MAX_COUNTED: u32 = 1000;
const MAX_TESTS: usize = 50;

/// How often something failed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Rate {
    pub failures: u32,
    pub of: u32,
    /// The 95% Wilson interval of the share that fails, from 0 to 1.
    pub low: f64,
    pub high: f64,
}

impl Rate {
    fn new(failures: u32, of: u32) -> Rate {
        const Z: f64 = 1.959_964;
        let (failed, all) = (f64::from(failures), f64::from(of));
        let reach = Z * (failed * (all - failed) / all.max(1.0) + Z * Z / 4.0).sqrt();
        let end = |side: f64| ((failed + Z * Z / 2.0 + side * reach) / (all + Z * Z)).clamp(0.0, 1.0);
        Rate { failures, of, low: end(-1.0), high: end(1.0) }
    }
}

impl std::fmt::Display for Rate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (share, low, high) =
            (f64::from(self.failures) / f64::from(self.of.max(1)), 100.0 * self.low, 100.0 * self.high);
        write!(f, "{} of {}, {:.1}% ({low:.1}% to {high:.1}%)", self.failures, self.of, 100.0 * share)
    }
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Repetition {
    /// The run that is repeated.
    pub of: RunId,
    /// Names the repeats that were asked for together, if only those are counted.
    pub batch: Option<RunId>,
    /// The repeats that are not over.
    pub unfinished: Vec<RunId>,
    /// Those that errored or were cancelled, and are not counted.
    pub without_verdict: u32,
    /// A test in quarantine counts here as any other does.
    pub runs: Rate,
    /// Those that failed most often.
    pub tests: Vec<FailingTest>,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct FailingTest {
    pub test: NamedTest,
    pub rate: Rate,
}

/// One of a batch of repeats. It keeps no bench: so many would use up the pool.
pub(super) fn draft(former: &Run, order: &mut Order, cause: &Cause, batch: RunId) -> Result<Run> {
    order.keep_on_failure = None;
    if let Some(job) = &mut order.job {
        job.priority = if cause.rolling { Priority::Spare } else { Priority::Low };
    }
    Ok(Run { batch, repeat_of: former.repeat_of.or(Some(former.id)), ..again(former, order, cause)? })
}

impl Runs {
    pub async fn repeat(self: &Arc<Self>, caller: &Token, id: RunId, times: u32) -> Result<Repetition> {
        let (former, mut order, cause) = self.to_repeat(caller, id).await?;
        ensure!(
            (1..=MAX_TIMES).contains(&times),
            Refusal::Field("times", format!("a run is repeated 1 to {MAX_TIMES} times"))
        );
        ensure!(
            !former.held,
            Refusal::Conflict(format!("run {id} was never approved; `benchyard rerun {id}` asks again"))
        );
        let batch = RunId::random();
        let first = draft(&former, &mut order, &cause, batch)?;
        // Lists and queues go by this time, so no two share it.
        let nth = |nth: u32| Run {
            id: RunId::random(),
            created_at: first.created_at + Duration::from_micros(nth.into()),
            ..first.clone()
        };
        self.enqueue((0..times).map(nth).collect()).await?;
        self.repetition(id, Some(batch)).await
    }

    pub async fn repetition(&self, id: RunId, batch: Option<RunId>) -> Result<Repetition> {
        let of = self.get(id).await?.repeat_of.unwrap_or(id);
        let repeats =
            self.pool.store.runs(RunFilter { repeats: Repeats::Of(of), ..RunFilter::default() }, MAX_COUNTED).await?;
        let (mut unfinished, mut without_verdict, mut judged, mut failed) = (Vec::new(), 0, 0, 0);
        let mut failures = BTreeMap::<_, u32>::new();
        for run in repeats.into_iter().filter(|run| batch.is_none_or(|batch| batch == run.batch)) {
            match run.state {
                RunState::Queued | RunState::Running => unfinished.push(run.id),
                RunState::Errored | RunState::Cancelled => without_verdict += 1,
                RunState::Passed | RunState::Failed => {
                    let tests = Summary::of(&run)?.findings.failed;
                    (judged, failed) =
                        (judged + 1, failed + u32::from(run.state == RunState::Failed || !tests.is_empty()));
                    tests.into_iter().for_each(|test| *failures.entry(test).or_default() += 1);
                }
            }
        }
        let mut worst: Vec<_> = failures.keys().copied().collect();
        worst.sort_by_key(|test| std::cmp::Reverse(failures[test]));
        worst.truncate(MAX_TESTS);
        let tests = self.named_tests(&worst).await?.into_iter();
        let tests = tests.map(|test| FailingTest { rate: Rate::new(failures[&test.id], judged), test }).collect();
        Ok(Repetition { of, batch, unfinished, without_verdict, runs: Rate::new(failed, judged), tests })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_interval_is_wilsons() {
        for (failures, of, expected) in [
            (10, 50, "10 of 50, 20.0% (11.2% to 33.0%)"),
            (0, 50, "0 of 50, 0.0% (0.0% to 7.1%)"),
            (3, 3, "3 of 3, 100.0% (43.9% to 100.0%)"),
            (0, 0, "0 of 0, 0.0% (0.0% to 100.0%)"),
        ] {
            assert_eq!(super::Rate::new(failures, of).to_string(), expected);
        }
    }
}
