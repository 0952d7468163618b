//! Checked package files, kept so that a run gets its version even after the repository has dropped it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::host::MID_PUBLISH;
use super::limits::PACKAGE;
use super::listed::{Hasher, Package, sha256};
use super::repository::Repository;
use super::{Packages, Source};
use crate::provider::remove_file;
use crate::settings::Unused;

/// Opens a kept file, and dates its last use.
fn touch(path: &Path) -> Option<File> {
    File::open(path).ok().filter(|file| file.set_modified(SystemTime::now()).is_ok())
}

impl Packages {
    fn place(&self, source: &Source, name: &str, version: &str, arch: &str) -> PathBuf {
        self.files.join(sha256(format!("{source}\n{name}\n{version}\n{arch}").as_bytes()))
    }

    /// A version as it was when the repository listed it.
    pub(super) fn kept(&self, source: &Source, name: &str, version: &str) -> Option<PathBuf> {
        let places = source.architectures().map(|arch| self.place(source, name, version, arch));
        places.into_iter().find(|place| touch(place).is_some())
    }

    pub(super) async fn fetch(&self, repository: &Repository, package: &Package) -> Result<PathBuf> {
        let Package { name, version, arch, file: listed } = package;
        let place = self.place(&repository.source, name, version, arch);
        if let Some(mut file) = touch(&place) {
            // A version may have been published again with other content.
            let mut hasher = Hasher::new(Some(&listed.checksum));
            let hash = move || std::io::copy(&mut file, &mut hasher).map(|_| hasher.finish());
            if tokio::task::spawn_blocking(hash).await?? == listed.checksum.hex {
                return Ok(place);
            }
        }
        let url = repository.host.url(&listed.path)?;
        let downloaded = repository.host.download(&listed.path, Some(listed), PACKAGE, &repository.scratch).await?;
        let (file, _) = downloaded.with_context(|| format!("{url} is listed, but not there; {MID_PUBLISH}"))?;
        tokio::fs::File::open(&file).await?.sync_all().await?;
        file.persist(&place)?;
        Ok(place)
    }

    /// Applies `retention.packages` to the files that have not been used within `spared`.
    pub(in crate::job) fn sweep(&self, spared: Duration) -> Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.files)? {
            let (what, metadata) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
            let unused_for = metadata.modified()?.elapsed().unwrap_or_default();
            files.push(Unused { what, unused_for, size: metadata.len() });
        }
        let total = files.iter().map(|file| file.size).sum();
        files.retain(|file| file.unused_for > spared);
        Ok(self.settings.retention.packages.excess(files, total).iter().try_for_each(|file| remove_file(file))?)
    }
}
