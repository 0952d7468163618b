//! All that happens in a simulation, as lines and as their hash.

use std::collections::VecDeque;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::subscriber::DefaultGuard;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const LINES_KEPT: usize = 30;

pub struct Trace {
    hash: DefaultHasher,
    last: VecDeque<String>,
    printed: bool,
    log: Log,
    _listening: DefaultGuard,
}

/// Keeps what the server logs as an error, which no provider's fault should cause.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Option<String>>>);

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| _ = write!(line, " {value:?}"));
        match *event.metadata().level() {
            Level::ERROR => *self.0.lock() = Some(line),
            _ => println!("      log:{line}"),
        }
    }
}

impl Trace {
    pub fn new() -> Trace {
        let (printed, log) = (std::env::var_os("BENCHYARD_TRACE").is_some(), Log::default());
        let level = if printed { LevelFilter::INFO } else { LevelFilter::ERROR };
        let _listening = tracing::subscriber::set_default(tracing_subscriber::registry().with(level).with(log.clone()));
        Trace { hash: DefaultHasher::new(), last: VecDeque::new(), printed, log, _listening }
    }

    pub fn note(&mut self, line: String) {
        if self.printed {
            println!("{line}");
        }
        line.hash(&mut self.hash);
        if self.last.len() == LINES_KEPT {
            self.last.pop_front();
        }
        self.last.push_back(line);
    }

    pub fn logged_error(&self) -> Option<String> {
        self.log.0.lock().take()
    }

    pub fn hash(&self) -> u64 {
        self.hash.finish()
    }

    pub fn tail(&self) -> String {
        self.last.iter().map(|line| format!("\n  {line}")).collect()
    }
}
