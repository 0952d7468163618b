//! Files, folders and archives.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Component, Path, PathBuf};

use crate::protocol::{Access, Entry, MAX_LISTED};
use crate::{Tried, accounts};

/// Of one entry's headers, with its long names and its map of holes, which the tar crate holds whole.
const MAX_HEADERS: u64 = 16 << 20;
/// Folders are held until the archive ends. This is room for half a million.
const MAX_FOLDER_HEADERS: u64 = 256 << 20;

/// An [`Access`] in numbers.
#[derive(Default)]
pub struct Rights {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

impl Rights {
    pub fn resolve(access: &Access) -> io::Result<Rights> {
        let owner = access.owner.as_deref().map(accounts::user).transpose()?;
        let group = access.group.as_deref().map(accounts::group).transpose()?;
        Ok(Rights {
            uid: owner.as_ref().map(|owner| owner.uid),
            gid: group.or(owner.map(|owner| owner.gid)),
            mode: access.mode,
        })
    }

    pub fn mode(mode: u32) -> Rights {
        Rights { mode: Some(mode), ..Rights::default() }
    }

    fn apply(&self, path: &Path) -> io::Result<bool> {
        let now = fs::metadata(path)?;
        let reowned = self.uid.is_some_and(|uid| uid != now.uid()) || self.gid.is_some_and(|gid| gid != now.gid());
        if reowned {
            chown(path, self.uid, self.gid)?;
        }
        // A change of owner clears the set-id bits.
        let mode = self.mode.filter(|&mode| reowned || mode != now.mode() & 0o7777);
        mode.map(|mode| fs::set_permissions(path, Permissions::from_mode(mode))).transpose()?;
        Ok(reowned || mode.is_some())
    }
}

pub fn put_directory(path: &Path, rights: &Rights) -> io::Result<bool> {
    let put = || {
        let missing = !path.is_dir();
        fs::create_dir_all(path)?;
        io::Result::Ok(rights.apply(path)? || missing)
    };
    put().tried(|| format!("make the folder {}", path.display()))
}

/// Writes in place, so that links, bind mounts and an owner that isn't given all stay.
pub fn put_file(path: &Path, content: &[u8], rights: &Rights) -> io::Result<bool> {
    let put = || {
        let old = fs::read(path).ok();
        if old.as_deref() == Some(content) {
            return rights.apply(path);
        }
        if old.is_none() {
            path.parent().map(fs::create_dir_all).transpose()?;
        }
        let open = || {
            fs::File::options().write(true).create(true).truncate(false).mode(rights.mode.unwrap_or(0o644)).open(path)
        };
        let mut file = match open() {
            // A running program can't be written to, only replaced.
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {
                let old = fs::metadata(path)?;
                fs::remove_file(path)?;
                let file = open()?;
                Rights { uid: Some(old.uid()), gid: Some(old.gid()), mode: Some(old.mode() & 0o7777) }.apply(path)?;
                file
            }
            opened => opened?,
        };
        rights.apply(path)?;
        file.write_all(content)?;
        if old.is_some_and(|old| old.len() > content.len()) {
            file.set_len(content.len() as u64)?;
        }
        Ok(true)
    };
    put().tried(|| format!("write {}", path.display()))
}

/// The files below `root` that a glob names, itself or by a folder above them.
pub fn list(root: &Path, globs: &[String]) -> io::Result<Vec<Entry>> {
    let Ok(root) = root.canonicalize() else { return Ok(Vec::new()) };
    let mut entries = BTreeMap::<PathBuf, Entry>::new();
    for (index, glob) in globs.iter().enumerate() {
        let matcher = matcher(glob).map_err(io::Error::other)?;
        let literal = glob.split('/').take_while(|part| !part.contains(['*', '?', '[', '{', '\\']));
        let start = root.join(literal.collect::<PathBuf>());
        let named = |path: &Path| path.ancestors().any(|above| matcher.is_match(above));
        // So that `*.xml` doesn't walk all of node_modules.
        let depth = if glob.contains("**") { usize::MAX } else { glob.split('/').count() };
        let may_match = |found: &walkdir::DirEntry| {
            found.path().strip_prefix(&root).is_ok_and(|path| path.iter().count() < depth || named(path))
        };
        // What vanishes while we walk was not there to collect.
        for found in walkdir::WalkDir::new(start).into_iter().filter_entry(may_match).flatten() {
            let Ok(path) = found.path().strip_prefix(&root) else { continue };
            if found.file_type().is_dir() || !named(path) {
                continue;
            }
            let (Ok(real), Ok(file)) = (found.path().canonicalize(), fs::metadata(found.path())) else { continue };
            let leads_out = !real.starts_with(&root);
            if file.is_file() || leads_out {
                // Not ctime: a chmod doesn't make yesterday's results today's.
                let stamp = [file.ino() as i64, file.size() as i64, file.mtime(), file.mtime_nsec()];
                let entry = || Entry {
                    path: path.to_string_lossy().into(),
                    globs: Vec::new(),
                    size: file.size(),
                    stamp: format!("{stamp:?}"),
                    leads_out,
                };
                entries.entry(path.into()).or_insert_with(entry).globs.push(index);
            }
            if entries.len() > MAX_LISTED {
                return Err(io::Error::other(format!(
                    "`{glob}` matches over {MAX_LISTED} files; pack them into an archive"
                )));
            }
        }
    }
    Ok(entries.into_values().collect())
}

/// `*` stays within a folder; `**` crosses folders.
pub fn matcher(glob: &str) -> Result<globset::GlobMatcher, globset::Error> {
    Ok(globset::GlobBuilder::new(glob).literal_separator(true).build()?.compile_matcher())
}

/// Unpacks into `path`; a `single` tree of that name becomes `path` unless that is a folder.
pub fn unpack(mut archive: impl Read, path: &Path, single: Option<&str>) -> io::Result<()> {
    let mut unpack = || {
        let names_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let (Some(name), Some(parent), false) = (single.filter(|name| *name != "."), path.parent(), names_folder)
        else {
            return unpack_into(&mut archive, path, single);
        };
        // Beside its place, so that a copy that fails leaves what was there.
        let staging = parent.join(format!(
            ".benchyard-{}-{}",
            std::process::id(),
            path.file_name().unwrap_or_default().display()
        ));
        let moved = unpack_into(&mut archive, &staging, single).and_then(|()| fs::rename(staging.join(name), path));
        moved.and(fs::remove_dir_all(&staging))
    };
    // The tar crate keeps the real cause one level down.
    let with_cause = |error: io::Error| match std::error::Error::source(&error) {
        Some(cause) => io::Error::other(format!("{error}: {cause}")),
        None => error,
    };
    unpack().map_err(with_cause).tried(|| format!("unpack into {}", path.display()))
}

/// Whether `path`, below `folder`, is a link or lies behind one.
pub fn passes_link(folder: &Path, path: &Path) -> bool {
    path.ancestors().filter(|part| part.file_name().is_some()).any(|part| folder.join(part).is_symlink())
}

/// Fails once it has read its allowance.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(to)?;
        let over = || io::Error::other(format!("an entry's headers are over the limit of {} MiB", MAX_HEADERS >> 20));
        self.1.set(self.1.get().checked_sub(read as u64).ok_or_else(over)?);
        Ok(read)
    }
}

