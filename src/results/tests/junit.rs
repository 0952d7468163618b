use super::*;

fn cases(body: &str) -> Report {
    read(&format!("<testsuite name='s' tests='99'>{body}</testsuite>"))
}

#[test]
fn error_beats_failure_beats_skip() {
    let report = cases(
        "<testcase><skipped/><error message='e'/><failure message='f'/></testcase>
         <testcase><skipped/><failure>\n one\ntwo</failure><failure>three</failure></testcase>
         <testcase><skipped type='pytest.xfail' message='known'/></testcase>
         <testcase><skipped type='todo'/><failure/></testcase>
         <testcase><system-out>noise</system-out></testcase>",
    );
    assert_eq!(outcomes(&report), [Errored, Failed, Skipped, Skipped, Passed]);
    let texts: Vec<_> = report.tests.iter().map(|t| (&*t.message, &*t.details)).collect();
    assert_eq!(texts, [("e", "e\nf"), ("one", "one\ntwo\nthree"), ("known", ""), ("", ""), ("", "")]);
    assert_eq!(report.aborted, None);
}

#[test]
fn attributes_decide_when_no_child_does() {
    let report = cases(
        "<testcase status='notrun'/><testcase status='disabled'/>
         <testcase status='run' result='skipped'/><testcase status='run' result='completed'/>
         <testcase status='fail'/><testcase status='notrun'><error/></testcase>",
    );
    assert_eq!(outcomes(&report), [Skipped, Skipped, Skipped, Passed, Failed, Errored]);
}

#[test]
fn retries_are_counted_but_do_not_decide() {
    let report = cases(
        "<testcase><flakyFailure message='slow'><stackTrace>at a</stackTrace><system-out>out</system-out></flakyFailure><flakyError message='gone'/></testcase>
         <testcase><rerunFailure>again</rerunFailure><failure>first</failure></testcase>
         <testcase><failure/><flakyFailure/></testcase>",
    );
    assert_eq!(outcomes(&report), [Passed, Failed, Failed]);
    let [flaky, rerun, _] = &report.tests[..] else { panic!() };
    assert_eq!((flaky.retries, &*flaky.message), (2, "slow"));
    assert_eq!(flaky.details, "--- attempt 1 ---\nat a\nout\n--- attempt 2 ---\ngone");
    assert_eq!((rerun.retries, &*rerun.message), (1, "first"));
    assert_eq!(rerun.details, "first\n--- attempt 1 ---\nagain");
}

#[test]
fn the_suite_is_the_class_unless_that_says_nothing() {
    let report = read(
        "<testsuites name='run'><testcase name='top'/><testsuite name='a'><testsuite name='b'>
           <testcase classname='pkg.C' name='m'/><testcase classname='x y' name='x y'/>
           <testcase classname='test' name='n'/>
         </testsuite><testcase classname='adds' name='sum adds'/></testsuite></testsuites>",
    );
    let expected = [("", "top"), ("pkg.C", "m"), ("a > b", "x y"), ("a > b", "n"), ("a", "sum adds")];
    assert_eq!(names(&report), expected);
}

#[test]
fn a_hostname_is_used_only_to_tell_suites_apart() {
    let report = read(
        "<testsuites>
           <testsuite name='a' hostname='firefox'><testcase name='t'/></testsuite>
           <testsuite name='a' hostname='webkit'><testcase name='t'/></testsuite>
           <testsuite name='b' hostname='vm-7'><testcase name='t'/></testsuite>
         </testsuites>",
    );
    assert_eq!(names(&report), [("[firefox] a", "t"), ("[webkit] a", "t"), ("b", "t")]);
}

#[test]
fn odd_times_are_read_or_zero() {
    for (time, millis) in [
        ("1.5", 1500),
        ("2.5e-1", 250),
        ("1,234.5", 1_234_500),
        ("0,25", 250),
        ("1.234,5", 1_234_500),
        ("-3", 0),
        ("NaN", 0),
        ("1e300", 0),
        ("", 0),
    ] {
        let report = cases(&format!("<testcase time='{time}'/>"));
        assert_eq!(report.tests[0].duration.as_millis(), millis, "{time}");
    }
}

#[test]
fn attachments_come_from_markers_and_properties() {
    let report = cases(
        "<testcase><properties><property name='attachment' value='a.png'/>
           <property name='attachment2'>b.log</property><property name='attachments_kept' value='no'/>
         </properties><system-out>[[ATTACHMENT|c&amp;d.zip]] [[ATTACHMENT|a.png]] [[ATTACHMENT|open
           <![CDATA[[[ATTACHMENT|/e.txt|{\"n\":1}]] ]]></system-out></testcase>",
    );
    assert_eq!(report.tests[0].attachments, ["a.png", "b.log", "c&d.zip", "/e.txt"]);
}

#[test]
fn a_failure_outside_any_test_aborts() {
    let report = cases("<testcase/><error>no database\nat setup</error>");
    assert_eq!(outcomes(&report), [Passed]);
    assert_eq!(report.aborted.unwrap(), "suite \"s\" failed outside any test: no database");
    let report = read("<testsuite name='s' errors='1'/>");
    assert_eq!(report.aborted.unwrap(), "suite \"s\" declares failures but lists no tests");
    assert_eq!(read("<testsuites tests='3' failures='0'/>"), Report::default());
}

#[test]
fn long_details_keep_both_ends() {
    let filler = "é".repeat(100_000);
    let report = cases(&format!("<testcase><failure>start{filler}end</failure></testcase>"));
    let test = &report.tests[0];
    assert!(test.details.starts_with("starté") && test.details.ends_with("éend"));
    assert!(test.details.len() <= 64 << 10 && test.message.len() <= 2048);
}
