//! Replaces a pod's root file system, so that an image needs no registry to run on a cluster.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::Tried;
use crate::protocol::IN_CONTAINER;

/// Reads a tar archive from standard input.
pub fn replace() -> io::Result<()> {
    if fs::read_link("/proc/1/exe")? != Path::new(IN_CONTAINER) {
        return Err(io::Error::other("this is not a bench's container"));
    }
    let table = fs::read_to_string("/proc/self/mountinfo")?;
    let mounts: HashSet<PathBuf> =
        table.lines().filter_map(|line| line.split(' ').nth(4)).filter(|path| *path != "/").map(Into::into).collect();
    // The agent's socket is in there.
    let kept: Vec<_> = mounts.iter().map(PathBuf::as_path).chain([Path::new("/run/benchyard")]).collect();
    clear(Path::new("/"), &kept).tried(|| "remove the base image's files".into())?;

    let mut archive = tar::Archive::new(io::BufReader::with_capacity(1 << 20, io::stdin()));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = Path::new("/").join(entry.path()?);
        if !kept.iter().any(|kept| path.starts_with(kept)) {
            entry.unpack_in("/").tried(|| format!("unpack {}", path.display()))?;
        }
    }
    Ok(())
}

fn clear(folder: &Path, kept: &[&Path]) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        match kept.iter().find(|kept| kept.starts_with(&path)) {
            _ if kept.contains(&&*path) => {}
            Some(_) => clear(&path, kept)?,
            None if entry.file_type()?.is_dir() => fs::remove_dir_all(path)?,
            None => fs::remove_file(path)?,
        }
    }
    Ok(())
}
