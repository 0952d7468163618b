//! Benches. States only move forward from `leased`, which is what keeps a bench to one lease.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as};

use super::columns::Flag;
use super::{Phase, Store, Transaction};
use crate::ids::{BenchId, SnapshotId};
use crate::moment::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum BenchState {
    /// Applies the recipes, to be frozen. Never leased.
    Building,
    Starting,
    Warm,
    /// Was warm, but its connection was lost. Not handed out until it answers again.
    Unchecked,
    Leased,
    Destroying,
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Bench {
    pub id: BenchId,
    pub snapshot: SnapshotId,
    pub state: BenchState,
    pub phase: Phase,
    /// Gave up its place in the role's `max` for its lease's grace period, and has not got it back.
    #[sqlx(try_from = "Flag")]
    pub parked: bool,
    pub created_at: Moment,
}

impl Bench {
    /// A stopped one has only its files.
    pub fn takes_room(&self) -> bool {
        !matches!(self.phase, Phase::Stopped | Phase::Waiting)
    }
}

/// What is on a provider.
#[derive(Clone, Debug, Default, PartialEq, sqlx::FromRow)]
pub struct Load {
    pub provider: String,
    #[sqlx(try_from = "Flag")]
    pub draining: bool,
    #[sqlx(try_from = "i64")]
    pub benches: u32,
    #[sqlx(try_from = "i64")]
    pub leased: u32,
    /// Those of the leased that are parked, and have stopped.
    #[sqlx(try_from = "i64")]
    pub parked: u32,
    /// Of the benches that [take room](Bench::takes_room).
    pub cpus: i64,
    pub memory: i64,
}

/// Summed by the database, because fetching a row costs ten times as much as counting it.
const LOADS: &str = "SELECT p.name AS provider, p.draining,
        CAST(COALESCE(SUM(b.total), 0) AS BIGINT) AS benches, CAST(COALESCE(SUM(b.leased), 0) AS BIGINT) AS leased,
        CAST(COALESCE(SUM(b.parked), 0) AS BIGINT) AS parked, CAST(COALESCE(SUM(b.cpus), 0) AS BIGINT) AS cpus,
        CAST(COALESCE(SUM(b.memory), 0) AS BIGINT) AS memory
    FROM providers p LEFT JOIN (
        SELECT s.provider, c.total, c.leased, c.parked, c.running * s.cpus AS cpus, c.running * s.memory AS memory FROM (
            SELECT snapshot, COUNT(*) AS total, COUNT(*) FILTER (WHERE state = 'leased') AS leased,
                COUNT(*) FILTER (WHERE parked = 1 AND state = 'leased' AND phase IN ('stopped', 'waiting')) AS parked,
                COUNT(*) FILTER (WHERE phase NOT IN ('stopped', 'waiting')) AS running
            FROM benches GROUP BY snapshot
        ) AS c CROSS JOIN snapshots s WHERE s.id = c.snapshot
    ) AS b ON b.provider = p.name GROUP BY p.name, p.draining";

pub(super) async fn insert(tx: &mut Transaction, id: BenchId, snapshot: SnapshotId, state: BenchState) -> Result<()> {
    let insert = query("INSERT INTO benches (id, snapshot, state, created_at) VALUES ($1, $2, $3, $4)");
    insert.bind(id).bind(snapshot).bind(state).bind(Moment::now()).execute(&mut **tx).await?;
    Ok(())
}

impl Store {
    pub async fn bench(&self, id: BenchId) -> Result<Option<Bench>> {
        Ok(query_as("SELECT * FROM benches WHERE id = $1").bind(id).fetch_optional(&self.readers).await?)
    }

    /// Of each provider that a server has ever had.
    pub async fn loads(&self) -> Result<Vec<Load>> {
        Ok(query_as(LOADS).fetch_all(&self.readers).await?)
    }

    pub async fn begin_bench(&self, id: BenchId, snapshot: SnapshotId) -> Result<()> {
        let mut tx = self.begin().await?;
        insert(&mut tx, id, snapshot, BenchState::Starting).await?;
        Ok(tx.commit().await?)
    }

    /// False if the bench was no longer in state `from`.
    pub async fn move_bench(&self, id: BenchId, from: BenchState, to: BenchState) -> Result<bool> {
        let moved = query("UPDATE benches SET state = $3 WHERE id = $1 AND state = $2")
            .bind(id)
            .bind(from)
            .bind(to)
            .execute(&self.writer)
            .await?;
        Ok(moved.rows_affected() == 1)
    }

    pub async fn forget_bench(&self, id: BenchId) -> Result<()> {
        let mut tx = self.begin().await?;
        let used = query("UPDATE snapshots SET used_at = $2 WHERE id = (SELECT snapshot FROM benches WHERE id = $1)");
        used.bind(id).bind(Moment::now()).execute(&mut *tx).await?;
        query("DELETE FROM benches WHERE id = $1 AND state = 'destroying'").bind(id).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// At start-up: half-made benches are given up, and warm ones must show that they are alive.
    pub async fn recover(&self) -> Result<()> {
        let mut tx = self.begin().await?;
        for step in [
            "UPDATE snapshots SET state = 'retired' WHERE state = 'building'",
            // New settings may have mended them.
            "UPDATE snapshots SET retry_at = 0 WHERE state IN ('serving', 'failed')",
            "UPDATE benches SET state = 'destroying' WHERE state IN ('building', 'starting')",
            "UPDATE benches SET state = 'unchecked' WHERE state = 'warm'",
        ] {
            query(step).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Gives up all that is on a provider, ending the leases that have a bench there.
    pub async fn forget_provider(&self, provider: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        for step in [
            "UPDATE leases SET state = 'released' WHERE state = 'active'
             AND id IN (SELECT t.lease FROM slots t JOIN snapshots s ON s.id = t.snapshot WHERE s.provider = $1)",
            "UPDATE snapshots SET state = 'retired' WHERE provider = $1",
            "DELETE FROM layers WHERE provider = $1",
            "DELETE FROM benches WHERE snapshot IN (SELECT id FROM snapshots WHERE provider = $1)",
        ] {
            query(step).bind(provider).execute(&mut *tx).await?;
        }
        // Those leases' benches on other providers.
        let orphans = "UPDATE benches SET state = 'destroying' WHERE state = 'leased'
            AND id NOT IN (SELECT t.bench FROM leases l JOIN slots t ON t.lease = l.id WHERE l.state = 'active' AND t.bench IS NOT NULL)";
        query(orphans).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }
}
