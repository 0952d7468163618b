//! A log is stored in segments of whole frames, named `EPOCH-START-END`. In that order, each replaces
//! all from its start on, so whatever a deposed server writes late is cut off by its successor's.

use std::io::SeekFrom;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio::sync::{Mutex, OnceCell};

use crate::provider::remove_file;
use crate::storage::{Object, Storage, patiently, save};

/// Well below the agent's spool, so that a command never waits for an acknowledgement that isn't due.
const SEGMENT: u64 = 4 << 20;
const _: () = assert!(3 * SEGMENT < benchyard_agent::protocol::SPOOL_BYTES as u64);
const SHIP_EVERY: Duration = Duration::from_secs(1);
/// The epoch of a finished log in one piece, which nothing replaces.
const FINAL: u64 = u64::MAX;
/// How many segments are asked for at a time.
const AT_ONCE: usize = 8;

pub struct LogCopy {
    storage: Storage,
    prefix: String,
    pub path: PathBuf,
    /// That of our own segments. Set once the copy has all that is stored.
    epoch: OnceCell<u64>,
    written: AtomicU64,
    shipped: AtomicU64,
    segments: AtomicU64,
    shipping: Mutex<()>,
    held_up: AtomicBool,
}

/// A segment's epoch, start and end.
fn place(object: &Object) -> Option<[u64; 3]> {
    let numbers = object.name().split('-').map(|number| u64::from_str_radix(number, 16).ok());
    numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// The segments that count, each with the stretch of the log that it gives.
fn stretches(objects: &[Object]) -> Vec<(String, Range<u64>)> {
    let mut segments: Vec<_> = objects.iter().filter_map(|object| Some((place(object)?, &object.key))).collect();
    segments.sort();
    let mut log = Vec::<(String, Range<u64>)>::new();
    for ([_, start, end], key) in segments {
        if start > log.last().map_or(0, |(_, last)| last.end) {
            continue;
        }
        log.truncate(log.partition_point(|(_, stretch)| stretch.start < start));
        if let Some((_, last)) = log.last_mut() {
            last.end = start;
        }
        log.push((key.clone(), start..end));
    }
    log
}

impl LogCopy {
    pub(super) fn new(storage: Storage, prefix: String, path: PathBuf) -> LogCopy {
        LogCopy {
            storage,
            prefix,
            path,
            epoch: OnceCell::new(),
            written: 0.into(),
            shipped: 0.into(),
            segments: 0.into(),
            shipping: Mutex::default(),
            held_up: false.into(),
        }
    }

    async fn put(&self, epoch: u64, path: &Path, Range { start, end }: Range<u64>) -> Result<()> {
        let mut file = tokio::fs::File::open(path).await?;
        file.seek(SeekFrom::Start(start)).await?;
        let key = format!("{}/{epoch:x}-{start:x}-{end:x}", self.prefix);
        self.storage.put(&key, file.take(end - start), end - start).await
    }

    /// Stores the log that a run may have from before `storage` was set.
    pub(super) async fn adopt(&self, former: &Path) -> Result<()> {
        match former.metadata().map_or(0, |file| file.len()) {
            0 => Ok(()),
            length => self.put(0, former, 0..length).await,
        }
    }

    /// Makes the copy, unless that has been done.
    pub async fn fetch(&self, former: &Path) -> Result<()> {
        let fetch = || async {
            self.adopt(former).await?;
            remove_file(former)?;
            let objects = self.storage.list(&self.prefix).await?;
            let stretches = stretches(&objects);
            let (length, count) = (stretches.last().map_or(0, |(_, last)| last.end), stretches.len());
            if length > 0 {
                let storage = self.storage.clone();
                let open = move |(key, stretch): (String, Range<u64>)| {
                    let storage = storage.clone();
                    async move { storage.read(&key, 0..stretch.end - stretch.start).await }
                };
                let opened = futures_util::stream::iter(stretches).map(open).buffered(AT_ONCE);
                save(&self.path, opened.map_err(std::io::Error::other).try_flatten().boxed()).await?;
            }
            self.written.store(length, SeqCst);
            self.shipped.store(length, SeqCst);
            self.segments.store(count as u64, SeqCst);
            // A restored database may have an older epoch.
            anyhow::Ok(
                objects.iter().filter_map(place).map(|[epoch, ..]| epoch).fold(self.storage.term.epoch, u64::max),
            )
        };
        self.epoch.get_or_try_init(fetch).await.map(drop)
    }

    /// The copy now ends here, with a whole frame.
    pub fn ends_at(&self, length: u64) {
        self.written.store(length, SeqCst);
        self.shipped.fetch_min(length, SeqCst);
    }

    /// Returns once all that was written is stored.
    pub async fn ship(&self) -> Result<()> {
        let Some(&epoch) = self.epoch.get() else { return Ok(()) };
        let _turn = self.shipping.lock().await;
        let new = self.shipped.load(SeqCst)..self.written.load(SeqCst);
        if !new.is_empty() {
            let put = || async {
                self.put(epoch, &self.path, new.clone()).await.inspect_err(|_| self.held_up.store(true, SeqCst))
            };
            patiently(put).await?;
            self.shipped.store(new.end, SeqCst);
            self.segments.fetch_add(1, SeqCst);
        }
        Ok(())
    }

    /// Ships a segment if one is full. Returns how much is stored.
    pub async fn keep_up(&self) -> Result<u64> {
        if self.written.load(SeqCst) >= self.shipped.load(SeqCst) + SEGMENT {
            self.ship().await?;
        }
        Ok(self.shipped.load(SeqCst))
    }

    /// Returns only a failure.
    pub async fn ship_for_ever(&self) -> anyhow::Error {
        loop {
            tokio::time::sleep(SHIP_EVERY).await;
            if let Err(error) = self.ship().await {
                return error;
            }
        }
    }

    /// Whether the storage has failed since this was last asked.
    pub fn was_held_up(&self) -> bool {
        self.held_up.swap(false, SeqCst)
    }

    /// Joins a finished log's segments if they are many and small, as those of a long and quiet command are.
    pub(super) async fn join(&self) -> Result<()> {
        let (length, segments) = (self.shipped.load(SeqCst), self.segments.load(SeqCst));
        if segments <= AT_ONCE as u64 || length / segments > SEGMENT / 4 {
            return Ok(());
        }
        self.put(FINAL, &self.path, 0..length).await?;
        let mut replaced = self.storage.list(&self.prefix).await?;
        replaced.retain(|object| place(object).is_some_and(|[epoch, ..]| epoch != FINAL));
        self.storage.remove(replaced.into_iter().map(|object| object.key).collect()).await?;
        self.segments.store(1, SeqCst);
        Ok(())
    }
}
