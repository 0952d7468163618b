//! Which versions start a run. A job remembers the versions that it has seen, not just the newest,
//! so that one which vanishes for a while starts nothing when it is back.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::limits::NEW_VERSIONS;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    /// In the order in which they were first listed.
    versions: Vec<String>,
    /// Those that are owed a run, which starts once their files are there.
    pub due: BTreeSet<String>,
}

/// How many versions are remembered after the repository has dropped them.
const DROPPED: usize = 1000;

impl Seen {
    /// The first look owes nothing.
    pub fn first(listed: &[&str]) -> Seen {
        Seen { versions: listed.iter().map(|&version| version.into()).collect(), due: BTreeSet::new() }
    }

    /// `listed` is in rising order. Due is each version above the highest known one that is still
    /// listed; with none to compare with, only the newest.
    pub fn note(&mut self, listed: &[&str]) {
        let known: BTreeSet<_> = self.versions.iter().map(String::as_str).collect();
        let new: Vec<_> = listed.iter().filter(|version| !known.contains(*version)).map(|&new| new.into()).collect();
        let above = listed.iter().rev().position(|version| known.contains(version)).unwrap_or(1);
        self.due.extend(listed.iter().rev().take(above.min(NEW_VERSIONS)).map(|&version| version.into()));
        if new.is_empty() {
            return;
        }
        self.versions.extend::<Vec<String>>(new);
        let listed: BTreeSet<_> = listed.iter().copied().collect();
        let mut surplus = self.versions.len().saturating_sub(listed.len() + DROPPED);
        self.versions.retain(|version| {
            let goes = surplus > 0 && !listed.contains(version.as_str());
            if goes {
                surplus -= 1;
                self.due.remove(version);
            }
            !goes
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is due after each look but the first.
    fn due(looks: &[&str]) -> Vec<String> {
        let words = |look: usize| looks[look].split_whitespace().collect::<Vec<_>>();
        let mut seen = Seen::first(&words(0));
        let look = |look| {
            seen.note(&words(look));
            Vec::from_iter(std::mem::take(&mut seen.due)).join(" ")
        };
        (1..looks.len()).map(look).collect()
    }

    #[test]
    fn each_newer_version_is_due_once() {
        assert_eq!(due(&["1 2", "1 2", "1 2 3 4", "1 2 3 4"]), ["", "3 4", ""]);
        assert_eq!(due(&["1", "2", "3"]), ["2", "3"], "a repository that keeps only the newest");
        assert_eq!(due(&["2", "1 2"]), [""], "an older one is added");
        assert_eq!(due(&["1 9", "1", "1 2"]), ["", "2"], "a withdrawn version holds up no later one");
    }

    #[test]
    fn a_half_written_index_causes_no_false_run() {
        assert_eq!(due(&["1 2", "", "1", "1 2", "1 2 3"]), ["", "", "", "3"]);
        assert_eq!(due(&["", "1 2 3"]), ["3"]);
    }

    #[test]
    fn a_flood_and_a_long_history_are_bounded() {
        assert_eq!(due(&["a", "a b c d e f g h i j k l"]), ["c d e f g h i j k l"]);
        let mut seen = Seen::default();
        (0..1100).for_each(|version| seen.note(&[&version.to_string()]));
        assert_eq!((seen.versions.len(), seen.due.len(), &*seen.versions[0]), (1001, 1001, "99"));
    }
}
