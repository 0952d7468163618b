//! What `benchyard jobs` shows.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Runs;
use super::notify::verdicts::unknown_destinations;
use crate::ids::RunId;
use crate::lab::{Events, Job, Parameter};
use crate::moment::Moment;
use crate::settings::Settings;
use crate::store::RunState;

#[derive(Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct JobStatus {
    pub name: String,
    pub description: String,
    /// What starts it, in words.
    pub on: Vec<String>,
    pub parameters: BTreeMap<String, Parameter>,
    /// How many runs each start makes; 0 while the job is broken in the lab.
    pub cells: usize,
    /// Mistakes in its file, and what the server's settings lack for it.
    pub problems: Vec<String>,
    /// Why the last look failed or found nothing to watch, by what is watched.
    pub watch_errors: BTreeMap<String, String>,
    pub next_due: Option<Moment>,
    /// The user who paused it.
    pub paused_by: Option<String>,
    pub last_run: Option<LastRun>,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct LastRun {
    pub id: RunId,
    pub state: RunState,
    pub created_at: Moment,
}

fn in_words(Events { push, package, schedule, after }: &Events) -> Vec<String> {
    let pushes = push.iter().map(|push| format!("push to {}", push.repo));
    pushes
        .chain(package.iter().map(|watch| format!("package {}", watch.names.join(" "))))
        .chain(schedule.iter().map(|schedule| format!("{} {}", schedule.cron, schedule.zone)))
        .chain(after.iter().map(|after| format!("after {}", after.job)))
        .collect()
}

/// The secrets and destinations that a job names and can't have.
pub fn lacking_settings(settings: &Settings, job: &Job) -> Vec<String> {
    let secrets = job.secrets.iter().filter_map(|name| settings.secret_for_job(&job.name, name).err());
    secrets.map(|error| format!("{error:#}")).chain(unknown_destinations(settings, job)).collect()
}

impl Runs {
    fn status_of(&self, job: &Job) -> JobStatus {
        let failed_looks = self.watch_errors.lock().get(&job.name).cloned().unwrap_or_default();
        JobStatus {
            description: job.description.clone(),
            on: in_words(&job.on),
            parameters: job.parameters.clone(),
            cells: job.matrix.iter().map(|(_, values)| values.len()).product(),
            problems: lacking_settings(&self.pool.settings, job).into_iter().chain(self.bug_problem(job)).collect(),
            watch_errors: self.unmatched_filters(job).into_iter().chain(failed_looks).collect(),
            next_due: job.on.schedule.iter().filter_map(|schedule| schedule.after(Moment::now())).min(),
            ..JobStatus::default()
        }
    }

    /// One job of the lab or all, broken ones too.
    pub async fn job_statuses(&self, only: Option<&str>) -> Result<Vec<JobStatus>> {
        let (roles, mut pauses, mut all) = (self.pool.roles(), self.pool.store.pauses().await?, Vec::new());
        let jobs: Vec<_> = match only {
            Some(name) => roles.catalog.jobs().get_key_value(name).into_iter().collect(),
            None => roles.catalog.jobs().iter().collect(),
        };
        let names: Vec<_> = jobs.iter().map(|(name, _)| name.as_str()).collect();
        let mut last_runs = self.pool.store.last_runs(&names).await?;
        for (name, job) in jobs {
            let status = match job {
                Ok(job) => self.status_of(job),
                Err(problems) => {
                    JobStatus { problems: problems.iter().map(ToString::to_string).collect(), ..JobStatus::default() }
                }
            };
            let last_run = last_runs.remove(name).map(|(id, state, created_at)| LastRun { id, state, created_at });
            let paused_by = pauses.remove(name);
            let next_due = status.next_due.filter(|_| paused_by.is_none());
            all.push(JobStatus { name: name.clone(), last_run, next_due, paused_by, ..status });
        }
        Ok(all)
    }
}
