//! A provider as the pool sees it: its health, and the tasks that look after it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{Pool, Refusal};
use crate::ids::BenchId;
use crate::provider::{Inspection, Origin, Provider};
use crate::store::{Bench, Layer, Snapshot, SnapshotState};

/// No call to a provider is waited for longer, unless it builds an image.
pub const DEADLINE: Duration = Duration::from_secs(300);

const PROBE_EVERY: Duration = Duration::from_secs(2);
/// A provider that takes longer over a probe is set aside. That destroys nothing.
const PROBE_PATIENCE: Duration = Duration::from_secs(5);

/// What fails this soon after a provider is back may have been waiting for it.
const SETTLING: Duration = Duration::from_secs(10);

pub async fn in_time<T>(what: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(DEADLINE, call)
        .await
        .with_context(|| format!("the provider did not {what} within {DEADLINE:?}"))?
}

pub struct Site {
    pub name: String,
    pub provider: Arc<dyn Provider>,
    pub epoch: u64,
    /// The last inspection, or why there is none.
    inspection: Mutex<Result<Arc<Inspection>, String>>,
    /// Why the last probe failed.
    silence: Mutex<Option<String>>,
    /// When it last began to answer again.
    back_at: Mutex<Option<Instant>>,
    /// As of the last sweep; see [`crate::store::Store::strays`].
    pub strays: Mutex<BTreeSet<BenchId>>,
    pub sweep_soon: Notify,
    pub ahead: super::ahead::Ahead,
    /// Held, shared, from preparing an image until the store names its parts.
    pub preparing: RwLock<()>,
}

impl Site {
    pub fn new(name: String, provider: Arc<dyn Provider>, epoch: u64) -> Site {
        Site {
            name,
            provider,
            epoch,
            silence: Mutex::default(),
            back_at: Mutex::default(),
            strays: Mutex::default(),
            inspection: Mutex::new(Err("the server has just started, and is finding out what it can do".into())),
            sweep_soon: Notify::new(),
            ahead: Default::default(),
            preparing: RwLock::default(),
        }
    }

    /// What it can do, or why it is set aside.
    pub fn health(&self) -> Result<Arc<Inspection>, String> {
        let inspection = self.inspection.lock().clone();
        self.silence.lock().clone().map_or(inspection, Err)
    }

    pub fn stray_notice(&self) -> Option<String> {
        let strays: Vec<_> = self.strays.lock().iter().map(ToString::to_string).collect();
        (!strays.is_empty()).then(|| {
            format!(
                "the restored database doesn't know these machines, which may be in use: {}. `benchyard sweep {}` destroys them",
                strays.join(", "),
                self.name
            )
        })
    }

    /// Asks now, to tell a bench's failure from its provider's.
    pub async fn is_away(&self) -> bool {
        self.health().is_err()
            || self.back_at.lock().is_some_and(|at| at.elapsed() < SETTLING)
            || !matches!(tokio::time::timeout(PROBE_PATIENCE, self.provider.probe()).await, Ok(Ok(())))
    }

    pub(super) fn in_use<'a>(&self, snapshots: &'a [Snapshot], benches: &[Bench]) -> Vec<&'a Snapshot> {
        let pinned: HashSet<_> = benches.iter().map(|bench| bench.snapshot).collect();
        let in_use = |snapshot: &&Snapshot| {
            pinned.contains(&snapshot.id) || !matches!(snapshot.state, SnapshotState::Failed | SnapshotState::Retired)
        };
        snapshots.iter().filter(in_use).filter(|snapshot| snapshot.provider == self.name).collect()
    }
}

/// The names of the parts that these are made of.
pub fn parts_of<'a>(
    snapshots: &[&'a Snapshot],
    layers: impl IntoIterator<Item = &'a Layer>,
) -> Result<HashSet<String>> {
    let of_snapshots = snapshots.iter().filter_map(|snapshot| snapshot.origin.as_ref());
    let mut parts = HashSet::new();
    for origin in of_snapshots.chain(layers.into_iter().map(|layer| &layer.origin)) {
        parts.extend(serde_json::from_str::<Origin>(origin)?.parts);
    }
    Ok(parts)
}

