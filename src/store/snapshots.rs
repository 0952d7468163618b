//! Snapshots: each attempt to make a role version serve on a provider.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as, query_scalar};

use super::columns::{Flag, text};
use super::{Bench, BenchState, Store};
use crate::ids::{BenchId, SnapshotId};
use crate::moment::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SnapshotState {
    Building,
    /// Built; it serves once its first bench is ready.
    Trial,
    Serving,
    /// Kept to show the error and to time the next attempt.
    Failed,
    Retired,
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub role: String,
    pub version: String,
    pub lab_commit: String,
    pub provider: String,
    /// All of the provider that the frozen machine depends on.
    pub fingerprint: String,
    #[sqlx(try_from = "i64")]
    pub cpus: u32,
    #[sqlx(try_from = "i64")]
    pub memory: u64,
    pub state: SnapshotState,
    /// Serves only until a rebuild replaces it.
    #[sqlx(try_from = "Flag")]
    pub stale: bool,
    /// The provider's description of what benches are made from, as JSON.
    pub origin: Option<String>,
    pub error: Option<String>,
    /// In a row: of builds until it serves, of clones afterwards.
    #[sqlx(try_from = "i64")]
    pub failures: u32,
    pub retry_at: Moment,
    pub created_at: Moment,
    /// If it is built on a layer: when that layer's first recipe was applied.
    pub applied_at: Option<Moment>,
}

impl Snapshot {
    /// Whether `rebuild`, `rebuild_every` or damage calls for applying its recipes anew.
    pub fn is_outworn(&self, rebuild_every: Option<Duration>, now: Moment) -> bool {
        self.stale || rebuild_every.is_some_and(|every| self.applied_at.unwrap_or(self.created_at) + every <= now)
    }
}

macro_rules! select_snapshots {
    ($rest:literal) => {
        concat!(
            "SELECT id, role, version, lab_commit, provider, fingerprint, cpus, memory, state, stale, origin, error, ",
            "failures, retry_at, created_at, applied_at FROM snapshots ",
            $rest
        )
    };
}

