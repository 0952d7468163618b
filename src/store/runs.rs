//! Runs. What they asked for and what came of them is JSON that `job` defines.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as};

use super::hand_over::TermsOf;
use super::{NewLease, Store, StoredTest, leases, test_results};
use crate::ids::{BenchId, LeaseId, RunId, SnapshotId};
use crate::moment::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum RunState {
    Queued,
    Running,
    Passed,
    Failed,
    Errored,
    Cancelled,
}

impl RunState {
    pub fn is_final(self) -> bool {
        !matches!(self, RunState::Queued | RunState::Running)
    }
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Run {
    pub id: RunId,
    pub job: Option<String>,
    pub lease: LeaseId,
    #[sqlx(try_from = "i64")]
    pub slot: usize,
    /// What it started on; a reset gives the slot another.
    pub bench: Option<BenchId>,
    pub snapshot: Option<SnapshotId>,
    pub state: RunState,
    pub request: String,
    pub stale_files: Option<String>,
    pub summary: Option<String>,
    pub created_at: Moment,
    pub started_at: Option<Moment>,
    pub finished_at: Option<Moment>,
}

/// What becomes of a run's lease when the run ends.
#[derive(Clone, Copy)]
pub enum LeaseFate {
    /// It is not the run's own.
    Stays,
    Released,
    /// Or released, if `cap` leases are kept already.
    Kept {
        until: Moment,
        cap: u32,
    },
}

impl Store {
    /// Queues a run, with a lease of its own if `lease` is given.
    pub async fn open_run(&self, run: &Run, lease: Option<&NewLease>, terms: TermsOf<'_>) -> Result<()> {
        let mut tx = self.begin().await?;
        if let Some(lease) = lease {
            leases::open(&mut tx, lease, terms).await?;
        }
        query("INSERT INTO runs (id, lease, slot, state, request, created_at) VALUES ($1, $2, $3, 'queued', $4, $5)")
            .bind(run.id)
            .bind(run.lease)
            .bind(i64::try_from(run.slot)?)
            .bind(&run.request)
            .bind(run.created_at)
            .execute(&mut *tx)
            .await?;
        Ok(tx.commit().await?)
    }

    pub async fn start_run(&self, id: RunId, on: (BenchId, SnapshotId), stale_files: &str, now: Moment) -> Result<()> {
        let start = query(
            "UPDATE runs SET state = 'running', stale_files = $2, started_at = $3, bench = $4, snapshot = $5 WHERE id = $1 AND state = 'queued'",
        );
        start.bind(id).bind(stale_files).bind(now).bind(on.0).bind(on.1).execute(&self.writer).await?;
        Ok(())
    }

    /// Stores the verdict and the tests, and settles the lease, all or nothing. `summary` is told
    /// whether the bench was kept.
    pub async fn finish_run(
        &self,
        run: &Run,
        state: RunState,
        fate: LeaseFate,
        tests: &[StoredTest],
        summary: impl FnOnce(bool) -> Result<String>,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        let kept = match fate {
            LeaseFate::Kept { until, cap } => leases::keep(&mut tx, run.lease, until, cap).await?,
            LeaseFate::Stays | LeaseFate::Released => false,
        };
        if !kept && !matches!(fate, LeaseFate::Stays) {
            leases::release(&mut tx, run.lease).await?;
        }
        let finished = query(
            "UPDATE runs SET state = $2, summary = $3, finished_at = $4, stale_files = NULL WHERE id = $1 AND state IN ('queued', 'running')",
        )
        .bind(run.id)
        .bind(state)
        .bind(summary(kept)?)
        .bind(Moment::now())
        .execute(&mut *tx)
        .await?;
        if finished.rows_affected() == 1 {
            test_results::insert(&mut tx, run.id, tests).await?;
            tx.commit().await?;
        }
        Ok(())
    }

    pub async fn run(&self, id: RunId) -> Result<Option<Run>> {
        Ok(query_as("SELECT * FROM runs WHERE id = $1").bind(id).fetch_optional(&self.readers).await?)
    }

    /// Newest first, from the one after `before`.
    pub async fn runs(&self, before: Option<RunId>, limit: u32) -> Result<Vec<Run>> {
        let page = "SELECT * FROM runs WHERE created_at < COALESCE((SELECT created_at FROM runs WHERE id = $1), $2) ORDER BY created_at DESC LIMIT $3";
        Ok(query_as(page).bind(before).bind(i64::MAX).bind(i64::from(limit)).fetch_all(&self.readers).await?)
    }

    pub async fn unfinished_runs(&self) -> Result<Vec<Run>> {
        Ok(query_as("SELECT * FROM runs WHERE state IN ('queued', 'running')").fetch_all(&self.readers).await?)
    }
}
