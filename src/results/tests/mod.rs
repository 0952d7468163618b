mod input;
mod junit;
mod properties;
mod tap;
mod trx;

use super::Outcome::{Errored, Failed, Passed, Skipped};
use super::{Outcome, Report, parse};

fn read(file: &str) -> Report {
    parse(file.as_bytes()).unwrap()
}

fn refusal(file: &str) -> String {
    parse(file.as_bytes()).unwrap_err().to_string()
}

fn outcomes(report: &Report) -> Vec<Outcome> {
    report.tests.iter().map(|test| test.outcome).collect()
}

fn names(report: &Report) -> Vec<(&str, &str)> {
    let tests = report.tests.iter();
    tests.map(|test| (&*test.suite, &*test.name)).collect()
}

#[test]
fn merging_keeps_every_test_and_reason() {
    let mut report = Report::default();
    assert_eq!(report.counts().to_string(), "0 tests");
    report.merge(read("ok 1\nBail out! a"));
    assert_eq!(report.counts().to_string(), "1 test: 1 passed");
    report.merge(read("1..3\nok\nnot ok\nok # skip"));
    report.merge(read("ok 1\nBail out! b"));
    assert_eq!(report.counts().to_string(), "5 tests: 3 passed, 1 failed, 1 skipped");
    assert_eq!(report.aborted.unwrap(), "Bail out! a; Bail out! b");
}

#[test]
fn merged_reasons_are_bounded() {
    let mut report = Report::default();
    (0..1000).for_each(|_| report.merge(read("ok 1\nBail out! no database")));
    assert!(report.aborted.unwrap().len() < 2 * super::limits::MAX_MESSAGE_BYTES);
}
