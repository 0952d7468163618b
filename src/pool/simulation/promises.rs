//! The design's promises, as checks on each write, each call to a provider and each finished plan.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use super::calls::{Call, Host};
use super::lab::ROLES;
use super::yard::{CAPACITY, Yard};
use crate::ids::{BenchId, LeaseId, SnapshotId};
use crate::moment::Moment;
use crate::pool::site::origin_of;
use crate::store::{Bench, BenchState, Holder, Lease, LeaseState, Phase, Slot, Snapshot, SnapshotState};

#[derive(Default)]
pub struct View {
    pub snapshots: Vec<Snapshot>,
    pub benches: Vec<Bench>,
    pub leases: Vec<Lease>,
}

impl View {
    pub fn bench(&self, id: BenchId) -> Option<&Bench> {
        self.benches.iter().find(|bench| bench.id == id)
    }

    pub fn lease(&self, id: LeaseId) -> Option<&Lease> {
        self.leases.iter().find(|lease| lease.id == id)
    }

    fn snapshot(&self, id: SnapshotId) -> Option<&Snapshot> {
        self.snapshots.iter().find(|snapshot| snapshot.id == id)
    }

    pub fn source(&self, bench: &Bench) -> &Snapshot {
        self.snapshot(bench.snapshot).expect("a bench pins its snapshot")
    }

    pub fn of_role<'a>(&'a self, role: &'a str) -> impl Iterator<Item = &'a Bench> {
        self.benches.iter().filter(move |bench| self.source(bench).role == role)
    }
}

/// What the checks know beyond the store.
#[derive(Default)]
pub struct Memory {
    pub served: BTreeMap<BenchId, LeaseId>,
    /// The last snapshot to pass, by role and provider.
    passed: BTreeMap<(String, String), SnapshotId>,
    /// The leases for which a user has asked that.
    pub released: BTreeSet<LeaseId>,
    pub reset: BTreeSet<LeaseId>,
    pub made_late: BTreeSet<BenchId>,
    pub hung_prepare: bool,
    /// A pass goes by the time and the quotas at its start. These are the latest and the loosest since
    /// the last pass ended; a user who is not listed has had no quota.
    pub latest: Moment,
    pub quotas: BTreeMap<String, u32>,
    pub quotas_changed: bool,
}

impl Yard {
    pub fn runs(&self, bench: BenchId) -> bool {
        self.hosts.iter().any(|host| host.machines.runs(bench))
    }

    pub fn has_machine(&self, bench: BenchId) -> bool {
        self.hosts.iter().any(|host| host.machines.has(bench))
    }

    pub(super) fn check_hosts(&self) -> Result<()> {
        ensure!(self.hosts.iter().all(|host| host.machines.spares_what_is_foreign()), "something foreign was touched");
        Ok(())
    }

    /// Nothing that is in use is stopped or removed.
    pub(super) fn check_call(&self, host: &Host, call: &Call) -> Result<()> {
        let view = &self.view;
        let harms = match call {
            Call::Create(machine) => view.bench(machine.bench).is_none(),
            // A builder gets a new machine after each layer.
            Call::Destroy(bench) => view
                .bench(*bench)
                .is_some_and(|bench| !matches!(bench.state, BenchState::Destroying | BenchState::Building)),
            Call::Stop(bench) => view
                .bench(*bench)
                .is_some_and(|bench| (bench.state, bench.phase) == (BenchState::Leased, Phase::Running)),
            Call::Remove(part) => view.snapshots.iter().any(|snapshot| {
                let leased = |bench: &Bench| bench.snapshot == snapshot.id && bench.state == BenchState::Leased;
                let over = matches!(snapshot.state, SnapshotState::Failed | SnapshotState::Retired);
                snapshot.provider == host.name
                    && (!over || view.benches.iter().any(leased))
                    && origin_of(snapshot).is_ok_and(|origin| origin.parts.contains(&part.name))
            }),
            _ => false,
        };
        ensure!(!harms, "`{call}` on {} goes against the store", host.name);
        Ok(())
    }

