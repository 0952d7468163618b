//! Which commit made a role what it is. All of it blocks.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{Catalog, Mirror, libgit};

/// What has stood for more commits than this is no change any more.
const MAX_DEPTH: usize = 100;

#[derive(Debug)]
pub struct Change {
    pub commit: String,
    pub summary: String,
    /// The committer's; the author's where a forge committed for them.
    pub email: String,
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
        Ok((
            Change { commit: commit.id().to_string(), summary, email },
            commit.parent_ids().next().map(|id| id.to_string()),
        ))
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
