//! Accounts, sessions and the audit log.

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderName, StatusCode};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Need::{Admin, Anyone, Person};
use super::guard::SESSION;
use super::visitor::{Visitor, local_home};
use super::{App, Caller, Json, Noted, Reply, Routes, word};
use crate::people::{AccountChange, AccountWish};
use crate::pool::Refusal;
use crate::settings::Settings;
use crate::store::{Account, AuditEntry, Purpose};

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Anyone, routes!(sign_in))
        .api(Person, routes!(sign_out))
        .api(Person, routes!(change_email))
        .api(Person, routes!(change_password))
        .api(Admin, routes!(list_accounts))
        .api(Admin, routes!(add_account))
        .api(Admin, routes!(change_account))
        .api(Admin, routes!(make_link))
        .api(Admin, routes!(audit))
}

type WithCookie = (StatusCode, [(HeaderName, String); 1]);

pub(super) async fn open_session(app: &App, visitor: &Visitor, account: &str) -> Reply<(HeaderName, String)> {
    let lifetime = app.pool.settings.web.session.0;
    Ok(visitor.set_cookie(SESSION, &app.pool.store.issue_pass(account, Purpose::Session, lifetime).await?, lifetime))
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
struct SignInWish {
    name: String,
    password: String,
    /// Instead of those: what follows `#` in a sign-in link.
    link: Option<String>,
}

/// Sign in; the answer sets the session's cookie
#[utoipa::path(post, path = "/session", request_body = SignInWish, responses((status = NO_CONTENT)))]
async fn sign_in(
    State(app): State<App>,
    visitor: Visitor,
    note: Noted,
    Json(wish): Json<SignInWish>,
) -> Reply<WithCookie> {
    let account = match wish.link {
        Some(secret) => app.pool.store.redeem_pass(&secret, Purpose::SignIn).await?.ok_or(
            "this link was used already, or has expired; an admin makes a new one with `benchyard user link NAME`",
        ),
        None => {
            let account = app.people.check_password(visitor.address, &wish.name, wish.password).await?;
            // What is no account's name may be a password in the wrong field.
            _ = app.people.account(wish.name.trim()).await.map(|account| note.by(&account.name));
            account.ok_or("the name or the password is wrong")
        }
    };
    let account = account.map_err(|why| Refusal::Unidentified(why.into()))?;
    note.by(&account.name);
    Ok((StatusCode::NO_CONTENT, [open_session(&app, &visitor, &account.name).await?]))
}

/// Sign out
#[utoipa::path(delete, path = "/session", responses((status = NO_CONTENT)))]
async fn sign_out(State(app): State<App>, visitor: Visitor, caller: Caller) -> Reply<WithCookie> {
    app.pool.store.redeem_pass(&visitor.cookie(SESSION).unwrap_or_default(), Purpose::Session).await?;
    app.pool.store.drop_site_passes(&caller.user).await?;
    Ok((StatusCode::NO_CONTENT, [visitor.set_cookie(SESSION, "", Duration::ZERO)]))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct EmailWish {
    /// Left out for none.
    #[serde(default)]
    email: String,
}

/// Set where the warnings about your benches go
#[utoipa::path(put, path = "/session/email", request_body = EmailWish, responses((status = OK, body = Account)))]
async fn change_email(
    State(app): State<App>,
    caller: Caller,
    note: Noted,
    Json(wish): Json<EmailWish>,
) -> Reply<Json<Account>> {
    note.add(&wish.email);
    let change = AccountChange { email: Some(wish.email), access: None, disabled: None };
    Ok(Json(app.people.change_account(&caller, &caller.user, change).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PasswordWish {
    /// Unless there is none yet.
    current: Option<String>,
    #[serde(default)]
    password: String,
}

/// Set your password; your other sessions end
#[utoipa::path(put, path = "/session/password", request_body = PasswordWish, responses((status = NO_CONTENT)))]
async fn change_password(
    State(app): State<App>,
    visitor: Visitor,
    caller: Caller,
    Json(wish): Json<PasswordWish>,
) -> Reply<WithCookie> {
    app.people.set_password(visitor.address, &caller.user, wish.current, wish.password).await?;
    Ok((StatusCode::NO_CONTENT, [open_session(&app, &visitor, &caller.user).await?]))
}

/// The accounts
#[utoipa::path(get, path = "/accounts", responses((status = OK, body = Vec<Account>)))]
async fn list_accounts(State(app): State<App>) -> Reply<Json<Vec<Account>>> {
    Ok(Json(app.pool.store.accounts().await?))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SignInLink {
    pub name: String,
    /// It works once, for three days.
    pub link: String,
}

/// `origin` is an address of the server's.
pub(super) fn link_to(settings: &Settings, origin: &Url, secret: &str) -> String {
    let home = settings.public_address().or_else(|| local_home(settings, origin)).unwrap_or(origin.clone());
    // After `#`, it reaches no proxy's log.
    format!("{}/sign-in#{secret}", home.as_str().trim_end_matches('/'))
}

async fn link(app: &App, visitor: &Visitor, name: String, reset: bool) -> Reply<(StatusCode, Json<SignInLink>)> {
    let secret = app.people.sign_in_link(&name, reset).await?;
    Ok((StatusCode::CREATED, Json(SignInLink { name, link: link_to(&app.pool.settings, &visitor.origin, &secret) })))
}

/// Make an account, and a link with which its owner signs in to choose a password
#[utoipa::path(post, path = "/accounts", request_body = AccountWish, responses((status = CREATED, body = SignInLink)))]
async fn add_account(
    State(app): State<App>,
    visitor: Visitor,
    note: Noted,
    Json(wish): Json<AccountWish>,
) -> Reply<(StatusCode, Json<SignInLink>)> {
    note.add(format_args!("{} as {}", wish.name, word(wish.access)));
    link(&app, &visitor, app.people.add_account(wish, None).await?.name, false).await
}

/// Change an account
#[utoipa::path(put, path = "/accounts/{name}", params(("name" = String, Path)), request_body = AccountChange, responses((status = OK, body = Account)))]
async fn change_account(
    State(app): State<App>,
    caller: Caller,
    note: Noted,
    Path(name): Path<String>,
    Json(change): Json<AccountChange>,
) -> Reply<Json<Account>> {
    change.access.inspect(|access| note.add(format_args!("as {}", word(access))));
    change.disabled.inspect(|&disabled| note.add(if disabled { "disabled" } else { "enabled" }));
    change.email.as_ref().inspect(|email| note.add(email));
    Ok(Json(app.people.change_account(&caller, &name, change).await?))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LinkWish {
    /// Also removes the password and ends the sessions.
    #[serde(default)]
    pub reset: bool,
}

/// Make a one-time sign-in link
#[utoipa::path(post, path = "/accounts/{name}/links", params(("name" = String, Path)), request_body = LinkWish, responses((status = CREATED, body = SignInLink)))]
async fn make_link(
    State(app): State<App>,
    visitor: Visitor,
    Path(name): Path<String>,
    Json(wish): Json<LinkWish>,
) -> Reply<(StatusCode, Json<SignInLink>)> {
    link(&app, &visitor, name, wish.reset).await
}

#[derive(Debug, Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct AuditFilter {
    /// Only this user's
    #[arg(long)]
    pub user: Option<String>,
    /// Only entries before this position
    #[arg(long)]
    pub before: Option<i64>,
    /// At most 1,000 [default: 50]
    #[arg(long)]
    pub limit: Option<u32>,
}

/// Who did what, newest first
#[utoipa::path(get, path = "/audit", params(AuditFilter), responses((status = OK, body = Vec<AuditEntry>)))]
async fn audit(State(app): State<App>, Query(filter): Query<AuditFilter>) -> Reply<Json<Vec<AuditEntry>>> {
    Ok(Json(app.people.audit(filter.user.as_deref(), filter.before, filter.limit.unwrap_or(50).min(1000)).await?))
}
