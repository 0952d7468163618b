//! The blob store: each run's log and files, and what a queued run still needs. With `storage`, new
//! ones go to [`StoredRuns`], and `runs` holds only what is older and has yet to be moved there.

use std::collections::HashSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use benchyard_agent::protocol::Spec;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::task::spawn_blocking;

use super::log::Log;
use super::stored::{Pin, StoredRuns};
use crate::ids::RunId;
use crate::pool::Refusal;
use crate::provider::remove_file;
use crate::storage::{Pieces, Storage, patiently};
use crate::store::{Blob, Run};
use crate::units::ByteSize;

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

/// The type of a file that a browser can show without running any of it.
pub fn shown_as(path: &str) -> Option<&'static str> {
    Some(match path.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
        "png" => "image/png",
        "jpg" | "jpeg" => "image/jpeg",
        "gif" => "image/gif",
        "webp" => "image/webp",
        "txt" | "log" | "xml" | "json" | "tap" | "trx" => "text/plain; charset=utf-8",
        _ => return None,
    })
}

pub fn is_picture(path: &str) -> bool {
    shown_as(path).is_some_and(|kind| kind.starts_with("image/"))
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct RunFile {
    /// Relative to the working folder.
    pub path: String,
    pub size: u64,
}

/// The path without its `.` parts, if it stays inside the folder that it is joined to.
pub fn inside(path: &str) -> Option<PathBuf> {
    let parts = Path::new(path).components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| matches!(part, Component::Normal(_)).then_some(part))
        .collect::<Option<_>>()
        .filter(|_| !path.contains('\0'))
}

fn read_if_there<T: serde::de::DeserializeOwned>(file: &Path) -> Result<Option<T>> {
    file.exists().then(|| Ok(serde_json::from_slice(&fs::read(file)?)?)).transpose()
}

fn remove_folder(folder: &Path) -> std::io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

