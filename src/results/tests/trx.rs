use super::*;

fn run(body: &str) -> Report {
    let namespace = "http://microsoft.com/schemas/VisualStudio/TeamTest/2010";
    read(&format!("<TestRun xmlns='{namespace}'>{body}</TestRun>"))
}

#[test]
fn results_join_their_definitions_and_nest() {
    let report = run(r"<TestSettings><Deployment runDeploymentRoot='run'/></TestSettings>
          <Results><UnitTestResult relativeResultsDirectory='e1' testId='1' testName='N.C(1,2).Adds' outcome='Failed' duration='1.01:01:01.5'>
            <InnerResults><UnitTestResult testId='2' testName='row' outcome='Passed'/></InnerResults>
            <Output><StdOut>out</StdOut><ErrorInfo><Message>bad</Message><StackTrace>at C</StackTrace></ErrorInfo>
              <TextMessages><Message>logged</Message></TextMessages></Output>
            <ResultFiles><ResultFile path='vm\shot.png'/></ResultFiles>
          </UnitTestResult></Results>
          <TestDefinitions><UnitTest id='1'><TestMethod className='N.C(1,2), Lib, Version=1'/></UnitTest></TestDefinitions>
          <ResultSummary outcome='Failed'><RunInfos><RunInfo outcome='Error'><Text>Adds [FAIL]</Text></RunInfo></RunInfos></ResultSummary>");
    assert_eq!(names(&report), [("N.C(1,2)", "Adds"), ("", "row")]);
    assert_eq!(outcomes(&report), [Failed, Passed]);
    let test = &report.tests[0];
    assert_eq!(test.duration.as_millis(), 90_061_500);
    assert_eq!((&*test.message, &*test.details), ("bad", "bad\nat C\nout\nlogged"));
    assert_eq!(test.attachments, ["run/In/e1/vm/shot.png"]);
    assert_eq!(report.aborted, None);
}

#[test]
fn every_outcome_is_mapped() {
    for (words, expected) in [
        ("Passed PassedButRunAborted Warning Completed", Passed),
        ("Failed Timeout", Failed),
        ("NotExecuted Inconclusive Pending", Skipped),
        ("Error Aborted NotRunnable Disconnected InProgress Novel ", Errored),
    ] {
        for word in words.split(' ') {
            let report = run(&format!("<Results><UnitTestResult outcome='{word}'/></Results>"));
            assert_eq!(outcomes(&report), [expected], "{word}");
            let unfinished = matches!(word, "PassedButRunAborted" | "InProgress");
            assert_eq!(report.aborted.is_some(), unfinished, "{word}");
        }
    }
}

#[test]
fn a_run_that_ends_badly_aborts() {
    let crash = "The active test run was aborted. Reason: crash";
    for (test, summary, error, expected) in [
        ("Passed", "Aborted", "t [FAIL]", Some("the run's outcome is Aborted")),
        ("Passed", "Failed", "no adapter", Some("no adapter")),
        ("Failed", "Failed", crash, Some(crash)),
        ("Passed", "Completed", "noise", None),
    ] {
        let report = run(&format!(
            "<Results><UnitTestResult outcome='{test}'/></Results><ResultSummary outcome='{summary}'>
             <RunInfos><RunInfo outcome='Error'><Text>{error}</Text></RunInfo></RunInfos></ResultSummary>"
        ));
        assert_eq!(report.aborted.as_deref(), expected);
    }
    assert_eq!(run("<ResultSummary outcome='Completed'/>"), Report::default());
}
