//! What a role expands to, and where each part was set. Nothing is rendered, so no secret is near.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use utoipa::ToSchema;

use super::attributes::{Attributes, Layer};
use super::library::Library;
use super::node::Name;
use super::{Place, Role, Step, Template, Variant, assemble};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub role: String,
    pub version: String,
    pub description: String,
    pub image: String,
    /// The lab's; null for a working folder.
    pub commit: Option<String>,
    /// In the order in which they run.
    pub recipes: Vec<ExplainedRecipe>,
    /// Each value that is not a map with keys, by name.
    pub attributes: Vec<ExplainedAttribute>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ExplainedRecipe {
    pub name: String,
    pub from: Option<RecipeOrigin>,
    /// Each role that lists it, and each recipe that needs it.
    pub wanted_by: Vec<RecipeReference>,
    pub steps: Vec<ExplainedStep>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RecipeOrigin {
    pub git: String,
    pub commit: String,
    pub path: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RecipeReference {
    /// `role` or `recipe`.
    pub kind: String,
    pub name: String,
    pub at: LabLine,
}

/// A step as it is written, with its templates unrendered.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ExplainedStep {
    pub action: String,
    /// The action's value, such as a path or a command.
    pub subject: String,
    pub when: Option<String>,
    pub creates: Option<String>,
    pub only_if: Option<String>,
    pub unless: Option<String>,
    pub restart: Vec<String>,
    pub each_bench: bool,
    /// Names only.
    pub secrets: Vec<String>,
    pub at: LabLine,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ExplainedAttribute {
    #[serde(flatten)]
    pub set: Assignment,
    /// What it replaces, the latest first.
    pub overrides: Vec<Assignment>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Assignment {
    /// As a template reads it, such as `nginx.port`.
    pub name: String,
    pub value: Json,
    pub at: LabLine,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LabLine {
    /// In the lab, or `URL@COMMIT/PATH` in another repository.
    pub file: String,
    pub line: usize,
}

impl From<&Place> for LabLine {
    fn from(place: &Place) -> Self {
        LabLine { file: place.file.to_string(), line: place.line }
    }
}

impl std::fmt::Display for LabLine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// `role` was assembled from `library`.
pub(super) fn of_role(library: &Library, role: &Role, commit: &str) -> Explanation {
    let name = Variant::of(&role.name).role;
    let (roles, recipes) = assemble::expand(library, name, &library.roles.entries[name]);
    let listed = roles.names.iter().zip(&roles.order).map(|(name, file)| ("role", *name, &file.recipes));
    let needed = recipes.names.iter().zip(&recipes.order).map(|(name, file)| ("recipe", *name, &file.needs));
    let references: Vec<(_, _, &Name)> =
        listed.chain(needed).flat_map(|(kind, name, all)| all.iter().map(move |to| (kind, name, to))).collect();
    let explained = recipes.order.iter().map(|file| ExplainedRecipe {
        name: file.recipe.name.clone(),
        from: file.from.as_ref().map(|from| RecipeOrigin {
            git: from.pin.address.to_string(),
            commit: from.pin.commit.clone(),
            path: from.path.clone(),
        }),
        wanted_by: references
            .iter()
            .filter(|(_, _, to)| to.text == file.recipe.name)
            .map(|&(kind, name, to)| RecipeReference { kind: kind.into(), name: name.into(), at: (&to.place).into() })
            .collect(),
        steps: file.recipe.steps.iter().map(step).collect(),
    });
    let layers = assemble::layers(&roles.order, &recipes.order);
    Explanation {
        role: role.name.clone(),
        version: role.version.clone(),
        description: role.description.clone(),
        image: role.image.name.clone(),
        commit: Some(commit.to_owned()).filter(|commit| !commit.is_empty()),
        recipes: explained.collect(),
        attributes: leaves(&role.attributes, &[]).iter().filter_map(|path| attribute(&layers, path)).collect(),
    }
}

fn step(step: &Step) -> ExplainedStep {
    let written = |template: &Template| template.source.clone();
    ExplainedStep {
        action: step.key.into(),
        subject: step.action.words(written).1,
        when: step.when.as_ref().map(|when| written(&when.0)),
        creates: step.creates.as_ref().map(written),
        only_if: step.only_if.as_ref().map(written),
        unless: step.unless.as_ref().map(written),
        restart: step.restart.iter().map(written).collect(),
        each_bench: step.each_bench,
        secrets: step.secrets.clone(),
        at: (&step.place).into(),
    }
}

fn leaves(map: &Attributes, above: &[String]) -> Vec<Vec<String>> {
    let below = |(key, value): (&String, &Json)| {
        let path = [above, std::slice::from_ref(key)].concat();
        match value {
            Json::Object(inner) if !inner.is_empty() => leaves(inner, &path),
            _ => vec![path],
        }
    };
    map.iter().flat_map(below).collect()
}

fn attribute(layers: &[&Layer], path: &[String]) -> Option<ExplainedAttribute> {
    let mut history = layers.iter().rev().filter_map(|layer| assignment(layer, path));
    Some(ExplainedAttribute { set: history.next()?, overrides: history.collect() })
}

/// What a layer puts at `path`, or in place of a map on the way there.
fn assignment(layer: &Layer, path: &[String]) -> Option<Assignment> {
    let (mut value, mut depth) = (layer.values.get(&path[0])?, 1);
    while let (Some(key), Json::Object(map)) = (path.get(depth), value) {
        (value, depth) = (map.get(key)?, depth + 1);
    }
    let path = &path[..depth];
    let mut name = path[0].clone();
    for key in &path[1..] {
        name += &if super::step::is_variable(key) { format!(".{key}") } else { format!("[{}]", Json::from(&**key)) };
    }
    Some(Assignment { name, value: value.clone(), at: layer.places.get(path)?.into() })
}
