//! Notices when the wall clock is stepped, so that no lease pays for it and no retry is put off.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use tracing::warn;

use super::{LONGEST_PAUSE, Pool};
use crate::moment::Moment;
use crate::store::Snapshot;
use crate::units::Span;

/// A smaller difference between the two clocks is left alone.
const SMALLEST_STEP: Duration = Duration::from_secs(30);

/// The wall clock, and one that can't be set, at the same time.
pub struct Reading(Moment, Instant);

impl Reading {
    pub fn now() -> Reading {
        Reading(Moment::now(), Instant::now())
    }
}

/// No pause is that long, so it was timed by a clock that has been set back since.
pub fn end_impossible_pauses(snapshots: &mut [Snapshot]) {
    let latest = Moment::now() + LONGEST_PAUSE;
    for snapshot in snapshots.iter_mut().filter(|snapshot| snapshot.retry_at > latest) {
        snapshot.retry_at = Moment::default();
    }
}

impl Pool {
    /// The time, once the leases have followed any step since the `last` reading.
    pub(super) async fn follow_clock(&self, last: &mut Reading) -> Result<Moment> {
        let reading @ Reading(now, instant) = Reading::now();
        let expected = last.0 + (instant - last.1);
        let (ahead, back) = (now.since(expected), expected.since(now));
        if ahead >= SMALLEST_STEP {
            warn!("the clock has jumped ahead by {}; leases keep the time that they had left", Span(ahead));
            self.store.postpone_leases(last.0 + ahead, ahead).await?;
        } else if back >= SMALLEST_STEP {
            warn!("the clock has been set back by {}", Span(back));
            let limits = &self.settings.leases;
            self.store.bring_leases_forward(back, limits.max_ttl.0, limits.grace.0).await?;
            for since in self.fronts.lock().values_mut() {
                *since = *since - back;
            }
            *self.demand.lock() = Default::default();
        }
        *last = reading;
        Ok(now)
    }
}
