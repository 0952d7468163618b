//! The loop that reads the store, plans, records each intent and starts the work. A wake-up
//! carries nothing, and recovery after a crash is the same path.

use std::collections::{BTreeMap, HashMap};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;
use tokio::time::timeout;
use tracing::error;

use super::clock::{Reading, end_impossible_pauses};
use super::plan::{Action, Offer, World, plan};
use super::roles::Roles;
use super::{Leased, Pool, Work};
use crate::ids::{BenchId, LeaseId, SnapshotId};
use crate::moment::Moment;
use crate::progress::Progress;
use crate::store::{Bench, BenchState, Lease, Load, Phase, Snapshot, SnapshotState};

/// Changes wake the loop. This catches what nothing announces, such as a snapshot's age.
const SAFETY_NET: Duration = Duration::from_secs(5);

/// A pass reads every bench. While nobody waits, it rests this many times as long as that took.
const REST_FACTOR: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(3);
/// It also lets a burst of hand-overs have the CPU first.
const LULL: Duration = Duration::from_millis(10);
const LONGEST_BURST: Duration = Duration::from_millis(500);

const STUCK_AFTER: Duration = Duration::from_secs(60);

/// What one pass has read.
struct Pass {
    roles: Arc<Roles>,
    offers: BTreeMap<String, Result<Offer, String>>,
    snapshots: HashMap<SnapshotId, Snapshot>,
    leases: HashMap<LeaseId, Lease>,
}

impl Pass {
    fn lease(&self, id: LeaseId) -> Result<&Lease> {
        self.leases.get(&id).context("planned a lease that is over")
    }
}

impl Pool {
    pub(super) async fn reconcile_for_ever(self: Arc<Self>) {
        let mut clock = Reading::now();
        loop {
            let (rest, pause) = self.reconcile(&mut clock).await.unwrap_or_else(|error| {
                error!("cannot reconcile: {error:#}");
                (Duration::ZERO, Duration::from_secs(1))
            });
            let soon = async {
                if rest.is_zero() {
                    return self.wake_soon.notified().await;
                }
                tokio::time::sleep(rest).await;
                self.wake_soon.notified().await;
                let burst = async { while timeout(LULL, self.wake_soon.notified()).await.is_ok() {} };
                _ = timeout(LONGEST_BURST, burst).await;
            };
            tokio::select! {
                biased;
                () = self.wake.notified() => {}
                () = soon => {}
                () = tokio::time::sleep(pause) => {}
            }
            // The next pass answers both.
            _ = self.wake_soon.notified().now_or_never();
        }
    }

