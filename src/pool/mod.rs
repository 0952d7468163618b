//! Pools and leases. [`plan`] decides, [`reconcile`] records the intent and acts, and a hand-over
//! is one guarded write that waits for neither.

mod ahead;
mod boot;
mod broken;
mod build;
mod build_logs;
mod clock;
mod demand;
mod expiry;
mod history;
mod identity;
mod layers;
mod lease;
mod links;
mod make;
mod phases;
mod plan;
mod power;
mod reconcile;
mod refs;
mod retention;
mod roles;
mod share;
mod signals;
#[cfg(test)]
mod simulation;
mod site;
mod status;
mod sweep;
mod usage;
mod wants;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::ids::{BenchId, LeaseId, SnapshotId};
pub use crate::lab::FileDifference;
pub use crate::progress::BuildStep;
use crate::progress::Progress;
use crate::provider::{Images, Provider};
use crate::settings::Settings;
use crate::storage::Storage;
use crate::store::{Lease, Snapshot, Store};
pub use broken::BrokenRole;
pub use history::{Build, RoleVersion};
pub use lease::{LeaseRequest, Leased, MAX_WAIT};
pub use plan::Waiting;
pub use power::Change;
pub use retention::SnapshotSizes;
pub use roles::open_mirror;
pub use signals::Signals;
use site::Site;
pub use status::{BenchStatus, Census, LabStatus, PoolStatus, ProviderStatus};
pub use usage::Usage;

