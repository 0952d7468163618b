//! The server's copy of a repository that jobs use. It is made when a commit is first needed.
//!
//! Each URL has its own, and another for what forks ask for, so that knowing a private commit's id
//! lets nobody read it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use git2::{Oid, Repository};
use sha2::{Digest, Sha256};

use super::changes::{BRANCHES, Kind, TAGS};
use super::listing::{Listing, peeled};
use crate::job::for_good;
use crate::lab::{Address, Bare, Hosts, Ref, Remote};
use crate::pool::Refusal;
use crate::settings::Settings;

/// In the data folder.
pub const FOLDER: &str = "commits";
const FETCHED: &str = "refs/fetched/";

#[derive(Clone)]
pub struct RepoCopy {
    pub address: Address,
    bare: Bare,
}

pub fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}

pub fn place(data: &Path, address: &Address) -> PathBuf {
    data.join(FOLDER).join(format!("{}.git", digest(&address.identity())))
}

/// These refs tell the host what it need not send next time.
fn remember(repository: &Repository, name: &str, commit: Oid) -> Result<()> {
    Ok(repository.reference(&format!("{FETCHED}{}", digest(name)), commit, true, "fetched").map(drop)?)
}

impl RepoCopy {
    pub fn open(settings: &Settings, address: &Address) -> Result<RepoCopy> {
        let (dir, remote) = (place(&settings.data, address), settings.git.remote(address).map_err(for_good)?);
        Ok(RepoCopy { address: address.clone(), bare: Bare { dir, remote } })
    }

    /// Holds only what the host gives to someone without a login.
    pub fn public(settings: &Settings, address: &Address) -> Result<RepoCopy> {
        ensure!(!address.is_ssh() && !address.is_local(), "a fork gets only public submodules; use an HTTPS URL");
        let Bare { dir, remote } = RepoCopy::open(settings, address)?.bare;
        let remote = Remote { ca: remote.ca, proxy: remote.proxy, ..address.plain_remote() };
        Ok(RepoCopy { address: address.clone(), bare: Bare { dir: dir.with_extension("public.git"), remote } })
    }

    pub fn remote(&self) -> &Remote {
        &self.bare.remote
    }

