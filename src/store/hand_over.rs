//! The hand-over: one guarded transaction that turns warm benches into a lease's.

use anyhow::Result;
use sqlx::{Acquire, query, query_as, query_scalar};

use super::columns::Flag;
use super::{Holder, Lease, LeaseState, NewLease, Phase, Quotas, Store, Transaction};
use crate::ids::{BenchId, LeaseId, SnapshotId};
use crate::moment::Moment;

/// What the lab says of a role at the moment of a hand-over.
#[derive(Default)]
pub struct Terms {
    /// `None` while the role is broken there.
    pub version: Option<String>,
    pub max: Option<u32>,
}

pub type TermsOf<'a> = &'a (dyn Fn(&str) -> Terms + Sync);

struct Order<'a> {
    lease: LeaseId,
    from: LeaseState,
    /// The position and the role of each slot to fill.
    slots: Vec<(i64, &'a str)>,
    /// Whether the lease has several benches.
    joined: bool,
    provider: Option<&'a str>,
    require_current: bool,
}

/// Serves a new lease without the planner, where that takes nobody's turn. False if it has to wait.
pub(super) async fn at_once(tx: &mut Transaction, new: &NewLease, terms: TermsOf<'_>) -> Result<bool> {
    let [(_, role)] = &new.slots[..] else { return Ok(false) };
    let rival = "SELECT 1 FROM leases l CROSS JOIN slots t WHERE l.state IN ('waiting', 'active') AND l.open = 1
        AND l.grace_until IS NULL AND l.id <> $2 AND t.lease = l.id AND t.bench IS NULL AND t.role = $1 LIMIT 1";
    if query(rival).bind(role).bind(new.id).fetch_optional(&mut **tx).await?.is_some() {
        return Ok(false);
    }
    let quotas = Quotas::read(&mut **tx).await?;
    for holder in Holder::both(&new.owner, &new.token) {
        let Some(quota) = quotas.of(&holder) else { continue };
        // Waiting ones count too: the planner may be about to grant them.
        let asked = "SELECT COUNT(*) FROM leases l CROSS JOIN slots t WHERE l.state IN ('waiting', 'active')
            AND t.lease = l.id AND $1 IN ('user:' || l.owner, 'token:' || l.token)";
        if query_scalar::<_, i64>(asked).bind(holder).fetch_one(&mut **tx).await? > quota.into() {
            return Ok(false);
        }
    }
    let order = Order {
        lease: new.id,
        from: LeaseState::Waiting,
        slots: vec![(0, role)],
        joined: false,
        provider: None,
        require_current: new.require_current,
    };
    Ok(hand_over(tx, order, terms).await?.is_some())
}

/// Claims a warm bench for every slot, or for none. Returns since when they have all been warm.
async fn hand_over(tx: &mut Transaction, order: Order<'_>, terms: TermsOf<'_>) -> Result<Option<Moment>> {
    let mut attempt = tx.begin().await?;
    let activate = query(
        "UPDATE leases SET state = 'active', open = 0, deadline = CASE state WHEN 'waiting' THEN $3 + ttl ELSE deadline END
         WHERE id = $1 AND state = $2",
    );
    let activated = activate.bind(order.lease).bind(order.from).bind(Moment::now()).execute(&mut *attempt).await?;
    if activated.rows_affected() == 0 {
        return Ok(None);
    }
    let mut all_warm_at = Moment::default();
    for &(position, role) in &order.slots {
        let Some(warm_at) = fill(&mut attempt, &order, position, role, terms(role)).await? else { return Ok(None) };
        all_warm_at = all_warm_at.max(warm_at);
    }
    if order.joined {
        let join = query(
            "UPDATE benches SET phase = $2 WHERE phase = 'running' AND id IN (SELECT bench FROM slots WHERE lease = $1)",
        );
        let phase = if order.from == LeaseState::Waiting { Phase::Joining } else { Phase::Rejoining };
        join.bind(order.lease).bind(phase).execute(&mut *attempt).await?;
    }
    attempt.commit().await?;
    Ok(Some(all_warm_at))
}

async fn fill(
    tx: &mut sqlx::AnyConnection,
    order: &Order<'_>,
    position: i64,
    role: &str,
    terms: Terms,
) -> Result<Option<Moment>> {
    let version = terms.version.unwrap_or_default();
    // A rollout's first bench comes on top of `max`, but must not be leased on top of it.
    if let Some(max) = terms.max {
        let count = "SELECT COUNT(*) FROM benches b CROSS JOIN snapshots s
            WHERE b.state = 'leased' AND b.parked = 0 AND s.id = b.snapshot AND s.role = $1";
        if query_scalar::<_, i64>(count).bind(role).fetch_one(&mut *tx).await? >= max.into() {
            return Ok(None);
        }
    }
    let claimed: Vec<(BenchId, SnapshotId, Moment)> = query_as(
        "UPDATE benches SET state = 'leased' WHERE state = 'warm' AND id = (
             SELECT b.id FROM snapshots s JOIN benches b ON b.snapshot = s.id
             WHERE s.state = 'serving' AND s.role = $1 AND b.state = 'warm' AND (s.version = $2 OR $3 = 0)
             AND s.provider IN (SELECT name FROM providers WHERE draining = 0 AND (name = $4 OR $4 = ''))
             ORDER BY s.version = $2 DESC, b.created_at LIMIT 1)
         RETURNING id, snapshot, warm_at",
    )
    .bind(role)
    .bind(&version)
    .bind(Flag(order.require_current))
    .bind(order.provider.unwrap_or_default())
    .fetch_all(&mut *tx)
    .await?;
    let [(bench, snapshot, warm_at)] = claimed[..] else { return Ok(None) };
    let filled = query(
        "UPDATE slots SET bench = $3, snapshot = $4, behind = (SELECT COUNT(*) FROM snapshots WHERE id = $4 AND version <> $5)
         WHERE lease = $1 AND position = $2 AND bench IS NULL",
    )
    .bind(order.lease)
    .bind(position)
    .bind(bench)
    .bind(snapshot)
    .bind(&version)
    .execute(&mut *tx)
    .await?;
    Ok((filled.rows_affected() == 1).then_some(warm_at))
}

impl Store {
    /// Fills a lease's open slots from one provider. False if anything has changed meanwhile.
    pub async fn grant(&self, lease: &Lease, provider: &str, terms: TermsOf<'_>) -> Result<bool> {
        let open = (0..).zip(&lease.slots).filter(|(_, slot)| slot.bench.is_none());
        let order = Order {
            lease: lease.id,
            from: lease.state,
            slots: open.map(|(position, slot)| (position, slot.role.as_str())).collect(),
            joined: lease.slots.len() > 1,
            provider: Some(provider),
            require_current: lease.require_current,
        };
        let mut tx = self.begin().await?;
        let warm_at = hand_over(&mut tx, order, terms).await?;
        tx.commit().await?;
        if let Some(warm_at) = warm_at.filter(|_| lease.state == LeaseState::Waiting) {
            let now = Moment::now();
            self.tally.granted(now, now.since(lease.created_at), warm_at <= lease.created_at);
        }
        Ok(warm_at.is_some())
    }
}
