//! A commit's files and its submodules' as one tar archive. It has no `.git`, and so no URL and no
//! credential. Whoever wrote the commit is not trusted with the server. All of it blocks.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use git2::{Config, Oid, Repository, Tree};
use tar::{EntryType, Header};

use super::copy::RepoCopy;
use crate::job::for_good;
use crate::lab::Address;
use crate::pool::Refusal;
use crate::settings::Settings;

// A few trees that name each other many times unfold without end.
const MAX_ENTRIES: usize = 2_000_000;
const MAX_PATH: usize = 4096;
const MAX_SUBMODULES: usize = 500;
const MAX_GITMODULES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Submodules {
    None,
    /// For a fork's commit.
    Public,
    All,
}

struct Archive<'a, W: Write> {
    settings: &'a Settings,
    submodules: Submodules,
    tar: tar::Builder<W>,
    entries: usize,
    bytes: u64,
}

/// A commit that goes into a folder.
struct Part {
    copy: RepoCopy,
    commit: Oid,
    folder: PathBuf,
}

pub fn write(settings: &Settings, copy: &RepoCopy, commit: Oid, submodules: Submodules, to: impl Write) -> Result<()> {
    let mut archive = Archive { settings, submodules, tar: tar::Builder::new(to), entries: 0, bytes: 0 };
    copy.need(commit)?;
    let (mut parts, mut count) = (vec![Part { copy: copy.clone(), commit, folder: PathBuf::new() }], 0);
    while let Some(part) = parts.pop() {
        let links = part.copy.read(|repository| archive.add_files(repository, &part)).map_err(for_good)?;
        if links.is_empty() || submodules == Submodules::None {
            continue;
        }
        let declared = part.copy.read(|repository| declared(repository, part.commit)).map_err(for_good)?;
        for (path, commit) in links {
            // As with git, a link that .gitmodules doesn't declare stays an empty folder.
            let Some((_, url)) = declared.iter().find(|(declared, _)| *declared == path) else { continue };
            count += 1;
            ensure!(count <= MAX_SUBMODULES, Refusal::Invalid(format!("it has over {MAX_SUBMODULES} submodules")));
            let folder = part.folder.join(path);
            let copy = archive.submodule(&part.copy, url, commit);
            parts.push(Part {
                copy: copy.with_context(|| format!("cannot get submodule {folder:?}"))?,
                commit,
                folder,
            });
        }
    }
    Ok(archive.tar.into_inner()?.flush()?)
}

/// The path and URL of each submodule in a commit's `.gitmodules`, but for those with `update = none`.
fn declared(repository: &Repository, commit: Oid) -> Result<Vec<(PathBuf, String)>> {
    let tree = repository.find_commit(commit)?.tree()?;
    let Some(entry) = tree.get_name(".gitmodules") else { return Ok(Vec::new()) };
    let read = || {
        ensure!(repository.odb()?.read_header(entry.id())?.0 <= MAX_GITMODULES, "it is over 1 MiB");
        // Unlike a file, a string has no `include` followed.
        let config = Config::create_from_str(&String::from_utf8_lossy(repository.find_blob(entry.id())?.content()))?;
        let (mut found, mut entries) = (Vec::new(), config.entries(Some(r"^submodule\..*\.path$"))?);
        while let Some(entry) = entries.next().transpose()?.filter(|entry| entry.has_value()) {
            let start = entry.name()?.strip_suffix("path").unwrap_or_default();
            let value = |key| {
                let entry = config.get_entry(&format!("{start}{key}")).ok().filter(|entry| entry.has_value())?;
                entry.value().ok().map(str::to_owned)
            };
            if let Some(url) = value("url").filter(|_| value("update").as_deref() != Some("none")) {
                found.push((entry.value()?.into(), url));
            }
        }
        anyhow::Ok(found)
    };
    read().context("cannot read .gitmodules")
}

