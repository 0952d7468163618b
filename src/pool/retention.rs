//! Gives up the snapshots and layers that nobody uses. They are built anew when they are next needed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use tracing::{info, warn};

use super::site::{in_time, origin_of, parts_of};
use super::{Pool, Site};
use crate::ids::SnapshotId;
use crate::moment::Moment;
use crate::provider::{Owner, Part};
use crate::settings::Unused;
use crate::store::{Layer, Snapshot, SnapshotState};

/// Snapshots are immutable, so each is measured once.
pub type SnapshotSizes = HashMap<SnapshotId, u64>;

/// One that is missing must not keep the rest from expiring.
async fn measure(site: &Site, parts: Vec<String>) -> Option<u64> {
    let mut size = 0;
    for part in parts.into_iter().map(|name| Part { name }).filter(|part| part.owner() != Owner::Shared) {
        let measured = in_time("measure a snapshot", site.provider.size(&part)).await;
        size += measured
            .inspect_err(|error| warn!(provider = site.name, "cannot measure {} for `retention`: {error:#}", part.name))
            .ok()?;
    }
    Some(size)
}

/// Without those of the layers below it.
fn own_parts(layer: &Layer) -> Result<Vec<String>> {
    let id = layer.id.to_string();
    Ok(parts_of(&[], [layer])?.into_iter().filter(|part| part.starts_with(&id)).collect())
}

impl Pool {
    /// Applies `retention.layers` on each provider that answers. A layer is in use while a snapshot is built on it.
    pub async fn expire_layers(&self) -> Result<()> {
        let layers = self.store.layers().await?;
        if layers.is_empty() {
            return Ok(());
        }
        let (snapshots, benches) = self.store.machines().await?;
        for site in self.sites.values().filter(|site| site.health().is_ok()) {
            let (built_on, mut unused) = (parts_of(&site.in_use(&snapshots, &benches), [])?, Vec::new());
            for layer in layers.iter().filter(|layer| layer.provider == site.name) {
                let parts = own_parts(layer)?;
                let in_use = parts.iter().any(|part| built_on.contains(part));
                let size = match layer.size {
                    Some(size) => size as u64,
                    None => {
                        let measured = measure(site, parts).await;
                        if let Some(size) = measured {
                            self.store.set_layer_size(layer.id, size).await?;
                        }
                        measured.unwrap_or_default()
                    }
                };
                let unused_for = if in_use { Default::default() } else { Moment::now().since(layer.used_at) };
                unused.push(Unused { what: layer, unused_for, size });
            }
            let total = unused.iter().map(|layer| layer.size).sum();
            for layer in self.settings.retention.layers.excess(unused, total) {
                info!(role = layer.role, provider = site.name, "removing a layer (`retention.layers`)");
                self.store.forget_layer(layer.id).await?;
                site.sweep_soon.notify_one();
            }
        }
        Ok(())
    }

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
                    Entry::Vacant(unknown) => {
                        measure(site, origin_of(snapshot)?.parts).await.map_or(0, |size| *unknown.insert(size))
                    }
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
