//! Serves those who wait, in their turns. Each is promised what it can get before the next is
//! looked at, so a lease of several benches neither starves nor deadlocks with another.

use std::collections::HashMap;
use std::time::Duration;

use super::room::{Claim, Room};
use super::supply::{Need, Supply};
use super::{Action, Planner, Waiting, size_of};
use crate::ids::BenchId;
use crate::provider::Resources;
use crate::store::{BenchState, Holder, Lease, LeaseState, Phase, Priority, Slot, Snapshot, SnapshotState};

/// How long a provider's free room is kept for a reset or a power-on, whose wait has no end.
const LONGEST_HOLD: Duration = Duration::from_secs(1800);

enum Promise<'a> {
    /// Every slot has a warm bench on this provider.
    Whole(&'a str),
    /// Why not, and the bench whose progress says more.
    Delayed(String, Option<BenchId>),
}

/// Benches held, or asked for earlier in the queue.
type Usage = HashMap<Holder, u32>;

fn charge(usage: &mut Usage, lease: &Lease, holders: impl IntoIterator<Item = Holder>) {
    holders.into_iter().for_each(|holder| *usage.entry(holder).or_default() += lease.slots.len() as u32);
}

impl<'a> Planner<'a> {
    pub(super) fn serve_queue(&mut self) {
        let mut usage = Usage::new();
        for lease in self.world.leases.iter().filter(|lease| lease.state == LeaseState::Active) {
            if !self.world.quotas.0.is_empty() {
                charge(&mut usage, lease, Holder::both(&lease.owner, &lease.token));
            }
            self.resume(lease);
        }
        let (turns, fronts) = self.turns(|lease| self.over_quota(lease, &usage).is_some() || self.is_stalled(lease));
        self.plan.fronts.extend(fronts);
        for lease in turns {
            let promise = match (self.impossible(lease), self.over_quota(lease, &usage)) {
                (Some(why), _) => Err(why),
                (None, Some((holder, quota))) => {
                    let why = format!(
                        "{} may have {quota} at a time, and has or waits for the others; release one",
                        holder.in_words()
                    );
                    self.ask_to_yield(lease, |spare| Holder::both(&spare.owner, &spare.token).contains(&holder));
                    // So that smaller ones don't pass it for ever.
                    charge(&mut usage, lease, [holder]);
                    Ok(Promise::Delayed(why, None))
                }
                (None, None) => self
                    .promise(lease, if lease.priority == Priority::Spare { Claim::Spare } else { Claim::Lease })
                    .inspect(|_| charge(&mut usage, lease, Holder::both(&lease.owner, &lease.token))),
            };
            match promise {
                Err(why) => self.plan.actions.push(Action::Refuse(lease.id, why)),
                Ok(Promise::Whole(site)) => self.plan.actions.push(Action::Grant(lease.id, site.into())),
                Ok(Promise::Delayed(reason, bench)) => {
                    if lease.deadline <= self.world.now {
                        self.plan.actions.push(Action::GiveUp(lease.id));
                    }
                    self.delay(lease, reason, bench);
                }
            }
        }
    }

    fn ask_to_yield(&mut self, waiting: &Lease, hinders: impl Fn(&Lease) -> bool) {
        let hindering = self.spare_leases.iter().filter(|spare| waiting.priority > Priority::Spare && hinders(spare));
        self.plan.reasons.in_the_way.extend(hindering.map(|spare| spare.id));
    }

    fn ask_for_room(&mut self, waiting: &Lease, site: &str) {
        self.ask_to_yield(waiting, |spare| spare.slots.iter().any(|slot| slot.provider.as_deref() == Some(site)));
    }

    fn delay(&mut self, lease: &'a Lease, reason: String, bench: Option<BenchId>) {
        let position = 1 + lease.open_slots().map(|slot| self.stock(&slot.role).queue).max().unwrap_or_default();
        lease.open_slots().for_each(|slot| self.stock(&slot.role).queue = position);
        self.plan.reasons.leases.insert(lease.id, (Waiting { position, reason }, bench));
    }

