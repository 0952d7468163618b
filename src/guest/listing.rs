//! Bounds what a listing can make the server do: each entry may become a file here, below its folders.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use benchyard_agent::protocol::{Entry, MAX_LISTED};

use super::{Error, Result};

const MAX_PATH: usize = 4096;
const MAX_DEPTH: usize = 64;
const MAX_FOLDERS: usize = 100_000;
const MAX_STAMP: usize = 128;

/// Each file once, of a listing for this many globs.
pub fn checked(mut entries: Vec<Entry>, globs: usize) -> Result<Vec<Entry>> {
    let is_odd = |entry: &Entry| {
        entry.stamp.len() > MAX_STAMP || entry.globs.len() > globs || entry.globs.iter().any(|&glob| glob >= globs)
    };
    if entries.len() > MAX_LISTED || entries.iter().any(is_odd) {
        return Err(Error::Garbled(format!("its listing is malformed, or has over {MAX_LISTED} files")));
    }
    let refuse = |why: String| Err(Error::Refused(format!("{why}; pack the files into an archive")));
    let mut folders = HashSet::new();
    for path in entries.iter().map(|entry| &entry.path) {
        if path.len() > MAX_PATH || path.split('/').count() > MAX_DEPTH {
            return refuse(format!("a path is over {MAX_PATH} bytes or {MAX_DEPTH} levels"));
        }
        // Those above a known folder are known too.
        _ = Path::new(path).ancestors().skip(1).all(|folder| folders.insert(folder));
        if folders.len() > MAX_FOLDERS {
            return refuse(format!("the files lie in over {MAX_FOLDERS} folders"));
        }
    }
    // Names that aren't UTF-8 may read alike, so a repeat is no lie.
    let mut seen = HashSet::<PathBuf>::new();
    entries.retain(|entry| {
        seen.insert(Path::new(&entry.path).components().filter(|part| *part != Component::CurDir).collect())
    });
    Ok(entries)
}
