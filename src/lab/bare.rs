//! A bare copy of one remote repository. All of it blocks.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};
use git2::{AutotagOption, Direction, FetchOptions, Oid, RemoteRedirect, Repository};

use super::{Remote, libgit};

/// A remote's ref: its whole name, and what it points at.
pub type Ref = (String, Oid);

#[derive(Clone, Debug)]
pub struct Bare {
    pub dir: PathBuf,
    pub remote: Remote,
}

impl Bare {
    fn unusable(&self) -> String {
        format!(
            "can't use {} for a copy of a git repository; check its permissions, or delete it and restart",
            self.dir.display()
        )
    }

    pub fn create(&self) -> Result<()> {
        let create = || {
            let _writer = self.lock()?;
            let _git = libgit::enter();
            let repository = Repository::init_bare(&self.dir)?;
            // A redirect to another host would be offered our password.
            anyhow::Ok(repository.config()?.set_bool("http.followRedirects", false)?)
        };
        create().with_context(|| self.unusable())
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

    pub fn repository(&self) -> Result<Repository> {
        Repository::open_bare(&self.dir).with_context(|| self.unusable())
    }

    /// Does `work` as the only writer, with the remote's CA and known hosts in force.
    pub fn signed_in<T>(&self, work: impl FnOnce(&Repository) -> Result<T>) -> Result<T> {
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

    /// The refs to fetch for a commit: one that points at it, or else all branches and tags.
    pub fn holders(id: Oid, refs: &[Ref]) -> Vec<Ref> {
        let tip = refs.iter().find(|(name, tip)| *tip == id && name.starts_with("refs/") && !name.ends_with('}'));
        let is_head = |(name, _): &&Ref| {
            ["refs/heads/", "refs/tags/"].iter().any(|start| name.starts_with(start)) && !name.ends_with('}')
        };
        tip.map_or_else(|| refs.iter().filter(is_head).cloned().collect(), |tip| vec![tip.clone()])
    }

    /// Does `work` on what is here, beside any writer.
    pub fn read<T>(&self, work: impl FnOnce(&Repository) -> Result<T>) -> Result<T> {
        let _git = libgit::enter();
        work(&self.repository()?)
    }

    /// Lists the remote's refs, and fetches what is missing of those chosen.
    pub fn download(
        &self,
        repository: &Repository,
        choose: impl FnOnce(&[Ref]) -> Result<Vec<Ref>>,
    ) -> Result<Vec<Ref>> {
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
}
