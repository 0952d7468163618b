//! The beginnings of a role that a layer can stand in for. Two with the same hash do the same to a
//! machine; where that can't be known, there is no prefix.

use std::collections::BTreeSet;

use super::version::{self, Hash};
use super::{Action, Role, Step, Template, is_plain, reads};

/// A role's first recipes, without their `each_bench` steps.
#[derive(Clone, Debug)]
pub struct Prefix {
    pub recipes: usize,
    pub steps: usize,
    /// No step of the snapshot comes after it.
    pub is_whole: bool,
    hash: Hash,
}

impl Prefix {
    /// The name of its result on `ground`, which is all that the first step finds.
    pub fn key(&self, ground: &str) -> String {
        hex::encode(version::hash(&(ground, self.hash)))
    }
}

/// `app.service` and `app` are one service.
pub fn service_name(written: &str) -> &str {
    written.trim_end_matches(".service")
}

fn restarted(step: &Step) -> impl Iterator<Item = &Template> {
    step.restart.iter().chain(if let Action::Restart(name) = &step.action { Some(name) } else { None })
}

impl Role {
    /// Shortest first. They end before the first secret, so that no layer ever holds one.
    pub fn prefixes(&self) -> Vec<Prefix> {
        let frozen = self.recipes.iter().flat_map(|recipe| &recipe.steps).filter(|step| !step.each_bench).count();
        let mut prefix = Prefix { recipes: 0, steps: 0, is_whole: false, hash: Hash::default() };
        let (mut prefixes, mut restarts) = (Vec::<Prefix>::new(), BTreeSet::new());
        for recipe in &self.recipes {
            prefix.recipes += 1;
            let steps: Vec<_> = recipe.steps.iter().filter(|step| !step.each_bench).collect();
            if steps.iter().any(|step| !step.secrets.is_empty()) {
                break;
            }
            if steps.is_empty() {
                continue;
            }
            prefix.hash = version::hash(&(prefix.hash, &steps, self.read_by(&steps)));
            prefix.steps += steps.len();
            prefix.is_whole = prefix.steps == frozen;
            restarts.extend(steps.iter().flat_map(|step| restarted(step)).map(|name| name.source.as_str()));
            if !self.may_declare_later(prefix.recipes, &restarts) {
                prefixes.push(prefix.clone());
            }
        }
        prefixes
    }

    /// Of the facts, only the host name can differ on the same ground: it has the role's name in it.
    fn read_by(&self, steps: &[&Step]) -> (Hash, Option<&str>) {
        let found = steps.iter().flat_map(|step| reads::of_step(step)).flat_map(|(_, found)| found);
        let paths: BTreeSet<_> = found.map(|read| read.path).collect();
        let sees_name = paths.iter().any(|path| *path == "facts" || path.starts_with("facts.hostname"));
        (version::of_seen(&self.attributes, steps.iter().copied(), paths), sees_name.then_some(self.name.as_str()))
    }

    /// A restart follows the service's last declaration, even one that is no part of the prefix.
    fn may_declare_later(&self, recipes: usize, restarts: &BTreeSet<&str>) -> bool {
        let mut later =
            self.recipes.iter().enumerate().flat_map(|(index, recipe)| {
                recipe.steps.iter().filter(move |step| index >= recipes || step.each_bench)
            });
        later.any(|step| {
            let Action::Service { name: Template { source: name, .. }, .. } = &step.action else { return false };
            restarts
                .iter()
                .any(|restart| service_name(restart) == service_name(name) || !is_plain(restart) || !is_plain(name))
        })
    }
}
