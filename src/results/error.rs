//! Why a file was refused, and what to do about it.

use super::limits::{MAX_ATTRIBUTES, MAX_DEPTH, MAX_FILE_BYTES, MAX_TESTS};

/// A file that cannot be trusted as test results.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct ParseError {
    line: usize,
    cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Cause {
    #[error("the file is empty; check that the test runner ran to its end")]
    Empty,
    #[error("the file is cut short{0}; check that the test runner ran to its end")]
    Truncated(String),
    #[error("ill-formed XML: {0}; check that the reporter escapes its text and is the only writer")]
    IllFormed(String),
    #[error("content outside the root element; write each report to a file of its own")]
    OutsideRoot,
    #[error("the file declares entities, which are never expanded; export it without a DOCTYPE")]
    Entities,
    #[error("this is {kind}, not JUnit XML, TRX or TAP; {mend}")]
    Foreign { kind: String, mend: &'static str },
    #[error("the file is over {} MiB; split it, or capture less output", MAX_FILE_BYTES >> 20)]
    TooLarge,
    #[error("more than {MAX_TESTS} tests; split them over several files")]
    TooManyTests,
    #[error("elements nest more than {MAX_DEPTH} deep; flatten the suites")]
    TooDeep,
    #[error("an element has more than {MAX_ATTRIBUTES} attributes; report them as properties")]
    TooManyAttributes,
}

impl Cause {
    pub(super) fn on_line(self, line: usize) -> ParseError {
        ParseError { line, cause: self }
    }
}