    /// Once nothing waits for the store, the last plan has seen all of it.
    pub(super) async fn check_plan(&mut self) -> Result<()> {
        for lease in self.view.leases.iter().filter(|lease| lease.state == LeaseState::Waiting) {
            let told = self.pool().waiting(lease).is_some_and(|told| told.position > 0 && !told.reason.is_empty());
            ensure!(told, "lease {} waits without a reason or a place", lease.id);
        }
        self.memory.latest = Moment::now();
        if std::mem::take(&mut self.memory.quotas_changed) {
            let of_user = |(holder, quota)| if let Holder::User(user) = holder { Some((user, quota)) } else { None };
            self.memory.quotas = self.observer.quotas().await?.0.into_iter().filter_map(of_user).collect();
        }
        Ok(())
    }

    pub(super) async fn check_write(&mut self) -> Result<()> {
        let (snapshots, benches) = self.observer.machines().await?;
        let leases = self.observer.live_leases().await?;
        let before = std::mem::replace(&mut self.view, View { snapshots, benches, leases });
        self.check_snapshots(&before)?;
        self.check_benches(&before)?;
        self.check_limits(&before)?;
        self.check_hand_overs(&before).await?;
        for lease in &before.leases {
            self.check_survival(lease).await?;
        }
        Ok(())
    }

    fn check_snapshots(&mut self, before: &View) -> Result<()> {
        for snapshot @ Snapshot { id, role, version, provider, state, .. } in &self.view.snapshots {
            let was = before.snapshot(*id).map(|was| was.state);
            if was == Some(*state) {
                continue;
            }
            self.trace.note(format!("  snapshot {id} of {role} {version} on {provider} is {state:?}"));
            if *state == SnapshotState::Serving {
                self.memory.passed.insert((role.clone(), provider.clone()), *id);
            }
            let will_do = |old: &Snapshot| {
                (&old.role, &old.version, &old.provider) == (role, version, provider)
                    && old.state == SnapshotState::Serving
                    && !old.stale
            };
            let in_vain = snapshot.state == SnapshotState::Building && before.snapshots.iter().any(will_do);
            ensure!(!in_vain, "role {role} is built anew, although its version is the same");
        }
        Ok(())
    }

    fn check_benches(&mut self, before: &View) -> Result<()> {
        for bench @ Bench { id, state, phase, .. } in &self.view.benches {
            let was = before.bench(*id).map(|was| (was.state, was.phase));
            if was != Some((*state, *phase)) {
                self.trace.note(format!("  bench {id} of {} is {state:?}, {phase:?}", bench.snapshot));
            }
            let comes_back = match was {
                Some((BenchState::Leased, _)) => !matches!(state, BenchState::Leased | BenchState::Destroying),
                Some((BenchState::Destroying, _)) => *state != BenchState::Destroying,
                _ => false,
            };
            ensure!(!comes_back, "bench {id} is used again");
            let active = self.view.leases.iter().filter(|lease| lease.state == LeaseState::Active);
            let holders = active.flat_map(|lease| &lease.slots).filter(|slot| slot.bench == Some(*id)).count();
            ensure!(*state != BenchState::Leased || holders == 1, "bench {id} is leased to {holders} leases");
        }
        for Bench { id, .. } in before.benches.iter().filter(|bench| self.view.bench(bench.id).is_none()) {
            self.trace.note(format!("  bench {id} is forgotten"));
            ensure!(!self.has_machine(*id) || self.memory.made_late.contains(id), "bench {id} has lost its record");
        }
        Ok(())
    }

