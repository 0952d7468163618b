//! What to do next, as a pure function of what is wanted and what there is. Work in flight counts
//! as done, so planning again changes nothing.
//!
//! Capacity goes to rollouts first, then to those who wait, in their turns, then to warm pools.

mod ledger;
mod place;
mod queue;
mod rollout;
mod room;
mod supply;
#[cfg(test)]
mod tests;
mod turns;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ids::{BenchId, LeaseId, SnapshotId};
use crate::lab::PoolSize;
use crate::moment::Moment;
use crate::provider::{Ranks, Resources};
use crate::store::{Bench, BenchState, Lease, LeaseState, Priority, Quotas, Snapshot, SnapshotState};
use ledger::Ledger;
pub use turns::Fronts;

/// After this many failed clones in a row, those who wait are told, and the snapshot is rebuilt.
pub const CLONE_ATTEMPTS: u32 = 3;

pub struct World<'a> {
    pub now: Moment,
    pub roles: &'a BTreeMap<String, Want>,
    pub sites: &'a BTreeMap<String, Result<Offer, String>>,
    pub snapshots: &'a [Snapshot],
    pub benches: &'a [Bench],
    /// The starting benches for which their provider turns out to have no room.
    pub cramped: &'a HashSet<BenchId>,
    /// The benches that have resisted destruction for so long that nobody should count on their room.
    pub stuck: &'a HashSet<BenchId>,
    /// Waiting and active ones, oldest first.
    pub leases: &'a [Lease],
    pub quotas: &'a Quotas,
    /// From the last plan.
    pub fronts: &'a Fronts,
}

/// What the lab asks for a role.
#[derive(Clone, Debug, Default)]
pub struct Want {
    /// `None` if the role has never been valid.
    pub build: Option<Build>,
    /// Why it is broken at the lab's head.
    pub problems: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Build {
    pub version: String,
    pub size: Resources,
    pub pool: PoolSize,
    /// The providers that may run it, or why there are none.
    pub sites: Result<Ranks, String>,
    pub rebuild_every: Option<Duration>,
    /// A role on another image or commit is built when asked for, and not kept up to date.
    pub one_off: bool,
}

/// A provider that is up.
#[derive(Clone, Debug)]
pub struct Offer {
    pub capacity: Resources,
    /// What to raise for more.
    pub limited_by: String,
    pub fingerprint: String,
    /// It takes no new benches.
    pub draining: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Retire(SnapshotId),
    /// `failures` are those of earlier attempts at this version.
    Build {
        role: String,
        site: String,
        failures: u32,
    },
    Create(SnapshotId),
    /// Gives up a bench, if it is still in this state.
    Discard(BenchId, BenchState),
    /// Fills a lease's open slots from this provider.
    Grant(LeaseId, String),
    /// A stopped bench has its room.
    PowerOn(BenchId),
    Refuse(LeaseId, String),
    /// Its time is up; the plan has the reason why it waited.
    GiveUp(LeaseId),
}

/// Why a lease waits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Waiting {
    /// Among those who wait for the same role; the first is 1. It is 0 once the bench is there.
    pub position: usize,
    pub reason: String,
}

#[derive(Debug, Default)]
pub struct Reasons {
    /// With the bench whose progress says more.
    pub leases: HashMap<LeaseId, (Waiting, Option<BenchId>)>,
    /// Why a role has fewer warm benches than it should.
    pub pools: HashMap<String, String>,
    /// The leases of `Priority::Spare` that hold what somebody else waits for.
    pub in_the_way: HashSet<LeaseId>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub actions: Vec<Action>,
    pub reasons: Reasons,
    pub fronts: Fronts,
}

/// A role's part of the world, updated as the plan grows.
#[derive(Default)]
struct Stock<'a> {
    /// Not retired; oldest first.
    snapshots: Vec<&'a Snapshot>,
    /// Warm, or on the way there, and not yet promised to anybody. The best first.
    spare: Vec<(&'a Bench, &'a Snapshot)>,
    /// All that count against `max`.
    count: u32,
    /// Those of them that are being destroyed, and whose place nobody is promised.
    leaving: u32,
    /// The snapshot of each bench that resists destruction.
    stuck: Vec<&'a Snapshot>,
    leased: u32,
    /// Slots of those who wait that this plan has looked at.
    promised: u32,
    builder: Option<BenchId>,
    /// Sites for which this plan already builds.
    building: Vec<&'a str>,
    /// Snapshots from which a bench is being made.
    cloning: Vec<SnapshotId>,
    /// Whether anybody waits for it.
    asked_for: bool,
    /// The cramped benches that somebody is promised, with their sites.
    cramped: Vec<(&'a str, BenchId)>,
    queue: usize,
}

