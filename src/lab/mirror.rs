//! The server's own copy of the lab's repository. All of it blocks.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use git2::{Oid, Reference, Repository};
use sha2::{Digest, Sha256};

use super::address::NoHosts;
use super::bare::{Bare, Ref};
use super::repositories::{Fetching, Repositories};
use super::source::Commit;
use super::{Catalog, Hosts, Remote, libgit};
use crate::yaml;

const BRANCHES: &str = "refs/heads/";
/// The folder, inside the copy, for the repositories that recipes come from.
const RECIPES: &str = "recipes";

pub struct Resolved {
    pub commit: String,
    /// Whether the lab's own branch holds it.
    pub merged: bool,
}

#[derive(Clone)]
pub struct Mirror {
    pub(super) bare: Bare,
    repositories: Arc<Repositories>,
    /// Holds the last fetched commit. Each URL and branch has its own, so that a server that is
    /// pointed at another lab never serves the former one.
    reference: String,
}

impl Mirror {
    /// Opens or creates a bare repository in `dir`, without contacting the remote.
    pub fn open(dir: &Path, remote: Remote) -> Result<Self> {
        let branch = &remote.branch;
        ensure!(
            !branch.contains('\0') && Reference::is_valid_name(&format!("refs/heads/{branch}")),
            "`{branch}` can't be a branch's name; set `branch` to one such as `main`"
        );
        let origin = Sha256::digest(format!("{}\n{branch}", remote.shown_url()));
        let bare = Bare { dir: std::path::absolute(dir)?, remote };
        bare.create()?;
        Ok(Self {
            repositories: Repositories::new(bare.dir.join(RECIPES), NoHosts),
            reference: format!("refs/fetched/{}", hex::encode(&origin[..8])),
            bare,
        })
    }

    /// Reaches the repositories that recipes come from as `hosts` says, and never with the lab's login.
    pub fn with_hosts(self, hosts: impl Hosts + 'static) -> Self {
        Self { repositories: Repositories::new(self.bare.dir.join(RECIPES), hosts), ..self }
    }

    /// Fetches the branch and returns its commit. If that is here already, only refs are listed.
    pub fn fetch(&self) -> Result<String> {
        let head = self.bare.signed_in(|repository| self.update(repository));
        Ok(head.with_context(|| format!("can't fetch {:?}", self.bare.remote))?.to_string())
    }

    /// Fetches the commit that a branch, a tag, a whole ref's name or a commit's id stands for.
    pub fn resolve(&self, reference: &str) -> Result<Resolved> {
        let resolve = |repository: &Repository| {
            let is_id = reference.len() >= 7 && reference.bytes().all(|digit| digit.is_ascii_hexdigit());
            let by_id = || repository.find_commit_by_prefix(reference).ok().filter(|_| is_id);
            let named = self.bare.download(repository, |refs| {
                let names = ["refs/heads/", "refs/tags/", ""].map(|start| format!("{start}{reference}"));
                match names.iter().find_map(|wanted| refs.iter().find(|(name, _)| name == wanted)) {
                    Some(found) => Ok(vec![found.clone()]),
                    None if by_id().is_some() => Ok(Vec::new()),
                    None if is_id => Ok(refs.iter().filter(|(name, _)| name.starts_with(BRANCHES)).cloned().collect()),
                    None => bail!(missing_branch(reference, refs, "push it first")),
                }
            })?;
            let commit = match (by_id(), &named[..]) {
                (Some(commit), _) => commit.id(),
                (None, [(name, id)]) if name.ends_with(reference) => {
                    repository.find_object(*id, None)?.peel_to_commit()?.id()
                }
                _ => bail!("no branch has such a commit; push it first"),
            };
            repository.reference(&format!("refs/kept/{commit}"), commit, true, "asked for")?;
            let head = self.update(repository)?;
            Ok(Resolved { commit: commit.to_string(), merged: was_at(repository, head, commit)? })
        };
        self.bare
            .signed_in(resolve)
            .with_context(|| format!("can't find `{reference}` in {}", self.bare.remote.shown_url()))
    }

