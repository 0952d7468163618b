//! Visual Studio's TRX, as `dotnet test --logger trx` writes it.

use std::collections::HashMap;
use std::time::Duration;

use super::error::Cause;
use super::limits::MAX_TESTS;
use super::model::{Outcome, Report, Test};
use super::xml::{Element, Format};
use super::{foreign, text};

#[derive(Default)]
pub(super) struct Trx {
    report: Report,
    open: Vec<Node>,
    /// The open results, outermost first.
    results: Vec<OpenResult>,
    /// Each test's id. Classes are joined at the end, as definitions come before or after.
    ids: Vec<String>,
    classes: HashMap<String, String>,
    buffer: String,
    /// CppUnit has the same root, and must not read as a run without tests.
    recognised: bool,
    summary: String,
    /// The folder beside the file that holds the attachments.
    deployment: String,
    run_error: Option<String>,
}

enum Node {
    Results,
    Result,
    Definition(String),
    RunError,
    Text(Field),
    Other,
}

enum Field {
    Message,
    Trace,
    Output,
    RunError,
}

struct OpenResult {
    index: usize,
    /// Its own folder within the deployment.
    folder: String,
    trace: String,
    output: String,
}

impl Format for Trx {
    fn open(&mut self, element: &Element<'_>) -> Result<(), Cause> {
        let node = match (self.open.last(), element.name) {
            (_, "Results" | "InnerResults") => {
                self.recognised = true;
                Node::Results
            }
            // Ordered and web tests have elements of their own beside `UnitTestResult`.
            (Some(Node::Results), name) if name.contains("Result") => self.open_result(element)?,
            (_, "UnitTestResult") => self.open_result(element)?,
            (_, "UnitTest") => Node::Definition(text::brief(element.get("id"))),
            (Some(Node::Definition(id)), "TestMethod") => {
                if self.classes.len() == MAX_TESTS {
                    return Err(Cause::TooManyTests);
                }
                let class = without_assembly(element.get("className"));
                self.classes.insert(id.clone(), text::suite(class));
                Node::Other
            }
            (_, "ResultSummary") => {
                self.recognised = true;
                self.summary = text::brief(element.get("outcome"));
                Node::Other
            }
            (_, "RunInfo") if element.get("outcome") == "Error" => Node::RunError,
            (Some(Node::RunError), "Text") => Node::Text(Field::RunError),
            (_, "Message") if self.in_text_messages() => Node::Text(Field::Output),
            (_, "Message") => Node::Text(Field::Message),
            (_, "StackTrace") => Node::Text(Field::Trace),
            (_, "StdOut" | "StdErr" | "DebugTrace" | "TextMessages") => Node::Text(Field::Output),
            (_, "Deployment") => {
                self.deployment = text::brief(element.get("runDeploymentRoot"));
                Node::Other
            }
            (_, "ResultFile") => {
                if let Some(result) = self.results.last() {
                    let path = element.get("path").replace('\\', "/");
                    let deployed = !self.deployment.is_empty() && !path.is_empty() && !path.starts_with('/');
                    let path = if deployed { format!("{}/In/{}/{path}", self.deployment, result.folder) } else { path };
                    self.report.tests[result.index].attach(&path);
                }
                Node::Other
            }
            _ => Node::Other,
        };
        self.open.push(node);
        Ok(())
    }

    fn text(&mut self, piece: &str) {
        if let Some(Node::Text(_)) = self.open.last() {
            self.buffer.push_str(piece);
        }
    }

    fn close(&mut self) {
        match self.open.pop() {
            Some(Node::Text(field)) => {
                self.store(field);
                self.buffer.clear();
            }
            Some(Node::Result) => {
                if let Some(result) = self.results.pop() {
                    let test = &mut self.report.tests[result.index];
                    if test.is_failure() {
                        test.details = text::details(&(result.trace + &result.output));
                    }
                }
            }
            _ => {}
        }
    }

