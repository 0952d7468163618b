//! A run's result files, artifacts and attachments.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{Readable, RunFolders, remove_folder};
use crate::ids::RunId;
use crate::job::stored::StoredRuns;
use crate::pool::Refusal;
use crate::storage::{Pieces, patiently};
use crate::store::Blob;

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

/// Sorted, and none if there is no such folder.
pub(in crate::job) async fn files_in(root: PathBuf) -> Result<Vec<RunFile>> {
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
    pub(in crate::job) fn files(&self, id: RunId) -> PathBuf {
        self.runs.join(id.to_string()).join("files")
    }

    /// Result files are masked only once they have been read, so nobody is shown this folder.
    pub(super) fn collecting(&self, id: RunId) -> PathBuf {
        self.working.join(id.to_string()).join("collecting")
    }

    /// An empty place for the run's files.
    pub(in crate::job) fn begin_files(&self, id: RunId) -> Result<PathBuf> {
        remove_folder(&self.collecting(id))?;
        Ok(self.collecting(id))
    }

    pub(in crate::job) async fn publish_files(&self, id: RunId) -> Result<()> {
        remove_folder(&self.files(id))?;
        match &self.stored {
            Some(stored) => patiently(|| stored.put_files(id, self.collecting(id))).await?,
            None if self.collecting(id).exists() => fs::rename(self.collecting(id), self.files(id))?,
            None => {}
        }
        Ok(())
    }

    /// Drops what an attempt that was given up had collected.
    pub(in crate::job) async fn clear_files(&self, id: RunId) -> Result<()> {
        patiently(|| self.remove(id, Blob::Files)).await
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
    pub(in crate::job) async fn readable_files(&self, id: RunId) -> Result<Readable> {
        let pin = self.pin(id);
        let fetched = match self.files_stored(id) {
            Some(stored) => stored.fetch_files(id).await?,
            None => None,
        };
        let path = fetched.as_ref().map_or_else(|| self.files(id), |folder| folder.path().into());
        Ok(Readable { path, _pin: pin, _fetched: fetched })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leaves_its_folder() {
        assert_eq!(inside("./a//b/./c/").unwrap(), Path::new("a/b/c"));
        for path in ["/etc/passwd", "..", "a/../../b", "a/../b", "a\0b"] {
            assert_eq!(inside(path), None, "{path}");
        }
    }
}
