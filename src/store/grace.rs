//! The grace period of a personal lease. The lease stays active, and its benches are parked: they
//! stop, and give up their places in `max` until they boot again.

use anyhow::Result;
use sqlx::{query, query_scalar};

use super::{Lease, NewMessage, Phase, Store, Transaction};
use crate::ids::{BenchId, LeaseId};
use crate::moment::Moment;

/// If the lease is in its grace period, that ends, and its stopped benches wait for room.
pub(super) async fn end(tx: &mut Transaction, id: LeaseId) -> Result<()> {
    let recover =
        query("UPDATE leases SET grace_until = NULL WHERE id = $1 AND state = 'active' AND grace_until IS NOT NULL");
    if recover.bind(id).execute(&mut **tx).await?.rows_affected() == 1 {
        let start = "UPDATE benches SET phase = 'waiting' WHERE phase = 'stopped' AND id IN (SELECT bench FROM slots WHERE lease = $1)";
        query(start).bind(id).execute(&mut **tx).await?;
    }
    Ok(())
}

/// Where a bench really goes that is asked to move on. A parked one finishes what it is doing, stops,
/// and runs again only by way of the planner.
pub(super) async fn steer(tx: &mut Transaction, bench: BenchId, from: Phase, to: Phase) -> Result<Option<Phase>> {
    let parked = "SELECT l.grace_until FROM benches b JOIN slots t ON t.bench = b.id JOIN leases l ON l.id = t.lease
        WHERE b.id = $1 AND b.parked = 1";
    let Some(grace_until) = query_scalar::<_, Option<Moment>>(parked).bind(bench).fetch_optional(&mut **tx).await?
    else {
        return Ok(Some(to));
    };
    Ok(match (from, to, grace_until) {
        (_, Phase::Running, _) => Some(Phase::Stopping),
        (_, Phase::Waiting, Some(_)) => None,
        // Recovered while it was shutting down.
        (Phase::Stopping, Phase::Stopped, None) => Some(Phase::Waiting),
        (Phase::Waiting, Phase::Booting, _) => {
            query("UPDATE benches SET parked = 0 WHERE id = $1").bind(bench).execute(&mut **tx).await?;
            Some(to)
        }
        _ => Some(to),
    })
}

impl Store {
    /// False if the lease was extended or released in the meantime.
    pub async fn begin_grace(&self, id: LeaseId, now: Moment, until: Moment) -> Result<bool> {
        let mut tx = self.begin().await?;
        let begin = query(
            "UPDATE leases SET grace_until = $3 WHERE id = $1 AND state = 'active' AND deadline <= $2 AND grace_until IS NULL",
        );
        if begin.bind(id).bind(now).bind(until).execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(false);
        }
        let park = query(
            "UPDATE benches SET parked = 1, phase = CASE phase WHEN 'running' THEN 'stopping' WHEN 'waiting' THEN 'stopped' ELSE phase END
             WHERE state = 'leased' AND id IN (SELECT bench FROM slots WHERE lease = $1)",
        );
        park.bind(id).execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// Queues the message, unless the lease's time has changed or its owner has been told of it.
    pub async fn tell_owner(&self, lease: &Lease, message: Option<&NewMessage>) -> Result<()> {
        let mut tx = self.begin().await?;
        let first = query(
            "UPDATE leases SET told_of = $2 WHERE id = $1 AND state = 'active' AND COALESCE(grace_until, deadline) = $2 AND told_of <> $2",
        );
        let first = first.bind(lease.id).bind(lease.due_at()).execute(&mut *tx).await?.rows_affected() == 1;
        if let Some(message) = message.filter(|_| first) {
            self.enqueue(&mut tx, message).await?;
        }
        Ok(tx.commit().await?)
    }
}
