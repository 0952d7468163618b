//! The logs and steps of builds. They only grow, so of a file and its object in the `storage`, the longer one counts.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::warn;

use super::Pool;
use crate::ids::SnapshotId;
use crate::storage::{START_PATIENCE, Storage, patiently, save};
use crate::store::{Snapshot, SnapshotState};

pub const BUILDS: &str = "builds";
const STORE_EVERY: Duration = Duration::from_millis(500);

fn length(file: &Path) -> u64 {
    file.metadata().map_or(0, |file| file.len())
}

impl Pool {
    pub(super) fn builds(&self) -> PathBuf {
        self.settings.data.join(BUILDS)
    }

    pub(super) fn build_log(&self, snapshot: SnapshotId) -> PathBuf {
        self.builds().join(format!("{snapshot}.log"))
    }

    pub(super) fn steps_file(&self, snapshot: SnapshotId) -> PathBuf {
        self.build_log(snapshot).with_extension("steps")
    }

    /// The files of the builds that can still be shown.
    pub(super) async fn wanted_logs(&self, snapshots: &[Snapshot]) -> Result<HashSet<PathBuf>> {
        let (roles, listed) = (self.lab.roles(), self.store.last_builds().await?);
        let listed = listed.iter().filter(|build| roles.named.contains_key(&build.role)).map(|build| build.id);
        let logged = snapshots.iter().map(|snapshot| snapshot.id).chain(listed);
        Ok(logged.flat_map(|id| [self.build_log(id), self.steps_file(id)]).collect())
    }

    /// Brings what another server has logged of a build, unless this one is writing it.
    pub(super) async fn fetch_build(&self, snapshot: SnapshotId) -> Result<()> {
        let is_written = self.work.lock().values().any(|work| work.builds == Some(snapshot));
        let Some(storage) = self.storage.as_ref().filter(|_| !is_written) else { return Ok(()) };
        let files = [self.build_log(snapshot), self.steps_file(snapshot)];
        let objects = match storage.list(BUILDS).await {
            Err(_) if files[0].exists() => return Ok(()),
            listed => listed?,
        };
        for object in objects {
            let file = self.builds().join(object.name());
            if files.contains(&file) && object.size > length(&file) {
                save(&file, storage.read(&object.key, 0..object.size).await?).await?;
            }
        }
        Ok(())
    }

    /// So that the builds which this server takes over go on with their logs. No takeover fails for that.
    pub(super) async fn fetch_unfinished_builds(&self, snapshots: &[Snapshot]) {
        let fetch = async {
            for snapshot in snapshots {
                if matches!(snapshot.state, SnapshotState::Building | SnapshotState::Trial) {
                    self.fetch_build(snapshot.id).await?;
                }
            }
            anyhow::Ok(())
        };
        if let Err(error) = tokio::time::timeout(START_PATIENCE, fetch).await.map_err(Into::into).flatten() {
            warn!("cannot fetch the logs of unfinished builds: {error:#}");
        }
    }

    pub(super) async fn store_builds_for_ever(self: Arc<Self>) {
        let Some(storage) = &self.storage else { return };
        loop {
            if let Err(error) = patiently(|| self.store_builds(storage)).await {
                warn!("cannot store the logs of builds: {error:#}");
                tokio::time::sleep(self.settings.check_every.0).await;
            }
        }
    }

    /// Removes what is no longer wanted, and then stores what grows until the next check is due.
    async fn store_builds(&self, storage: &Storage) -> Result<()> {
        let (began, objects) = (Instant::now(), storage.list(BUILDS).await?);
        let wanted = self.wanted_logs(&self.store.machines().await?.0).await?;
        let (kept, old): (Vec<_>, Vec<_>) =
            objects.into_iter().partition(|object| wanted.contains(&self.builds().join(object.name())));
        storage.remove(old.into_iter().map(|object| object.key).collect()).await?;
        let mut stored: HashMap<_, _> = kept.into_iter().map(|object| (object.key, (object.size, began))).collect();
        while began.elapsed() < self.settings.check_every.0 {
            for entry in std::fs::read_dir(self.builds())? {
                let file = entry?.path();
                let key = format!("{BUILDS}/{}", file.file_name().unwrap_or_default().display());
                let (size, (had, due)) = (length(&file), stored.get(&key).copied().unwrap_or((0, began)));
                // One that is being fetched has no extension.
                if size > had && due <= Instant::now() && file.extension().is_some() {
                    storage.put_file(&key, &file).await?;
                    // All of it is sent each time, so a long one waits a second for each MiB.
                    stored.insert(key, (size, Instant::now() + Duration::from_micros(size)));
                }
            }
            tokio::time::sleep(STORE_EVERY).await;
        }
        Ok(())
    }
}
