//! Each role's versions, and their builds.

use std::collections::HashMap;

use anyhow::Result;
use sqlx::{FromRow, query, query_as, query_scalar};

use super::columns::{Lines, text};
use super::{SnapshotState, Store};
use crate::ids::SnapshotId;
use crate::moment::Moment;

/// How many of a role's versions are listed.
const LISTED: i64 = 30;

#[derive(Debug, FromRow)]
pub struct StoredVersion {
    pub role: String,
    pub version: String,
    pub lab_commit: String,
    pub author: String,
    pub subject: String,
    pub committed_at: Moment,
    /// What it is made of, such as `recipes/nginx`.
    #[sqlx(try_from = "Lines")]
    pub sources: Vec<String>,
}

#[derive(Debug, FromRow)]
pub struct StoredBuild {
    pub id: SnapshotId,
    pub role: String,
    pub version: String,
    pub provider: String,
    pub state: SnapshotState,
    pub error: Option<String>,
    pub created_at: Moment,
}

/// The last few of each version, because one that fails is tried for ever.
macro_rules! last_builds {
    ($versions:literal) => {
        concat!(
            "SELECT s.id, s.role, s.version, s.provider, s.state, s.error, s.created_at AS created_at FROM (",
            $versions,
            ") AS v JOIN snapshots s ON s.id IN ",
            "(SELECT id FROM snapshots WHERE role = v.role AND version = v.version ORDER BY created_at DESC LIMIT 3)"
        )
    };
}

impl Store {
    /// The commit up to which versions are recorded.
    pub async fn followed_commit(&self) -> Result<Option<String>> {
        Ok(query_scalar("SELECT lab_commit FROM followed_lab").fetch_optional(&self.readers).await?)
    }

    /// By role.
    pub async fn latest_versions(&self) -> Result<HashMap<String, String>> {
        let latest = "SELECT role, version FROM role_versions AS this
            WHERE position = (SELECT MAX(position) FROM role_versions WHERE role = this.role)";
        Ok(query_as(latest).fetch_all(&self.readers).await?.into_iter().collect())
    }

    /// Appends the versions, oldest first, that the lab has gained up to `head`.
    pub async fn add_versions(&self, versions: Vec<StoredVersion>, head: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        for StoredVersion { role, version, lab_commit, author, subject, committed_at, sources } in versions {
            let insert = query(
                "INSERT INTO role_versions (role, position, version, lab_commit, author, subject, committed_at, sources)
                 VALUES ($1, (SELECT COALESCE(MAX(position), 0) + 1 FROM role_versions WHERE role = $1), $2, $3, $4, $5, $6, $7)",
            );
            let insert = insert.bind(&role).bind(version).bind(lab_commit).bind(text(&author)).bind(text(&subject));
            insert.bind(committed_at).bind(Lines(sources)).execute(&mut *tx).await?;
            // One more stays, for the oldest to be compared with.
            let prune = "DELETE FROM role_versions WHERE role = $1
                AND position < (SELECT MAX(position) FROM role_versions WHERE role = $1) - $2";
            query(prune).bind(&role).bind(LISTED).execute(&mut *tx).await?;
        }
        let follow =
            "INSERT INTO followed_lab (one, lab_commit) VALUES (1, $1) ON CONFLICT (one) DO UPDATE SET lab_commit = $1";
        query(follow).bind(head).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// The listed ones, newest first, and the one before them.
    pub async fn role_versions(&self, role: &str) -> Result<(Vec<StoredVersion>, Option<StoredVersion>)> {
        let select = query_as("SELECT * FROM role_versions WHERE role = $1 ORDER BY position DESC");
        let mut versions: Vec<StoredVersion> = select.bind(role).fetch_all(&self.readers).await?;
        let before = if versions.len() > LISTED as usize { versions.pop() } else { None };
        Ok((versions, before))
    }

    /// Those that are not retired, and the last few of each version; newest first.
    pub async fn builds_of(&self, role: &str) -> Result<Vec<StoredBuild>> {
        let select = concat!(
            last_builds!("SELECT DISTINCT role, version FROM role_versions WHERE role = $1"),
            " UNION SELECT id, role, version, provider, state, error, created_at FROM snapshots ",
            "WHERE state IN ('building', 'trial', 'serving', 'failed') AND role = $1 ORDER BY created_at DESC"
        );
        Ok(query_as(select).bind(role).fetch_all(&self.readers).await?)
    }

    /// The last few of each version of every role.
    pub async fn last_builds(&self) -> Result<Vec<StoredBuild>> {
        Ok(query_as(last_builds!("SELECT DISTINCT role, version FROM role_versions")).fetch_all(&self.readers).await?)
    }
}