    /// All other methods block.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&RepoCopy) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let copy = self.clone();
        tokio::task::spawn_blocking(move || work(&copy)).await?
    }

    pub fn read<T>(&self, work: impl FnOnce(&Repository) -> Result<T>) -> Result<T> {
        self.bare.read(work)
    }

    /// Dates the last use, for retention. A copy that isn't made yet needs no date.
    fn touch(&self) {
        _ = File::open(&self.bare.dir).and_then(|dir| dir.set_modified(SystemTime::now()));
    }

    /// Returns all that the remote listed.
    fn download(&self, choose: impl FnOnce(&[Ref]) -> Vec<Ref>) -> Result<Listing> {
        self.touch();
        // Written after all else, so that a crash leaves no half of a copy in use.
        let made = self.bare.dir.join("benchyard-made");
        if !made.exists() {
            self.bare.create()?;
            std::fs::write(made, "")?;
        }
        self.bare.signed_in(|repository| {
            let mut listing = Listing::new();
            let chosen = self.bare.download(repository, |refs| {
                listing = peeled(refs);
                Ok(choose(refs))
            })?;
            for (name, _) in chosen {
                if let Some(&id) = listing.get(&name).filter(|id| repository.find_commit(**id).is_ok()) {
                    remember(repository, &name, id)?;
                }
            }
            Ok(listing)
        })
    }

    pub fn list(&self) -> Result<Listing> {
        self.download(|_| Vec::new())
    }

    /// Fetches those of these refs that exist, and says where all refs were at that moment.
    pub fn fetch(&self, names: &BTreeSet<String>) -> Result<Listing> {
        self.download(|refs| refs.iter().filter(|(name, _)| names.contains(name)).cloned().collect())
    }

    pub fn missing(&self, commits: Vec<Oid>) -> Result<Vec<Oid>> {
        let commits = BTreeSet::from_iter(commits).into_iter();
        self.read(|repository| Ok(commits.filter(|id| repository.find_commit(*id).is_err()).collect()))
    }

    /// The tips that were fetched, and then the commits below them. A sorted walk would read the whole history.
    pub fn newest(&self, most: usize) -> Result<Vec<Oid>> {
        self.read(|repository| {
            let tips = repository.references_glob(&format!("{FETCHED}*"))?.filter_map(|tip| tip.ok()?.target());
            let mut commits = Vec::from_iter(tips.collect::<BTreeSet<_>>());
            let mut next = 0;
            while let Some(&id) = commits.get(next).filter(|_| commits.len() < most) {
                let parents =
                    repository.find_commit(id)?.parent_ids().filter(|id| !commits.contains(id)).collect::<Vec<_>>();
                commits.extend(parents);
                next += 1;
            }
            Ok(commits)
        })
    }

    /// Stores a pack, which must bring whichever of these refs' commits are missing.
    pub fn add(&self, pack: &[u8], refs: &[Ref]) -> Result<()> {
        self.touch();
        self.bare.signed_in(|repository| {
            if !pack.is_empty() {
                let objects = repository.odb()?;
                let mut writer = objects.packwriter()?;
                writer.write_all(pack)?;
                writer.commit()?;
            }
            refs.iter().try_for_each(|(name, id)| remember(repository, name, *id))
        })
    }

    /// Fetches a commit unless it is here.
    pub fn need(&self, id: Oid) -> Result<()> {
        self.touch();
        let is_here = || self.read(|repository| Ok(repository.find_commit(id).map(drop)?));
        if is_here().is_err() {
            self.download(|refs| Bare::holders(id, refs))?;
            ensure!(is_here().is_ok(), Refusal::Invalid(format!("no branch or tag has commit {id}; push it")));
        }
        Ok(())
    }

    pub fn is_commit(&self, id: Oid) -> Result<bool> {
        self.read(|repository| Ok(repository.find_object(id, None)?.as_commit().is_some()))
    }

    /// Fetches what `HEAD`, a branch, a tag or a commit's id stands for, and gives its whole name.
    /// It is never a commit that only a request has: that may be a fork's, which needs approval.
    pub fn resolve(&self, reference: &str) -> Result<(String, Oid)> {
        let is_own = |name: &str| name == "HEAD" || matches!(Kind::of(name), Some(Kind::Branch | Kind::Tag));
        let names = [BRANCHES, TAGS, ""].map(|start| format!("{start}{reference}"));
        let is_id = (7..=40).contains(&reference.len()) && reference.bytes().all(|digit| digit.is_ascii_hexdigit());
        let is_wanted = |name: &String| is_own(name) && !name.ends_with('}') && (is_id || names.contains(name));
        let mut listing = self.download(|refs| refs.iter().filter(|(name, _)| is_wanted(name)).cloned().collect())?;
        listing.retain(|name, _| is_own(name));
        // A branch that is named like a commit must not stand in for it.
        let named =
            names.iter().find_map(|name| listing.get_key_value(name)).filter(|_| !is_id || reference.len() < 40);
        if let Some((name, id)) = named {
            return Ok((name.clone(), *id));
        }
        let held = |repository: &Repository| {
            let id = repository.find_commit_by_prefix(reference).ok()?.id();
            let holds = |tip: &Oid| *tip == id || repository.graph_descendant_of(*tip, id).unwrap_or(false);
            listing.values().any(holds).then(|| (id.to_string(), id))
        };
        let found = self.read(|repository| Ok(is_id.then(|| held(repository)).flatten()))?;
        Ok(found.ok_or_else(|| Refusal::Invalid("it is no branch, no tag and no commit of one; push it".into()))?)
    }

    pub fn log(&self, (old, new): (Oid, Oid), few: usize) -> Result<(Vec<String>, usize)> {
        self.read(|repository| {
            let mut walk = repository.revwalk()?;
            walk.push(new).and(walk.hide(old))?;
            let ids = walk.collect::<Result<Vec<_>, _>>()?;
            let words = |id: &Oid| {
                let commit = repository.find_commit(*id)?;
                let subject = String::from_utf8_lossy(commit.summary_bytes().unwrap_or_default());
                let author = String::from_utf8_lossy(commit.author().name_bytes()).into_owned();
                Ok(format!("{:.12} {subject:.200} ({author:.100})", id.to_string()))
            };
            Ok((ids.iter().take(few).map(words).collect::<Result<_>>()?, ids.len()))
        })
    }

    /// The paths that differ between two commits; `None` if the first isn't here to tell.
    pub fn changed_paths(&self, since: Since, new: Oid) -> Result<Option<Vec<String>>> {
        self.read(|repository| {
            let old = match since {
                Since::Commit(old) => Ok(old),
                Since::PartingFrom(branch) => repository.merge_base(branch, new),
            };
            let Ok(old) = old.and_then(|old| repository.find_commit(old)?.tree()) else { return Ok(None) };
            let diff = repository.diff_tree_to_tree(Some(&old), Some(&repository.find_commit(new)?.tree()?), None)?;
            let paths = diff.deltas().filter_map(|delta| Some(delta.new_file().path()?.to_string_lossy().into()));
            Ok(Some(paths.collect()))
        })
    }
}

#[derive(Clone, Copy)]
pub enum Since {
    Commit(Oid),
    /// The last commit that is also in this one's history.
    PartingFrom(Oid),
}
