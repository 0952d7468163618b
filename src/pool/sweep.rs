//! Finds and removes what has leaked on a provider.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use tracing::{info, warn};

use super::site::{in_time, parts_of};
use super::{Pool, Site};
use crate::ids::BenchId;
use crate::provider::{Inventory, Owner, Part, remove_file};
use crate::store::{Bench, Snapshot, SnapshotState};

impl Site {
    /// One that fails doesn't keep the rest.
    async fn remove_all(&self, parts: Vec<&Part>) -> Result<()> {
        let mut outcome = Ok(());
        for part in parts {
            tracing::debug!(provider = self.name, part = part.name, "removing what nothing uses");
            outcome = outcome.and(in_time("remove a part", self.provider.remove(part)).await);
        }
        outcome
    }
}

fn unused_images<'a>(parts: &'a [Part], needed: &HashSet<String>) -> Vec<&'a Part> {
    parts.iter().filter(|part| part.owner() == Owner::Shared && !needed.contains(&part.name)).collect()
}

impl Pool {
    /// Leaves a provider's strays to the sweep.
    pub async fn give_up_strays(&self, name: &str) -> Result<()> {
        let site = self.named_site(name)?;
        self.store.set_strays(name, &BTreeSet::new()).await?;
        site.sweep_soon.notify_one();
        Ok(())
    }

    async fn find_strays(
        &self,
        site: &Site,
        inventory: &Inventory,
        known: &HashSet<BenchId>,
    ) -> Result<BTreeSet<BenchId>> {
        // A stopped VM is only its files.
        let stopped = inventory
            .parts
            .iter()
            .filter_map(|part| if let Owner::Bench(bench) = part.owner() { Some(bench) } else { None });
        let unknown = inventory.machines.iter().copied().chain(stopped).filter(|bench| !known.contains(bench));
        let strays = self.store.strays(&site.name, &unknown.collect()).await?;
        if std::mem::replace(&mut *site.strays.lock(), strays.clone()) != strays {
            site.stray_notice().inspect(|notice| warn!(provider = site.name, "{notice}"));
            self.wake();
        }
        Ok(strays)
    }

    /// Lists first and reads the store second. Intent is recorded before anything is made, so what
    /// was listed and is unknown afterwards has leaked.
    pub(super) async fn sweep(&self, site: &Site) -> Result<()> {
        let inventory = in_time("list its machines", site.provider.list()).await?;
        let logs: Vec<_> = std::fs::read_dir(self.builds())?.collect::<Result<_, _>>()?;
        let ahead = site.ahead.machines();
        let (snapshots, benches, needed) = self.needed_on(site).await?;
        let mut known: HashSet<_> = benches.iter().map(|bench| bench.id).chain(ahead).collect();
        let strays = self.find_strays(site, &inventory, &known).await?;
        known.extend(&strays);
        // The origin of one that is built names all that it needs.
        let mut open = site.in_use(&snapshots, &benches);
        open.retain(|snapshot| !matches!(snapshot.state, SnapshotState::Trial | SnapshotState::Serving));

        let mut failure = None;
        for &bench in inventory.machines.iter().filter(|bench| !known.contains(bench)) {
            info!(provider = site.name, %bench, "destroying a machine that has no record");
            failure = failure.or(in_time("destroy a machine", site.provider.destroy(bench)).await.err());
        }
        let leaked = inventory.parts.iter().filter(|part| match part.owner() {
            Owner::Bench(bench) => !known.contains(&bench),
            // Nothing says what a stray is made from.
            Owner::Snapshot(id) => {
                strays.is_empty() && !needed.contains(&part.name) && open.iter().all(|snapshot| snapshot.id != id)
            }
            Owner::Shared => false,
        });
        failure = failure.or(site.remove_all(leaked.collect()).await.err());
        // What is built on an image goes before the image.
        if strays.is_empty() && !unused_images(&inventory.parts, &needed).is_empty() {
            failure = failure.or(self.sweep_images(site, &inventory.parts).await.err());
        }
        let logged = self.wanted_logs(&snapshots).await?;
        logs.iter().map(|log| log.path()).filter(|log| !logged.contains(log)).try_for_each(|log| remove_file(&log))?;
        self.images.sweep().await?;
        failure.map_or(Ok(()), Err)
    }

    /// Apart from the rest of the sweep, because every build on the provider waits for it.
    async fn sweep_images(&self, site: &Site, parts: &[Part]) -> Result<()> {
        let Ok(_alone) = site.preparing.try_write() else { return Ok(()) };
        site.remove_all(unused_images(parts, &self.needed_on(site).await?.2)).await
    }

    /// All snapshots and benches, and the parts that the provider must keep. A build takes parts over
    /// from a layer and hands parts over to one, so the layers are read both before and after.
    async fn needed_on(&self, site: &Site) -> Result<(Vec<Snapshot>, Vec<Bench>, HashSet<String>)> {
        let before = self.store.layers().await?;
        let (snapshots, benches) = self.store.machines().await?;
        let after = self.store.layers().await?;
        let layers = before.iter().chain(&after).filter(|layer| layer.provider == site.name);
        let needed = parts_of(&site.in_use(&snapshots, &benches), layers)?;
        Ok((snapshots, benches, needed))
    }
}
