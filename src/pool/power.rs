//! What its user may do to a leased bench as a whole. Each is recorded here, and carried out by
//! [`super::phases`].

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::links::LEASED_PATIENCE;
use super::roles::Wanted;
use super::site::in_time;
use super::{Pool, Refusal, Site};
use crate::ids::BenchId;
use crate::store::{Lease, Phase, Slot, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Reboot,
    /// Keeps its files, and frees its CPUs and memory.
    Stop,
    PowerOn,
    /// Replaces it with a clean bench of the same name.
    Reset,
}

impl Slot {
    pub fn is_settled(&self) -> bool {
        self.bench.is_some() && self.phase.is_none_or(Phase::is_settled)
    }

    /// Why it has no running bench, if it hasn't.
    pub fn check_running(&self) -> Result<(), Refusal> {
        let (name, why) = (&self.name, self.note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default());
        Err(match (self.bench, self.phase) {
            (None, _) => Refusal::Conflict(format!("bench {name} is being reset")),
            (_, None) => {
                Refusal::Gone(format!("bench {name} is gone{why}; `benchyard reset {name}` brings a clean one"))
            }
            (_, Some(Phase::Stopped)) => {
                Refusal::Conflict(format!("bench {name} is stopped{why}; `benchyard power on {name}` starts it"))
            }
            (_, Some(Phase::Waiting)) => Refusal::Conflict(format!("bench {name} is waiting for room to start in")),
            _ => return Ok(()),
        })
    }
}

impl Lease {
    fn is_joining(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot.phase, Some(Phase::Joining | Phase::Rejoining)))
    }
}

impl Pool {
    fn site_of(&self, slot: &Slot) -> Result<&Site> {
        self.site(slot.provider.as_deref().unwrap_or_default())
    }

    /// An active lease, once its benches are joined and the one in `slot` is not changing.
    pub(super) async fn at_rest(&self, mut lease: Lease, slot: usize) -> Result<Lease> {
        let mut changes = None;
        while lease.is_usable() && (lease.is_joining() || lease.slots[slot].phase.is_some_and(Phase::is_changing)) {
            let site = self.site_of(&lease.slots[slot])?;
            match &mut changes {
                None => changes = Some(self.lease_changes.subscribe(lease.id)),
                Some(changes) => {
                    if let (Err(_), Err(why)) = (timeout(LEASED_PATIENCE, changes.fired()).await, site.health()) {
                        bail!(Refusal::Away(format!("provider {} is not ready: {why}", site.name)));
                    }
                }
            }
            lease = self.lease_by_id(lease.id).await?;
        }
        ensure!(lease.is_usable(), lease.inactive());
        Ok(lease)
    }

    /// Waits until a bench runs and has joined the rest of its lease.
    pub async fn await_running(&self, bench: BenchId) -> Result<()> {
        let gone = || Refusal::Gone(format!("bench {bench} was replaced by a reset"));
        let lease = self.store.find_lease(&bench.to_string()).await?.ok_or_else(gone)?;
        let slot = lease.slot_named(&bench.to_string()).ok_or_else(gone)?;
        let slot = &self.at_rest(lease, slot).await?.slots[slot];
        ensure!(slot.bench == Some(bench), gone());
        Ok(slot.check_running()?)
    }

    /// Begins a change. Asking for what is so already, or under way, is no error.
    pub async fn change(&self, caller: &Token, reference: &str, change: Change) -> Result<Lease> {
        let (mut lease, position) = self.find_slot(caller, reference).await?;
        if change == Change::Reset {
            caller.may_end(&lease)?;
        }
        loop {
            ensure!(lease.is_usable(), lease.inactive());
            let slot = &lease.slots[position];
            let site = self.site_of(slot)?;
            if let Some(why) = site.provider.cannot_stop().filter(|_| change != Change::Reset) {
                bail!(Refusal::Invalid(format!(
                    "provider {} neither stops nor reboots benches, because {why}; `benchyard reset {}` gives a clean one",
                    site.name, slot.name
                )));
            }
            let to = match (change, slot.phase) {
                (Change::Reset, _) => None,
                (_, None) => return Err(slot.check_running().err().unwrap_or(lease.inactive()).into()),
                (Change::Stop, Some(Phase::Stopping | Phase::Stopped)) => return Ok(lease),
                (Change::Stop, Some(Phase::Waiting)) => Some(Phase::Stopped),
                (Change::Stop, Some(Phase::Running)) => Some(Phase::Stopping),
                (Change::Reboot, Some(Phase::Running)) => Some(Phase::Rebooting),
                (Change::Reboot | Change::PowerOn, Some(Phase::Stopped)) => Some(Phase::Waiting),
                (Change::Reboot | Change::PowerOn, Some(Phase::Waiting | Phase::Booting | Phase::Rebooting))
                | (Change::PowerOn, Some(Phase::Running)) => return Ok(lease),
                (_, Some(_)) => {
                    lease = self.at_rest(lease, position).await?;
                    continue;
                }
            };
            let Some(bench) = slot.bench else { return Ok(lease) };
            let begun = match to.zip(slot.phase) {
                Some((to, from)) => self.shift(bench, from, to, None).await?,
                None => self.reset(&lease, slot, bench).await?,
            };
            lease = self.lease_by_id(lease.id).await?;
            if begun {
                return Ok(lease);
            }
        }
    }

    /// Nothing is destroyed for a bench that could not come.
    async fn check_replaceable(&self, lease: &Lease, slot: &Slot) -> Result<()> {
        let refuse = |why: String| {
            Refusal::Conflict(format!("bench {} stays as it is, because no clean one could come: {why}", slot.name))
        };
        self.require_role(&slot.role).await?;
        let roles = self.lab.roles();
        let Wanted { valid, problems } = roles.get(&slot.role).ok_or_else(|| roles.unknown(&slot.role))?;
        let valid = valid.filter(|_| !lease.require_current || problems.is_none());
        let (role, _) = valid.ok_or_else(|| refuse(problems.unwrap_or_default()))?;
        let (mut sites, draining) = (self.sites_for(&role).map_err(refuse)?, self.store.draining().await?);
        sites.retain(|site, _| {
            !draining.contains(site) && (lease.slots.len() == 1 || slot.provider.as_ref() == Some(site))
        });
        ensure!(!sites.is_empty(), refuse("its provider is draining, or the role runs there no more".into()));
        Ok(())
    }

    async fn reset(&self, lease: &Lease, slot: &Slot, bench: BenchId) -> Result<bool> {
        self.check_replaceable(lease, slot).await?;
        ensure!(
            self.store.reset(lease.id, bench).await?,
            Refusal::Conflict(format!(
                "the benches of lease {} are changing; try again when `benchyard leases` shows them all",
                lease.id
            ))
        );
        self.links.close(bench);
        self.lease_changes.fire(&lease.id);
        self.wake();
        Ok(true)
    }

    /// What a VM printed on its serial port, or a container on its first process's output.
    pub async fn console(&self, caller: &Token, reference: &str) -> Result<Vec<u8>> {
        let (lease, slot) = self.find_slot(caller, reference).await?;
        let bench = lease.leased(slot)?.bench;
        let site = self.site_of(&lease.slots[slot])?;
        let read = in_time("read the console", site.provider.console(bench)).await;
        Ok(read.map_err(|error| Refusal::Unreachable(format!("cannot read the console of {bench}: {error:#}")))?)
    }
}
