//! Where a recipe's steps find their files.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::fields::Field;
use super::source::{Files, Kind};
use super::{Content, Place, Template, Tree, render};
use crate::yaml;

pub const MAX_FILE: u64 = 64 << 20;
const MAX_TEMPLATE: u64 = 1 << 20;

/// A folder of the lab or of another repository. Methods take paths inside it.
pub struct Root<'a> {
    pub files: &'a Files<'a>,
    pub path: String,
    /// Stands before paths in messages; empty for the lab.
    pub label: String,
}

/// Why a path leads to nothing of use.
pub enum Miss {
    /// With a "did you mean", or nothing.
    Absent(String),
    Unusable(String),
}

pub fn join(folder: &str, name: &str) -> String {
    format!("{folder}/{name}").trim_matches('/').to_owned()
}

/// `text` from `start`, without `.` and `..`. `None` if it leaves the folder that `start` is in.
pub fn inside(start: &str, text: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in start.split('/').chain(text.split('/')) {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop()?,
            _ => parts.push(part),
        }
    }
    (!text.starts_with('/')).then(|| parts.join("/"))
}

impl Root<'_> {
    pub fn shown(&self, path: &str) -> String {
        format!("{}{}", self.label, join(&self.path, path))
    }

    /// Walks down by listings, so that no link is ever followed.
    pub fn find(&self, path: &str, wanted: Kind) -> Result<(), Miss> {
        let (mut reached, mut kind) = (String::new(), Kind::Folder);
        let instead = |path: &str, kind: Kind, what| format!("`{}` {}", self.shown(path), kind.instead_of(what));
        for part in path.split('/').filter(|part| !part.is_empty()) {
            if kind != Kind::Folder {
                return Err(Miss::Unusable(instead(&reached, kind, "folder")));
            }
            let entries = self.files.list(&join(&self.path, &reached));
            let entries = entries.map_err(|error| Miss::Unusable(format!("{error:#}")))?;
            let absent = || Miss::Absent(yaml::did_you_mean(part, entries.keys().map(String::as_str)));
            (reached, kind) = (join(&reached, part), *entries.get(part).ok_or_else(absent)?);
        }
        if kind != wanted {
            return Err(Miss::Unusable(instead(path, kind, if wanted == Kind::File { "file" } else { "folder" })));
        }
        Ok(())
    }

    pub fn load(&self, path: &str, limit: u64) -> Result<Vec<u8>, String> {
        match self.files.read(&join(&self.path, path), limit) {
            Ok(bytes) if bytes.starts_with(b"version https://git-lfs.github.com/spec/") => {
                Err(format!("`{}` is a Git LFS pointer; commit the file itself", self.shown(path)))
            }
            Ok(bytes) => Ok(bytes),
            Err(why) => Err(format!("`{}` {why}", self.shown(path))),
        }
    }
}

/// The recipe's folder in the lab, lying over the one that `from` names.
pub struct Folder<'a> {
    /// The upper one first.
    roots: Vec<Root<'a>>,
    verbatim: HashMap<String, Content>,
    tree: Option<Option<Arc<Tree>>>,
}

impl<'a> Folder<'a> {
    pub fn new(roots: Vec<Root<'a>>) -> Self {
        Self { roots, verbatim: HashMap::new(), tree: None }
    }

    /// See [`Files::spend`].
    pub fn spend(&self, bytes: u64) -> Result<(), String> {
        self.roots[0].files.spend(bytes)
    }

    pub fn file(&mut self, source: Field<'_>) -> Option<Content> {
        let (root, path) = self.resolve("files/", source)?;
        if let Some(content) = self.verbatim.get(&path) {
            return Some(content.clone());
        }
        let bytes = root.load(&path, MAX_FILE).map_err(|why| source.complain(why)).ok()?;
        let sum = hex::encode(Sha256::digest(&bytes));
        let content = Content::Verbatim(Bytes::from(bytes), sum);
        self.verbatim.insert(path, content.clone());
        Some(content)
    }

    pub fn template(&self, source: Field<'_>) -> Option<Content> {
        let (root, path) = self.resolve("templates/", source)?;
        let bytes = root.load(&path, MAX_TEMPLATE).map_err(|why| source.complain(why)).ok()?;
        let path = root.shown(&path);
        let Ok(text) = String::from_utf8(bytes) else {
            return source.refuse(format!("`{path}` is not UTF-8; convert it, or copy it with `file`"));
        };
        let template = Template {
            // An editor's byte order mark would break a `#!` line.
            source: text.trim_start_matches('\u{feff}').to_owned(),
            place: Place::start_of(&path),
        };
        let checked = render::check_template(&template);
        checked.map_err(|problem| source.report.add(problem)).ok()?;
        Some(Content::Rendered(template))
    }

    /// All of the folder, packed once however many steps ask.
    pub fn tree(&mut self, asking: Field<'_>) -> Option<Arc<Tree>> {
        let pack = || Tree::pack(&self.roots).map(Arc::new).map_err(|error| asking.complain(format!("{error:#}"))).ok();
        self.tree.get_or_insert_with(pack).clone()
    }

    /// The file that `source` names from the subfolder `start`, and the root that has it.
    pub fn resolve(&self, start: &str, source: Field<'_>) -> Option<(&Root<'a>, String)> {
        let text = source.text()?;
        let Some(path) = inside(start, text) else {
            let own = &self.roots[0].path;
            return source.refuse(format!("`{text}` is outside the recipe; put the file in `{own}/{start}`"));
        };
        let mut mend = String::new();
        for root in &self.roots {
            match root.find(&path, Kind::File) {
                Ok(()) => return Some((root, path)),
                Err(Miss::Unusable(why)) => return source.refuse(why),
                Err(Miss::Absent(near)) if mend.is_empty() => mend = near,
                Err(Miss::Absent(_)) => {}
            }
        }
        if mend.is_empty() {
            let start = if start.is_empty() { "folder".to_owned() } else { format!("`{start}`") };
            mend = format!("; `{}` starts at the recipe's {start}", source.key);
        }
        let tried: Vec<_> = self.roots.iter().map(|root| format!("`{}`", root.shown(&path))).collect();
        source.refuse(format!("there is no {}{mend}", tried.join(" or ")))
    }
}
