//! Leases. Hand-over, extension, expiry and release are one guarded transaction each.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{Acquire, FromRow, Row, query, query_as, query_scalar};

use super::columns::Flag;
use super::{Store, Transaction};
use crate::ids::{BenchId, LeaseId, SnapshotId};
use crate::moment::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum LeaseState {
    Waiting,
    Active,
    Released,
    Expired,
    /// The machines of all its benches have stopped.
    Lost,
    /// It never got its benches; `error` says why.
    Refused,
}

#[derive(Clone, Debug, FromRow)]
pub struct Lease {
    pub id: LeaseId,
    pub name: Option<String>,
    pub owner: String,
    pub state: LeaseState,
    #[sqlx(try_from = "Flag")]
    pub require_current: bool,
    /// When it gives up waiting, or expires.
    pub deadline: Moment,
    pub error: Option<String>,
    pub created_at: Moment,
    #[sqlx(skip)]
    pub slots: Vec<Slot>,
}

/// A lease's place for one bench.
#[derive(Clone, Debug, FromRow)]
pub struct Slot {
    #[sqlx(rename = "slot_name")]
    pub name: String,
    pub role: String,
    pub bench: Option<BenchId>,
    pub snapshot: Option<SnapshotId>,
    pub version: Option<String>,
    /// The lab had moved on when the bench was handed over.
    #[sqlx(try_from = "Flag")]
    pub behind: bool,
}

