//! What slow work tells the people who wait for it.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

/// A build log stops growing here.
const MAX_LOG_BYTES: u64 = 32 << 20;

/// A log, and one line on what is happening now. Without a file, only that line is kept.
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    file: Option<File>,
    written: u64,
    now: String,
    cramped: bool,
}

impl Progress {
    pub fn logged_to(path: &Path) -> std::io::Result<Progress> {
        let file = File::options().create(true).append(true).open(path)?;
        Ok(Progress(Arc::new(Mutex::new(State { file: Some(file), ..State::default() }))))
    }

    /// Shown to those who wait, and not logged.
    pub fn doing(&self, what: impl Display) {
        let state = &mut *self.0.lock();
        (state.now, state.cramped) = (what.to_string(), false);
    }

    /// Like `doing`, for work that waits because its provider has no room.
    pub fn cramped(&self, why: impl Display) {
        let state = &mut *self.0.lock();
        (state.now, state.cramped) = (why.to_string(), true);
    }

    pub fn is_cramped(&self) -> bool {
        self.0.lock().cramped
    }

    /// Shown and logged.
    pub fn begin(&self, what: impl Display) {
        self.log(&what);
        self.doing(what);
    }

    pub fn log(&self, line: impl Display) {
        self.output(format!("{line}\n").as_bytes());
    }

    pub fn output(&self, bytes: &[u8]) {
        let state = &mut *self.0.lock();
        let Some(file) = &mut state.file else { return };
        state.written += bytes.len() as u64;
        let full = state.written > MAX_LOG_BYTES;
        let written = file.write_all(if full { b"\n[the log is cut here]\n" } else { bytes });
        if let Err(error) = &written {
            tracing::warn!(%error, "cannot write a build log");
        }
        if full || written.is_err() {
            state.file = None;
        }
    }

    pub fn now(&self) -> String {
        self.0.lock().now.clone()
    }
}

/// The end of some output, for an error message.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    const BYTES: usize = 4096;
    const LINES: usize = 25;

    pub fn of(bytes: &[u8]) -> Tail {
        let mut tail = Tail::default();
        tail.push(bytes);
        tail
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(&bytes[bytes.len().saturating_sub(Self::BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(Self::BYTES));
    }
}

/// Indented lines, each after a line break; nothing if there was no output.
impl Display for Tail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let text = String::from_utf8_lossy(&self.0);
        let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        lines[lines.len().saturating_sub(Self::LINES)..]
            .iter()
            .try_for_each(|line| write!(f, "\n  | {}", plain(line.trim_end())))
    }
}

/// A guest's text without the control characters that would steer a terminal.
pub fn plain(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}
