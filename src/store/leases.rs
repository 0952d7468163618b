//! Leases. Extension, expiry and release are one guarded transaction each.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, Row, query, query_scalar};

use super::columns::Flag;
use super::hand_over::{self, TermsOf};
use super::{Phase, Priority, Store, Transaction};
use crate::ids::{BenchId, LeaseId, SnapshotId};
use crate::moment::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum LeaseState {
    Waiting,
    Active,
    Released,
    Expired,
    /// Its machines are gone; `error` says why.
    Lost,
    /// It never got its benches; `error` says why.
    Refused,
}

#[derive(Clone, Debug, FromRow)]
pub struct Lease {
    pub id: LeaseId,
    pub name: Option<String>,
    pub owner: String,
    pub token: String,
    pub priority: Priority,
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
    /// `None` while it waits for one.
    pub bench: Option<BenchId>,
    /// `None` also once the bench is lost or given back.
    pub phase: Option<Phase>,
    /// What last went wrong with its bench.
    pub note: Option<String>,
    /// During a reset, these are still the former bench's.
    pub provider: Option<String>,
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
    pub token: String,
    pub priority: Priority,
    /// The name and the role of each slot.
    pub slots: Vec<(String, String)>,
    pub ttl: Duration,
    pub wait: Duration,
    pub require_current: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the name `{0}` is taken; release that lease, or choose another name")]
pub struct NameTaken(String);

macro_rules! select_leases {
    ($filter:literal) => {
        concat!(
            "SELECT l.*, t.name AS slot_name, t.role, t.bench, t.snapshot, t.behind, t.note, s.version, s.provider, b.phase ",
            "FROM leases l JOIN slots t ON t.lease = l.id LEFT JOIN snapshots s ON s.id = t.snapshot ",
"LEFT JOIN benches b ON b.id = t.bench AND b.state = 'leased' WHERE ",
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
        "INSERT INTO leases (id, name, owner, state, ttl, require_current, deadline, created_at, token, priority)
         VALUES ($1, $2, $3, 'waiting', $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING",
    )
    .bind(new.id)
    .bind(&new.name)
    .bind(&new.owner)
    .bind(i64::try_from(new.ttl.as_micros())?)
    .bind(Flag(new.require_current))
    .bind(now + new.wait)
    .bind(now)
    .bind(&new.token)
    .bind(new.priority)
    .execute(&mut **tx)
    .await?;
    if inserted.rows_affected() == 0 {
        return Err(NameTaken(new.name.clone().unwrap_or_default()).into());
    }

    // Leases and benches are found by the same names.
    let names: Vec<_> =
        new.name.iter().chain(new.slots.iter().map(|(name, _)| name)).filter(|_| new.name.is_some()).collect();
    for name in names {
        let namesake = "SELECT 1 FROM leases WHERE state IN ('waiting', 'active') AND id <> $2
            AND (name = $1 OR id IN (SELECT lease FROM slots WHERE name = $1))";
        if query(namesake).bind(name).bind(new.id).fetch_optional(&mut **tx).await?.is_some() {
            return Err(NameTaken(name.clone()).into());
        }
    }
    for (position, (name, role)) in (0i64..).zip(&new.slots) {
        let insert = query("INSERT INTO slots (lease, position, name, role) VALUES ($1, $2, $3, $4)");
        insert.bind(new.id).bind(position).bind(name).bind(role).execute(&mut **tx).await?;
    }
    hand_over::at_once(tx, new, terms).await
}

/// Dooms the benches of a lease that has just ended.
pub(super) async fn give_up_benches(tx: &mut Transaction, id: LeaseId) -> Result<()> {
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
