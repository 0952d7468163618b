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
use crate::store::{Holder, LeaseState, Token};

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
#[utoipa::path(put, path = "/quotas", request_body = QuotaWish, responses((status = NO_CONTENT)))]
async fn set_quota(State(app): State<App>, note: Noted, Json(wish): Json<QuotaWish>) -> Reply<StatusCode> {
    note.add(format_args!("{} to {}", wish.holder, serde_json::json!(wish.benches)));
    let mut tokens = app.pool.store.tokens().await?;
    tokens.extend(app.runs.jobs().iter().map(|job| token_of(job)));
    tokens.extend(app.pool.store.accounts().await?.into_iter().map(Token::from));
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
