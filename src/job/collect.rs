//! Brings result files, artifacts and attachments from a bench. Every name and size that the
//! guest reports is checked here.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use benchyard_agent::mask::Mask;
use benchyard_agent::protocol::Entry;
use futures_util::{StreamExt, TryStreamExt};
use quick_xml::escape::{escape, partial_escape};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;

use super::verdict::Results;
use super::{Order, WORK, inside};
use crate::guest::{self, Guest};
use crate::progress::plain;
use crate::results::{self, Test};
use crate::store::is_full_disk;
use crate::units::ByteSize;

const AT_ONCE: usize = 16;
const MAX_NOTES: usize = 20;
const MAX_ATTACHMENTS: usize = 5000;
/// Those that are looked for among the stored files.
const MAX_NAMED: usize = 50_000;
const MAX_TESTS: usize = 1_000_000;
const MAX_TEXT: usize = 256 << 20;
/// Where files go that only a result file names, so that a download replaces nothing unasked for.
const ATTACHMENTS: &str = "attachments/";

/// Reading a file takes several times its size in memory.
static PARSERS: Semaphore = Semaphore::const_new(2);

/// The stamp of each result file that was there before the command started.
pub type Stamps = HashMap<String, String>;

pub async fn stamps(guest: &Guest, globs: &[String]) -> Result<Stamps> {
    Ok(guest.list(WORK, globs).await?.into_iter().map(|entry| (entry.path, entry.stamp)).collect())
}

/// Gathers from each of a run's benches in turn.
pub struct Collector {
    root: PathBuf,
    /// The present bench's folder below `root`, with its slash.
    bench: String,
    limit: ByteSize,
    secrets: Vec<String>,
    taken: AtomicU64,
    /// Of the present bench.
    stored: BTreeSet<String>,
    report: results::Report,
    text: usize,
    /// The globs that something matches, on any bench.
    found_results: BTreeSet<usize>,
    found_artifacts: BTreeSet<usize>,
    /// A file from before the run, for each glob of results that matches one.
    old: HashMap<usize, String>,
    problems: Vec<String>,
    notes: Vec<String>,
}

impl Collector {
    pub fn new(root: PathBuf, limit: ByteSize, secrets: Vec<String>) -> Collector {
        Collector {
            root,
            bench: String::new(),
            limit,
            secrets,
            taken: 0.into(),
            stored: BTreeSet::new(),
            report: Default::default(),
            text: 0,
            found_results: BTreeSet::new(),
            found_artifacts: BTreeSet::new(),
            old: HashMap::new(),
            problems: Vec::new(),
            notes: Vec::new(),
        }
    }

    fn shown(&self, text: &str) -> String {
        plain(&Mask::text(&self.secrets, text))
    }

    fn note(&mut self, note: String) {
        match self.notes.len() {
            ..MAX_NOTES => self.notes.push(self.shown(&note)),
            MAX_NOTES => self.notes.push("further notes are left out".into()),
            _ => {}
        }
    }

