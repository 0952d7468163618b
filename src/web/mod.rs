//! The REST API and the pages: thin fronts to [`crate::people`], [`crate::job`] and [`crate::pool`].

pub mod access;
pub mod accounts;
mod badges;
pub mod benches;
mod client;
mod commits;
mod error;
pub mod files;
mod guard;
pub mod jobs;
mod lasting;
pub mod leases;
mod listen;
mod metrics;
pub mod monitors;
pub mod outbox;
mod pages;
pub mod pools;
pub mod power;
pub mod reliability;
mod roles;
pub mod runs;
pub mod server;
pub mod servers;
mod sites;
mod ssh;
mod terminal;
mod tls;
mod visitor;
mod webdriver;

use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderValue, header};
use axum::middleware;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use utoipa::openapi::extensions::ExtensionsBuilder;
use utoipa::openapi::path::{Operation, PathItem};
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ContentBuilder, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use crate::job::Runs;
use crate::people::People;
use crate::pool::Pool;
pub use error::Failure;
use error::{Error, Json};
use guard::{Caller, Need, Noted, Routes};
pub use visitor::LOCAL_HOST;

pub const API: &str = "/api/v1";
/// A request that makes a lease or a run may be repeated under the same value of this header.
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

#[derive(Clone)]
struct App {
    pool: Arc<Pool>,
    runs: Arc<Runs>,
    people: Arc<People>,
    /// With PostgreSQL.
    peers: Option<Arc<crate::peers::Peers>>,
}

type Reply<T> = Result<T, Error>;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Benchyard", description = "Clean, configured machines for CI jobs and testers."),
    components(schemas(Failure, crate::ids::ProcessId))
)]
struct Document;

fn router(app: App) -> Router {
    let parts = [
        access::routes,
        accounts::routes,
        badges::routes,
        benches::routes,
        client::routes,
        commits::routes,
        files::routes,
        jobs::routes,
        leases::routes,
        metrics::routes,
        monitors::routes,
        outbox::routes,
        pages::routes,
        pools::routes,
        power::routes,
        reliability::routes,
        roles::routes,
        runs::routes,
        servers::routes,
        sites::routes,
        ssh::routes,
        terminal::routes,
        webdriver::routes,
    ];
    let Routes { api, others, pages, .. } = parts.iter().fold(Routes::new(app.clone()), |all, add| add(all));
    let (api, mut document) =
        OpenApiRouter::with_openapi(<Document as utoipa::OpenApi>::openapi()).nest(API, api).split_for_parts();
    complete(&mut document);
    document.extensions = Some(ExtensionsBuilder::new().add("x-pages", serde_json::json!(pages)).build());
    let mut document = serde_json::json!(document);
    widen_unsigned(&mut document);
    let document = Arc::new(document);
    api.merge(others)
        .route(&format!("{API}/openapi.json"), get(async move || Json(document)))
        .route("/healthz", get("ok\n"))
        .fallback(pages::nowhere)
        .layer(axum::extract::DefaultBodyLimit::max(error::MAX_BODY))
        .layer(middleware::map_response(error::as_json))
        .layer(middleware::from_fn_with_state(app.clone(), sites::divert))
        .with_state(app)
}

fn operations(path: &mut PathItem) -> impl Iterator<Item = &mut Operation> {
    [&mut path.get, &mut path.put, &mut path.post, &mut path.delete].into_iter().flatten()
}

/// How the API spells a state.
pub fn word(state: impl serde::Serialize) -> String {
    serde_json::json!(state).as_str().unwrap_or_default().into()
}

/// Adds what every operation has in common: the token, and the shape of errors.
fn complete(document: &mut utoipa::openapi::OpenApi) {
    let bearer = SecurityScheme::Http(HttpBuilder::new().scheme(HttpAuthScheme::Bearer).build());
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let content = ContentBuilder::new().schema(Some(Ref::from_schema_name("Failure"))).build();
    let failure = ResponseBuilder::new()
        .description("What went wrong, and what to do")
        .content("application/json", content)
        .build();
    for operation in document.paths.paths.values_mut().flat_map(operations) {
        // Not `default`, which would pass any status as documented.
        operation.responses.responses.extend(["4XX", "5XX"].map(|class| (class.into(), failure.clone().into())));
    }
}

/// utoipa gives unsigned numbers the signed format of their width, which half of them don't fit.
fn widen_unsigned(part: &mut serde_json::Value) {
    if part["minimum"] == 0 && part["format"].is_string() {
        part["format"] = if part["format"] == "int32" { "int64" } else { "uint64" }.into();
    }
    match part {
        serde_json::Value::Array(items) => items.iter_mut().for_each(widen_unsigned),
        serde_json::Value::Object(fields) => fields.values_mut().for_each(widen_unsigned),
        _ => {}
    }
}

/// Bytes from a guest, which a browser must never take for a page.
fn download(content_type: &'static str, body: axum::body::Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "sandbox"),
    ];
    (headers, body).into_response()
}

/// Has a browser save the response under the last part of `path`.
fn save_as(path: &str, mut response: Response) -> Response {
    let name = path.rsplit('/').next().unwrap_or_default();
    let name = form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20");
    let disposition = HeaderValue::try_from(format!("attachment; filename*=UTF-8''{name}"));
    response.headers_mut().extend(disposition.map(|value| (header::CONTENT_DISPOSITION, value)));
    response
}

async fn download_file(content_type: &'static str, path: &std::path::Path) -> Reply<Response> {
    let file = tokio::fs::File::open(path).await?;
    Ok(download(
        content_type,
        axum::body::Body::from_stream(tokio_util::io::ReaderStream::with_capacity(file, 256 << 10)),
    ))
}

#[derive(serde::Serialize, utoipa::IntoParams)]
#[into_params(parameter_in = Header)]
struct Once {
    /// Repeating a request under the same key returns what the first one made.
    #[serde(rename = "Idempotency-Key")]
    #[param(nullable = false)]
    key: Option<String>,
}

impl<S: Sync> axum::extract::FromRequestParts<S> for Once {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(request: &mut axum::http::request::Parts, _: &S) -> Result<Once, Self::Rejection> {
        Ok(Once { key: visitor::header(request, IDEMPOTENCY_KEY).filter(|key| !key.is_empty()).map(Into::into) })
    }
}

fn reader(body: axum::body::Body) -> impl tokio::io::AsyncRead + Unpin {
    use futures_util::TryStreamExt;
    tokio_util::io::StreamReader::new(body.into_data_stream().map_err(std::io::Error::other))
}

const BYTES: &str = "application/octet-stream";
const TEXT: &str = "text/plain; charset=utf-8";
