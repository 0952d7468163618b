//! Runs. What they asked for and what came of them is JSON that `job` defines.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::columns::Flag;
use super::stock::TermsOf;
use super::{NewLease, Store, TestPack, Transaction, leases};
use crate::ids::{BenchId, LeaseId, RunId, SnapshotId};
use crate::moment::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum)]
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
    /// The job's matrix cell, in words.
    pub cell: String,
    /// The first of the runs that one event started.
    pub batch: RunId,
    /// The run that this is a shard of. A shard has no `job`, so that nothing of a job's counts it.
    pub parent: Option<RunId>,
    /// The run whose reliability this measures. Nobody hears of its verdict, and lists leave it out.
    pub repeat_of: Option<RunId>,
    pub cause: Option<String>,
    /// The observed key that started it.
    pub lane: Option<String>,
    /// It waits for approval.
    #[sqlx(try_from = "Flag")]
    pub held: bool,
    /// Why it is to be cancelled.
    pub cancelled: Option<String>,
    /// `None` while a job's run waits for its turn. A sharded run has its first shard's.
    pub lease: Option<LeaseId>,
    #[sqlx(try_from = "i64")]
    pub slot: usize,
    /// What it started on; a reset gives the slot another.
    pub bench: Option<BenchId>,
    pub snapshot: Option<SnapshotId>,
    pub state: RunState,
    pub request: String,
    pub progress: Option<String>,
    pub summary: Option<String>,
    pub created_at: Moment,
    pub started_at: Option<Moment>,
    pub finished_at: Option<Moment>,
}

impl Run {
    pub fn new(slot: usize, request: String) -> Run {
        let id = RunId::random();
        Run {
            id,
            job: None,
            cell: String::new(),
            batch: id,
            parent: None,
            repeat_of: None,
            cause: None,
            lane: None,
            held: false,
            cancelled: None,
            lease: None,
            slot,
            bench: None,
            snapshot: None,
            state: RunState::Queued,
            request,
            progress: None,
            summary: None,
            created_at: Moment::now(),
            started_at: None,
            finished_at: None,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct RunFilter<'a> {
    pub job: Option<&'a str>,
    pub state: Option<RunState>,
    /// The last run of the page before.
    pub before: Option<RunId>,
    pub repeats: Repeats,
}

#[derive(Clone, Copy, Default)]
pub enum Repeats {
    #[default]
    Without,
    With,
    Of(RunId),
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
            self.open_within(&mut tx, lease, terms).await?;
        }
        self.insert_run(&mut tx, run).await?;
        Ok(tx.commit().await?)
    }

    pub async fn insert_run(&self, tx: &mut Transaction, run: &Run) -> Result<()> {
        query(
            "INSERT INTO runs (id, job, cell, batch, cause, lane, held, lease, slot, state, request, created_at, parent, repeat_of)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, 'queued', $10, $11, $12, $13)",
        )
        .bind(run.id)
        .bind(&run.job)
        .bind(&run.cell)
        .bind(run.batch)
        .bind(&run.cause)
        .bind(&run.lane)
        .bind(Flag(run.held))
        .bind(run.lease)
        .bind(i64::try_from(run.slot)?)
        .bind(&run.request)
        .bind(run.created_at)
        .bind(run.parent)
        .bind(run.repeat_of)
        .execute(&mut **tx)
        .await?;
        Ok(())
    }

    /// Records that a step begins, and with the first that the run does.
    pub async fn advance_run(
        &self,
        tx: &mut Transaction,
        id: RunId,
        on: (BenchId, SnapshotId),
        progress: &str,
    ) -> Result<Run> {
        let advance = query_as(
            "UPDATE runs SET state = 'running', progress = $2, started_at = COALESCE(started_at, $3), bench = $4, snapshot = $5
             WHERE id = $1 AND state IN ('queued', 'running') RETURNING *",
        );
        let advanced =
            advance.bind(id).bind(progress).bind(Moment::now()).bind(on.0).bind(on.1).fetch_all(&mut **tx).await?;
        advanced.into_iter().next().context("the run is over")
    }

