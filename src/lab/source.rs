//! The lab's files, from a working folder or from a commit.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::Problem;
use super::node::{self, Node};
use crate::units::ByteSize;

/// A catalog holds its files in memory.
const MAX_TOTAL: u64 = 512 << 20;
const MAX_EXPANDED: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    File,
    Folder,
    Link,
    Other,
}

impl Kind {
    /// Ends a sentence about a path that should have been a `wanted`.
    pub fn instead_of(self, wanted: &str) -> String {
        match self {
            Self::File => format!("is a file, not a {wanted}"),
            Self::Folder => format!("is a folder, not a {wanted}"),
            Self::Link => format!("is a symbolic link; put the {wanted} itself there"),
            Self::Other => {
                format!("is a submodule or a special file; put the {wanted} itself there")
            }
        }
    }
}

pub type Listing = BTreeMap<String, Kind>;

/// Paths are relative to the lab, whose own path is empty. Callers take them from listings.
pub trait Source {
    fn list(&self, folder: &str) -> Result<Listing>;
    fn size(&self, file: &str) -> Result<u64>;
    fn read(&self, file: &str) -> Result<Vec<u8>>;
    fn is_executable(&self, file: &str) -> Result<bool>;
    /// Where a link points, which is never looked at.
    fn target(&self, link: &str) -> Result<String>;
}

pub struct WorkingFolder<'a>(pub &'a Path);

impl Source for WorkingFolder<'_> {
    fn list(&self, folder: &str) -> Result<Listing> {
        let mut listing = Listing::new();
        for entry in fs::read_dir(self.0.join(folder))? {
            let entry = entry?;
            let kind = match entry.file_type()? {
                kind if kind.is_file() => Kind::File,
                kind if kind.is_dir() => Kind::Folder,
                kind if kind.is_symlink() => Kind::Link,
                _ => Kind::Other,
            };
            listing.insert(entry.file_name().to_string_lossy().into_owned(), kind);
        }
        Ok(listing)
    }

    fn size(&self, file: &str) -> Result<u64> {
        Ok(fs::metadata(self.0.join(file))?.len())
    }

    fn read(&self, file: &str) -> Result<Vec<u8>> {
        Ok(fs::read(self.0.join(file))?)
    }

    fn is_executable(&self, file: &str) -> Result<bool> {
        Ok(fs::metadata(self.0.join(file))?.mode() & 0o100 != 0)
    }

    fn target(&self, link: &str) -> Result<String> {
        Ok(fs::read_link(self.0.join(link))?.to_string_lossy().into_owned())
    }
}

pub struct Commit<'a> {
    repository: &'a git2::Repository,
    /// libgit2 caches only small trees, and would read all of `roles` again for each role.
    folders: RefCell<HashMap<String, git2::Tree<'a>>>,
}

impl<'a> Commit<'a> {
    pub fn new(repository: &'a git2::Repository, tree: git2::Tree<'a>) -> Self {
        Self { repository, folders: RefCell::new([(String::new(), tree)].into()) }
    }

    fn folder(&self, path: &str) -> Result<git2::Tree<'a>> {
        if let Some(tree) = self.folders.borrow().get(path) {
            return Ok(tree.clone());
        }
        let tree = self.repository.find_tree(self.entry(path)?.id())?;
        self.folders.borrow_mut().insert(path.into(), tree.clone());
        Ok(tree)
    }

    fn entry(&self, path: &str) -> Result<git2::TreeEntry<'static>> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok(self.folder(folder)?.get_path(Path::new(name))?)
    }
}

impl Source for Commit<'_> {
    fn list(&self, folder: &str) -> Result<Listing> {
        let tree = self.folder(folder)?;
        let entries = tree.iter().map(|entry| {
            let kind = match entry.filemode() & 0o170_000 {
                0o100_000 => Kind::File,
                0o040_000 => Kind::Folder,
                0o120_000 => Kind::Link,
                _ => Kind::Other,
            };
            (String::from_utf8_lossy(entry.name_bytes()).into_owned(), kind)
        });
        Ok(entries.collect())
    }

    fn size(&self, file: &str) -> Result<u64> {
        Ok(self.repository.odb()?.read_header(self.entry(file)?.id())?.0 as u64)
    }

    fn read(&self, file: &str) -> Result<Vec<u8>> {
        Ok(self.repository.find_blob(self.entry(file)?.id())?.content().to_vec())
    }

    fn is_executable(&self, file: &str) -> Result<bool> {
        Ok(self.entry(file)?.filemode() & 0o100 != 0)
    }

    fn target(&self, link: &str) -> Result<String> {
        ensure!(self.size(link)? <= libc::PATH_MAX as u64, "its target is longer than any path");
        Ok(String::from_utf8(self.read(link)?)?)
    }
}

/// A source with limits on size, which lists each folder once.
pub struct Files<'a> {
    pub source: &'a dyn Source,
    listings: RefCell<HashMap<String, Rc<Listing>>>,
    left: Rc<Cell<u64>>,
}

impl<'a> Files<'a> {
    pub fn new(source: &'a dyn Source) -> Self {
        Self { source, listings: RefCell::default(), left: Rc::new(Cell::new(MAX_TOTAL)) }
    }

    /// Another source, within the same limit.
    pub fn beside<'b>(&self, source: &'b dyn Source) -> Files<'b> {
        Files { source, listings: RefCell::default(), left: self.left.clone() }
    }

    pub fn list(&self, folder: &str) -> Result<Rc<Listing>> {
        let mut listings = self.listings.borrow_mut();
        if let Some(listing) = listings.get(folder) {
            return Ok(listing.clone());
        }
        let listing = self.source.list(folder);
        let listing = Rc::new(listing.with_context(|| format!("can't list `./{folder}`"))?);
        listings.insert(folder.to_owned(), listing.clone());
        Ok(listing)
    }

    /// Counts a YAML file as what it expands to.
    pub fn parse(&self, file: &str, bytes: &[u8]) -> Result<Node, Problem> {
        let root = node::parse(file, bytes)?;
        let (weight, left) = (root.weight(), self.left.get());
        self.left.set(left.saturating_sub(weight.min(MAX_EXPANDED)));
        let message = match weight {
            _ if weight > MAX_EXPANDED => {
                format!("the file expands to over {}; shorten its keys, or split it", ByteSize(MAX_EXPANDED))
            }
            _ if weight > left => format!("the file takes the lab's files beyond {}; remove some", ByteSize(MAX_TOTAL)),
            _ => return Ok(root),
        };
        Err(root.place.problem(message))
    }

    /// Counts bytes that the catalog will hold. The error ends a sentence about what takes them.
    pub fn spend(&self, bytes: u64) -> Result<(), String> {
        let left = self.left.get().checked_sub(bytes);
        self.left.set(left.ok_or_else(|| format!("takes the lab's files beyond {}", ByteSize(MAX_TOTAL)))?);
        Ok(())
    }

    /// The error ends a sentence about the file.
    pub fn read(&self, file: &str, limit: u64) -> Result<Vec<u8>, String> {
        let unreadable = |error| format!("can't be read: {error:#}");
        let too_much = |why| format!("{why}; download large files in a `run` step");
        let size = self.source.size(file).map_err(unreadable)?;
        if size > limit {
            return Err(too_much(format!("is larger than {}", ByteSize(limit))));
        }
        self.spend(size).map_err(too_much)?;
        self.source.read(file).map_err(unreadable)
    }
}
