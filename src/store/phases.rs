//! What becomes of a bench within its lease: joining, stopping, booting, being lost or replaced.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::query;

use super::columns::text;
use super::{Store, Transaction, grace, leases};
use crate::ids::{BenchId, LeaseId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Running,
    /// Is being connected to the other benches of its new lease.
    Joining,
    /// The same, after one of them was reset.
    Rejoining,
    Stopping,
    Stopped,
    /// Is stopped, and waits for room to boot in.
    Waiting,
    Booting,
    /// Stops, to boot again at once.
    Rebooting,
}

impl Phase {
    /// Whether it stays so until somebody asks for a change.
    pub fn is_settled(self) -> bool {
        matches!(self, Phase::Running | Phase::Stopped)
    }

    /// Whether the provider is at work on it, as opposed to waiting for room.
    pub fn is_changing(self) -> bool {
        !self.is_settled() && self != Phase::Waiting
    }
}

async fn set_note(tx: &mut Transaction, bench: BenchId, note: Option<&str>) -> Result<()> {
    query("UPDATE slots SET note = $2 WHERE bench = $1").bind(bench).bind(note.map(text)).execute(&mut **tx).await?;
    Ok(())
}

impl Store {
    /// False if the bench was no longer leased and in phase `from`, or its lease's grace period forbids it.
    pub async fn move_phase(&self, bench: BenchId, from: Phase, to: Phase, note: Option<&str>) -> Result<bool> {
        let mut tx = self.begin().await?;
        let Some(to) = grace::steer(&mut tx, bench, from, to).await? else { return Ok(false) };
        let update = query("UPDATE benches SET phase = $3 WHERE id = $1 AND state = 'leased' AND phase = $2");
        if update.bind(bench).bind(from).bind(to).execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(false);
        }
        set_note(&mut tx, bench, note).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// Gives up a leased bench whose machine is gone, and its lease with the last of them.
    pub async fn lose(&self, bench: BenchId, why: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        let doom = query("UPDATE benches SET state = 'destroying' WHERE id = $1 AND state = 'leased'");
        if doom.bind(bench).execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(());
        }
        set_note(&mut tx, bench, Some(why)).await?;
        query(
            "UPDATE leases SET state = 'lost', error = $2 WHERE state = 'active' AND open = 0
             AND id = (SELECT lease FROM slots WHERE bench = $1)
             AND NOT EXISTS (SELECT 1 FROM slots t JOIN benches b ON b.id = t.bench WHERE t.lease = leases.id AND b.state = 'leased')",
        )
        .bind(bench)
        .bind(text(why))
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    /// Ends a lease that `bench` could not join. False if a reset has taken that out of it meanwhile.
    pub async fn lose_lease(&self, id: LeaseId, bench: BenchId, why: &str) -> Result<bool> {
        let mut tx = self.begin().await?;
        let end = query(
            "UPDATE leases SET state = 'lost', error = $2 WHERE id = $1 AND state = 'active'
             AND EXISTS (SELECT 1 FROM slots WHERE lease = $1 AND bench = $3)",
        );
        if end.bind(id).bind(text(why)).bind(bench).execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(false);
        }
        leases::give_up_benches(&mut tx, id).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// Dooms a bench and opens its slot. False if the lease is over, or its benches are being
    /// replaced or joined: one at a time, so that each ends up knowing all the others.
    pub async fn reset(&self, lease: LeaseId, bench: BenchId) -> Result<bool> {
        let mut tx = self.begin().await?;
        for step in [
            "UPDATE leases SET open = 1 WHERE id = $1 AND state = 'active' AND open = 0 AND grace_until IS NULL AND NOT EXISTS (
                 SELECT 1 FROM slots t JOIN benches b ON b.id = t.bench
                 WHERE t.lease = $1 AND b.id <> $2 AND b.state = 'leased' AND b.phase IN ('joining', 'rejoining'))",
            "UPDATE slots SET bench = NULL, note = NULL WHERE lease = $1 AND bench = $2",
        ] {
            if query(step).bind(lease).bind(bench).execute(&mut *tx).await?.rows_affected() == 0 {
                return Ok(false);
            }
        }
        query("UPDATE benches SET state = 'destroying' WHERE id = $1").bind(bench).execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(true)
    }
}
