//! What `--upload` sends.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::installation::Folder;

const IGNORE_FILE: &str = ".benchyardignore";
const MAX_IGNORE_FILE: usize = 1 << 20;

/// The entries of a folder that go to the bench.
pub struct Upload {
    root: PathBuf,
    /// Relative to the root; a folder comes before what is in it.
    entries: Vec<PathBuf>,
    files: usize,
    bytes: u64,
    left_out: Vec<String>,
}

fn is_private(path: &Path) -> bool {
    path.ends_with(".git") || path.ends_with(".env") || path.is_dir() && Folder::is_at(path)
}

/// What a link must say on the bench to lead to the same entry, unless it leads out of `root`.
fn link_target(root: &Path, link: &Path) -> io::Result<Option<PathBuf>> {
    let (written, folder) = (root.join(link).read_link()?, link.parent().unwrap_or(link));
    let mut target = PathBuf::new();
    for part in root.join(folder).join(&written).components() {
        match part {
            Component::ParentDir => _ = target.pop(),
            part => target.push(part),
        }
    }
    let really_inside = root.join(link).canonicalize().map_or(true, |real| real.starts_with(root));
    let Some(inside) = target.strip_prefix(root).ok().filter(|_| really_inside) else { return Ok(None) };
    let up: PathBuf = folder.components().map(|_| Component::ParentDir).collect();
    Ok(Some(if written.is_relative() { written } else { Path::new(".").join(up).join(inside) }))
}

/// The walk passes over what it can't read of such a file, and would then send what was meant to stay here.
fn check_ignore_file(file: &Path) -> Result<()> {
    let bytes = crate::bounded::file(file, MAX_IGNORE_FILE)?;
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8; save it as UTF-8")?;
    ensure!(
        !text.lines().any(|line| line.trim_end().contains('\r')),
        "its lines end in CR alone; save it with LF or CRLF"
    );
    let mut patterns = ignore::gitignore::GitignoreBuilder::new("");
    for (number, line) in (1..).zip(text.lines()) {
        patterns.add_line(None, line).with_context(|| format!("line {number}"))?;
    }
    Ok(patterns.build().map(drop)?)
}

impl Upload {
    pub fn scan(dir: &Path) -> Result<Upload> {
        let root = dir.canonicalize().with_context(|| format!("cannot upload {}", dir.display()))?;
        ensure!(root.is_dir(), "cannot upload {}: --upload takes a folder", dir.display());
        let (private, found_private) = std::sync::mpsc::channel();
        let mut walk = ignore::WalkBuilder::new(&root);
        walk.standard_filters(false)
            .add_custom_ignore_filename(IGNORE_FILE)
            .filter_entry(move |entry| !is_private(entry.path()) || private.send(entry.path().to_owned()).is_err());
        let mut upload = Upload { root: root.clone(), entries: Vec::new(), files: 0, bytes: 0, left_out: Vec::new() };

        let check = |folder: &Path| {
            let file = folder.join(IGNORE_FILE);
            let checked = if file.exists() { check_ignore_file(&file) } else { Ok(()) };
            checked.with_context(|| format!("cannot read {}", file.display()))
        };
        check(&root)?;
        for entry in walk.build().skip(1) {
            let entry = entry.with_context(|| format!("cannot upload {}", dir.display()))?;
            if entry.file_type().is_some_and(|kind| kind.is_dir()) {
                check(entry.path())?;
            }
            let (path, metadata) = (entry.path().strip_prefix(&root)?, entry.metadata()?);
            if metadata.is_symlink() && link_target(&root, path)?.is_none() {
                upload.left_out.push(format!("{} (a link that leads outside)", path.display()));
            } else if metadata.is_file() || metadata.is_dir() || metadata.is_symlink() {
                upload.files += usize::from(!metadata.is_dir());
                upload.bytes += if metadata.is_file() { metadata.len() } else { 0 };
                upload.entries.push(path.into());
            } else {
                upload.left_out.push(format!("{} (not a file)", path.display()));
            }
        }
        upload.left_out.extend(
            found_private.try_iter().filter_map(|path| Some(path.strip_prefix(&root).ok()?.display().to_string())),
        );
        upload.left_out.sort();
        if upload.left_out.len() > 8 {
            let more = upload.left_out.drain(7..).count();
            upload.left_out.push(format!("{more} more"));
        }
        if upload.entries.iter().any(|path| path.ends_with(IGNORE_FILE)) || root.join(IGNORE_FILE).exists() {
            upload.left_out.push(format!("what {IGNORE_FILE} names"));
        }
        Ok(upload)
    }

