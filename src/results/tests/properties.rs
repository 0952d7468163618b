use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::parse;

#[rustfmt::skip]
const XML: &[&str] = &[
    "<testsuite name='a' hostname='b'>", "<testsuite name='a' hostname='c' errors='1'>",
    "<testcase name='é' time='1,5'>", "<failure message='&#27;['>", "<error>", "<flakyError>",
    "<system-out>", "<property name='attachment'>", "<Results>", "<UnitTestResult duration='1:2:3'>",
    "<Message>", "<ResultFile path='p'>", "<UnitTest id=''>", "<TestMethod className='(,'>",
    "<ResultSummary outcome='Failed'>",
];

#[rustfmt::skip]
const TAP: &[&str] = &[
    "ok", "not ok ", "1", "1..", "\n", "\n", "\r", " ", "\n  ", "\n    ", "---", "...", "#", "\\",
    "é", "\u{a0}", "skip", "time=", "error:", "|", "Bail out!", "\nFiles=", " ..", "\x1b[",
];

/// A well-formed document of known elements, nested in any way.
fn document() -> impl Strategy<Value = String> {
    let leaf = prop::sample::select(&["", "é &amp;", "<![CDATA[[[ATTACHMENT|x]] ]]>"][..]);
    let body = leaf.prop_map(String::from).prop_recursive(5, 40, 4, |inner| {
        (prop::sample::select(XML), prop::collection::vec(inner, 0..4)).prop_map(|(tag, inner)| {
            let name = tag[1..].split([' ', '>']).next().unwrap();
            format!("{tag}{}</{name}>", inner.concat())
        })
    });
    (prop::sample::select(&["testsuites", "TestRun"][..]), body)
        .prop_map(|(root, body)| format!("<{root}><Results/>{body}</{root}>"))
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn bytes_never_panic(bytes in prop::collection::vec(any::<u8>(), 0..200)) {
        let _ = parse(&bytes);
    }

    #[test]
    fn tap_never_panics(pieces in prop::collection::vec(prop::sample::select(TAP), 0..80)) {
        let _ = parse(pieces.concat().as_bytes());
    }

    #[test]
    fn damaged_xml_never_panics(file in document(), at: prop::sample::Index, byte: u8) {
        let mut bytes = file.into_bytes();
        *at.get_mut(&mut bytes) = byte;
        let _ = parse(&bytes);
    }

    #[test]
    fn truncated_xml_never_parses(file in document(), at: prop::sample::Index) {
        prop_assert!(parse(file.as_bytes()).is_ok());
        prop_assert!(parse(&file.as_bytes()[..at.index(file.len())]).is_err());
    }
}

#[test]
fn fuzz_result_files() {
    let samples = [
        r#"<?xml version="1.0" encoding="UTF-8"?><testsuites><testsuite name="a" hostname="h" tests="3" errors="1">
<testcase classname="c" name="é" time="1,234.5"><failure message="&#27;[1m&lt;">t</failure>
<system-out><![CDATA[[[ATTACHMENT|a.png]]]]></system-out></testcase><testcase name="b"><flakyError/></testcase>
<testcase name="s"><skipped/><properties><property name="attachment" value="p"/></properties></testcase></testsuite></testsuites>"#,
        r#"<TestRun><TestSettings><Deployment runDeploymentRoot="d"/></TestSettings><Results>
<UnitTestResult testId="1" testName="a(1, 2)" duration="1.02:03:04.5" outcome="Failed" relativeResultsDirectory="r">
<Output><ErrorInfo><Message>m</Message><StackTrace>s</StackTrace></ErrorInfo></Output><ResultFiles><ResultFile path="a\b"/></ResultFiles>
<InnerResults><UnitTestResult testName="i" outcome="Passed"/></InnerResults></UnitTestResult></Results>
<TestDefinitions><UnitTest id="1"><TestMethod className="A.B, C"/></UnitTest></TestDefinitions><ResultSummary outcome="Failed"/></TestRun>"#,
        "TAP version 14\n1..3\nok 1 - a \\# b # time=1.5ms\n# Subtest: s\n    not ok 1\n    1..1\nnot ok 2\n  ---\n  message: |\n    é\n  duration_ms: 3\n  ...\nok 3 # SKIP no\nBail out! x\n",
        "[12:00:00] t/a.t .. \n1..1\nok 1\nok 12 ms ( 0.00 CPU)\nAll tests successful.\nFiles=1, Tests=1\nResult: PASS\n",
    ];
    crate::fuzz::check(&samples, |bytes| {
        let Ok(report) = parse(bytes) else { return false };
        for test in &report.tests {
            assert!(test.name.len() <= crate::results::limits::MAX_NAME_BYTES);
            assert!(![&test.suite, &test.name].iter().any(|line| line.contains(char::is_control)), "{test:?}");
        }
        true
    });
}
