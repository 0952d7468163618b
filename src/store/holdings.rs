//! What holders have asked for against their quotas, so that a hand-over need not count their leases.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use sqlx::query_scalar;

use super::{Holder, NewLease, Quotas, Transaction};

/// Used only by whoever holds the writer.
#[derive(Default)]
pub(super) struct Holdings(Mutex<Option<Known>>);

#[derive(Default)]
struct Known {
    quotas: Arc<Quotas>,
    /// Never too low: it rises with each request, and falls only by counting anew when it passes the quota.
    at_most: HashMap<Holder, i64>,
}

/// Waiting ones count too: the planner may be about to grant them.
async fn count(tx: &mut Transaction, holder: &Holder) -> Result<i64> {
    let count = "SELECT COUNT(*) FROM leases l CROSS JOIN slots t WHERE l.state IN ('waiting', 'active')
        AND t.lease = l.id AND $1 IN ('user:' || l.owner, 'token:' || l.token)";
    Ok(query_scalar(count).bind(holder).fetch_one(&mut **tx).await?)
}

impl Holdings {
    pub fn forget(&self, _writer: &Transaction) {
        *self.0.lock() = None;
    }

    /// Adds leases that are about to be stored, and tells for each whether it is within its quotas. The
    /// transaction must not have ended a lease, because it may yet be rolled back.
    pub async fn add(&self, tx: &mut Transaction, leases: &[&NewLease]) -> Result<Vec<bool>> {
        // Taken out, so that a failure on the way leaves nothing half counted.
        let taken = self.0.lock().take();
        let mut known = match taken {
            Some(known) => known,
            None => Known { quotas: Quotas::read(&mut **tx).await?.into(), ..Known::default() },
        };
        let quotas = known.quotas.clone();
        let limits = |lease: &NewLease| {
            let limited = |holder: Holder| quotas.of(&holder).map(|quota| (holder, i64::from(quota)));
            Holder::both(&lease.owner, &lease.token).map(limited).into_iter().flatten()
        };
        let mut asked = BTreeMap::<_, i64>::new();
        for lease in leases {
            limits(lease).for_each(|limit| *asked.entry(limit).or_default() += lease.slots.len() as i64);
        }
        for ((holder, quota), more) in asked {
            if known.at_most.get(&holder).is_none_or(|held| held + more > quota) {
                let held = count(tx, &holder).await?;
                known.at_most.insert(holder, held);
            }
        }
        let mut within = vec![true; leases.len()];
        for (lease, within) in leases.iter().zip(&mut within) {
            for (holder, quota) in limits(lease) {
                let held = known.at_most.entry(holder).or_default();
                *held += lease.slots.len() as i64;
                *within &= *held <= quota;
            }
        }
        *self.0.lock() = Some(known);
        Ok(within)
    }
}
