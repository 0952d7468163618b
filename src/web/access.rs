//! Tokens and quotas.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Need::{Admin, Viewer};
use super::{App, Caller, Json, Noted, Reply, Routes};
use crate::job::token_of;
use crate::people::{NewToken, TokenWish};
use crate::pool::Refusal;
use crate::store::{Holder, Token};

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(create_token))
        .api(Viewer, routes!(list_tokens))
        .api(Viewer, routes!(revoke_token))
        .api(Viewer, routes!(list_quotas))
        .api(Admin, routes!(set_quota))
}

/// Make a token: a personal one if signed in, or any as an admin
#[utoipa::path(post, path = "/tokens", request_body = TokenWish, responses((status = CREATED, body = NewToken)))]
async fn create_token(
    State(app): State<App>,
    caller: Caller,
    note: Noted,
    Json(wish): Json<TokenWish>,
) -> Reply<(StatusCode, Json<NewToken>)> {
    note.add(format_args!("{} as {}", wish.name, super::word(wish.access)));
    Ok((StatusCode::CREATED, Json(app.people.add_token(&caller, wish, &app.pool.roles().catalog).await?)))
}

/// Your personal tokens, or all for an admin, without their secrets
#[utoipa::path(get, path = "/tokens", responses((status = OK, body = Vec<Token>)))]
async fn list_tokens(State(app): State<App>, caller: Caller) -> Reply<Json<Vec<Token>>> {
    Ok(Json(app.people.tokens_for(&caller).await?))
}

/// Revoke a token; its leases stay
#[utoipa::path(delete, path = "/tokens/{name}", params(("name" = String, Path)), responses((status = NO_CONTENT)))]
async fn revoke_token(State(app): State<App>, caller: Caller, Path(name): Path<String>) -> Reply<StatusCode> {
    app.people.revoke_token(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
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
    let (quotas, held) = (app.pool.store.quotas().await?, app.pool.store.leased_by_holder().await?);
    let view = |(holder, benches)| {
        let leased = (holder != Holder::EachUser).then(|| held.get(&holder).copied().unwrap_or_default());
        QuotaView { holder, benches, leased }
    };
    Ok(Json(quotas.0.into_iter().map(view).collect()))
}

/// Whether a stored token, a job or a person who is signed in leases under this name.
async fn is_known(app: &App, holder: &Holder) -> Reply<bool> {
    let store = &app.pool.store;
    let (name, mut tokens) = match holder {
        Holder::EachUser => return Ok(true),
        Holder::User(name) => (name, store.tokens_of(name).await?),
        Holder::Token(name) => (name, Vec::from_iter(store.token_named(name).await?)),
    };
    // The tokens of sessions and jobs are not stored. They are called `ACCOUNT:web` and `job:JOB`.
    let (account, job) = name.split_once(':').unwrap_or((name, ""));
    tokens.extend(store.account(account).await?.map(Token::from));
    let roles = app.pool.roles();
    let jobs = roles.catalog.jobs();
    tokens.extend(jobs.get(job).into_iter().chain(jobs.values()).flatten().next().map(|job| token_of(job)));
    Ok(tokens.iter().any(|token| Holder::both(&token.user, &token.name).contains(holder)))
}

/// Set or remove a quota; no lease ends for it
#[utoipa::path(put, path = "/quotas", request_body = QuotaWish, responses((status = NO_CONTENT)))]
async fn set_quota(State(app): State<App>, note: Noted, Json(wish): Json<QuotaWish>) -> Reply<StatusCode> {
    note.add(format_args!("{} to {}", wish.holder, serde_json::json!(wish.benches)));
    // A misspelt name would limit nobody.
    if wish.benches.is_some() && !is_known(&app, &wish.holder).await? {
        Err(Refusal::NotFound(format!(
            "there is no {}; `benchyard user list`, `token list` and `jobs` show the names",
            wish.holder.in_words()
        )))?;
    }
    app.pool.store.set_quota(&wish.holder, wish.benches).await?;
    app.pool.wake();
    Ok(StatusCode::NO_CONTENT)
}
