//! How long each test file took. Few result files name it outright, so a test goes to the file whose
//! path has most in common with its class or its source: `tests.test_a.TestB` to `tests/test_a.py`.

use std::collections::HashMap;
use std::time::Duration;

use benchyard_agent::protocol::Exit;

use super::split::Timed;
use crate::job::Cause;
use crate::job::drive::Driver;
use crate::job::progress::{PASS, Progress};
use crate::job::verdict::Ending;
use crate::results::Test;

/// Of a class or a path, from its end. Each stretch of them is looked up.
const MAX_WORDS: usize = 16;

/// With a dot for whatever may part folders, packages or classes.
fn dotted(text: &str) -> String {
    text.replace(|c: char| !c.is_alphanumeric() && c != '_' && c != '-', ".")
}

/// Each file by every end of its path, without its extension. `None` where several end alike.
struct Ends(HashMap<String, Option<usize>>);

impl Ends {
    fn of(files: &[Timed]) -> Ends {
        let mut ends = HashMap::new();
        for (index, (file, _)) in files.iter().enumerate() {
            let stem = file.rsplit_once('.').filter(|(_, last)| !last.contains('/')).map_or(&**file, |(stem, _)| stem);
            for start in [0].into_iter().chain(stem.match_indices('/').map(|(at, _)| at + 1)) {
                ends.entry(dotted(&stem[start..])).and_modify(|file| *file = None).or_insert(Some(index));
            }
        }
        Ends(ends)
    }

    /// The length of the longest end that is in `text`, and its file.
    fn find(&self, text: &str) -> Option<(usize, Option<usize>)> {
        let text = dotted(text);
        let dots = || text.rmatch_indices('.').map(|(at, _)| at).take(MAX_WORDS);
        let stretches = dots()
            .map(|at| at + 1)
            .chain([0])
            .flat_map(|start| dots().chain([text.len()]).filter(move |&end| end > start).map(move |end| start..end));
        stretches.filter_map(|stretch| Some((stretch.len(), *self.0.get(&text[stretch])?))).max()
    }
}

/// What a shard has shown of its files, which come with the times that were expected.
fn measure(files: &[Timed], tests: &[Test], exit: Exit, spent: Duration) -> Vec<Timed> {
    let (ends, mut own, mut unplaced) = (Ends::of(files), vec![None; files.len()], Duration::ZERO);
    let has_times = tests.iter().any(|test| !test.duration.is_zero());
    for group in tests.chunk_by(|a, b| a.suite == b.suite && a.source == b.source).filter(|_| has_times) {
        let hints = group[0].source.as_deref().into_iter().chain([&*group[0].suite]);
        let sum = match hints.filter_map(|hint| ends.find(hint)).max().and_then(|(_, file)| file) {
            Some(file) => own[file].get_or_insert(Duration::ZERO),
            None => &mut unplaced,
        };
        *sum += group.iter().map(|test| test.duration).sum::<Duration>();
    }
    // What the files without a time of their own took together. After a failure, they may never have run.
    let rest = match exit {
        PASS if has_times => Some(unplaced),
        PASS | Exit { timed_out: true, .. } => Some(spent.saturating_sub(own.iter().flatten().sum())),
        _ => None,
    };
    let expected: u64 = files.iter().zip(&own).filter(|(_, own)| own.is_none()).map(|((_, millis), _)| millis).sum();
    let timed = |((file, millis), own): (&Timed, Option<Duration>)| {
        let took = own.or_else(|| Some(rest?.mul_f64(*millis as f64 / expected.max(1) as f64)))?;
        Some((file.clone(), took.as_millis().try_into().ok()?))
    };
    files.iter().zip(own).filter_map(timed).collect()
}

impl Driver<'_> {
    /// None unless this is a shard whose command has ended. A stranger's code teaches nothing.
    pub(in crate::job) fn durations(&self, ending: &Ending, tests: &[Test], progress: &Progress) -> Vec<Timed> {
        let is_trusted = || Cause::of(self.run).is_ok_and(|cause| cause.is_none_or(|cause| !cause.untrusted));
        match (&progress.share, ending) {
            (Some(share), &Ending::Exited(exit)) if is_trusted() => measure(&share.files, tests, exit, progress.spent),
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAIL: Exit = Exit { status: 1, timed_out: false };

    fn measured(files: &[(&str, u64)], results: &str, exit: Exit) -> Vec<u64> {
        let files: Vec<_> = files.iter().map(|&(file, millis)| (file.to_owned(), millis)).collect();
        let tests = crate::results::parse(results.as_bytes()).unwrap().tests;
        measure(&files, &tests, exit, Duration::from_secs(8)).into_iter().map(|(_, millis)| millis).collect()
    }

    #[test]
    fn each_frameworks_tests_go_to_their_file() {
        for (file, rival, suite, case) in [
            // pytest, also from a root below the working folder
            ("tests/api/test_a.py", "tests/test_a.py", "name='pytest'", "classname='tests.api.test_a.TestB'"),
            ("app/tests/test a.py", "app/tests/test_a.py", "name='pytest'", "classname='tests.test a'"),
            // unittest-xml-reporting
            (
                "tests/test_lib.py",
                "test_lib.py",
                "name='TestAcme' file='.py'",
                "classname='TestAcme' file='tests/test_lib.py'",
            ),
            // Jest, Playwright, Mocha
            ("__tests__/main.test.js", "b.test.js", r"name='__tests__\main.test.js'", "classname='Test 1'"),
            ("e2e/ui.cart.spec.ts", "e2e/cart.spec.ts", "", "classname='ui.cart.spec.ts'"),
            ("test/a.js", "test/b.js", "name='Array' file='/work/test/a.js'", "classname='has a length'"),
            // RSpec, PHPUnit, Surefire
            (
                "spec/user_spec.rb",
                "spec/a_spec.rb",
                "name='rspec'",
                "classname='spec.user_spec' file='./spec/user_spec.rb'",
            ),
            ("tests/unit/ATest.php", "tests/ATest.php", "", "classname='App.ATest' file='/work/tests/unit/ATest.php'"),
            ("src/test/java/org/x/ATest.java", "src/test/java/org/y/ATest.java", "", "classname='org.x.ATest$Inner'"),
        ] {
            let case = format!("<testcase name='n' time='1.5' {case}/>");
            let results = format!("<testsuite {suite}>{case}{case}</testsuite>");
            assert_eq!(measured(&[(rival, 1), (file, 1)], &results, PASS), [0, 3000], "{file}");
        }
    }

    #[test]
    fn time_that_names_no_file_is_shared_as_was_expected() {
        let files = [("a/t.py", 1), ("b/t.py", 3), ("c.py", 4)];
        let results = "<testsuite><testcase classname='t' time='2'/><testcase classname='c' time='5'/></testsuite>";
        assert_eq!(measured(&files, results, PASS), [500, 1500, 5000]);
        assert_eq!(measured(&files, results, FAIL), [5000]);
        assert_eq!(measured(&files, results, Exit { status: 143, timed_out: true }), [750, 2250, 5000]);
        assert_eq!(measured(&files, "1..1\nok", PASS), [1000, 3000, 4000]);
        assert!(measured(&files, "1..1\nok", FAIL).is_empty());
    }
}
