//! Faults that users of other pools report, and what a stepped clock does to such programs.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::calls::{Call, Fate};
use super::lab::Shape;
use super::promises::View;
use super::story::USERS;
use super::yard::{CAPACITY, HOUR, MINUTE, Yard, request, simulate, user};
use crate::ids::{BenchId, LeaseId};
use crate::moment::Moment;
use crate::pool::{Change, LeaseRequest};
use crate::provider::Provider;
use crate::store::{BenchState, LeaseFate, LeaseState, Phase, Run, RunState};

const WEB: usize = 0;
const TOOL: usize = 2;

/// Begins with full pools.
fn scenario(script: impl AsyncFnOnce(&mut Yard) -> Result<()>) {
    let outcome = simulate(0, async |yard| {
        yard.converge().await?;
        script(yard).await
    });
    outcome.unwrap_or_else(|error| panic!("{error:#}"));
}

fn is_of(role: &str, bench: BenchId, view: &View) -> bool {
    view.of_role(role).any(|found| found.id == bench)
}

impl Yard {
    /// Gives the chosen calls this fate, and counts them. All others succeed.
    fn doom(&mut self, fate: Fate, chosen: impl Fn(&Call, &View) -> bool + 'static) -> Rc<Cell<u32>> {
        let count = Rc::new(Cell::new(0));
        let counted = count.clone();
        self.rule = Box::new(move |call, view| {
            counted.set(counted.get() + u32::from(chosen(call, view)));
            Some(if chosen(call, view) { fate } else { Fate::Succeeds })
        });
        count
    }

    fn heal(&mut self) {
        self.doom(Fate::Succeeds, |_, _| false);
    }

    fn count(&self, state: BenchState) -> usize {
        self.view.benches.iter().filter(|bench| bench.state == state).count()
    }

    async fn hold(&mut self, role: &str) -> Result<LeaseId> {
        let lease = self.lease(request(&[role])).await?;
        self.granted(lease).await.map(|_| lease)
    }

    async fn state_of(&self, lease: LeaseId) -> Result<LeaseState> {
        Ok(self.observer.lease(lease).await?.context("the lease has vanished")?.state)
    }
}

#[test]
fn no_record_stays_in_creating_or_deleting_after_a_power_cut() {
    scenario(async |yard| {
        yard.rule = Box::new(|call, _| (!matches!(call, Call::Create(_) | Call::Destroy(_))).then_some(Fate::Succeeds));
        yard.lease(request(&["tool"])).await?;
        let (kept, released) = (yard.hold("web").await?, yard.hold("web").await?);
        yard.release(released).await?;
        for state in [BenchState::Building, BenchState::Starting, BenchState::Destroying] {
            ensure!(yard.count(state) > 0, "no bench is {state:?} when the power goes");
        }
        let cut_short: Vec<_> =
            yard.view.benches.iter().filter(|bench| bench.state != BenchState::Leased).cloned().collect();
        yard.restart().await?;
        for bench in yard.bench_ids() {
            yard.hosts[0].machines.stop(bench).await?;
        }
        yard.heal();
        yard.idle_for(MINUTE / 2).await?;
        ensure!(cut_short.iter().all(|bench| yard.view.bench(bench.id).is_none()), "a record is stuck");
        yard.bench_of(kept)?;
        yard.end().await
    });
}

#[test]
fn a_dead_warm_bench_is_not_picked_first_every_time() {
    scenario(async |yard| {
        let first_in_line = |yard: &Yard| yard.view.of_role("web").next().map(|bench| bench.id).context("none is warm");
        for (hangs, noticed) in [(false, true), (true, true), (true, false)] {
            let dead = first_in_line(yard)?;
            match hangs {
                true => yard.hosts[0].machines.silence(dead),
                false => yard.hosts[0].machines.stop(dead).await?,
            }
            yard.step("the oldest warm bench dies".into()).await?;
            yard.idle_for(if hangs && noticed { 2 * MINUTE } else { Duration::ZERO }).await?;
            let mut picked = 0;
            for _ in 0..3 {
                let lease = yard.hold("web").await?;
                picked += u32::from(yard.bench_of(lease)? == dead);
                yard.release(lease).await?;
            }
            // One that has hung since its last check can't be known, but costs only one lease.
            ensure!(picked == u32::from(!noticed), "the dead bench was handed out {picked} times");
            yard.converge().await?;
            ensure!(!yard.has_machine(dead), "the dead bench is still there");
        }
        Ok(())
    });
}