    fn finish(mut self: Box<Self>) -> Result<Report, Cause> {
        if !self.recognised {
            return Err(foreign::xml("TestRun"));
        }
        for (test, id) in self.report.tests.iter_mut().zip(&self.ids) {
            if let Some(class) = self.classes.get(id) {
                // xUnit.net puts the class in the name as well.
                let rest = test.name.strip_prefix(class.as_str());
                if let Some(method) = rest.and_then(|rest| rest.strip_prefix('.')) {
                    test.name = method.to_owned();
                }
                test.suite.clone_from(class);
            }
        }
        if self.ended_badly() {
            let ended = || format!("the run's outcome is {}", self.summary);
            self.report.aborted = Some(self.run_error.unwrap_or_else(ended));
        }
        Ok(self.report)
    }
}

impl Trx {
    fn open_result(&mut self, element: &Element<'_>) -> Result<Node, Cause> {
        let index = self.report.tests.len();
        if index == MAX_TESTS {
            return Err(Cause::TooManyTests);
        }
        let (name, word) = (text::name(element.get("testName")), element.get("outcome"));
        if matches!(word, "PassedButRunAborted" | "InProgress") {
            self.report.abort(|| format!("the run did not complete: \"{name}\" is {word}"));
        }
        let duration = time_span(element.get("duration")).unwrap_or_default();
        self.report.tests.push(Test::new(String::new(), name, outcome(word), duration));
        self.ids.push(text::brief(element.get("testId")));
        self.results.push(OpenResult {
            folder: text::brief(element.get("relativeResultsDirectory")),
            index,
            trace: String::new(),
            output: String::new(),
        });
        Ok(Node::Result)
    }

    /// `Message` is also the element of each line that a test logs.
    fn in_text_messages(&self) -> bool {
        matches!(self.open.last(), Some(Node::Text(Field::Output)))
    }

    fn store(&mut self, field: Field) {
        match (field, self.results.last_mut()) {
            // xUnit.net logs every failed test as an error of the run.
            (Field::RunError, _) if self.buffer.trim_end().ends_with("[FAIL]") => {}
            (Field::RunError, _) => {
                if self.run_error.is_none() || says_aborted(&self.buffer) {
                    self.run_error = Some(text::message(&self.buffer));
                }
            }
            (Field::Message, Some(result)) => {
                self.report.tests[result.index].message = text::message(&self.buffer);
                text::append(&mut result.trace, &self.buffer);
            }
            (Field::Trace, Some(result)) => text::append(&mut result.trace, &self.buffer),
            (Field::Output, Some(result)) => text::append(&mut result.output, &self.buffer),
            (_, None) => {}
        }
    }

    fn ended_badly(&self) -> bool {
        match self.summary.as_str() {
            "Aborted" | "Error" | "Timeout" | "Disconnected" | "InProgress" | "PassedButRunAborted" => true,
            // A crashed test host also leaves "Failed", and the tests that had finished.
            "Failed" if !self.report.tests.iter().any(Test::is_failure) => true,
            _ => self.run_error.as_deref().is_some_and(says_aborted),
        }
    }
}

fn says_aborted(run_error: &str) -> bool {
    run_error.contains("run was aborted")
}

fn outcome(word: &str) -> Outcome {
    match word {
        "Passed" | "PassedButRunAborted" | "Warning" | "Completed" => Outcome::Passed,
        "Failed" | "Timeout" => Outcome::Failed,
        "NotExecuted" | "Inconclusive" | "Pending" => Outcome::Skipped,
        // A missing or unknown word must not pass either.
        _ => Outcome::Errored,
    }
}

/// `Name, Assembly, Version=…`, where the name's own arguments may hold commas.
fn without_assembly(class: &str) -> &str {
    let mut depth = 0_usize;
    for (at, c) in class.char_indices() {
        match c {
            '(' | '[' | '<' => depth += 1,
            ')' | ']' | '>' => depth = depth.saturating_sub(1),
            ',' if depth == 0 => return &class[..at],
            _ => {}
        }
    }
    class
}

/// .NET's `[d.]hh:mm:ss[.fffffff]`.
fn time_span(span: &str) -> Option<Duration> {
    let (hours, rest) = span.split_once(':')?;
    let (days, hours) = hours.split_once('.').unwrap_or(("0", hours));
    let (minutes, seconds) = rest.split_once(':')?;
    let whole = |part: &str| part.parse::<u32>().ok().map(f64::from);
    let minutes = (whole(days)? * 24.0 + whole(hours)?) * 60.0 + whole(minutes)?;
    Some(text::duration(minutes * 60.0 + seconds.parse::<f64>().ok()?))
}
