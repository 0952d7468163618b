//! JUnit, TRX and TAP files, read into one model. `docs/runs.md` has the counting rules.

mod decode;
mod error;
mod foreign;
mod junit;
mod limits;
mod model;
mod tap;
mod tap_line;
#[cfg(test)]
mod tests;
mod text;
mod trx;
mod xml;

pub use decode::edit_text;
use error::Cause;
pub use error::ParseError;
pub use limits::MAX_FILE_BYTES;
pub use model::{Counts, Outcome, Report, Test, full_name};
pub use text::CUT;

/// Reads one result file. Its content tells the format, because file names don't.
pub fn parse(bytes: &[u8]) -> Result<Report, ParseError> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Cause::TooLarge.on_line(1));
    }
    let text = decode::decode(bytes);
    match text.trim_start().chars().next() {
        None => Err(Cause::Empty.on_line(1)),
        Some('<') => xml::read(&text, |root| match root {
            "testsuites" | "testsuite" => Ok(Box::new(junit::Junit::default())),
            "TestRun" => Ok(Box::new(trx::Trx::default())),
            other => Err(foreign::xml(other)),
        }),
        Some(_) => tap::read(&text),
    }
}

/// Parses a file, reading no more of it than the limit allows.
pub fn read(file: &std::path::Path) -> anyhow::Result<Report> {
    use std::io::Read;
    let file = std::fs::File::open(file)?;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(MAX_FILE_BYTES) as usize + 1);
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(parse(&bytes)?)
}
