//! This installation's objects, in a bucket or a shared folder. Whatever fails there is an outage.

mod connect;

use std::io;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::{GetOptions, ObjectStore, ObjectStoreExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tracing::warn;

use crate::moment::Moment;
use crate::store::{Outage, is_outage};
use crate::term::Term;
pub use connect::START_PATIENCE;

/// What an upload holds in memory.
const PART: u64 = 8 << 20;
/// S3 takes 10,000.
const MAX_PARTS: u64 = 9000;

pub type Pieces = BoxStream<'static, io::Result<Bytes>>;

#[derive(Clone)]
pub struct Storage {
    objects: Arc<dyn ObjectStore>,
    url: Arc<str>,
    pub term: Term,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub key: String,
    pub size: u64,
    pub modified: Moment,
}

impl Object {
    /// The key's last part.
    pub fn name(&self) -> &str {
        self.key.rsplit('/').next().unwrap_or_default()
    }
}

/// Repeats `work` for as long as an outage lasts.
pub async fn patiently<T, F: Future<Output = Result<T>>>(work: impl Fn() -> F) -> Result<T> {
    let mut failures = 0u32;
    loop {
        match work().await {
            Err(error) if is_outage(&error) => {
                if failures.is_multiple_of(60) {
                    warn!("{error:#}; trying again");
                }
                failures += 1;
                tokio::time::sleep(Duration::from_millis(100) * failures.min(10)).await;
            }
            done => return done,
        }
    }
}

/// Writes a file that appears only when it is whole.
pub async fn save(path: &Path, mut pieces: impl futures_util::Stream<Item = io::Result<Bytes>> + Unpin) -> Result<()> {
    let save = async {
        let folder = path.parent().context("it has no folder")?;
        std::fs::create_dir_all(folder)?;
        // The usual mode, as files go on to benches with theirs.
        let (file, temporary) =
            tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder)?.into_parts();
        let mut file = tokio::io::BufWriter::with_capacity(256 << 10, tokio::fs::File::from_std(file));
        while let Some(piece) = pieces.try_next().await? {
            file.write_all(&piece).await?;
        }
        file.flush().await?;
        anyhow::Ok(temporary.persist(path)?)
    };
    save.await.with_context(|| Outage(format!("cannot fetch {} from the storage", path.display())))
}

impl Storage {
    fn outage(&self, what: impl std::fmt::Display) -> Outage {
        Outage(format!("the storage {} did not {what}", self.url))
    }

    /// Each of the library's errors repeats its source, except for the last few.
    fn failed(&self, what: impl std::fmt::Display, error: impl Into<anyhow::Error>) -> anyhow::Error {
        let error = error.into();
        let (said, cause) = (error.to_string(), error.root_cause().to_string());
        let said = if said.contains(&cause) { said } else { format!("{said}: {cause}") };
        anyhow::Error::msg(said).context(self.outage(what))
    }

    /// The object appears whole or not at all. `size` need only be about right.
    pub async fn put(&self, key: &str, mut content: impl AsyncRead + Unpin, size: u64) -> Result<()> {
        let (path, part_size) = (key.into(), PART.max(size / MAX_PARTS));
        let failed = |error: object_store::Error| self.failed(format_args!("take {key}"), error);
        let mut part = next_part(&mut content, part_size, size).await?;
        self.term.held().await;
        if (part.len() as u64) < part_size {
            return self.objects.put(&path, part.into()).await.map(drop).map_err(failed);
        }
        let mut upload = self.objects.put_multipart(&path).await.map_err(failed)?;
        let sent = async {
            while !part.is_empty() {
                upload.put_part(part.into()).await.map_err(failed)?;
                part = next_part(&mut content, part_size, size).await?;
                self.term.held().await;
            }
            upload.complete().await.map(drop).map_err(failed)
        }
        .await;
        if sent.is_err() {
            // If this fails too, the parts are left to the bucket's own rules.
            _ = upload.abort().await;
        }
        sent
    }

    pub async fn put_file(&self, key: &str, path: &Path) -> Result<()> {
        let file = tokio::fs::File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?;
        let size = file.metadata().await?.len();
        self.put(key, file.take(size), size).await
    }

    async fn open_object(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Pieces>> {
        match self.objects.get_opts(&key.into(), GetOptions::new().with_range(range)).await {
            Ok(found) => Ok(Some(found.into_stream().map_err(io::Error::other).boxed())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed(format_args!("give {key}"), error)),
        }
    }

    /// A part of an object that is known to be there.
    pub async fn read(&self, key: &str, range: Range<u64>) -> Result<Pieces> {
        if range.is_empty() {
            return Ok(stream::empty().boxed());
        }
        self.open_object(key, Some(range)).await?.with_context(|| self.outage(format_args!("find {key}")))
    }

    /// Like `read`, into memory.
    pub async fn read_small(&self, key: &str, range: Range<u64>) -> Result<Vec<u8>> {
        self.gather(key, self.read(key, range).await?).await
    }

    /// A whole object, into memory.
    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let Some(pieces) = self.open_object(key, None).await? else { return Ok(None) };
        self.gather(key, pieces).await.map(Some)
    }

    async fn gather(&self, key: &str, pieces: Pieces) -> Result<Vec<u8>> {
        let pieces: Vec<_> =
            pieces.try_collect().await.map_err(|error| self.failed(format_args!("give {key}"), error))?;
        Ok(pieces.concat())
    }

    /// The objects one level below a prefix.
    pub async fn list(&self, prefix: &str) -> Result<Vec<Object>> {
        let listed = self.objects.list_with_delimiter(Some(&prefix.into())).await;
        let listed = listed.map_err(|error| self.failed(format_args!("list {prefix}"), error))?.objects.into_iter();
        let object = |meta: object_store::ObjectMeta| Object {
            key: meta.location.into(),
            size: meta.size,
            modified: Moment::from_micros(meta.last_modified.timestamp_micros()),
        };
        Ok(listed.map(object).collect())
    }

    /// What is gone already is no error.
    pub async fn remove(&self, keys: Vec<String>) -> Result<()> {
        // As many as one request takes.
        for keys in keys.chunks(1000) {
            let paths: Vec<_> = keys.iter().map(|key| Ok(key.as_str().into())).collect();
            self.term.held().await;
            let mut outcomes = self.objects.delete_stream(stream::iter(paths).boxed());
            while let Some(outcome) = outcomes.next().await {
                if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                    outcome.map_err(|error| self.failed(format_args!("remove {}", keys[0]), error))?;
                }
            }
        }
        Ok(())
    }

    pub async fn clear(&self, prefix: &str) -> Result<()> {
        self.remove(self.list(prefix).await?.into_iter().map(|object| object.key).collect()).await
    }
}

async fn next_part(content: &mut (impl AsyncRead + Unpin), limit: u64, expected: u64) -> Result<Vec<u8>> {
    let mut part = Vec::with_capacity(limit.min(expected) as usize);
    content.take(limit).read_to_end(&mut part).await.context("cannot read what is to be stored")?;
    Ok(part)
}