    /// Returns how long it should rest unless something is urgent, and how long nothing is due.
    async fn reconcile(self: &Arc<Self>, clock: &mut Reading) -> Result<(Duration, Duration)> {
        self.advance_shifted().await?;
        let began = tokio::time::Instant::now();
        let now = self.follow_clock(clock).await?;
        let leases = self.expire_leases(now).await?;
        // Work first: a task that has ended has also written its outcome, so the store shows it.
        let busy: HashMap<_, _> = self.work.lock().clone();
        let (mut snapshots, benches) = self.store.machines().await?;
        end_impossible_pauses(&mut snapshots);
        let (roles, wants) = self.wants(&snapshots, &benches, &leases, now).await;
        let (loads, quotas) = (self.store.loads().await?, self.store.quotas().await?);
        let offers = self.offers(&loads);
        let cramped = busy.iter().filter(|(_, work)| work.progress.is_cramped()).map(|(bench, _)| *bench).collect();
        let overdue = |bench: &&Bench| {
            busy.get(&bench.id).is_some_and(|work| work.destroys && work.began.elapsed() > STUCK_AFTER)
        };
        let stuck = benches.iter().filter(overdue).map(|bench| bench.id).collect();
        let plan = plan(&World {
            now,
            roles: &wants,
            sites: &offers,
            snapshots: &snapshots,
            benches: &benches,
            cramped: &cramped,
            stuck: &stuck,
            leases: &leases,
            quotas: &quotas,
            fronts: &self.fronts.lock(),
        });
        let due = leases
            .iter()
            .flat_map(|lease| self.due_times(lease))
            .chain(snapshots.iter().map(|snapshot| snapshot.retry_at));
        // Nothing announces that a starting bench has found no room.
        let longest = if busy.is_empty() { SAFETY_NET } else { Duration::from_secs(1) };
        let next = due.filter(|&at| at > now).min().map_or(longest, |at| at.since(now).min(longest));
        let awaited = !plan.reasons.leases.is_empty() || leases.iter().any(|lease| lease.open_slots().next().is_some());
        let rest = if awaited { Duration::ZERO } else { (began.elapsed() * REST_FACTOR).min(LONGEST_REST) };
        *self.reasons.lock() = plan.reasons;
        *self.fronts.lock() = plan.fronts;
        self.take_census(&snapshots, &benches, &leases, &loads);
        self.start_ahead(&snapshots, &offers);
        let pass = Pass {
            roles,
            offers,
            snapshots: snapshots.into_iter().map(|snapshot| (snapshot.id, snapshot)).collect(),
            leases: leases.into_iter().map(|lease| (lease.id, lease)).collect(),
        };

        for action in plan.actions {
            self.act(action, &pass).await?;
        }
        for bench in benches {
            let snapshot = &pass.snapshots[&bench.snapshot];
            let reachable = matches!(pass.offers.get(&snapshot.provider), Some(Ok(_)));
            match (bench.state, busy.get(&bench.id)) {
                (BenchState::Destroying, Some(work)) => work.cancel.cancel(),
                (BenchState::Destroying | BenchState::Unchecked, None) if reachable => {
                    self.begin(bench.id, bench.state, bench.phase, snapshot.clone(), &pass.snapshots)
                }
                // Its task ended without recording an outcome.
                (BenchState::Building | BenchState::Starting, None) => {
                    if snapshot.state == SnapshotState::Building {
                        self.store.retire_snapshot(snapshot.id, snapshot.state).await?;
                    }
                    self.act(Action::Discard(bench.id, bench.state), &pass).await?;
                }
                (BenchState::Warm, _) if !reachable => {
                    self.store.move_bench(bench.id, bench.state, BenchState::Unchecked).await?;
                }
                (BenchState::Leased, None) if reachable => match bench.phase {
                    Phase::Running => self.relink(Leased { bench: bench.id, snapshot: snapshot.id }),
                    Phase::Stopped | Phase::Waiting => {}
                    phase => self.begin(bench.id, bench.state, phase, snapshot.clone(), &pass.snapshots),
                },
                _ => {}
            }
        }
        Ok((rest, next))
    }

    /// Stopping or booting a bench that has its room needs no plan, so it doesn't wait for every bench to be read.
    async fn advance_shifted(self: &Arc<Self>) -> Result<()> {
        let shifted = std::mem::take(&mut *self.shifted.lock());
        for id in shifted {
            // Work first, as in a pass.
            if self.work.lock().contains_key(&id) {
                continue;
            }
            let has_work = |bench: &Bench| bench.state == BenchState::Leased && bench.phase.is_changing();
            let Some(bench) = self.store.bench(id).await?.filter(has_work) else { continue };
            let snapshot = self.store.snapshot(bench.snapshot).await?;
            if self.site(&snapshot.provider)?.health().is_ok() {
                self.begin(id, bench.state, bench.phase, snapshot, &HashMap::new());
            }
        }
        Ok(())
    }

    fn offers(&self, loads: &[Load]) -> BTreeMap<String, Result<Offer, String>> {
        let offer = |site: &super::Site| {
            site.health().map(|found| Offer {
                capacity: found.capacity,
                limited_by: found.limited_by.clone().unwrap_or("the provider's `capacity`".into()),
                fingerprint: found.fingerprint.clone(),
                draining: loads.iter().any(|load| load.draining && load.provider == site.name),
            })
        };
        self.sites.iter().map(|(name, site)| (name.clone(), offer(site))).collect()
    }

