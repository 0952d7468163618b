//! One repository. A look either gives a whole, checked state of it, or fails and changes nothing.

use std::collections::{BTreeSet, HashMap};
use std::io::BufRead;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempPath;
use tokio::sync::{Mutex, Semaphore};

use super::apt::Release;
use super::host::{Host, MID_PUBLISH};
use super::limits::{INDEX, MATCHES};
use super::listed::{Checksum, Listed, Package, sha256};
use super::{Format, Layout, Source, apt, rpm, signature, unpack};
use crate::moment::Moment;

/// Indexes are read one at a time, so that the memory for unpacking is needed only once.
static READING: Semaphore = Semaphore::const_new(1);

pub struct Repository {
    pub source: Source,
    pub host: Host,
    /// Where downloads go.
    pub scratch: PathBuf,
    /// Held during a look, so that those who ask together share one download.
    last: Mutex<Option<Arc<State>>>,
}

pub struct State {
    /// The checksum of the top file's text.
    top: String,
    valid_until: Option<Moment>,
    pub indexes: Vec<Arc<Index>>,
}

/// As it was published, compressed or not. The file goes with the last state that has it.
pub struct Index {
    pub name: String,
    pub checksum: Checksum,
    pub file: TempPath,
    read: parking_lot::Mutex<Read>,
}

/// What readings of an index have given, so that none is repeated.
#[derive(Default)]
struct Read {
    packages: HashMap<String, Vec<Package>>,
    /// The names that the last reading failed for, and why.
    failure: Option<(BTreeSet<String>, String)>,
}

impl Repository {
    pub fn new(source: Source, host: Host, scratch: PathBuf) -> Repository {
        Repository { source, host, scratch, last: Mutex::default() }
    }

    pub async fn last_state(&self) -> Option<Arc<State>> {
        self.last.lock().await.clone()
    }

    /// Fetches the top file, and an index only if its checksum is new.
    pub async fn look(&self) -> Result<Arc<State>> {
        let mut last = self.last.lock().await;
        let state = match (self.top_file().await?, &self.source.layout) {
            (Some((name, text)), _) => match last.as_ref().filter(|last| last.top == sha256(&text)) {
                Some(same) => same.clone(),
                None => Arc::new(self.state(&name, &text, last.as_deref()).await?),
            },
            (None, Layout::Apt { folder, component: None }) if self.host.access.key.is_none() => {
                let state = self.state_without_release(folder).await?;
                last.clone().filter(|last| last.top == state.top).unwrap_or(state.into())
            }
            (None, Layout::Apt { folder, .. }) => {
                bail!(
                    "{}/ has neither InRelease nor Release; check the job's `apt` and `suite`",
                    self.host.url(folder)?
                )
            }
            (None, Layout::Rpm) => bail!("{} has no repodata/repomd.xml; check the job's `rpm`", self.source.url),
        };
        if let Some(end) = state.valid_until.filter(|end| *end < Moment::now()) {
            bail!("its Release file was valid only until {end}; the repository must be published anew");
        }
        Ok(last.insert(state).clone())
    }

    /// Its path and its text, signed by the settings' key if they name one.
    async fn top_file(&self) -> Result<Option<(String, Vec<u8>)>> {
        let places = match &self.source.layout {
            Layout::Apt { folder, .. } => {
                vec![(format!("{folder}InRelease"), None), (format!("{folder}Release"), Some(".gpg"))]
            }
            Layout::Rpm => vec![("repodata/repomd.xml".into(), Some(".asc"))],
        };
        for (path, detached) in places {
            let Some(file) = self.host.top_file(&path).await? else { continue };
            let text = async {
                match (&self.host.access.key, detached) {
                    (None, _) => signature::clear_text(&file),
                    (Some(key), None) => signature::verify(key, &file, None).await,
                    (Some(key), Some(suffix)) => {
                        let signature = self.host.top_file(&format!("{path}{suffix}")).await?;
                        let missing = || format!("the settings name a `key`, but there is no {path}{suffix}");
                        signature::verify(key, &file, Some(&signature.with_context(missing)?)).await
                    }
                }
            };
            let text = text.await.with_context(|| format!("cannot trust {path}"))?;
            return Ok(Some((path, text)));
        }
        Ok(None)
    }

