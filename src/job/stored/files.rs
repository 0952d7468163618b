//! A run's files are one object: the length of their list, the list, and their contents. So they
//! appear together, many small ones cost one request, and no guest's name becomes a key.

use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use benchyard_agent::frame::produced_by;
use futures_util::StreamExt;
use tokio::io::AsyncReadExt;
use tokio_util::io::{ReaderStream, StreamReader};

use super::{StoredRuns, prefix};
use crate::ids::RunId;
use crate::job::folder::{RunFile, files_in, inside};
use crate::storage::{Object, Pieces, save};
use crate::store::{Blob, Outage};

const LENGTH: u64 = size_of::<u64>() as u64;

pub(super) struct Index {
    object: Object,
    files: Vec<RunFile>,
    /// Where the first file starts.
    contents: u64,
}

impl Index {
    fn find(&self, path: &Path) -> Option<Range<u64>> {
        let position = self.files.iter().position(|file| path.as_os_str() == file.path.as_str())?;
        let start = self.contents + self.files[..position].iter().map(|file| file.size).sum::<u64>();
        Some(start..start + self.files[position].size)
    }
}

impl StoredRuns {
    /// Replaces the run's files by those in a folder.
    pub async fn put_files(&self, id: RunId, folder: PathBuf) -> Result<()> {
        let files = files_in(folder.clone()).await?;
        if files.is_empty() {
            return self.remove(id, Blob::Files).await;
        }
        let list = serde_json::to_vec(&files)?;
        let size = LENGTH + list.len() as u64 + files.iter().map(|file| file.size).sum::<u64>();
        let packed = produced_by(move |to| {
            to.write_all(&(list.len() as u64).to_be_bytes())?;
            to.write_all(&list)?;
            for RunFile { path, size } in files {
                if io::copy(&mut std::fs::File::open(folder.join(&path))?.take(size), to)? < size {
                    return Err(io::Error::other(format!("{path} has shrunk")));
                }
            }
            Ok(())
        });
        // The highest epoch counts, whenever it was written.
        let key = format!("{}/{:016x}", prefix(id, Blob::Files), self.storage.term.epoch);
        self.storage.put(&key, StreamReader::new(packed.boxed()), size).await
    }

    async fn index(&self, id: RunId) -> Result<Option<Arc<Index>>> {
        let objects = self.storage.list(&prefix(id, Blob::Files)).await?;
        let Some(object) = objects.into_iter().max_by(|a, b| a.key.cmp(&b.key)) else { return Ok(None) };
        let pin = self.pin(id);
        if let Some(known) = pin.index.lock().clone().filter(|known| known.object == object) {
            return Ok(Some(known));
        }
        let damaged = || format!("the object {} in the storage is damaged", object.key);
        let length = self.storage.read_small(&object.key, 0..LENGTH).await?.try_into().ok().map(u64::from_be_bytes);
        let contents = LENGTH + length.filter(|&length| length < object.size).with_context(damaged)?;
        let list = self.storage.read_small(&object.key, LENGTH..contents).await?;
        let files = serde_json::from_slice(&list).with_context(damaged)?;
        Ok(Some(pin.index.lock().insert(Arc::new(Index { object, files, contents })).clone()))
    }

    pub async fn list(&self, id: RunId) -> Result<Vec<RunFile>> {
        Ok(self.index(id).await?.map(|index| index.files.clone()).unwrap_or_default())
    }

    pub async fn file(&self, id: RunId, path: &Path) -> Result<Option<Pieces>> {
        let Some(index) = self.index(id).await? else { return Ok(None) };
        let Some(range) = index.find(path) else { return Ok(None) };
        self.storage.read(&index.object.key, range).await.map(Some)
    }

    /// All of a run's files, in a folder that lasts as long as its handle.
    pub async fn fetch_files(&self, id: RunId) -> Result<Option<tempfile::TempDir>> {
        let Some(index) = self.index(id).await? else { return Ok(None) };
        let folder = tempfile::tempdir_in(&self.copies).context(Outage("cannot make room for a run's files".into()))?;
        let mut contents =
            StreamReader::new(self.storage.read(&index.object.key, index.contents..index.object.size).await?);
        for file in &index.files {
            let path = folder.path().join(inside(&file.path).context("a stored file leaves its folder")?);
            save(&path, ReaderStream::with_capacity((&mut contents).take(file.size), 64 << 10)).await?;
        }
        Ok(Some(folder))
    }
}