fn unpack_into(archive: &mut impl Read, folder: &Path, single: Option<&str>) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let allowance = Cell::new(MAX_HEADERS);
    let mut entries = tar::Archive::new(Rationed(&mut *archive, &allowance));
    let (mut folders, mut held) = (Vec::new(), 0);
    // Where the last file went. Checking a folder costs more than writing a small file, and only
    // another kind of entry can change where it leads.
    let mut checked = None;
    for entry in entries.entries()? {
        let mut entry = entry?;
        let headers = MAX_HEADERS - allowance.replace(u64::MAX);
        // Whoever asked for one name must not be sent another.
        if let Some(name) = single.filter(|name| *name != ".")
            && !(entry.path()?.starts_with(name)
                && entry.link_name()?.is_none_or(|to| entry.header().entry_type().is_symlink() || to.starts_with(name)))
        {
            return Err(io::Error::other(format!(
                "the archive holds {}, which is not part of {name}",
                entry.path()?.display()
            )));
        }
        let (kind, path) = (entry.header().entry_type(), entry.path()?.into_owned());
        let is_plain = kind.is_file() && path.components().all(|part| matches!(part, Component::Normal(_)));
        let above = path.parent().filter(|_| is_plain).map(Path::to_owned);
        let is_checked = above.is_some() && above == checked;
        if single.is_some() && !is_checked && path.parent().is_some_and(|above| passes_link(folder, above)) {
            return Err(io::Error::other(format!("{} would be written through a link", path.display())));
        }
        if kind.is_dir() {
            held += headers;
            if held > MAX_FOLDER_HEADERS {
                return Err(io::Error::other("the archive has too many folders; copy it in parts"));
            }
            folders.push(entry);
        } else if is_checked {
            entry.unpack(folder.join(&path))?;
        } else {
            checked = entry.unpack_in(folder)?.then_some(above).flatten();
            // What was left out must not count as the next entry's headers.
            io::copy(&mut entry, &mut io::sink())?;
        }
        allowance.set(MAX_HEADERS);
    }
    // Last, and from the inside out, because a folder may be read-only.
    for entry in folders.iter_mut().rev() {
        if single.is_none() || !passes_link(folder, &entry.path()?) {
            entry.unpack_in(folder)?;
        }
    }
    drop(folders);
    // A sender that failed says so only after the archive's end.
    io::copy(archive, &mut io::sink()).map(drop)
}

