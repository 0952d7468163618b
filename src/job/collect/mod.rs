//! Brings result files, artifacts and attachments from a bench.

mod fetch;
mod parse;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use benchyard_agent::mask::Mask;

use super::verdict::Results;
use super::{Order, WORK};
use crate::guest::Guest;
use crate::progress::plain;
use crate::results::{self, Test};
use crate::store::is_full_disk;
use crate::units::ByteSize;
use fetch::list;
use parse::parse;

const MAX_NOTES: usize = 20;
const MAX_ATTACHMENTS: usize = 5000;
/// Those that are looked for among the stored files.
const MAX_NAMED: usize = 50_000;
const MAX_TESTS: usize = 1_000_000;
const MAX_TEXT: usize = 256 << 20;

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
    /// Of `limit`, also by the files that are on their way.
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

    /// Fails only if the bench is lost or our disk is full. What can't be had is a note, or a problem of the results.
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
                Err(error) if is_full_disk(&error) => return Err(error),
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

    /// One that no artifact is in, so that none is overwritten.
    fn folder_for_attachments(&self) -> String {
        let mut name = "attachments".to_owned();
        while self.stored.iter().any(|path| Path::new(path).starts_with(&name)) {
            name.push('_');
        }
        name + "/"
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
        let folder = self.folder_for_attachments();
        self.fetch_listed(guest, &globs, &folder).await?;
        for (test, source) in tests.iter_mut().zip(sources) {
            tokio::task::coop::consume_budget().await;
            for written in std::mem::take(&mut test.attachments) {
                let mut places =
                    candidates(&written, source).into_iter().flat_map(|path| [format!("{folder}{path}"), path]);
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
}

fn text_bytes(test: &Test) -> usize {
    let own = [&test.suite, &test.name, &test.message, &test.details].into_iter().chain(&test.attachments);
    let shared = test.source.iter().map(|source| source.len() / std::sync::Arc::strong_count(source));
    own.map(String::len).chain(shared).sum()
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
