//! What monitoring asks of the store: what waits now, and what has happened since the start.

use std::time::Duration;

use anyhow::Result;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use sqlx::{FromRow, query_as};

use super::{RunState, Store};
use crate::moment::Moment;

/// In seconds: from a warm bench to a first build.
const WAITS: [f64; 11] = [0.01, 0.1, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0];

/// Counted in memory, so that none shrinks when old rows go.
pub struct Events {
    pub waits: Histogram,
    pub warm_hits: Counter,
    pub verdicts: [(RunState, Counter); 4],
}

impl Default for Events {
    fn default() -> Events {
        let verdicts = [RunState::Passed, RunState::Failed, RunState::Errored, RunState::Cancelled];
        Events {
            waits: Histogram::new(WAITS),
            warm_hits: Counter::default(),
            verdicts: verdicts.map(|verdict| (verdict, Counter::default())),
        }
    }
}

impl Events {
    pub(super) fn granted(&self, waited: Duration, warm_hit: bool) {
        self.waits.observe(waited.as_secs_f64());
        self.warm_hits.inc_by(warm_hit.into());
    }

    pub fn finished(&self, state: RunState) {
        self.verdicts.iter().filter(|(verdict, _)| *verdict == state).for_each(|(_, count)| _ = count.inc());
    }
}

#[derive(FromRow)]
pub struct Backlog {
    pub waiting_leases: i64,
    pub oldest_lease: Option<Moment>,
    pub queued_runs: i64,
    pub running_runs: i64,
    pub waiting_messages: i64,
    pub failed_messages: i64,
    pub oldest_message: Option<Moment>,
}

impl Store {
    pub fn events(&self) -> &Events {
        &self.meter.events
    }

    /// Each part has an index, so history costs it nothing.
    pub async fn backlog(&self) -> Result<Backlog> {
        let select = query_as(
            "SELECT (SELECT COUNT(*) FROM leases WHERE state = 'waiting') AS waiting_leases,
                 (SELECT MIN(created_at) FROM leases WHERE state = 'waiting') AS oldest_lease,
                 (SELECT COUNT(*) FROM runs WHERE state = 'queued' AND parent IS NULL) AS queued_runs,
                 (SELECT COUNT(*) FROM runs WHERE state = 'running' AND parent IS NULL) AS running_runs,
                 (SELECT COUNT(*) FROM outbox WHERE state = 'waiting') AS waiting_messages,
                 (SELECT COUNT(*) FROM outbox WHERE state = 'failed') AS failed_messages,
                 (SELECT MIN(created_at) FROM outbox WHERE state = 'waiting') AS oldest_message",
        );
        Ok(select.fetch_one(&self.readers).await?)
    }
}
