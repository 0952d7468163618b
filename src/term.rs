//! A server's right to act, which lapses unless it is renewed. Whatever changes the outside world
//! waits for it first, so a server that was frozen or cut off does nothing that its successor could mind.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;

/// Time since boot. It can't be set, and unlike `Instant` it goes on while the host is suspended.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

#[derive(Clone)]
pub struct Term {
    /// Higher for each later term.
    pub epoch: u64,
    /// Since when it has been held without a break, and until when; as [`uptime`].
    span: Arc<watch::Sender<Range<Duration>>>,
}

impl Term {
    /// For the one server of a SQLite database.
    pub fn endless() -> Term {
        Term::new(0, Duration::MAX)
    }

    pub fn new(epoch: u64, until: Duration) -> Term {
        Term { epoch, span: Arc::new(watch::Sender::new(Duration::ZERO..until)) }
    }

    pub fn last_until(&self, until: Duration) {
        let now = uptime();
        self.span.send_modify(|span| *span = if now < span.end { span.start } else { now }..until);
    }

    /// The database has failed. The term goes on for what it has left, but not without a break.
    pub fn note_break(&self) {
        self.span.send_modify(|span| span.start = uptime());
    }

    pub fn is_held(&self) -> bool {
        uptime() < self.span.borrow().end
    }

    /// Whether it has been held all this time, so that a client's silence is the client's own.
    pub fn has_lasted(&self, time: Duration) -> bool {
        let (now, span) = (uptime(), self.span.borrow());
        span.start <= now.saturating_sub(time) && now < span.end
    }

    /// Never returns once another server has taken over.
    pub async fn held(&self) {
        if !self.is_held() {
            // The sender lives as long as `self`.
            _ = self.span.subscribe().wait_for(|span| uptime() < span.end).await;
        }
    }
}
