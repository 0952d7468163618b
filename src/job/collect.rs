//! Brings result files, artifacts and attachments from a bench. Every name and size that the
//! guest reports is checked here.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use benchyard_agent::protocol::Entry;
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;

use super::verdict::Results;
use super::{Order, WORK, inside};
use crate::guest::{self, Guest};
use crate::progress::plain;
use crate::results::{self, Test};
use crate::units::ByteSize;

const AT_ONCE: usize = 16;
const MAX_NOTES: usize = 20;
const MAX_ATTACHMENTS: usize = 5000;

/// The stamp of each result file that was there before the command started.
pub type Stamps = HashMap<String, String>;

pub struct Collector<'a> {
    guest: &'a Guest,
    folder: PathBuf,
    limit: ByteSize,
    taken: AtomicU64,
    stored: BTreeSet<String>,
    pub notes: Vec<String>,
}

impl<'a> Collector<'a> {
    pub fn new(guest: &'a Guest, folder: PathBuf, limit: ByteSize) -> Collector<'a> {
        Collector { guest, folder, limit, taken: 0.into(), stored: BTreeSet::new(), notes: Vec::new() }
    }

    fn note(&mut self, note: String) {
        match self.notes.len() {
            ..MAX_NOTES => self.notes.push(plain(&note)),
            MAX_NOTES => self.notes.push("further notes are left out".into()),
            _ => {}
        }
    }

    /// Fails only if the bench is lost. What can't be had is a note, or a problem of the results.
    pub async fn collect(&mut self, order: &Order, stale: &Stamps) -> Result<Results> {
        let mut results = Results { declared: !order.results.is_empty(), ..Results::default() };
        let mut problems = Vec::new();
        let listed = self.list(&order.results).await?.unwrap_or_else(|why| {
            problems.push(why);
            Vec::new()
        });
        let (old, fresh): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|entry| stale.get(&entry.path) == Some(&entry.stamp));
        for (index, glob) in order.results.iter().enumerate() {
            let matches = |entry: &&Entry| entry.globs.contains(&index);
            match (fresh.iter().find(matches), old.iter().find(matches)) {
                (None, None) => problems.push(format!("no result file matches `{glob}` in {WORK}")),
                (None, Some(old)) => problems.push(format!(
                    "{} was there before the command started, and this run wrote no file that matches `{glob}`",
                    old.path
                )),
                (Some(_), Some(old)) => {
                    self.note(format!("result files from before this run are left out, such as {}", old.path))
                }
                (Some(_), None) => {}
            }
        }
        problems.extend(self.fetch_all(&fresh).await?);
        let mut attachments = Vec::new();
        for entry in fresh.iter().filter(|entry| self.stored.contains(&entry.path)) {
            match parse(self.folder.join(&entry.path)).await {
                Ok(report) => {
                    attachments.extend(report.tests.iter().map(|test| candidates(test, &entry.path)));
                    results.report.merge(report);
                }
                Err(error) => problems.push(format!("cannot read the result file {}: {error:#}", entry.path)),
            }
        }

        let artifacts = self.fetch_listed(&order.artifacts).await?;
        for (index, glob) in order.artifacts.iter().enumerate() {
            if !artifacts.iter().any(|entry| entry.globs.contains(&index)) {
                self.note(format!("no artifact matches `{glob}`"));
            }
        }
        self.attach(&mut results.report.tests, attachments).await?;
        results.problem = problems.first().map(|problem| plain(problem));
        problems.into_iter().skip(1).for_each(|problem| self.note(problem));
        Ok(results)
    }

    /// Replaces each test's attachments, as written, by the paths under which they are stored.
    async fn attach(&mut self, tests: &mut [Test], candidates: Vec<Vec<Vec<String>>>) -> Result<()> {
        let wanted: BTreeSet<_> =
            candidates.iter().flatten().flatten().filter(|path| !self.stored.contains(*path)).collect();
        let globs: Vec<_> = wanted.into_iter().take(MAX_ATTACHMENTS).map(|path| globset::escape(path)).collect();
        self.fetch_listed(&globs).await?;
        for (test, candidates) in tests.iter_mut().zip(candidates) {
            for (written, candidates) in std::mem::take(&mut test.attachments).into_iter().zip(candidates) {
                match candidates.into_iter().find(|path| self.stored.contains(path)) {
                    Some(path) => test.attachments.push(path),
                    None => self.note(format!(
                        "the attachment {written} was not collected: it is missing, or leaves the working folder {WORK}"
                    )),
                }
            }
        }
        Ok(())
    }