    /// Fails only if the bench is lost. What can't be had is a note, or a problem of the results.
    /// A bench with a `name` gets a folder of its own.
    pub async fn collect(
        &mut self,
        guest: &Guest,
        name: Option<&str>,
        results: &[String],
        artifacts: &[String],
        stale: &Stamps,
    ) -> Result<()> {
        (self.bench, self.stored) = (name.map(|name| format!("{name}/")).unwrap_or_default(), BTreeSet::new());
        let listed = list(guest, results).await?.unwrap_or_else(|why| {
            self.problems.push(why);
            self.found_results.extend(0..results.len());
            Vec::new()
        });
        let (old, fresh): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|entry| stale.get(&entry.path) == Some(&entry.stamp));
        self.found_results.extend(fresh.iter().flat_map(|entry| &entry.globs));
        self.old.extend(old.iter().rev().flat_map(|entry| entry.globs.iter().map(|&glob| (glob, entry.path.clone()))));
        let failures = self.fetch_all(guest, &fresh, "").await?;
        self.problems.extend(failures);
        let (mut sources, mut all) = (Vec::new(), results::Report::default());
        for entry in fresh.iter().filter(|entry| self.stored.contains(&entry.path)) {
            let path = format!("{}{}", self.bench, entry.path);
            match parse(self.root.join(&path), self.secrets.clone()).await {
                Ok(report) => {
                    self.text += report.tests.iter().map(text_bytes).sum::<usize>();
                    if self.report.tests.len() + all.tests.len() + report.tests.len() > MAX_TESTS
                        || self.text > MAX_TEXT
                    {
                        let text = ByteSize(MAX_TEXT as u64);
                        let over = format!("the results are over a run's limit of {MAX_TESTS} tests or {text} of text");
                        if !self.problems.contains(&over) {
                            self.problems.push(over);
                        }
                        // The other files have yet to be masked.
                        continue;
                    }
                    sources.extend(std::iter::repeat_n(entry.path.as_str(), report.tests.len()));
                    all.merge(report);
                }
                Err(_) if self.problems.len() > MAX_NOTES + 1 => {}
                Err(error) => self.problems.push(format!("cannot read the result file {path}: {error:#}")),
            }
        }
        let artifacts = self.fetch_listed(guest, artifacts, "").await?;
        self.found_artifacts.extend(artifacts.iter().flat_map(|entry| &entry.globs));
        self.attach(guest, &mut all.tests, &sources).await?;
        self.report.merge(all);
        Ok(())
    }

    /// The tests so far, if all files could be read and tell of a complete run.
    pub fn whole_report(self) -> Option<Vec<Test>> {
        (self.problems.is_empty() && self.report.aborted.is_none()).then_some(self.report.tests)
    }

    /// The results, and the notes.
    pub fn finish(mut self, order: &Order) -> (Results, Vec<String>) {
        let mut problems = Vec::new();
        for (index, glob) in order.results.iter().enumerate() {
            match (self.found_results.contains(&index), self.old.remove(&index)) {
                (false, None) => problems.push(format!("no result file matches `{glob}` in {WORK}")),
                (false, Some(old)) => problems.push(format!(
                    "{old} was there before the command started, and this run wrote no file that matches `{glob}`"
                )),
                (true, Some(old)) => {
                    self.note(format!("result files from before this run are left out, such as {old}"))
                }
                (true, None) => {}
            }
        }
        for (index, glob) in order.artifacts.iter().enumerate() {
            if !self.found_artifacts.contains(&index) {
                self.note(format!("no artifact matches `{glob}`"));
            }
        }
        problems.append(&mut self.problems);
        let problem = problems.first().map(|problem| self.shown(problem));
        problems.into_iter().skip(1).for_each(|problem| self.note(problem));
        (
            Results { declared: !order.results.is_empty(), report: self.report, problem, ..Results::default() },
            self.notes,
        )
    }

    /// Replaces each test's attachments, as written, by the paths under which they are stored.
    /// `sources` has each test's result file.
    async fn attach(&mut self, guest: &Guest, tests: &mut [Test], sources: &[&str]) -> Result<()> {
        let mut left = MAX_NAMED;
        if tests.iter().map(|test| test.attachments.len()).sum::<usize>() > left {
            self.note(format!("the results name over {MAX_NAMED} attachments; the rest are left out"));
        }
        let mut wanted = BTreeSet::new();
        for (test, source) in tests.iter_mut().zip(sources) {
            test.attachments.truncate(left);
            left -= test.attachments.len();
            let paths = test.attachments.iter().flat_map(|written| candidates(written, source));
            wanted.extend(paths.filter(|path| !self.stored.contains(path)).take(MAX_ATTACHMENTS - wanted.len()));
        }
        let globs: Vec<_> = wanted.iter().map(|path| globset::escape(path)).collect();
        self.fetch_listed(guest, &globs, ATTACHMENTS).await?;
        for (test, source) in tests.iter_mut().zip(sources) {
            tokio::task::coop::consume_budget().await;
            for written in std::mem::take(&mut test.attachments) {
                let mut places =
                    candidates(&written, source).into_iter().flat_map(|path| [format!("{ATTACHMENTS}{path}"), path]);
                match places.find(|path| self.stored.contains(path)) {
                    Some(path) => test.attachments.push(format!("{}{path}", self.bench)),
                    None => self.note(format!(
                        "the attachment {written} was not collected: it is missing, or leaves the working folder {WORK}"
                    )),
                }
            }
        }
        Ok(())
    }

    async fn fetch_listed(&mut self, guest: &Guest, globs: &[String], prefix: &str) -> Result<Vec<Entry>> {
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
    async fn fetch_all(&mut self, guest: &Guest, entries: &[Entry], prefix: &str) -> Result<Vec<String>> {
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

    async fn fetch(&self, guest: &Guest, entry: &Entry, prefix: &str) -> Result<()> {
        let relative = inside(&entry.path).filter(|path| !entry.leads_out && path.file_name().is_some());
        let target = self
            .root
            .join(&self.bench)
            .join(prefix)
            .join(relative.with_context(|| format!("it leaves the working folder {WORK}"))?);
        let over = || format!("the run's files are over this server's limit of {} (`runs.max_artifacts`)", self.limit);
        ensure!(self.taken.load(Ordering::Relaxed).saturating_add(entry.size) <= self.limit.0, over());
        let opened = guest.read(&format!("{WORK}/{}", entry.path)).await;
        let misnamed =
            entry.path.contains(char::REPLACEMENT_CHARACTER) && matches!(opened, Err(guest::Error::Refused(_)));
        ensure!(!misnamed, "its name is not UTF-8; rename it, or pack it into an archive");
        let mut pieces = std::pin::pin!(opened?);
        std::fs::create_dir_all(target.parent().unwrap_or(&self.root))?;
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

async fn list(guest: &Guest, globs: &[String]) -> Result<Result<Vec<Entry>, String>> {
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

fn text_bytes(test: &Test) -> usize {
    let own = [&test.suite, &test.name, &test.message, &test.details].into_iter().chain(&test.attachments);
    let shared = test.source.iter().map(|source| source.len() / std::sync::Arc::strong_count(source));
    own.map(String::len).chain(shared).sum()
}

/// Reads a result file, then hides the secrets in it and in what was read.
async fn parse(file: PathBuf, secrets: Vec<String>) -> Result<results::Report> {
    let turn = PARSERS.acquire().await?;
    tokio::task::spawn_blocking(move || {
        let (_turn, report) = (turn, results::read(&file));
        if secrets.is_empty() {
            return report;
        }
        let escaped =
            secrets.iter().flat_map(|secret| [secret.clone(), escape(secret).into(), partial_escape(secret).into()]);
        let mut mask = Mask::new(&escaped.collect::<Vec<_>>());
        match file.metadata()?.len() <= results::MAX_FILE_BYTES {
            true => std::fs::write(&file, mask.push(&std::fs::read(&file)?, true))?,
            false => std::fs::remove_file(&file)?,
        }
        let mut report = report?;
        let texts = report
            .tests
            .iter_mut()
            .flat_map(|test| [&mut test.suite, &mut test.name, &mut test.message, &mut test.details]);
        for text in texts.chain(&mut report.aborted) {
            *text = String::from_utf8_lossy(&mask.push(text.as_bytes(), true)).into();
        }
        Ok(report)
    })
    .await?
}

/// Where an attachment may be: producers write paths from the result file's folder,
/// from the working folder, or from the root.
fn candidates(written: &str, result_file: &str) -> Vec<String> {
    let resolve = |base: &Path| {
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
    file.ancestors().skip(1).take_while(|folder| folder.starts_with(WORK)).filter_map(resolve).collect()
}

#[cfg(test)]
mod tests;
