//! What a seed chooses at each step.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::calls::{Call, Fate};
use super::lab::{ROLES, Shape};
use super::yard::{HOUR, MINUTE, Yard, request, user};
use crate::moment::Moment;
use crate::pool::{Change, LeaseRequest, Pool, Refusal};
use crate::provider::Provider;
use crate::store::{BenchState, Holder, Lease, LeaseState, Priority, SnapshotState};

pub const USERS: [&str; 3] = ["ci", "nightly", "tester"];

struct Story<'a> {
    yard: &'a mut Yard,
    /// In percent. Seeds differ in them, because some faults show only in calm, and others only in a crowd.
    faults: usize,
    haste: usize,
    /// For each host: what befalls all calls that it can, for now.
    spells: [Option<Fate>; 2],
}

pub async fn tell(yard: &mut Yard, steps: u64) -> Result<()> {
    let (faults, haste) = (yard.dice.pick(&[0, 2, 5, 15]), yard.dice.pick(&[3, 6, 12]));
    let mut story = Story { yard, faults, haste, spells: [None; 2] };
    while story.yard.steps < steps {
        story.go_on().await?;
    }
    Ok(())
}

impl Story<'_> {
    /// Some races last only a few steps, so that chance alone would seldom enter them.
    async fn seize_moment(&mut self) -> Result<()> {
        let (view, caller) = (&self.yard.view, user(self.yard.dice.pick(&USERS)));
        let outdated = |role: &&str| {
            view.of_role(role)
                .any(|bench| bench.state == BenchState::Warm && view.source(bench).state == SnapshotState::Retired)
        };
        if let Some(role) = ROLES.map(|(role, ..)| role).into_iter().find(outdated) {
            let lease = async move |pool: Arc<Pool>| pool.lease(&caller, request(&[role])).await;
            return self.request(format!("a lease of {role}, whose old version is still warm"), lease).await;
        }
        let is_due = |lease: &&Lease| lease.state == LeaseState::Active && lease.due_at() <= Moment::now();
        match view.leases.iter().find(is_due).map(|lease| lease.id) {
            Some(id) => {
                self.request(format!("extend {id}, which is due"), async move |pool| pool.extend(id, MINUTE).await)
                    .await
            }
            None => Ok(()),
        }
    }

    async fn go_on(&mut self) -> Result<()> {
        if self.yard.dice.percent(10) {
            self.seize_moment().await?;
        }
        let yard = &mut *self.yard;
        let (calls, store) = (yard.pending.lock().len(), yard.store_is_awaited());
        if (store || calls > 0) && !yard.dice.percent(if store { self.haste } else { 15 }) {
            let index = yard.dice.below(calls + 3 * usize::from(store));
            return if index < calls { self.answer(index).await } else { yard.admit().await };
        }
        match yard.dice.below(100) {
            0..30 => {
                let most = yard.dice.pick(&[500, 1000, 1000, 2000, 2000, 4000, 4000, 20_000, 90_000]);
                let time = Duration::from_millis(1 + yard.dice.below(most) as u64);
                yard.pass(time).await
            }
            30..55 => self.lease().await,
            55..88 => self.use_lease().await,
            88..93 => self.administer().await,
            _ => self.mishap().await,
        }
    }

    async fn answer(&mut self, index: usize) -> Result<()> {
        use Fate::*;
        let (host, call) = {
            let pending = &self.yard.pending.lock()[index];
            (usize::from(pending.host.has_pods), pending.call.clone())
        };
        let possible: &[Fate] = match call {
            Call::Ask(_) | Call::Prepare => &[Fails, Fails, Fails, Fails, FailsAfterEffect, Hangs],
            Call::List => &[Fails, Hangs, Stale, Stale, Empty],
            Call::Create(_) => &[Fails, FailsAfterEffect, Hangs, Late, Twice, NoRoom, Sick],
            _ => &[Fails, FailsAfterEffect, Hangs, Late, Twice],
        };
        // These are frequent, and each failure sets the whole provider aside.
        let spared = matches!(call, Call::Ask("probe" | "inspect")) && self.yard.dice.percent(90);
        let fate = match self.spells[host].filter(|spell| possible.contains(spell)) {
            Some(spell) => spell,
            None if !spared && self.yard.dice.percent(self.faults) => self.yard.dice.pick(possible),
            None => Succeeds,
        };
        self.yard.decide(index, fate).await
    }

    /// A request may be refused, but must not fail.
    async fn request<T, F: Future<Output = Result<T>> + Send + 'static>(
        &mut self,
        what: String,
        request: impl FnOnce(Arc<Pool>) -> F,
    ) -> Result<()> {
        let checked = |pool| {
            let request = request(pool);
            async {
                if let Some(error) = request.await.err().filter(|error| !error.is::<Refusal>()) {
                    tracing::error!("a request failed: {error:#}");
                }
            }
        };
        self.yard.begin(what, checked).await.map(drop)
    }

    async fn lease(&mut self) -> Result<()> {
        if self.yard.view.leases.len() >= 7 {
            return self.use_lease().await;
        }
        let dice = &mut self.yard.dice;
        let count = dice.pick(&[1, 1, 1, 1, 2, 2, 3]);
        let roles: Vec<_> = (0..count).map(|_| dice.pick(&["web", "web", "db", "tool"])).collect();
        let asked = LeaseRequest {
            ttl: dice.pick(&[MINUTE / 20, MINUTE / 3, 2 * MINUTE, HOUR]),
            wait: dice.pick(&[Duration::ZERO, MINUTE / 6, 5 * MINUTE, 12 * HOUR]),
            priority: dice.percent(20).then_some(Priority::Low),
            require_current: dice.percent(15),
            personal: dice.percent(30),
            ..request(&roles)
        };
        let caller = user(dice.pick(&USERS));
        let what = format!("{} leases {roles:?}", caller.name);
        self.request(what, async move |pool| pool.lease(&caller, asked).await).await
    }

    async fn use_lease(&mut self) -> Result<()> {
        let yard = &mut *self.yard;
        if yard.view.leases.is_empty() {
            return yard.pass(Duration::from_secs(1)).await;
        }
        let lease = yard.dice.pick(&yard.view.leases);
        let (id, caller, slot) = (lease.id, user(&lease.owner), yard.dice.pick(&lease.slots).name);
        match yard.dice.below(10) {
            0..4 => {
                yard.memory.released.insert(id);
                self.request(format!("release {id}"), async move |pool| pool.release(id).await).await
            }
            4..6 => {
                let ttl = yard.dice.pick(&[MINUTE / 12, MINUTE]);
                self.request(format!("extend {id} by {ttl:?}"), async move |pool| pool.extend(id, ttl).await).await
            }
            _ => {
                let change = yard.dice.pick(&[Change::Reset, Change::Stop, Change::PowerOn, Change::Reboot]);
                yard.memory.reset.extend((change == Change::Reset).then_some(id));
                let what = format!("{change:?} {slot}");
                self.request(what, async move |pool| pool.change(&caller, &slot, change).await).await
            }
        }
    }

    async fn administer(&mut self) -> Result<()> {
        use Shape::*;
        let yard = &mut *self.yard;
        let (index, dice) = (yard.dice.below(ROLES.len()), &mut yard.dice);
        let (role, (name, _, _, max)) = (&mut yard.lab.roles[index], ROLES[index]);
        match dice.below(12) {
            0..4 => {
                let worst = if max.is_none() { Deleted } else { Good };
                role.shape = dice.pick(&[Good, Good, Good, Good, FailsAStep, NeverReady, Invalid, worst, worst]);
                // An earlier version may come back.
                role.edition = dice.below(4);
                yard.push().await
            }
            4 => {
                role.runs_on = dice.pick(&["vms", "pods", "vms, pods", "container"]);
                yard.push().await
            }
            5 => yard.push().await,
            6 => self.request(format!("rebuild {name}"), async move |pool| pool.rebuild(name).await).await,
            7..10 => {
                let (host, on) = (dice.pick(&yard.hosts).name, dice.percent(25));
                self.request(format!("drain {host}: {on}"), async move |pool| pool.drain(host, on).await).await
            }
            _ => {
                let (name, quota) = (dice.pick(&USERS), dice.pick(&[None, Some(1), Some(2), Some(3)]));
                yard.memory.quotas_changed = true;
                yard.memory.quotas.entry(name.into()).and_modify(|most| *most = quota.unwrap_or(u32::MAX).max(*most));
                let set = async move |pool: Arc<Pool>| {
                    pool.store.set_quota(&Holder::User(name.into()), quota).await.map(|()| pool.wake())
                };
                self.request(format!("the quota of {name} is {quota:?}"), set).await
            }
        }
    }

    async fn mishap(&mut self) -> Result<()> {
        let yard = &mut *self.yard;
        match yard.dice.below(40) {
            0..4 => yard.restart().await,
            4 => {
                let hours = yard.dice.pick(&[-5, -1, 1, 5]);
                yard.step_clock(hours).await
            }
            5..8 => {
                let time = yard.dice.pick(&[6 * MINUTE, 6 * MINUTE, 6 * MINUTE, 3 * HOUR]);
                yard.pass(time).await
            }
            8..11 if self.spells == [None; 2] => {
                self.spells[yard.dice.below(2)] = Some(yard.dice.pick(&[Fate::Fails, Fate::NoRoom, Fate::Sick]));
                Ok(())
            }
            8..24 if self.spells != [None; 2] => {
                self.spells = [None; 2];
                Ok(())
            }
            11..30 if !yard.strays.is_empty() => {
                let index = yard.dice.below(yard.strays.len());
                yard.land_stray(index).await
            }
            30.. if !yard.view.benches.is_empty() => {
                let (bench, harm) = (
                    yard.dice.pick(&yard.view.benches).id,
                    yard.dice.pick(&["dies", "dies", "vanishes", "hangs", "sickens"]),
                );
                for host in &yard.hosts {
                    match harm {
                        "dies" => host.machines.stop(bench).await?,
                        "vanishes" => host.machines.destroy(bench).await?,
                        "hangs" => host.machines.silence(bench),
                        _ => host.machines.sicken(bench),
                    }
                }
                yard.step(format!("machine {bench} {harm}")).await
            }
            _ => {
                yard.pool().wake();
                yard.step("the reconciler is woken".into()).await
            }
        }
    }
}
