//! What the planner is asked for: the lab's roles, sized by recent demand, and the variants in use.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::plan::{Build, Want};
use super::roles::Roles;
use super::{Pool, demand};
use crate::lab::{PoolSize, Role, Variant};
use crate::moment::Moment;
use crate::provider::{Ranks, placement};
use crate::store::{Bench, BenchState, Lease, Snapshot};

/// How long a role from another commit keeps its snapshot after its last lease.
const KEEP_OTHER_COMMITS: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Default)]
struct Use {
    leased: u32,
    spare: u32,
    waited_for: bool,
}

impl Pool {
    pub(super) async fn wants(
        &self,
        snapshots: &[Snapshot],
        benches: &[Bench],
        leases: &[Lease],
        now: Moment,
    ) -> (Arc<Roles>, BTreeMap<String, Want>) {
        let role_of: HashMap<_, _> = snapshots.iter().map(|snapshot| (snapshot.id, snapshot.role.as_str())).collect();
        let mut uses: HashMap<_, _> = role_of.values().map(|&role| (role, Use::default())).collect();
        for bench in benches {
            uses.entry(role_of[&bench.snapshot]).and_modify(|used| match bench.state {
                BenchState::Leased => used.leased += u32::from(!bench.parked),
                BenchState::Warm | BenchState::Unchecked => used.spare += 1,
                _ => {}
            });
        }
        for slot in leases.iter().flat_map(Lease::open_slots) {
            uses.entry(&slot.role).or_default().waited_for = true;
        }
        for role in uses.keys() {
            if let Err(error) = self.read_commit_of(role).await {
                warn!(role, "{error:#}");
            }
        }

        let (roles, mut demand, mut wants) = (self.lab.roles(), self.demand.lock(), BTreeMap::new());
        for name in roles.named.keys().map(String::as_str).chain(uses.keys().copied()).collect::<BTreeSet<_>>() {
            let (Some(wanted), used) = (roles.get(name), uses.get(name).copied().unwrap_or_default()) else { continue };
            let in_use = used.leased.max(used.waited_for.into());
            if Variant::of(name).commit.is_some() && demand.peak(name, in_use, 1, KEEP_OTHER_COMMITS, now) == 0 {
                continue;
            }
            let build = wanted.valid.map(|(role, _)| {
                let peak =
                    role.pool.auto.map(|window| demand.peak(name, in_use, used.leased + used.spare, window, now));
                // With `max`, more would only be reported as missing.
                let most = role.pool.max.map_or(u32::MAX, |max| max.saturating_sub(used.leased));
                let warm = peak.map_or(role.pool.warm, |peak| demand::warm(peak, used.leased).min(most));
                Build {
                    version: role.version.clone(),
                    size: role.size.into(),
                    pool: PoolSize { warm, ..role.pool },
                    sites: self.sites_for(&role),
                    rebuild_every: role.rebuild_every,
                    one_off: !Variant::of(name).is_plain(),
                }
            });
            wants.insert(name.to_owned(), Want { build, problems: wanted.problems });
        }
        demand.retain(|role| wants.contains_key(role));
        let target = |(name, want): (&String, &Want)| {
            let pool = want.build.as_ref()?.pool;
            pool.auto.map(|_| (name.clone(), pool.warm))
        };
        *self.targets.lock() = wants.iter().filter_map(target).collect();
        // One that has just been read is about to be named by a lease, and reading may wait for a git host.
        let commits: BTreeSet<_> = uses.keys().filter_map(|role| Variant::of(role).commit).collect();
        roles
            .others
            .lock()
            .retain(|commit, (_, read)| commits.contains(commit.as_str()) || now < *read + Duration::from_secs(60));
        (roles, wants)
    }

    pub(super) fn sites_for(&self, role: &Role) -> Result<Ranks, String> {
        placement(role, &self.sites.values().map(|site| (site.name.as_str(), site.provider.kind())).collect::<Vec<_>>())
    }
}
