//! Who is asking; tokens and quotas.

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{App, Error, Reply};
use crate::job::{JOBS_USER, token_of};
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::store::{Holder, LeaseState, Priority, Token};

/// The token in the server's data folder.
pub const FIRST_TOKEN: &str = "admin";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_token, list_tokens))
        .routes(routes!(revoke_token))
        .routes(routes!(list_quotas, set_quota))
}

pub(super) type Caller = Extension<Token>;

/// Lets only an admin's request through.
pub(super) struct Admin;

impl FromRequestParts<App> for Admin {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &App) -> Reply<Admin> {
        match request.extensions.get::<Token>() {
            Some(Token { admin: true, .. }) => Ok(Admin),
            _ => Err(Refusal::Forbidden("this needs an admin's token".into()).into()),
        }
    }
}

pub(super) async fn authenticate(State(app): State<App>, mut request: Request, next: Next) -> Reply<Response> {
    let sent = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = match sent.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        Some((_, secret)) => app.pool.store.token(secret.trim()).await?,
        None => None,
    };
    let Some(token) = token else {
        let error = Error::new(
            StatusCode::UNAUTHORIZED,
            "the token is missing or wrong; the first one is in admin.token in the server's data folder",
        );
        return Ok(([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response());
    };
    request.extensions_mut().insert(token);
    // A task of its own: a client that hangs up must not stop a handler between its write and what follows.
    Ok(tokio::spawn(next.run(request)).await?)
}

#[derive(Debug, Serialize, Deserialize, ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct TokenWish {
    pub name: String,
    /// Whose leases it makes and may use; by default the user has the token's name
    #[arg(long)]
    pub user: Option<String>,
    /// Lets it use any lease, rebuild, drain, and manage tokens and quotas
    #[arg(long)]
    #[serde(default)]
    pub admin: bool,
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

/// Make a token
#[utoipa::path(post, path = "/tokens", responses((status = CREATED, body = NewToken)))]
async fn create_token(
    State(app): State<App>,
    _: Admin,
    Json(wish): Json<TokenWish>,
) -> Reply<(StatusCode, Json<NewToken>)> {
    let TokenWish { name, user, admin, priority } = wish;
    let token = Token { user: user.unwrap_or(name.clone()), name, admin, priority, created_at: Moment::now() };
    let plain = |name: &str| {
        name.len() <= 64
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c))
    };
    if !plain(&token.name) || !plain(&token.user) {
        Err(Refusal::Invalid("a token's or user's name is up to 64 letters, digits, `-`, `_`, `.` and `@`".into()))?;
    }
    if token.user == JOBS_USER {
        Err(Refusal::Invalid(format!(
            "user `{JOBS_USER}` owns the benches of all jobs, with their secrets; choose another name"
        )))?;
    }
    let taken =
        || Refusal::Conflict(format!("there is a token {} already; revoke it, or choose another name", token.name));
    let secret = app.pool.store.add_token(&token).await?.ok_or_else(taken)?;
    Ok((StatusCode::CREATED, Json(NewToken { token, secret })))
}

/// The tokens, without their secrets
#[utoipa::path(get, path = "/tokens", responses((status = OK, body = Vec<Token>)))]
async fn list_tokens(State(app): State<App>, _: Admin) -> Reply<Json<Vec<Token>>> {
    Ok(Json(app.pool.store.tokens().await?))
}

/// Revoke a token; its leases stay
#[utoipa::path(delete, path = "/tokens/{name}", params(("name" = String, Path)), responses((status = NO_CONTENT)))]
async fn revoke_token(State(app): State<App>, _: Admin, Path(name): Path<String>) -> Reply<StatusCode> {
    if name == FIRST_TOKEN {
        Err(Refusal::Invalid(
            "to replace this token, delete admin.token in the data folder and restart the server".into(),
        ))?;
    }
    match app.pool.store.revoke_token(&name).await? {
        true => Ok(StatusCode::NO_CONTENT),
        false => {
            Err(Refusal::NotFound(format!("there is no token `{name}`; `benchyard token list` shows them")).into())
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct QuotaWish {
    /// `user:NAME`, `token:NAME`, or `user:*` for each user without a quota of their own.
    #[schema(value_type = String)]
    pub holder: Holder,
    /// How many it may have at a time. Null removes the quota.
    pub benches: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct QuotaView {
    /// `user:NAME`, `token:NAME`, or `user:*` for each user without a quota of their own.
    #[schema(value_type = String)]
    pub holder: Holder,
    pub benches: u32,
    /// Null for `user:*`.
    pub leased: Option<usize>,
}

/// The quotas, and how much of each is used
#[utoipa::path(get, path = "/quotas", responses((status = OK, body = Vec<QuotaView>)))]
async fn list_quotas(State(app): State<App>) -> Reply<Json<Vec<QuotaView>>> {
    let (quotas, leases) = (app.pool.store.quotas().await?, app.pool.store.live_leases().await?);
    let view = |(holder, benches)| {
        let active = leases.iter().filter(|lease| lease.state == LeaseState::Active);
        let held = active.filter(|lease| Holder::both(&lease.owner, &lease.token).contains(&holder));
        let leased = (holder != Holder::EachUser).then(|| held.map(|lease| lease.slots.len()).sum());
        QuotaView { holder, benches, leased }
    };
    Ok(Json(quotas.0.into_iter().map(view).collect()))
}

/// Set or remove a quota; no lease ends for it
#[utoipa::path(put, path = "/quotas", responses((status = NO_CONTENT)))]
async fn set_quota(State(app): State<App>, _: Admin, Json(wish): Json<QuotaWish>) -> Reply<StatusCode> {
    let mut tokens = app.pool.store.tokens().await?;
    tokens.extend(app.runs.jobs().iter().map(|job| token_of(job)));
    let known = tokens.iter().any(|token| Holder::both(&token.user, &token.name).contains(&wish.holder));
    // A misspelt name would limit nobody.
    if !known && wish.holder != Holder::EachUser && wish.benches.is_some() {
        Err(Refusal::NotFound(format!(
            "there is no {}; `benchyard token list` and `benchyard jobs` show the names",
            wish.holder.in_words()
        )))?;
    }
    app.pool.store.set_quota(&wish.holder, wish.benches).await?;
    app.pool.wake();
    Ok(StatusCode::NO_CONTENT)
}
