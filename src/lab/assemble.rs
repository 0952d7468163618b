//! Joins a role's file with its image, its included roles and its recipes.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::attributes::{self, Attributes, Layer};
use super::dry_run::{self, DryRun};
use super::fields::Report;
use super::graph::Walk;
use super::library::{Entry, Library, Shelf};
use super::model::ImageSource;
use super::recipe::RecipeFile;
use super::role::RoleFile;
use super::{Image, Place, PoolSize, Problem, Role, Variant, reads, version};
use crate::units::ByteSize;

/// Each role has its own copy of the attributes and the problems of all that it includes.
const MAX_TOTAL: u64 = 512 << 20;

pub type Assembled = Result<Arc<Role>, Vec<Problem>>;

pub fn tidy(mut problems: Vec<Problem>) -> Vec<Problem> {
    problems.sort();
    problems.dedup();
    problems
}

/// The roles that a role includes, and all their recipes.
pub fn expand<'a>(
    library: &'a Library,
    name: &'a str,
    entry: &'a Entry<RoleFile>,
) -> (Walk<'a, RoleFile>, Walk<'a, RecipeFile>) {
    let mut roles = Walk::new(&library.roles, |role| &role.include);
    roles.enter(name, entry);
    let mut recipes = Walk::new(&library.recipes, |recipe| &recipe.needs);
    for reference in roles.order.iter().flat_map(|role| &role.recipes) {
        recipes.follow(reference);
    }
    (roles, recipes)
}

/// Each overrides those before it.
pub fn layers<'a>(roles: &[&'a RoleFile], recipes: &[&'a RecipeFile]) -> Vec<&'a Layer> {
    let defaults = recipes.iter().flat_map(|recipe| &recipe.attributes);
    defaults.chain(roles.iter().map(|role| &role.attributes)).collect()
}

/// What the roles of one catalog share.
#[derive(Default)]
pub struct Assembly {
    dry_run: DryRun,
    weight: u64,
}

/// `images` are the main branch's, whichever commit `library` is from.
pub fn role(
    library: &Library,
    images: &Shelf<Arc<Image>>,
    variant: Variant,
    entry: &Entry<RoleFile>,
    assembly: &mut Assembly,
) -> Assembled {
    let (roles, recipes) = expand(library, variant.role, entry);
    let problems = roles.problems.iter().chain(&recipes.problems);
    assembly.weight += problems.map(|problem| (size_of::<Problem>() + problem.message.len()) as u64).sum::<u64>();
    assembly.weight += layers(&roles.order, &recipes.order).iter().map(|layer| layer.weight).sum::<u64>();
    if assembly.weight > MAX_TOTAL {
        let limit = ByteSize(MAX_TOTAL);
        let message =
            format!("with this one, the lab's roles expand to over {limit}; move large attributes into files");
        return Err(vec![Place::start_of(&format!("roles/{}.yaml", variant.role)).problem(message)]);
    }
    let mut problems = [roles.problems, recipes.problems].concat();
    let Some(file) = &entry.value else {
        return Err(tidy(problems));
    };
    // With a file unread or a key misspelt, attributes would seem undefined that aren't.
    let attributes_known = roles.complete
        && recipes.complete
        && !roles.order.iter().any(|role| role.misspelt)
        && !recipes.order.iter().any(|recipe| recipe.misspelt);

    let swap = variant.image.and_then(|image| images.entries.get(image));
    let image = swap.or_else(|| {
        let found = images.find(file.image.as_ref()?);
        found.map_err(|problem| problems.push(problem)).ok()
    });
    problems.extend(image.iter().flat_map(|image| image.problems.iter().cloned()));
    let image = image.and_then(|image| image.value.clone());

    if let (Some(image), Some(named), None) = (&image, &file.image, swap)
        && let ImageSource::ReadyMade { vm, container } = &image.source
        && let Some(lacking) = [("vm", vm.is_none()), ("container", container.is_none())]
            .into_iter()
            .find_map(|(kind, lacks)| lacks.then_some(kind))
        && file.runs_on == [lacking]
    {
        problems.push(named.place.problem(format!(
            "the role runs on `{lacking}`, but image `{}` has no `{lacking}`; add one, or change `runs_on`",
            image.name
        )));
    }

    let mut attributes = Attributes::new();
    for layer in layers(&roles.order, &recipes.order) {
        attributes::merge(&mut attributes, &layer.values);
    }
    // Another crate may turn on serde_json's `preserve_order`; key order must not count.
    attributes.sort_keys();
    attributes.values_mut().for_each(serde_json::Value::sort_all_objects);

    let recipe_reads = recipes.order.iter().flat_map(|recipe| &recipe.reads);
    let mut paths: BTreeSet<_> = recipe_reads.map(String::as_str).collect();
    if let Some(ready) = &file.ready {
        let (found, report) = (reads::of_template(&ready.source), Report::default());
        dry_run::check_reserved(ready, &found, &[], &report);
        problems.extend(report.into_problems());
        paths.extend(found.iter().map(|read| read.path));
    }

    let name = variant.to_string();
    if attributes_known {
        let subject = dry_run::Subject::new(&name, &attributes, image.as_deref());
        problems.extend(assembly.dry_run.check(&subject, &recipes.order, file.ready.as_ref()));
    }
    let Some(image) = image.filter(|_| problems.is_empty()) else {
        return Err(tidy(problems));
    };
    let values = version::of_seen(&attributes, recipes.order.iter().flat_map(|file| &file.recipe.steps), paths);
    Ok(Arc::new(Role {
        name,
        version: version::of_role(file, &image, &recipes.order, &values),
        description: file.description.clone(),
        image,
        recipes: recipes.order.iter().map(|file| file.recipe.clone()).collect(),
        attributes,
        runs_on: file.runs_on.clone(),
        size: file.size,
        network: file.network,
        ready: file.ready.clone(),
        ready_timeout: file.ready_timeout,
        boot_timeout: file.boot_timeout,
        pool: if variant.is_plain() { file.pool } else { PoolSize { warm: 0, auto: None, ..file.pool } },
        snapshot: file.snapshot,
        layers: file.layers,
        rebuild_every: file.rebuild_every,
    }))
}
