//! The one place where errors become HTTP.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};

use crate::guest;
use crate::pool::Refusal;
use crate::store::NameTaken;

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Failure {
    pub error: String,
}

pub struct Error(StatusCode, String);

impl Error {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Error {
        Error(status, message.into())
    }
}

impl<E: Into<anyhow::Error>> From<E> for Error {
    fn from(error: E) -> Error {
        let error = error.into();
        let status = match (error.downcast_ref(), error.downcast_ref()) {
            (Some(Refusal::Invalid(_)), _) | (_, Some(guest::Error::Refused(_))) => StatusCode::UNPROCESSABLE_ENTITY,
            (Some(Refusal::NotFound(_)), _) => StatusCode::NOT_FOUND,
            (Some(Refusal::Conflict(_)), _) => StatusCode::CONFLICT,
            (Some(Refusal::Gone(_)), _) => StatusCode::GONE,
            (Some(Refusal::TooLarge(_)), _) => StatusCode::PAYLOAD_TOO_LARGE,
            (Some(Refusal::Forbidden(_)), _) => StatusCode::FORBIDDEN,
            (Some(Refusal::Unreachable(_) | Refusal::Away(_)), _) | (_, Some(guest::Error::Garbled(_))) => {
                StatusCode::FAILED_DEPENDENCY
            }
            // The one status that asks the client to try again.
            (_, Some(guest::Error::Lost)) => StatusCode::SERVICE_UNAVAILABLE,
            _ if error.is::<NameTaken>() => StatusCode::CONFLICT,
            _ => {
                tracing::error!("a request failed: {error:#}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Error(status, format!("{error:#}"))
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, Json(Failure { error: self.1 })).into_response()
    }
}

/// Gives axum's own refusals, which are plain text, the shape of all others.
pub async fn as_json(response: Response) -> Response {
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if is_json || !response.status().is_client_error() {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let text = axum::body::to_bytes(body, 64 << 10).await.unwrap_or_default();
    let error = if text.is_empty() { parts.status.to_string() } else { String::from_utf8_lossy(&text).into() };
    parts.headers.remove(header::CONTENT_TYPE);
    parts.headers.remove(header::CONTENT_LENGTH);
    (parts, Json(Failure { error })).into_response()
}
