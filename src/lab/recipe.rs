//! Reads `recipes/NAME/recipe.yaml` and the files that its steps name.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::attributes::{self, Layer};
use super::fields::{Field, Fields};
use super::folder::{Folder, Root};
use super::from::Origin;
use super::node::Name;
use super::repositories::Lookup;
use super::source::Files;
use super::{Recipe, dry_run, reads, step, version};

pub const KEYS: &[&str] = &["description", "from", "needs", "attributes", "steps"];

const MAX_STEPS: usize = 1000;

/// A recipe, and what every role that uses it would otherwise work out again.
pub struct RecipeFile {
    pub recipe: Arc<Recipe>,
    pub from: Option<Origin>,
    pub needs: Vec<Name>,
    /// The other repository's, then the lab's.
    pub attributes: Vec<Layer>,
    /// Whether a key was unknown, so that something may be missing here.
    pub misspelt: bool,
    /// The dotted paths that its templates can read.
    pub reads: BTreeSet<String>,
    /// Its share of a role's version.
    pub digest: Vec<u8>,
}

pub fn read(name: &str, root: Field<'_>, files: &Files<'_>, lookup: &Lookup<'_>) -> Option<RecipeFile> {
    let own = root.map(KEYS)?;
    let own_root = Root { files, path: format!("recipes/{name}"), label: String::new() };
    let Some(from) = own.get("from") else {
        return join(name, &[own], Folder::new(vec![own_root]));
    };
    let origin = Origin::read(from)?;
    let recipe = origin.open(from, files, lookup, |their_root, document| {
        let theirs = match document {
            Some(node) => Some(root.report.root("recipe", node).map(KEYS)?),
            None if own.has("steps") || own.misspelt => None,
            None => {
                let folder = their_root.shown("");
                return from.refuse(format!(
                    "`{folder}` has no `recipe.yaml`; check `path`, or add `steps` here, such as `- ansible: site.yml`"
                ));
            }
        };
        if let Some(further) = theirs.and_then(|theirs| theirs.get("from")) {
            return further.refuse("a recipe from another repository can't have `from`; name that one in the lab");
        }
        join(name, &Vec::from_iter(theirs.into_iter().chain([own])), Folder::new(vec![own_root, their_root]))
    })?;
    Some(RecipeFile { from: Some(origin), ..recipe })
}

/// One recipe of these files, in their order.
fn join(name: &str, documents: &[Fields<'_>], mut folder: Folder<'_>) -> Option<RecipeFile> {
    let (mut steps, report) = (Vec::new(), documents[0].whole.report);
    for fields in documents {
        fields.read("description", Field::text);
        if let Some(extra) = fields.read("steps", |steps| steps.items().nth(MAX_STEPS)) {
            return extra.refuse(format!("a recipe has at most {MAX_STEPS} steps; split it"));
        }
        steps.extend(fields.list("steps", |item| step::read(item, &mut folder)).into_iter().flatten());
    }

    let mut paths = BTreeSet::new();
    for step in &steps {
        for (template, found) in reads::of_step(step) {
            dry_run::check_reserved(template, &found, &step.secrets, report);
            paths.extend(found.iter().map(|read| read.path.to_owned()));
        }
    }
    Some(RecipeFile {
        from: None,
        misspelt: documents.iter().any(|fields| fields.misspelt),
        needs: documents.iter().flat_map(|fields| fields.list("needs", Field::name)).collect(),
        attributes: documents.iter().filter_map(|fields| fields.read("attributes", attributes::read)).collect(),
        reads: paths,
        digest: version::of_steps(&steps),
        recipe: Arc::new(Recipe { name: name.to_owned(), steps }),
    })
}
