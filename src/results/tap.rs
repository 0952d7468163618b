//! TAP up to version 14, alone or as `prove -v` prints it. Only top-level points are tests.

use std::collections::HashSet;
use std::mem;

use super::error::{Cause, ParseError};
use super::limits::MAX_TESTS;
use super::model::{Report, Test};
use super::tap_line::{Line, Point, classify, milliseconds, yaml_value};
use super::{foreign, text};

pub(super) fn read(document: &str) -> Result<Report, ParseError> {
    let mut tap = Tap { prove: document.contains("\nFiles="), ..Tap::default() };
    // Among other line ends, a CR only redraws a line.
    let end = if document.contains('\n') { '\n' } else { '\r' };
    for (index, line) in document.split_terminator(end).enumerate() {
        tap.line(text::clean(line).trim_end()).map_err(|cause| cause.on_line(index + 1))?;
        if tap.bailed_out {
            break;
        }
    }
    if !tap.recognised {
        return Err(foreign::plain(document).on_line(1));
    }
    tap.end_stream();
    if tap.prove && !tap.prove_passed && !tap.report.tests.iter().any(Test::is_failure) {
        tap.report.abort(|| "prove did not end with \"Result: PASS\"".into());
    }
    Ok(tap.report)
}

#[derive(Default)]
struct Tap {
    report: Report,
    stream: Stream,
    /// Any log can have a line that starts with "ok", so that alone does not make it TAP.
    recognised: bool,
    bailed_out: bool,
    /// prove's output has one stream for each script, and lines of its own between them.
    prove: bool,
    prove_passed: bool,
    /// The indentation of the open YAML block.
    block: Option<usize>,
    /// The last point, while the lines that follow may still be about it.
    current: Option<Pending>,
    /// Subtests come before the point that they belong to.
    subtests: String,
}

#[derive(Default)]
struct Stream {
    script: String,
    plan: Option<u64>,
    plan_is_last: bool,
    points: u64,
    numbers: HashSet<u64>,
}

struct Pending {
    test: Test,
    yaml: String,
    comments: String,
    subtests: String,
}

impl Tap {
    fn line(&mut self, line: &str) -> Result<(), Cause> {
        let content = line.trim_start_matches([' ', '\t']);
        let indent = line.len() - content.len();
        if self.in_block(line, indent) || content.is_empty() {
            return Ok(());
        }
        match classify(content) {
            // From a subtest, it ends the whole run too.
            Line::BailOut(reason) => {
                (self.recognised, self.bailed_out) = (true, true);
                let reason = text::message(&format!("Bail out! {}", reason.trim()));
                self.report.aborted = Some(reason);
            }
            _ if indent > 0 && content == "---" => self.block = Some(indent),
            Line::Point(_) | Line::Plan(_) if indent >= 4 => self.subtest(line),
            _ if content.starts_with("# Subtest") => self.subtest(""),
            _ if indent > 0 => self.note(line),
            Line::Version => self.recognised = true,
            Line::Plan(count) => self.plan(count),
            Line::Point(point) if self.prove && is_prove_verdict(&point) => self.end_point(),
            Line::Point(point) => self.point(&point)?,
            Line::Other => self.other(line)?,
        }
        Ok(())
    }

    /// Takes `line` if it is YAML, however much it looks like a point.
    fn in_block(&mut self, line: &str, indent: usize) -> bool {
        let Some(margin) = self.block else {
            return false;
        };
        // A block that is never closed must not hide the points after it.
        if !line.is_empty() && indent < margin {
            self.block = None;
            return false;
        }
        match (line.get(margin..).unwrap_or(""), &mut self.current) {
            ("...", _) => self.block = None,
            (inner, Some(current)) => push_line(&mut current.yaml, inner),
            (_, None) => push_line(&mut self.subtests, line),
        }
        true
    }

    fn subtest(&mut self, line: &str) {
        self.end_point();
        if !line.is_empty() {
            push_line(&mut self.subtests, line);
        }
    }

    fn note(&mut self, line: &str) {
        match &mut self.current {
            Some(current) => push_line(&mut current.comments, line),
            None if line.starts_with("    ") => push_line(&mut self.subtests, line),
            None => {}
        }
    }

