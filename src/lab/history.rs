//! Which commit made a role what it is. All of it blocks.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use git2::{DiffOptions, Oid, Patch};
use serde::{Deserialize, Serialize};

use super::library::yaml_stem;
use super::{Catalog, Mirror, libgit};
use crate::moment::Moment;

/// What has stood for more commits than this is no change any more.
const MAX_DEPTH: usize = 100;

/// Of one difference: its files, a file's patch, and all patches.
const MAX_FILES: usize = 100;
const MAX_PATCH: usize = 64 << 10;
const MAX_PATCHES: usize = 512 << 10;
/// A larger file counts as binary.
const MAX_COMPARED: i64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct Change {
    pub commit: String,
    pub summary: String,
    /// The committer's; the author's where a forge committed for them.
    pub email: String,
    /// The author's name.
    pub author: String,
    pub at: Moment,
}

/// A version that a commit gave a role.
pub struct NewVersion {
    pub role: String,
    pub version: String,
    pub change: Change,
    /// See [`Mirror::difference`].
    pub sources: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct FileDifference {
    pub path: String,
    /// A unified diff. A long one is cut, and says so.
    pub patch: String,
}

fn belongs_to(path: &str, source: &str) -> bool {
    yaml_stem(path) == Some(source) || path.strip_prefix(source).is_some_and(|rest| rest.starts_with('/'))
}

/// All that [`belongs_to`] a source: its folder, and its file with the ending in any case.
fn paths_of(source: &str) -> Vec<String> {
    let mut paths = vec![format!("{source}/")];
    for ending in ["yaml", "yml"] {
        let both =
            |start: &String, letter: char| [letter, letter.to_ascii_uppercase()].map(|last| format!("{start}{last}"));
        paths.extend(ending.chars().fold(vec![format!("{source}.")], |starts, letter| {
            starts.iter().flat_map(|start| both(start, letter)).collect()
        }));
    }
    paths
}

/// A role's version, or its problems without their places, which move with any edit.
fn shape(catalog: &Catalog, role: &str) -> Option<Result<String, BTreeSet<String>>> {
    Some(match catalog.role(role)? {
        Ok(role) => Ok(role.version.clone()),
        Err(problems) => Err(problems.into_iter().map(|problem| problem.message).collect()),
    })
}

impl Mirror {
    /// A commit, and its first parent.
    fn change(&self, commit: &str) -> Result<(Change, Option<String>)> {
        let (_git, repository) = (libgit::enter(), self.bare.repository()?);
        let commit = repository.find_commit_by_prefix(commit)?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let [committer, author] = [commit.committer(), commit.author()].map(|who| text(who.email_bytes()));
        let email = if committer.starts_with("noreply@") { author } else { committer };
        let summary = text(commit.summary_bytes().unwrap_or_default());
        let (author, at) = (
            text(commit.author().name_bytes()),
            Moment::from_micros(commit.time().seconds().saturating_mul(1_000_000)),
        );
        Ok((
            Change { commit: commit.id().to_string(), summary, email, author, at },
            commit.parent_ids().next().map(|id| id.to_string()),
        ))
    }

    /// The first parents of `head` that `known` doesn't hold, oldest first.
    fn commits_between(&self, known: Option<&str>, head: &str) -> Result<Vec<String>> {
        let (_git, repository) = (libgit::enter(), self.bare.repository()?);
        let mut history = repository.revwalk()?;
        history.simplify_first_parent()?;
        history.push(Oid::from_str(head)?)?;
        // The server may have followed another lab before.
        if let Some(known) = known.and_then(|known| repository.find_commit_by_prefix(known).ok()) {
            history.hide(known.id())?;
        }
        let commits = history.skip(1).take(MAX_DEPTH).collect::<Result<Vec<_>, _>>()?;
        Ok(commits.iter().rev().map(Oid::to_string).collect())
    }

