//! What the installation knows of itself: its id, providers and last valid roles.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::Store;
use super::columns::{BATCH, Flag, placeholders};
use crate::ids::InstallationId;
use crate::moment::Moment;

pub(super) async fn id(connection: &mut sqlx::AnyConnection) -> Result<InstallationId> {
    let first = query("INSERT INTO installation (one, id) VALUES (1, $1) ON CONFLICT DO NOTHING");
    first.bind(InstallationId::random()).execute(&mut *connection).await?;
    Ok(query_scalar("SELECT id FROM installation").fetch_one(connection).await?)
}

impl Store {
    pub async fn installation(&self) -> Result<InstallationId> {
        id(&mut *self.writer.acquire().await?).await
    }

    /// Whether logs have ever gone to a storage.
    pub async fn uses_storage(&self) -> Result<bool> {
        Ok(query("SELECT 1 FROM installation WHERE stored = 1").fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn begin_using_storage(&self) -> Result<()> {
        Ok(query("UPDATE installation SET stored = 1").execute(&self.writer).await.map(drop)?)
    }

    /// Returns the new epoch. It follows the clock where it can, to stay ahead after a restore.
    pub async fn claim_provider(&self, name: &str, owner: &str) -> Result<u64> {
        let claim = "INSERT INTO providers (name, owner, epoch, restored)
            VALUES ($1, $2, $3, (SELECT COUNT(*) FROM installation WHERE restored = 1))
            ON CONFLICT (name) DO UPDATE SET owner = $2, epoch = CASE WHEN providers.epoch < $3 THEN $3 ELSE providers.epoch + 1 END
            RETURNING epoch";
        let mut tx = self.begin().await?;
        let epoch: i64 = query_scalar(claim).bind(name).bind(owner).bind(Moment::now()).fetch_one(&mut *tx).await?;
        tx.commit().await?;
        Ok(epoch.try_into()?)
    }

    pub async fn set_draining(&self, provider: &str, draining: bool) -> Result<()> {
        let set = query("UPDATE providers SET draining = $2 WHERE name = $1");
        set.bind(provider).bind(Flag(draining)).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn draining(&self) -> Result<BTreeSet<String>> {
        let names = query_scalar("SELECT name FROM providers WHERE draining = 1").fetch_all(&self.readers).await?;
        Ok(names.into_iter().collect())
    }

    /// By role: the commit at which it was last seen valid.
    pub async fn valid_roles(&self) -> Result<BTreeMap<String, String>> {
        Ok(query_as("SELECT name, lab_commit FROM roles").fetch_all(&self.readers).await?.into_iter().collect())
    }

    pub async fn set_valid_roles(&self, commits: &BTreeMap<String, String>) -> Result<()> {
        let mut tx = self.begin().await?;
        query("DELETE FROM roles").execute(&mut *tx).await?;
        for batch in Vec::from_iter(commits).chunks(BATCH) {
            let insert = format!("INSERT INTO roles (name, lab_commit) VALUES {}", placeholders(batch.len(), 2));
            let insert = batch
                .iter()
                .fold(query(AssertSqlSafe(insert)), |insert, &(name, commit)| insert.bind(name).bind(commit));
            insert.execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }
}
