//! With the faults off, all must come right by itself, and nothing may be left over.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::calls::Fate;
use super::lab::{ROLES, Shape};
use super::story::USERS;
use super::yard::{HOUR, MINUTE, Yard, request, user};
use crate::ids::{BenchId, LeaseId};
use crate::pool::LeaseRequest;
use crate::pool::site::{DEADLINE, origin_of, parts_of};
use crate::provider::Provider;
use crate::store::{BenchState, Holder, Lease, LeaseState, Phase, Slot, SnapshotState};

impl Yard {
    pub async fn lease(&mut self, asked: LeaseRequest) -> Result<LeaseId> {
        Ok(self.ask("lease", async move |pool| pool.lease(&user(USERS[0]), asked).await).await?.id)
    }

    pub async fn release(&mut self, id: LeaseId) -> Result<()> {
        self.memory.released.insert(id);
        self.ask("release", async move |pool| pool.release(id).await).await.map(drop)
    }

    /// The bench of a lease that has been granted.
    pub fn bench_of(&self, id: LeaseId) -> Result<BenchId> {
        let lease = self.view.lease(id).context("the lease is over")?;
        lease.slots[0].bench.with_context(|| format!("the lease waits: {:?}", self.pool().waiting(lease)))
    }

    pub async fn granted(&mut self, id: LeaseId) -> Result<BenchId> {
        self.until(6 * MINUTE, async |yard| yard.bench_of(id).map(drop)).await?;
        self.bench_of(id)
    }

    pub fn bench_ids(&self) -> Vec<BenchId> {
        self.view.benches.iter().map(|bench| bench.id).collect()
    }

    pub async fn end(&mut self) -> Result<()> {
        self.rule = Box::new(|_, _| Some(Fate::Succeeds));
        self.lab.roles.iter_mut().for_each(|role| role.shape = Shape::Good);
        self.push().await?;
        (self.memory.quotas, self.memory.quotas_changed) = (Default::default(), true);
        self.ask("lift drains and quotas", async |pool| {
            for name in USERS {
                pool.store.set_quota(&Holder::User(name.into()), None).await?;
            }
            pool.drain("vms", false).await.and(pool.drain("pods", false).await)
        })
        .await?;
        // Calls that hang are left to their deadlines.
        self.pass(if self.memory.hung_prepare { 2 * HOUR } else { DEADLINE }).await?;
        self.settle().await?;
        while !self.strays.is_empty() {
            self.land_stray(0).await?;
        }
        self.serve_all().await?;
        self.converge().await?;

        let before = self.bench_ids();
        self.push().await?;
        self.idle_for(MINUTE / 20).await?;
        ensure!(self.bench_ids() == before, "a commit that changed no version replaced a bench");
        let asked = self.lease(LeaseRequest { require_current: true, ..request(&["web"]) }).await?;
        self.bench_of(asked).map(drop)
    }

    /// Gives back each lease once it is whole, so that all who wait must get their turn.
    async fn serve_all(&mut self) -> Result<()> {
        // A reset or a power-on waits for as long as its lease lasts, perhaps for what another such holds.
        let is_served = |lease: &&Lease| {
            let changes = |slot: &Slot| slot.phase.is_some_and(Phase::is_changing);
            lease.state == LeaseState::Active && !lease.slots.iter().any(changes)
        };
        while !self.view.leases.is_empty() {
            self.until(20 * MINUTE, async |yard| {
                let (pool, leases) = (yard.pool(), &yard.view.leases);
                let told: Vec<_> = leases.iter().map(|lease| (lease.id, pool.waiting(lease))).collect();
                ensure!(leases.is_empty() || leases.iter().any(|lease| is_served(&lease)), "none is served: {told:?}");
                Ok(())
            })
            .await?;
            if let Some(id) = self.view.leases.iter().find(is_served).map(|lease| lease.id) {
                self.release(id).await?;
            }
        }
        Ok(())
    }

    pub async fn converge(&mut self) -> Result<()> {
        self.until(20 * MINUTE, async |yard| yard.is_in_order().await).await
    }

    /// Each pool is full and current, and the hosts have just what the store knows of.
    async fn is_in_order(&self) -> Result<()> {
        let (view, pool) = (&self.view, self.pool());
        for bench in view.benches.iter().filter(|bench| bench.state != BenchState::Leased) {
            let well = self.hosts.iter().any(|host| host.machines.is_well(bench.id));
            ensure!(bench.state == BenchState::Warm && well, "bench {} is {:?}", bench.id, bench.state);
        }
        for (role, _, warm, _) in ROLES {
            let found = view.of_role(role).filter(|bench| bench.state == BenchState::Warm).count();
            ensure!(found == warm as usize, "role {role} has {found} warm: {:?}", pool.reasons.lock().pools.get(role));
        }
        let used = || view.snapshots.iter().filter(|snapshot| snapshot.state != SnapshotState::Failed);
        for snapshot in used() {
            let current = pool.roles().terms(&snapshot.role).version.as_ref() == Some(&snapshot.version);
            ensure!(snapshot.state == SnapshotState::Serving && current && !snapshot.stale, "{snapshot:?} is left");
        }
        for host in &self.hosts {
            let found = host.machines.list().await?;
            let leaked = found.machines.iter().find(|&&bench| view.bench(bench).is_none());
            ensure!(leaked.is_none(), "machine {leaked:?} has leaked");
            let origins = used().filter(|snapshot| snapshot.provider == host.name).flat_map(origin_of);
            let mut needed: BTreeSet<_> = origins.flat_map(|origin| origin.parts).collect();
            let layers = self.observer.layers().await?;
            needed.extend(parts_of(&[], layers.iter().filter(|layer| layer.provider == host.name))?);
            let leaked = found.parts.iter().find(|part| !needed.contains(&part.name));
            ensure!(leaked.is_none(), "{leaked:?} has leaked on {}", host.name);
        }
        ensure!(pool.work.lock().is_empty(), "a task is left");
        ensure!(pool.links.count() == view.benches.len(), "a connection's entry has leaked");
        Ok(())
    }
}
