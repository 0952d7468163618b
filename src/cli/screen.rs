//! What the commands print.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use benchyard_agent::frame::{Frame, Kind};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::io::AsyncWriteExt;

use crate::moment::Moment;
use crate::pool::Waiting;
use crate::progress::plain;
use crate::units::Span;
use crate::web::leases::LeasedBench;
pub use crate::web::word;

#[derive(Debug, thiserror::Error)]
#[error("the output's reader has left")]
pub struct ReaderLeft;

fn written(outcome: std::io::Result<()>) -> Result<()> {
    outcome.map_err(|error| match error.kind() {
        std::io::ErrorKind::BrokenPipe => ReaderLeft.into(),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    })
}

/// Data, for stdout.
pub fn print(text: impl Display) -> Result<()> {
    written(writeln!(std::io::stdout(), "{}", plain(&text.to_string())))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    written(writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(value)?))
}

pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    print(table.trim_fmt())
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// To the second, or to the minute once it is long.
pub fn roughly(span: Duration) -> Span {
    let seconds = span.as_secs();
    Span(Duration::from_secs(if seconds < 600 { seconds } else { seconds / 60 * 60 }))
}

pub fn age(at: Moment) -> String {
    roughly(Moment::now().since(at)).to_string()
}

/// Our own words, for stderr, marked so that they stand apart from a command's.
pub fn say(text: impl Display) {
    // With stderr gone there is nowhere left to complain.
    _ = writeln!(std::io::stderr(), "benchyard: {}", plain(&text.to_string()));
}

pub fn say_if_behind(bench: &LeasedBench) {
    if bench.behind_lab {
        say(format_args!(
            "version {} of role {} is behind the lab: `benchyard pools` says why, and --require-current refuses it",
            bench.role_version, bench.role
        ));
    }
}

/// A process's output, as it is. Off the runtime's thread, so a slow reader stops no heartbeat.
pub struct Output {
    stdout: tokio::io::Stdout,
    stderr: tokio::io::Stderr,
    /// Leaves stdout to JSON.
    all_to_stderr: bool,
}

impl Output {
    pub fn new(all_to_stderr: bool) -> Output {
        Output { stdout: tokio::io::stdout(), stderr: tokio::io::stderr(), all_to_stderr }
    }

    pub async fn pass(&mut self, frame: &Frame) -> Result<()> {
        let to: &mut (dyn tokio::io::AsyncWrite + Unpin) = match frame.kind {
            Kind::Stdout if !self.all_to_stderr => &mut self.stdout,
            _ => &mut self.stderr,
        };
        written(to.write_all(&frame.payload).await.and(to.flush().await))
    }
}

/// Tells why we wait: a spinner on a terminal, else a line now and then.
#[derive(Default)]
pub struct Wait {
    spinner: Option<ProgressBar>,
    said: Option<(String, Instant)>,
}

impl Wait {
    pub fn show(&mut self, waiting: &Waiting) {
        let reason = waiting.reason.lines().next().unwrap_or_default();
        let text = match waiting.position {
            0 => format!("waiting: {reason}"),
            position => format!("waiting (number {position} in the queue): {reason}"),
        };
        if std::io::stderr().is_terminal() {
            let spinner = self.spinner.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}")
                    .unwrap_or_else(|_| ProgressStyle::default_spinner());
                let spinner =
                    ProgressBar::new_spinner().with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
                spinner.enable_steady_tick(Duration::from_millis(100));
                spinner
            });
            spinner.set_message(plain(&text));
        } else if self
            .said
            .as_ref()
            .is_none_or(|(said, at)| at.elapsed() > Duration::from_secs(if *said == text { 60 } else { 2 }))
        {
            say(&text);
            self.said = Some((text, Instant::now()));
        }
    }

    pub fn end(&mut self) {
        self.spinner = None;
    }
}

/// An error and its causes, without those that only repeat the one before.
pub fn causes(error: &anyhow::Error) -> String {
    let mut causes: Vec<_> = error.chain().map(ToString::to_string).collect();
    causes.dedup_by(|cause, before| before.ends_with(&format!(": {cause}")));
    causes.join(": ")
}
