//! The outbox. It names people's addresses, so it is for admins.

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Need::Admin;
use super::{App, Json, Reply, Routes};
use crate::ids::MessageId;
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::store::{Message, MessageState};

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Admin, routes!(list_messages))
        .api(Admin, routes!(show_message))
        .api(Admin, routes!(retry_message))
        .api(Admin, routes!(test_destination))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct MessageView {
    pub id: MessageId,
    pub destination: String,
    pub about: String,
    pub state: MessageState,
    pub attempts: u32,
    /// Of the last attempt.
    pub error: Option<String>,
    /// While it waits: not before this, nor before the earlier ones on the same matter.
    pub retry_at: Option<Moment>,
    pub created_at: Moment,
    pub finished_at: Option<Moment>,
}

impl From<Message> for MessageView {
    fn from(message: Message) -> MessageView {
        let Message { id, destination, about, state, attempts, error, retry_at, created_at, finished_at, .. } = message;
        let retry_at = (state == MessageState::Waiting).then_some(retry_at);
        MessageView { id, destination, about, state, attempts, error, retry_at, created_at, finished_at }
    }
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct MessageFilter {
    /// Only those that wait or were given up.
    pub undelivered: Option<bool>,
    /// Default 50, at most 1,000.
    pub limit: Option<u32>,
}

/// The messages of the last 7 days, newest first
#[utoipa::path(get, path = "/outbox", params(MessageFilter), responses((status = OK, body = Vec<MessageView>)))]
async fn list_messages(State(app): State<App>, Query(filter): Query<MessageFilter>) -> Reply<Json<Vec<MessageView>>> {
    let messages =
        app.pool.store.messages(filter.undelivered == Some(true), filter.limit.unwrap_or(50).min(1000)).await?;
    Ok(Json(messages.into_iter().map(Into::into).collect()))
}

async fn view(app: &App, id: MessageId) -> Reply<MessageView> {
    let missing = || Refusal::NotFound(format!("there is no message {id}; `benchyard outbox` shows them"));
    Ok(app.pool.store.message(id).await?.ok_or_else(missing)?.into())
}

/// One message
#[utoipa::path(get, path = "/outbox/{message}", params(("message" = MessageId, Path)), responses((status = OK, body = MessageView)))]
async fn show_message(State(app): State<App>, Path(id): Path<MessageId>) -> Reply<Json<MessageView>> {
    Ok(Json(view(&app, id).await?))
}

/// Try a message that waits or was given up, now
#[utoipa::path(post, path = "/outbox/{message}/retry", params(("message" = MessageId, Path)), responses((status = OK, body = MessageView)))]
async fn retry_message(State(app): State<App>, Path(id): Path<MessageId>) -> Reply<Json<MessageView>> {
    let before = view(&app, id).await?;
    if !app.pool.store.retry_message(id).await? {
        Err(Refusal::Conflict(format!("message {id} has been sent, or replaced by a newer one")))?;
    }
    // The attempts as they were, so that the caller can tell when another has been made.
    Ok(Json(MessageView { attempts: before.attempts, ..view(&app, id).await? }))
}

/// Queue a test message; a mail destination gets one for each address
#[utoipa::path(post, path = "/destinations/{name}/test", params(("name" = String, Path)), responses((status = CREATED, body = Vec<MessageId>)))]
async fn test_destination(
    State(app): State<App>,
    Path(name): Path<String>,
) -> Reply<(StatusCode, Json<Vec<MessageId>>)> {
    Ok((StatusCode::CREATED, Json(app.runs.test_destination(&name).await?)))
}
