//! What a run's verdict keeps of its tests beside their counts, while their names are at hand.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use crate::ids::TestId;
use crate::lab::Levels;
use crate::results::{Outcome, Test, full_name};
use crate::store::Tally;

const MAX_LISTED: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// Tests without a level are under the empty name. `runs` and `clean` are not set.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub levels: BTreeMap<String, Tally>,
    /// The first hundred.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub failed: BTreeSet<TestId>,
    /// The first hundred that passed on retry.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub retried: BTreeSet<TestId>,
    /// Those that failed in quarantine.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub quarantined: BTreeSet<TestId>,
    /// How many failures those have; names can repeat.
    pub excused: u64,
}

pub fn id_of(test: &Test) -> TestId {
    TestId::of(&test.suite, &test.name)
}

fn list(listed: &mut BTreeSet<TestId>, more: impl IntoIterator<Item = TestId>) {
    listed.extend(more.into_iter().take(MAX_LISTED.saturating_sub(listed.len())));
}

impl Findings {
    pub fn of(tests: &[Test], levels: &Levels, quarantined: &HashSet<TestId>) -> Findings {
        let (mut findings, level_of, mut tallies) =
            (Findings::default(), levels.matcher(), BTreeMap::<_, Tally>::new());
        for test in tests {
            let tally = tallies.entry(level_of(&full_name(&test.suite, &test.name)).unwrap_or_default()).or_default();
            tally.milliseconds += i64::from(test.milliseconds());
            match test.outcome {
                Outcome::Skipped => tally.skipped += 1,
                Outcome::Passed => {
                    tally.passed += 1;
                    list(&mut findings.retried, (test.retries > 0).then(|| id_of(test)));
                }
                Outcome::Failed | Outcome::Errored => {
                    let id = id_of(test);
                    tally.failed += 1;
                    list(&mut findings.failed, [id]);
                    if quarantined.contains(&id) {
                        findings.quarantined.insert(id);
                        findings.excused += 1;
                    }
                }
            }
        }
        Findings { levels: tallies.into_iter().map(|(level, tally)| (level.into(), tally)).collect(), ..findings }
    }

    /// Adds a shard's.
    pub fn merge(&mut self, other: Findings) {
        other.levels.into_iter().for_each(|(level, tally)| *self.levels.entry(level).or_default() += tally);
        list(&mut self.failed, other.failed);
        list(&mut self.retried, other.retried);
        self.quarantined.extend(other.quarantined);
        self.excused += other.excused;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tests_are_summed_by_their_first_matching_level() {
        let xml = r#"<testsuite><testcase classname="unit.cart" name="adds[a/b]" time="0.25"/>
            <testcase classname="unit.cart" name="smoke" time="1"><flakyFailure/></testcase>
            <testcase classname="web" name="smoke"><failure/></testcase><testcase classname="web" name="smoke"><error/></testcase>
            <testcase classname="web" name="pays"><failure/></testcase></testsuite>"#;
        let levels = r#"{ "patterns": [["L0", ["unit.*"]], ["L3", ["*::smoke"]]], "otherwise": "L2" }"#;
        let (tests, smoke) = (crate::results::parse(xml.as_bytes()).unwrap().tests, TestId::of("web", "smoke"));
        let mut findings = Findings::of(&tests, &serde_json::from_str(levels).unwrap(), &[smoke].into());
        assert_eq!((findings.excused, findings.failed.len()), (2, 2));
        assert_eq!(findings.retried, [TestId::of("unit.cart", "smoke")].into());
        findings.merge(findings.clone());
        let sums = findings.levels.iter().map(|(level, sum)| (&**level, sum.passed, sum.failed, sum.milliseconds));
        assert_eq!(sums.collect::<Vec<_>>(), [("L0", 4, 0, 2500), ("L2", 0, 2, 0), ("L3", 0, 4, 0)]);
        assert_eq!((findings.excused, findings.quarantined), (4, [smoke].into()));
    }
}