#[test]
fn benches_that_never_get_ready_are_not_made_without_end() {
    scenario(async |yard| {
        // A new version that never passes, and then clones that stop passing.
        for (shape, fate) in [(Shape::NeverReady, Fate::Succeeds), (Shape::Good, Fate::Sick)] {
            yard.lab.roles[WEB].shape = shape;
            yard.push().await?;
            let made = yard.doom(fate, |call, _| matches!(call, Call::Create(_)));
            let lease = yard.hold("web").await?;
            yard.release(lease).await?;
            yard.idle_for(10 * MINUTE).await?;
            let early = made.replace(0);
            yard.idle_for(10 * MINUTE).await?;
            // By now there is one build, with its trial, and one clone every five minutes.
            ensure!(early <= 20 && (1..=6).contains(&made.get()), "{early} and then {} were made", made.get());
        }
        yard.end().await
    });
}

#[test]
fn failures_that_fill_max_are_named_and_clear_by_themselves() {
    scenario(async |yard| {
        yard.doom(Fate::Fails, |call, _| matches!(call, Call::Destroy(_)));
        for _ in 0..2 {
            let lease = yard.hold("db").await?;
            yard.release(lease).await?;
        }
        let lease = yard.lease(request(&["db"])).await?;
        yard.idle_for(2 * MINUTE).await?;
        let told = format!("{:#}", yard.bench_of(lease).err().context("`max` was passed")?);
        ensure!(told.contains("resist being destroyed"), "the cause is not named: {told}");

        // Each clone now fails half made.
        let failed = yard.doom(Fate::FailsAfterEffect, |call, _| matches!(call, Call::Create(_)));
        yard.idle_for(3 * MINUTE).await?;
        ensure!(failed.get() > 2, "only {} were tried, so failures have filled `max`", failed.get());
        yard.heal();
        yard.release(lease).await?;
        yard.converge().await?;
        yard.hold("db").await.map(drop)
    });
}

#[test]
fn one_pools_failing_clean_up_leaves_room_for_the_others() {
    scenario(async |yard| {
        // Each try at a broken role leaves a machine that can't be destroyed.
        yard.doom(Fate::Fails, |call, view| matches!(call, Call::Destroy(bench) if is_of("tool", *bench, view)));
        yard.lab.roles[TOOL].shape = Shape::FailsAStep;
        yard.push().await?;
        for _ in 0..CAPACITY + 2 {
            let lease = yard.lease(request(&["tool"])).await?;
            yard.idle_for(MINUTE / 6).await?;
            yard.release(lease).await?;
            yard.pass(5 * MINUTE).await?;
        }
        ensure!(yard.view.of_role("tool").count() > 1, "nothing was left behind");
        yard.hold("db").await?;
        yard.end().await
    });
}

#[test]
fn one_pools_hanging_clean_up_holds_up_no_build_of_another() {
    scenario(async |yard| {
        let hung = yard.doom(Fate::Hangs, |call, _| matches!(call, Call::Remove(_)));
        // Or the old snapshot would stay as a layer.
        for layer in yard.observer.layers().await? {
            yard.ask("a layer expires", async move |pool| pool.store.forget_layer(layer.id).await).await?;
        }
        yard.lab.roles[WEB].edition += 1;
        yard.push().await?;
        yard.until(2 * MINUTE, async |_| (hung.get() > 0).then_some(()).context("the old snapshot stays")).await?;
        let lease = yard.lease(request(&["tool"])).await?;
        yard.until(MINUTE / 2, async |yard| yard.bench_of(lease).map(drop)).await?;
        yard.end().await
    });
}

#[test]
fn a_snapshot_that_cannot_be_measured_keeps_none_from_expiring() {
    scenario(async |yard| {
        let lease = yard.hold("tool").await?;
        yard.release(lease).await?;
        yard.converge().await?;
        yard.pass(60 * 24 * HOUR).await?;
        yard.converge().await?;
        let failed = yard.doom(Fate::Fails, |call, _| matches!(call, Call::Ask("size")));
        yard.ask("retention", async |pool| pool.expire_snapshots(&mut Default::default()).await).await?;
        ensure!(failed.get() > 0, "none was measured");
        ensure!(yard.view.snapshots.iter().all(|snapshot| snapshot.role != "tool"), "the unused snapshot stays");
        Ok(())
    });
}

