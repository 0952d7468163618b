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