/// A request that can't be met, as opposed to a fault of ours.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    /// A mistake in the request's field of this name.
    #[error("{1}")]
    Field(&'static str, String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    /// It was there, and is over.
    #[error("{0}")]
    Gone(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    Forbidden(String),
    /// The token, the session or the password is missing or wrong.
    #[error("{0}")]
    Unidentified(String),
    #[error("{0}")]
    TooOften(String),
    /// The bench doesn't answer.
    #[error("{0}")]
    Unreachable(String),
    /// Its whole provider doesn't, so the bench may well be fine.
    #[error("{0}")]
    Away(String),
}

pub struct Pool {
    pub store: Store,
    pub settings: Arc<Settings>,
    pub storage: Option<Storage>,
    lab: roles::Lab,
    sites: BTreeMap<String, Site>,
    images: Arc<Images>,
    links: links::Links,
    wake: Notify,
    wake_soon: Notify,
    /// Wakes one watcher when [`Self::broken_roles`] may have changed.
    pub role_news: Notify,
    /// Fires when a lease changes its state, or one of its benches its phase.
    pub lease_changes: Signals<LeaseId>,
    /// What is being done to each bench. At most one task a bench.
    work: Mutex<HashMap<BenchId, Work>>,
    /// The leased benches that have entered a phase with work to do, since the last pass began.
    shifted: Mutex<Vec<BenchId>>,
    /// The last plan's explanations.
    reasons: Mutex<plan::Reasons>,
    fronts: Mutex<plan::Fronts>,
    demand: Mutex<demand::Demand>,
    /// How many the last plan wanted warm, for the roles that follow demand.
    targets: Mutex<HashMap<String, u32>>,
    census: Mutex<Arc<Census>>,
    /// The personal leases whose owners have something to be told, as of the last pass.
    pub untold: tokio::sync::watch::Sender<Vec<Lease>>,
    shares_ended: AtomicU64,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

#[derive(Clone)]
struct Work {
    cancel: CancellationToken,
    progress: Progress,
    began: tokio::time::Instant,
    destroys: bool,
    /// The snapshot whose build it logs.
    builds: Option<SnapshotId>,
    /// It tries a version while another serves, so it fails rather than wait long for room.
    rolls_out: bool,
}

const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Doubles with each failure in a row.
fn back_off(first: Duration, failures: u32) -> Duration {
    (first * 2u32.pow(failures.saturating_sub(1).min(16))).min(LONGEST_PAUSE)
}

impl Pool {
    /// Reads the lab and takes over what an earlier server left. Nothing is started yet.
    pub async fn open(
        settings: Arc<Settings>,
        store: Store,
        stopping: CancellationToken,
        images: Arc<Images>,
        providers: Vec<(String, Arc<dyn Provider>)>,
    ) -> Result<Arc<Pool>> {
        let storage = Storage::start(settings.storage.as_ref(), &store).await?;
        let owner = settings.host();
        let mut sites = BTreeMap::new();
        for (name, provider) in providers {
            let epoch = store.claim_provider(&name, &owner).await?;
            sites.insert(name.clone(), Site::new(name, provider, epoch));
        }
        std::fs::create_dir_all(settings.data.join(build_logs::BUILDS))?;
        let (snapshots, benches) = store.machines().await?;
        let in_use: std::collections::HashSet<_> = benches.iter().map(|bench| bench.snapshot).collect();
        let has_benches = |snapshot: &&Snapshot| in_use.contains(&snapshot.id);
        if let Some(Snapshot { provider, .. }) =
            snapshots.iter().filter(has_benches).find(|snapshot| !sites.contains_key(&snapshot.provider))
        {
            bail!(
                "provider {provider} still has benches, but is not in the settings. Put it back, and run `benchyard purge --provider {provider}` before you remove it; if its host is gone for good, run that now"
            );
        }
        store.recover().await?;
        let lab = roles::Lab::open(&settings, &store).await?;
        let pool = Pool {
            store,
            settings,
            storage,
            lab,
            sites,
            images,
            links: Default::default(),
            wake: Notify::new(),
            wake_soon: Notify::new(),
            role_news: Notify::new(),
            lease_changes: Signals::default(),
            work: Mutex::default(),
            shifted: Mutex::default(),
            reasons: Mutex::default(),
            fronts: Mutex::default(),
            demand: Mutex::default(),
            targets: Mutex::default(),
            census: Mutex::default(),
            untold: Default::default(),
            shares_ended: AtomicU64::new(0),
            stopping,
            tasks: TaskTracker::new(),
        };
        let ((snapshots, benches), leases) = (pool.store.machines().await?, pool.store.live_leases().await?);
        let asked_for = leases.iter().flat_map(|lease| &lease.slots).map(|slot| slot.role.as_str());
        pool.catch_up(asked_for.chain(snapshots.iter().map(|snapshot| snapshot.role.as_str()))).await;
        pool.take_census(&snapshots, &benches, &leases, &pool.store.loads().await?);
        pool.fetch_unfinished_builds(&snapshots).await;
        Ok(Arc::new(pool))
    }

    /// Keeps the pools as the lab wants them, until the server stops. Benches stay as they are
    /// then: the next start takes them over by the same path as after a crash.
    pub async fn run(self: Arc<Self>) {
        for name in self.sites.keys() {
            self.spawn(self.clone().tend_site(name.clone()));
            self.spawn(self.clone().probe_site(name.clone()));
        }
        self.spawn(self.clone().follow_lab());
        self.spawn(self.clone().store_builds_for_ever());
        self.spawn(self.clone().record_versions_for_ever());
        self.spawn(self.clone().reconcile_for_ever());
        // Not a task, which could be cut off while it holds the counts.
        while tokio::time::timeout(usage::SAVE_EVERY, self.stopping()).await.is_err() {
            self.save_usage().await;
        }
        self.tasks.close();
        self.tasks.wait().await;
        self.save_usage().await;
    }

    /// A task that ends with the server.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    pub async fn stopping(&self) {
        self.stopping.cancelled().await;
    }

    /// Has the reconciler look again.
    pub fn wake(&self) {
        self.wake.notify_one();
    }

    /// The same, for what happens to every bench. Unless somebody waits, many of these share a pass.
    fn wake_soon(&self) {
        self.wake_soon.notify_one();
    }

    fn site(&self, name: &str) -> Result<&Site> {
        self.sites.get(name).with_context(|| format!("provider {name} is no longer in the server's settings"))
    }
}
