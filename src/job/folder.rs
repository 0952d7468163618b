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

fn remove_folder(folder: &Path) -> std::io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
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

    /// Result files are masked only once they have been read, so nobody is shown this folder.
    fn collecting(&self, id: RunId) -> PathBuf {
        self.runs.join(id.to_string()).join("collecting")
    }

    /// An empty place for the run's files.
    pub(super) fn begin_files(&self, id: RunId) -> Result<PathBuf> {
        remove_folder(&self.collecting(id))?;
        Ok(self.collecting(id))
    }

    pub(super) fn publish_files(&self, id: RunId) -> Result<()> {
        self.clear_files(id)?;
        if self.collecting(id).exists() {
            fs::rename(self.collecting(id), self.files(id))?;
        }
        Ok(())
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
        Ok(remove_folder(&self.files(id))?)
    }

    pub(super) fn clear_pending(&self, id: RunId) {
        // What stays is removed at the next start.
        let removed = self.pending_files(id).iter().try_for_each(|file| remove_file(file));
        if let Err(error) = removed.and(remove_folder(&self.collecting(id))) {
            tracing::warn!(run = %id, %error, "cannot remove what a run has left");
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

    /// The log, and the lists of packages that expire with it.
    fn records(&self, id: RunId) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(self.runs.join(id.to_string())).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_file())
    }

    pub(super) fn size(&self, id: RunId, blob: Blob) -> Result<u64> {
        match blob {
            Blob::Log => Ok(self.records(id).filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()),
            Blob::Files => Ok(self.list(id)?.iter().map(|file| file.size).sum()),
        }
    }

    pub(super) fn remove(&self, id: RunId, blob: Blob) -> Result<()> {
        match blob {
            Blob::Log => {
                self.records(id).try_for_each(|file| remove_file(&file))?;
                remove_folder(&self.collecting(id))?;
            }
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
    fn files_show_only_once_they_are_all_there_and_nothing_outlasts_retention() {
        let (dir, id) = (tempfile::tempdir().unwrap(), RunId::random());
        let folders = RunFolders::open(dir.path(), &[]).unwrap();
        let collect = |name: &str| {
            let place = folders.begin_files(id).unwrap();
            fs::create_dir_all(&place).and_then(|()| fs::write(place.join(name), "12")).unwrap();
        };
        let shown = || folders.list(id).unwrap().into_iter().map(|file| file.path).collect::<Vec<_>>();
        ["interrupted", "whole"].into_iter().for_each(collect);
        assert!(shown().is_empty());
        folders.publish_files(id).unwrap();
        collect("cancelled");
        folders.clear_pending(id);
        assert!(shown() == ["whole"] && !folders.collecting(id).exists());

        [folders.log(id), folders.packages(id, 0)].iter().for_each(|file| fs::write(file, "123").unwrap());
        assert_eq!([Blob::Log, Blob::Files].map(|blob| folders.size(id, blob).unwrap()), [6, 2]);
        [Blob::Log, Blob::Files].into_iter().for_each(|blob| folders.remove(id, blob).unwrap());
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
