//! Who did what.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as};

use super::Store;
use super::columns::text;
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
    /// Also drops the entries from before `oldest`.
    pub async fn add_to_audit(&self, entries: &[AuditEntry], oldest: Moment) -> Result<()> {
        let mut tx = self.begin().await?;
        for entry in entries {
            let insert = query(
                "INSERT INTO audit (position, at, actor, token, address, action, subject, status)
                 SELECT COALESCE(MAX(position), 0) + 1, $1, $2, $3, $4, $5, $6, $7 FROM audit",
            );
            let insert = insert.bind(entry.at).bind(text(&entry.user)).bind(&entry.token).bind(&entry.address);
            insert.bind(&entry.action).bind(text(&entry.subject)).bind(entry.status).execute(&mut *tx).await?;
        }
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
