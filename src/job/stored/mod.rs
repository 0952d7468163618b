//! Runs in the `storage`, which is the truth. This server holds copies only, and starts with none.
//!
//! `pending/` has what a queued run needs, `logs/RUN/` a log and its lists of packages, and `files/RUN/` the rest.

mod files;
mod log;
mod pending;
#[cfg(test)]
mod tests;
mod tidy;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use parking_lot::Mutex;

use crate::ids::RunId;
use crate::storage::{Storage, patiently};
use crate::store::Blob;
pub use log::LogCopy;

pub struct StoredRuns {
    storage: Storage,
    copies: PathBuf,
    /// With when each was last asked for.
    in_use: Mutex<HashMap<RunId, (Pin, Instant)>>,
}

/// While one is held, nothing of its run leaves this server's disk unless it expires.
pub type Pin = Arc<Copies>;

pub struct Copies {
    pub log: LogCopy,
    /// Or a download would read the list once for each file.
    index: Mutex<Option<Arc<files::Index>>>,
}

fn prefix(id: RunId, blob: Blob) -> String {
    match blob {
        Blob::Log => format!("logs/{id}"),
        Blob::Files => format!("files/{id}"),
    }
}

fn packages_key(id: RunId, slot: usize) -> String {
    format!("{}/packages.{slot}", prefix(id, Blob::Log))
}

impl StoredRuns {
    pub fn new(storage: Storage, copies: &Path) -> StoredRuns {
        StoredRuns { storage, copies: copies.into(), in_use: Mutex::default() }
    }

    pub fn pin(&self, id: RunId) -> Pin {
        let new = || {
            let log = LogCopy::new(self.storage.clone(), prefix(id, Blob::Log), self.copies.join(format!("{id}.log")));
            (Arc::new(Copies { log, index: Mutex::default() }), Instant::now())
        };
        let mut in_use = self.in_use.lock();
        let (pin, used) = in_use.entry(id).or_insert_with(new);
        *used = Instant::now();
        pin.clone()
    }

    pub async fn put_packages(&self, id: RunId, slot: usize, list: &str) -> Result<()> {
        let key = packages_key(id, slot);
        patiently(|| self.storage.put(&key, list.as_bytes(), list.len() as u64)).await
    }

    pub async fn packages(&self, id: RunId, slot: usize) -> Result<Option<String>> {
        Ok(self.storage.get(&packages_key(id, slot)).await?.map(String::from_utf8).transpose()?)
    }

    pub async fn size(&self, id: RunId, blob: Blob) -> Result<u64> {
        Ok(self.storage.list(&prefix(id, blob)).await?.iter().map(|object| object.size).sum())
    }

    pub async fn remove(&self, id: RunId, blob: Blob) -> Result<()> {
        self.storage.clear(&prefix(id, blob)).await
    }
}
