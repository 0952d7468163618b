//! What a `benchyard run` needs until it is over: its command, its upload and its secrets.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use benchyard_agent::protocol::Spec;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{RunFolders, remove_folder};
use crate::ids::RunId;
use crate::pool::Refusal;
use crate::provider::remove_file;
use crate::storage::patiently;
use crate::units::ByteSize;

fn read_if_there<T: serde::de::DeserializeOwned>(file: &Path) -> Result<Option<T>> {
    file.exists().then(|| Ok(serde_json::from_slice(&fs::read(file)?)?)).transpose()
}

impl RunFolders {
    /// Fetches what an earlier server has accepted for a run.
    pub(in crate::job) async fn take_up(&self, id: RunId) -> Result<()> {
        if let Some(stored) = self.stored.as_ref().filter(|_| self.inherited.lock().contains(&id)) {
            let (_turn, files) = (self.fetching.lock().await, self.pending_files(id));
            patiently(|| stored.fetch_pending(&files, &self.former_pending)).await?;
            self.inherited.lock().remove(&id);
        }
        Ok(())
    }

    pub(in crate::job) fn spec_file(&self, id: RunId) -> PathBuf {
        self.pending.join(format!("{id}.json"))
    }

    fn mask_file(&self, id: RunId) -> PathBuf {
        self.pending.join(format!("{id}.mask"))
    }

    fn pending_files(&self, id: RunId) -> [PathBuf; 3] {
        [self.spec_file(id), self.upload(id), self.mask_file(id)]
    }

    pub(in crate::job) fn upload(&self, id: RunId) -> PathBuf {
        self.pending.join(format!("{id}.tar"))
    }

    /// In files, not rows, so that its secrets are gone once they are removed.
    pub(in crate::job) async fn put_spec(&self, id: RunId, spec: &Spec) -> Result<()> {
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
    pub(in crate::job) fn mask(&self, id: RunId) -> Result<Vec<String>> {
        Ok(read_if_there(&self.mask_file(id))?.unwrap_or_default())
    }

    /// `None` once the command is known to have started.
    pub(in crate::job) fn spec(&self, id: RunId) -> Result<Option<Spec>> {
        read_if_there(&self.spec_file(id))
    }

    pub(in crate::job) async fn put_upload(
        &self,
        id: RunId,
        archive: impl AsyncRead + Unpin,
        limit: ByteSize,
    ) -> Result<()> {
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
    pub(in crate::job) fn started(&self, id: RunId) -> Result<()> {
        Ok(self.drop_pending(&[self.spec_file(id), self.upload(id)])?)
    }

    pub(in crate::job) fn clear_pending(&self, id: RunId) {
        self.inherited.lock().remove(&id);
        // What stays is removed at the next start.
        if let Err(error) = self.drop_pending(&self.pending_files(id)).and(remove_folder(&self.collecting(id))) {
            tracing::warn!(run = %id, %error, "cannot remove what a run has left");
        }
        // Fails if the run's log or files are there.
        _ = fs::remove_dir(self.working.join(id.to_string()));
    }
}
