//! The colleagues with whom a lease is shared.

use anyhow::Result;
use sqlx::query;

use super::Store;
use crate::ids::LeaseId;

impl Store {
    /// False if it was shared with them already.
    pub async fn share(&self, lease: LeaseId, user: &str) -> Result<bool> {
        let insert = query("INSERT INTO shares (lease, colleague) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        Ok(insert.bind(lease).bind(user).execute(&self.writer).await?.rows_affected() == 1)
    }

    /// False if it was not shared with them.
    pub async fn unshare(&self, lease: LeaseId, user: &str) -> Result<bool> {
        let delete = query("DELETE FROM shares WHERE lease = $1 AND colleague = $2");
        Ok(delete.bind(lease).bind(user).execute(&self.writer).await?.rows_affected() == 1)
    }
}