    fn check_limits(&self, before: &View) -> Result<()> {
        let view = &self.view;
        for host in &self.hosts {
            let there = view.benches.iter().filter(|bench| bench.takes_room()).map(|bench| view.source(bench));
            let cpus: u32 = there.filter(|source| source.provider == host.name).map(|source| source.cpus).sum();
            ensure!(cpus <= CAPACITY, "benches have {cpus} CPUs on {}, over its capacity", host.name);
        }
        for (role, max) in ROLES.into_iter().filter_map(|(role, _, _, max)| Some((role, max? as usize))) {
            let counted = || view.of_role(role).filter(|bench| !bench.parked);
            let leased = counted().filter(|bench| bench.state == BenchState::Leased).count();
            ensure!(leased <= max, "{leased} benches of role {role} are leased, over its max");
            // A rollout's bench comes on top, and idle ones on a provider that is away don't count.
            for new in counted().filter(|bench| before.bench(bench.id).is_none()) {
                let serves = |bench: &&Bench| bench.snapshot == new.snapshot && bench.state != BenchState::Destroying;
                ensure!(counted().filter(serves).count() <= max, "bench {} is over the max of role {role}", new.id);
            }
        }
        Ok(())
    }

    async fn check_hand_overs(&mut self, before: &View) -> Result<()> {
        for lease @ Lease { id, state, owner, .. } in &self.view.leases {
            if before.lease(*id).is_none_or(|was| was.state != *state) {
                self.trace.note(format!("  lease {id} is {state:?}"));
                let held =
                    self.view.leases.iter().filter(|held| held.owner == *owner && held.state == LeaseState::Active);
                let held = held.map(|held| held.slots.len() as u32).sum::<u32>();
                let within = self.memory.quotas.get(owner).is_none_or(|quota| held <= *quota);
                ensure!(*state == LeaseState::Waiting || within, "{owner} has {held} benches, over the quota");
                let filled = lease.slots.iter().all(|slot| slot.bench.is_some() == (*state == LeaseState::Active));
                ensure!(filled, "lease {id} has only some of its benches");
            }
            for (slot, bench) in lease.slots.iter().filter_map(|slot| Some((slot, slot.bench?))) {
                if let Some(first) = self.memory.served.insert(bench, *id) {
                    ensure!(first == *id, "bench {bench} serves lease {id} after {first}");
                    continue;
                }
                let warm = before.bench(bench).is_some_and(|was| was.state == BenchState::Warm);
                ensure!(warm, "bench {bench} was handed over without being warm");
                let provider = slot.provider.clone().context("a bench has a provider")?;
                ensure!(!self.observer.draining().await?.contains(&provider), "{provider} serves although it drains");
                let passed = self.memory.passed.get(&(slot.role.clone(), provider));
                ensure!(passed == slot.snapshot.as_ref(), "lease {id} got an old version after a new one had passed");
            }
        }
        Ok(())
    }

    /// Only its user, its time or the death of its machines takes a lease or one of its benches away.
    async fn check_survival(&mut self, was: &Lease) -> Result<()> {
        let id = was.id;
        let is_gone =
            |slot: &Slot| slot.provider.as_deref() == Some("pods") && !slot.bench.is_some_and(|id| self.runs(id));
        if let Some(lease) = self.view.lease(id) {
            for (old, new) in was.slots.iter().zip(&lease.slots).filter(|(old, _)| old.phase.is_some()) {
                let kept = new.bench == old.bench && new.phase.is_some();
                ensure!(kept || is_gone(old) || self.memory.reset.contains(&id), "lease {id} has lost {}", old.name);
            }
            return Ok(());
        }
        let lease = self.observer.lease(id).await?.context("a lease has vanished")?;
        let (due, why) = (was.due_at() <= self.memory.latest, lease.error.unwrap_or_default());
        let rightly = match lease.state {
            LeaseState::Released => self.memory.released.contains(&id),
            LeaseState::Expired => was.state == LeaseState::Active && due,
            LeaseState::Refused => was.state == LeaseState::Waiting && (due || !why.starts_with("gave up")),
            LeaseState::Lost => {
                was.slots.iter().all(is_gone) || was.slots.iter().any(|slot| slot.phase == Some(Phase::Joining))
            }
            LeaseState::Waiting | LeaseState::Active => false,
        };
        self.trace.note(format!("  lease {id} is {:?}", lease.state));
        ensure!(rightly, "lease {id} ended as {:?} without cause ({why})", lease.state);
        Ok(())
    }
}
