//! One state of the lab, read and checked.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;

use super::assemble::{self, Assembled, Assembly};

use super::graph::Walk;
use super::library::Library;
use super::repositories::{self, Fetching, Lookup, Pins, Repositories};
use super::source::{Source, WorkingFolder};
use super::{CheckedJob, Explanation, Hosts, OwnHosts, Problem, Role, Variant, explain, job};

pub struct Catalog {
    /// Empty for a working folder.
    pub commit: String,
    library: Library,
    roles: BTreeMap<String, Assembled>,
    /// Each [`Variant`] that was asked for; all pairs would be too many to assemble ahead.
    variants: Mutex<HashMap<String, Assembled>>,
    jobs: BTreeMap<String, CheckedJob>,
    problems: Vec<Problem>,
    pins: Pins,
}

impl Catalog {
    /// Reads a working folder as it is, with its uncommitted edits. Recipes from other
    /// repositories are fetched into the user's cache folder.
    pub fn from_dir(dir: &Path) -> Result<Self> {
        Self::from_dir_with(dir, &repositories::user_cache(), OwnHosts)
    }

    /// Like [`Self::from_dir`], but reaches other repositories as a server with these `hosts` does.
    pub fn from_dir_as_server(dir: &Path, hosts: impl Hosts + 'static) -> Result<Self> {
        Self::from_dir_with(dir, &repositories::user_cache(), hosts)
    }

    pub(super) fn from_dir_with(dir: &Path, cache: &Path, hosts: impl Hosts + 'static) -> Result<Self> {
        let shown = dir.display();
        let context = || format!("can't read the lab in {shown}");
        dir.read_dir().with_context(context)?;
        ensure!(
            dir.join("roles").exists(),
            "{shown} has no `roles/` folder, so it is not a lab; \
             name the lab's folder, or make one with `benchyard init`"
        );
        let load = |lookup: &Lookup<'_>| Self::load(&WorkingFolder(dir), String::new(), lookup);
        Repositories::new(cache.to_owned(), hosts).load(Fetching::default(), load).with_context(context)
    }

    pub(super) fn load(source: &dyn Source, commit: String, lookup: &Lookup<'_>) -> Result<Self> {
        let library = Library::load(source, lookup)?;
        let mut assembly = Assembly::default();
        let mut roles = BTreeMap::new();
        for (name, entry) in &library.roles.entries {
            let role = assemble::role(&library, &library.images, Variant::of(name), entry, &mut assembly);
            roles.insert(name.clone(), role);
        }

        // Recipes and images that no role uses are checked too.
        let mut recipes = Walk::new(&library.recipes, |recipe| &recipe.needs);
        for (name, entry) in &library.recipes.entries {
            recipes.enter(name, entry);
        }
        let of_images = library.images.entries.values().flat_map(|entry| &entry.problems);
        let of_roles = roles.values().filter_map(|role| role.as_ref().err()).flatten();
        let mut problems = recipes.problems;
        problems.extend(of_images.chain(of_roles).chain(&library.strays).cloned());
        let jobs = job::link(&library.jobs);
        problems.extend(jobs.values().filter_map(|job| job.as_ref().err()).flatten().cloned());
        let (problems, pins) = (assemble::tidy(problems), lookup.pins());
        Ok(Self { commit, library, roles, variants: Mutex::default(), jobs, problems, pins })
    }

    pub(super) fn pins(&self) -> &Pins {
        &self.pins
    }

    /// False while a recipe's repository is not fetched: the same commit may read better later.
    pub fn is_complete(&self) -> bool {
        self.pins.lacking.is_empty()
    }

    /// All problems, by place, each once.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// In alphabetical order, broken roles included.
    pub fn role_names(&self) -> impl Iterator<Item = &str> {
        self.library.roles.names()
    }

    /// Each job, or the problems that break it.
    pub fn jobs(&self) -> &BTreeMap<String, CheckedJob> {
        &self.jobs
    }

    /// In alphabetical order, broken images included.
    pub fn image_names(&self) -> impl Iterator<Item = &str> {
        self.library.images.names()
    }

    /// A role, or the problems that break it. `web@other` is the role `web` on the image `other`.
    pub fn role(&self, name: &str) -> Option<Result<Arc<Role>, Vec<Problem>>> {
        self.roles.get(name).cloned().or_else(|| self.role_from(self, name))
    }

    /// A role as `other` defines it, but on the images of this catalog.
    pub fn role_from(&self, other: &Catalog, name: &str) -> Option<Result<Arc<Role>, Vec<Problem>>> {
        let (variant, images) = (Variant::of(name), &self.library.images);
        let known = variant.image.is_none_or(|image| images.entries.contains_key(image))
            && variant.commit.is_none_or(|commit| other.commit.starts_with(commit));
        let entry = other.library.roles.entries.get(variant.role).filter(|_| known)?;
        let assemble = || assemble::role(&other.library, images, variant, entry, &mut Assembly::default());
        if !other.is_complete() {
            return Some(assemble());
        }
        Some(self.variants.lock().entry(name.to_owned()).or_insert_with(assemble).clone())
    }

    /// The roles, recipes and image that one of its roles is made of, such as `recipes/nginx`.
    pub(super) fn sources_of(&self, role: &Role) -> Vec<String> {
        let (roles, recipes) = assemble::expand(&self.library, &role.name, &self.library.roles.entries[&role.name]);
        let roles = roles.names.iter().map(|name| format!("roles/{name}"));
        let recipes = recipes.names.iter().map(|name| format!("recipes/{name}"));
        roles.chain(recipes).chain([format!("images/{}", role.image.name)]).collect()
    }

    /// What a role expands to and why. The error lists what breaks it.
    pub fn explain(&self, name: &str) -> Option<Result<Explanation>> {
        Some(match self.role(name)? {
            Ok(role) => Ok(explain::of_role(&self.library, &role, &self.commit)),
            Err(problems) => {
                let lines: String = problems.iter().map(|problem| format!("\n  {problem}")).collect();
                Err(anyhow!("role {name} is broken in the lab:{lines}"))
            }
        })
    }
}

impl fmt::Debug for Catalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Catalog")
            .field("commit", &self.commit)
            .field("roles", &self.roles.keys())
            .field("problems", &self.problems)
            .finish_non_exhaustive()
    }
}