    async fn list(&self, globs: &[String]) -> Result<Result<Vec<Entry>, String>> {
        match self.guest.list(WORK, globs).await {
            Err(guest::Error::Refused(why)) => Ok(Err(why)),
            listed => Ok(Ok(listed?)),
        }
    }

    async fn fetch_listed(&mut self, globs: &[String]) -> Result<Vec<Entry>> {
        let (entries, failures) = match self.list(globs).await? {
            Ok(entries) => {
                let failures = self.fetch_all(&entries).await?;
                (entries, failures)
            }
            Err(why) => (Vec::new(), vec![why]),
        };
        failures.into_iter().for_each(|failure| self.note(failure));
        Ok(entries)
    }

    /// Returns why each file that it couldn't store was left out.
    async fn fetch_all(&mut self, entries: &[Entry]) -> Result<Vec<String>> {
        let fetches: Vec<_> = entries
            .iter()
            .filter(|entry| !self.stored.contains(&entry.path))
            .map(|entry| async { (&entry.path, self.fetch(entry).await) })
            .collect();
        let outcomes: Vec<_> = futures_util::stream::iter(fetches).buffered(AT_ONCE).collect().await;
        let mut failures = Vec::new();
        for (path, outcome) in outcomes {
            match outcome {
                Ok(()) => _ = self.stored.insert(path.clone()),
                Err(error) if matches!(error.downcast_ref(), Some(guest::Error::Lost)) || is_full_disk(&error) => {
                    return Err(error);
                }
                Err(error) => failures.push(format!("{path} was not collected: {error:#}")),
            }
        }
        Ok(failures)
    }

    async fn fetch(&self, entry: &Entry) -> Result<()> {
        let relative = inside(&entry.path).filter(|path| !entry.leads_out && path.file_name().is_some());
        let target = self.folder.join(relative.with_context(|| format!("it leaves the working folder {WORK}"))?);
        let over = || format!("the run's files are over this server's limit of {} (`runs.max_artifacts`)", self.limit);
        ensure!(self.taken.load(Ordering::Relaxed).saturating_add(entry.size) <= self.limit.0, over());
        let mut pieces = std::pin::pin!(self.guest.read(&format!("{WORK}/{}", entry.path)).await?);
        std::fs::create_dir_all(target.parent().unwrap_or(&self.folder))?;
        let copy = async {
            let mut file = tokio::io::BufWriter::with_capacity(
                entry.size.min(1 << 20) as usize,
                tokio::fs::File::create(&target).await?,
            );
            while let Some(piece) = pieces.try_next().await? {
                // The size that the guest listed is only its word.
                ensure!(
                    self.taken.fetch_add(piece.len() as u64, Ordering::Relaxed) + piece.len() as u64 <= self.limit.0,
                    over()
                );
                file.write_all(&piece).await?;
            }
            Ok(file.flush().await?)
        };
        copy.await.inspect_err(|_| _ = std::fs::remove_file(&target))
    }
}

/// Our own fault, so never a mere note.
fn is_full_disk(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| matches!(error.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem))
}

async fn parse(file: PathBuf) -> Result<results::Report> {
    tokio::task::spawn_blocking(move || results::read(&file)).await?
}

/// For each attachment, where it may be: producers write paths from the result file's folder,
/// from the working folder, or from the root.
fn candidates(test: &Test, result_file: &str) -> Vec<Vec<String>> {
    let resolve = |base: &Path, written: &str| {
        let mut path = PathBuf::new();
        for part in base.join(written).components() {
            match part {
                std::path::Component::ParentDir => _ = path.pop(),
                part => path.push(part),
            }
        }
        Some(path.strip_prefix(WORK).ok()?.to_str()?.to_owned()).filter(|path| !path.is_empty())
    };
    let file = Path::new(WORK).join(result_file);
    let bases = || file.ancestors().skip(1).take_while(|folder| folder.starts_with(WORK));
    test.attachments.iter().map(|written| bases().filter_map(|base| resolve(base, written)).collect()).collect()
}
