//! Finds one more bench for a role: where to clone it, what to build first, or why not.

use super::{Action, Build, CLONE_ATTEMPTS, Planner, size_of};
use crate::provider::Resources;
use crate::store::SnapshotState::{Failed, Serving};
use crate::store::{BenchState, Snapshot};
use crate::units::Span;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// For a pool; it takes only what is free.
    Warm,
    /// For somebody who waits; idle benches give way.
    Lease,
    CurrentLease,
}

impl Need {
    /// Whether a bench of this snapshot will do.
    pub fn accepts(self, snapshot: &Snapshot, build: &Build) -> bool {
        self != Need::CurrentLease || snapshot.version == build.version
    }
}

/// How much may give way for a bench.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// Nothing.
    Free,
    /// A build that has failed before: idle benches, but no pool's last.
    Retry,
    /// Idle benches that nobody waits for.
    Rollout,
    /// Any idle bench. If that won't do, the provider is held for it, so that a large bench isn't
    /// starved; only a lease may do that, because its wait has an end.
    Lease,
}

pub enum Supply {
    Coming,
    Building,
    Waits(String),
    /// Waiting would not help.
    Fails(String),
}

#[derive(PartialEq, Eq)]
pub enum Room {
    Now,
    Soon,
    None,
}

/// Where a bench can come from on one provider.
#[derive(Clone, Copy)]
enum Source<'a> {
    Clone(&'a Snapshot),
    Build(&'a str),
}

impl<'a> Planner<'a> {
    pub(super) fn create(&mut self, snapshot: &'a Snapshot) {
        self.stock(&snapshot.role).cloning.push(snapshot.id);
        self.plan.actions.push(Action::Create(snapshot.id));
    }

    /// Takes room on a provider. Idle benches give way as the claim allows, those of the fullest
    /// pools first.
    pub(super) fn make_room(&mut self, site: &str, size: Resources, claim: Claim) -> Room {
        let Some(ledger) = self.ledgers.get_mut(site).filter(|ledger| !ledger.held && ledger.capacity.holds(size))
        else {
            return Room::None;
        };
        if ledger.has_room(size) {
            ledger.occupy(size, false);
            return Room::Now;
        }
        let mut idle = Vec::new();
        for (role, stock) in self.stocks.iter().filter(|_| claim != Claim::Free) {
            let asked_for = || self.world.waiting.iter().flat_map(|lease| &lease.slots).any(|slot| slot.role == *role);
            if claim == Claim::Lease || !asked_for() {
                let warm = stock
                    .spare
                    .iter()
                    .filter(|(bench, snapshot)| bench.state == BenchState::Warm && snapshot.provider == site);
                idle.extend(warm.copied().enumerate().skip(usize::from(claim == Claim::Retry)));
            }
        }
        idle.sort_by_key(|(rank, (bench, _))| (*rank, bench.id));
        let (mut soon, mut evicted) = (ledger.soon, Vec::new());
        while !soon.holds(size) {
            let Some((_, (bench, snapshot))) = idle.pop() else {
                ledger.held = claim == Claim::Lease;
                return Room::None;
            };
            soon = soon.plus(size_of(snapshot), 1);
            evicted.push((bench, snapshot));
        }
        ledger.soon = soon;
        ledger.occupy(size, false);
        for (bench, snapshot) in evicted {
            self.stock(&snapshot.role).spare.retain(|(spare, _)| spare.id != bench.id);
            self.plan.actions.push(Action::Discard(bench.id, bench.state));
        }
        Room::Soon
    }

    /// What one provider could do for the role.
    fn source(&self, role: &str, build: &Build, site: &'a str, need: Need) -> Result<Source<'a>, Supply> {
        let offer = match &self.world.sites[site] {
            Ok(offer) => offer,
            Err(why) => return Err(Supply::Waits(format!("provider {site} is not ready: {why}"))),
        };
        let told = |failed: &Snapshot, what: &str| {
            let pause = std::time::Duration::from_secs(failed.retry_at.since(self.world.now).as_secs() + 1);
            format!(
                "{what} role {role} on {site} failed (next try in {}): {}",
                Span(pause),
                failed.error.as_deref().unwrap_or_default()
            )
        };
        let usable = |serving: &&Snapshot| {
            self.fits_its_site(serving) && offer.capacity.holds(size_of(serving)) && need.accepts(serving, build)
        };
        if let Some(serving) = self.snapshot(role, site, &[Serving]).filter(usable) {
            // After a failure, one bench at a time, so that a broken role can't flood its host.
            let trying = self.stocks[role].cloning.contains(&serving.id);
            return match serving.failures {
                0 => Ok(Source::Clone(serving)),
                _ if serving.retry_at <= self.world.now && !trying => Ok(Source::Clone(serving)),
                _ if self.is_building(role, site) => Err(Supply::Building),
                failures if failures < CLONE_ATTEMPTS || trying || self.rebuild_is_next(role, site) => {
                    Err(Supply::Waits(told(serving, "starting a bench of")))
                }
                _ => Err(Supply::Fails(told(serving, "starting a bench of"))),
            };
        }
        if self.is_building(role, site) {
            return Err(Supply::Building);
        }
        if !offer.capacity.holds(build.size) {
            let (needs, has) = (build.size, offer.capacity);
            return Err(Supply::Fails(format!(
                "role {role} needs {needs}, but provider {site} has {has}; lower the role's `size` or raise the provider's `capacity`"
            )));
        }
        match self.snapshot(role, site, &[Failed]) {
            Some(failed) if failed.retry_at > self.world.now => Err(Supply::Fails(told(failed, "building"))),
            _ => Ok(Source::Build(site)),
        }
    }

    fn rebuild_is_next(&self, role: &str, site: &str) -> bool {
        self.snapshot(role, site, &[Failed]).is_none()
    }

    pub(super) fn supply(&mut self, role: &'a str, build: &'a Build, need: Need) -> Supply {
        let count = self.stock(role).count;
        // Where it serves now comes first, even if the lab has moved it.
        let usable = |snapshot: &&&Snapshot| {
            snapshot.state == Serving && self.fits_its_site(snapshot) && need.accepts(snapshot, build)
        };
        let mut sites: Vec<_> =
            self.stocks[role].snapshots.iter().filter(usable).map(|snapshot| snapshot.provider.as_str()).collect();
        match &build.sites {
            Ok(allowed) => sites
                .extend(allowed.iter().map(String::as_str).filter(|site| !sites.contains(site)).collect::<Vec<_>>()),
            Err(why) if sites.is_empty() => return Supply::Fails(why.clone()),
            Err(_) => {}
        }
        let (mut sources, mut obstacles) = (Vec::new(), Vec::new());
        for site in sites {
            match self.source(role, build, site, need) {
                Ok(source) => sources.push(source),
                Err(obstacle) => obstacles.push(obstacle),
            }
        }
        // One first build at a time: another provider is built for only when this one is full.
        if obstacles.iter().any(|obstacle| matches!(obstacle, Supply::Building)) {
            sources.retain(|source| matches!(source, Source::Clone(_)));
        }
        let place = |source: &Source<'a>| match *source {
            Source::Clone(snapshot) => (snapshot.provider.as_str(), size_of(snapshot)),
            Source::Build(site) => (site, build.size),
        };
        let has_room = |source: &&Source<'a>| self.ledgers[place(source).0].has_room(place(source).1);
        let Some(&source) = sources.iter().find(has_room).or(sources.first()) else {
            let hope = |obstacle: &Supply| (matches!(obstacle, Supply::Fails(_)), matches!(obstacle, Supply::Waits(_)));
            return obstacles.into_iter().min_by_key(hope).unwrap_or(Supply::Building);
        };
        if matches!(source, Source::Clone(_)) && build.pool.max.is_some_and(|max| count >= max) {
            return Supply::Waits(self.stock(role).at_max(role, build));
        }
        let (site, size) = place(&source);
        match (self.make_room(site, size, if need == Need::Warm { Claim::Free } else { Claim::Lease }), source) {
            (Room::None, _) => Supply::Waits(format!("provider {site} is full: {}", self.ledgers[site].shortage(size))),
            (room, Source::Clone(snapshot)) => {
                self.stock(role).count += 1;
                if room == Room::Now {
                    self.create(snapshot);
                }
                Supply::Coming
            }
            (room, Source::Build(site)) => {
                match room {
                    Room::Now => self.build(role, site, build),
                    _ => self.stock(role).building.push(site),
                }
                Supply::Building
            }
        }
    }
}