    fn update(&self, repository: &Repository) -> Result<Oid> {
        let branch = &self.bare.remote.branch;
        let choose = |refs: &[Ref]| {
            let found = refs.iter().find(|(name, _)| name.strip_prefix(BRANCHES) == Some(branch));
            Ok(vec![found.with_context(|| missing_branch(branch, refs, "set `branch` to one of them"))?.clone()])
        };
        let head = self.bare.download(repository, choose)?[0].1;
        let previous = repository.refname_to_id(&self.reference).ok();
        if previous == Some(head) {
            return Ok(head);
        }
        repository.find_commit(head).context("the branch's commit didn't arrive; try again")?;
        // After a force-push nothing leads to the former commit, and `git gc` would drop it.
        if let Some(previous) = previous
            && repository.find_commit(previous).is_ok()
            && !repository.graph_descendant_of(head, previous).unwrap_or(false)
        {
            repository.reference(&format!("refs/kept/{previous}"), previous, true, "replaced")?;
        }
        repository.reference(&self.reference, head, true, "fetched")?;
        Ok(head)
    }

    /// The commit that this URL and branch last gave, also before a restart.
    pub fn last_fetched(&self) -> Option<String> {
        let _git = libgit::enter();
        let id = self.bare.repository().ok()?.refname_to_id(&self.reference).ok()?;
        Some(id.to_string())
    }

    pub fn has(&self, commit: &str) -> bool {
        let _git = libgit::enter();
        self.bare.repository().is_ok_and(|repository| repository.find_commit_by_prefix(commit).is_ok())
    }

    /// Reads a commit of the lab's own branch, once the repositories of its recipes have answered.
    pub fn catalog(&self, commit: &str) -> Result<Catalog> {
        self.load(commit, Fetching::default())
    }

    /// Like [`Self::catalog`], but a slow repository's roles are broken for now; see [`Self::retry`].
    pub fn catalog_within(&self, commit: &str, patience: Duration) -> Result<Catalog> {
        self.load(commit, Fetching { patience: Some(patience), only_as: None })
    }

    /// Reads a commit that nobody has vouched for. It can have only those repositories fetched
    /// that `main` uses or the hosts name.
    pub fn unmerged_catalog(&self, commit: &str, main: &Catalog) -> Result<Catalog> {
        self.load(commit, Fetching { patience: None, only_as: Some(main.pins()) })
    }

    /// Reads any commit, as unmerged unless `main` comes from it.
    pub fn catalog_beside(&self, commit: &str, main: &Catalog) -> Result<Catalog> {
        let merged = {
            let (_git, repository) = (libgit::enter(), self.bare.repository()?);
            let (id, head) =
                (repository.find_commit_by_prefix(commit)?.id(), repository.find_commit_by_prefix(&main.commit)?.id());
            was_at(&repository, head, id)?
        };
        if merged { self.catalog(commit) } else { self.unmerged_catalog(commit, main) }
    }

    /// Fetches in the background what the catalog lacks, with back-off. Never blocks. True if
    /// reading its commit again would give another result.
    pub fn retry(&self, catalog: &Catalog) -> bool {
        self.repositories.retry(catalog.pins())
    }

    fn load(&self, commit: &str, fetching: Fetching<'_>) -> Result<Catalog> {
        let catalog = self.repositories.load(fetching, |lookup| {
            let repository = &self.bare.repository()?;
            let commit = repository.find_commit_by_prefix(commit)?;
            Catalog::load(&Commit::new(repository, commit.tree()?), commit.id().to_string(), lookup)
        });
        catalog.with_context(|| format!("can't read the lab at commit `{commit}`"))
    }
}

/// Along first parents only: nobody has vouched for each commit on the way to a merge.
fn was_at(repository: &Repository, head: Oid, commit: Oid) -> Result<bool> {
    let mut history = repository.revwalk()?;
    history.simplify_first_parent()?;
    history.push(head)?;
    Ok(history.flatten().any(|id| id == commit))
}

fn missing_branch(branch: &str, refs: &[Ref], otherwise: &str) -> String {
    const SHOWN: usize = 20;
    let names: Vec<_> = refs.iter().filter_map(|(name, _)| name.strip_prefix(BRANCHES)).collect();
    if names.is_empty() {
        return "the repository has no branches yet; push a commit to it".to_owned();
    }
    let mut mend = yaml::did_you_mean(branch, names.iter().copied());
    if mend.is_empty() {
        mend = format!("; {otherwise}");
    }
    let more = if names.len() > SHOWN { ", ..." } else { "" };
    let names = names[..names.len().min(SHOWN)].join(", ");
    format!("there is no such branch, only: {names}{more}{mend}")
}
