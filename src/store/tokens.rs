//! Who may ask, for what, and with what priority.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sqlx::{query, query_as};

use super::{Store, Transaction};
use crate::moment::Moment;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    utoipa::ToSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    /// Takes only what is free, and gives it up for others. Rolling runs have it.
    #[value(skip)]
    Spare,
    Low,
    #[default]
    Normal,
    High,
}

/// Each may do all that those before it may.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    utoipa::ToSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// Sees pools, benches, jobs and runs
    Viewer,
    /// Also leases benches and steers jobs
    #[default]
    Tester,
    /// Also uses any lease, and manages the server
    Admin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TokenKind {
    #[default]
    Ci,
    /// Never has more access than its user's account.
    Personal,
    /// Stands for a person who is signed in, and is not stored as a token.
    Session,
}

/// The roles that a token may lease and the jobs that it may steer. Naming none means all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Scope {
    pub roles: Vec<String>,
    pub jobs: Vec<String>,
}

impl Scope {
    pub fn is_all(&self) -> bool {
        self.roles.is_empty() && self.jobs.is_empty()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (roles, jobs) =
            (self.roles.iter().map(|role| format!("role {role}")), self.jobs.iter().map(|job| format!("job {job}")));
        f.write_str(&if self.is_all() {
            "all roles and jobs".into()
        } else {
            roles.chain(jobs).collect::<Vec<_>>().join(", ")
        })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, sqlx::FromRow, utoipa::ToSchema)]
pub struct Token {
    pub name: String,
    pub kind: TokenKind,
    /// Owns what is leased with it.
    #[sqlx(rename = "owner")]
    pub user: String,
    pub access: Access,
    pub scope: Scope,
    /// That of its requests, unless they name a lower one.
    pub priority: Priority,
    pub expires_at: Option<Moment>,
    pub created_at: Moment,
}

impl Token {
    pub fn is_admin(&self) -> bool {
        self.access == Access::Admin
    }
}

pub(super) fn new_secret() -> String {
    hex::encode(crate::ids::random::<24>())
}

/// Tokens are long and random, so a fast hash protects them.
pub(super) fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// The tokens that requests have shown, by hash. A look-up that a removal overtakes fills a table that is
/// no longer used.
#[derive(Default)]
pub(super) struct Seen(Mutex<Arc<Mutex<HashMap<String, Token>>>>);

impl Store {
    /// The only way to commit a transaction that removes tokens.
    pub(super) async fn commit_removal(&self, tx: Transaction) -> Result<()> {
        let seen = self.seen_tokens.clone();
        // A task, so that a caller who gives up can't leave a removed token in use.
        let commit = tokio::spawn(async move {
            let committed = tx.commit().await;
            *seen.0.lock() = Arc::default();
            committed
        });
        Ok(commit.await??)
    }

    /// Returns the secret, which is not kept; `None` if the name is taken.
    pub async fn add_token(&self, token: &Token) -> Result<Option<String>> {
        let secret = format!("by_{}", new_secret());
        let inserted = query(
            "INSERT INTO tokens (hash, name, owner, access, priority, created_at, kind, scope, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
             ON CONFLICT DO NOTHING",
        )
        .bind(hash(&secret))
        .bind(&token.name)
        .bind(&token.user)
        .bind(token.access)
        .bind(token.priority)
        .bind(token.created_at)
        .bind(token.kind)
        .bind(&token.scope)
        .bind(token.expires_at)
        .execute(&self.writer)
        .await?;
        Ok((inserted.rows_affected() == 1).then_some(secret))
    }

    /// False if there was none. Its quota stays, for a new token of the same name.
    pub async fn revoke_token(&self, name: &str) -> Result<bool> {
        let mut tx = self.begin().await?;
        let removed = query("DELETE FROM tokens WHERE name = $1").bind(name).execute(&mut *tx).await?.rows_affected();
        self.commit_removal(tx).await.map(|()| removed == 1)
    }

    pub async fn token(&self, secret: &str) -> Result<Option<Token>> {
        let (hash, seen) = (hash(secret), self.seen_tokens.0.lock().clone());
        if let Some(token) = seen.lock().get(&hash) {
            return Ok(Some(token.clone()));
        }
        let select = query_as::<_, Token>("SELECT * FROM tokens WHERE hash = $1").bind(&hash);
        let token = select.fetch_optional(&self.readers).await?;
        seen.lock().extend(token.clone().map(|token| (hash, token)));
        Ok(token)
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        Ok(query_as("SELECT * FROM tokens ORDER BY name").fetch_all(&self.readers).await?)
    }

    pub async fn token_named(&self, name: &str) -> Result<Option<Token>> {
        Ok(query_as("SELECT * FROM tokens WHERE name = $1").bind(name).fetch_optional(&self.readers).await?)
    }

    /// By name.
    pub async fn tokens_of(&self, user: &str) -> Result<Vec<Token>> {
        Ok(query_as("SELECT * FROM tokens WHERE owner = $1 ORDER BY name").bind(user).fetch_all(&self.readers).await?)
    }
}