    /// Stores the verdict and the tests, and settles the lease. `summary` is told whether the bench
    /// was kept. `None` if the run was over already; `tx` must then be dropped.
    pub async fn finish_run(
        &self,
        tx: &mut Transaction,
        id: RunId,
        state: RunState,
        fate: LeaseFate,
        tests: &TestPack,
        summary: impl FnOnce(bool) -> Result<String>,
    ) -> Result<Option<Run>> {
        let lease: Option<LeaseId> =
            query_scalar("SELECT lease FROM runs WHERE id = $1").bind(id).fetch_one(&mut **tx).await?;
        let kept = match (lease, fate) {
            (Some(lease), LeaseFate::Kept { until, cap }) => leases::keep(tx, lease, until, cap).await?,
            _ => false,
        };
        if let Some(lease) = lease.filter(|_| !kept && !matches!(fate, LeaseFate::Stays)) {
            leases::release(tx, lease).await?;
        }
        let mut finished = query_as(
            "UPDATE runs SET state = $2, summary = $3, finished_at = $4, progress = NULL
             WHERE id = $1 AND state IN ('queued', 'running') RETURNING *",
        )
        .bind(id)
        .bind(state)
        .bind(summary(kept)?)
        .bind(Moment::now())
        .fetch_all(&mut **tx)
        .await?;
        if !finished.is_empty() {
            self.insert_tests(tx, id, tests).await?;
        }
        Ok(finished.pop())
    }

    pub async fn run(&self, id: RunId) -> Result<Option<Run>> {
        Ok(query_as("SELECT * FROM runs WHERE id = $1").bind(id).fetch_optional(&self.readers).await?)
    }

    /// Newest first, and without shards.
    pub async fn runs(&self, filter: RunFilter<'_>, limit: u32) -> Result<Vec<Run>> {
        // Spelt out for each case, so that each has an index.
        let job = if filter.job.is_some() { "job = $4" } else { "$4 = ''" };
        let state = if filter.state.is_some() { "state = $5" } else { "$5 IS NULL" };
        let (repeats, original) = match filter.repeats {
            Repeats::Without => ("repeat_of IS NULL AND $6 IS NULL", None),
            Repeats::With => ("$6 IS NULL", None),
            Repeats::Of(original) => ("repeat_of = $6", Some(original)),
        };
        let last = "COALESCE((SELECT created_at FROM runs WHERE id = $1), $2)";
        let select = query_as(AssertSqlSafe(format!(
            "SELECT * FROM runs WHERE created_at <= {last} AND (created_at < {last} OR id < $1)
             AND {job} AND {state} AND {repeats} AND parent IS NULL ORDER BY created_at DESC, id DESC LIMIT $3"
        )));
        let select = select.bind(filter.before).bind(i64::MAX).bind(i64::from(limit));
        let select = select.bind(filter.job.unwrap_or_default()).bind(filter.state);
        Ok(select.bind(original).fetch_all(&self.readers).await?)
    }

    /// The latest runs of the same job and cell that were queued before this one.
    pub async fn runs_before(&self, run: &Run, limit: u32) -> Result<Vec<Run>> {
        let job = if run.job.is_some() { "job = $4" } else { "job IS NULL AND $4 IS NULL" };
        let select = query_as(AssertSqlSafe(format!(
            "SELECT * FROM runs WHERE {job} AND cell = $1 AND created_at < $2 AND parent IS NULL AND repeat_of IS NULL
             ORDER BY created_at DESC LIMIT $3"
        )));
        let select = select.bind(&run.cell).bind(run.created_at).bind(i64::from(limit)).bind(&run.job);
        Ok(select.fetch_all(&self.readers).await?)
    }

    pub async fn unfinished_run_ids(&self) -> Result<Vec<RunId>> {
        Ok(query_scalar("SELECT id FROM runs WHERE state IN ('queued', 'running')").fetch_all(&self.readers).await?)
    }

    pub async fn unfinished_runs(&self) -> Result<Vec<Run>> {
        Ok(query_as("SELECT * FROM runs WHERE state IN ('queued', 'running')").fetch_all(&self.readers).await?)
    }
}
