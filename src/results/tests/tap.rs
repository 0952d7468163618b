use super::*;

#[test]
fn directives_and_escapes() {
    let report = read(
        "ok 2 - a \\# skip \\\\\r\nnot ok 1 b # TODO later\r\nok # Skipped: no disk\r\nokay\r\n\
         not ok 4 - page#todo\r\nok 5 - c # time=12ms\r\nnot ok 6 d # note # skip\r\n1..6\r\n",
    );
    assert_eq!(outcomes(&report), [Passed, Skipped, Skipped, Failed, Passed, Failed]);
    let titles: Vec<_> = report.tests.iter().map(|test| &test.name).collect();
    assert_eq!(titles, ["a # skip \\", "b", "test 3", "page#todo", "c", "d # note # skip"]);
    assert_eq!(report.tests[2].message, "no disk");
    assert_eq!(report.tests[4].duration.as_millis(), 12);
    assert_eq!(report.aborted, None);
}

#[test]
fn yaml_comments_and_subtests_explain_a_failure() {
    let report = read(
        "TAP version 14
not ok 1 - a
  ---
  duration_ms: 250
  error: |-
    boom
    ...
    Bail out!
  ok 7
  ...
# Subtest: b
    not ok 1 - inner
      ---
      message: 'deep'
      ...
    1..1
not ok 2 - b
# line 9
ok 3
  ---
  never: closed
1..3
# tests 3",
    );
    assert_eq!((outcomes(&report), &report.aborted), (vec![Failed, Failed, Passed], &None));
    let [a, b, _] = &report.tests[..] else { panic!() };
    assert_eq!((&*a.message, a.duration.as_millis()), ("boom", 250));
    assert_eq!(b.message, "line 9");
    assert_eq!(b.details, "line 9\n    not ok 1 - inner\n      message: 'deep'\n    1..1");
}

#[test]
fn a_broken_stream_aborts() {
    for (stream, total, reason) in [
        ("ok 1", 1, "no plan (1..N), so the run may have stopped early"),
        ("1..3\nok", 1, "planned 3 tests but ran 1"),
        ("1..2\nok 1\nok 5", 2, "test number 5 is outside the plan 1..2"),
        ("1..2\nok 1\nok 1", 2, "test number 1 is used twice"),
        ("ok\n1..2\nok", 2, "the plan is neither before nor after all the tests"),
        ("1..1\nok\n1..1", 1, "more than one plan; write each TAP stream to a file of its own"),
        ("1..2\nok\n    bail out! no db\nok", 1, "Bail out! no db"),
    ] {
        let report = read(stream);
        assert_eq!((report.tests.len(), report.aborted.as_deref()), (total, Some(reason)));
    }
    assert_eq!(read("1..0 # SKIP no network"), Report::default());
}

#[test]
fn proves_output_has_a_stream_for_each_script() {
    let scripts = "t/a.t ... \n1..1\nok 1 - x\nok\nt/bb.t .. \nok 1 - y\n1..1\nok\nFiles=2, Tests=2\n";
    let report = read(&format!("{scripts}Result: PASS\n"));
    assert_eq!(names(&report), [("t/a.t", "x"), ("t/bb.t", "y")]);
    assert_eq!(report.aborted, None);
    assert!(read(&format!("{scripts}Result: FAIL\n")).aborted.is_some());
}

#[test]
fn colours_hide_no_point() {
    assert_eq!(outcomes(&read("1..2\n\x1b[32mok 1\x1b[0m\n\x1b[1;31mnot ok\x1b[0m 2\n")), [Passed, Failed]);
}

#[test]
fn odd_line_ends_and_spaces_lose_no_test() {
    let plain = "1..3\nok 1\nnot ok 2\nok 3 # SKIP slow\n";
    for file in [plain.replace('\n', "\r"), plain.replace(' ', "\u{a0}")] {
        assert_eq!(read(&file), read(plain));
    }
}
