//! The cache of image files: downloaded, or bootstrapped from Debian's packages.

mod bootstrap;
mod download;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::{MachineKind, short_hash};
use crate::lab::{Bootstrap, ContainerImage, Download, Image, ImageSource};
use crate::progress::Progress;
use crate::settings::{self, Settings};

const UNUSED_FOR: Duration = Duration::from_secs(30 * 86_400);

pub struct Images {
    cache: PathBuf,
    settings: settings::Images,
}

pub struct ImageFile {
    pub path: PathBuf,
    pub sha256: String,
}

impl Images {
    pub fn new(settings: &Settings) -> Arc<Images> {
        let cache = settings.images.cache.clone().unwrap_or_else(|| settings.data.join("images"));
        Arc::new(Images { cache, settings: settings.images.clone() })
    }

    /// What this machine lacks to bootstrap images, if anything.
    pub async fn cannot_bootstrap(kind: MachineKind) -> Option<String> {
        bootstrap::check(kind).await.err().map(|error| format!("{error:#}"))
    }

    pub(super) async fn fetch(self: &Arc<Self>, source: &Download, progress: &Progress) -> Result<ImageFile> {
        let Download { location, sha256 } = source.clone();
        if location.starts_with('/') {
            progress.begin(format_args!("reading {location}"));
            let found = digest(location.as_ref())
                .await
                .with_context(|| format!("cannot read the image file {location} on the server"))?;
            verify(&location, sha256.as_deref(), &found)?;
            return Ok(ImageFile { path: location.into(), sha256: found });
        }
        let entry = format!("download-{}", sha256.as_deref().context("a download needs a checksum")?);
        let (images, told) = (self.clone(), progress.clone());
        self.cached(entry, progress, move |file| async move {
            let found = download::download(&images.settings, &location, &file, &told).await?;
            verify(&location, sha256.as_deref(), &found)?;
            Ok(found)
        })
        .await
    }

    /// The tar archive of an image that is in no registry.
    pub(super) async fn root_file_system(self: &Arc<Self>, image: &Image, progress: &Progress) -> Result<ImageFile> {
        match &image.source {
            ImageSource::Bootstrap(spec) => self.bootstrap(spec, MachineKind::Container, progress).await,
            ImageSource::ReadyMade { container: Some(ContainerImage::Rootfs(source)), .. } => {
                self.fetch(source, progress).await
            }
            ImageSource::ReadyMade { .. } => bail!("image {} has no `container`", image.name),
        }
    }

    pub(super) fn holds(&self, file: &Path) -> bool {
        file.starts_with(&self.cache)
    }

    /// Keeps a cached file from the sweep.
    pub(super) fn touch(&self, file: &Path) {
        if self.holds(file) {
            // If this fails, so does reading the file, with a better message.
            _ = File::create(file.with_file_name("lock"));
        }
    }

    /// A tar archive for a container, or a bootable qcow2 disk for a VM.
    pub(super) async fn bootstrap(
        self: &Arc<Self>,
        spec: &Bootstrap,
        kind: MachineKind,
        progress: &Progress,
    ) -> Result<ImageFile> {
        let script = bootstrap::Script::new(spec, kind, &self.settings);
        let entry = format!("debian-{}-{}-{}", spec.debian, kind.word(), short_hash(script.key()));
        let told = progress.clone();
        self.cached(entry, progress, move |file| async move {
            script.build(&file, &told).await?;
            digest(&file).await
        })
        .await
    }

    /// Makes an entry once, even among several servers. `make` writes the file and returns its
    /// digest, whose presence marks the entry as whole.
    async fn cached<F>(
        &self,
        entry: String,
        progress: &Progress,
        make: impl FnOnce(PathBuf) -> F + Send + 'static,
    ) -> Result<ImageFile>
    where
        F: Future<Output = Result<String>> + Send,
    {
        let folder = self.cache.join(entry);
        progress.doing("waiting for the image, which another build is making");
        // A task of its own: a role that is edited meanwhile still wants the same image.
        let task = tokio::spawn(async move {
            fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
            let lock = File::create(folder.join("lock"))?;
            let _held = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
            let (path, mark) = (folder.join("image"), folder.join("sha256"));
            let sha256 = match fs::read_to_string(&mark) {
                Ok(sha256) if sha256.len() == 64 && path.exists() => sha256,
                _ => {
                    let sha256 = make(path.clone()).await.inspect_err(|_| _ = fs::remove_file(&path))?;
                    tokio::fs::File::open(&path).await?.sync_all().await?;
                    fs::write(&mark, &sha256)?;
                    sha256
                }
            };
            Ok(ImageFile { path, sha256 })
        });
        task.await?
    }

    /// Removes entries that no build has asked for in a month.
    pub async fn sweep(&self) -> Result<()> {
        let Ok(entries) = fs::read_dir(&self.cache) else { return Ok(()) };
        for entry in entries {
            let entry = entry?;
            let ours =
                ["download-", "debian-"].iter().any(|kind| entry.file_name().to_string_lossy().starts_with(kind));
            // Each use truncates the lock file, which dates it.
            let Some(lock) = File::open(entry.path().join("lock")).ok().filter(|_| ours) else { continue };
            if lock.metadata()?.modified()? + UNUSED_FOR < SystemTime::now() && lock.try_lock().is_ok() {
                tokio::fs::remove_dir_all(entry.path()).await?;
            }
        }
        Ok(())
    }
}

async fn digest(path: &Path) -> Result<String> {
    let mut file = std::io::BufReader::with_capacity(1 << 20, File::open(path)?);
    let hash = tokio::task::spawn_blocking(move || {
        let mut hash = digest_io::IoWrapper(Sha256::new());
        std::io::copy(&mut file, &mut hash).map(|_| hash.0.finalize())
    });
    Ok(hex::encode(hash.await??))
}

fn verify(location: &str, expected: Option<&str>, found: &str) -> Result<()> {
    let expected = expected.unwrap_or(found);
    ensure!(
        found == expected,
        "{location} has the checksum {found}, but the lab says {expected}; if the file is right, correct `sha256`"
    );
    Ok(())
}
