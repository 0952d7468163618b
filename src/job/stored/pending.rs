//! What a queued run still needs. Each object has the name of its local file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use tracing::debug;

use super::StoredRuns;
use crate::storage::save;

pub(super) const PENDING: &str = "pending";

fn key(file: &Path) -> String {
    format!("{PENDING}/{}", file.file_name().unwrap_or_default().display())
}

impl StoredRuns {
    /// Stores `content` as what is to become `file`.
    pub async fn put_pending(&self, file: &Path, content: &Path) -> Result<()> {
        self.storage.put_file(&key(file), content).await
    }

    /// Fetches those that are stored. `former` may hold some from before `storage` was set.
    pub async fn fetch_pending(&self, files: &[PathBuf], former: &Path) -> Result<()> {
        // Listed, because a missing bucket would pass for a missing object.
        let stored = self.storage.list(PENDING).await?;
        for file in files.iter().filter(|file| !file.exists()).collect::<Vec<_>>() {
            let (key, former) = (key(file), former.join(file.file_name().unwrap_or_default()));
            if former.exists() {
                self.put_pending(file, &former).await?;
                std::fs::rename(former, file)?;
            } else if let Some(object) = stored.iter().find(|object| object.key == key) {
                save(file, self.storage.read(&key, 0..object.size).await?).await?;
            }
        }
        Ok(())
    }

    /// Nobody waits for it: what stays is removed as a leftover.
    pub fn drop_pending(&self, files: &[PathBuf]) {
        let keys: Vec<_> = files.iter().filter(|file| file.exists()).map(|file| key(file)).collect();
        if keys.is_empty() {
            return;
        }
        let storage = self.storage.clone();
        tokio::spawn(tokio::time::timeout(Duration::from_secs(60), async move {
            if let Err(error) = storage.remove(keys).await {
                debug!("{error:#}");
            }
        }));
    }
}