    pub fn describe(&self) -> String {
        let without = if self.left_out.is_empty() {
            String::new()
        } else {
            format!(", leaving out {}", self.left_out.join(", "))
        };
        format!(
            "uploading {} file{} ({}){without}",
            self.files,
            if self.files == 1 { "" } else { "s" },
            indicatif::HumanBytes(self.bytes)
        )
    }

    pub fn write(&self, to: &mut dyn Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(to);
        for path in &self.entries {
            self.append(&mut archive, path)
                .map_err(|error| io::Error::new(error.kind(), format!("cannot upload {}: {error}", path.display())))?;
        }
        archive.finish()
    }

    fn append(&self, archive: &mut tar::Builder<&mut dyn Write>, path: &Path) -> io::Result<()> {
        let (full, mut header) = (self.root.join(path), tar::Header::new_gnu());
        let metadata = full.symlink_metadata()?;
        header.set_metadata(&metadata);
        if metadata.is_symlink() {
            return link_target(&self.root, path)?
                .map_or(Ok(()), |target| archive.append_link(&mut header, path, target));
        }
        if metadata.is_dir() {
            return archive.append_data(&mut header, path, io::empty());
        }
        // A file that grows meanwhile, such as this command's own log, must not break the archive.
        let mut content = File::open(full)?.take(metadata.len());
        archive.append_data(&mut header, path, &mut content)?;
        if content.limit() == 0 { Ok(()) } else { Err(io::Error::other("it shrank while it was being read")) }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn private_files_and_outward_links_stay_here() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        for file in [
            ".git/config",
            "app/.env",
            "app/main.py",
            "build/out",
            "a.log",
            ".gitignore",
            "data/admin.token",
            "data/benchyard.db",
        ] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), "app\n").unwrap();
        }
        fs::write(root.join(IGNORE_FILE), "\u{feff}build/\r\n*.log\r\n").unwrap();
        symlink("/etc/passwd", root.join("out")).unwrap();
        symlink("../../elsewhere", root.join("app/up")).unwrap();
        symlink(root.join("app/main.py"), root.join("app/absolute")).unwrap();

        let upload = Upload::scan(&root).unwrap();
        assert_eq!(
            upload.left_out,
            [
                ".git",
                "app/.env",
                "app/up (a link that leads outside)",
                "data",
                "out (a link that leads outside)",
                "what .benchyardignore names"
            ]
        );
        let mut bytes = Vec::new();
        upload.write(&mut bytes).unwrap();
        let describe = |entry: io::Result<tar::Entry<&[u8]>>| {
            let entry = entry.unwrap();
            format!(
                "{}{}",
                entry.path().unwrap().display(),
                entry.link_name().unwrap().map(|to| format!(" -> {}", to.display())).unwrap_or_default()
            )
        };
        let mut sent: Vec<_> = tar::Archive::new(&bytes[..]).entries().unwrap().map(describe).collect();
        sent.sort();
        assert_eq!(sent, [IGNORE_FILE, ".gitignore", "app", "app/absolute -> ./../app/main.py", "app/main.py"]);
    }

    #[test]
    fn the_data_folder_of_a_server_on_postgres_stays_here() {
        let dir = tempfile::tempdir().unwrap();
        let data = Folder::lock(&dir.path().join("data")).unwrap();
        data.check_bond(crate::ids::InstallationId::random()).unwrap();
        assert_eq!(Upload::scan(dir.path()).unwrap().left_out, ["data"]);
    }

    #[test]
    fn an_ignore_file_that_would_be_misread_stops_the_upload() {
        for (bytes, cause) in [
            (&b"\xff\xfek\0e\0y\0"[..], "not UTF-8"),
            (b"k\0e\0y\0", "not UTF-8"),
            (b"caf\xe9\n", "not UTF-8"),
            (b"a\rkey\r", "CR alone"),
            (b"a\n{key\n", "line 2"),
        ] {
            for folder in ["", "inner"] {
                let dir = tempfile::tempdir().unwrap();
                fs::create_dir(dir.path().join("inner")).unwrap();
                fs::write(dir.path().join(folder).join(IGNORE_FILE), bytes).unwrap();
                let error = format!("{:#}", Upload::scan(dir.path()).err().unwrap());
                assert!(error.contains(cause), "{error}");
            }
        }
    }
}
