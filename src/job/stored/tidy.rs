//! Keeps the data folder small and the storage free of leftovers. It takes turns with retention,
//! so it stores nothing that has just expired.

use std::collections::HashSet;
use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::warn;

use super::pending::PENDING;
use super::{StoredRuns, packages_key};
use crate::ids::RunId;
use crate::job::{RunFolders, Runs};
use crate::moment::Moment;
use crate::provider::remove_file;
use crate::store::{Blob, is_outage};

/// No request takes this long between storing a run's spec and recording the run.
const SUBMITTING: Duration = Duration::from_secs(3600);

impl StoredRuns {
    /// Does `remove` unless somebody holds the run's pin, or has asked for it within `idle`.
    fn unless_in_use(&self, id: RunId, idle: Duration, remove: impl FnOnce() -> std::io::Result<()>) -> Result<()> {
        let mut in_use = self.in_use.lock();
        if in_use.get(&id).is_none_or(|(pin, used)| Arc::strong_count(pin) == 1 && used.elapsed() >= idle) {
            remove()?;
            in_use.remove(&id).map(|(pin, _)| remove_file(&pin.log.path)).transpose()?;
        }
        Ok(())
    }

    /// Moves what a finished run has from before `storage` was set. Only what is `kept` is stored.
    pub(super) async fn move_in(&self, folders: &RunFolders, id: RunId, kept: &[Blob]) -> Result<()> {
        let folder = folders.runs.join(id.to_string());
        if kept.contains(&Blob::Log) {
            self.pin(id).log.adopt(&folders.log(id)).await?;
            for entry in fs::read_dir(&folder)?.collect::<Result<Vec<_>, _>>()? {
                let slot = entry.file_name().to_str().and_then(|name| name.strip_prefix("packages.")?.parse().ok());
                if let Some(slot) = slot {
                    self.storage.put_file(&packages_key(id, slot), &entry.path()).await?;
                }
            }
        }
        if kept.contains(&Blob::Files) && folders.files(id).exists() && self.size(id, Blob::Files).await? == 0 {
            self.put_files(id, folders.files(id)).await?;
        }
        // In one step, so that neither a reader nor the next start finds a part of it.
        let bin = tempfile::tempdir_in(&self.copies)?;
        self.unless_in_use(id, Duration::ZERO, || fs::rename(folder, bin.path().join("run")))?;
        Ok(tokio::task::spawn_blocking(move || bin.close()).await??)
    }
}

impl Runs {
    pub(in crate::job) async fn tidy_storage(&self) -> Result<()> {
        let Some(stored) = &self.folders.stored else { return Ok(()) };
        let evicted = self.evict(stored).await;
        self.clear_leftovers(stored).await?;
        self.move_former_runs(stored).await.and(evicted)
    }

    /// What retention has left of a run. `None` unless it is over.
    async fn kept(&self, id: RunId) -> Result<Option<Vec<Blob>>> {
        if !self.pool.store.run(id).await?.is_some_and(|run| run.state.is_final()) {
            return Ok(None);
        }
        let mut kept = Vec::new();
        for blob in [Blob::Log, Blob::Files] {
            kept.extend(self.pool.store.blob_expired_at(id, blob).await?.is_none().then_some(blob));
        }
        Ok(Some(kept))
    }

    async fn evict(&self, stored: &StoredRuns) -> Result<()> {
        let (idle, mut joined) = (self.pool.settings.check_every.0, Ok(()));
        let mut unused: Vec<_> = stored.in_use.lock().iter().map(|(&id, used)| (id, used.clone())).collect();
        unused.retain(|(id, (_, used))| used.elapsed() >= idle && self.live(*id).is_none());
        for (id, (pin, _)) in unused {
            if pin.log.path.exists() {
                let Some(kept) = self.kept(id).await? else { continue };
                // A log is whole without being joined, so an outage keeps no copy on the disk.
                if joined.is_ok() && kept.contains(&Blob::Log) {
                    joined = pin.log.join().await;
                }
            }
            drop(pin);
            stored.unless_in_use(id, idle, || Ok(()))?;
        }
        joined
    }

    /// A run that is being submitted has its spec on this disk until after it has its row. So this
    /// lists first, looks at the disk second, and reads the store last.
    async fn clear_leftovers(&self, stored: &StoredRuns) -> Result<()> {
        let mut suspects = Vec::new();
        for object in stored.storage.list(PENDING).await? {
            let Some(Ok(id)) = object.name().split('.').next().map(str::parse::<RunId>) else { continue };
            if !self.folders.spec_file(id).exists() || Moment::now().since(object.modified) > SUBMITTING {
                suspects.push((id, object.key));
            }
        }
        let unfinished: HashSet<_> = self.pool.store.unfinished_runs().await?.iter().map(|run| run.id).collect();
        suspects.retain(|(id, _)| !unfinished.contains(id));
        suspects.iter().for_each(|(id, _)| self.folders.clear_pending(*id));
        stored.storage.remove(suspects.into_iter().map(|(_, key)| key).collect()).await
    }

    /// For about as long as retention pauses.
    async fn move_former_runs(&self, stored: &StoredRuns) -> Result<()> {
        let (began, turn) = (Instant::now(), self.pool.settings.check_every.0);
        for entry in fs::read_dir(&self.folders.runs).into_iter().flatten() {
            let Some(Ok(id)) = entry?.file_name().to_str().map(str::parse::<RunId>) else { continue };
            let Some(kept) = self.kept(id).await? else { continue };
            match stored.move_in(&self.folders, id, &kept).await {
                Err(error) if !is_outage(&error) => warn!(run = %id, "cannot move a run to the storage: {error:#}"),
                moved => moved?,
            }
            if began.elapsed() > turn {
                break;
            }
        }
        Ok(())
    }
}
