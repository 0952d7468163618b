//! Starts a clone ahead for each empty pool, and leaves it paused, so that a request only resumes it.
//!
//! Such a machine has never run, so it is worth no record. Only this server's memory keeps the
//! sweep from it, and whatever is forgotten here, or by a restart, the sweep destroys.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::warn;

use super::boot::machine;
use super::plan::Offer;
use super::site::{in_time, origin_of};
use super::{Pool, Site};
use crate::ids::{BenchId, SnapshotId};
use crate::provider::Holds;
use crate::store::{Snapshot, SnapshotState};

const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Ahead {
    machines: Mutex<HashMap<BenchId, Paused>>,
    last_cloned: Mutex<HashMap<SnapshotId, Instant>>,
}

struct Paused {
    snapshot: SnapshotId,
    start: watch::Receiver<Start>,
    /// A bench has its id.
    claimed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Start {
    Going,
    Done,
    Failed(Instant),
}

impl Ahead {
    /// One leaves this list only after its bench's record is written, so read this before the store.
    pub fn machines(&self) -> Vec<BenchId> {
        self.machines.lock().keys().copied().collect()
    }

    /// Those that only wait to be resumed.
    pub fn ready(&self) -> Vec<BenchId> {
        let machines = self.machines.lock();
        let ready = machines.iter().filter(|(_, paused)| !paused.claimed && *paused.start.borrow() == Start::Done);
        ready.map(|(bench, _)| *bench).collect()
    }

    fn has(&self, snapshot: SnapshotId) -> bool {
        self.machines.lock().values().any(|paused| paused.snapshot == snapshot && !paused.claimed)
    }
}

impl Site {
    /// The id for a snapshot's next bench. Even a start that is still going is ahead of a new one.
    pub(super) fn next_bench(&self, snapshot: SnapshotId) -> BenchId {
        self.ahead.last_cloned.lock().insert(snapshot, Instant::now());
        let mut machines = self.ahead.machines.lock();
        let usable = |paused: &Paused| !paused.claimed && !matches!(*paused.start.borrow(), Start::Failed(_));
        match machines.iter_mut().find(|(_, paused)| paused.snapshot == snapshot && usable(paused)) {
            Some((bench, paused)) => {
                paused.claimed = true;
                *bench
            }
            None => BenchId::random(),
        }
    }

    /// False if the bench's machine is still to be created.
    pub(super) async fn resume_ahead(&self, bench: BenchId) -> Result<bool> {
        let Some(mut paused) = self.ahead.machines.lock().remove(&bench) else { return Ok(false) };
        if paused.start.wait_for(|start| *start != Start::Going).await.is_ok_and(|start| *start == Start::Done) {
            match in_time("resume the machine", self.provider.resume(bench)).await {
                Ok(()) => return Ok(true),
                Err(error) => warn!(%bench, "making anew a machine that was started ahead: {error:#}"),
            }
        }
        in_time("destroy the machine", self.provider.destroy(bench)).await.map(|()| false)
    }
}

impl Pool {
    /// Called by the reconciler after its census, so never between a claim and the start of its work.
    pub(super) fn start_ahead(
        self: &Arc<Self>,
        snapshots: &[Snapshot],
        offers: &BTreeMap<String, Result<Offer, String>>,
    ) {
        let census = self.census();
        let pools: HashMap<_, _> = census.pools.iter().map(|pool| (pool.role.as_str(), pool)).collect();
        for (name, site) in &self.sites {
            let Some(Ok(offer)) = offers.get(name) else { continue };
            let serves = |snapshot: &&Snapshot| snapshot.provider == *name && snapshot.state == SnapshotState::Serving;
            let mut last_cloned = site.ahead.last_cloned.lock();
            let most = self.settings.providers.get(name).map_or(0, |settings| settings.most_ahead());
            if most == 0 || site.provider.freezes() != Holds::Memory {
                last_cloned.clear();
                continue;
            }
            let serving: HashMap<_, _> =
                snapshots.iter().filter(serves).map(|snapshot| (snapshot.id, snapshot)).collect();
            last_cloned.retain(|snapshot, _| serving.contains_key(snapshot));
            let mut wanted: Vec<_> = serving
                .into_values()
                .filter(|snapshot| !offer.draining && snapshot.fingerprint == offer.fingerprint)
                .filter_map(|snapshot| Some((snapshot, *pools.get(snapshot.role.as_str())?)))
                .filter(|(snapshot, pool)| pool.warm == 0 || site.ahead.has(snapshot.id))
                .collect();
            wanted.sort_by_key(|(snapshot, pool)| {
                (pool.target > 0, Reverse((last_cloned.get(&snapshot.id).copied(), snapshot.created_at, snapshot.id)))
            });
            let resumes = |snapshot| origin_of(snapshot).is_ok_and(|origin| origin.holds == Holds::Memory);
            let wanted: Vec<_> = wanted.into_iter().filter(|(snapshot, _)| resumes(snapshot)).take(most).collect();

            let keeps = |bench: &BenchId, paused: &mut Paused| match *paused.start.borrow() {
                Start::Going => true,
                _ if paused.claimed => self.work.lock().contains_key(bench),
                Start::Failed(at) if at.elapsed() > RETRY_AFTER => false,
                _ => wanted.iter().any(|(snapshot, _)| snapshot.id == paused.snapshot),
            };
            if site.ahead.machines.lock().extract_if(|bench, paused| !keeps(bench, paused)).count() > 0 {
                site.sweep_soon.notify_one();
            }
            // A bench that is on its way needs the CPU more.
            for (snapshot, _) in wanted.iter().filter(|(_, pool)| pool.starting == 0 && pool.waiting == 0) {
                if !site.ahead.has(snapshot.id) {
                    self.begin_ahead(site, (*snapshot).clone());
                }
            }
        }
    }

    fn begin_ahead(self: &Arc<Self>, site: &Site, snapshot: Snapshot) {
        let (bench, (outcome, start), pool) = (BenchId::random(), watch::channel(Start::Going), self.clone());
        site.ahead.machines.lock().insert(bench, Paused { snapshot: snapshot.id, start, claimed: false });
        self.spawn(async move {
            let start = async {
                let machine = machine(bench, &*pool.lab.role_of(&snapshot).await?, origin_of(&snapshot)?);
                in_time("start the machine", pool.site(&snapshot.provider)?.provider.start_ahead(&machine)).await
            };
            outcome.send_replace(match start.await {
                Ok(()) => Start::Done,
                Err(error) => {
                    warn!(role = snapshot.role, provider = snapshot.provider, "cannot start a clone ahead: {error:#}");
                    Start::Failed(Instant::now())
                }
            });
            pool.wake();
        });
    }
}
