//! Monitors. Each cell of a job with `monitor` is a runner, whose broken rules become incidents.

mod board;
mod heartbeat;
mod incident;
mod rules;
mod steer;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell};
use tokio::time::Instant;

use super::{Cause, Order, Runs};
use crate::lab::Job;
use crate::store::{Ended, RunFilter};
pub use board::RunnerView;
pub use incident::IncidentView;
pub use steer::{RunnerChange, RunnerWish};

/// How many of a runner's latest runs its rules see.
const MAX_RECENT: u32 = 2000;

/// What is read once for each of a runner's verdicts.
#[derive(Default)]
struct Known {
    recent: OnceCell<Arc<[Ended]>>,
    screenshot: OnceCell<Option<String>>,
}

#[derive(Default)]
pub(super) struct Monitors {
    /// By job and cell. A read that a verdict overtakes fills an entry that is no longer used.
    known: Mutex<HashMap<(String, String), Arc<Known>>>,
    changed: Notify,
    /// When the rules were last checked.
    checked: Mutex<Option<Instant>>,
}

impl Monitors {
    fn of(&self, job: &str, cell: &str) -> Arc<Known> {
        self.known.lock().entry((job.into(), cell.into())).or_default().clone()
    }

    pub fn forget(&self, job: &str, cell: &str) {
        self.known.lock().remove(&(job.into(), cell.into()));
    }
}

impl Runs {
    pub(super) fn watch_monitors(self: &Arc<Self>) {
        self.pool.spawn(self.clone().check_rules_for_ever());
        self.pool.spawn(self.clone().beat_for_ever());
        self.pool.spawn(self.clone().renew_alerts_for_ever());
    }

    /// A job that is broken in the lab starts no runs, which is just what a heartbeat must notice. So its
    /// last run's copy of it stands in.
    async fn monitored_jobs(&self, runners: &incident::Runners) -> Result<Vec<Arc<Job>>> {
        let (roles, mut jobs) = (self.pool.roles(), Vec::new());
        for (name, job) in roles.catalog.jobs() {
            match job {
                Ok(job) => jobs.extend(job.monitor.as_ref().map(|_| job.clone())),
                Err(_) if runners.keys().any(|(job, _)| job == name) => {
                    for last in self.pool.store.runs(RunFilter { job: Some(name), ..RunFilter::default() }, 1).await? {
                        jobs.extend(Order::of(&last)?.job.map(Arc::new));
                    }
                }
                Err(_) => {}
            }
        }
        Ok(jobs)
    }

    /// The last to end first. A request's runs say nothing about what is monitored.
    async fn recent(&self, known: &Known, job: &str, cell: &str) -> Result<Arc<[Ended]>> {
        let read = || async {
            let mut recent = self.pool.store.ended_runs(job, cell, MAX_RECENT).await?;
            let cause = |run: &Ended| serde_json::from_str::<Cause>(run.cause.as_deref()?).ok();
            recent.retain(|run| cause(run).is_none_or(|cause| !cause.is_proposed()));
            recent.sort_by_key(|run| std::cmp::Reverse(run.finished_at));
            anyhow::Ok(recent.into())
        };
        known.recent.get_or_try_init(read).await.cloned()
    }
}
