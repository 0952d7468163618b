//! The blob store: each run's log and files, and what a queued run still needs.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use benchyard_agent::protocol::Spec;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::ids::RunId;
use crate::pool::Refusal;
use crate::provider::remove_file;
use crate::store::{Blob, Run};
use crate::units::ByteSize;

pub struct RunFolders {
    runs: PathBuf,
    pending: PathBuf,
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

impl RunFolders {
    pub(super) fn open(data: &Path, unfinished: &[Run]) -> Result<RunFolders> {
        let folders = RunFolders { runs: data.join("runs"), pending: data.join("pending") };
        fs::create_dir_all(&folders.pending)?;
        let needed: std::collections::HashSet<_> =
            unfinished.iter().flat_map(|run| folders.pending_files(run.id)).collect();
        for entry in fs::read_dir(&folders.pending)? {
            Some(entry?.path()).filter(|path| !needed.contains(path)).map(fs::remove_file).transpose()?;
        }
        Ok(folders)
    }

    fn spec_file(&self, id: RunId) -> PathBuf {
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

    pub(super) fn packages(&self, id: RunId, slot: usize) -> PathBuf {
        self.runs.join(id.to_string()).join(format!("packages.{slot}"))
    }

    pub(super) fn files(&self, id: RunId) -> PathBuf {
        self.runs.join(id.to_string()).join("files")
    }

    /// In files, not rows, so that its secrets are gone once they are removed.
    pub(super) fn put_spec(&self, id: RunId, spec: &Spec) -> Result<()> {
        if !spec.mask.is_empty() {
            fs::write(self.mask_file(id), serde_json::to_vec(&spec.mask)?).context("cannot store the run")?;
        }
        fs::write(self.spec_file(id), serde_json::to_vec(spec)?).context("cannot store the run")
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
        Ok(path.persist(self.upload(id))?)
    }

    /// Once the command has started, only its mask is needed.
    pub(super) fn started(&self, id: RunId) -> Result<()> {
        Ok(remove_file(&self.spec_file(id)).and(remove_file(&self.upload(id)))?)
    }

    /// Drops what an attempt that was given up had collected.
    pub(super) fn clear_files(&self, id: RunId) -> Result<()> {
        Ok(Some(self.files(id)).filter(|files| files.exists()).map_or(Ok(()), fs::remove_dir_all)?)
    }

    pub(super) fn clear_pending(&self, id: RunId) {
        // What stays is removed at the next start.
        if let Err(error) = self.pending_files(id).iter().try_for_each(|file| remove_file(file)) {
            tracing::warn!(run = %id, %error, "cannot remove a run's upload");
        }
    }

    pub fn list(&self, id: RunId) -> Result<Vec<RunFile>> {
        let root = self.files(id);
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
    }

    pub(super) fn size(&self, id: RunId, blob: Blob) -> Result<u64> {
        match blob {
            Blob::Log => Ok(fs::metadata(self.log(id)).map_or(0, |log| log.len())),
            Blob::Files => Ok(self.list(id)?.iter().map(|file| file.size).sum()),
        }
    }

    pub(super) fn remove(&self, id: RunId, blob: Blob) -> Result<()> {
        match blob {
            Blob::Log => remove_file(&self.log(id))?,
            Blob::Files => self.clear_files(id)?,
        }
        // Fails while the other is there.
        _ = fs::remove_dir(self.runs.join(id.to_string()));
        Ok(())
    }

    pub fn file(&self, id: RunId, path: &str) -> Result<PathBuf> {
        let relative = inside(path).ok_or_else(|| Refusal::Invalid(format!("`{path}` leaves the run's folder")))?;
        Ok(Some(self.files(id).join(relative))
            .filter(|file| file.is_file())
            .ok_or_else(|| Refusal::NotFound(format!("run {id} has no file `{path}`")))?)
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
