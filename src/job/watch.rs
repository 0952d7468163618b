//! What the watchers share: the lab's jobs, and a place to say what went wrong.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use tracing::warn;

use super::Runs;
use crate::lab::Job;
use crate::pool::Refusal;
use crate::yaml::did_you_mean;

/// By job, then by what is watched.
pub(super) type WatchErrors = BTreeMap<String, BTreeMap<String, String>>;

impl Runs {
    /// Starts what watches for events. Each ends with the server.
    pub(super) fn watch(self: &Arc<Self>) {
        self.pool.spawn(self.clone().follow_commits());
        self.pool.spawn(self.clone().follow_packages());
        self.pool.spawn(self.clone().follow_schedules());
        self.pool.spawn(self.clone().forget_old_errors());
    }

    /// Nobody would clear the error of something that is no longer watched.
    async fn forget_old_errors(self: Arc<Self>) {
        let events = || -> BTreeMap<_, _> {
            self.jobs().iter().map(|job| (job.name.clone(), serde_json::json!(job.on).to_string())).collect()
        };
        let (mut lab, mut before) = (self.pool.lab_changes(), events());
        while lab.changed().await.is_ok() {
            let now = events();
            self.watch_errors.lock().retain(|job, _| now.get(job) == before.get(job));
            before = now;
        }
    }

    /// Takes jobs, keys and values. Watching them again then begins with a first look. A broken job
    /// keeps its values, and catches up once it is mended.
    pub(super) async fn forget_observed(
        &self,
        stored: impl IntoIterator<Item = (String, String, String)>,
    ) -> Result<()> {
        let (store, roles) = (&self.pool.store, self.pool.roles());
        for (job, key, value) in stored {
            if roles.catalog.jobs().get(&job).is_none_or(Result::is_ok) {
                let mut tx = store.begin().await?;
                store.swap_observed(&mut tx, (&job, &key), Some(&value), None).await?;
                tx.commit().await?;
            }
        }
        Ok(())
    }

    /// The valid jobs at the lab's head.
    pub fn jobs(&self) -> Vec<Arc<Job>> {
        self.pool.roles().catalog.jobs().values().flatten().cloned().collect()
    }

    pub fn job(&self, name: &str) -> Result<Arc<Job>> {
        let roles = self.pool.roles();
        let jobs = roles.catalog.jobs();
        match jobs.get(name) {
            Some(Ok(job)) => Ok(job.clone()),
            Some(Err(problems)) => {
                let lines: String = problems.iter().take(10).map(|problem| format!("\n  {problem}")).collect();
                Err(anyhow!(Refusal::Invalid(format!("job {name} is broken in the lab:{lines}"))))
            }
            None => {
                let near = Some(did_you_mean(name, jobs.keys().map(String::as_str))).filter(|near| !near.is_empty());
                let mend = near.unwrap_or("; the server reads what is committed, and `benchyard jobs` lists it".into());
                Err(anyhow!(Refusal::NotFound(format!("the lab has no job `{name}`{mend}"))))
            }
        }
    }

    /// A broken job will do.
    pub fn require_job(&self, name: &str) -> Result<()> {
        if self.pool.roles().catalog.jobs().contains_key(name) { Ok(()) } else { self.job(name).map(drop) }
    }

    /// Records how the last look at `what`, such as a URL, went. `benchyard jobs` shows a failure
    /// until a look succeeds or the job's `on` changes.
    pub fn watched(&self, job: &str, what: &str, error: Option<&anyhow::Error>) {
        let mut errors = self.watch_errors.lock();
        match error.map(|error| format!("{error:#}")) {
            Some(error) => {
                if errors.entry(job.into()).or_default().insert(what.into(), error.clone()).as_ref() != Some(&error) {
                    warn!(job, "cannot watch {what}: {error}");
                }
            }
            None => _ = errors.get_mut(job).map(|errors| errors.remove(what)),
        }
    }
}