    /// An active lease's resets and power-ons. They have had their turn, and wait as long as it lasts.
    fn resume(&mut self, lease: &'a Lease) {
        if lease.open_slots().next().is_none() && lease.slots.iter().all(|slot| slot.phase != Some(Phase::Waiting)) {
            return;
        }
        let since = self.world.fronts.get(&lease.id).copied().unwrap_or(self.world.now);
        self.plan.fronts.insert(lease.id, since);
        let claim = if self.world.now < since + LONGEST_HOLD { Claim::Lease } else { Claim::Resume };
        for slot in lease.slots.iter().filter(|slot| slot.phase == Some(Phase::Waiting)) {
            let snapshot = self.world.snapshots.iter().find(|snapshot| Some(snapshot.id) == slot.snapshot);
            let Some((bench, snapshot)) = slot.bench.zip(snapshot) else { continue };
            if slot.parked
                && let Err(why) = self.readmit(snapshot)
            {
                self.delay(lease, why, None);
                continue;
            }
            match self.make_room(&snapshot.provider, size_of(snapshot), claim) {
                Room::Now => self.plan.actions.push(Action::PowerOn(bench)),
                Room::Soon => self.delay(lease, format!("idle benches are making room for {}", slot.name), None),
                Room::None => {
                    self.ask_for_room(lease, &snapshot.provider);
                    self.delay(lease, self.shortage(&snapshot.provider, size_of(snapshot)), None);
                }
            }
        }
        if lease.open_slots().next().is_some() {
            match self.promise(lease, claim).unwrap_or_else(|why| Promise::Delayed(why, None)) {
                Promise::Whole(site) => self.plan.actions.push(Action::Grant(lease.id, site.into())),
                Promise::Delayed(reason, bench) => self.delay(lease, reason, bench),
            }
        }
    }

    /// Gets a parked bench its place in the role's `max` again, before anybody in the queue.
    fn readmit(&mut self, snapshot: &'a Snapshot) -> Result<(), String> {
        let role = snapshot.role.as_str();
        if self.is_draining(&snapshot.provider) {
            return Err(format!("provider {} is draining", snapshot.provider));
        }
        let Some(build) = self.world.roles.get(role).and_then(|want| want.build.as_ref()) else { return Ok(()) };
        let stock = self.stock(role);
        stock.promised += 1;
        if build.pool.max.is_none_or(|max| stock.count < max) {
            stock.count += 1;
            return Ok(());
        }
        let idle = stock.spare.iter().rfind(|(_, snapshot)| snapshot.state != SnapshotState::Trial);
        if let Some((bench, snapshot)) = idle.copied().filter(|_| stock.leaving == 0) {
            self.discard(bench, snapshot);
        }
        let stock = self.stock(role);
        stock.leaving = stock.leaving.checked_sub(1).ok_or_else(|| stock.at_max(role, build))?;
        Err(format!("another bench of role {role} is making room"))
    }

    fn needs(&self, lease: &'a Lease, claim: Claim) -> Result<Vec<Need<'a>>, String> {
        let need = |slot: &'a Slot| {
            let (role, current) = (slot.role.as_str(), lease.require_current);
            let want = self.world.roles.get(role).ok_or_else(|| format!("role {role} is no longer in the lab"))?;
            let build = want.build.as_ref().filter(|_| !current || want.problems.is_none());
            Ok(Need { role, build: build.ok_or_else(|| want.problems.clone().unwrap_or_default())?, claim, current })
        };
        lease.open_slots().map(need).collect()
    }

    fn quotas(&self, lease: &Lease) -> impl Iterator<Item = (Holder, u32)> {
        let holders = Holder::both(&lease.owner, &lease.token).into_iter();
        holders.filter_map(|holder| self.world.quotas.of(&holder).map(|quota| (holder, quota)))
    }

    /// The token's before the user's, which the user's other tokens need.
    fn over_quota(&self, lease: &Lease, usage: &Usage) -> Option<(Holder, u32)> {
        let used = |holder: &Holder| usage.get(holder).copied().unwrap_or_default() + lease.slots.len() as u32;
        self.quotas(lease).filter(|(holder, quota)| used(holder) > *quota).last()
    }

    /// Whether it could not use free capacity now.
    fn is_stalled(&self, lease: &Lease) -> bool {
        let Ok(needs) = self.needs(lease, Claim::Lease) else { return true };
        let at_max = |need: &Need| {
            let asked = needs.iter().filter(|other| other.role == need.role).count() as u32;
            need.build.pool.max.is_some_and(|max| self.stocks[need.role].leased + asked > max)
        };
        needs.iter().any(at_max)
            || self.sites_for(&needs).all(|site| !self.ledgers.contains_key(site) || self.is_draining(site))
    }

