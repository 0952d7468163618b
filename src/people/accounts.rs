//! Making and changing accounts.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{FIRST_ADMIN, People, check_name};
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::store::{Access, Account, Purpose, Token};

const LINK_LIFETIME: Duration = Duration::from_secs(3 * 86_400);

#[derive(Debug, Serialize, Deserialize, ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct AccountWish {
    pub name: String,
    /// Where warnings about their benches go
    #[arg(long)]
    pub email: Option<String>,
    #[arg(long, value_enum, default_value_t)]
    #[serde(default)]
    pub access: Access,
}

/// What is left out stays.
#[derive(Debug, Serialize, Deserialize, ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct AccountChange {
    /// Empty for none
    #[arg(long)]
    pub email: Option<String>,
    #[arg(long, value_enum)]
    pub access: Option<Access>,
    /// `true` ends their sessions and stops their personal tokens
    #[arg(long)]
    pub disabled: Option<bool>,
}

fn check_email(email: Option<&str>) -> Result<Option<&str>> {
    let email = email.map(str::trim);
    let valid = |email: &str| email.is_empty() || email.parse::<lettre::Address>().is_ok();
    ensure!(email.is_none_or(valid), Refusal::Field("email", "a mail address looks like qa@example.com".into()));
    Ok(email)
}

impl People {
    pub async fn account(&self, name: &str) -> Result<Account> {
        let missing = || Refusal::NotFound(format!("there is no account `{name}`; `benchyard user list` shows them"));
        Ok(self.store.account(&name.to_lowercase()).await?.ok_or_else(missing)?)
    }

    pub async fn add_account(&self, wish: AccountWish, subject: Option<String>) -> Result<Account> {
        let name = wish.name.trim().to_lowercase();
        check_name("name", &name)?;
        let email = check_email(wish.email.as_deref())?.filter(|email| !email.is_empty()).map(Into::into);
        let account =
            Account { name, email, access: wish.access, subject, created_at: Moment::now(), ..Account::default() };
        ensure!(
            self.store.add_account(&account).await?,
            Refusal::Field("name", format!("there is an account `{}` already", account.name))
        );
        Ok(account)
    }

    /// People may change their own address, and admins all but their own rights.
    pub async fn change_account(&self, caller: &Token, name: &str, change: AccountChange) -> Result<Account> {
        let account = self.account(name).await?;
        let rights = change.access.is_some_and(|access| access != account.access) || change.disabled == Some(true);
        ensure!(
            !rights || account.name != caller.user,
            Refusal::Conflict("you would lock yourself out; ask another admin to change your access".into())
        );
        let email = check_email(change.email.as_deref())?.map(|email| (email, caller.is_admin()));
        self.store.change_account(&account.name, email, change.access, change.disabled).await?;
        self.account(name).await
    }

    /// The secret of a link that signs in once. With `reset`, the password and the sessions go first.
    pub async fn sign_in_link(&self, name: &str, reset: bool) -> Result<String> {
        let Account { name, disabled, .. } = self.account(name).await?;
        ensure!(!disabled, Refusal::Conflict(format!("account {name} is disabled; enable it first")));
        if reset {
            self.store.set_password(&name, None).await?;
        }
        self.store.issue_pass(&name, Purpose::SignIn, LINK_LIFETIME).await
    }

    /// On the first start: makes the admin's account, and returns the secret of a link to it.
    pub async fn welcome(&self) -> Result<Option<String>> {
        let admin = Account {
            name: FIRST_ADMIN.into(),
            access: Access::Admin,
            created_at: Moment::now(),
            ..Account::default()
        };
        match self.store.add_account(&admin).await? {
            true => self.sign_in_link(FIRST_ADMIN, false).await.map(Some),
            false => Ok(None),
        }
    }
}
