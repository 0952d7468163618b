//! The users and tokens that the server knows, and what they hold.

use std::collections::HashMap;

use anyhow::Result;
use sqlx::{query, query_as, query_scalar};

use super::{Holder, Store, Token};

impl Store {
    pub async fn knows_user(&self, name: &str) -> Result<bool> {
        let known =
            query("SELECT 1 FROM tokens WHERE owner = $1 UNION ALL SELECT 1 FROM accounts WHERE name = $1
             UNION ALL SELECT 1 FROM leases WHERE owner = $1 UNION ALL SELECT 1 FROM shares WHERE colleague = $1 LIMIT 1");
        Ok(known.bind(name).fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn token_named(&self, name: &str) -> Result<Option<Token>> {
        Ok(query_as("SELECT * FROM tokens WHERE name = $1").bind(name).fetch_optional(&self.readers).await?)
    }

    /// By name.
    pub async fn tokens_of(&self, user: &str) -> Result<Vec<Token>> {
        Ok(query_as("SELECT * FROM tokens WHERE owner = $1 ORDER BY name").bind(user).fetch_all(&self.readers).await?)
    }

    /// How many benches the active leases of each user and token have.
    pub async fn leased_by_holder(&self) -> Result<HashMap<Holder, usize>> {
        let count = "SELECT l.owner, l.token, COUNT(*) FROM leases l JOIN slots t ON t.lease = l.id
            WHERE l.state = 'active' GROUP BY l.token, l.owner";
        let mut leased = HashMap::new();
        for (user, token, benches) in query_as::<_, (String, String, i64)>(count).fetch_all(&self.readers).await? {
            for holder in Holder::both(&user, &token) {
                *leased.entry(holder).or_default() += usize::try_from(benches)?;
            }
        }
        Ok(leased)
    }

    pub async fn email_of(&self, user: &str) -> Result<Option<String>> {
        let select = query_scalar("SELECT email FROM accounts WHERE name = $1 AND email IS NOT NULL");
        Ok(select.bind(user).fetch_optional(&self.readers).await?)
    }
}