impl Store {
    /// All benches, and the snapshots that are not retired or that a bench pins; both oldest first,
    /// and as of one moment.
    pub async fn machines(&self) -> Result<(Vec<Snapshot>, Vec<Bench>)> {
        let live = select_snapshots!(
            "WHERE id IN (SELECT id FROM snapshots WHERE state IN ('building', 'trial', 'serving', 'failed')
             UNION SELECT snapshot FROM benches) ORDER BY created_at"
        );
        let mut tx = self.readers.begin().await?;
        let snapshots = query_as(live).fetch_all(&mut *tx).await?;
        let benches = query_as("SELECT * FROM benches ORDER BY created_at").fetch_all(&mut *tx).await?;
        tx.commit().await?;
        Ok((snapshots, benches))
    }

    pub async fn snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        Ok(query_as(select_snapshots!("WHERE id = $1")).bind(id).fetch_one(&self.readers).await?)
    }

    pub async fn serving_snapshot(&self, role: &str, provider: &str) -> Result<Option<Snapshot>> {
        let select = query_as(select_snapshots!("WHERE state = 'serving' AND role = $1 AND provider = $2"));
        Ok(select.bind(role).bind(provider).fetch_optional(&self.readers).await?)
    }

    pub async fn packages(&self, id: SnapshotId) -> Result<Option<String>> {
        Ok(query_scalar("SELECT packages FROM snapshots WHERE id = $1").bind(id).fetch_one(&self.readers).await?)
    }

    /// Records the intent to build, together with the bench that builds.
    pub async fn begin_snapshot(&self, snapshot: &Snapshot, builder: BenchId) -> Result<()> {
        let mut tx = self.begin().await?;
        query(
            "INSERT INTO snapshots (id, role, version, lab_commit, provider, fingerprint, cpus, memory, state, failures, created_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, 'building', $9, $10)",
        )
        .bind(snapshot.id)
        .bind(&snapshot.role)
        .bind(&snapshot.version)
        .bind(&snapshot.lab_commit)
        .bind(&snapshot.provider)
        .bind(&snapshot.fingerprint)
        .bind(i64::from(snapshot.cpus))
        .bind(i64::try_from(snapshot.memory)?)
        .bind(i64::from(snapshot.failures))
        .bind(snapshot.created_at)
        .execute(&mut *tx)
        .await?;
        super::benches::insert(&mut tx, builder, snapshot.id, BenchState::Building).await?;
        Ok(tx.commit().await?)
    }

    pub async fn set_origin(&self, id: SnapshotId, origin: &str) -> Result<()> {
        query("UPDATE snapshots SET origin = $2 WHERE id = $1").bind(id).bind(origin).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn set_packages(&self, id: SnapshotId, packages: &str) -> Result<()> {
        query("UPDATE snapshots SET packages = $2 WHERE id = $1")
            .bind(id)
            .bind(text(packages))
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn begin_trial(&self, id: SnapshotId) -> Result<()> {
        query("UPDATE snapshots SET state = 'trial' WHERE id = $1 AND state = 'building'")
            .bind(id)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// A bench is ready: it becomes warm. If it was a trial, its snapshot takes over in the same
    /// write, so there is no moment with neither version warm and none with both on offer.
    pub async fn bench_ready(&self, bench: BenchId, snapshot: &Snapshot) -> Result<()> {
        let mut tx = self.begin().await?;
        let warmed = query("UPDATE benches SET state = 'warm', warm_at = $2 WHERE id = $1 AND state = 'starting'")
            .bind(bench)
            .bind(Moment::now())
            .execute(&mut *tx)
            .await?;
        if warmed.rows_affected() == 1 {
            query(
                "UPDATE snapshots SET state = 'retired' WHERE role = $2 AND provider = $3 AND state IN ('serving', 'failed')
                 AND EXISTS (SELECT 1 FROM snapshots WHERE id = $1 AND state = 'trial')",
            )
            .bind(snapshot.id)
            .bind(&snapshot.role)
            .bind(&snapshot.provider)
            .execute(&mut *tx)
            .await?;
            query(
                "UPDATE snapshots SET state = 'serving', failures = 0, retry_at = 0, error = NULL
                 WHERE id = $1 AND (state = 'trial' OR state = 'serving' AND failures > 0)",
            )
            .bind(snapshot.id)
            .execute(&mut *tx)
            .await?;
        }
        Ok(tx.commit().await?)
    }

    /// A build or a bench failed. A snapshot that already serves goes on serving; any other has
    /// failed, and replaces the attempt before it.
    pub async fn snapshot_failed(&self, snapshot: &Snapshot, error: &str, retry_at: Moment, stale: bool) -> Result<()> {
        let mut tx = self.begin().await?;
        query(
            "UPDATE snapshots SET state = 'retired' WHERE role = $2 AND provider = $3 AND state = 'failed'
             AND EXISTS (SELECT 1 FROM snapshots WHERE id = $1 AND state IN ('building', 'trial'))",
        )
        .bind(snapshot.id)
        .bind(&snapshot.role)
        .bind(&snapshot.provider)
        .execute(&mut *tx)
        .await?;
        query(
            "UPDATE snapshots SET state = CASE state WHEN 'serving' THEN 'serving' ELSE 'failed' END,
                 failures = $2, error = $3, retry_at = $4, stale = stale | $5
             WHERE id = $1 AND state IN ('building', 'trial', 'serving')",
        )
        .bind(snapshot.id)
        .bind(i64::from(snapshot.failures + 1))
        .bind(text(error))
        .bind(retry_at)
        .bind(Flag(stale))
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    /// Only from state `from`: a trial that has passed meanwhile is what serves now.
    pub async fn retire_snapshot(&self, id: SnapshotId, from: SnapshotState) -> Result<()> {
        query("UPDATE snapshots SET state = 'retired' WHERE id = $1 AND state = $2")
            .bind(id)
            .bind(from)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Makes a role's snapshots due for a new build at once. One that is being built on a layer is no such build.
    pub async fn mark_stale(&self, role: &str) -> Result<()> {
        query(
            "UPDATE snapshots SET stale = 1, retry_at = 0 WHERE role = $1
             AND (state IN ('serving', 'failed') OR state IN ('building', 'trial') AND applied_at IS NOT NULL)",
        )
        .bind(role)
        .execute(&self.writer)
        .await?;
        Ok(())
    }
}
