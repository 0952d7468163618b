//! Chooses the provider for a lease's benches, or for one more of a pool's.

use std::cmp::Reverse;

use super::room::Claim;
use super::supply::{Need, Source, Supply};
use super::{Planner, size_of};
use crate::provider::Resources;
use crate::store::{Bench, BenchState, Snapshot, SnapshotState};

/// How soon a provider would have the benches; the best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Prospect {
    Clones,
    /// Idle benches would give way, which is still far quicker than a build.
    ClonesInstead,
    /// Before `Builds`: a role is built for a second provider only when the first is full.
    IsBuilding,
    Builds,
    BuildsInstead,
    Full,
    Waits,
    Fails,
}

impl<'a> Planner<'a> {
    /// Its place in the role's order of preference, if the role may run there. Where it serves now
    /// is allowed, even if the lab has moved it.
    fn rank(&self, need: Need, site: &str) -> Option<usize> {
        let serves = self
            .snapshot(need.role, site, &[SnapshotState::Serving])
            .filter(|serving| self.fits_its_site(serving) && need.accepts(serving));
        need.build.sites.as_ref().ok().and_then(|ranks| ranks.get(site).copied()).or(serves.map(|_| 0))
    }

    /// The providers that may run all of them.
    pub(super) fn sites_for(&self, needs: &[Need]) -> impl Iterator<Item = &'a str> {
        let sites = self.world.sites.keys().map(String::as_str);
        sites.filter(|site| needs.iter().all(|&need| self.rank(need, site).is_some()))
    }

    /// The spare benches there that would do, the best first.
    pub(super) fn spare_for(&self, need: Need, site: &str) -> impl Iterator<Item = (&'a Bench, &'a Snapshot)> {
        let spare = self.stocks.get(need.role).into_iter().flat_map(|stock| &stock.spare).copied();
        spare.filter(move |(_, snapshot)| {
            need.claim > Claim::Free && snapshot.provider == site && need.accepts(snapshot)
        })
    }

    /// All on one provider, because only there can they reach each other. `fixed` is where the
    /// rest of the lease is. The error says why there can be no such provider.
    pub(super) fn place(&self, needs: &[Need], fixed: Option<&'a str>) -> Result<&'a str, String> {
        let sites: Vec<_> = self.sites_for(needs).filter(|site| fixed.is_none_or(|fixed| fixed == *site)).collect();
        if let Some(site) = sites.iter().min_by_key(|site| self.score(needs, site)) {
            return Ok(site);
        }
        let mut places = Vec::new();
        for need in needs {
            let sites = need.build.sites.as_ref()?.keys().cloned().collect::<Vec<_>>().join(" or ");
            places.push(format!("role {} runs on {sites}", need.role));
        }
        places.extend(fixed.map(|site| format!("the rest are on {site}")));
        places.dedup();
        Err(format!("a lease's benches must be on one provider, but {}; change a role's `runs_on`", places.join(", ")))
    }

    /// The lower, the better.
    fn score(&self, needs: &[Need], site: &str) -> impl Ord + use<> {
        let (mut covered, mut missing, mut kept) = (Vec::new(), Resources::default(), Resources::default());
        let (mut worst, mut builds, mut warm, mut behind) = (Prospect::Clones, false, 0, 0);
        for &need in needs {
            let usable = |bench: &Bench| !covered.contains(&bench.id) && !self.world.cramped.contains(&bench.id);
            if let Some((bench, snapshot)) = self.spare_for(need, site).find(|(bench, _)| usable(bench)) {
                let is_warm = bench.state == BenchState::Warm;
                warm += usize::from(is_warm);
                behind += usize::from(snapshot.version != need.build.version);
                kept = kept.plus(size_of(snapshot), is_warm.into());
                covered.push(bench.id);
                continue;
            }
            match self.source(need, site) {
                Ok(source) => {
                    missing = missing.plus(source.size(need), 1);
                    builds |= matches!(source, Source::Build);
                }
                Err(Supply::Coming | Supply::Building) => worst = worst.max(Prospect::IsBuilding),
                Err(Supply::Waits(_)) => worst = worst.max(Prospect::Waits),
                Err(Supply::Fails(_)) => worst = Prospect::Fails,
            }
        }
        let ledger = self.ledgers.get(site);
        let open = ledger.filter(|ledger| !ledger.held && !ledger.cramps(missing));
        let evicts = needs.iter().any(|need| need.claim > Claim::Spare);
        let room = match open {
            _ if ledger.is_some_and(|ledger| !ledger.capacity.holds(missing.plus(kept, 1))) => Prospect::Fails,
            _ if missing == Resources::default() => Prospect::Clones,
            Some(ledger) if ledger.soon.holds(missing) => {
                if builds {
                    Prospect::Builds
                } else {
                    Prospect::Clones
                }
            }
            Some(ledger) if evicts && ledger.soon.plus(ledger.idle, 1).plus(kept, -1).holds(missing) => {
                if builds {
                    Prospect::BuildsInstead
                } else {
                    Prospect::ClonesInstead
                }
            }
            _ => Prospect::Full,
        };
        let rank = needs.iter().filter_map(|&need| self.rank(need, site)).max();
        let fits = ledger.map(|ledger| ledger.soon.times(missing));
        (worst.max(room), builds, Reverse((warm, covered.len())), behind, rank, Reverse(fits))
    }
}