#[test]
fn kept_benches_do_not_exhaust_the_host() {
    scenario(async |yard| {
        let cap = yard.pool().settings.leases.max_kept;
        for _ in 0..CAPACITY + 2 {
            let lease = yard.hold("tool").await?;
            yard.memory.released.insert(lease);
            yard.ask("a run fails, and wants its bench kept", async move |pool| {
                let run = Run { lease: Some(lease), ..Run::new(0, "{}".into()) };
                let (mut tx, fate) = (pool.store.begin().await?, LeaseFate::Kept { until: Moment::now() + HOUR, cap });
                pool.store.insert_run(&mut tx, &run).await?;
                pool.store
                    .finish_run(&mut tx, run.id, RunState::Failed, fate, &Default::default(), |_| Ok("{}".into()))
                    .await?;
                tx.commit().await?;
                pool.wake();
                Ok(())
            })
            .await?;
        }
        ensure!(yard.view.leases.len() == cap as usize, "{} are kept", yard.view.leases.len());
        let other = yard.hold("db").await?;
        yard.release(other).await?;
        yard.pass(HOUR).await?;
        yard.converge().await?;
        ensure!(yard.view.leases.is_empty(), "a kept bench has outlived its time");
        Ok(())
    });
}

#[test]
fn the_sweep_does_not_trust_a_failed_listing() {
    scenario(async |yard| {
        let (lease, leaked) = (yard.hold("web").await?, BenchId::random());
        yard.converge().await?;
        let before = yard.bench_ids();
        yard.hosts[0].machines.plant(leaked);
        for fate in [Fate::Fails, Fate::Empty, Fate::Hangs] {
            let listings = yard.doom(fate, |call, _| matches!(call, Call::List));
            yard.idle_for(2 * MINUTE).await?;
            ensure!(listings.get() > 0 && yard.has_machine(leaked), "no listing was spoilt");
            ensure!(yard.bench_ids() == before && before.iter().all(|&id| yard.runs(id)), "{fate:?} cost a bench");
        }
        // A slow listing holds a bench that was made after the sweep began.
        yard.rule = Box::new(|call, _| (!matches!(call, Call::List)).then_some(Fate::Succeeds));
        yard.until(6 * MINUTE, async |yard| (yard.pending.lock().len() == 2).then_some(()).context("no sweep")).await?;
        yard.hold("web").await?;
        yard.heal();
        yard.converge().await?;
        ensure!(!yard.has_machine(leaked) && yard.runs(yard.bench_of(lease)?), "the wrong machine went");
        Ok(())
    });
}

#[test]
fn expiry_and_extension_race_to_one_outcome() {
    scenario(async |yard| {
        let mut outcomes = BTreeSet::new();
        for head_start in [0, 1, 2].repeat(6) {
            let ttl = Duration::from_secs(3);
            let lease = yard.lease(LeaseRequest { ttl, ..request(&["web"]) }).await?;
            let bench = yard.bench_of(lease)?;
            yard.pass(ttl * 2).await?;
            for _ in 0..head_start {
                yard.admit().await?;
            }
            let extended = yard.ask("extend", async move |pool| Ok(pool.extend(lease, HOUR).await.is_ok())).await?;
            let state = yard.state_of(lease).await?;
            let expected = if extended { LeaseState::Active } else { LeaseState::Expired };
            ensure!(state == expected && yard.runs(bench) == extended, "extended: {extended}, but it is {state:?}");
            outcomes.insert(extended);
            yard.release(lease).await?;
        }
        ensure!(outcomes.len() == 2, "one side always won");
        Ok(())
    });
}

#[test]
fn the_end_of_a_wait_and_the_hand_over_race_to_one_outcome() {
    scenario(async |yard| {
        let (mut outcomes, wait) = (BTreeSet::new(), Duration::from_secs(3));
        yard.hold("db").await?;
        for head_start in (0..28).step_by(2) {
            let holder = yard.hold("db").await?;
            let lease = yard.lease(LeaseRequest { wait, ..request(&["db"]) }).await?;
            yard.memory.released.insert(holder);
            yard.begin("release".into(), async move |pool| pool.release(holder).await).await?;
            for _ in 0..head_start * 3 {
                let called = !yard.pending.lock().is_empty();
                if called { yard.decide(0, Fate::Succeeds).await? } else { yard.admit().await? }
            }
            yard.pass(wait).await?;
            yard.idle_for(wait).await?;
            // One that got its bench at the last moment has all of its time, and one that didn't holds none.
            let granted = yard.view.lease(lease).map(|lease| lease.deadline.since(Moment::now()) > HOUR - MINUTE);
            ensure!(granted != Some(false), "the lease has neither ended nor got its time");
            ensure!(yard.count(BenchState::Leased) == 1 + usize::from(granted.is_some()), "a bench is held for nobody");
            outcomes.insert(granted);
            yard.release(lease).await?;
        }
        ensure!(outcomes.len() == 2, "one side always won");
        Ok(())
    });
}

