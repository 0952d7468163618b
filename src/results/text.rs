//! Text and numbers from a file, made fit to store and to print.

use std::borrow::Cow;
use std::time::Duration;

use super::limits::{MAX_DETAILS_BYTES, MAX_MESSAGE_BYTES, MAX_NAME_BYTES, MAX_SUITE_BYTES};

/// Stands in every text of which a part was left out.
pub const CUT: &str = "…";

pub(super) fn suite(text: &str) -> String {
    one_line(text, MAX_SUITE_BYTES)
}

pub(super) fn name(text: &str) -> String {
    one_line(text, MAX_NAME_BYTES)
}

/// A piece of the file, to quote in an error.
pub(super) fn brief(text: &str) -> String {
    one_line(text, 200)
}

pub(super) fn message(text: &str) -> String {
    cut(clean(text).trim(), MAX_MESSAGE_BYTES)
}

/// A message for a failure that has only a trace.
pub(super) fn first_line(text: &str) -> String {
    let mut lines = text.lines().map(message);
    lines.find(|line| !line.is_empty()).unwrap_or_default()
}

/// Keeps both ends: the trace is at the start, and the output nearest the failure at the end.
pub(super) fn details(text: &str) -> String {
    let text = clean(text);
    let text = text.trim();
    if text.len() <= MAX_DETAILS_BYTES {
        return text.to_owned();
    }
    let gap = format!("\n[{CUT}]\n");
    let half = (MAX_DETAILS_BYTES - gap.len()) / 2;
    let head = &text[..text.floor_char_boundary(half)];
    let tail = &text[text.ceil_char_boundary(text.len() - half)..];
    [head, &gap, tail].concat()
}

/// Appends `part` on a line of its own, unless it is blank.
pub(super) fn append(to: &mut String, part: &str) {
    let part = part.trim();
    if !part.is_empty() {
        to.push_str(part);
        to.push('\n');
    }
}

/// Reads a count of seconds. A bad one is zero: timing never decides a verdict.
pub(super) fn seconds(text: &str) -> Duration {
    let text = text.trim();
    let number = text.parse().or_else(|_| match text.rsplit_once(',') {
        // With no point in sight, the comma is a locale's decimal mark: "0,25", "1.234,5".
        Some((whole, fraction)) if !fraction.contains('.') => format!("{}.{fraction}", whole.replace('.', "")).parse(),
        _ => text.replace(',', "").parse(),
    });
    duration(number.unwrap_or(0.0))
}

pub(super) fn duration(seconds: f64) -> Duration {
    // A longer time is a clock's fault, and sums of such times would overflow.
    const YEAR: f64 = 365.0 * 86_400.0;
    if (0.0..=YEAR).contains(&seconds) { Duration::from_secs_f64(seconds) } else { Duration::ZERO }
}

fn one_line(text: &str, limit: usize) -> String {
    if all_bytes(text, is_printable) {
        return cut(text.trim_ascii(), limit);
    }
    let line = cut(clean(text).trim(), limit);
    if line.bytes().any(|byte| matches!(byte, b'\n' | b'\t')) {
        return line.replace(['\n', '\t'], " ");
    }
    line
}

fn is_printable(byte: u8) -> bool {
    matches!(byte, b' '..=b'~')
}

/// It has no early exit, so that it compiles to vector instructions.
pub(super) fn all_bytes(text: &str, test: impl Fn(u8) -> bool) -> bool {
    text.bytes().fold(true, |all, byte| all & test(byte))
}

fn cut(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    [&text[..text.floor_char_boundary(limit - CUT.len())], CUT].concat()
}

/// Drops ANSI sequences and control characters, which would act on the reader's terminal.
pub(super) fn clean(text: &str) -> Cow<'_, str> {
    let unwanted = |c: char| c.is_control() && c != '\n' && c != '\t';
    if all_bytes(text, |byte| is_printable(byte) | (byte == b'\n') | (byte == b'\t')) || !text.contains(unwanted) {
        return Cow::Borrowed(text);
    }
    let mut cleaned = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        if c == '\x1b' && chars.next_if_eq(&'[').is_some() {
            while chars.next_if(|c| (' '..='?').contains(c)).is_some() {}
            chars.next_if(|c| ('@'..='~').contains(c));
        } else if !unwanted(c) {
            cleaned.push(c);
        }
    }
    Cow::Owned(cleaned)
}