    fn other(&mut self, line: &str) -> Result<(), Cause> {
        if let Some(comment) = line.strip_prefix('#') {
            self.note(comment.strip_prefix(' ').unwrap_or(comment));
        } else if !self.recognised && (line.starts_with("<?xml") || line.starts_with("<testsuite")) {
            // XML after a banner. TAP quoted in its captured output must not pass for the results.
            return Err(Cause::OutsideRoot);
        } else if self.prove {
            self.prove_passed |= line == "Result: PASS";
            if let Some(script) = prove_heading(line) {
                if !self.stream.script.is_empty() || self.stream.points > 0 {
                    self.end_stream();
                }
                self.stream.script = text::suite(script);
            }
        }
        Ok(())
    }

    fn plan(&mut self, count: u64) {
        self.end_point();
        self.recognised = true;
        if self.stream.plan.replace(count).is_some() {
            self.abort("more than one plan; write each TAP stream to a file of its own");
        }
        self.stream.plan_is_last = self.stream.points > 0;
    }

    fn point(&mut self, point: &Point<'_>) -> Result<(), Cause> {
        self.end_point();
        if self.report.tests.len() == MAX_TESTS {
            return Err(Cause::TooManyTests);
        }
        self.recognised |= point.number.is_some() || !point.ok || point.rest.starts_with(" - ");
        self.stream.points += 1;
        let number = point.number.unwrap_or(self.stream.points);
        if mem::take(&mut self.stream.plan_is_last) {
            self.abort("the plan is neither before nor after all the tests");
        }
        if !self.stream.numbers.insert(number) {
            self.abort(&format!("test number {number} is used twice"));
        }
        self.current = Some(Pending {
            test: point.to_test(&self.stream.script, number),
            yaml: String::new(),
            comments: String::new(),
            subtests: mem::take(&mut self.subtests),
        });
        Ok(())
    }

    fn end_point(&mut self) {
        self.report.tests.extend(self.current.take().map(Pending::finish));
    }

    fn end_stream(&mut self) {
        self.end_point();
        let Stream { plan, points, numbers, .. } = &self.stream;
        let problem = match *plan {
            None => Some("no plan (1..N), so the run may have stopped early".to_owned()),
            Some(plan) if plan != *points => Some(format!("planned {plan} tests but ran {points}")),
            Some(plan) => {
                let stray = numbers.iter().filter(|n| !(1..=plan).contains(*n)).min();
                stray.map(|number| format!("test number {number} is outside the plan 1..{plan}"))
            }
        };
        if let Some(problem) = problem {
            self.abort(&problem);
        }
        self.stream = Stream::default();
        self.subtests.clear();
    }

    fn abort(&mut self, problem: &str) {
        self.report.abort(|| match self.stream.script.as_str() {
            "" => problem.to_owned(),
            script => format!("{script}: {problem}"),
        });
    }
}

impl Pending {
    fn finish(self) -> Test {
        let mut test = self.test;
        if let Some(count) = yaml_value(&self.yaml, "duration_ms") {
            test.duration = milliseconds(count);
        }
        if test.is_failure() {
            let stated = yaml_value(&self.yaml, "message").or(yaml_value(&self.yaml, "error"));
            test.message = text::first_line(stated.unwrap_or(&self.comments));
            test.details = text::details(&[self.yaml, self.comments, self.subtests].concat());
        }
        test
    }
}

/// `t/name.t ....`, after the time of day under `--timer`.
fn prove_heading(line: &str) -> Option<&str> {
    let (label, dots) = line.rsplit_once(' ')?;
    let script = label.split_once("] ").map_or(label, |(_, script)| script);
    (dots.len() >= 2 && dots.bytes().all(|byte| byte == b'.')).then_some(script)
}

/// prove follows each script that passes with `ok`, or `ok 12 ms (…)` under `--timer`.
fn is_prove_verdict(point: &Point<'_>) -> bool {
    let bare = point.number.is_none() && point.rest.is_empty();
    point.ok && (bare || point.rest.starts_with(" ms (") && point.rest.ends_with(" CPU)"))
}

fn push_line(to: &mut String, line: &str) {
    to.push_str(line);
    to.push('\n');
}
