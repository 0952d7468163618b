//! What only jobs' runs need: they are queued without a lease, and may be held or superseded.

use anyhow::Result;
use sqlx::{query, query_as, query_scalar};

use super::columns::{Flag, text};
use super::stock::TermsOf;
use super::{NewLease, Run, Store, Transaction, leases};
use crate::ids::RunId;
use crate::moment::Moment;

impl Store {
    /// Marks a lane's unfinished runs, so that they are cancelled even if the server dies now.
    pub async fn supersede(&self, tx: &mut Transaction, job: &str, lane: &str, why: &str) -> Result<Vec<RunId>> {
        let mark = "UPDATE runs SET cancelled = $3 WHERE job = $1 AND lane = $2 AND state IN ('queued', 'running')
            AND cancelled IS NULL RETURNING id";
        Ok(query_scalar(mark).bind(job).bind(lane).bind(text(why)).fetch_all(&mut **tx).await?)
    }

    /// Whether a run of this lane has yet to start.
    pub async fn is_queued(&self, job: &str, lane: &str) -> Result<bool> {
        let queued = query("SELECT 1 FROM runs WHERE state = 'queued' AND job = $1 AND lane = $2 LIMIT 1");
        Ok(queued.bind(job).bind(lane).fetch_optional(&self.readers).await?.is_some())
    }

    /// Oldest first.
    pub async fn unfinished_runs_of(&self, job: &str) -> Result<Vec<Run>> {
        let select = query_as::<_, Run>("SELECT * FROM runs WHERE state IN ('queued', 'running') AND job = $1");
        let mut runs = select.bind(job).fetch_all(&self.readers).await?;
        // Not in SQL, which would go by an index of all the job's runs.
        runs.sort_by_key(|run| run.created_at);
        Ok(runs)
    }

    /// How many of a batch's runs have a verdict, when the last had, and when the last errored.
    pub async fn judged_in_batch(&self, batch: RunId) -> Result<(i64, Option<Moment>, Option<Moment>)> {
        let select = query_as(
            "SELECT COUNT(*), MAX(finished_at), MAX(CASE WHEN state = 'errored' THEN finished_at END) FROM runs
             WHERE batch = $1 AND state IN ('passed', 'failed', 'errored')",
        );
        Ok(select.bind(batch).fetch_one(&self.readers).await?)
    }

    /// Lets a batch's runs go, and returns those that were held.
    pub async fn approve(&self, tx: &mut Transaction, batch: RunId) -> Result<Vec<Run>> {
        let approve = "UPDATE runs SET held = 0 WHERE batch = $1 AND held = 1 AND state = 'queued' RETURNING *";
        Ok(query_as(approve).bind(batch).fetch_all(&mut **tx).await?)
    }

    /// Replaces the cause of all of a batch's runs that still have this run's.
    pub async fn pin_cause(&self, run: &Run, cause: &str) -> Result<()> {
        let pin = query("UPDATE runs SET cause = $3 WHERE batch = $1 AND cause = $2");
        pin.bind(run.batch).bind(&run.cause).bind(cause).execute(&self.writer).await?;
        Ok(())
    }

    /// Gives a run its lease, unless `limit` of its job's runs have one or come first.
    pub async fn admit(&self, run: &Run, limit: Option<u32>, lease: &NewLease, terms: TermsOf<'_>) -> Result<bool> {
        let mut tx = self.begin().await?;
        if !has_turn(&mut tx, run, limit).await? {
            return Ok(false);
        }
        self.open_within(&mut tx, lease, terms).await?;
        query("UPDATE runs SET lease = $2 WHERE id = $1").bind(run.id).bind(lease.id).execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// How many of its job's runs have a lease or come first.
    pub async fn runs_ahead(&self, run: &Run) -> Result<i64> {
        ahead(&self.readers, run).await
    }

    /// Gives up a run's lease, so that it starts over with `progress`.
    pub async fn retry_run(&self, run: &Run, progress: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        if let Some(lease) = run.lease {
            leases::release(&mut tx, lease).await?;
        }
        let retry = query("UPDATE runs SET lease = NULL, bench = NULL, snapshot = NULL, progress = $2 WHERE id = $1");
        retry.bind(run.id).bind(progress).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// The runs that one event started, with their re-runs, oldest first.
    pub async fn batch(&self, tx: &mut Transaction, batch: RunId) -> Result<Vec<Run>> {
        Ok(query_as("SELECT * FROM runs WHERE batch = $1 ORDER BY created_at").bind(batch).fetch_all(&mut **tx).await?)
    }
}

pub(super) async fn has_turn(tx: &mut Transaction, run: &Run, limit: Option<u32>) -> Result<bool> {
    let Some(limit) = limit else { return Ok(true) };
    Ok(ahead(&mut **tx, run).await? < limit.into())
}

/// Repeats come after all other runs.
async fn ahead(from: impl sqlx::Executor<'_, Database = sqlx::Any>, run: &Run) -> Result<i64> {
    let count = query_scalar(
        "SELECT COUNT(*) FROM runs WHERE state IN ('queued', 'running') AND job = $1 AND id <> $2 AND held = 0
         AND (lease IS NOT NULL OR state = 'running'
             OR ((CASE WHEN repeat_of IS NULL THEN 0 ELSE 1 END, created_at) < ($5, $3) AND $4 = 'queued'))",
    );
    let count = count.bind(&run.job).bind(run.id).bind(run.created_at).bind(run.state);
    Ok(count.bind(Flag(run.repeat_of.is_some())).fetch_one(from).await?)
}
