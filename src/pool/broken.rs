//! The roles whose latest change doesn't work, for whoever tells people.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Pool;
use crate::lab::{Change, Variant};
use crate::store::{Snapshot, SnapshotState};

pub struct BrokenRole {
    pub name: String,
    /// The version that doesn't build; none if the role is invalid.
    pub version: Option<String>,
    /// A commit of the lab at which it is broken.
    pub commit: String,
    pub error: String,
}

impl Pool {
    pub async fn broken_roles(&self) -> Result<Vec<BrokenRole>> {
        let (roles, (snapshots, _)) = (self.lab.roles(), self.store.machines().await?);
        let invalid = roles.named.iter().filter_map(|(name, wanted)| {
            let (commit, error) = (roles.catalog.commit.clone(), wanted.problems.clone()?);
            Some(BrokenRole { name: name.clone(), version: None, commit, error })
        });
        // When a version that serves fails its rebuild, the world has changed, and not the role.
        let has_served = |failed: &Snapshot| {
            let mut serving = snapshots.iter().filter(|other| other.state == SnapshotState::Serving);
            serving.any(|other| {
                (&other.role, &other.version, &other.provider) == (&failed.role, &failed.version, &failed.provider)
            })
        };
        let failed = snapshots.iter().filter(|snapshot| {
            snapshot.state == SnapshotState::Failed && Variant::of(&snapshot.role).is_plain() && !has_served(snapshot)
        });
        let failed = failed.map(|Snapshot { role, version, lab_commit, provider, error, .. }| BrokenRole {
            name: role.clone(),
            version: Some(version.clone()),
            commit: lab_commit.clone(),
            error: format!(
                "version {version} of role {role} failed on {provider}:\n{}",
                error.as_deref().unwrap_or_default()
            ),
        });
        Ok(invalid.chain(failed).collect())
    }

    /// See [`crate::lab::Mirror::last_changes`].
    pub async fn last_changes(&self, commit: &str, roles: BTreeSet<String>) -> Result<Vec<(Change, Vec<String>)>> {
        let (mirror, commit) = (self.lab.mirror.clone(), commit.to_owned());
        tokio::task::spawn_blocking(move || mirror.last_changes(&commit, roles)).await?
    }
}
