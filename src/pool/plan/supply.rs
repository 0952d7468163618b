//! Finds one more bench for a role on a provider: what to clone, what to build first, or why not.

use super::room::{Claim, Room};
use super::{Action, Build, CLONE_ATTEMPTS, Planner, size_of};
use crate::provider::Resources;
use crate::store::Snapshot;
use crate::store::SnapshotState::{Failed, Serving};
use crate::units::Span;

/// One bench that is wanted.
#[derive(Clone, Copy)]
pub struct Need<'a> {
    pub role: &'a str,
    pub build: &'a Build,
    pub claim: Claim,
    /// No version that is behind the lab will do.
    pub current: bool,
}

impl Need<'_> {
    /// Whether a bench of this snapshot will do.
    pub fn accepts(self, snapshot: &Snapshot) -> bool {
        !self.current || snapshot.version == self.build.version
    }
}

pub enum Supply {
    Coming,
    Building,
    Waits(String),
    /// Waiting would not help.
    Fails(String),
}

/// Where a bench can come from on one provider.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Clone(&'a Snapshot),
    Build,
}

impl Source<'_> {
    pub fn size(self, need: Need) -> Resources {
        match self {
            Source::Clone(snapshot) => size_of(snapshot),
            Source::Build => need.build.size,
        }
    }
}

impl<'a> Planner<'a> {
    pub(super) fn create(&mut self, snapshot: &'a Snapshot) {
        self.stock(&snapshot.role).cloning.push(snapshot.id);
        self.plan.actions.push(Action::Create(snapshot.id));
    }

    /// What one provider could do for the role.
    pub(super) fn source(&self, need: Need, site: &str) -> Result<Source<'a>, Supply> {
        let Need { role, build, .. } = need;
        let offer = match &self.world.sites[site] {
            Ok(offer) if offer.draining => return Err(Supply::Waits(format!("provider {site} is draining"))),
            Ok(offer) => offer,
            Err(_) => return Err(Supply::Waits(self.shortage(site, build.size))),
        };
        if let Some(why) = self.litters(role, site) {
            return Err(Supply::Waits(why));
        }
        let told = |failed: &Snapshot, what: &str| {
            let pause = std::time::Duration::from_secs(failed.retry_at.since(self.world.now).as_secs() + 1);
            format!(
                "{what} role {role} on {site} failed (next try in {}): {}",
                Span(pause),
                failed.error.as_deref().unwrap_or_default()
            )
        };
        let usable = |serving: &&Snapshot| {
            self.fits_its_site(serving) && offer.capacity.holds(size_of(serving)) && need.accepts(serving)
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
                "role {role} needs {needs}, but provider {site} has {has}; lower the role's `size` or raise {}",
                offer.limited_by
            )));
        }
        match self.snapshot(role, site, &[Failed]) {
            Some(failed) if failed.retry_at > self.world.now => Err(Supply::Fails(told(failed, "building"))),
            _ => Ok(Source::Build),
        }
    }

    fn rebuild_is_next(&self, role: &str, site: &str) -> bool {
        self.snapshot(role, site, &[Failed]).is_none()
    }

    /// One more bench for a pool, wherever there is room for it.
    pub(super) fn refill(&mut self, role: &'a str, build: &'a Build) -> Supply {
        let need = Need { role, build, claim: Claim::Free, current: false };
        match self.place(&[need], None) {
            Ok(site) if self.ledgers.get(site).is_some_and(|ledger| ledger.cramps(build.size)) => {
                Supply::Waits(format!("provider {site} has no room for what it is starting already"))
            }
            Ok(site) => self.supply(need, site),
            Err(why) => Supply::Fails(why),
        }
    }

    pub(super) fn supply(&mut self, need: Need<'a>, site: &'a str) -> Supply {
        let (Need { role, build, claim, .. }, count) = (need, self.stock(need.role).count);
        let source = match self.source(need, site) {
            Ok(source) => source,
            Err(obstacle) => return obstacle,
        };
        let (stock, size) = (self.stock(role), source.size(need));
        let at_max = matches!(source, Source::Clone(_)) && build.pool.max.is_some_and(|max| count >= max);
        if at_max && (claim <= Claim::Spare || stock.leaving == 0 && stock.spare.is_empty()) {
            return Supply::Waits(stock.at_max(role, build));
        }
        match (self.make_room(site, size, claim), source) {
            (Room::None, _) => Supply::Waits(self.shortage(site, size)),
            (_, Source::Clone(_)) if at_max => {
                // A spare one is of no use here: it would not do, or is on another provider.
                let stock = self.stock(role);
                if let Some((bench, snapshot)) = stock.spare.last().copied().filter(|_| stock.leaving == 0) {
                    self.discard(bench, snapshot);
                }
                self.stock(role).leaving -= 1;
                Supply::Coming
            }
            (room, Source::Clone(snapshot)) => {
                self.stock(role).count += 1;
                if room == Room::Now {
                    self.create(snapshot);
                }
                Supply::Coming
            }
            (room, Source::Build) => {
                match room {
                    Room::Now => self.build(role, site, build),
                    _ => self.stock(role).building.push(site),
                }
                Supply::Building
            }
        }
    }
}
