//! Gives up the snapshots that nobody uses. A role's next lease then builds it anew.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use tracing::info;

use super::site::{in_time, origin_of};
use super::{Pool, Site};
use crate::ids::SnapshotId;
use crate::moment::Moment;
use crate::provider::{Owner, Part};
use crate::settings::Unused;
use crate::store::{Snapshot, SnapshotState};

/// Snapshots are immutable, so each is measured once.
pub type SnapshotSizes = HashMap<SnapshotId, u64>;

async fn measure(site: &Site, snapshot: &Snapshot) -> Result<u64> {
    let mut size = 0;
    for name in origin_of(snapshot)?.parts {
        let part = Part { name };
        if part.owner() == Owner::Snapshot(snapshot.id) {
            size += in_time("measure a snapshot", site.provider.size(&part)).await?;
        }
    }
    Ok(size)
}

impl Pool {
    /// Applies `retention.snapshots` on each provider that answers.
    pub async fn expire_snapshots(&self, sizes: &mut SnapshotSizes) -> Result<()> {
        let idle: HashMap<_, _> = self.store.idle_snapshots().await?.into_iter().collect();
        if idle.is_empty() {
            return Ok(());
        }
        let (mut snapshots, _) = self.store.machines().await?;
        snapshots.retain(|snapshot| snapshot.state == SnapshotState::Serving);
        sizes.retain(|id, _| snapshots.iter().any(|snapshot| snapshot.id == *id));
        for site in self.sites.values().filter(|site| site.health().is_ok()) {
            let (mut unused, mut total) = (Vec::<Unused<&Snapshot>>::new(), 0);
            for snapshot in snapshots.iter().filter(|snapshot| snapshot.provider == site.name) {
                let size = match sizes.entry(snapshot.id) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(unknown) => *unknown.insert(measure(site, snapshot).await?),
                };
                total += size;
                let unused_for = idle.get(&snapshot.id).map(|&used_at| Moment::now().since(used_at));
                // One that has just been used is likely to be used again.
                let unused_for = unused_for.filter(|&span| span > self.settings.check_every.0);
                unused.extend(unused_for.map(|unused_for| Unused { what: snapshot, unused_for, size }));
            }
            for snapshot in self.settings.retention.snapshots.excess(unused, total) {
                if self.store.retire_idle_snapshot(snapshot.id).await? {
                    info!(
                        role = snapshot.role,
                        provider = site.name,
                        "removing an unused snapshot (`retention.snapshots`)"
                    );
                    site.sweep_soon.notify_one();
                    self.wake();
                }
            }
        }
        Ok(())
    }
}
