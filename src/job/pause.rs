//! Pausing. A paused job goes on watching, and keeps the newest event of each lane for later.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::Runs;
use super::queue::{Effects, Trigger, to_the_end};
use crate::pool::Refusal;
use crate::store::Transaction;

impl Runs {
    /// `None` resumes. Doing either twice is no error.
    pub async fn pause(self: &Arc<Self>, job: &str, by: Option<&str>) -> Result<()> {
        let Some(user) = by else { return self.resume(job).await };
        // A broken job may be paused too, so that it doesn't start as soon as it is mended.
        self.require_job(job)?;
        self.pool.store.pause(job, user).await
    }

    async fn resume(self: &Arc<Self>, name: &str) -> Result<()> {
        let (runs, job) = (self.clone(), self.job(name)?);
        to_the_end(async move {
            let store = &runs.pool.store;
            let (mut tx, mut effects) = (store.begin().await?, Effects::default());
            let watched = store.observed(&job.name, "").await?;
            for event in store.resume(&mut tx, &job.name).await? {
                let trigger: Trigger = serde_json::from_str(&event)?;
                // The ref may be gone by now, or the job edited.
                let still_counts = match trigger.cause.as_ref().and_then(|cause| cause.after.as_ref()) {
                    Some(upstream) => job.follows(&upstream.job, upstream.pull_request),
                    None => watched.contains_key(&trigger.lane),
                };
                if still_counts {
                    runs.trigger(&mut tx, &job, trigger, &mut effects).await?;
                }
            }
            runs.commit(tx, effects).await.map(drop)
        })
        .await
    }

    pub(super) async fn refuse_if_paused(&self, tx: &mut Transaction, job: &str) -> Result<()> {
        let Some(user) = self.pool.store.paused_by(tx, job).await? else { return Ok(()) };
        bail!(Refusal::Conflict(format!("job {job} was paused by {user}; `benchyard pause {job} --undo` resumes it")))
    }

    /// Or a new job of the same name would begin paused.
    pub(super) async fn forget_removed_pauses(&self) -> Result<()> {
        let store = &self.pool.store;
        for job in store.pauses().await?.keys().filter(|job| !self.pool.roles().catalog.jobs().contains_key(*job)) {
            let mut tx = store.begin().await?;
            store.resume(&mut tx, job).await?;
            tx.commit().await?;
        }
        Ok(())
    }
}
