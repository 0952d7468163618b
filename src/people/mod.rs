//! Who may use the server: accounts, sessions and tokens, and the record of what they did.

mod accounts;
mod attempts;
mod audit;
mod oidc;
mod passwords;
mod permit;
mod tokens;

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::job::JOBS_USER;
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::settings::Settings;
use crate::store::{Account, Purpose, Store, Token, TokenKind};
pub use accounts::{AccountChange, AccountWish};
pub use oidc::Departure;
pub use permit::{Permit, Withdrawn};
pub use tokens::{NewToken, TokenWish};

/// The token in the server's data folder, and the account of the first sign-in link.
pub const FIRST_ADMIN: &str = "admin";

pub struct People {
    store: Store,
    settings: Arc<Settings>,
    attempts: attempts::Attempts,
    unwritten: audit::Unwritten,
}

/// What a request shows to say who sends it.
#[derive(Clone)]
pub enum Credential {
    Token(String),
    Pass(String, Purpose),
}

impl From<Account> for Token {
    fn from(Account { name, access, .. }: Account) -> Token {
        Token { name: format!("{name}:web"), kind: TokenKind::Session, user: name, access, ..Token::default() }
    }
}

fn check_name(field: &'static str, name: &str) -> Result<()> {
    let plain = name.len() <= 64
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
    ensure!(plain, Refusal::Field(field, "a name is 1 to 64 letters, digits, `-`, `_`, `.` and `@`".into()));
    ensure!(
        name != JOBS_USER,
        Refusal::Field(
            field,
            format!("user `{JOBS_USER}` owns the benches of all jobs, with their secrets; choose another name")
        )
    );
    Ok(())
}

fn wrong_token() -> Refusal {
    Refusal::Unidentified(
        "the token is missing or wrong, or was revoked; an admin can make one, and theirs is in admin.token in the server's data folder".into(),
    )
}

impl People {
    pub fn new(store: Store, settings: Arc<Settings>) -> People {
        People { store, settings, attempts: Default::default(), unwritten: Default::default() }
    }

    async fn identify(&self, credential: &Credential) -> Result<Token> {
        let refuse = |why: &str| Refusal::Unidentified(why.into());
        let mut token = match credential {
            Credential::Token(secret) => self.store.token(secret).await?.ok_or_else(wrong_token)?,
            Credential::Pass(secret, purpose) => {
                let holder = self.store.pass_holder(secret, *purpose).await?;
                holder.ok_or_else(|| refuse("your session is over; sign in again"))?.into()
            }
        };
        if let Some(at) = token.expires_at.filter(|&at| at <= Moment::now()) {
            Err(refuse(&format!("token {} expired at {at}; make a new one", token.name)))?;
        }
        if token.kind == TokenKind::Personal {
            let account = self.store.account(&token.user).await?.filter(|account| !account.disabled);
            let account = account.ok_or_else(|| refuse("this token's account is disabled; ask an admin"))?;
            token.access = token.access.min(account.access);
        }
        Ok(token)
    }
}
