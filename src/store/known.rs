//! The users that the server knows.

use anyhow::Result;
use sqlx::{query, query_scalar};

use super::Store;

impl Store {
    pub async fn knows_user(&self, name: &str) -> Result<bool> {
        let known =
            query("SELECT 1 FROM tokens WHERE owner = $1 UNION ALL SELECT 1 FROM accounts WHERE name = $1
             UNION ALL SELECT 1 FROM leases WHERE owner = $1 UNION ALL SELECT 1 FROM shares WHERE colleague = $1 LIMIT 1");
        Ok(known.bind(name).fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn email_of(&self, user: &str) -> Result<Option<String>> {
        let select = query_scalar("SELECT email FROM accounts WHERE name = $1 AND email IS NOT NULL");
        Ok(select.bind(user).fetch_optional(&self.readers).await?)
    }
}
