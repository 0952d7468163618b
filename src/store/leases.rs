//! Leases. Extension, expiry and release are one guarded transaction each.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, Row, query, query_scalar};

use super::columns::{Flag, Lines, text};
use super::{Phase, Priority, Store, Transaction};
use crate::ids::{BenchId, LeaseId, SnapshotId};
use crate::moment::Moment;
use crate::units::Span;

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
    /// What it was granted for, or last extended by.
    pub ttl: Span,
    /// A person's: its owner is warned before it expires, and has a grace period afterwards.
    #[sqlx(try_from = "Flag")]
    pub personal: bool,
    /// Its client has yet to confirm it by extending it.
    #[sqlx(try_from = "Flag")]
    pub tentative: bool,
    /// Set while it is past its deadline, with its benches stopped, and can be recovered.
    pub grace_until: Option<Moment>,
    /// The last [`Self::due_at`] of which its owner has been told.
    pub told_of: Moment,
    /// The other users who may use its benches.
    #[sqlx(try_from = "Lines")]
    pub shared_with: Vec<String>,
    pub error: Option<String>,
    pub created_at: Moment,
    #[sqlx(skip)]
    pub slots: Vec<Slot>,
}

impl Lease {
    /// When time next changes it.
    pub fn due_at(&self) -> Moment {
        self.grace_until.unwrap_or(self.deadline)
    }

    /// The slots that wait for a bench. In the grace period none does.
    pub fn open_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| slot.bench.is_none() && self.grace_until.is_none())
    }
}

/// A lease's place for one bench.
#[derive(Clone, Debug, Default, FromRow)]
pub struct Slot {
    #[sqlx(rename = "slot_name")]
    pub name: String,
    pub role: String,
    /// `None` while it waits for one.
    pub bench: Option<BenchId>,
    /// `None` also once the bench is lost or given back.
    pub phase: Option<Phase>,
    /// See [`super::Bench::parked`].
    #[sqlx(try_from = "Flag")]
    pub parked: bool,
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

#[derive(Clone)]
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
    pub personal: bool,
    pub tentative: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the name `{0}` is taken; release that lease, or choose another name")]
pub struct NameTaken(pub(super) String);

macro_rules! select_leases {
    ($filter:literal) => {
        concat!(
            "SELECT l.*, t.name AS slot_name, t.role, t.bench, t.snapshot, t.behind, t.note, s.version, s.provider, b.phase, ",
            "COALESCE(b.parked, 0) AS parked, ",
            "COALESCE((SELECT string_agg(colleague, '\n') FROM shares WHERE lease = l.id), '') AS shared_with ",
            "FROM leases l JOIN slots t ON t.lease = l.id LEFT JOIN snapshots s ON s.id = t.snapshot ",
            "LEFT JOIN benches b ON b.id = t.bench AND b.state = 'leased' WHERE ",
            $filter,
            " ORDER BY l.created_at, l.id, t.position"
        )
    };
}

const OF_USER: &str = select_leases!(
    "l.id IN (SELECT id FROM leases WHERE owner = $1 AND state IN ('waiting', 'active')
     UNION ALL SELECT lease FROM shares WHERE colleague = $1
     AND (SELECT state FROM leases WHERE id = shares.lease) IN ('waiting', 'active'))"
);

/// Each state's leases are in order in the index, so the two are merged and not sorted.
const PAGE: &str = select_leases!(
    "l.id IN (SELECT id FROM (
         SELECT created_at, id FROM leases WHERE state = 'waiting' AND (created_at, id) < ($1, $2)
         UNION ALL SELECT created_at, id FROM leases WHERE state = 'active' AND (created_at, id) < ($1, $2)
         ORDER BY created_at DESC, id DESC LIMIT $3) AS page)"
);

/// With `OR`, PostgreSQL would read every lease that there has been.
const FIND: &str = "SELECT id FROM leases WHERE id IN (SELECT id FROM leases WHERE id = $1 OR name = $1
    UNION ALL SELECT lease FROM slots WHERE bench = $1 OR name = $1)
    ORDER BY state IN ('waiting', 'active') DESC, created_at DESC LIMIT 1";

