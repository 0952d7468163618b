//! What slow work tells the people who wait for it.

mod steps;

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use steps::Steps;
pub use steps::{BuildStep, StepOutcome, stored_steps};

/// A build log stops growing here.
const MAX_LOG_BYTES: u64 = 32 << 20;

/// A log, its steps, and one line on what is happening now. Without files, there is no log.
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    file: Option<File>,
    written: u64,
    /// A command's last line has not ended.
    line_open: bool,
    steps: Steps,
    now: String,
    cramped: bool,
}

impl State {
    fn write(&mut self, bytes: &[u8]) {
        let Some(file) = &mut self.file else { return };
        self.written += bytes.len() as u64;
        let full = self.written > MAX_LOG_BYTES;
        let written = file.write_all(if full { b"\n[the log is cut here]\n" } else { bytes });
        if let Err(error) = &written {
            tracing::warn!(%error, "cannot write a build log");
        }
        if full || written.is_err() {
            self.file = None;
        }
    }
}

impl Progress {
    /// Goes on with what the files hold.
    pub fn logged_to(log: &Path, steps: &Path) -> std::io::Result<Progress> {
        let file = File::options().create(true).append(true).open(log)?;
        let (written, steps) = (file.metadata()?.len(), Steps::stored_in(steps)?);
        Ok(Progress(Arc::new(Mutex::new(State { file: Some(file), written, steps, ..State::default() }))))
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

    /// A stage that is shown and logged. It lasts until the next stage or step.
    pub fn begin(&self, what: impl Display) {
        self.begin_step(&what, None);
        self.0.lock().write(format!("{what}\n").as_bytes());
        self.doing(what);
    }

    /// Ends the stage before it. `place` is its file and line in the lab.
    pub fn begin_step(&self, title: impl Display, place: Option<String>) {
        self.0.lock().steps.begin(title.to_string(), place);
    }

    /// Ends the step or stage that is running, if one is.
    pub fn end_step(&self, outcome: StepOutcome) {
        self.0.lock().steps.end(outcome);
    }

    /// Makes the steps end with one that has failed, and says why.
    pub fn fail(&self, why: impl Display) {
        self.0.lock().steps.fail(&why.to_string());
    }

    pub fn steps(&self) -> Vec<BuildStep> {
        self.0.lock().steps.all()
    }

    pub fn log(&self, line: impl Display) {
        let (state, line) = (&mut *self.0.lock(), format!("{line}\n"));
        state.steps.output(line.as_bytes());
        state.write(line.as_bytes());
    }

    /// A command's output, which the log sets apart from our own words.
    pub fn output(&self, bytes: &[u8]) {
        let (state, mut indented) = (&mut *self.0.lock(), Vec::new());
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            indented.extend_from_slice(if state.line_open { b"" } else { b"  | " });
            indented.extend_from_slice(line);
            state.line_open = !line.ends_with(b"\n");
        }
        state.steps.output(bytes);
        state.write(&indented);
    }

    /// Ends the last line of a command's output.
    pub fn end_output(&self) {
        if self.0.lock().line_open {
            self.output(b"\n");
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
