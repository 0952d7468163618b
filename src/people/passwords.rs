//! Signing in with a password.

use std::net::IpAddr;
use std::time::Instant;

use anyhow::{Result, ensure};
use argon2::Argon2;
use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use tokio::sync::Semaphore;

use super::People;
use crate::pool::Refusal;
use crate::store::Account;

const LENGTH: std::ops::RangeInclusive<usize> = 10..=1024;
/// Each takes 19 MiB and a core.
static HASHERS: Semaphore = Semaphore::const_new(2);

async fn with_argon2<T: Send + 'static>(work: impl FnOnce(Argon2) -> Result<T> + Send + 'static) -> Result<T> {
    let _turn = HASHERS.acquire().await?;
    tokio::task::spawn_blocking(|| work(Argon2::default())).await?
}

impl People {
    /// The account, if this is its password.
    pub async fn check_password(&self, from: IpAddr, name: &str, password: String) -> Result<Option<Account>> {
        let name = format!("{:.100}", name.trim().to_lowercase());
        self.attempts.admit(from, &name, Instant::now())?;
        let account = self.store.account(&name).await?.filter(|account| !account.disabled);
        let hash = account.as_ref().and_then(|account| account.password.clone());
        let right = with_argon2(move |argon2| match hash {
            Some(hash) => Ok(argon2.verify_password(password.as_bytes(), &PasswordHash::new(&hash)?).is_ok()),
            // As slow as a wrong password, so that the time tells no names.
            None => Ok(argon2.hash_password(password.as_bytes()).map(|_| false)?),
        })
        .await?;
        if right {
            self.attempts.forgive(from, &name);
        }
        Ok(account.filter(|_| right))
    }

    /// Ends all of the account's sessions.
    pub async fn set_password(&self, from: IpAddr, name: &str, current: Option<String>, new: String) -> Result<()> {
        let account = self.account(name).await?;
        ensure!(
            account.subject.is_none(),
            Refusal::Conflict(
                "this account signs in through the identity provider, and so has no password here".into()
            )
        );
        ensure!(
            LENGTH.contains(&new.chars().count()),
            Refusal::Field("password", format!("a password has {} to {} characters", LENGTH.start(), LENGTH.end()))
        );
        ensure!(
            account.password.is_none() || self.check_password(from, name, current.unwrap_or_default()).await?.is_some(),
            Refusal::Field(
                "current",
                "this is not your current password; if it is lost, ask an admin to reset it".into()
            )
        );
        let hash = with_argon2(move |argon2| Ok(argon2.hash_password(new.as_bytes())?.to_string())).await?;
        self.store.set_password(name, Some(&hash)).await
    }
}
