//! Schedules. The observed value is the next due time, so however long the server was down, each
//! schedule makes up for it with one run.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tracing::warn;

use super::{Cause, Event, Observation, Runs};
use crate::lab::Schedule;
use crate::moment::Moment;

const PREFIX: &str = "schedule ";
/// The clock may be set, or the host suspended, during a sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// An edited schedule has another key, and so starts afresh.
fn key(schedule: &Schedule) -> String {
    format!("{PREFIX}{} {}", schedule.zone, schedule.cron)
}

impl Runs {
    pub(super) async fn follow_schedules(self: Arc<Self>) {
        let mut lab = self.pool.lab_changes();
        loop {
            let pause = self.start_due().await.unwrap_or_else(|error| {
                warn!("cannot follow the schedules: {error:#}");
                Duration::from_secs(5)
            });
            _ = tokio::time::timeout(pause, lab.changed()).await;
        }
    }

    /// Returns how long nothing more is due.
    async fn start_due(self: &Arc<Self>) -> Result<Duration> {
        let (store, roles, now) = (&self.pool.store, self.pool.roles(), Moment::now());
        let stored = store.all_observed(PREFIX).await?.into_iter();
        let mut stored: HashMap<_, _> = stored.map(|(job, key, value)| ((job, key), value)).collect();
        let mut soonest = now + LONGEST_SLEEP;
        for job in roles.catalog.jobs().values().flatten() {
            for schedule in &job.on.schedule {
                let key = key(schedule);
                let from = stored.remove(&(job.name.clone(), key.clone()));
                let due = from.as_deref().map(str::parse::<Moment>).transpose()?;
                let next = due.filter(|&due| due > now).or_else(|| schedule.after(now));
                soonest = next.map_or(soonest, |next| next.min(soonest));
                if next != due {
                    // Or a schedule that is faster than its runs would fill the queue without end.
                    // A monitor's cells are held back one by one.
                    let waiting = job.monitor.is_none() && store.is_queued(&job.name, &key).await?;
                    let cause = due.filter(|_| !waiting).map(|due| Cause {
                        event: Event::Schedule,
                        due: Some(due),
                        ..Cause::default()
                    });
                    let to = next.map(|next| next.to_string());
                    self.observe(job, vec![Observation { key, from, to, cause, ..Observation::default() }]).await?;
                }
            }
        }
        let unwatched: Vec<_> = stored.into_iter().map(|((job, key), value)| (job, key, value)).collect();
        self.forget_observed(unwatched).await?;
        Ok(soonest.since(Moment::now()))
    }
}
