//! The server's own copy of the lab's repository. All of it blocks.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use git2::{AutotagOption, Direction, FetchOptions, Oid, Reference, RemoteRedirect, Repository};
use sha2::{Digest, Sha256};

use super::source::Commit;
use super::{Catalog, Remote, libgit};
use crate::yaml;

const BRANCHES: &str = "refs/heads/";

/// A remote's ref: its whole name, and what it points at.
type Ref = (String, Oid);

pub struct Resolved {
    pub commit: String,
    /// Whether the lab's own branch holds it.
    pub merged: bool,
}

#[derive(Clone, Debug)]
pub struct Mirror {
    dir: PathBuf,
    remote: Remote,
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
        let mirror = Self {
            dir: std::path::absolute(dir)?,
            reference: format!("refs/fetched/{}", hex::encode(&origin[..8])),
            remote,
        };
        mirror.create().with_context(|| mirror.unusable())?;
        Ok(mirror)
    }

    fn unusable(&self) -> String {
        format!(
            "can't use {} for the copy of the lab; check its permissions, or delete it and restart",
            self.dir.display()
        )
    }

    fn create(&self) -> Result<()> {
        let _writer = self.lock()?;
        let _git = libgit::enter();
        let repository = Repository::init_bare(&self.dir)?;
        // A redirect to another host would be offered our password.
        Ok(repository.config()?.set_bool("http.followRedirects", false)?)
    }

    /// Makes us the only writer. The kernel frees this lock when a process dies, so any lock file
    /// of git's that we then find was left by a crash.
    fn lock(&self) -> io::Result<File> {
        fs::create_dir_all(&self.dir)?;
        let file = File::create(self.dir.join("benchyard-writer"))?;
        file.lock()?;
        for folder in ["", "refs/fetched", "refs/kept", "objects/pack"] {
            for entry in fs::read_dir(self.dir.join(folder)).into_iter().flatten().flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if name.ends_with(".lock") || name.starts_with("pack_git2_") {
                    fs::remove_file(entry.path())?;
                }
            }
        }
        Ok(file)
    }

    fn repository(&self) -> Result<Repository> {
        Repository::open_bare(&self.dir).with_context(|| self.unusable())
    }

    /// Fetches the branch and returns its commit. If that is here already, only refs are listed.
    pub fn fetch(&self) -> Result<String> {
        let head = self.signed_in(|repository| self.update(repository));
        Ok(head.with_context(|| format!("can't fetch {:?}", self.remote))?.to_string())
    }

    /// Fetches the commit that a branch, a tag, a whole ref's name or a commit's id stands for.
    pub fn resolve(&self, reference: &str) -> Result<Resolved> {
        let resolve = |repository: &Repository| {
            let is_id = reference.len() >= 7 && reference.bytes().all(|digit| digit.is_ascii_hexdigit());
            let by_id = || repository.find_commit_by_prefix(reference).ok().filter(|_| is_id);
            let named = self.download(repository, |refs| {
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
            Ok(Resolved {
                commit: commit.to_string(),
                merged: head == commit || repository.graph_descendant_of(head, commit)?,
            })
        };
        self.signed_in(resolve).with_context(|| format!("can't find `{reference}` in {}", self.remote.shown_url()))
    }

    /// Does `work` as the only writer, with the remote's CA and known hosts in force.
    fn signed_in<T>(&self, work: impl FnOnce(&Repository) -> Result<T>) -> Result<T> {
        let _writer = self.lock().with_context(|| self.unusable())?;
        if let Some(ca) = &self.remote.ca {
            libgit::trust(ca)?;
        }
        if let Some(key) = self.remote.ssh_key.as_ref().filter(|_| self.remote.is_ssh()) {
            File::open(key).with_context(|| format!("can't read `ssh_key` at {}", key.display()))?;
        }
        let Some(known_hosts) = self.remote.known_hosts.as_ref().filter(|_| self.remote.is_ssh()) else {
            let _git = libgit::enter();
            return work(&self.repository()?);
        };
        let hosts =
            fs::read(known_hosts).with_context(|| format!("can't read `known_hosts` at {}", known_hosts.display()))?;
        let home = self.dir.join("home");
        fs::create_dir_all(home.join(".ssh"))
            .and_then(|()| fs::write(home.join(".ssh/known_hosts"), hosts))
            .with_context(|| self.unusable())?;
        let _git = libgit::OtherHome::enter(&home)?;
        work(&self.repository()?)
    }

    fn update(&self, repository: &Repository) -> Result<Oid> {
        let branch = &self.remote.branch;
        let choose = |refs: &[Ref]| {
            let found = refs.iter().find(|(name, _)| name.strip_prefix(BRANCHES) == Some(branch));
            Ok(vec![found.with_context(|| missing_branch(branch, refs, "set `branch` to one of them"))?.clone()])
        };
        let head = self.download(repository, choose)?[0].1;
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

    /// Lists the remote's refs, and fetches what is missing of those chosen.
    fn download(&self, repository: &Repository, choose: impl FnOnce(&[Ref]) -> Result<Vec<Ref>>) -> Result<Vec<Ref>> {
        let settings = &self.remote;
        let explain = |error: git2::Error| settings.explain(&error);
        let proxy = || settings.proxy_options().map_err(explain);
        let mut remote = repository.remote_anonymous(&settings.url).map_err(explain)?;
        let mut connection =
            remote.connect_auth(Direction::Fetch, Some(settings.callbacks()), Some(proxy()?)).map_err(explain)?;
        let heads = connection.list().map_err(explain)?.iter();
        let chosen = choose(&heads.map(|head| (head.name().to_owned(), head.oid())).collect::<Vec<_>>())?;
        let missing = chosen.iter().filter(|(_, id)| repository.find_object(*id, None).is_err());
        let wanted: Vec<_> = missing.map(|(name, _)| name).collect();
        if !wanted.is_empty() {
            let mut options = FetchOptions::new();
            options
                .remote_callbacks(settings.callbacks())
                .proxy_options(proxy()?)
                .download_tags(AutotagOption::None)
                .follow_redirects(RemoteRedirect::None);

            connection.remote().download(&wanted, Some(&mut options)).map_err(explain)?;
        }
        Ok(chosen)
    }

    /// The commit that this URL and branch last gave, also before a restart.
    pub fn last_fetched(&self) -> Option<String> {
        let _git = libgit::enter();
        let id = self.repository().ok()?.refname_to_id(&self.reference).ok()?;
        Some(id.to_string())
    }

    /// Reads any commit that was ever fetched.
    pub fn catalog(&self, commit: &str) -> Result<Catalog> {
        let _git = libgit::enter();
        let repository = &self.repository()?;
        let read = || {
            let commit = repository.find_commit_by_prefix(commit)?;
            let source = Commit { repository, tree: commit.tree()? };
            Catalog::load(&source, commit.id().to_string())
        };
        read().with_context(|| format!("can't read the lab at commit `{commit}`"))
    }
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
