//! JUnit XML. There is no standard, so elements decide and declared totals don't.

use std::collections::HashMap;
use std::sync::Arc;

use super::error::Cause;
use super::limits::MAX_TESTS;
use super::model::{Outcome, Report, Test};
use super::text;
use super::xml::{Element, Format};

#[derive(Default)]
pub(super) struct Junit {
    report: Report,
    open: Vec<Node>,
    suites: Vec<Suite>,
    cases: Vec<Case>,
    /// The text of the open element, when it is wanted.
    buffer: String,
    /// Where tests came from, in the order that the suites closed.
    origins: Vec<Origin>,
}

enum Node {
    Suite,
    Case,
    /// A failure, error, skip or earlier attempt, with its `message`.
    Verdict(Verdict, String),
    Output,
    Attachment,
    /// Markup inside text, such as Surefire's `stackTrace`.
    Inline,
    Other,
}

/// In rising order of precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Retry,
    Skip,
    Failure,
    Error,
    /// Node writes a to-do test's failure too, but does not count it.
    Todo,
}

struct Suite {
    path: String,
    host: String,
    source: Option<Arc<str>>,
    first_test: usize,
    is_leaf: bool,
    declares_failures: bool,
}

struct Origin {
    path: String,
    host: String,
    tests: std::ops::Range<usize>,
}

struct Case {
    test: Test,
    verdict: Option<Verdict>,
    trace: String,
    output: String,
}

impl Format for Junit {
    fn open(&mut self, element: &Element<'_>) -> Result<(), Cause> {
        let verdict = |verdict| Node::Verdict(verdict, text::message(element.get("message")));
        let node = match element.name {
            "testcase" => self.open_case(element)?,
            "testsuite" | "testsuites" => self.open_suite(element),
            _ if self.wants_text() => {
                self.buffer.push('\n');
                Node::Inline
            }
            "failure" => verdict(Verdict::Failure),
            "error" => verdict(Verdict::Error),
            _ if self.cases.is_empty() => Node::Other,
            "skipped" if element.get("type") == "todo" => verdict(Verdict::Todo),
            "skipped" => verdict(Verdict::Skip),
            "flakyFailure" | "flakyError" | "rerunFailure" | "rerunError" => verdict(Verdict::Retry),
            "system-out" | "system-err" => Node::Output,
            "property" if is_attachment(element.get("name")) => {
                self.buffer.push_str(element.get("value"));
                Node::Attachment
            }
            _ => Node::Other,
        };
        self.open.push(node);
        Ok(())
    }

    fn text(&mut self, piece: &str) {
        if self.wants_text() {
            self.buffer.push_str(piece);
        }
    }

    fn close(&mut self) {
        match (self.open.pop(), self.cases.last_mut()) {
            (Some(Node::Inline | Node::Other) | None, _) => return,
            (Some(Node::Suite), _) => self.close_suite(),
            (Some(Node::Case), _) => self.report.tests.extend(self.cases.pop().map(Case::finish)),
            (Some(Node::Verdict(verdict, message)), Some(case)) => {
                case.add(verdict, message, &self.buffer);
            }
            (Some(Node::Verdict(_, message)), None) => {
                let suite = self.suites.last().map_or("", |suite| &suite.path);
                self.report.abort(|| {
                    let why = or_first_line(message, &self.buffer);
                    let reason = format!("suite \"{suite}\" failed outside any test: {why}");
                    reason.trim_end_matches([':', ' ']).to_owned()
                });
            }
            (Some(Node::Output), Some(case)) => {
                attach_marked(&mut case.test, &self.buffer);
                text::append(&mut case.output, &self.buffer);
            }
            (Some(Node::Attachment), Some(case)) => case.test.attach(&self.buffer),
            (Some(Node::Output | Node::Attachment), None) => {}
        }
        self.buffer.clear();
    }

    fn finish(mut self: Box<Self>) -> Result<Report, Cause> {
        self.name_projects();
        Ok(self.report)
    }
}

impl Junit {
    fn wants_text(&self) -> bool {
        use Node::{Attachment, Inline, Output, Verdict};
        matches!(self.open.last(), Some(Verdict(..) | Output | Attachment | Inline))
    }

    fn open_suite(&mut self, element: &Element<'_>) -> Node {
        // The name of `testsuites` is the run's or the runner's, and tells no tests apart.
        let name = if element.name == "testsuite" { element.get("name") } else { "" };
        let outer = self.suites.last_mut().map_or("", |outer| {
            outer.is_leaf = false;
            &outer.path
        });
        let path =
            if outer.is_empty() || name.is_empty() { [outer, name].concat() } else { [outer, " > ", name].concat() };
        let declares = |key| element.get(key).parse::<u64>().is_ok_and(|count| count > 0);
        // Jest and Playwright name a suite after its file.
        let source = [element.get("file"), element.get("filepath"), name].into_iter().find(|text| !text.is_empty());
        self.suites.push(Suite {
            path: text::suite(&path),
            source: source.map(|source| text::name(source).into()),
            host: text::brief(element.get("hostname")),
            first_test: self.report.tests.len(),
            is_leaf: true,
            declares_failures: declares("failures") || declares("errors"),
        });
        Node::Suite
    }

