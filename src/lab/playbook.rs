//! Reads an `ansible` step: its playbook, the folder around it, and its variables.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use serde::Serialize;
use serde_json::Value as Json;
use sha2::{Digest, Sha256};

use super::attributes::{self, Attributes};
use super::fields::{Field, Fields};
use super::folder::{self, Folder, MAX_FILE, Root};
use super::library::yaml_stem;
use super::node::{self, Node, Value};
use super::source::Kind;
use super::{Problem, Role, Scope, Sha256Hex, Template, step};
use crate::yaml;

const MAX_ENTRIES: usize = 10_000;

#[derive(Clone, Debug, Serialize)]
pub struct Playbook {
    /// Inside the tree.
    pub path: String,
    pub tree: Arc<Tree>,
    pub vars: BTreeMap<String, Variable>,
    /// The bench's groups in the inventory. Empty: every group that a play names.
    pub groups: Vec<Template>,
}

#[derive(Clone, Debug, Serialize)]
pub enum Variable {
    Text(Template),
    /// A number, a boolean or null.
    Plain(Json),
    List(Vec<Variable>),
    Map(BTreeMap<String, Variable>),
}

impl Playbook {
    pub(super) fn templates(&self) -> Vec<&Template> {
        self.vars.values().flat_map(Variable::templates).chain(&self.groups).collect()
    }

    /// The role's attributes, with the step's `vars` merged over them.
    pub fn variables(&self, role: &Role, scope: &Scope) -> Result<Json, Problem> {
        let mut all = role.attributes.clone();
        attributes::merge(&mut all, &render_map(&self.vars, scope)?);
        Ok(all.into())
    }
}

impl Variable {
    fn read(field: Field<'_>) -> Option<Variable> {
        Some(match &field.node.value {
            Value::List(_) => Variable::List(field.items().filter_map(Variable::read).collect()),
            Value::Map(_) => Variable::Map(read_map(field)?),
            _ => match attributes::json(field.node) {
                Json::String(_) => Variable::Text(field.content()?),
                plain => Variable::Plain(plain),
            },
        })
    }

    fn templates(&self) -> Vec<&Template> {
        match self {
            Variable::Text(template) => vec![template],
            Variable::Plain(_) => Vec::new(),
            Variable::List(items) => items.iter().flat_map(Variable::templates).collect(),
            Variable::Map(entries) => entries.values().flat_map(Variable::templates).collect(),
        }
    }

    fn render(&self, scope: &Scope) -> Result<Json, Problem> {
        Ok(match self {
            Variable::Text(template) => scope.render(template)?.into(),
            Variable::Plain(value) => value.clone(),
            Variable::List(items) => items.iter().map(|item| item.render(scope)).collect::<Result<_, _>>()?,
            Variable::Map(entries) => render_map(entries, scope)?.into(),
        })
    }
}

fn read_map(field: Field<'_>) -> Option<BTreeMap<String, Variable>> {
    let entries = field.open_map()?.iter();
    Some(entries.filter_map(|(_, value)| Some((value.key.to_owned(), Variable::read(value)?))).collect())
}

fn render_map(entries: &BTreeMap<String, Variable>, scope: &Scope) -> Result<Attributes, Problem> {
    entries.iter().map(|(key, value)| Ok((key.clone(), value.render(scope)?))).collect()
}

pub(super) fn read(main: Field<'_>, fields: Fields<'_>, folder: &mut Folder<'_>) -> Option<Playbook> {
    let vars = fields.read("vars", |vars| {
        for (place, value) in vars.open_map()?.iter().filter(|(_, value)| !step::is_variable(value.key)) {
            vars.report.add(place.problem(format!("`{}` is not {}", value.key, step::VARIABLE)));
        }
        read_map(vars)
    });
    let groups = fields.list("groups", Field::template);
    let (root, path) = folder.resolve("", main)?;
    // Ansible's YAML has tags of its own, so a file that we can't parse is left for it to judge.
    if let Ok(bytes) = root.load(&path, yaml::MAX_BYTES as u64)
        && let Ok(document) = node::parse(&root.shown(&path), &bytes)
        && let Some(odd) = first_non_play(&document)
    {
        let message = "a playbook is a list of plays, each with `hosts`; put tasks under a play's `tasks`";
        main.report.add(odd.place.problem(message));
    }
    Some(Playbook { path, tree: folder.tree(main)?, vars: vars.unwrap_or_default(), groups })
}

