//! Exchanges on their way into a folder of cases.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::decode::Raw;
use super::folder::{CaseFile, files_in};
use super::sieve::Sieve;
use super::{Protos, Redactor, gor, har};

const MAX_HOSTS: usize = 20;
/// How often one reason for skipping is told with its place. After that it is counted.
const TOLD: u64 = 10;
const MAX_REASONS: usize = 100;

/// Takes each exchange, or why it can't be had, with its place in its file.
pub type Sink<'a> = dyn FnMut(&dyn Display, Result<Raw>) + 'a;

#[derive(Clone, Default, Serialize)]
pub struct Totals {
    pub exchanges: u64,
    /// By their reasons.
    pub skipped: BTreeMap<String, u64>,
    /// Those that `--host` has left out.
    pub of_other_hosts: u64,
    pub hosts: BTreeSet<String>,
    pub endpoints: usize,
    pub cases: usize,
    /// The files that were left as somebody had edited them. Each has its new cases in `NAME.new`.
    pub edited: Vec<PathBuf>,
}

pub struct Recording {
    folder: PathBuf,
    overwrite: bool,
    hosts: Vec<String>,
    protos: Protos,
    redactor: Redactor,
    tell: fn(String),
    sieve: Sieve,
    /// The files whose cases are in the sieve.
    taken: BTreeSet<PathBuf>,
    totals: Totals,
}

fn beside(edited: &Path) -> PathBuf {
    edited.with_added_extension("new")
}

impl Recording {
    /// Goes on from the cases that the folder has. `tell` hears of what is skipped.
    pub fn open(
        folder: &Path,
        overwrite: bool,
        hosts: Vec<String>,
        protos: Protos,
        redactor: Redactor,
        tell: fn(String),
    ) -> Result<Recording> {
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        let (mut sieve, mut files) = (Sieve::default(), Vec::new());
        for path in files_in(folder)? {
            let as_recorded =
                |path: PathBuf| Some((CaseFile::read(&path).ok().filter(CaseFile::is_as_recorded)?, path));
            files.extend(as_recorded(path.clone()).or_else(|| as_recorded(beside(&path))));
        }
        files.iter().for_each(|(file, _)| sieve.templates.recall(&file.endpoint));
        let taken = files.iter().map(|(_, path)| path.clone()).collect();
        for mut case in files.into_iter().flat_map(|(file, _)| file.cases) {
            // `--remove` may have come since.
            redactor.case(&mut case, Vec::new());
            sieve.restore(case)?;
        }
        Ok(Recording {
            folder: folder.into(),
            overwrite,
            hosts,
            protos,
            redactor,
            tell,
            sieve,
            taken,
            totals: Totals::default(),
        })
    }

    fn sift(&mut self, raw: Raw) -> Result<()> {
        let host = raw.url.host_str().unwrap_or_default();
        if self.totals.hosts.len() < MAX_HOSTS {
            self.totals.hosts.insert(host.into());
        }
        if !self.hosts.is_empty() && !self.hosts.iter().any(|wanted| wanted.eq_ignore_ascii_case(host)) {
            self.totals.of_other_hosts += 1;
            return Ok(());
        }
        let known = [&raw.request, &raw.response].map(|side| self.redactor.in_headers(&side.headers)).concat();
        let mut case = raw.decode(&self.protos)?;
        self.redactor.case(&mut case, known);
        self.sieve.add(case)
    }

    pub(super) fn add(&mut self, place: &dyn Display, raw: Result<Raw>) {
        self.totals.exchanges += 1;
        let Err(error) = raw.and_then(|raw| self.sift(raw)) else { return };
        let (why, skipped) = (format!("{:.300}", format!("{error:#}")), &mut self.totals.skipped);
        let reason = if skipped.len() < MAX_REASONS || skipped.contains_key(&why) { &why } else { "other reasons" };
        if *skipped.entry(reason.into()).and_modify(|count| *count += 1).or_insert(1) <= TOLD {
            (self.tell)(format!("skipped {place}: {why}"));
        }
    }

    /// HTTP archives and GoReplay's files, which may be compressed.
    pub fn import(&mut self, files: &[PathBuf]) -> Result<()> {
        let mut pairs = gor::Pairs::default();
        for file in files {
            let sink: &mut Sink<'_> = &mut |place, raw| self.add(&format_args!("{}, {place}", file.display()), raw);
            let mut read = || {
                let mut from =
                    BufReader::with_capacity(1 << 16, niffler::get_reader(Box::new(fs::File::open(file)?))?.0);
                if from.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
                    from.consume(3);
                }
                match from.fill_buf()?.trim_ascii_start() {
                    [b'{', ..] => har::read(from, sink),
                    [b'1'..=b'3', b' ', ..] => pairs.read(from, sink),
                    [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("it is UTF-16; save it as UTF-8"),
                    _ => bail!("it is neither an HTTP archive nor a file of GoReplay's"),
                }
            };
            read().with_context(|| format!("cannot import {}, so nothing was written", file.display()))?;
        }
        pairs.give_up(0, &mut |place, raw| self.add(place, raw));
        Ok(())
    }

    pub fn save(&mut self) -> Result<Totals> {
        let (mut totals, mut written) = (self.totals.clone(), BTreeSet::new());
        for (endpoint, cases) in self.sieve.cases() {
            (totals.endpoints, totals.cases) = (totals.endpoints + 1, totals.cases + cases.len());
            let file = CaseFile::new(endpoint, cases)?;
            let mut path = self.folder.join(file.name());
            // Looked at now, as somebody may edit during a recording.
            while !self.overwrite && is_edited(&path) {
                path = beside(totals.edited.push_mut(path));
            }
            file.write(&path)?;
            written.insert(path);
        }
        // Their cases have moved to another file.
        for moved in self.taken.difference(&written).filter(|path| path.exists() && !is_edited(path)) {
            fs::remove_file(moved).with_context(|| format!("cannot remove {}", moved.display()))?;
        }
        self.taken = written;
        Ok(totals)
    }
}

fn is_edited(path: &Path) -> bool {
    path.exists() && !CaseFile::read(path).is_ok_and(|file| file.is_as_recorded())
}
