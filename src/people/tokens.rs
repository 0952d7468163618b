//! Making and revoking tokens.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{FIRST_ADMIN, People, check_name};
use crate::lab::Catalog;
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::store::{Access, Priority, Scope, Token, TokenKind};
use crate::units::Span;
use crate::yaml;

const LIFETIME: Duration = Duration::from_secs(365 * 86_400);

#[derive(Debug, Serialize, Deserialize, ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct TokenWish {
    pub name: String,
    /// Whose leases it makes and may use; by default the user has the token's name
    #[arg(long)]
    pub user: Option<String>,
    /// Makes one for the person who is signed in.
    #[arg(skip)]
    #[serde(default)]
    pub personal: bool,
    #[arg(long, value_enum, default_value_t)]
    #[serde(default)]
    pub access: Access,
    /// Limits it to the roles and jobs that are named
    #[arg(long = "role", value_name = "ROLE")]
    #[serde(default)]
    pub roles: Vec<String>,
    /// Limits it to the roles and jobs that are named
    #[arg(long = "job", value_name = "JOB")]
    #[serde(default)]
    pub jobs: Vec<String>,
    /// How long it works [default: 365d]
    #[arg(long, value_name = "TIME")]
    pub lifetime: Option<Span>,
    /// That of its requests, unless they name a lower one
    #[arg(long, value_enum, default_value_t)]
    #[serde(default)]
    pub priority: Priority,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NewToken {
    #[serde(flatten)]
    pub token: Token,
    /// It is shown only this once.
    pub secret: String,
}

/// A misspelt name would give a token that can do nothing.
fn check_scope(scope: &Scope, lab: &Catalog) -> Result<(), Refusal> {
    let (roles, jobs): (Vec<_>, Vec<_>) = (lab.role_names().collect(), lab.jobs().keys().map(String::as_str).collect());
    for (field, what, named, known) in [("roles", "role", &scope.roles, roles), ("jobs", "job", &scope.jobs, jobs)] {
        if let Some(unknown) = named.iter().find(|name| !known.contains(&name.as_str())) {
            return Err(Refusal::Field(
                field,
                format!("{} (the server reads what is committed to the lab)", yaml::unknown(what, unknown, &known)),
            ));
        }
    }
    Ok(())
}

fn may_see(caller: &Token, token: &Token) -> bool {
    let own = token.kind == TokenKind::Personal && token.user == caller.user;
    caller.is_admin() || own && (caller.kind == TokenKind::Session || token.name == caller.name)
}

impl People {
    pub async fn add_token(&self, caller: &Token, wish: TokenWish, lab: &Catalog) -> Result<NewToken> {
        let TokenWish { name, user, personal, access, roles, jobs, lifetime, priority } = wish;
        check_name("name", &name)?;
        let (name, user, kind) = if personal {
            // Or a token could make one that outlives it, or leaves its scope.
            ensure!(
                caller.kind == TokenKind::Session && user.is_none(),
                Refusal::Forbidden("personal tokens are made by their owner, on the account page".into())
            );
            let within = access <= caller.access && (priority <= caller.priority || caller.is_admin());
            ensure!(within, Refusal::Forbidden("a token can have no more access or priority than you".into()));
            (format!("{}:{name}", caller.user), caller.user.clone(), TokenKind::Personal)
        } else {
            ensure!(caller.is_admin(), Refusal::Forbidden("only an admin makes CI tokens".into()));
            (name.clone(), user.unwrap_or(name), TokenKind::Ci)
        };
        check_name("user", &user)?;
        let (scope, lifetime) = (Scope { roles, jobs }, lifetime.map_or(LIFETIME, |span| span.0));
        check_scope(&scope, lab)?;
        ensure!(
            scope.is_all() || access == Access::Tester,
            Refusal::Field("access", "only a tester's token can be limited to roles and jobs".into())
        );
        ensure!(!lifetime.is_zero(), Refusal::Field("lifetime", "a lifetime must be more than zero".into()));
        let now = Moment::now();
        let token =
            Token { name, kind, user, access, scope, priority, expires_at: Some(now + lifetime), created_at: now };
        let taken = || {
            Refusal::Field(
                "name",
                format!("there is a token {} already; revoke it, or choose another name", token.name),
            )
        };
        let secret = self.store.add_token(&token).await?.ok_or_else(taken)?;
        Ok(NewToken { token, secret })
    }

    /// All for an admin, and their personal ones for anybody else.
    pub async fn tokens_for(&self, caller: &Token) -> Result<Vec<Token>> {
        let mut tokens = match caller.is_admin() {
            true => self.store.tokens().await?,
            false => self.store.tokens_of(&caller.user).await?,
        };
        tokens.retain(|token| may_see(caller, token));
        Ok(tokens)
    }

    pub async fn revoke_token(&self, caller: &Token, name: &str) -> Result<()> {
        ensure!(
            self.store.token_named(name).await?.is_some_and(|token| may_see(caller, &token)),
            Refusal::NotFound(format!("you have no token `{name}`; `benchyard token list` shows them"))
        );
        ensure!(
            name != FIRST_ADMIN,
            Refusal::Invalid(
                "to replace this token, delete admin.token in the data folder and restart the server".into()
            )
        );
        self.store.revoke_token(name).await.map(drop)
    }
}
