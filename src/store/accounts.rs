//! The people who sign in.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as, query_scalar};

use super::columns::Flag;
use super::{Access, Store, Transaction};
use crate::moment::Moment;

#[derive(Clone, Debug, Default, Serialize, Deserialize, sqlx::FromRow, utoipa::ToSchema)]
pub struct Account {
    pub name: String,
    /// Where warnings about their benches go.
    pub email: Option<String>,
    pub access: Access,
    /// They can't sign in, and their personal tokens don't work.
    #[sqlx(try_from = "Flag")]
    pub disabled: bool,
    /// Who they are at the OpenID Connect provider.
    pub subject: Option<String>,
    /// An argon2 hash.
    #[serde(skip)]
    pub password: Option<String>,
    pub created_at: Moment,
}

async fn put_out(tx: &mut Transaction, subject: &str) -> Result<()> {
    for delete in [
        "DELETE FROM passes WHERE account IN (SELECT name FROM accounts WHERE subject = $1)",
        "DELETE FROM tokens WHERE kind = 'personal' AND owner IN (SELECT name FROM accounts WHERE subject = $1)",
    ] {
        query(delete).bind(subject).execute(&mut **tx).await?;
    }
    Ok(())
}

impl Store {
    /// False if the name or the subject is taken.
    pub async fn add_account(&self, account: &Account) -> Result<bool> {
        let insert = query(
            "INSERT INTO accounts (name, email, access, subject, created_at) VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(&account.name).bind(&account.email).bind(account.access).bind(&account.subject);
        Ok(insert.bind(account.created_at).execute(&self.writer).await?.rows_affected() == 1)
    }

    /// Changes what is given. An empty `email` removes it; it comes with whether it is vouched for.
    pub async fn change_account(
        &self,
        name: &str,
        email: Option<(&str, bool)>,
        access: Option<Access>,
        disabled: Option<bool>,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        let update = query(
            "UPDATE accounts SET email = NULLIF(COALESCE($2, email), ''), access = COALESCE($3, access), disabled = COALESCE($4, disabled),
             vouched = COALESCE($5, vouched)
             WHERE name = $1",
        );
        let (email, vouched) = email.unzip();
        update
            .bind(name)
            .bind(email)
            .bind(access)
            .bind(disabled.map(Flag))
            .bind(vouched.map(Flag))
            .execute(&mut *tx)
            .await?;
        if disabled == Some(true) {
            query("DELETE FROM passes WHERE account = $1").bind(name).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Also ends the account's sessions and links.
    pub async fn set_password(&self, name: &str, hash: Option<&str>) -> Result<()> {
        let mut tx = self.begin().await?;
        query("UPDATE accounts SET password = $2 WHERE name = $1").bind(name).bind(hash).execute(&mut *tx).await?;
        query("DELETE FROM passes WHERE account = $1").bind(name).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// Gives `subject` the account that an admin made for this address, unless it has a password.
    /// Whoever had got into it is put out.
    pub async fn link_account(&self, email: &str, subject: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        let link = query(
            "UPDATE accounts SET subject = $2 WHERE name = (SELECT MIN(name) FROM accounts
                 WHERE LOWER(email) = LOWER($1) AND vouched = 1 AND subject IS NULL AND password IS NULL)",
        );
        link.bind(email).bind(subject).execute(&mut *tx).await?;
        put_out(&mut tx, subject).await?;
        self.commit_removal(tx).await
    }

    /// Ends the sessions, links and personal tokens of the account that has this subject.
    pub async fn put_out(&self, subject: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        put_out(&mut tx, subject).await?;
        self.commit_removal(tx).await
    }

    pub async fn account(&self, name: &str) -> Result<Option<Account>> {
        Ok(query_as("SELECT * FROM accounts WHERE name = $1").bind(name).fetch_optional(&self.readers).await?)
    }

    pub async fn account_of_subject(&self, subject: &str) -> Result<Option<Account>> {
        Ok(query_as("SELECT * FROM accounts WHERE subject = $1").bind(subject).fetch_optional(&self.readers).await?)
    }

    pub async fn accounts(&self) -> Result<Vec<Account>> {
        Ok(query_as("SELECT * FROM accounts ORDER BY name").fetch_all(&self.readers).await?)
    }

    /// Also one who has no account, but a token, a lease or a share.
    pub async fn knows_user(&self, name: &str) -> Result<bool> {
        let known = query(
            "SELECT 1 FROM tokens WHERE owner = $1 UNION ALL SELECT 1 FROM accounts WHERE name = $1
             UNION ALL SELECT 1 FROM leases WHERE owner = $1 UNION ALL SELECT 1 FROM shares WHERE colleague = $1 LIMIT 1",
        );
        Ok(known.bind(name).fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn email_of(&self, user: &str) -> Result<Option<String>> {
        let select = query_scalar("SELECT email FROM accounts WHERE name = $1 AND email IS NOT NULL");
        Ok(select.bind(user).fetch_optional(&self.readers).await?)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::store::Purpose;

    #[tokio::test]
    async fn only_an_address_that_is_vouched_for_links_an_account() {
        let (_dir, store) = Store::for_test().await;
        for (name, vouched) in [("claims-it", false), ("made-for-it", true)] {
            store.add_account(&Account { name: name.into(), ..Account::default() }).await.unwrap();
            store.change_account(name, Some(("qa@example.com", vouched)), None, None).await.unwrap();
        }
        let session = store.issue_pass("made-for-it", Purpose::Session, Duration::from_hours(1)).await.unwrap();
        store.link_account("QA@example.com", "issuer 7").await.unwrap();
        assert_eq!(store.account_of_subject("issuer 7").await.unwrap().unwrap().name, "made-for-it");
        assert!(store.pass_holder(&session, Purpose::Session).await.unwrap().is_none());
    }
}
