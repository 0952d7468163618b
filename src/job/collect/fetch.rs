//! Copies files from a bench. Every name and size that the guest reports is checked here.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use benchyard_agent::protocol::Entry;
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;

use super::{Collector, MAX_NOTES};
use crate::guest::{self, Guest};
use crate::job::{WORK, inside};
use crate::store::is_full_disk;

const AT_ONCE: usize = 16;

impl Collector {
    pub(super) async fn fetch_listed(&mut self, guest: &Guest, globs: &[String], prefix: &str) -> Result<Vec<Entry>> {
        let (entries, failures) = match list(guest, globs).await? {
            Ok(entries) => {
                let failures = self.fetch_all(guest, &entries, prefix).await?;
                (entries, failures)
            }
            Err(why) => (Vec::new(), vec![why]),
        };
        failures.into_iter().for_each(|failure| self.note(failure));
        Ok(entries)
    }

    /// Returns why each file that it couldn't store was left out.
    pub(super) async fn fetch_all(&mut self, guest: &Guest, entries: &[Entry], prefix: &str) -> Result<Vec<String>> {
        let fetches: Vec<_> = entries
            .iter()
            .filter(|entry| !self.stored.contains(&entry.path))
            .map(|entry| async { (&entry.path, self.fetch(guest, entry, prefix).await) })
            .collect();
        let mut outcomes = futures_util::stream::iter(fetches).buffered(AT_ONCE);
        let (mut stored, mut failures) = (Vec::new(), Vec::new());
        while let Some((path, outcome)) = outcomes.next().await {
            match outcome {
                Ok(()) => stored.push(format!("{prefix}{path}")),
                Err(error) if matches!(error.downcast_ref(), Some(guest::Error::Lost)) || is_full_disk(&error) => {
                    return Err(error);
                }
                // Nobody would be shown it.
                Err(_) if failures.len() > MAX_NOTES + 1 => {}
                Err(error) => failures.push(format!("{path} was not collected: {error:#}")),
            }
        }
        drop(outcomes);
        self.stored.extend(stored);
        Ok(failures)
    }

    /// Takes room within the limit, unless too little is left.
    fn reserve(&self, bytes: u64) -> Result<()> {
        let add = |taken: u64| taken.checked_add(bytes).filter(|&taken| taken <= self.limit.0);
        let over = || format!("the run's files are over this server's limit of {} (`runs.max_artifacts`)", self.limit);
        self.taken.try_update(Relaxed, Relaxed, add).ok().map(drop).with_context(over)
    }

    async fn fetch(&self, guest: &Guest, entry: &Entry, prefix: &str) -> Result<()> {
        let relative = inside(&entry.path).filter(|path| !entry.leads_out && path.file_name().is_some());
        let relative = relative.with_context(|| format!("it leaves the working folder {WORK}"))?;
        let target = self.root.join(&self.bench).join(prefix).join(relative);
        // All of it first, or files that come together would use up each other's room, and none would fit.
        self.reserve(entry.size)?;
        let mut unused = entry.size;
        let copy = async {
            let opened = guest.read(&format!("{WORK}/{}", entry.path)).await;
            let misnamed =
                entry.path.contains(char::REPLACEMENT_CHARACTER) && matches!(opened, Err(guest::Error::Refused(_)));
            ensure!(!misnamed, "its name is not UTF-8; rename it, or pack it into an archive");
            let mut pieces = std::pin::pin!(opened?);
            std::fs::create_dir_all(target.parent().unwrap_or(&self.root))?;
            let file = tokio::fs::File::create(&target).await?;
            let mut file = tokio::io::BufWriter::with_capacity(entry.size.min(1 << 20) as usize, file);
            while let Some(piece) = pieces.try_next().await? {
                // The size that the guest listed is only its word.
                self.reserve((piece.len() as u64).saturating_sub(unused))?;
                unused = unused.saturating_sub(piece.len() as u64);
                file.write_all(&piece).await?;
            }
            Ok(file.flush().await?)
        };
        let copied = copy.await.inspect_err(|_| _ = std::fs::remove_file(&target));
        self.taken.fetch_sub(unused, Relaxed);
        copied
    }
}

/// The inner error is why the bench gave no list that can be used.
pub(super) async fn list(guest: &Guest, globs: &[String]) -> Result<Result<Vec<Entry>, String>> {
    match guest.list(WORK, globs).await {
        Err(guest::Error::Refused(why)) => Ok(Err(why)),
        listed => {
            let matchers =
                globs.iter().map(|glob| benchyard_agent::files::matcher(glob)).collect::<Result<Vec<_>, _>>()?;
            let asked_for = |entry: &Entry| {
                let matcher = entry.globs.first().and_then(|&index| matchers.get(index));
                matcher.is_some_and(|matcher| Path::new(&entry.path).ancestors().any(|above| matcher.is_match(above)))
            };
            Ok(Some(listed?)
                .filter(|entries| entries.iter().all(asked_for))
                .ok_or("the bench listed files that were not asked for".into()))
        }
    }
}