fn assemble(rows: Vec<sqlx::any::AnyRow>) -> Result<Vec<Lease>> {
    let mut leases = Vec::<Lease>::new();
    for row in rows {
        let slot = Slot::from_row(&row)?;
        match leases.last_mut() {
            Some(lease) if lease.id == row.try_get("id")? => lease.slots.push(slot),
            _ => {
                let lease = Lease::from_row(&row)?;
                let grace_until = lease.grace_until.filter(|_| lease.state == LeaseState::Active);
                leases.push(Lease { slots: vec![slot], grace_until, ..lease });
            }
        }
    }
    Ok(leases)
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
    pub async fn refuse(&self, id: LeaseId, why: &str) -> Result<()> {
        query("UPDATE leases SET state = 'refused', error = $2 WHERE id = $1 AND state = 'waiting'")
            .bind(id)
            .bind(text(why))
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn release(&self, id: LeaseId) -> Result<()> {
        let mut tx = self.begin().await?;
        release(&mut tx, id).await?;
        Ok(tx.commit().await?)
    }

    /// Makes it last at least `ttl` from now, and recovers it from its grace period. False if it is not active.
    pub async fn extend(&self, id: LeaseId, ttl: Duration) -> Result<bool> {
        let mut tx = self.begin().await?;
        super::grace::end(&mut tx, id).await?;
        let extend = query(
            "UPDATE leases SET tentative = 0, ttl = CASE WHEN deadline < $2 THEN $3 ELSE ttl END,
                 deadline = CASE WHEN deadline < $2 THEN $2 ELSE deadline END
             WHERE id = $1 AND state = 'active'",
        );
        let extended = extend.bind(id).bind(Moment::now() + ttl).bind(Span(ttl)).execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(extended.rows_affected() == 1)
    }

    /// False if the lease was extended or released in the meantime.
    pub async fn expire(&self, id: LeaseId, now: Moment) -> Result<bool> {
        let mut tx = self.begin().await?;
        let expire = query(
            "UPDATE leases SET state = 'expired' WHERE id = $1 AND state = 'active' AND COALESCE(grace_until, deadline) <= $2",
        );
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

    /// Some of the same, newest first.
    pub async fn live_leases_page(&self, before: Option<LeaseId>, limit: u32) -> Result<Vec<Lease>> {
        let start = match before {
            Some(id) => self.lease(id).await?.map(|lease| (lease.created_at, id.to_string())),
            None => Some((Moment::from_micros(i64::MAX), String::new())),
        };
        let Some((created_at, id)) = start else { return Ok(Vec::new()) };
        let rows = query(PAGE).bind(created_at).bind(id).bind(i64::from(limit)).fetch_all(&self.readers).await?;
        Ok(assemble(rows)?.into_iter().rev().collect())
    }

    /// The waiting and active leases that a user owns or shares, oldest first.
    pub async fn leases_of(&self, user: &str) -> Result<Vec<Lease>> {
        assemble(query(OF_USER).bind(user).fetch_all(&self.readers).await?)
    }

    /// The lease that `reference` names: by its id or its bench's, or, the latest, by name.
    pub async fn find_lease(&self, reference: &str) -> Result<Option<Lease>> {
        let is_id = reference.parse::<LeaseId>().is_ok() || reference.parse::<BenchId>().is_ok();
        if !is_id && let Some(id) = super::names::holder(&self.readers, reference, None).await? {
            return self.lease(id).await;
        }
        match query_scalar(FIND).bind(reference).fetch_optional(&self.readers).await? {
            Some(id) => self.lease(id).await,
            None => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Terms;
    use crate::store::tests::wish;

    #[tokio::test]
    async fn what_a_page_asks_for_comes_from_indexes() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(&dir.path().join("db")).await.unwrap();
        for (select, index) in [(OF_USER, "leases_by_owner"), (PAGE, "leases_by_age"), (FIND, "slots_by_name")] {
            let explain = query(sqlx::AssertSqlSafe(format!("EXPLAIN QUERY PLAN {select}")));
            let rows = explain.bind("").bind("").bind(1i64).fetch_all(&store.readers).await.unwrap();
            let plan: Vec<String> = rows.iter().map(|row| row.get("detail")).collect();
            let reads_all =
                |step: &String| step.starts_with("SCAN") && step != "SCAN page" || step.contains("by_state");
            assert!(!plan.iter().any(reads_all) && plan.iter().any(|step| step.contains(index)), "{plan:#?}");
        }
    }

    #[tokio::test]
    async fn live_leases_come_by_page_and_by_user() {
        let (_dir, store) = Store::for_test().await;
        let mut all = Vec::new();
        for owner in ["ann", "bob", "bob", "bob"] {
            let new = NewLease { name: None, owner: owner.into(), ..wish("any", 2) };
            all.push(store.open_lease(new, &|_| Terms::default()).await.unwrap().id);
        }
        for (lease, user) in [(1, "cy"), (1, "ann"), (2, "ann")] {
            assert!(store.share(all[lease], user).await.unwrap());
        }
        store.release(all[2]).await.unwrap();
        let ids = |leases: Result<Vec<Lease>>| leases.unwrap().iter().map(|lease| lease.id).collect::<Vec<_>>();
        assert_eq!(ids(store.live_leases_page(None, 2).await), [all[3], all[1]]);
        assert_eq!(ids(store.live_leases_page(Some(all[1]), 2).await), [all[0]]);
        assert_eq!(ids(store.leases_of("ann").await), all[..2]);
        assert_eq!(store.leases_of("cy").await.unwrap()[0].shared_with, ["ann", "cy"]);
    }
}