pub struct NewLease {
    pub id: LeaseId,
    pub name: Option<String>,
    pub owner: String,
    /// The name and the role of each slot.
    pub slots: Vec<(String, String)>,
    pub ttl: Duration,
    pub wait: Duration,
    pub require_current: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the name `{0}` is taken; release that lease, or choose another name")]
pub struct NameTaken(String);

/// What the lab says of a role at the moment of a hand-over.
#[derive(Default)]
pub struct Terms {
    /// `None` while the role is broken there.
    pub version: Option<String>,
    pub max: Option<u32>,
}

pub type TermsOf<'a> = &'a (dyn Fn(&str) -> Terms + Sync);

macro_rules! select_leases {
    ($filter:literal) => {
        concat!(
            "SELECT l.*, t.name AS slot_name, t.role, t.bench, t.snapshot, t.behind, s.version ",
            "FROM leases l JOIN slots t ON t.lease = l.id LEFT JOIN snapshots s ON s.id = t.snapshot WHERE ",
            $filter,
            " ORDER BY l.created_at, l.id, t.position"
        )
    };
}

fn assemble(rows: Vec<sqlx::any::AnyRow>) -> Result<Vec<Lease>> {
    let mut leases = Vec::<Lease>::new();
    for row in rows {
        let slot = Slot::from_row(&row)?;
        match leases.last_mut() {
            Some(lease) if lease.id == row.try_get("id")? => lease.slots.push(slot),
            _ => leases.push(Lease { slots: vec![slot], ..Lease::from_row(&row)? }),
        }
    }
    Ok(leases)
}

/// Queues the lease, and hands over at once if benches are warm and nobody waits for them.
pub(super) async fn open(tx: &mut Transaction, new: &NewLease, terms: TermsOf<'_>) -> Result<()> {
    let now = Moment::now();
    let inserted = query(
        "INSERT INTO leases (id, name, owner, state, ttl, require_current, deadline, created_at)
         VALUES ($1, $2, $3, 'waiting', $4, $5, $6, $7) ON CONFLICT DO NOTHING",
    )
    .bind(new.id)
    .bind(&new.name)
    .bind(&new.owner)
    .bind(i64::try_from(new.ttl.as_micros())?)
    .bind(Flag(new.require_current))
    .bind(now + new.wait)
    .bind(now)
    .execute(&mut **tx)
    .await?;
    if inserted.rows_affected() == 0 {
        return Err(NameTaken(new.name.clone().unwrap_or_default()).into());
    }
    let mut first_in_line = true;
    for (position, (name, role)) in (0i64..).zip(&new.slots) {
        let rival = "SELECT 1 FROM leases l CROSS JOIN slots t WHERE l.state = 'waiting' AND t.lease = l.id AND t.role = $1 AND l.id <> $2 LIMIT 1";
        first_in_line &= query(rival).bind(role).bind(new.id).fetch_optional(&mut **tx).await?.is_none();
        let namesake = "SELECT 1 FROM slots t JOIN leases l ON l.id = t.lease WHERE t.name = $1 AND l.state IN ('waiting', 'active')";
        if new.name.is_some() && query(namesake).bind(name).fetch_optional(&mut **tx).await?.is_some() {
            return Err(NameTaken(name.clone()).into());
        }
        let insert = query("INSERT INTO slots (lease, position, name, role) VALUES ($1, $2, $3, $4)");
        insert.bind(new.id).bind(position).bind(name).bind(role).execute(&mut **tx).await?;
    }
    if first_in_line {
        let roles: Vec<_> = new.slots.iter().map(|(_, role)| role.as_str()).collect();
        hand_over(tx, new.id, &roles, new.require_current, terms).await?;
    }
    Ok(())
}

/// Claims a warm bench for every slot, or for none.
async fn hand_over(
    tx: &mut Transaction,
    id: LeaseId,
    roles: &[&str],
    require_current: bool,
    terms: TermsOf<'_>,
) -> Result<bool> {
    let mut attempt = tx.begin().await?;
    let activate = query("UPDATE leases SET state = 'active', deadline = $2 + ttl WHERE id = $1 AND state = 'waiting'");
    if activate.bind(id).bind(Moment::now()).execute(&mut *attempt).await?.rows_affected() == 0 {
        return Ok(false);
    }
    for (position, role) in (0i64..).zip(roles) {
        let Terms { version, max } = terms(role);
        let version = version.unwrap_or_default();
        // A rollout's first bench comes on top of `max`, but must not be leased on top of it.
        if let Some(max) = max {
            let count = "SELECT COUNT(*) FROM benches b CROSS JOIN snapshots s WHERE b.state = 'leased' AND s.id = b.snapshot AND s.role = $1";
            if query_scalar::<_, i64>(count).bind(*role).fetch_one(&mut *attempt).await? >= max.into() {
                return Ok(false);
            }
        }
        let claimed: Vec<(BenchId, SnapshotId)> = query_as(
            "UPDATE benches SET state = 'leased' WHERE state = 'warm' AND id = (
                 SELECT b.id FROM snapshots s JOIN benches b ON b.snapshot = s.id
                 WHERE s.state = 'serving' AND s.role = $1 AND b.state = 'warm' AND (s.version = $2 OR $3 = 0)
                 ORDER BY s.version = $2 DESC, b.created_at LIMIT 1)
             RETURNING id, snapshot",
        )
        .bind(*role)
        .bind(&version)
        .bind(Flag(require_current))
        .fetch_all(&mut *attempt)
        .await?;
        let [(bench, snapshot)] = claimed[..] else { return Ok(false) };
        query(
            "UPDATE slots SET bench = $3, snapshot = $4, behind = (SELECT COUNT(*) FROM snapshots WHERE id = $4 AND version <> $5)
             WHERE lease = $1 AND position = $2",
        )
        .bind(id)
        .bind(position)
        .bind(bench)
        .bind(snapshot)
        .bind(&version)
        .execute(&mut *attempt)
        .await?;
    }
    attempt.commit().await?;
    Ok(true)
}

/// Dooms the benches of a lease that has just ended.
async fn give_up_benches(tx: &mut Transaction, id: LeaseId) -> Result<()> {
    query("UPDATE benches SET state = 'destroying' WHERE id IN (SELECT bench FROM slots WHERE lease = $1)")
        .bind(id)
        .execute(&mut **tx)
        .await?;
    Ok(())
}

pub(super) async fn release(tx: &mut Transaction, id: LeaseId) -> Result<()> {
    query("UPDATE leases SET state = 'released' WHERE id = $1 AND state IN ('waiting', 'active')")
        .bind(id)
        .execute(&mut **tx)
        .await?;
    give_up_benches(tx, id).await
}

