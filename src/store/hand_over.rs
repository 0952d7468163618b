//! The hand-over to a lease that has waited: one guarded transaction that turns warm benches into its own.

use anyhow::Result;
use sqlx::query;

use super::columns::Flag;
use super::stock::{Stock, TermsOf};
use super::{Lease, LeaseState, Phase, Store};
use crate::moment::Moment;

impl Store {
    /// Fills all of a lease's open slots from one provider, or none. False if anything has changed meanwhile.
    pub async fn grant(&self, lease: &Lease, provider: &str, terms: TermsOf<'_>) -> Result<bool> {
        let open = (0i64..).zip(&lease.slots).filter(|(_, slot)| slot.bench.is_none());
        let open: Vec<_> = open.map(|(position, slot)| (position, slot, terms(&slot.role))).collect();
        let (mut tx, now) = (self.begin().await?, Moment::now());
        let activate = query(
            "UPDATE leases SET state = 'active', open = 0, deadline = CASE state WHEN 'waiting' THEN $3 + ttl ELSE deadline END
             WHERE id = $1 AND state = $2",
        );
        if activate.bind(lease.id).bind(lease.state).bind(now).execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(false);
        }
        let wanted = open.iter().map(|(_, slot, terms)| (slot.role.as_str(), terms)).collect();
        let (mut stock, mut was_warm) = (Stock::read(&mut tx, wanted).await?, true);
        for (position, slot, terms) in &open {
            let mut slot = (*slot).clone();
            let Some(warm_at) = stock.fill(&mut slot, terms, lease.require_current, Some(provider)) else {
                return Ok(false);
            };
            was_warm &= warm_at <= lease.created_at;
            let fill = query(
                "UPDATE slots SET bench = $3, snapshot = $4, behind = $5 WHERE lease = $1 AND position = $2 AND bench IS NULL",
            );
            let fill = fill.bind(lease.id).bind(position).bind(slot.bench).bind(slot.snapshot).bind(Flag(slot.behind));
            if fill.execute(&mut *tx).await?.rows_affected() == 0 {
                return Ok(false);
            }
        }
        stock.claim(&mut tx).await?;
        if lease.slots.len() > 1 {
            let join = query(
                "UPDATE benches SET phase = $2 WHERE phase = 'running' AND id IN (SELECT bench FROM slots WHERE lease = $1)",
            );
            let phase = if lease.state == LeaseState::Waiting { Phase::Joining } else { Phase::Rejoining };
            join.bind(lease.id).bind(phase).execute(&mut *tx).await?;
        }
        tx.commit().await?;
        if lease.state == LeaseState::Waiting {
            self.meter.granted(now, now.since(lease.created_at), was_warm);
        }
        Ok(true)
    }
}