    /// Why a lease could never be whole.
    fn impossible(&self, lease: &'a Lease) -> Option<String> {
        let count = lease.slots.len();
        if let Some((holder, quota)) = self.quotas(lease).find(|(_, quota)| count > *quota as usize) {
            return Some(format!(
                "the lease asks for {count}, but the quota of {} is {quota}; ask an admin",
                holder.in_words()
            ));
        }
        let needs = self.needs(lease, Claim::Lease).ok().filter(|_| count > 1)?;
        for Need { role, build, .. } in &needs {
            let asked = needs.iter().filter(|other| other.role == *role).count();
            if let Some(max) = build.pool.max.filter(|&max| asked > max as usize) {
                return Some(format!("the lease asks for {asked} benches of role {role}, whose `max` is {max}"));
            }
        }
        let size = needs.iter().fold(Resources::default(), |sum, need| sum.plus(need.build.size, 1));
        let mut too_small = Vec::new();
        for site in self.sites_for(&needs) {
            let offer = self.world.sites[site].as_ref().ok().filter(|offer| !offer.capacity.holds(size))?;
            too_small.push(format!("{site} has {} (raise {})", offer.capacity, offer.limited_by));
        }
        (!too_small.is_empty())
            .then(|| format!("the lease needs {size} on one provider, but {}", too_small.join(", and ")))
    }

    fn promise(&mut self, lease: &'a Lease, claim: Claim) -> Result<Promise<'a>, String> {
        let (needs, mut at_max) = (self.needs(lease, claim)?, None);
        for need in &needs {
            let stock = self.stock(need.role);
            stock.promised += 1;
            if need.build.pool.max.is_some_and(|max| stock.leased + stock.promised > max) {
                at_max = Some(stock.at_max(need.role, need.build));
                self.ask_to_yield(lease, |spare| spare.slots.iter().any(|slot| slot.role == need.role));
            }
        }
        let rest = lease.slots.iter().find(|slot| slot.phase.is_some()).and_then(|slot| slot.provider.as_deref());
        let site = self.place(&needs, rest)?;
        if let Some(why) = at_max {
            return Ok(Promise::Delayed(why, None));
        }
        // An earlier lease may need every idle bench there, so none is kept for a later one.
        if needs.len() > 1 && self.ledgers.get(site).is_some_and(|ledger| ledger.relief == Some(Claim::Resume)) {
            let warm =
                |need: Need| self.spare_for(need, site).filter(|(bench, _)| bench.state == BenchState::Warm).count();
            if needs.iter().any(|&need| warm(need) < needs.iter().filter(|other| other.role == need.role).count()) {
                return Ok(Promise::Delayed(format!("provider {site} has no room for an earlier request yet"), None));
            }
        }

        // What is there is set aside first, so that one slot doesn't evict another's bench.
        let (mut delays, mut open) = (Vec::new(), Vec::new());
        let starting = |need: Need| format!("a bench of role {} is starting", need.role);
        for &need in &needs {
            let Some((bench, snapshot)) = self.spare_for(need, site).next() else {
                open.push(need);
                continue;
            };
            self.take(bench, snapshot);
            if self.world.cramped.contains(&bench.id) {
                self.ledgers.entry(site).and_modify(|ledger| ledger.relief = Some(Claim::Resume));
                self.stock(need.role).cramped.push((site, bench.id));
            }
            if bench.state != BenchState::Warm {
                delays.push((starting(need), Some(bench.id)));
            }
        }
        for need in open {
            // One of a role is enough to find out when there is room again.
            let cramped = self.stock(need.role).cramped.iter().find(|(there, _)| *there == site).copied();
            delays.push(match cramped.map_or_else(|| self.supply(need, site), |_| Supply::Coming) {
                Supply::Coming => (starting(need), cramped.map(|(_, bench)| bench)),
                Supply::Building => (format!("role {} is being built", need.role), self.stock(need.role).builder),
                Supply::Waits(why) => {
                    // Not for a build that has failed, or a provider that is away.
                    if self.source(need, site).is_ok() {
                        self.ask_for_room(lease, site);
                    }
                    (why, None)
                }
                Supply::Fails(why) => return Err(why),
            });
        }
        Ok(delays.pop().map_or(Promise::Whole(site), |(reason, bench)| Promise::Delayed(reason, bench)))
    }
}
