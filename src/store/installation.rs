//! What the installation knows of itself: its id, tokens, providers and last valid roles.

use std::collections::BTreeMap;

use anyhow::Result;
use sha2::{Digest, Sha256};
use sqlx::{query, query_as, query_scalar};

use super::Store;
use crate::ids::InstallationId;
use crate::moment::Moment;

/// Tokens are long and random, so a fast hash protects them.
fn hash(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}

impl Store {
    pub async fn installation(&self) -> Result<InstallationId> {
        query("INSERT INTO installation (one, id) VALUES (1, $1) ON CONFLICT DO NOTHING")
            .bind(InstallationId::random())
            .execute(&self.writer)
            .await?;
        Ok(query_scalar("SELECT id FROM installation").fetch_one(&self.writer).await?)
    }

    /// Makes `token` the only one of that name.
    pub async fn replace_token(&self, name: &str, token: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        query("DELETE FROM tokens WHERE name = $1").bind(name).execute(&mut *tx).await?;
        query("INSERT INTO tokens (hash, name, created_at) VALUES ($1, $2, $3)")
            .bind(hash(token))
            .bind(name)
            .bind(Moment::now())
            .execute(&mut *tx)
            .await?;
        Ok(tx.commit().await?)
    }

    pub async fn token_name(&self, token: &str) -> Result<Option<String>> {
        Ok(query_scalar("SELECT name FROM tokens WHERE hash = $1")
            .bind(hash(token))
            .fetch_optional(&self.readers)
            .await?)
    }

    /// Returns the new epoch. It follows the clock where it can, to stay ahead after a restore.
    pub async fn claim_provider(&self, name: &str, owner: &str) -> Result<u64> {
        let claim = "INSERT INTO providers (name, owner, epoch) VALUES ($1, $2, $3)
            ON CONFLICT (name) DO UPDATE SET owner = $2, epoch = CASE WHEN providers.epoch < $3 THEN $3 ELSE providers.epoch + 1 END
            RETURNING epoch";
        let mut tx = self.begin().await?;
        let epoch: i64 = query_scalar(claim).bind(name).bind(owner).bind(Moment::now()).fetch_one(&mut *tx).await?;
        tx.commit().await?;
        Ok(epoch.try_into()?)
    }

    /// By role: the commit at which it was last seen valid.
    pub async fn valid_roles(&self) -> Result<BTreeMap<String, String>> {
        Ok(query_as("SELECT name, lab_commit FROM roles").fetch_all(&self.readers).await?.into_iter().collect())
    }

    pub async fn set_valid_roles(&self, commits: &BTreeMap<String, String>) -> Result<()> {
        let mut tx = self.begin().await?;
        query("DELETE FROM roles").execute(&mut *tx).await?;
        for (name, commit) in commits {
            query("INSERT INTO roles (name, lab_commit) VALUES ($1, $2)")
                .bind(name)
                .bind(commit)
                .execute(&mut *tx)
                .await?;
        }
        Ok(tx.commit().await?)
    }
}