    async fn state(&self, name: &str, text: &[u8], last: Option<&State>) -> Result<State> {
        let listing = match &self.source.layout {
            Layout::Apt { folder, component } => Release::parse(text).and_then(|release| {
                Ok((release.indexes(folder, component.as_deref(), &self.source.arch)?, release.valid_until))
            }),
            Layout::Rpm => rpm::primary(text).map(|file| (vec![vec![(file.path.clone(), file)]], None)),
        };
        let (listed, valid_until) = listing.with_context(|| format!("cannot read {name}"))?;
        let mut indexes = Vec::new();
        for places in listed {
            let is_listed = |index: &&Arc<Index>| places.iter().any(|(_, file)| file.checksum == index.checksum);
            indexes.push(match last.and_then(|last| last.indexes.iter().find(is_listed)) {
                Some(same) => same.clone(),
                None => Arc::new(self.index(&places).await?),
            });
        }
        Ok(State { top: sha256(text), valid_until, indexes })
    }

    /// A `Release` file may list forms of an index that are not published.
    async fn index(&self, places: &[(String, Listed)]) -> Result<Index> {
        for (name, listed) in places {
            if let Some((file, _)) = self.host.download(&listed.path, Some(listed), INDEX, &self.scratch).await? {
                return Ok(Index {
                    name: name.clone(),
                    checksum: listed.checksum.clone(),
                    file,
                    read: Default::default(),
                });
            }
        }
        bail!("{} is listed, but not there; {MID_PUBLISH}", self.host.url(&places[0].0)?)
    }

    /// A flat repository may be just an index, which then has to be fetched at each look.
    async fn state_without_release(&self, folder: &str) -> Result<State> {
        for suffix in unpack::SUFFIXES {
            let name = format!("{folder}Packages{suffix}");
            if let Some((file, top)) = self.host.download(&name, None, INDEX, &self.scratch).await? {
                let index = Index { name, checksum: Checksum::parse("sha256", &top)?, file, read: Default::default() };
                return Ok(State { top, valid_until: None, indexes: vec![index.into()] });
            }
        }
        bail!(
            "there is no InRelease, Release or Packages in {}; check the job's `apt` and `suite`",
            self.host.url(folder)?
        )
    }
}

impl State {
    /// All entries with these names, of any architecture.
    pub async fn find(&self, format: Format, names: BTreeSet<String>) -> Result<Vec<Package>> {
        let (turn, indexes) = (READING.acquire().await?, self.indexes.clone());
        let find = move || {
            let _turn = turn;
            Ok(indexes.iter().map(|index| index.find(format, &names)).collect::<Result<Vec<_>>>()?.concat())
        };
        tokio::task::spawn_blocking(find).await?
    }
}

impl Index {
    fn find(&self, format: Format, names: &BTreeSet<String>) -> Result<Vec<Package>> {
        let mut read = self.read.lock();
        let unread: BTreeSet<_> = names.iter().filter(|name| !read.packages.contains_key(*name)).cloned().collect();
        if let Some((_, why)) = read.failure.as_ref().filter(|(names, _)| *names == unread) {
            bail!("{why}");
        }
        if !unread.is_empty() {
            let found = self.parse(format, &unread).with_context(|| format!("the index {:?} is malformed", self.name));
            let found = found.inspect_err(|error| read.failure = Some((unread.clone(), format!("{error:#}"))))?;
            read.packages.extend(unread.into_iter().map(|name| (name, Vec::new())));
            found.into_iter().for_each(|package| read.packages.entry(package.name.clone()).or_default().push(package));
        }
        Ok(names.iter().flat_map(|name| read.packages[name].clone()).collect())
    }

    fn parse(&self, format: Format, names: &BTreeSet<String>) -> Result<Vec<Package>> {
        let (wanted, mut packages) = (|name: &str| names.contains(name), Vec::new());
        let mut found = |package| {
            ensure!(packages.len() < MATCHES, "the wanted packages have over {MATCHES} entries");
            packages.push(package);
            Ok(())
        };
        let parse = |text: &mut dyn BufRead| match format {
            Format::Apt => apt::packages(text, &wanted, &mut found),
            Format::Rpm => rpm::packages(text, &wanted, &mut found),
        };
        unpack::read(&self.file, &self.name, parse)?;
        Ok(packages)
    }
}
