//! Finds the tests that both pass and fail among runs that differ in nothing. Pure.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use crate::ids::{RunId, TestId};

/// With more failures than this, a run says nothing about any one test.
const MAX_FAILURES: usize = 1000;

/// One run's tests. A name that repeats has failed if any of its tests has.
pub struct Outcomes {
    pub run: RunId,
    pub passed: HashSet<TestId>,
    pub failed: BTreeSet<TestId>,
    /// Those of `passed` that needed a retry.
    pub retried: BTreeSet<TestId>,
}

#[derive(Debug, PartialEq)]
pub struct Flake {
    pub test: TestId,
    /// The last of its `failures`. The same as `passed_in` if it passed on retry.
    pub failed_in: RunId,
    pub passed_in: RunId,
    pub failures: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Comparison {
    pub last_run: Option<RunId>,
    /// Those that have not passed yet: their last failure, and how many they have.
    failing: BTreeMap<TestId, (RunId, u64)>,
    /// Each with a run in which it passed.
    flaky: BTreeMap<TestId, RunId>,
}

pub fn is_nearly_all(failed: usize, executed: usize) -> bool {
    failed * 5 >= executed * 4
}

impl Outcomes {
    fn executed(&self) -> usize {
        self.passed.len() + self.failed.len()
    }

    fn fails_nearly_everything(&self) -> bool {
        is_nearly_all(self.failed.len(), self.executed()) || self.failed.len() > MAX_FAILURES
    }

    /// More tests than this don't change their minds at once without a common cause.
    fn most_changes(&self) -> usize {
        (self.executed() / 100).max(10).min((self.executed() / 2).max(3))
    }
}

impl Comparison {
    /// Whether [`Self::add`] needs the tests that passed in `last_run`.
    pub fn needs_last_run(&self, now: &Outcomes) -> bool {
        now.failed.iter().any(|test| !self.failing.contains_key(test) && !self.flaky.contains_key(test))
    }

    pub fn add(&mut self, now: &Outcomes, passed_last: &HashSet<TestId>) -> Vec<Flake> {
        let (run, last_run) = (now.run, self.last_run);
        let newly_failed =
            now.failed.iter().filter(|test| passed_last.contains(test) && !self.flaky.contains_key(test));
        let newly_retried = now.retried.iter().filter(|test| !self.flaky.contains_key(test));
        if now.fails_nearly_everything() || newly_failed.count() + newly_retried.count() > now.most_changes() {
            return Vec::new();
        }
        let recovered = self.failing.extract_if(.., |test, _| now.passed.contains(test));
        let flake = |(test, (failed_in, failures))| Flake { test, failed_in, passed_in: run, failures };
        let mut flakes: Vec<_> = recovered.map(flake).collect();
        if flakes.len() > now.most_changes() {
            flakes.clear();
        }
        flakes.extend(now.retried.iter().map(|&test| flake((test, (run, 1)))));
        for &test in &now.failed {
            match self.flaky.get(&test).copied().or(last_run.filter(|_| passed_last.contains(&test))) {
                Some(passed_in) => flakes.push(Flake { test, failed_in: run, passed_in, failures: 1 }),
                None => _ = self.failing.insert(test, (run, self.failing.get(&test).map_or(1, |(_, count)| count + 1))),
            }
        }
        self.flaky.extend(flakes.iter().map(|flake| (flake.test, flake.passed_in)));
        self.last_run = Some(run);
        flakes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run has a letter for each test: `.` passed, `F` failed, `r` passed on retry, `s` was skipped.
    /// Gives the failures that count as flaky for each.
    fn flakes(runs: &str) -> String {
        let (mut comparison, mut counts) = (Comparison::default(), vec![0; runs.split(' ').next().unwrap().len()]);
        let mut passed_last = HashSet::new();
        for letters in runs.split(' ') {
            let tests = |wanted: &'static str| {
                (0..).zip(letters.chars()).filter(move |(_, letter)| wanted.contains(*letter)).map(|(id, _)| TestId(id))
            };
            let (passed, failed, retried) = (tests(".r").collect(), tests("F").collect(), tests("r").collect());
            let now = Outcomes { run: RunId::random(), passed, failed, retried };
            let given = if comparison.needs_last_run(&now) { passed_last.clone() } else { HashSet::new() };
            comparison.add(&now, &given).iter().for_each(|flake| counts[flake.test.0 as usize] += flake.failures);
            if comparison.last_run == Some(now.run) {
                passed_last = now.passed;
            }
        }
        counts.iter().map(u64::to_string).collect()
    }

    #[test]
    fn a_test_is_flaky_if_it_both_passes_and_fails_on_a_sound_bench() {
        for (runs, expected, why) in [
            (".F. FF. FF. .F. FF.", "300", "beside a regression"),
            ("F.. F.. ...", "200", "failing first"),
            ("r.. ... F..", "200", "on retry"),
            ("F.. s.. ...", "100", "skipped in between"),
            ("s.. F.. F..", "000", "a skip is no pass"),
            ("..... FFFF. .....", "00000", "nearly everything fails"),
            ("FFFF. .....", "00000", "likewise in the first run"),
            (". F .", "0", "the only test"),
            ("........ FFFFF... F.......", "10000000", "many fail together"),
            ("FFFFF... ........", "00000000", "many recover together"),
            ("rrrrr...", "00000000", "many are retried together"),
        ] {
            assert_eq!(flakes(runs), expected, "{why}");
        }
    }
}