    async fn act(self: &Arc<Self>, action: Action, pass: &Pass) -> Result<()> {
        match action {
            Action::Retire(id) => {
                let snapshot = &pass.snapshots[&id];
                self.store.retire_snapshot(id, snapshot.state).await?;
                self.sites.get(&snapshot.provider).inspect(|site| site.sweep_soon.notify_one());
            }
            Action::Build { role, site, failures } => {
                let (role, lab_commit) =
                    pass.roles.get(&role).and_then(|wanted| wanted.valid).context("planned a role that isn't valid")?;
                let snapshot = Snapshot {
                    id: SnapshotId::random(),
                    role: role.name.clone(),
                    version: role.version.clone(),
                    lab_commit,
                    fingerprint: pass.offers[&site].as_ref().map_err(|why| anyhow!("{why}"))?.fingerprint.clone(),
                    provider: site,
                    cpus: role.size.cpus,
                    memory: role.size.memory,
                    state: SnapshotState::Building,
                    stale: false,
                    origin: None,
                    error: None,
                    failures,
                    retry_at: Moment::default(),
                    applied_at: None,
                    created_at: Moment::now(),
                };
                let builder = BenchId::random();
                self.store.begin_snapshot(&snapshot, builder).await?;
                self.begin(builder, BenchState::Building, Phase::Running, snapshot, &pass.snapshots);
            }
            Action::Create(id) => {
                let bench = self.site(&pass.snapshots[&id].provider)?.next_bench(id);
                self.store.begin_bench(bench, id).await?;
                self.begin(bench, BenchState::Starting, Phase::Running, pass.snapshots[&id].clone(), &pass.snapshots);
            }
            Action::Discard(bench, state) => _ = self.store.move_bench(bench, state, BenchState::Destroying).await?,
            Action::PowerOn(bench) => _ = self.shift(bench, Phase::Waiting, Phase::Booting, None).await?,
            Action::Grant(id, site) => {
                // Whatever came first has woken the loop itself.
                if !self.store.grant(pass.lease(id)?, &site, &|role| pass.roles.terms(role)).await? {
                    return Ok(());
                }
                self.lease_changes.fire(&id);
            }
            Action::GiveUp(id) => {
                let why = self.waiting(pass.lease(id)?).map(|waiting| waiting.reason).unwrap_or_default();
                self.store.refuse(id, &format!("gave up waiting: {why}")).await?;
                self.lease_changes.fire(&id);
            }
            Action::Refuse(id, why) => {
                self.store.refuse(id, &why).await?;
                self.lease_changes.fire(&id);
            }
        }
        self.wake_soon();
        Ok(())
    }

    /// Starts the task that takes a bench out of this state. The `others` tell a rollout from a first build.
    fn begin(
        self: &Arc<Self>,
        bench: BenchId,
        state: BenchState,
        phase: Phase,
        snapshot: Snapshot,
        others: &HashMap<SnapshotId, Snapshot>,
    ) {
        let destroys = state == BenchState::Destroying;
        let logged = !destroys && matches!(snapshot.state, SnapshotState::Building | SnapshotState::Trial);
        let log = logged.then(|| {
            Progress::logged_to(&self.build_log(snapshot.id), &self.steps_file(snapshot.id))
                .inspect_err(|error| error!(%error, "cannot open a build log"))
                .ok()
        });
        let replaces = |old: &Snapshot| old.state == SnapshotState::Serving && old.role == snapshot.role;
        let work = Work {
            cancel: Default::default(),
            progress: log.flatten().unwrap_or_default(),
            began: tokio::time::Instant::now(),
            destroys,
            builds: logged.then_some(snapshot.id),
            rolls_out: logged && others.values().any(replaces),
        };
        self.work.lock().insert(bench, work.clone());
        let pool = self.clone();
        self.spawn(async move {
            let task = async {
                match state {
                    BenchState::Building => pool.build(bench, &snapshot, &work).await,
                    BenchState::Starting => pool.make(bench, &snapshot, &work).await,
                    BenchState::Unchecked => pool.recheck(bench, &snapshot, &work).await,
                    BenchState::Destroying => pool.destroy(bench, &snapshot, &work).await,
                    BenchState::Leased => pool.advance(bench, phase, &snapshot, &work).await,
                    BenchState::Warm => Ok(()),
                }
            };
            if let Err(error) =
                AssertUnwindSafe(task).catch_unwind().await.unwrap_or_else(|_| Err(anyhow!("its task panicked")))
            {
                error!(%bench, "cannot record what became of a bench: {error:#}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            pool.work.lock().remove(&bench);
            pool.wake_soon();
        });
    }
}