    /// The versions, oldest first, that came after commit `known`, at which the roles had the `latest`.
    pub fn new_versions(
        &self,
        known: Option<&str>,
        mut latest: HashMap<String, String>,
        head: &Catalog,
    ) -> Result<Vec<NewVersion>> {
        let mut versions = Vec::new();
        let mut read = |catalog: &Catalog| {
            let (change, _) = self.change(&catalog.commit)?;
            for role in catalog.role_names().filter_map(|name| catalog.role(name)?.ok()) {
                if latest.insert(role.name.clone(), role.version.clone()).as_ref() != Some(&role.version) {
                    let (sources, change) = (catalog.sources_of(&role), change.clone());
                    versions.push(NewVersion {
                        role: role.name.clone(),
                        version: role.version.clone(),
                        change,
                        sources,
                    });
                }
            }
            anyhow::Ok(())
        };
        for commit in self.commits_between(known, &head.commit)? {
            // As unmerged, so that no repository is asked that the lab has stopped using.
            self.unmerged_catalog(&commit, head).ok().as_ref().map(&mut read).transpose()?;
        }
        read(head).map(|()| versions)
    }

    /// How the files of `sources`, such as `roles/web` and `recipes/nginx`, differ between two commits.
    pub fn difference(&self, from: Option<&str>, to: &str, sources: &[String]) -> Result<Vec<FileDifference>> {
        let (_git, repository) = (libgit::enter(), self.bare.repository()?);
        let tree = |commit: &str| repository.find_commit_by_prefix(commit)?.tree();
        let (from, to) = (from.map(tree).transpose()?, tree(to)?);
        // Given exact paths, libgit2 opens no other recipe's folder.
        let mut options = DiffOptions::new();
        options.max_size(MAX_COMPARED).disable_pathspec_match(true);
        sources.iter().flat_map(|source| paths_of(source)).for_each(|path| _ = options.pathspec(path));
        let diff = repository.diff_tree_to_tree(from.as_ref(), Some(&to), Some(&mut options))?;
        let paths =
            diff.deltas().map(|delta| String::from_utf8_lossy(delta.new_file().path_bytes().unwrap_or_default()));
        let mut paths = paths.enumerate().filter(|(_, path)| sources.iter().any(|source| belongs_to(path, source)));
        let (mut files, mut left) = (Vec::new(), MAX_PATCHES);
        for (index, path) in paths.by_ref().take(MAX_FILES) {
            let whole = Patch::from_diff(&diff, index)?.map(|mut patch| patch.to_buf()).transpose()?;
            let whole = whole.as_deref().unwrap_or_default();
            let shown = whole.len().min(MAX_PATCH).min(left);
            let cut = if shown < whole.len() { "\n[cut here; git has the rest]\n" } else { "" };
            left -= shown;
            files.push(FileDifference {
                path: path.into(),
                patch: format!("{}{cut}", String::from_utf8_lossy(&whole[..shown])),
            });
        }
        let more = paths.count();
        files.extend((more > 0).then(|| FileDifference { path: format!("and {more} more"), patch: String::new() }));
        Ok(files)
    }

    /// The commits that last changed these roles as of `commit`, along first parents, each with its roles.
    pub fn last_changes(&self, commit: &str, roles: BTreeSet<String>) -> Result<Vec<(Change, Vec<String>)>> {
        let catalog = self.catalog(commit)?;
        let mut open: BTreeMap<_, _> = roles.into_iter().map(|role| (role.clone(), shape(&catalog, &role))).collect();
        let (mut changes, mut next) = (Vec::new(), Some(commit.to_owned()));
        for _ in 0..MAX_DEPTH {
            let Some(commit) = next.filter(|_| !open.is_empty()) else { break };
            let (change, parent) = self.change(&commit)?;
            // A parent that is no readable lab had none of the roles.
            let before = parent.as_ref().and_then(|parent| self.catalog(parent).ok());
            let differs = |role: &String, now: &mut _| before.as_ref().is_none_or(|before| shape(before, role) != *now);
            let changed: Vec<_> = open.extract_if(.., differs).map(|(role, _)| role).collect();
            if !changed.is_empty() {
                changes.push((change, changed));
            }
            next = parent;
        }
        Ok(changes)
    }
}