pub fn origin_of(snapshot: &Snapshot) -> Result<Origin> {
    Ok(serde_json::from_str(snapshot.origin.as_deref().context("the snapshot has no image yet")?)?)
}

impl Pool {
    /// Notices within seconds when a provider dies, hangs or comes back.
    pub(super) async fn probe_site(self: Arc<Self>, name: String) {
        let site = &self.sites[&name];
        let record = |outcome: Result<()>| {
            let now = outcome.err().map(|error| format!("{error:#}"));
            if std::mem::replace(&mut *site.silence.lock(), now.clone()).is_some() != now.is_some() {
                match now {
                    Some(why) => warn!(provider = name, "set aside: {why}"),
                    None => {
                        info!(provider = name, "answers again");
                        *site.back_at.lock() = Some(Instant::now());
                    }
                }
                self.wake();
            }
        };
        loop {
            tokio::time::sleep(PROBE_EVERY).await;
            // One at a time, because a call to a host that hangs holds a thread.
            let mut probe = std::pin::pin!(in_time("answer", site.provider.probe()));
            if let Ok(outcome) = tokio::time::timeout(PROBE_PATIENCE, &mut probe).await {
                record(outcome);
                continue;
            }
            record(Err(anyhow!("it has stopped answering")));
            record(probe.await);
        }
    }

    /// Why a provider's benches can't be stopped, and so have no grace period.
    pub fn cannot_stop(&self, provider: &str) -> Option<String> {
        self.site(provider)
            .map_or_else(|gone| Some(gone.to_string()), |site| site.provider.cannot_stop().map(Into::into))
    }

    pub(super) fn named_site(&self, name: &str) -> Result<&Site, Refusal> {
        self.sites.get(name).ok_or_else(|| {
            let known = self.sites.keys().cloned().collect::<Vec<_>>().join(", ");
            Refusal::NotFound(format!("there is no provider `{name}`; the server has {known}"))
        })
    }

    /// Starts or ends emptying a provider. Its leases stay.
    pub async fn drain(&self, name: &str, draining: bool) -> Result<()> {
        self.store.set_draining(&self.named_site(name)?.name, draining).await?;
        self.wake();
        Ok(())
    }

    pub(super) async fn tend_site(self: Arc<Self>, name: String) {
        let site = &self.sites[&name];
        loop {
            let next = Instant::now() + self.settings.check_every.0;
            if self.inspect(site).await {
                match self.sweep_until(site, next).await {
                    Ok(()) => continue,
                    Err(error) => warn!(provider = name, "cannot sweep: {error:#}"),
                }
            }
            tokio::time::sleep(self.settings.check_every.0.min(Duration::from_secs(2))).await;
        }
    }

    /// Once, and then whenever that is asked for.
    async fn sweep_until(&self, site: &Site, end: Instant) -> Result<()> {
        loop {
            self.sweep(site).await?;
            if tokio::time::timeout_at(end, site.sweep_soon.notified()).await.is_err() || Instant::now() >= end {
                return Ok(());
            }
        }
    }

    async fn inspect(&self, site: &Site) -> bool {
        let now = in_time("answer", site.provider.inspect()).await.map(Arc::new).map_err(|error| format!("{error:#}"));
        let before = std::mem::replace(&mut *site.inspection.lock(), now.clone());
        match (&now, before) {
            (Ok(found), Err(_)) => {
                info!(provider = site.name, "{}", found.findings.join("; "));
                found.notices.iter().for_each(|notice| warn!(provider = site.name, "{notice}"));
            }
            (Err(error), before) if before.as_ref().err() != Some(error) => {
                warn!(provider = site.name, "unavailable: {error}")
            }
            _ => {}
        }
        self.wake();
        now.is_ok()
    }
}
