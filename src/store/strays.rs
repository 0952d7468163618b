//! What a restored database can't vouch for.

use std::collections::BTreeSet;

use anyhow::Result;
use sqlx::{query, query_scalar};

use super::Store;
use crate::ids::BenchId;
use crate::moment::Moment;

impl Store {
    pub async fn mark_restored(&self) -> Result<()> {
        let mut tx = self.begin().await?;
        for step in [
            // They may have been leased since, so they are neither clean nor ours to destroy.
            "DELETE FROM benches WHERE state IN ('starting', 'warm', 'unchecked')",
            // Their files may be gone.
            "UPDATE snapshots SET stale = 1 WHERE state = 'serving'",
            "DELETE FROM layers",
            "UPDATE providers SET restored = 1",
            // For the providers that were added since.
            "UPDATE installation SET restored = 1",
        ] {
            query(step).execute(&mut *tx).await?;
        }
        // They may have been extended since.
        let renew = "UPDATE leases SET deadline = $1 + ttl WHERE state = 'active' AND grace_until IS NULL AND deadline < $1 + ttl";
        let spare = "UPDATE leases SET grace_until = $1 + (grace_until - deadline) WHERE state = 'active' AND grace_until IS NOT NULL";
        for step in [renew, spare] {
            query(step).bind(Moment::now()).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Those among a provider's `unknown` machines that were there when the database was restored.
    pub async fn strays(&self, provider: &str, unknown: &BTreeSet<BenchId>) -> Result<BTreeSet<BenchId>> {
        let restored = query("SELECT 1 FROM providers WHERE name = $1 AND restored = 1").bind(provider);
        if restored.fetch_optional(&self.readers).await?.is_some() {
            self.set_strays(provider, unknown).await?;
        }
        let strays = query_scalar("SELECT bench FROM strays WHERE provider = $1").bind(provider);
        Ok(strays.fetch_all(&self.readers).await?.into_iter().filter(|bench| unknown.contains(bench)).collect())
    }

    pub async fn set_strays(&self, provider: &str, strays: &BTreeSet<BenchId>) -> Result<()> {
        let mut tx = self.begin().await?;
        for step in ["UPDATE providers SET restored = 0 WHERE name = $1", "DELETE FROM strays WHERE provider = $1"] {
            query(step).bind(provider).execute(&mut *tx).await?;
        }
        for bench in strays {
            query("INSERT INTO strays (provider, bench) VALUES ($1, $2)")
                .bind(provider)
                .bind(bench)
                .execute(&mut *tx)
                .await?;
        }
        Ok(tx.commit().await?)
    }
}
