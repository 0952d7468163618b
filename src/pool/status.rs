//! What people see of the pools.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::site::origin_of;
use super::{Pool, Refusal};
use crate::ids::{BenchId, LeaseId, SnapshotId};
use crate::moment::Moment;
use crate::provider::Resources;
use crate::store::{Bench, BenchState, Lease, LeaseState, Load, Phase, Snapshot, SnapshotState};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct PoolStatus {
    pub role: String,
    pub description: String,
    /// Empty if the role has never been valid.
    pub image: String,
    /// The version being served.
    pub version: Option<String>,
    /// The version at the lab's head; null while the role is broken there.
    pub lab_version: Option<String>,
    pub warm: u32,
    /// How many should be warm.
    pub target: u32,
    pub leased: u32,
    pub starting: u32,
    pub waiting: u32,
    /// What a build is doing now.
    pub building: Option<String>,
    /// Why fewer benches are warm than the role asks for.
    pub short: Option<String>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BenchStatus {
    pub id: BenchId,
    /// Given by its lease.
    pub name: Option<String>,
    pub role: String,
    pub role_version: String,
    pub provider: String,
    pub state: BenchState,
    /// While it is leased.
    pub phase: Option<Phase>,
    pub doing: Option<String>,
    pub lease: Option<LeaseId>,
    pub expires_at: Option<Moment>,
    pub created_at: Moment,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ProviderStatus {
    pub name: String,
    /// `vm` or `container`.
    pub kind: String,
    pub capacity: Option<Resources>,
    /// What its running benches have of that.
    pub used: Resources,
    pub benches: u32,
    pub leased: u32,
    /// Those of the leased that are stopped because their lease expired.
    pub parked: u32,
    /// It takes no new benches.
    pub draining: bool,
    pub findings: Vec<String>,
    pub notices: Vec<String>,
    /// Machines that a restored database doesn't know.
    #[serde(default)]
    pub strays: Vec<BenchId>,
    /// Paused clones, each of which becomes the next bench of an empty pool.
    #[serde(default)]
    pub ahead: Vec<BenchId>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LabStatus {
    pub commit: String,
    pub problems: Vec<String>,
    /// Why the last fetch failed.
    pub error: Option<String>,
}

/// The pools and providers as of the reconciler's last pass, which follows each change.
#[derive(Debug, Default)]
pub struct Census {
    pub pools: Vec<PoolStatus>,
    pub providers: Vec<ProviderStatus>,
    /// How many each snapshot has.
    pub(super) benches: HashMap<SnapshotId, u32>,
}

impl Pool {
    /// Takes the same time whatever the number of benches.
    pub fn census(&self) -> Arc<Census> {
        self.census.lock().clone()
    }

    pub(super) fn take_census(&self, snapshots: &[Snapshot], benches: &[Bench], leases: &[Lease], loads: &[Load]) {
        let (pools, providers) = (self.pools_of(snapshots, benches, leases), self.providers_of(loads));
        let leased = providers.iter().map(|provider| provider.leased - provider.parked).sum();
        self.store.count_benches(Moment::now(), leased, pools.iter().map(|pool| pool.warm).sum());
        let mut counts = HashMap::new();
        for bench in benches.iter().filter(|bench| bench.state != BenchState::Destroying) {
            *counts.entry(bench.snapshot).or_default() += 1;
        }
        *self.census.lock() = Arc::new(Census { pools, providers, benches: counts });
    }

    pub async fn pools(&self) -> Result<Vec<PoolStatus>> {
        let ((snapshots, benches), leases) = (self.store.machines().await?, self.store.live_leases().await?);
        Ok(self.pools_of(&snapshots, &benches, &leases))
    }

    fn pools_of(&self, snapshots: &[Snapshot], benches: &[Bench], leases: &[Lease]) -> Vec<PoolStatus> {
        let roles = self.lab.roles();
        let waiting = || {
            leases
                .iter()
                .filter(|lease| lease.state == LeaseState::Waiting)
                .flat_map(|lease| &lease.slots)
                .map(|slot| &slot.role)
        };
        let mut pools = BTreeMap::new();
        for name in roles.named.keys().chain(snapshots.iter().map(|snapshot| &snapshot.role)).chain(waiting()) {
            pools.entry(name).or_insert_with(|| {
                let wanted = roles.get(name);
                let role = wanted.as_ref().and_then(|wanted| wanted.valid.clone()).map(|(role, _)| role);
                let demanded = self.targets.lock().get(name).copied();
                PoolStatus {
                    role: name.clone(),
                    description: role.as_ref().map(|role| role.description.clone()).unwrap_or_default(),
                    image: role.as_ref().map(|role| role.image.name.clone()).unwrap_or_default(),
                    target: role.as_ref().map_or(0, |role| role.pool.auto.and(demanded).unwrap_or(role.pool.warm)),
                    lab_version: roles.terms(name).version,
                    short: self.reasons.lock().pools.get(name).cloned(),
                    error: wanted.and_then(|wanted| wanted.problems).or_else(|| self.sites_for(role.as_ref()?).err()),
                    ..PoolStatus::default()
                }
            });
        }
        for snapshot in snapshots.iter().filter(|snapshot| snapshot.state != SnapshotState::Retired) {
            let Some(pool) = pools.get_mut(&snapshot.role) else { continue };
            if snapshot.state == SnapshotState::Serving {
                pool.version = Some(snapshot.version.clone());
            }
            if matches!(snapshot.state, SnapshotState::Building | SnapshotState::Trial) {
                pool.building = Some("starting".into());
            }
            let error = snapshot
                .error
                .as_ref()
                .map(|error| format!("version {} failed on {}: {error}", snapshot.version, snapshot.provider));
            pool.error = pool.error.take().or(error);
        }
        let by_id: HashMap<_, _> = snapshots.iter().map(|snapshot| (snapshot.id, snapshot)).collect();
        for bench in benches {
            let snapshot = by_id[&bench.snapshot];
            let Some(pool) = pools.get_mut(&snapshot.role) else { continue };
            match bench.state {
                BenchState::Warm => pool.warm += u32::from(snapshot.state == SnapshotState::Serving),
                BenchState::Leased => pool.leased += 1,
                BenchState::Building | BenchState::Starting | BenchState::Unchecked => pool.starting += 1,
                BenchState::Destroying => continue,
            }
            if matches!(snapshot.state, SnapshotState::Building | SnapshotState::Trial) {
                pool.building = Some(self.doing(bench.id).unwrap_or_else(|| "starting".into()));
            }
        }
        waiting().for_each(|role| _ = pools.entry(role).and_modify(|pool| pool.waiting += 1));
        pools
            .into_values()
            .map(|pool| PoolStatus { short: pool.short.filter(|_| pool.error.is_none()), ..pool })
            .collect()
    }

    pub async fn benches(&self) -> Result<Vec<BenchStatus>> {
        let ((snapshots, benches), leases) = (self.store.machines().await?, self.store.live_leases().await?);
        let snapshots: HashMap<_, _> = snapshots.iter().map(|snapshot| (snapshot.id, snapshot)).collect();
        let slots: HashMap<_, _> = leases
            .iter()
            .flat_map(|lease| lease.slots.iter().filter_map(move |slot| Some((slot.bench?, (lease, slot)))))
            .collect();
        let status = |bench: Bench| {
            let (snapshot, held) = (snapshots[&bench.snapshot], slots.get(&bench.id));
            BenchStatus {
                id: bench.id,
                name: held.map(|(_, slot)| slot.name.clone()),
                role: snapshot.role.clone(),
                role_version: snapshot.version.clone(),
                provider: snapshot.provider.clone(),
                state: bench.state,
                phase: (bench.state == BenchState::Leased).then_some(bench.phase),
                doing: self.doing(bench.id),
                lease: held.map(|(lease, _)| lease.id),
                expires_at: held.map(|(lease, _)| lease.deadline),
                created_at: bench.created_at,
            }
        };
        Ok(benches.into_iter().map(status).collect())
    }

    /// Not from the census, which may be seconds old: `drain --wait` goes by these.
    pub async fn providers(&self) -> Result<Vec<ProviderStatus>> {
        Ok(self.providers_of(&self.store.loads().await?))
    }

    fn providers_of(&self, loads: &[Load]) -> Vec<ProviderStatus> {
        let status = |site: &super::Site| {
            let (health, load) = (site.health(), loads.iter().find(|load| load.provider == site.name));
            let Load { draining, benches, leased, parked, cpus, memory, .. } = load.cloned().unwrap_or_default();
            let strays = site.strays.lock().iter().copied().collect();
            ProviderStatus {
                used: Resources { cpus, memory },
                benches,
                leased,
                parked,
                draining,
                name: site.name.clone(),
                kind: site.provider.kind().word().into(),
                capacity: health.as_ref().ok().map(|found| found.capacity),
                findings: health.as_ref().map(|found| found.findings.clone()).unwrap_or_default(),
                notices: health.iter().flat_map(|found| found.notices.clone()).chain(site.stray_notice()).collect(),
                strays,
                ahead: site.ahead.ready(),
                error: health.err(),
            }
        };
        self.sites.values().map(status).collect()
    }

    pub fn lab_status(&self) -> LabStatus {
        let roles = self.lab.roles();
        let problems = roles.catalog.problems().iter().map(ToString::to_string).collect();
        LabStatus { commit: roles.catalog.commit.clone(), problems, error: self.lab.error.lock().clone() }
    }

    /// The log of a role's latest build.
    pub async fn latest_build_log(&self, role: &str) -> Result<PathBuf> {
        self.require_role(role).await?;
        let builds = self.store.builds_of(role).await?;
        let latest = builds.iter().find(|build| build.state != SnapshotState::Retired);
        let latest = latest.ok_or_else(|| {
            Refusal::NotFound(format!("role {role} has not been built yet; it is when it is first asked for"))
        })?;
        self.fetch_build(latest.id).await?;
        Ok(self.build_log(latest.id))
    }

    pub async fn image_digest(&self, snapshot: SnapshotId) -> Result<String> {
        Ok(origin_of(&self.store.snapshot(snapshot).await?)?.image_digest)
    }
}
