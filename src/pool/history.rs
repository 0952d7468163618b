//! Each role's versions: who made them, what changed, and how their builds went.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
#[cfg(not(test))]
use tokio::task::spawn_blocking;
use tracing::warn;
use utoipa::ToSchema;

use super::{Pool, Refusal};
use crate::ids::SnapshotId;
use crate::lab::{Change, FileDifference, NewVersion};
use crate::moment::Moment;
use crate::progress::{BuildStep, stored_steps};
#[cfg(test)]
use crate::seeded::spawn_blocking;
use crate::store::{SnapshotState, StoredBuild, StoredVersion};

/// Of an author's name or a subject, in characters.
const MAX_TEXT: usize = 200;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RoleVersion {
    pub version: String,
    /// The commit of the lab that brought it.
    pub commit: String,
    pub author: String,
    pub subject: String,
    pub at: Moment,
    /// Newest first: those that are not retired, and the last three.
    pub builds: Vec<Build>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Build {
    pub snapshot: SnapshotId,
    pub provider: String,
    pub state: SnapshotState,
    pub error: Option<String>,
    pub created_at: Moment,
    /// How many of it there are now.
    pub benches: u32,
}

fn to_stored(NewVersion { role, version, change, sources }: NewVersion) -> StoredVersion {
    let Change { commit, author, summary, at, .. } = change;
    let [author, subject] = [author, summary].map(|text| text.chars().take(MAX_TEXT).collect());
    StoredVersion { role, version, lab_commit: commit, author, subject, committed_at: at, sources }
}

impl Pool {
    /// Apart from reading the lab, so that no rollout waits for the commits in between.
    pub(super) async fn record_versions_for_ever(self: Arc<Self>) {
        let mut changes = self.lab_changes();
        loop {
            match self.record_versions().await {
                Ok(()) => _ = changes.changed().await,
                Err(error) => {
                    warn!("cannot record the roles' versions: {error:#}");
                    _ = tokio::time::timeout(Duration::from_secs(60), changes.changed()).await;
                }
            }
        }
    }

    async fn record_versions(&self) -> Result<()> {
        let (mirror, roles) = (self.lab.mirror.clone(), self.lab.roles());
        let (known, latest) = (self.store.followed_commit().await?, self.store.latest_versions().await?);
        let head = roles.catalog.commit.clone();
        let versions = spawn_blocking(move || mirror.new_versions(known.as_deref(), latest, &roles.catalog)).await??;
        self.store.add_versions(versions.into_iter().map(to_stored).collect(), &head).await
    }

    /// The last 30, newest first. A version that came back is listed again, with the same builds.
    pub async fn role_versions(&self, role: &str) -> Result<Vec<RoleVersion>> {
        let (roles, census) = (self.lab.roles(), self.census());
        ensure!(roles.get(role).is_some(), roles.unknown(role));
        let ((versions, _), builds) = (self.store.role_versions(role).await?, self.store.builds_of(role).await?);
        let build = |build: &StoredBuild| Build {
            snapshot: build.id,
            provider: build.provider.clone(),
            state: build.state,
            error: build.error.clone(),
            created_at: build.created_at,
            benches: census.benches.get(&build.id).copied().unwrap_or_default(),
        };
        let version = |StoredVersion { version, lab_commit, author, subject, committed_at, .. }| RoleVersion {
            builds: builds.iter().filter(|build| build.version == version).map(build).collect(),
            version,
            commit: lab_commit,
            author,
            subject,
            at: committed_at,
        };
        Ok(versions.into_iter().map(version).collect())
    }

    /// What changed in a role's own files since the version before. `version` may also be the commit
    /// that brought it, which tells apart a version that came twice.
    pub async fn role_difference(&self, role: &str, version: &str) -> Result<Vec<FileDifference>> {
        let (listed, older) = self.store.role_versions(role).await?;
        let mut listed = listed.into_iter();
        let this =
            listed.find(|listed| listed.version == version || listed.lab_commit == version).ok_or_else(|| {
                Refusal::NotFound(format!(
                    "role {role} has no version `{version}`; `benchyard versions {role}` lists them"
                ))
            })?;
        let (from, former) = listed.next().or(older).map(|before| (before.lab_commit, before.sources)).unzip();
        let (mirror, sources) = (self.lab.mirror.clone(), [this.sources, former.unwrap_or_default()].concat());
        spawn_blocking(move || mirror.difference(from.as_deref(), &this.lab_commit, &sources)).await?
    }

    /// Those so far, up to its first bench's. None if its log is no longer kept.
    pub async fn build_steps(&self, snapshot: SnapshotId) -> Result<Vec<BuildStep>> {
        let latest = self
            .work
            .lock()
            .values()
            .filter(|work| work.builds == Some(snapshot))
            .max_by_key(|work| work.began)
            .cloned();
        if let Some(work) = latest {
            return Ok(work.progress.steps());
        }
        self.fetch_build(snapshot).await?;
        let file = self.steps_file(snapshot);
        Ok(spawn_blocking(move || stored_steps(&file)).await??)
    }
}