fn first_non_play(document: &Node) -> Option<&Node> {
    let starts_play = |key: &str| matches!(key.rsplit('.').next(), Some("hosts" | "import_playbook" | "include"));
    let is_play =
        |node: &Node| matches!(&node.value, Value::Map(keys) if keys.iter().any(|(key, _)| starts_play(&key.text)));
    match &document.value {
        Value::List(plays) if !plays.is_empty() => plays.iter().find(|play| !is_play(play)),
        _ => Some(document),
    }
}

/// A recipe's whole folder but for `recipe.yaml`: there is no telling which files a playbook reads.
#[derive(Serialize)]
pub struct Tree {
    #[serde(skip)]
    pub tar: Bytes,
    /// Of the entries, and not of `tar`, whose bytes a new tar crate may change.
    sum: Sha256Hex,
}

impl fmt::Debug for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sum)
    }
}

impl Tree {
    /// Of roots that have the same path, the first counts.
    pub(super) fn pack(roots: &[Root<'_>]) -> Result<Tree> {
        let (mut archive, mut sum) = (tar::Builder::new(Vec::new()), Sha256::new());
        for (path, (kind, root)) in entries(roots)? {
            let (source, whole) = (root.files.source, folder::join(&root.path, &path));
            let unreadable = || format!("`{}` can't be read", root.shown(&path));
            let mut header = tar::Header::new_gnu();
            let (mode, content) = match kind {
                Kind::File => {
                    let content = root.load(&path, MAX_FILE).map_err(|why| anyhow!(why))?;
                    let mode = if source.is_executable(&whole).with_context(unreadable)? { 0o755 } else { 0o644 };
                    header.set_mode(mode);
                    header.set_size(content.len() as u64);
                    archive.append_data(&mut header, &path, &content[..]).with_context(unreadable)?;
                    (mode, content)
                }
                Kind::Link => {
                    let target = source.target(&whole).with_context(unreadable)?;
                    // Ansible would pass over a dangling `group_vars` in silence.
                    ensure!(
                        target.starts_with('/') || folder::inside(&format!("{path}/.."), &target).is_some(),
                        "`{}` links to `{target}`, outside the folder that the bench gets; \
                         put the files themselves there, or name a folder further up in `from`",
                        root.shown(&path)
                    );
                    header.set_entry_type(tar::EntryType::Symlink);
                    header.set_mode(0o777);
                    header.set_size(0);
                    archive.append_link(&mut header, &path, &target).with_context(unreadable)?;
                    (0o777, target.into_bytes())
                }
                // Git has no empty folders, and submodules are not fetched.
                Kind::Folder | Kind::Other => continue,
            };
            sum.update(format!("{path}\0{mode:o}\0{}\0", content.len()));
            sum.update(content);
        }
        Ok(Tree { tar: archive.into_inner()?.into(), sum: hex::encode(sum.finalize()) })
    }
}

fn entries<'a>(roots: &'a [Root<'a>]) -> Result<BTreeMap<String, (Kind, &'a Root<'a>)>> {
    let mut all = BTreeMap::new();
    for root in roots {
        let mut folders = vec![String::new()];
        while let Some(above) = folders.pop() {
            for (name, kind) in root.files.list(&folder::join(&root.path, &above))?.iter() {
                // Git itself writes none of these names, but a tree made by hand can hold them.
                let odd = matches!(name.as_str(), "." | ".." | ".git") || name.contains('/');
                if odd || (above.is_empty() && yaml_stem(name) == Some("recipe")) {
                    continue;
                }
                let path = folder::join(&above, name);
                let (upper, _) = *all.entry(path.clone()).or_insert((*kind, root));
                ensure!(
                    all.len() <= MAX_ENTRIES && path.len() <= 1024,
                    "`{}` has over {MAX_ENTRIES} files and folders, or too long a path; give the playbook a smaller folder",
                    root.shown("")
                );
                if (upper, *kind) == (Kind::Folder, Kind::Folder) {
                    folders.push(path);
                }
            }
        }
    }
    Ok(all)
}
