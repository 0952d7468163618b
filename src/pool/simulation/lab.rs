//! The simulation's lab: a real git repository with three roles.

use std::path::Path;

use anyhow::Result;
use git2::{FileMode, Repository, Signature, Time};

/// Each role's name, CPUs, `warm` and `max`. `tool` follows demand, and may be deleted; the others share a layer.
pub const ROLES: [(&str, u32, u32, Option<u32>); 3] =
    [("web", 1, 2, Some(4)), ("db", 2, 1, Some(2)), ("tool", 1, 0, None)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Good,
    FailsAStep,
    NeverReady,
    Invalid,
    Deleted,
}

#[derive(Clone, Copy, Debug)]
pub struct Role {
    pub shape: Shape,
    pub edition: usize,
    pub runs_on: &'static str,
}

pub struct Lab {
    repository: Repository,
    /// As [`ROLES`].
    pub roles: [Role; 3],
    commits: i64,
}

impl Lab {
    pub fn new(folder: &Path) -> Result<Lab> {
        let roles = [Role { shape: Shape::Good, edition: 0, runs_on: "vms" }; 3];
        let mut lab = Lab { repository: Repository::init_bare(folder)?, roles, commits: 0 };
        lab.commit().map(|()| lab)
    }

    /// Each changes the roles' descriptions, which are no part of a version.
    pub fn commit(&mut self) -> Result<()> {
        self.commits += 1;
        let mut files = vec![("images/os.yaml".to_owned(), "container: example.com/os:1".to_owned())];
        files.push(("recipes/base/recipe.yaml".into(), "steps: [{ run: echo base }]".into()));
        for ((name, cpus, warm, max), Role { shape, edition, runs_on }) in ROLES.into_iter().zip(self.roles) {
            let pool = max.map_or("warm: auto, remember: 1m".into(), |max| format!("warm: {warm}, max: {max}"));
            let (image, ready) = (if shape == Shape::Invalid { "nil" } else { "os" }, shape != Shape::NeverReady);
            let base = if max.is_some() { "base," } else { "" };
            let role = format!(
                "{{ description: commit {}, image: {image}, recipes: [{base} {name}], runs_on: [{runs_on}], size: {{ cpus: {cpus} }},
                 ready: '{ready}', ready_timeout: 2s, boot_timeout: 1m, pool: {{ {pool} }} }}",
                self.commits
            );
            files.extend((shape != Shape::Deleted).then(|| (format!("roles/{name}.yaml"), role)));
            let steps = format!("steps: [{{ run: echo {edition} }}, {{ run: '{}' }}]", shape != Shape::FailsAStep);
            files.push((format!("recipes/{name}/recipe.yaml"), steps));
        }
        let (repository, mut tree) = (&self.repository, git2::build::TreeUpdateBuilder::new());
        for (path, text) in files {
            tree.upsert(path, repository.blob(text.as_bytes())?, FileMode::Blob)?;
        }
        let empty = repository.find_tree(repository.treebuilder(None)?.write()?)?;
        let tree = repository.find_tree(tree.create_updated(repository, &empty)?)?;
        let author = Signature::new("Benchyard", "benchyard@localhost", &Time::new(self.commits, 0))?;
        let parent = repository.find_reference("refs/heads/main").and_then(|main| main.peel_to_commit());
        let parents: Vec<_> = parent.iter().collect();
        repository.commit(Some("refs/heads/main"), &author, &author, "Change the lab", &tree, &parents)?;
        Ok(repository.set_head("refs/heads/main")?)
    }
}
