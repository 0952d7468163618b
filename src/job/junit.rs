//! Any run as one JUnit file, whatever formats its results came in.

use std::io;

use anyhow::{Result, ensure};
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::{Runs, Summary, TestOutcome};
use crate::ids::RunId;
use crate::pool::Refusal;
use crate::results::Outcome;

type Xml = Writer<Vec<u8>>;

/// XML 1.0 can't hold most control characters, not even escaped.
fn clean(text: &str) -> String {
    text.replace(
        |c| matches!(c, '\0'..='\x08' | '\x0b' | '\x0c' | '\x0e'..='\x1f' | '\u{fffe}' | '\u{ffff}'),
        "\u{fffd}",
    )
}

fn seconds(milliseconds: u64) -> String {
    format!("{}.{:03}", milliseconds / 1000, milliseconds % 1000)
}

fn totals(name: &str, tests: &[TestOutcome]) -> [(&'static str, String); 6] {
    let count = |outcome| tests.iter().filter(|test| test.outcome == outcome).count().to_string();
    [
        ("name", clean(name)),
        ("tests", tests.len().to_string()),
        ("failures", count(Outcome::Failed)),
        ("errors", count(Outcome::Errored)),
        ("skipped", count(Outcome::Skipped)),
        ("time", seconds(tests.iter().map(|test| u64::from(test.milliseconds)).sum())),
    ]
}

fn element(
    xml: &mut Xml,
    name: &str,
    attributes: &[(&str, String)],
    inner: impl FnOnce(&mut Xml) -> io::Result<()>,
) -> io::Result<()> {
    let attributes = attributes.iter().map(|(key, value)| (*key, value.as_str()));
    xml.create_element(name).with_attributes(attributes).write_inner_content(inner).map(drop)
}

fn remark(xml: &mut Xml, name: &str, message: &str, details: &str) -> io::Result<()> {
    let message = Some(clean(message)).filter(|message| !message.is_empty());
    let element = xml.create_element(name).with_attributes(message.as_deref().map(|message| ("message", message)));
    element.write_text_content(BytesText::new(&clean(details))).map(drop)
}

fn case(xml: &mut Xml, test: &TestOutcome) -> io::Result<()> {
    let attributes =
        [("classname", clean(&test.suite)), ("name", clean(&test.name)), ("time", seconds(test.milliseconds.into()))];
    let more = &test.more;
    element(xml, "testcase", &attributes, |xml| {
        match test.outcome {
            Outcome::Failed => remark(xml, "failure", &more.message, &more.details)?,
            Outcome::Errored => remark(xml, "error", &more.message, &more.details)?,
            Outcome::Skipped => remark(xml, "skipped", "", "")?,
            Outcome::Passed => {}
        }
        // Surefire's names for earlier attempts.
        let retry = if test.outcome == Outcome::Passed { "flakyFailure" } else { "rerunFailure" };
        (0..more.retries).try_for_each(|_| remark(xml, retry, "", ""))?;
        match test.outcome == Outcome::Passed && !more.details.is_empty() {
            true => remark(xml, "system-out", "", &more.details),
            false => Ok(()),
        }
    })
}

/// `reason` is why the run did not pass.
pub fn document(name: &str, tests: &[TestOutcome], reason: Option<&str>) -> io::Result<Vec<u8>> {
    let mut xml = Writer::new_with_indent(Vec::new(), ' ', 1);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    element(&mut xml, "testsuites", &totals(name, tests), |xml| {
        for suite in tests.chunk_by(|one, next| one.suite == next.suite) {
            element(xml, "testsuite", &totals(&suite[0].suite, suite), |xml| {
                suite.iter().try_for_each(|test| case(xml, test))
            })?;
        }
        // Not a made-up test, which would change the counts; but the file must not read as a pass.
        let explained = tests.iter().any(|test| test.outcome.is_failure());
        match reason.filter(|_| !explained) {
            Some(reason) => {
                element(xml, "testsuite", &totals("benchyard", &[]), |xml| remark(xml, "error", reason, ""))
            }
            None => Ok(()),
        }
    })?;
    xml.get_mut().push(b'\n');
    Ok(xml.into_inner())
}

impl Runs {
    pub async fn junit(&self, id: RunId) -> Result<Vec<u8>> {
        let run = self.get(id).await?;
        ensure!(
            run.state.is_final(),
            Refusal::Conflict(format!("run {id} is not over; `benchyard logs --follow {id}` waits for it"))
        );
        let (tests, reason) = (self.tests(id).await?, Summary::of(&run)?.reason);
        let name = run.job.unwrap_or(id.to_string());
        Ok(tokio::task::spawn_blocking(move || document(&name, &tests, reason.as_deref())).await??)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::outcomes::More;
    use super::*;
    use crate::results::parse;

    fn any_test() -> impl Strategy<Value = TestOutcome> {
        let outcome = prop::sample::select(vec![Outcome::Passed, Outcome::Failed, Outcome::Errored, Outcome::Skipped]);
        let text = || "(\\PC|[\\x00-\\x1f<>&\"\u{ffff}]|]]>){0,12}";
        ("[ab]?", text(), text(), outcome, 0..3u32, any::<u32>()).prop_map(
            |(suite, name, said, outcome, retries, milliseconds)| {
                let more = More { retries, message: said.clone(), details: said, attachments: Vec::new() };
                TestOutcome { id: crate::ids::TestId(0), suite, name, outcome, milliseconds, more }
            },
        )
    }

    proptest! {
        #[test]
        fn any_tests_make_strict_xml_that_reads_back_alike(tests in prop::collection::vec(any_test(), 0..8)) {
            let xml = document("job", &tests, None).unwrap();
            roxmltree::Document::parse(std::str::from_utf8(&xml).unwrap()).unwrap();
            let report = parse(&xml).unwrap();
            let read: Vec<_> = report.tests.iter().map(|test| (&test.suite, test.outcome, test.retries)).collect();
            let written: Vec<_> = tests.iter().map(|test| (&test.suite, test.outcome, test.more.retries)).collect();
            prop_assert_eq!(read, written);
            prop_assert_eq!(report.aborted, None);
        }
    }

    #[test]
    fn a_run_that_failed_outside_its_tests_does_not_read_as_a_pass() {
        let report = parse(&document("job", &[], Some("the command timed out")).unwrap()).unwrap();
        assert!(report.tests.is_empty() && report.aborted.unwrap().ends_with("the command timed out"));
    }
}
