//! Paused jobs, and the events that they have yet to start on. An event is JSON that `job` defines.

use std::collections::BTreeMap;

use anyhow::Result;
use sqlx::{query, query_as, query_scalar};

use super::{Store, Transaction};
use crate::moment::Moment;

impl Store {
    /// Who paused each paused job.
    pub async fn pauses(&self) -> Result<BTreeMap<String, String>> {
        Ok(query_as("SELECT job, paused_by FROM pauses").fetch_all(&self.readers).await?.into_iter().collect())
    }

    pub async fn paused_by(&self, tx: &mut Transaction, job: &str) -> Result<Option<String>> {
        Ok(query_scalar("SELECT paused_by FROM pauses WHERE job = $1").bind(job).fetch_optional(&mut **tx).await?)
    }

    /// Pausing again changes nothing.
    pub async fn pause(&self, job: &str, by: &str) -> Result<()> {
        let pause = query("INSERT INTO pauses (job, paused_by) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        pause.bind(job).bind(by).execute(&self.writer).await?;
        Ok(())
    }

    /// Returns the deferred events, oldest first.
    pub async fn resume(&self, tx: &mut Transaction, job: &str) -> Result<Vec<String>> {
        let select = query_scalar("SELECT event FROM deferred WHERE job = $1 ORDER BY seen_at");
        let events = select.bind(job).fetch_all(&mut **tx).await?;
        for delete in ["DELETE FROM deferred WHERE job = $1", "DELETE FROM pauses WHERE job = $1"] {
            query(delete).bind(job).execute(&mut **tx).await?;
        }
        Ok(events)
    }

    /// Replaces the lane's deferred event, unless that one is newer.
    pub async fn defer(
        &self,
        tx: &mut Transaction,
        (job, lane): (&str, &str),
        event: &str,
        seen_at: Moment,
    ) -> Result<()> {
        let defer = query(
            "INSERT INTO deferred (job, lane, event, seen_at) VALUES ($1, $2, $3, $4) ON CONFLICT (job, lane)
             DO UPDATE SET event = excluded.event, seen_at = excluded.seen_at WHERE excluded.seen_at >= deferred.seen_at",
        );
        defer.bind(job).bind(lane).bind(event).bind(seen_at).execute(&mut **tx).await?;
        Ok(())
    }

    /// Of all jobs.
    pub async fn drop_deferred(&self, lane: &str) -> Result<()> {
        query("DELETE FROM deferred WHERE lane = $1").bind(lane).execute(&self.writer).await?;
        Ok(())
    }
}