/// False if `cap` leases are kept already, or this one is over.
pub(super) async fn keep(tx: &mut Transaction, id: LeaseId, until: Moment, cap: u32) -> Result<bool> {
    let keep = "UPDATE leases SET kept = 1, deadline = $2 WHERE id = $1 AND state = 'active'
        AND (SELECT COUNT(*) FROM leases WHERE state = 'active' AND kept = 1) < $3";
    Ok(query(keep).bind(id).bind(until).bind(i64::from(cap)).execute(&mut **tx).await?.rows_affected() == 1)
}

impl Store {
    pub async fn open_lease(&self, new: &NewLease, terms: TermsOf<'_>) -> Result<()> {
        let mut tx = self.begin().await?;
        open(&mut tx, new, terms).await?;
        Ok(tx.commit().await?)
    }

    pub async fn grant(&self, lease: &Lease, terms: TermsOf<'_>) -> Result<bool> {
        let mut tx = self.begin().await?;
        let roles: Vec<_> = lease.slots.iter().map(|slot| slot.role.as_str()).collect();
        let granted = hand_over(&mut tx, lease.id, &roles, lease.require_current, terms).await?;
        tx.commit().await?;
        Ok(granted)
    }

    pub async fn refuse(&self, id: LeaseId, why: &str) -> Result<()> {
        query("UPDATE leases SET state = 'refused', error = $2 WHERE id = $1 AND state = 'waiting'")
            .bind(id)
            .bind(why)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn release(&self, id: LeaseId) -> Result<()> {
        let mut tx = self.begin().await?;
        release(&mut tx, id).await?;
        Ok(tx.commit().await?)
    }

    /// Gives up a leased bench whose machine has stopped, and its lease with the last of them.
    pub async fn lose(&self, bench: BenchId) -> Result<()> {
        let mut tx = self.begin().await?;
        query("UPDATE benches SET state = 'destroying' WHERE id = $1 AND state = 'leased'")
            .bind(bench)
            .execute(&mut *tx)
            .await?;
        query(
            "UPDATE leases SET state = 'lost' WHERE state = 'active' AND id = (SELECT lease FROM slots WHERE bench = $1)
             AND NOT EXISTS (SELECT 1 FROM slots t JOIN benches b ON b.id = t.bench WHERE t.lease = leases.id AND b.state = 'leased')",
        )
        .bind(bench)
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    /// Moves the expiry to `until`, never backwards. False if the lease is not active.
    pub async fn extend(&self, id: LeaseId, until: Moment) -> Result<bool> {
        let extend = "UPDATE leases SET deadline = CASE WHEN deadline < $2 THEN $2 ELSE deadline END WHERE id = $1 AND state = 'active'";
        Ok(query(extend).bind(id).bind(until).execute(&self.writer).await?.rows_affected() == 1)
    }

    /// False if the lease was extended or released in the meantime.
    pub async fn expire(&self, id: LeaseId, now: Moment) -> Result<bool> {
        let mut tx = self.begin().await?;
        let expire = query("UPDATE leases SET state = 'expired' WHERE id = $1 AND state = 'active' AND deadline <= $2");
        let expired = expire.bind(id).bind(now).execute(&mut *tx).await?.rows_affected() == 1;
        if expired {
            give_up_benches(&mut tx, id).await?;
        }
        tx.commit().await?;
        Ok(expired)
    }

    pub async fn lease(&self, id: LeaseId) -> Result<Option<Lease>> {
        Ok(assemble(query(select_leases!("l.id = $1")).bind(id).fetch_all(&self.readers).await?)?.pop())
    }

    /// Waiting and active leases, oldest first.
    pub async fn live_leases(&self) -> Result<Vec<Lease>> {
        assemble(query(select_leases!("l.state IN ('waiting', 'active')")).fetch_all(&self.readers).await?)
    }

    /// The lease that `reference` names: by its id or its bench's, or, the latest, by name.
    pub async fn find_lease(&self, reference: &str) -> Result<Option<Lease>> {
        let find = "SELECT id FROM leases WHERE id = $1 OR name = $1 OR id IN (SELECT lease FROM slots WHERE bench = $1 OR name = $1)
            ORDER BY state IN ('waiting', 'active') DESC, created_at DESC LIMIT 1";
        match query_scalar(find).bind(reference).fetch_optional(&self.readers).await? {
            Some(id) => self.lease(id).await,
            None => Ok(None),
        }
    }
}
