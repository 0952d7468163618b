//! Reads an `ansible` step: its playbook and its variables.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value as Json;

use super::attributes::{self, Attributes};
use super::fields::{Field, Fields};
use super::folder::Folder;
use super::node::{self, Node, Value};
use super::{Problem, Role, Scope, Template, Tree, step};
use crate::yaml;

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
