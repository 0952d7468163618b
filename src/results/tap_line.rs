//! The grammar of single TAP lines, and the few YAML keys worth reading.

use std::time::Duration;

use super::model::{Outcome, Test};
use super::text;

pub(super) enum Line<'a> {
    Version,
    Plan(u64),
    Point(Point<'a>),
    BailOut(&'a str),
    Other,
}

pub(super) struct Point<'a> {
    pub ok: bool,
    pub number: Option<u64>,
    /// The description and directive.
    pub rest: &'a str,
}

/// `line` comes without indentation.
pub(super) fn classify(line: &str) -> Line<'_> {
    if let Some(point) = point(line) {
        Line::Point(point)
    } else if let Some(count) = plan(line) {
        Line::Plan(count)
    } else if let Some(reason) = strip_any_case(line, "bail out!") {
        Line::BailOut(reason)
    } else if strip_any_case(line, "tap version ").is_some() {
        Line::Version
    } else {
        Line::Other
    }
}

fn plan(line: &str) -> Option<u64> {
    let (count, rest) = leading_number(line.strip_prefix("1..")?)?;
    (rest.is_empty() || rest.trim_start().starts_with('#')).then_some(count)
}

fn point(line: &str) -> Option<Point<'_>> {
    let ends_word = |rest: &str| rest.is_empty() || rest.starts_with(char::is_whitespace);
    let negated = line.strip_prefix("not").and_then(|rest| rest.strip_prefix(char::is_whitespace));
    let rest = negated.unwrap_or(line).strip_prefix("ok").filter(|rest| ends_word(rest))?;
    let (number, rest) = match leading_number(rest.trim_start()) {
        Some((number, rest)) if ends_word(rest) => (Some(number), rest),
        _ => (None, rest),
    };
    Some(Point { ok: negated.is_none(), number, rest })
}

/// Saturates, so that an absurd number is out of range rather than a description.
fn leading_number(text: &str) -> Option<(u64, &str)> {
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    (!digits.is_empty()).then(|| (digits.parse().unwrap_or(u64::MAX), rest))
}

fn strip_any_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(rest)
}

impl Point<'_> {
    pub fn to_test(&self, suite: &str, number: u64) -> Test {
        let outcome = if self.ok { Outcome::Passed } else { Outcome::Failed };
        let mut test = Test::new(suite.to_owned(), String::new(), outcome, Duration::ZERO);
        let mut description = self.rest;
        if let Some((before, directive)) = split_directive(self.rest) {
            let excuse = strip_any_case(directive, "skip").or(strip_any_case(directive, "todo"));
            if let Some(excuse) = excuse {
                // The first word may have a suffix, as in "Skipped:".
                let reason = excuse.split_once(char::is_whitespace).map_or("", |(_, reason)| reason);
                test.outcome = Outcome::Skipped;
                test.message = text::message(&unescape(reason));
                description = before;
            } else if let Some(time) = directive.strip_prefix("time=") {
                let time = time.trim_end_matches([' ', '{']);
                test.duration = match time.strip_suffix("ms") {
                    Some(count) => milliseconds(count),
                    None => text::seconds(time.trim_end_matches('s')),
                };
                description = before;
            }
        }
        test.name = match description.trim() {
            "" | "-" => format!("test {number}"),
            name => text::name(&unescape(name.strip_prefix("- ").unwrap_or(name))),
        };
        test
    }
}

/// Only the first unescaped `#` that starts a word can start a directive.
fn split_directive(rest: &str) -> Option<(&str, &str)> {
    let mut starts_word = false;
    let mut chars = rest.char_indices();
    while let Some((at, c)) = chars.next() {
        starts_word = match c {
            '#' if starts_word => return Some((&rest[..at], rest[at + 1..].trim_start())),
            '\\' => matches!(chars.next(), Some((_, '\\' | ' '))),
            _ => c.is_whitespace(),
        };
    }
    None
}

fn unescape(escaped: &str) -> String {
    let mut plain = String::with_capacity(escaped.len());
    let mut chars = escaped.chars().peekable();
    while let Some(c) = chars.next() {
        plain.push(chars.next_if(|next| c == '\\' && matches!(next, '#' | '\\')).unwrap_or(c));
    }
    plain
}

/// The first line of a top-level key's value. Producers' YAML is too often invalid for a parser.
pub(super) fn yaml_value<'a>(yaml: &'a str, key: &str) -> Option<&'a str> {
    let mut lines = yaml.lines();
    let value = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?.trim();
    if value.starts_with(['|', '>']) {
        return lines.map(str::trim).find(|line| !line.is_empty());
    }
    let unquote = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    Some(unquote('\'').or(unquote('"')).unwrap_or(value)).filter(|value| !value.is_empty())
}

pub(super) fn milliseconds(count: &str) -> Duration {
    text::duration(count.parse().unwrap_or(0.0) / 1000.0)
}
