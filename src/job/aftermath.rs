//! A bench on which to look into a run: the one that was kept, or a clean one like it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::{Order, Runs};
use crate::ids::RunId;
use crate::lab::Variant;
use crate::pool::{LeaseRequest, Refusal};
use crate::store::{Lease, LeaseState, Token};

impl Runs {
    /// A job's kept bench is shared with any tester who asks, unless the job had secrets.
    pub async fn enter_kept(&self, caller: &Token, id: RunId) -> Result<Lease> {
        let run = self.own(caller, id).await?;
        let lease =
            self.lease_of(&run).await?.filter(|lease| run.state.is_final() && lease.state == LeaseState::Active);
        let Some(lease) = lease else {
            bail!(Refusal::Gone(format!("run {id} has no kept bench; ask for a fresh one like it")));
        };
        if caller.may_use(&lease).is_ok() {
            return Ok(lease);
        }
        ensure!(
            Order::of(&run)?.job.is_some_and(|job| job.secrets.is_empty()),
            Refusal::Forbidden(format!(
                "the job's secrets may still be on this bench; ask an admin to share lease {} with you, or take a fresh bench",
                lease.id
            ))
        );
        self.pool.store.share(lease.id, &caller.user).await?;
        self.pool.lease_by_id(lease.id).await
    }

    /// The same roles, image and version that the run had, for a person.
    pub async fn lease_like(&self, caller: &Token, id: RunId) -> Result<Lease> {
        let run = self.get(id).await?;
        let none = || Refusal::Conflict(format!("run {id} has had no bench"));
        let (lease, mut wishes) = (self.lease_of(&run).await?.ok_or_else(none)?, Vec::new());
        for (position, slot) in lease.slots.iter().enumerate() {
            let had = run.snapshot.filter(|_| position == run.slot).or(slot.snapshot).ok_or_else(none)?;
            let Variant { role, image, .. } = Variant::of(&slot.role);
            let wish = LeaseRequest {
                roles: vec![role.into()],
                name: None,
                image: image.map(Into::into),
                reference: self.former_commit(self.pool.store.snapshot(had).await?),
                with_secrets: false,
                priority: None,
                ttl: self.pool.ttl_or_default(None)?,
                wait: Duration::from_secs(3600),
                require_current: true,
                personal: true,
                tentative: false,
            };
            let label = slot.name.strip_suffix(&lease.id.suffix()).unwrap_or(&slot.name);
            wishes.push((label.into(), wish));
        }
        self.pool.open_lease(self.pool.draft_together(caller, wishes).await?).await
    }
}