#[test]
fn a_failed_join_does_not_end_a_lease_whose_bench_was_reset_meanwhile() {
    scenario(async |yard| {
        let mut joins = [Fate::Fails].into_iter();
        // The server is held where it asks whether the provider is to blame.
        yard.rule = Box::new(move |call, _| match call {
            Call::Ask("join") => joins.next().or(Some(Fate::Succeeds)),
            Call::Ask("probe") => None,
            _ => Some(Fate::Succeeds),
        });
        let lease = yard.lease(request(&["web", "web"])).await?;
        let joining = yard.view.benches.iter().find(|bench| bench.phase == Phase::Joining);
        let bench = joining.context("no join has failed")?.id;
        yard.memory.reset.insert(lease);
        yard.begin("reset".into(), async move |pool| pool.store.reset(lease, bench).await).await?;
        // It finds the bench still in its lease, and writes after the reset.
        yard.decide(0, Fate::Succeeds).await?;
        while yard.gates.reads.is_awaited() {
            yard.gates.reads.admit();
            yard.step("read".into()).await?;
        }
        yard.heal();
        yard.converge().await?;
        ensure!(yard.state_of(lease).await? == LeaseState::Active, "the lease was lost");
        Ok(())
    });
}

#[test]
fn a_reboot_does_not_wait_for_every_bench_to_be_read() {
    scenario(async |yard| {
        let lease = yard.hold("web").await?;
        yard.converge().await?;
        let (bench, pool) = (yard.bench_of(lease)?, yard.pool());
        let census = pool.census();
        let reboot = async move |pool: Arc<crate::pool::Pool>| {
            pool.change(&user(USERS[0]), &bench.to_string(), Change::Reboot).await
        };
        yard.begin("reboot".into(), reboot).await?;
        while !pool.work.lock().contains_key(&bench) {
            ensure!(Arc::ptr_eq(&census, &pool.census()) && yard.store_is_awaited(), "a pass came first");
            yard.admit().await?;
        }
        ensure!(Arc::ptr_eq(&census, &pool.census()), "a pass came first");
        let runs = |yard: &Yard| yard.view.bench(bench).is_some_and(|bench| bench.phase == Phase::Running);
        yard.until(2 * MINUTE, async |yard| runs(yard).then_some(()).context("it is not up again")).await
    });
}

#[test]
fn a_clock_stepped_back_does_not_put_off_a_retry() {
    scenario(async |yard| {
        yard.doom(Fate::Fails, |call, _| matches!(call, Call::Create(_)));
        yard.hold("web").await?;
        yard.idle_for(MINUTE).await?;
        ensure!(yard.view.snapshots.iter().any(|snapshot| snapshot.retry_at > Moment::now()), "none backs off");
        yard.step_clock(-5).await?;
        yard.heal();
        let full = |yard: &Yard| yard.view.of_role("web").filter(|bench| bench.state == BenchState::Warm).count() == 2;
        yard.until(6 * MINUTE, async |yard| full(yard).then_some(()).context("the pool is wedged")).await
    });
}

#[test]
fn a_stepped_clock_costs_no_lease_its_time_or_its_turn() {
    for hours in [5, -5] {
        scenario(async |yard| {
            let (held, _) = (yard.hold("db").await?, yard.hold("db").await?);
            let asked = || LeaseRequest { wait: 3 * MINUTE, ..request(&["db"]) };
            let (first, second) = (yard.lease(asked()).await?, yard.lease(asked()).await?);
            yard.step_clock(hours).await?;
            let later = yard.lease(request(&["db"])).await?;
            yard.idle_for(MINUTE).await?;
            yard.bench_of(held).context("an active lease")?;
            ensure!(yard.state_of(second).await? == LeaseState::Waiting, "a step of {hours}h ended a wait");
            yard.release(held).await?;
            yard.granted(first).await?;
            yard.idle_for(3 * MINUTE).await?;
            ensure!(yard.state_of(second).await? == LeaseState::Refused, "a step of {hours}h prolonged a wait");
            ensure!(yard.state_of(later).await? == LeaseState::Waiting, "a lease from after the step was lost");
            Ok(())
        });
    }
}