/// The name under which [`pack`] stores `path`.
pub fn packed_name(path: &Path) -> &str {
    let contents_only = path.as_os_str().as_encoded_bytes().ends_with(b"/.");
    path.file_name().and_then(|name| name.to_str()).filter(|_| !contents_only).unwrap_or(".")
}

/// Archives a file or a tree. Links inside it stay links.
pub fn pack(path: &Path, to: &mut dyn Write) -> io::Result<()> {
    let mut pack = || {
        let mut archive = tar::Builder::new(&mut *to);
        archive.follow_symlinks(false);
        match path.is_dir() {
            true => archive.append_dir_all(packed_name(path), path)?,
            false => archive.append_file(packed_name(path), &mut fs::File::open(path)?)?,
        }
        archive.finish()
    };
    pack().tried(|| format!("read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_name_files_and_whole_folders() {
        let dir = tempfile::tempdir().unwrap();
        for file in ["a.xml", "one/b.xml", "one/two/c.xml", "one/two/d.log"] {
            put_file(&dir.path().join(file), b"", &Rights::default()).unwrap();
        }
        for (glob, expected) in [
            ("*.xml", "a.xml"),
            ("*/*.xml", "one/b.xml"),
            ("**/*.xml", "a.xml one/b.xml one/two/c.xml"),
            ("one/t*", "one/two/c.xml one/two/d.log"),
            ("{a.xml,one/two/*.log}", "a.xml one/two/d.log"),
            ("none/*", ""),
        ] {
            let listed: Vec<_> =
                list(dir.path(), &[glob.into()]).unwrap().into_iter().map(|entry| entry.path).collect();
            assert_eq!(listed.join(" "), expected, "{glob}");
        }
    }

    #[test]
    fn a_folder_is_checked_anew_after_a_link() {
        let (dir, mut archive) = (tempfile::tempdir().unwrap(), tar::Builder::new(Vec::new()));
        let entries = [("real/a", None), ("way", Some("real")), ("way/b", None), ("way/c", None)];
        for (path, link) in entries.into_iter().chain([("way", Some("..")), ("way/d", None)]) {
            let mut header = tar::Header::new_gnu();
            header.set_size(0);
            if let Some(to) = link {
                header.set_entry_type(tar::EntryType::Symlink);
                header.set_link_name(to).unwrap();
            }
            archive.append_data(&mut header, path, io::empty()).unwrap();
        }
        assert!(unpack(&archive.into_inner().unwrap()[..], &dir.path().join("in"), None).is_err());
        assert!(dir.path().join("in/real/c").exists() && !dir.path().join("d").exists());
    }

    #[test]
    fn an_archive_of_one_name_can_write_no_other() {
        for entries in [&[(".profile", None)][..], &[("report", Some(".")), ("report/.profile", None)]] {
            let mut archive = tar::Builder::new(Vec::new());
            for (path, link) in entries {
                let mut header = tar::Header::new_gnu();
                header.set_size(0);
                header.set_entry_type(if link.is_some() { tar::EntryType::Symlink } else { tar::EntryType::Regular });
                if let Some(to) = link {
                    header.set_link_name(to).unwrap();
                }
                archive.append_data(&mut header, path, io::empty()).unwrap();
            }
            let dir = tempfile::tempdir().unwrap();
            assert!(unpack(&archive.into_inner().unwrap()[..], dir.path(), Some("report")).is_err());
            assert!(!dir.path().join(".profile").exists());
        }
    }

    #[test]
    fn an_endless_name_is_refused() {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::GNULongName);
        header.set_size(1 << 40);
        header.set_cksum();
        let (dir, archive) =
            (tempfile::tempdir().unwrap(), header.as_bytes().chain(io::repeat(b'a').take(4 * MAX_HEADERS)));
        let error = unpack(archive, dir.path(), None).unwrap_err();
        assert!(error.to_string().contains("headers are over the limit"), "{error}");
    }
}
