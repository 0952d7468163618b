//! Moves each role towards the lab's version, while the old one keeps serving.

use super::room::{Claim, Room};
use super::{Action, Build, Planner, size_of};
use crate::store::SnapshotState::{Building, Failed, Retired, Serving, Trial};
use crate::store::{Bench, Snapshot};

impl<'a> Planner<'a> {
    /// Whether benches can still be cloned from it.
    pub(super) fn fits_its_site(&self, snapshot: &Snapshot) -> bool {
        let offer = self.world.sites.get(&snapshot.provider).and_then(|offer| offer.as_ref().ok());
        offer.is_none_or(|offer| offer.fingerprint == snapshot.fingerprint)
    }

    fn is_due(&self, serving: &Snapshot, build: &Build) -> bool {
        serving.version != build.version
            || serving.is_outworn(build.rebuild_every, self.world.now)
            || !self.fits_its_site(serving)
    }

    fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        let Some(want) =
            self.world.roles.get(&snapshot.role).filter(|_| self.world.sites.contains_key(&snapshot.provider))
        else {
            return false;
        };
        let Some(build) = &want.build else { return snapshot.state == Serving };
        let sites: Vec<_> = build.sites.iter().flat_map(|ranks| ranks.keys().cloned()).collect();
        let serving_at = |site: &String| self.snapshot(&snapshot.role, site, &[Serving]);
        let current = snapshot.version == build.version && self.fits_its_site(snapshot);
        match snapshot.state {
            Serving if build.one_off => current,
            // A role that moves keeps serving where it was until it has passed where it should be.
            Serving => sites.contains(&snapshot.provider) || sites.iter().all(|site| serving_at(site).is_none()),
            Building | Trial => {
                // A first build that finds no room would stand there for ever.
                let cramped = |bench: &Bench| bench.snapshot == snapshot.id && self.world.cramped.contains(&bench.id);
                let in_vain = build.pool.warm == 0
                    && !self.stocks[snapshot.role.as_str()].asked_for
                    && sites.iter().all(|site| serving_at(site).is_none())
                    && self.world.benches.iter().any(cramped);
                current && sites.contains(&snapshot.provider) && !self.is_draining(&snapshot.provider) && !in_vain
            }
            Failed => {
                current
                    && sites.contains(&snapshot.provider)
                    && serving_at(&snapshot.provider).is_none_or(|serving| self.is_due(serving, build))
            }
            Retired => false,
        }
    }

    pub(super) fn retire_unwanted(&mut self) {
        let unwanted: Vec<_> = self
            .world
            .snapshots
            .iter()
            .filter(|snapshot| snapshot.state != Retired && !self.is_wanted(snapshot))
            .collect();
        for snapshot in unwanted {
            self.stock(&snapshot.role).snapshots.retain(|kept| kept.id != snapshot.id);
            self.plan.actions.push(Action::Retire(snapshot.id));
        }
    }

    pub(super) fn roll_out(&mut self) {
        // Trials first: they are what a finished build has been waiting for.
        for role in self.world.roles.keys() {
            for trial in self.stock(role).snapshots.clone().into_iter().filter(|snapshot| snapshot.state == Trial) {
                if !self.stock(role).cloning.contains(&trial.id)
                    && self.make_room(&trial.provider, size_of(trial), Claim::Rollout) == Room::Now
                {
                    self.create(trial);
                }
            }
        }
        for (role, want) in self.world.roles {
            let Some(build @ Build { sites: Ok(sites), .. }) = &want.build else { continue };
            let serving: Vec<_> =
                self.stock(role).snapshots.iter().copied().filter(|snapshot| snapshot.state == Serving).collect();
            for old in serving {
                let takes_builds = |site: &&String| self.ledgers.contains_key(site.as_str()) && !self.is_draining(site);
                let site = match sites.get_key_value(&old.provider) {
                    Some((site, _)) => Some(site).filter(|site| takes_builds(site) && self.is_due(old, build)),
                    None => sites.keys().filter(takes_builds).min_by_key(|site| sites[*site]),
                };
                let Some(site) = site else { continue };
                let failed = self.snapshot(role, site, &[Failed]);
                let backs_off = failed.is_some_and(|failed| failed.retry_at > self.world.now);
                let claim = if failed.is_some_and(|failed| !failed.stale) { Claim::Retry } else { Claim::Rollout };
                let may_start = self.ledgers.get(site.as_str()).is_some_and(|ledger| ledger.may_roll_out(build.size));
                if may_start
                    && !backs_off
                    && self.litters(role, site).is_none()
                    && !self.is_building(role, site)
                    && self.make_room(site, build.size, claim) == Room::Now
                {
                    self.build(role, site, build);
                }
            }
        }
    }

    pub(super) fn is_building(&self, role: &str, site: &str) -> bool {
        self.snapshot(role, site, &[Building, Trial]).is_some()
            || self.stocks.get(role).is_some_and(|stock| stock.building.contains(&site))
    }

    pub(super) fn build(&mut self, role: &'a str, site: &'a str, build: &Build) {
        let failures = self.snapshot(role, site, &[Failed]).map_or(0, |failed| failed.failures);
        self.stock(role).building.push(site);
        self.ledgers.entry(site).and_modify(|ledger| ledger.count_build(build.size));
        self.plan.actions.push(Action::Build { role: role.into(), site: site.into(), failures });
    }
}