/// Sorted, and none if there is no such folder.
pub(super) async fn files_in(root: PathBuf) -> Result<Vec<RunFile>> {
    let list = move || {
        let mut files = Vec::new();
        for entry in ignore::WalkBuilder::new(&root)
            .standard_filters(false)
            .sort_by_file_name(Ord::cmp)
            .build()
            .filter(|_| root.exists())
        {
            let entry = entry?;
            let metadata = entry.metadata()?;
            if metadata.is_file() {
                files.push(RunFile {
                    path: entry.path().strip_prefix(&root)?.to_string_lossy().into(),
                    size: metadata.len(),
                });
            }
        }
        Ok(files)
    };
    spawn_blocking(list).await?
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

    /// Fetches what an earlier server has accepted for a run.
    pub(super) async fn take_up(&self, id: RunId) -> Result<()> {
        if let Some(stored) = self.stored.as_ref().filter(|_| self.inherited.lock().contains(&id)) {
            let (_turn, files) = (self.fetching.lock().await, self.pending_files(id));
            patiently(|| stored.fetch_pending(&files, &self.former_pending)).await?;
            self.inherited.lock().remove(&id);
        }
        Ok(())
    }

    pub(super) fn pin(&self, id: RunId) -> Option<Pin> {
        self.stored.as_ref().map(|stored| stored.pin(id))
    }

    pub(super) fn spec_file(&self, id: RunId) -> PathBuf {
        self.pending.join(format!("{id}.json"))
    }

    fn mask_file(&self, id: RunId) -> PathBuf {
        self.pending.join(format!("{id}.mask"))
    }

    fn pending_files(&self, id: RunId) -> [PathBuf; 3] {
        [self.spec_file(id), self.upload(id), self.mask_file(id)]
    }

    pub(super) fn upload(&self, id: RunId) -> PathBuf {
        self.pending.join(format!("{id}.tar"))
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

    pub(super) fn files(&self, id: RunId) -> PathBuf {
        self.runs.join(id.to_string()).join("files")
    }

    /// Result files are masked only once they have been read, so nobody is shown this folder.
    fn collecting(&self, id: RunId) -> PathBuf {
        self.working.join(id.to_string()).join("collecting")
    }

    /// An empty place for the run's files.
    pub(super) fn begin_files(&self, id: RunId) -> Result<PathBuf> {
        remove_folder(&self.collecting(id))?;
        Ok(self.collecting(id))
    }

    pub(super) async fn publish_files(&self, id: RunId) -> Result<()> {
        remove_folder(&self.files(id))?;
        match &self.stored {
            Some(stored) => patiently(|| stored.put_files(id, self.collecting(id))).await?,
            None if self.collecting(id).exists() => fs::rename(self.collecting(id), self.files(id))?,
            None => {}
        }
        Ok(())
    }

    /// In files, not rows, so that its secrets are gone once they are removed.
    pub(super) async fn put_spec(&self, id: RunId, spec: &Spec) -> Result<()> {
        let put = async {
            let mut files = vec![(self.spec_file(id), serde_json::to_vec(spec)?)];
            if !spec.mask.is_empty() {
                files.push((self.mask_file(id), serde_json::to_vec(&spec.mask)?));
            }
            for (file, content) in files {
                fs::write(&file, content)?;
                if let Some(stored) = &self.stored {
                    stored.put_pending(&file, &file).await?;
                }
            }
            anyhow::Ok(())
        };
        put.await.inspect_err(|_| self.clear_pending(id)).context("cannot store the run")
    }

    /// The secrets to hide in the run's results.
    pub(super) fn mask(&self, id: RunId) -> Result<Vec<String>> {
        Ok(read_if_there(&self.mask_file(id))?.unwrap_or_default())
    }

    /// `None` once the command is known to have started.
    pub(super) fn spec(&self, id: RunId) -> Result<Option<Spec>> {
        read_if_there(&self.spec_file(id))
    }

    pub(super) async fn put_upload(&self, id: RunId, archive: impl AsyncRead + Unpin, limit: ByteSize) -> Result<()> {
        let (file, path) = tempfile::NamedTempFile::new_in(&self.pending)?.into_parts();
        let mut file = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file));
        let size =
            tokio::io::copy(&mut archive.take(limit.0 + 1), &mut file).await.context("cannot store the upload")?;
        ensure!(
            size <= limit.0,
            Refusal::TooLarge(format!(
                "the upload is over this server's limit of {limit} (`runs.max_upload`); name what isn't needed in .benchyardignore"
            ))
        );
        if let Some(stored) = &self.stored {
            stored.put_pending(&self.upload(id), &path).await?;
        }
        Ok(path.persist(self.upload(id))?)
    }

    fn drop_pending(&self, files: &[PathBuf]) -> std::io::Result<()> {
        self.stored.iter().for_each(|stored| stored.drop_pending(files));
        files.iter().try_for_each(|file| remove_file(file))
    }

    /// Once the command has started, only its mask is needed.
    pub(super) fn started(&self, id: RunId) -> Result<()> {
        Ok(self.drop_pending(&[self.spec_file(id), self.upload(id)])?)
    }

    /// Drops what an attempt that was given up had collected.
    pub(super) async fn clear_files(&self, id: RunId) -> Result<()> {
        patiently(|| self.remove(id, Blob::Files)).await
    }

    pub(super) fn clear_pending(&self, id: RunId) {
        self.inherited.lock().remove(&id);
        // What stays is removed at the next start.
        if let Err(error) = self.drop_pending(&self.pending_files(id)).and(remove_folder(&self.collecting(id))) {
            tracing::warn!(run = %id, %error, "cannot remove what a run has left");
        }
        // Fails if the run's log or files are there.
        _ = fs::remove_dir(self.working.join(id.to_string()));
    }

    /// The storage, unless the run's files are on this disk.
    fn files_stored(&self, id: RunId) -> Option<&StoredRuns> {
        self.stored.as_ref().filter(|_| !self.files(id).exists())
    }

    pub async fn list(&self, id: RunId) -> Result<Vec<RunFile>> {
        let _pin = self.pin(id);
        match self.files_stored(id) {
            Some(stored) => stored.list(id).await,
            None => files_in(self.files(id)).await,
        }
    }

    pub async fn file(&self, id: RunId, path: &str) -> Result<Pieces> {
        let relative = inside(path).ok_or_else(|| Refusal::Invalid(format!("`{path}` leaves the run's folder")))?;
        let (_pin, local) = (self.pin(id), self.files(id).join(&relative));
        let found = match self.files_stored(id) {
            Some(stored) => stored.file(id, &relative).await?,
            None if local.is_file() => Some(
                tokio_util::io::ReaderStream::with_capacity(tokio::fs::File::open(local).await?, 256 << 10).boxed(),
            ),
            None => None,
        };
        Ok(found.ok_or_else(|| Refusal::NotFound(format!("run {id} has no file `{path}`")))?)
    }

    /// The folder is missing if the run has none.
    pub(super) async fn readable_files(&self, id: RunId) -> Result<Readable> {
        let pin = self.pin(id);
        let fetched = match self.files_stored(id) {
            Some(stored) => stored.fetch_files(id).await?,
            None => None,
        };
        let path = fetched.as_ref().map_or_else(|| self.files(id), |folder| folder.path().into());
        Ok(Readable { path, _pin: pin, _fetched: fetched })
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

    #[test]
    fn no_path_leaves_its_folder() {
        assert_eq!(inside("./a//b/./c/").unwrap(), Path::new("a/b/c"));
        for path in ["/etc/passwd", "..", "a/../../b", "a/../b", "a\0b"] {
            assert_eq!(inside(path), None, "{path}");
        }
    }
}