    fn close_suite(&mut self) {
        let Some(suite) = self.suites.pop().filter(|suite| suite.is_leaf) else {
            return;
        };
        let Suite { path, host, .. } = suite;
        let tests = suite.first_test..self.report.tests.len();
        if tests.is_empty() && suite.declares_failures {
            self.report.abort(|| format!("suite \"{path}\" declares failures but lists no tests"));
        } else if !tests.is_empty() && !host.is_empty() {
            self.origins.push(Origin { path, host, tests });
        }
    }

    fn open_case(&mut self, element: &Element<'_>) -> Result<Node, Cause> {
        if self.report.tests.len() + self.cases.len() == MAX_TESTS {
            return Err(Cause::TooManyTests);
        }
        let (class, name) = (element.get("classname"), element.get("name"));
        let suite = match self.suites.last() {
            Some(suite) if !suite.path.is_empty() && says_nothing(class, name) => suite.path.clone(),
            _ => text::suite(class),
        };
        let duration = text::seconds(element.get("time"));
        let source = match (element.get("file"), self.report.tests.last().and_then(|test| test.source.as_ref())) {
            ("", _) => self.suites.last().and_then(|suite| suite.source.clone()),
            (file, Some(last)) if **last == *file => Some(last.clone()),
            (file, _) => Some(text::name(file).into()),
        };
        self.cases.push(Case {
            test: Test { source, ..Test::new(suite, text::name(name), declared_outcome(element), duration) },
            verdict: None,
            trace: String::new(),
            output: String::new(),
        });
        Ok(Node::Case)
    }

    /// Playwright repeats a suite for each project and puts the project in `hostname`. Elsewhere
    /// that is a machine's name, which would change a test's identity from run to run, so it is
    /// used only where it tells suites apart.
    fn name_projects(&mut self) {
        let mut hosts = HashMap::new();
        for Origin { path, host, .. } in &self.origins {
            let (first, differ) = hosts.entry(path).or_insert((host, false));
            *differ |= *first != host;
        }
        for Origin { path, host, tests } in &self.origins {
            if let Some((_, true)) = hosts.get(path) {
                for test in &mut self.report.tests[tests.clone()] {
                    test.suite = text::suite(&format!("[{host}] {}", test.suite));
                }
            }
        }
    }
}

impl Case {
    fn add(&mut self, verdict: Verdict, message: String, body: &str) {
        attach_marked(&mut self.test, body);
        if verdict == Verdict::Retry {
            self.test.retries = self.test.retries.saturating_add(1);
            // With the output, so that the deciding trace comes first in any order of elements.
            text::append(&mut self.output, &format!("--- attempt {} ---", self.test.retries));
            text::append(&mut self.output, or_message(body, &message));
        } else {
            text::append(&mut self.trace, or_message(body, &message));
        }
        if Some(verdict) > self.verdict {
            self.verdict = Some(verdict);
            self.test.message = or_first_line(message, body);
        }
    }

    fn finish(mut self) -> Test {
        self.test.outcome = match self.verdict {
            Some(Verdict::Error) => Outcome::Errored,
            Some(Verdict::Failure) => Outcome::Failed,
            Some(Verdict::Skip | Verdict::Todo) => Outcome::Skipped,
            Some(Verdict::Retry) | None => self.test.outcome,
        };
        if self.test.is_failure() || self.test.retries > 0 {
            self.test.details = text::details(&(self.trace + &self.output));
        }
        self.test
    }
}

/// gtest and CTest mark some outcomes by attribute alone.
fn declared_outcome(case: &Element<'_>) -> Outcome {
    let values = [case.get("status"), case.get("result")];
    let is = |words: &[&str]| values.iter().any(|value| words.iter().any(|word| value.eq_ignore_ascii_case(word)));
    if is(&["error", "errored"]) {
        Outcome::Errored
    } else if is(&["fail", "failed", "failure"]) {
        Outcome::Failed
    } else if is(&["notrun", "disabled", "skip", "skipped", "suppressed", "ignored", "pending"]) {
        Outcome::Skipped
    } else {
        Outcome::Passed
    }
}

/// Jest and CTest repeat the name as the class, Mocha repeats its last part, and Node calls every
/// class "test".
fn says_nothing(class: &str, name: &str) -> bool {
    let rest = name.strip_suffix(class);
    matches!(class, "" | "test") || rest.is_some_and(|rest| rest.is_empty() || rest.ends_with(' '))
}

/// `attachment`, perhaps numbered or qualified: `attachment2`, `attachment:log`.
fn is_attachment(property: &str) -> bool {
    let rest = property.strip_prefix("attachment");
    rest.is_some_and(|rest| rest.starts_with(':') || rest.bytes().all(|b| b.is_ascii_digit()))
}

fn attach_marked(test: &mut Test, output: &str) {
    for piece in output.split("[[ATTACHMENT|").skip(1) {
        if let Some((marked, _)) = piece.split_once("]]") {
            // Metadata may follow the path: `path|{"name": …}`.
            test.attach(marked.split_once("|{").map_or(marked, |(path, _)| path));
        }
    }
}

fn or_first_line(message: String, body: &str) -> String {
    if message.is_empty() { text::first_line(body) } else { message }
}

fn or_message<'a>(body: &'a str, message: &'a str) -> &'a str {
    if body.trim().is_empty() { message } else { body }
}
