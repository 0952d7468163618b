//! The one place where errors become HTTP.

use std::marker::PhantomData;
use std::time::Duration;

use axum::extract::rejection::JsonRejection;
use axum::extract::{FromRequest, OptionalFromRequest, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use crate::guest;
use crate::pool::Refusal;
use crate::store::{NameTaken, is_bad_text, is_outage};
use crate::units::{ByteSize, Span};

/// Of a body that is read whole.
pub const MAX_BODY: usize = 2 << 20;
pub const BODY_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Failure {
    pub error: String,
    /// The request's field that is at fault, if one is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
}

pub struct Error(StatusCode, Failure);

impl Error {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Error {
        Error(status, Failure { error: message.into(), field: None })
    }
}

impl<E: Into<anyhow::Error>> From<E> for Error {
    fn from(error: E) -> Error {
        let error = error.into();
        let status = match (error.downcast_ref(), error.downcast_ref()) {
            (Some(Refusal::Invalid(_) | Refusal::Field(..)), _) | (_, Some(guest::Error::Refused(_))) => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            (Some(Refusal::NotFound(_)), _) => StatusCode::NOT_FOUND,
            (Some(Refusal::Conflict(_)), _) => StatusCode::CONFLICT,
            (Some(Refusal::Gone(_)), _) => StatusCode::GONE,
            (Some(Refusal::TooLarge(_)), _) => StatusCode::PAYLOAD_TOO_LARGE,
            (Some(Refusal::Unidentified(_)), _) => StatusCode::UNAUTHORIZED,
            (Some(Refusal::TooOften(_)), _) => StatusCode::TOO_MANY_REQUESTS,
            (Some(Refusal::Forbidden(_)), _) => StatusCode::FORBIDDEN,
            (Some(Refusal::Unreachable(_) | Refusal::Away(_)), _) | (_, Some(guest::Error::Garbled(_))) => {
                StatusCode::FAILED_DEPENDENCY
            }
            // The one status that asks the client to try again.
            (_, Some(guest::Error::Lost)) => StatusCode::SERVICE_UNAVAILABLE,
            _ if error.is::<NameTaken>() => StatusCode::CONFLICT,
            _ if is_bad_text(&error) => {
                return Error::new(StatusCode::UNPROCESSABLE_ENTITY, "the request's text holds a NUL character");
            }
            _ if is_outage(&error) => {
                tracing::warn!("a request has to be repeated: {error:#}");
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => {
                tracing::error!("a request failed: {error:#}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        let field = match error.downcast_ref() {
            Some(&Refusal::Field(field, _)) => Some(field),
            _ => error.is::<NameTaken>().then_some("name"),
        };
        Error(status, Failure { error: format!("{error:#}"), field: field.map(Into::into) })
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let challenge = (self.0 == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.0, challenge, Json(self.1)).into_response()
    }
}

/// axum's, with refusals that name the field.
#[derive(Default)]
pub struct Json<T>(pub T);

/// serde would also take a list for a struct, as its fields in their order.
struct Object<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Object(PhantomData::<T>)).map(Object)
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Object<PhantomData<T>> {
    type Value = T;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<T, A::Error> {
        T::deserialize(MapAccessDeserializer::new(fields))
    }
}

fn too_large() -> Error {
    let limit = ByteSize(MAX_BODY as u64);
    Error::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the request's body is over the limit of {limit}; send less"))
}

/// A sender who stalls must not hold on to what has arrived.
pub async fn in_time<T>(body: impl Future<Output = T>) -> Result<T, Error> {
    let late = || format!("the body did not arrive within {}", Span(BODY_PATIENCE));
    tokio::time::timeout(BODY_PATIENCE, body).await.map_err(|_| Error::new(StatusCode::REQUEST_TIMEOUT, late()))
}

fn refuse(rejection: JsonRejection) -> Error {
    if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE {
        return too_large();
    }
    let mut causes = std::iter::successors(Some(&rejection as &dyn std::error::Error), |cause| cause.source());
    let mistake = causes.find_map(|cause| cause.downcast_ref::<serde_path_to_error::Error<serde_json::Error>>());
    let Some(mistake) = mistake.filter(|mistake| mistake.inner().is_data()) else {
        return Error::new(rejection.status(), rejection.body_text());
    };
    let (field, cause) = (mistake.path().iter().next().map(ToString::to_string), mistake.inner());
    let place = format!(" at line {} column {}", cause.line(), cause.column());
    Error(rejection.status(), Failure { error: cause.to_string().replace(&place, ""), field })
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Json<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self, Error> {
        Ok(Json(
            in_time(<axum::Json<Object<T>> as FromRequest<S>>::from_request(request, state))
                .await?
                .map_err(refuse)?
                .0
                .0,
        ))
    }
}

impl<T: DeserializeOwned, S: Send + Sync> OptionalFromRequest<S> for Json<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Option<Self>, Error> {
        let sent = in_time(<axum::Json<Object<T>> as OptionalFromRequest<S>>::from_request(request, state))
            .await?
            .map_err(refuse)?;
        Ok(sent.map(|sent| Json(sent.0.0)))
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

/// What a refusal says, be it ours or axum's plain text.
pub async fn failure_in(status: StatusCode, body: axum::body::Body) -> Failure {
    let text = axum::body::to_bytes(body, 1 << 20).await.unwrap_or_default();
    serde_json::from_slice(&text).unwrap_or_else(|_| {
        let error = if text.is_empty() { status.to_string() } else { String::from_utf8_lossy(&text).into() };
        Failure { error, field: None }
    })
}

/// Gives axum's own refusals, which are plain text, the shape of all others.
pub async fn as_json(response: Response) -> Response {
    let kind = response.headers().get(header::CONTENT_TYPE);
    if kind.is_some_and(|kind| !kind.as_bytes().starts_with(b"text/plain")) || !response.status().is_client_error() {
        return response;
    }
    if response.status() == StatusCode::PAYLOAD_TOO_LARGE {
        return too_large().into_response();
    }
    let (mut parts, body) = response.into_parts();
    parts.headers.remove(header::CONTENT_TYPE);
    parts.headers.remove(header::CONTENT_LENGTH);
    let failure = failure_in(parts.status, body).await;
    (parts, Json(failure)).into_response()
}
