//! Room on a provider, and which idle benches give way for it.

use super::{Planner, size_of};
use crate::provider::Resources;
use crate::store::{Bench, BenchState, Snapshot, SnapshotState};

/// How much may give way for a bench.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// Nothing.
    Free,
    /// Nothing, though it may take a warm bench of its own role.
    Spare,
    /// A build that has failed before: idle benches, but no pool's last.
    Retry,
    /// Idle benches that nobody waits for.
    Rollout,
    /// A reset or a power-on that has waited long: any idle bench.
    Resume,
    /// Any idle bench. If that won't do, the provider is held for it, so that a large bench isn't
    /// starved; only a wait that has an end may do that.
    Lease,
}

#[derive(PartialEq, Eq)]
pub enum Room {
    Now,
    Soon,
    None,
}

impl<'a> Planner<'a> {
    /// The idle benches that may give way; the last goes first, and is of the fullest pool.
    fn yielding(&self, site: &str, claim: Claim) -> Vec<(&'a Bench, &'a Snapshot)> {
        let yields = |asked_for: bool| claim >= Claim::Resume || claim > Claim::Spare && !asked_for;
        let mut idle = Vec::new();
        for stock in self.stocks.values().filter(|stock| yields(stock.asked_for)) {
            let warm = stock
                .spare
                .iter()
                .filter(|(bench, snapshot)| bench.state == BenchState::Warm && snapshot.provider == site);
            idle.extend(warm.copied().enumerate().skip(usize::from(claim == Claim::Retry)));
        }
        idle.sort_by_key(|(rank, (bench, _))| (*rank, bench.id));
        idle.into_iter().map(|(_, spare)| spare).collect()
    }

    /// Takes room on a provider. Idle benches give way as the claim allows.
    pub(super) fn make_room(&mut self, site: &'a str, size: Resources, claim: Claim) -> Room {
        let Some(ledger) = self.ledgers.get(site).filter(|ledger| !ledger.held && ledger.capacity.holds(size)) else {
            return Room::None;
        };
        let (mut soon, room) = (ledger.soon, if ledger.has_room(size) { Room::Now } else { Room::Soon });
        let (mut idle, mut evicted) =
            (if room == Room::Now { Vec::new() } else { self.yielding(site, claim) }, Vec::new());
        while !soon.holds(size) {
            let Some((bench, snapshot)) = idle.pop() else {
                self.ledgers.entry(site).and_modify(|ledger| ledger.held = claim == Claim::Lease);
                return Room::None;
            };
            soon = soon.plus(size_of(snapshot), 1);
            evicted.push((bench, snapshot));
        }
        self.ledgers.entry(site).and_modify(|ledger| {
            ledger.soon = soon;
            ledger.occupy(size, false);
        });
        evicted.into_iter().for_each(|(bench, snapshot)| self.discard(bench, snapshot));
        room
    }

    /// Why a role gets no more room there: what it leaves behind would take all, and starve the others.
    pub(super) fn litters(&self, role: &str, site: &str) -> Option<String> {
        let stuck = self.stocks.get(role)?.stuck.iter().filter(|snapshot| snapshot.provider == site);
        let (count, size) =
            stuck.fold((0, Resources::default()), |(count, sum), stuck| (count + 1, sum.plus(size_of(stuck), 1)));
        let left = self.ledgers.get(site)?.capacity.plus(size, -2);
        (count > 1 && (left.cpus <= 0 || left.memory <= 0)).then(|| {
            format!("{count} benches of role {role} resist being destroyed, and take half of provider {site}; `benchyard benches` says why")
        })
    }

    pub(super) fn shortage(&self, site: &str, size: Resources) -> String {
        match (&self.world.sites[site], self.ledgers.get(site)) {
            (Ok(offer), Some(ledger)) => {
                format!("provider {site} is full: {}", ledger.shortage(size, &offer.limited_by))
            }
            (offer, _) => format!("provider {site} is not ready: {}", offer.as_ref().err().map_or("", String::as_str)),
        }
    }

    /// Where somebody waits for a cramped bench, nobody knows how much must go. So idle benches go
    /// one at a time, and so do the cramped ones that would compete for their room.
    pub(super) fn relieve_cramped(&mut self) {
        for site in self.world.sites.keys() {
            let Some((ledger, claim)) =
                self.ledgers.get(site.as_str()).and_then(|ledger| Some((ledger, ledger.relief?)))
            else {
                continue;
            };
            let idle = self.yielding(site, claim).pop().filter(|_| !ledger.is_emptying());
            let rivals = self.stocks.values().flat_map(|stock| &stock.spare).filter(|(bench, snapshot)| {
                snapshot.provider == *site
                    && snapshot.state != SnapshotState::Trial
                    && self.world.cramped.contains(&bench.id)
            });
            for (bench, snapshot) in rivals.copied().chain(idle).collect::<Vec<_>>() {
                self.discard(bench, snapshot);
            }
        }
    }
}
