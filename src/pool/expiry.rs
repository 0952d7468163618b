//! What time does to a lease. A personal one is warned of first, then stopped for a grace period.

use std::time::Duration;

use anyhow::Result;
use tracing::info;

use super::Pool;
use crate::moment::Moment;
use crate::store::{Lease, LeaseState};

impl Pool {
    /// Whether its owner should be warned that it expires.
    pub fn expires_soon(&self, lease: &Lease) -> bool {
        lease.is_usable() && !lease.tentative && self.warning_time(lease) <= Moment::now()
    }

    /// How long its benches would be kept after its deadline, if at all.
    pub fn grace_of(&self, lease: &Lease) -> Option<Duration> {
        let can_stop = |provider: &String| self.cannot_stop(provider).is_none();
        let keeps = lease.slots.iter().any(|slot| slot.phase.is_some() && slot.provider.as_ref().is_some_and(can_stop));
        Some(self.settings.leases.grace.0)
            .filter(|grace| lease.personal && !lease.tentative && keeps && !grace.is_zero())
    }

    fn warning_time(&self, lease: &Lease) -> Moment {
        lease.deadline - self.settings.leases.warn_before.0.min(lease.ttl.0 / 2)
    }

    /// When the reconciler has to look at it.
    pub(super) fn due_times(&self, lease: &Lease) -> impl Iterator<Item = Moment> + use<> {
        lease.personal.then(|| self.warning_time(lease)).into_iter().chain([lease.due_at()])
    }

    /// Returns the leases that are left.
    pub(super) async fn expire_leases(&self, now: Moment) -> Result<Vec<Lease>> {
        let mut leases = self.store.live_leases().await?;
        let is_due = |lease: &Lease| lease.state == LeaseState::Active && lease.due_at() <= now;
        if leases.iter().any(is_due) {
            for lease in leases.iter().filter(|lease| is_due(lease)) {
                self.expire(lease, now).await?;
            }
            leases = self.store.live_leases().await?;
        }
        let untold = leases.iter().filter(|lease| {
            lease.personal
                && lease.told_of != lease.due_at()
                && (lease.grace_until.is_some() || self.expires_soon(lease))
        });
        self.untold.send_if_modified(|last| {
            *last = untold.cloned().collect();
            !last.is_empty()
        });
        Ok(leases)
    }

    async fn expire(&self, lease: &Lease, now: Moment) -> Result<()> {
        match self.grace_of(lease).filter(|_| lease.grace_until.is_none()) {
            // From now and not from its deadline, which may have passed while the server was down.
            Some(grace) => {
                if self.store.begin_grace(lease.id, now, now + grace).await? {
                    info!(lease = %lease.id, "expired; stopping its benches for the grace period");
                    self.lease_changes.fire(&lease.id);
                }
            }
            None => {
                if self.store.expire(lease.id, now).await? {
                    info!(lease = %lease.id, "expired");
                    self.ended(lease);
                }
            }
        }
        Ok(())
    }
}
