//! Serves those who wait, oldest first. Each is promised what it can get before the next is
//! looked at, so a lease of several benches neither starves nor deadlocks with another.

use super::supply::{Need, Supply};
use super::{Action, Planner, Waiting};
use crate::ids::BenchId;
use crate::provider::Resources;
use crate::store::{BenchState, Lease};

/// Why a slot is not filled yet, and the bench whose progress says more.
type Delay = (String, Option<BenchId>);

impl<'a> Planner<'a> {
    pub(super) fn serve_queue(&mut self) {
        for lease in self.world.waiting {
            let action = match self.impossible(lease).map_or_else(|| self.promise(lease), Err) {
                Err(why) => Action::Refuse(lease.id, why),
                Ok(None) => Action::Grant(lease.id),
                Ok(Some((reason, _))) if lease.deadline <= self.world.now => {
                    Action::Refuse(lease.id, format!("gave up waiting: {reason}"))
                }
                Ok(Some((reason, bench))) => {
                    let position =
                        1 + lease.slots.iter().map(|slot| self.stock(&slot.role).queue).max().unwrap_or_default();
                    lease.slots.iter().for_each(|slot| self.stock(&slot.role).queue = position);
                    self.plan.reasons.leases.insert(lease.id, (Waiting { position, reason }, bench));
                    continue;
                }
            };
            self.plan.actions.push(action);
        }
    }

    /// Why a lease of several benches could never be whole.
    fn impossible(&self, lease: &Lease) -> Option<String> {
        let builds = lease
            .slots
            .iter()
            .map(|slot| self.world.roles.get(&slot.role)?.build.as_ref())
            .collect::<Option<Vec<_>>>()
            .filter(|builds| builds.len() > 1)?;
        for (slot, build) in lease.slots.iter().zip(&builds) {
            let asked = lease.slots.iter().filter(|other| other.role == slot.role).count();
            if let Some(max) = build.pool.max.filter(|&max| asked > max as usize) {
                return Some(format!("the lease asks for {asked} benches of role {}, whose `max` is {max}", slot.role));
            }
        }
        let sum = |sizes: Vec<Resources>| sizes.into_iter().fold(Resources::default(), |sum, size| sum.plus(size, 1));
        let sites = self.world.sites.iter().filter(|(site, _)| {
            builds.iter().any(|build| build.sites.as_ref().is_ok_and(|sites| sites.contains(site)))
        });
        let has = sum(sites.map(|(_, offer)| Some(offer.as_ref().ok()?.capacity)).collect::<Option<_>>()?);
        let needs = sum(builds.iter().map(|build| build.size).collect());
        (has.cpus > 0 && !has.holds(needs)).then(|| {
            format!("the lease needs {} at once, but its providers have {}; raise their `capacity`", needs, has)
        })
    }

    /// `None` if every slot has a warm bench.
    fn promise(&mut self, lease: &'a Lease) -> Result<Option<Delay>, String> {
        let need = if lease.require_current { Need::CurrentLease } else { Need::Lease };
        // What is there is set aside first, so that one slot doesn't evict another's bench.
        let mut delays = Vec::new();
        let mut open = Vec::new();
        for slot in &lease.slots {
            let role = slot.role.as_str();
            let want = self.world.roles.get(role).ok_or_else(|| format!("role {role} is no longer in the lab"))?;
            let build = want.build.as_ref().filter(|_| need == Need::Lease || want.problems.is_none());
            let build = build.ok_or_else(|| want.problems.clone().unwrap_or_default())?;
            let stock = self.stock(role);
            stock.promised += 1;
            if build.pool.max.is_some_and(|max| stock.leased + stock.promised > max) {
                delays.push((stock.at_max(role, build), None));
                continue;
            }
            let spare = &mut stock.spare;
            match spare.iter().position(|(_, snapshot)| need.accepts(snapshot, build)).map(|at| spare.remove(at)) {
                Some((bench, _)) if bench.state == BenchState::Warm => {}
                Some((bench, _)) => delays.push((format!("a bench of role {role} is starting"), Some(bench.id))),
                None => open.push((role, build)),
            }
        }
        for (role, build) in open {
            delays.push(match self.supply(role, build, need) {
                Supply::Coming => (format!("a bench of role {role} is starting"), None),
                Supply::Building => (format!("role {role} is being built"), self.stock(role).builder),
                Supply::Waits(why) => (why, None),
                Supply::Fails(why) => return Err(why),
            });
        }
        Ok(delays.pop())
    }
}
