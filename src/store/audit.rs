//! Who did what.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::Store;
use super::columns::{placeholders, text};
use crate::moment::Moment;

#[derive(Clone, Debug, Default, Serialize, Deserialize, sqlx::FromRow, utoipa::ToSchema)]
pub struct AuditEntry {
    /// Counts up.
    pub position: i64,
    pub at: Moment,
    #[sqlx(rename = "actor")]
    pub user: String,
    /// Empty in a browser.
    pub token: String,
    pub address: String,
    pub action: String,
    pub subject: String,
    /// The answer's HTTP status.
    pub status: i64,
}

impl Store {
    /// Takes at least one. Also drops the entries from before `oldest`.
    pub async fn add_to_audit(&self, entries: &[AuditEntry], oldest: Moment) -> Result<()> {
        let mut tx = self.begin().await?;
        let last: i64 = query_scalar("SELECT COALESCE(MAX(position), 0) FROM audit").fetch_one(&mut *tx).await?;
        let mut insert = query(AssertSqlSafe(format!(
            "INSERT INTO audit (position, at, actor, token, address, action, subject, status) VALUES {}",
            placeholders(entries.len(), 8)
        )));
        for (position, entry) in (last + 1..).zip(entries) {
            insert = insert.bind(position).bind(entry.at).bind(text(&entry.user)).bind(&entry.token);
            insert = insert.bind(&entry.address).bind(&entry.action).bind(text(&entry.subject)).bind(entry.status);
        }
        insert.execute(&mut *tx).await?;
        query("DELETE FROM audit WHERE at < $1").bind(oldest).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// Newest first.
    pub async fn audit(&self, user: Option<&str>, before: Option<i64>, limit: u32) -> Result<Vec<AuditEntry>> {
        let select = query_as(match user {
            Some(_) => "SELECT * FROM audit WHERE position < $1 AND actor = $3 ORDER BY position DESC LIMIT $2",
            None => "SELECT * FROM audit WHERE position < $1 ORDER BY position DESC LIMIT $2",
        });
        let select = select.bind(before.unwrap_or(i64::MAX)).bind(i64::from(limit));
        Ok(user.into_iter().fold(select, |select, user| select.bind(user)).fetch_all(&self.readers).await?)
    }
}
