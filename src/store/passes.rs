//! The secrets that browsers hold. Each serves one purpose, and only its hash is kept.

use std::time::Duration;

use anyhow::Result;
use sqlx::{query, query_as};

use super::tokens::{hash, new_secret};
use super::{Account, Store};
use crate::ids::BenchId;
use crate::moment::Moment;

#[derive(Clone, Copy)]
pub enum Purpose {
    Session,
    /// Is exchanged, once, for a session.
    SignIn,
    /// Opens a bench's own web ports.
    Site(BenchId),
    /// Is exchanged, once, for that.
    EnterSite(BenchId),
}

impl Purpose {
    fn stored(self) -> String {
        match self {
            Purpose::Session => "session".into(),
            Purpose::SignIn => "sign-in".into(),
            Purpose::Site(bench) => format!("site {bench}"),
            Purpose::EnterSite(bench) => format!("site {bench} entry"),
        }
    }
}

impl Store {
    /// Returns the secret.
    pub async fn issue_pass(&self, account: &str, purpose: Purpose, lifetime: Duration) -> Result<String> {
        let (secret, now, mut tx) = (new_secret(), Moment::now(), self.begin().await?);
        query("DELETE FROM passes WHERE expires_at <= $1").bind(now).execute(&mut *tx).await?;
        let insert = query("INSERT INTO passes (hash, purpose, account, expires_at) VALUES ($1, $2, $3, $4)");
        insert.bind(hash(&secret)).bind(purpose.stored()).bind(account).bind(now + lifetime).execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(secret)
    }

    pub async fn pass_holder(&self, secret: &str, purpose: Purpose) -> Result<Option<Account>> {
        let select = query_as(
            "SELECT a.* FROM passes p JOIN accounts a ON a.name = p.account
             WHERE p.hash = $1 AND p.purpose = $2 AND p.expires_at > $3 AND a.disabled = 0",
        );
        Ok(select.bind(hash(secret)).bind(purpose.stored()).bind(Moment::now()).fetch_optional(&self.readers).await?)
    }

    /// Uses a pass up. Of several callers, one gets its holder.
    pub async fn redeem_pass(&self, secret: &str, purpose: Purpose) -> Result<Option<Account>> {
        let Some(holder) = self.pass_holder(secret, purpose).await? else { return Ok(None) };
        let removed = query("DELETE FROM passes WHERE hash = $1").bind(hash(secret)).execute(&self.writer).await?;
        Ok((removed.rows_affected() == 1).then_some(holder))
    }

    pub async fn drop_site_passes(&self, account: &str) -> Result<()> {
        query("DELETE FROM passes WHERE account = $1 AND purpose LIKE 'site %'")
            .bind(account)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
