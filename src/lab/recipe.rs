//! Reads `recipes/NAME/recipe.yaml` and the files that its steps name.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::attributes::{self, Attributes};
use super::fields::Field;
use super::node::Name;
use super::source::{Files, Kind};
use super::{Content, Place, Recipe, Template, dry_run, reads, render, step, version};
use crate::yaml;

pub const KEYS: &[&str] = &["description", "needs", "attributes", "steps"];

const MAX_STEPS: usize = 1000;
const MAX_FILE: u64 = 64 << 20;
const MAX_TEMPLATE: u64 = 1 << 20;

/// A recipe, and what every role that uses it would otherwise work out again.
pub struct RecipeFile {
    pub recipe: Arc<Recipe>,
    pub needs: Vec<Name>,
    pub attributes: Attributes,
    /// Whether a key was unknown, so that something may be missing here.
    pub misspelt: bool,
    /// The dotted paths that its templates can read.
    pub reads: BTreeSet<String>,
    /// Its share of a role's version.
    pub digest: Vec<u8>,
}

pub fn read(name: &str, root: Field<'_>, files: &Files<'_>) -> Option<RecipeFile> {
    let fields = root.map(KEYS)?;
    fields.read("description", Field::text);
    if let Some(extra) = fields.read("steps", |steps| steps.items().nth(MAX_STEPS)) {
        return extra.refuse(format!("a recipe has at most {MAX_STEPS} steps; split it"));
    }
    let mut folder = Folder { path: format!("recipes/{name}"), files, verbatim: HashMap::new() };
    let steps = fields.list("steps", |item| step::read(item, &mut folder));
    let steps: Vec<_> = steps.into_iter().flatten().collect();

    let mut paths = BTreeSet::new();
    for step in &steps {
        let in_when = step.when.iter().map(|when| (&when.0, reads::of_expression(&when.0.source)));
        let in_rest = step.templates().into_iter().map(|text| (text, reads::of_template(&text.source)));
        for (template, found) in in_when.chain(in_rest) {
            dry_run::check_reserved(template, &found, &step.secrets, root.report);
            paths.extend(found.iter().map(|read| read.path.to_owned()));
        }
    }
    Some(RecipeFile {
        misspelt: fields.misspelt,
        needs: fields.list("needs", Field::name),
        attributes: fields.read("attributes", attributes::read).unwrap_or_default(),
        reads: paths,
        digest: version::of_steps(&steps),
        recipe: Arc::new(Recipe { name: name.to_owned(), steps }),
    })
}

/// Where a recipe's steps find their `source`.
pub struct Folder<'a> {
    path: String,
    files: &'a Files<'a>,
    verbatim: HashMap<String, Content>,
}

impl Folder<'_> {
    pub fn file(&mut self, source: Field<'_>) -> Option<Content> {
        let path = self.resolve("files", source)?;
        if let Some(content) = self.verbatim.get(&path) {
            return Some(content.clone());
        }
        let bytes = self.load(&path, MAX_FILE, source)?;
        let sum = hex::encode(Sha256::digest(&bytes));
        let content = Content::Verbatim(Bytes::from(bytes), sum);
        self.verbatim.insert(path, content.clone());
        Some(content)
    }

    pub fn template(&self, source: Field<'_>) -> Option<Content> {
        let path = self.resolve("templates", source)?;
        let Ok(text) = String::from_utf8(self.load(&path, MAX_TEMPLATE, source)?) else {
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

    fn load(&self, path: &str, limit: u64, source: Field<'_>) -> Option<Vec<u8>> {
        match self.files.read(path, limit) {
            Ok(bytes) if bytes.starts_with(b"version https://git-lfs.github.com/spec/") => {
                source.refuse(format!("`{path}` is a Git LFS pointer; commit the file itself"))
            }
            Ok(bytes) => Some(bytes),
            Err(why) => source.refuse(format!("`{path}` {why}")),
        }
    }

    /// Walks down from the recipe's folder by listings, so that no link is ever followed.
    fn resolve(&self, start: &str, source: Field<'_>) -> Option<String> {
        let text = source.text()?;
        let outside =
            || source.refuse(format!("`{text}` is outside the recipe; put the file in `{}/{start}/`", self.path));
        if text.starts_with('/') {
            return outside();
        }
        let mut parts = vec![start];
        for part in text.split('/') {
            match part {
                "" | "." => {}
                ".." if parts.pop().is_none() => return outside(),
                ".." => {}
                _ => parts.push(part),
            }
        }
        let wanted = format!("{}/{}", self.path, parts.join("/"));
        let (mut path, mut kind) = (self.path.clone(), Kind::Folder);
        for part in parts {
            let entries = match kind {
                Kind::Folder => self.files.list(&path),
                _ => return source.refuse(format!("`{path}` {}", kind.instead_of("folder"))),
            };
            let entries = entries.map_err(|error| source.complain(format!("{error:#}"))).ok()?;
            let Some(found) = entries.get(part) else {
                let mut mend = yaml::did_you_mean(part, entries.keys().map(String::as_str));
                if mend.is_empty() {
                    mend = format!("; `source` starts at the recipe's `{start}/`");
                }
                return source.refuse(format!("there is no `{wanted}`{mend}"));
            };
            (path, kind) = (format!("{path}/{part}"), *found);
        }
        match kind {
            Kind::File => Some(path),
            _ => source.refuse(format!("`{path}` {}", kind.instead_of("file"))),
        }
    }
}