impl<W: Write> Archive<'_, W> {
    fn submodule(&self, parent: &RepoCopy, url: &str, commit: Oid) -> Result<RepoCopy> {
        let address = parent.address.join(url).context("its URL in .gitmodules can't be used").map_err(for_good)?;
        if self.submodules == Submodules::Public {
            return self.public_submodule(parent, address, commit).map_err(for_good);
        }
        let copy = RepoCopy::open(self.settings, &address)?;
        copy.need(commit).with_context(|| format!("cannot fetch {address} (logins go under `git` in the settings)"))?;
        Ok(copy)
    }

    fn public_submodule(&self, parent: &RepoCopy, address: Address, commit: Oid) -> Result<RepoCopy> {
        let copy = RepoCopy::public(self.settings, &address)?;
        // The server may reach hosts that are open only because strangers can't.
        ensure!(
            address.host() == parent.address.host() || is_used_by(parent, &address)?,
            "a fork can't bring in {address}, which is on another host; add it on the default branch first"
        );
        // The host's reason would ask for a login, which a fork is never lent.
        let fetched =
            copy.need(commit).inspect_err(|error| tracing::info!("cannot fetch {address} for a fork: {error:#}"));
        fetched.ok().with_context(|| {
            format!("a fork gets only public submodules, and {address} gives no commit {commit} without a login")
        })?;
        Ok(copy)
    }

    /// Returns the paths at which submodules belong, with their commits.
    fn add_files(&mut self, repository: &Repository, part: &Part) -> Result<Vec<(PathBuf, Oid)>> {
        let commit = repository.find_commit(part.commit)?;
        // As in a fresh clone, so that `make` takes nothing that the role built for newer.
        let now = jiff::Timestamp::now().as_second().unsigned_abs();
        let (mut links, mut folders): (_, Vec<(PathBuf, Tree<'_>)>) = (Vec::new(), vec![("".into(), commit.tree()?)]);
        let (objects, limit) = (repository.odb()?, self.settings.runs.max_upload);
        while let Some((folder, tree)) = folders.pop() {
            for entry in &tree {
                let (name, id) = (entry.name_bytes(), entry.id());
                let path = folder.join(OsStr::from_bytes(name));
                let whole = part.folder.join(&path);
                let odd = matches!(name, b"" | b"." | b"..") || name.contains(&b'/');
                ensure!(!odd && !name.eq_ignore_ascii_case(b".git"), "the commit has the forbidden path {whole:?}");
                ensure!(whole.as_os_str().len() <= MAX_PATH, "the commit has a path of over {MAX_PATH} bytes");
                self.entries += 1;
                ensure!(self.entries <= MAX_ENTRIES, "the commit has over {MAX_ENTRIES} files");
                let mut header = Header::new_gnu();
                header.set_mtime(now);
                header.set_size(0);
                header.set_uid(0);
                header.set_gid(0);
                header.set_mode(if entry.filemode() == 0o100644 { 0o644 } else { 0o755 });
                match entry.filemode() {
                    0o040000 => folders.push((path, repository.find_tree(id)?)),
                    0o160000 => links.push((path, id)),
                    mode => {
                        self.bytes += objects.read_header(id)?.0 as u64;
                        ensure!(self.bytes <= limit.0, "the commit is over this server's {limit} (`runs.max_upload`)");
                        self.add_blob(header, &whole, mode, objects.read(id)?.data())?;
                        continue;
                    }
                }
                header.set_entry_type(EntryType::Directory);
                self.tar.append_data(&mut header, whole, io::empty())?;
            }
        }
        Ok(links)
    }

    fn add_blob(&mut self, mut header: Header, path: &Path, mode: i32, content: &[u8]) -> Result<()> {
        match mode {
            0o100644 | 0o100755 => {
                header.set_size(content.len() as u64);
                Ok(self.tar.append_data(&mut header, path, content)?)
            }
            0o120000 => {
                header.set_entry_type(EntryType::Symlink);
                Ok(self.tar.append_link(&mut header, path, OsStr::from_bytes(content))?)
            }
            _ => bail!("{path:?} has the unknown mode {mode:o}"),
        }
    }
}

/// Whether a repository's default branch has this submodule.
fn is_used_by(parent: &RepoCopy, submodule: &Address) -> Result<bool> {
    let (_, head) = parent.resolve("HEAD")?;
    let declared = parent.read(|repository| declared(repository, head))?;
    Ok(declared.iter().any(|(_, url)| parent.address.join(url).is_ok_and(|used| used.is_same_repository(submodule))))
}

#[cfg(test)]
mod tests {
    use git2::{ObjectType, Signature};

    use super::*;

    #[test]
    fn a_tree_that_git_would_not_make_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("settings"), "git: { ./source: }\nruns: { max_upload: 1KiB }").unwrap();
        let settings = Settings::load(&dir.path().join("settings")).unwrap();
        let source = Repository::init_bare(dir.path().join("source")).unwrap();
        let copy = RepoCopy::open(&settings, &Address::parse(source.path().to_str().unwrap()).unwrap()).unwrap();
        let (blob, who) = (source.blob(&[b'a'; 400]).unwrap(), Signature::now("Test", "test@example.com").unwrap());
        for (names, why) in [
            (&[".."][..], "forbidden path"),
            (&[".GIT"], "forbidden path"),
            (&["a/b"], "forbidden path"),
            (&["a", "b", "c"], "runs.max_upload"),
        ] {
            let entry = |name| [format!("100644 {name}\0").as_bytes(), blob.as_bytes()].concat();
            let tree = source.odb().unwrap().write(ObjectType::Tree, &names.iter().flat_map(entry).collect::<Vec<_>>());
            let commit =
                source.commit(None, &who, &who, "odd", &source.find_tree(tree.unwrap()).unwrap(), &[]).unwrap();
            source.reference("refs/heads/main", commit, true, "").unwrap();
            let error = write(&settings, &copy, commit, Submodules::All, io::sink()).unwrap_err();
            assert!(error.is::<Refusal>() && error.to_string().contains(why), "{names:?}: {error:#}");
        }
    }
}
