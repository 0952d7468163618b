//! Who may do what with a lease, and sharing it with a colleague.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};

use super::{Pool, Refusal};
use crate::guest::Guest;
use crate::lab::Variant;
use crate::store::{Lease, LeaseState, Phase, Token};

impl Token {
    fn within_scope(&self, names: &[String], what: &str, name: &str) -> Result<(), Refusal> {
        if self.scope.is_all() || names.iter().any(|allowed| allowed == name) {
            return Ok(());
        }
        Err(Refusal::Forbidden(format!("token {} is only for {}; use one for {what} {name}", self.name, self.scope)))
    }

    pub fn may_lease(&self, role: &str) -> Result<(), Refusal> {
        self.within_scope(&self.scope.roles, "role", Variant::of(role).role)
    }

    pub fn may_steer(&self, job: &str) -> Result<(), Refusal> {
        self.within_scope(&self.scope.jobs, "job", job)
    }

    fn covers(&self, lease: &Lease) -> Result<(), Refusal> {
        lease.slots.iter().try_for_each(|slot| self.may_lease(&slot.role))
    }

    /// Refuses what is another user's and not shared with this one, unless this is an admin's token.
    pub fn may_use(&self, lease: &Lease) -> Result<(), Refusal> {
        if lease.shared_with.contains(&self.user) { self.covers(lease) } else { self.may_end(lease) }
    }

    /// Releasing, resetting and sharing are for the owner and for admins.
    pub fn may_end(&self, lease: &Lease) -> Result<(), Refusal> {
        let (Lease { id, owner, .. }, user) = (lease, &self.user);
        if self.is_admin() || user == owner {
            return self.covers(lease);
        }
        Err(Refusal::Forbidden(match lease.shared_with.contains(user) {
            true => format!("lease {id} belongs to {owner}; only they or an admin may release, reset or share it"),
            false => format!("lease {id} belongs to {owner}, who has not shared it with {user}"),
        }))
    }
}

impl Pool {
    /// The connection to a running bench that the caller may use. It closes when their share ends.
    pub async fn enter(self: &Arc<Self>, caller: &Token, reference: &str) -> Result<Guest> {
        loop {
            let before = self.shares_ended.load(Ordering::SeqCst);
            let guest = self.reach(self.find_bench(caller, reference).await?).await?;
            // Otherwise the check may be from before a share ended, and the connection from after.
            if self.shares_ended.load(Ordering::SeqCst) == before {
                return Ok(guest);
            }
        }
    }

    /// Doing so twice is no error.
    pub async fn share(&self, caller: &Token, reference: &str, user: &str) -> Result<Lease> {
        let lease = self.find_lease(reference).await?;
        caller.may_end(&lease)?;
        ensure!(matches!(lease.state, LeaseState::Waiting | LeaseState::Active), lease.inactive());
        ensure!(
            user != lease.owner,
            Refusal::Field("user", format!("lease {} belongs to {user}; name a colleague", lease.id))
        );
        ensure!(
            self.store.knows_user(user).await?,
            Refusal::Field(
                "user",
                format!("there is no user `{user}`; check the spelling, or ask an admin to add them")
            )
        );
        if self.store.share(lease.id, user).await? {
            self.lease_changes.fire(&lease.id);
        }
        self.lease_by_id(lease.id).await
    }

    /// Closes every connection to the lease's benches, so that each client is checked again.
    pub async fn unshare(self: &Arc<Self>, caller: &Token, reference: &str, user: &str) -> Result<Lease> {
        let lease = self.find_lease(reference).await?;
        if caller.user != user {
            caller.may_end(&lease)?;
        }
        let (pool, user) = (self.clone(), user.to_owned());
        // A task, because a caller who hangs up must not keep the connections open.
        let end = tokio::spawn(async move {
            let ended = pool.store.unshare(lease.id, &user).await?;
            let lease = pool.lease_by_id(lease.id).await?;
            if ended {
                pool.shares_ended.fetch_add(1, Ordering::SeqCst);
                // In other phases, nobody is connected but we, or the machine is going down.
                let open =
                    lease.slots.iter().filter(|slot| matches!(slot.phase, Some(Phase::Running | Phase::Rejoining)));
                open.filter_map(|slot| slot.bench).for_each(|bench| pool.links.close(bench));
                pool.lease_changes.fire(&lease.id);
                pool.wake();
            }
            Ok(lease)
        });
        end.await?
    }
}