impl Stock<'_> {
    fn at_max(&self, role: &str, build: &Build) -> String {
        let (max, leased) = (build.pool.max.unwrap_or_default(), self.leased);
        let stuck = match self.stuck.len() {
            0 => String::new(),
            count => format!(" and {count} that resist being destroyed; `benchyard benches` says why"),
        };
        format!("role {role} is at its `max` of {max}, with {leased} leased{stuck}")
    }
}

struct Planner<'a> {
    world: &'a World<'a>,
    /// Ordered, so that the same world gives the same plan.
    stocks: BTreeMap<&'a str, Stock<'a>>,
    ledgers: HashMap<&'a str, Ledger>,
    /// The active leases of `Priority::Spare`.
    spare_leases: Vec<&'a Lease>,
    plan: Plan,
}

pub fn plan(world: &World) -> Plan {
    let mut planner = Planner::new(world);
    planner.roll_out();
    planner.serve_queue();
    planner.relieve_cramped();
    planner.fill_pools();
    planner.plan
}

pub fn size_of(snapshot: &Snapshot) -> Resources {
    Resources { cpus: snapshot.cpus.into(), memory: snapshot.memory as i64 }
}

impl<'a> Planner<'a> {
    /// Takes stock, dropping what is no longer wanted.
    fn new(world: &'a World<'a>) -> Planner<'a> {
        let ledgers = world
            .sites
            .iter()
            .filter_map(|(name, offer)| Some((name.as_str(), Ledger::new(offer.as_ref().ok()?.capacity))));
        let is_spare = |lease: &&Lease| lease.priority == Priority::Spare && lease.state == LeaseState::Active;
        let spare_leases = world.leases.iter().filter(is_spare).collect();
        let mut planner =
            Planner { world, stocks: BTreeMap::new(), ledgers: ledgers.collect(), spare_leases, plan: Plan::default() };
        for snapshot in world.snapshots.iter().filter(|snapshot| snapshot.state != SnapshotState::Retired) {
            planner.stock(&snapshot.role).snapshots.push(snapshot);
        }
        for slot in world.leases.iter().flat_map(Lease::open_slots) {
            planner.stock(&slot.role).asked_for = true;
        }
        planner.retire_unwanted();
        let snapshots: HashMap<_, _> = world.snapshots.iter().map(|snapshot| (snapshot.id, snapshot)).collect();
        for bench in world.benches {
            if let Some(snapshot) = snapshots.get(&bench.snapshot) {
                planner.count(bench, snapshot);
            }
        }
        for (role, stock) in &mut planner.stocks {
            let current = world.roles.get(*role).and_then(|want| Some(&want.build.as_ref()?.version));
            stock.spare.sort_by_key(|(bench, snapshot)| {
                (bench.state != BenchState::Warm, world.cramped.contains(&bench.id), Some(&snapshot.version) != current)
            });
        }
        planner
    }

    fn count(&mut self, bench: &'a Bench, snapshot: &'a Snapshot) {
        // What is idle on a provider that is down neither serves nor stands in another's way.
        if bench.state != BenchState::Leased && !self.ledgers.contains_key(snapshot.provider.as_str()) {
            return;
        }
        // A provider's settings may have changed since, and with them the bench's fence.
        let fits = self.fits_its_site(snapshot) && !self.is_draining(&snapshot.provider);
        let stock = self.stocks.entry(&snapshot.role).or_default();
        let wanted = fits
            && snapshot.state != SnapshotState::Failed
            && stock.snapshots.iter().any(|kept| kept.id == snapshot.id);
        stock.count +=
            u32::from(bench.state != BenchState::Building && snapshot.state != SnapshotState::Trial && !bench.parked);
        let mut leaving = bench.state == BenchState::Destroying && !self.world.stuck.contains(&bench.id);
        let cramped = self.world.cramped.contains(&bench.id);
        // Nobody is made to wait for it while the old version could serve.
        let stalled_rollout = cramped
            && snapshot.state == SnapshotState::Trial
            && stock
                .snapshots
                .iter()
                .any(|old| old.state == SnapshotState::Serving && old.provider == snapshot.provider);
        match bench.state {
            _ if bench.parked => {}
            BenchState::Leased => stock.leased += 1,
            BenchState::Destroying if leaving => stock.leaving += 1,
            BenchState::Destroying => stock.stuck.push(snapshot),
            _ if !wanted => {
                leaving = true;
                self.plan.actions.push(Action::Discard(bench.id, bench.state));
            }
            BenchState::Building => stock.builder = Some(bench.id),
            _ if stalled_rollout => {}
            BenchState::Starting | BenchState::Warm | BenchState::Unchecked => stock.spare.push((bench, snapshot)),
        }
        if bench.state == BenchState::Starting {
            stock.cloning.push(snapshot.id);
        }

        if let Some(ledger) = self.ledgers.get_mut(snapshot.provider.as_str()).filter(|_| bench.takes_room()) {
            ledger.occupy(size_of(snapshot), leaving);
            if leaving {
                return;
            }
            if matches!(snapshot.state, SnapshotState::Building | SnapshotState::Trial) {
                ledger.count_build(size_of(snapshot));
            }
            ledger.cramped.extend(cramped.then(|| size_of(snapshot)));
            if stalled_rollout && snapshot.failures == 0 {
                ledger.relief = Some(room::Claim::Retry);
            }
            ledger.count_idle(bench, size_of(snapshot), 1);
        }
    }

    fn is_draining(&self, site: &str) -> bool {
        matches!(self.world.sites.get(site), Some(Ok(Offer { draining: true, .. })))
    }

    /// Takes a spare bench out of its stock.
    fn take(&mut self, bench: &Bench, snapshot: &'a Snapshot) {
        self.stock(&snapshot.role).spare.retain(|(spare, _)| spare.id != bench.id);
        self.ledgers.entry(&snapshot.provider).and_modify(|ledger| ledger.count_idle(bench, size_of(snapshot), -1));
    }

    fn discard(&mut self, bench: &Bench, snapshot: &'a Snapshot) {
        self.take(bench, snapshot);
        self.stock(&snapshot.role).leaving += 1;
        self.plan.actions.push(Action::Discard(bench.id, bench.state));
    }

    fn stock(&mut self, role: &'a str) -> &mut Stock<'a> {
        self.stocks.entry(role).or_default()
    }

    fn snapshot(&self, role: &str, site: &str, states: &[SnapshotState]) -> Option<&'a Snapshot> {
        self.stocks
            .get(role)?
            .snapshots
            .iter()
            .copied()
            .find(|snapshot| snapshot.provider == site && states.contains(&snapshot.state))
    }

    /// Keeps each pool at its size with what capacity is left.
    fn fill_pools(&mut self) {
        let mut short = Vec::new();
        for (role, want) in self.world.roles {
            let Some(build) = &want.build else { continue };
            let (cramped, spare) = (self.world.cramped, &self.stock(role).spare);
            short.push((role, build, (build.pool.warm as usize).saturating_sub(spare.len())));
            // A bench on trial comes on top, and one that is on its way is left to arrive.
            let idle = spare.iter().filter(|(bench, snapshot)| {
                bench.state == BenchState::Warm || cramped.contains(&bench.id) && snapshot.state != SnapshotState::Trial
            });
            for (bench, snapshot) in idle.skip(build.pool.warm as usize).copied().collect::<Vec<_>>() {
                self.discard(bench, snapshot);
            }
        }
        // A bench each in turn, the emptiest pool first, so that none takes all the room.
        short.sort_by_key(|(_, build, missing)| build.pool.warm as usize - missing);
        while !short.is_empty() {
            short.retain_mut(|(role, build, missing)| {
                let Some(left) = missing.checked_sub(1) else { return false };
                *missing = left;
                match self.refill(role, build) {
                    supply::Supply::Coming => return true,
                    supply::Supply::Building => {}
                    supply::Supply::Waits(why) | supply::Supply::Fails(why) => {
                        _ = self.plan.reasons.pools.insert(role.to_string(), why)
                    }
                }
                false
            });
        }
    }
}
