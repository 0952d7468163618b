//! The blob store: each run's log and files, and what a queued run still needs. With `storage`, new
//! ones go to [`StoredRuns`], and `runs` holds only what is older and has yet to be moved there.

mod files;
mod pending;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::log::Log;
use super::stored::{Pin, StoredRuns};
use crate::ids::RunId;
use crate::provider::remove_file;
use crate::storage::{Storage, patiently};
use crate::store::{Blob, Run};
pub(super) use files::files_in;
pub use files::{RunFile, inside, is_picture, shown_as};

pub struct RunFolders {
    pub(super) runs: PathBuf,
    /// Where this server writes: `runs`, or with `storage` the folder of its copies.
    working: PathBuf,
    pending: PathBuf,
    /// Where `pending` is without `storage`.
    former_pending: PathBuf,
    pub(super) stored: Option<StoredRuns>,
    /// The runs of an earlier server whose pending files have not been fetched.
    inherited: Mutex<HashSet<RunId>>,
    /// So that a run's shards fetch them once.
    fetching: tokio::sync::Mutex<()>,
}

/// A path that can be read for as long as this is held.
pub(super) struct Readable {
    pub path: PathBuf,
    _pin: Option<Pin>,
    _fetched: Option<tempfile::TempDir>,
}

/// Treats a folder that is already gone as removed.
pub(super) fn remove_folder(folder: &Path) -> std::io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

impl RunFolders {
    pub(super) fn open(data: &Path, storage: Option<Storage>, unfinished: &[Run]) -> Result<RunFolders> {
        let [runs, former_pending, copies] = ["runs", "pending", "copies"].map(|name| data.join(name));
        // Another server may have gone on since they were made.
        remove_folder(&copies)?;
        let stored = storage.map(|storage| StoredRuns::new(storage, &copies));
        let (working, pending) =
            if stored.is_some() { (copies.clone(), copies) } else { (runs.clone(), former_pending.clone()) };
        // A job's run has no pending files.
        let inherited: HashSet<_> = unfinished.iter().filter(|run| run.job.is_none()).map(|run| run.id).collect();
        [&pending, &former_pending].into_iter().try_for_each(fs::create_dir_all)?;
        for entry in fs::read_dir(&former_pending)? {
            let path = entry?.path();
            let run = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
            if !run.is_some_and(|run| inherited.contains(&run)) {
                fs::remove_file(path)?;
            }
        }
        Ok(RunFolders {
            runs,
            working,
            pending,
            former_pending,
            stored,
            inherited: inherited.into(),
            fetching: Default::default(),
        })
    }

    pub(super) fn pin(&self, id: RunId) -> Option<Pin> {
        self.stored.as_ref().map(|stored| stored.pin(id))
    }

    pub(super) fn log(&self, id: RunId) -> PathBuf {
        self.runs.join(id.to_string()).join("log")
    }

    /// For the run's driver, whose latest step starts at `from`.
    pub(super) async fn open_log(&self, id: RunId, from: u64) -> Result<Log> {
        let (path, Some(pin)) = (self.log(id), self.pin(id)) else { return Log::open(&self.log(id), from) };
        patiently(|| pin.log.fetch(&path)).await?;
        Ok(Log::open(&pin.log.path, from)?.shipped_by(pin))
    }

    /// Returns once all of the log is in the storage, if there is one.
    pub(super) async fn ship_log(&self, id: RunId) -> Result<()> {
        let Some(pin) = self.pin(id) else { return Ok(()) };
        pin.log.ship().await
    }

    /// The file is missing until there is output.
    pub(super) async fn readable_log(&self, id: RunId, grows: bool) -> Result<Readable> {
        let (pin, mut path) = (self.pin(id), self.log(id));
        if let Some(pin) = pin.as_ref().filter(|_| grows || !path.exists()) {
            pin.log.fetch(&path).await?;
            path = pin.log.path.clone();
        }
        Ok(Readable { path, _pin: pin, _fetched: None })
    }

    pub(super) async fn put_packages(&self, id: RunId, slot: usize, list: &str) -> Result<()> {
        match &self.stored {
            Some(stored) => stored.put_packages(id, slot, list).await,
            None => Ok(fs::write(self.packages_file(id, slot), list)?),
        }
    }

    pub(super) async fn packages(&self, id: RunId, slot: usize) -> Result<Option<String>> {
        match (fs::read_to_string(self.packages_file(id, slot)), &self.stored) {
            (Err(_), Some(stored)) => stored.packages(id, slot).await,
            (read, _) => Ok(read.ok()),
        }
    }

    fn packages_file(&self, id: RunId, slot: usize) -> PathBuf {
        self.runs.join(id.to_string()).join(format!("packages.{slot}"))
    }

    /// The log, and the lists of packages that expire with it.
    fn records(&self, id: RunId) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(self.runs.join(id.to_string())).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_file())
    }

    pub(super) async fn size(&self, id: RunId, blob: Blob) -> Result<u64> {
        let local: u64 = match blob {
            Blob::Log => self.records(id).filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum(),
            Blob::Files => files_in(self.files(id)).await?.iter().map(|file| file.size).sum(),
        };
        let Some(stored) = &self.stored else { return Ok(local) };
        Ok(local + stored.size(id, blob).await?)
    }

    pub(super) async fn remove(&self, id: RunId, blob: Blob) -> Result<()> {
        let (files, folder) = match blob {
            Blob::Log => (self.records(id).collect(), self.collecting(id)),
            Blob::Files => (Vec::new(), self.files(id)),
        };
        spawn_blocking(move || files.iter().try_for_each(|file| remove_file(file)).and(remove_folder(&folder)))
            .await??;
        // Fails while the other is there.
        _ = fs::remove_dir(self.runs.join(id.to_string()));
        let Some(stored) = &self.stored else { return Ok(()) };
        stored.remove(id, blob).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn files_show_only_once_they_are_all_there_and_nothing_outlasts_retention() {
        let (dir, id) = (tempfile::tempdir().unwrap(), RunId::random());
        let folders = RunFolders::open(dir.path(), None, &[]).unwrap();
        let collect = |name: &str| {
            let place = folders.begin_files(id).unwrap();
            fs::create_dir_all(&place).and_then(|()| fs::write(place.join(name), "12")).unwrap();
        };
        let shown = async || folders.list(id).await.unwrap().into_iter().map(|file| file.path).collect::<Vec<_>>();
        ["interrupted", "whole"].into_iter().for_each(collect);
        assert!(shown().await.is_empty());
        folders.publish_files(id).await.unwrap();
        collect("cancelled");
        folders.clear_pending(id);
        assert!(shown().await == ["whole"] && !folders.collecting(id).exists());

        [folders.log(id), folders.packages_file(id, 0)].iter().for_each(|file| fs::write(file, "123").unwrap());
        for (blob, size) in [(Blob::Log, 6), (Blob::Files, 2)] {
            assert_eq!(folders.size(id, blob).await.unwrap(), size);
            folders.remove(id, blob).await.unwrap();
        }
        assert_eq!(fs::read_dir(&folders.runs).unwrap().count(), 0);
    }
}
