//! A server's right to act, which lapses unless it is renewed. Whatever changes the outside world
//! waits for it first, so a server that was frozen or cut off does nothing that its successor could mind.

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
    /// As [`uptime`].
    until: Arc<watch::Sender<Duration>>,
}

impl Term {
    /// For the one server of a SQLite database.
    pub fn endless() -> Term {
        Term::new(0, Duration::MAX)
    }

    pub fn new(epoch: u64, until: Duration) -> Term {
        Term { epoch, until: Arc::new(watch::Sender::new(until)) }
    }

    pub fn last_until(&self, until: Duration) {
        self.until.send_replace(until);
    }

    pub fn is_held(&self) -> bool {
        uptime() < *self.until.borrow()
    }

    /// Never returns once another server has taken over.
    pub async fn held(&self) {
        if !self.is_held() {
            // The sender lives as long as `self`.
            _ = self.until.subscribe().wait_for(|until| uptime() < *until).await;
        }
    }
}
