//! The REST API: a thin front to [`crate::pool`] and [`crate::job`].

pub mod access;
mod badges;
pub mod benches;
mod client;
mod commits;
mod error;
pub mod jobs;
pub mod leases;
pub mod outbox;
pub mod pools;
pub mod power;
mod roles;
pub mod runs;
pub mod server;
mod ssh;

use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::middleware;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ContentBuilder, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use crate::job::Runs;
use crate::pool::Pool;
use access::{Admin, Caller};
use error::Error;
pub use error::Failure;

pub const API: &str = "/api/v1";

#[derive(Clone)]
struct App {
    pool: Arc<Pool>,
    runs: Arc<Runs>,
}

type Reply<T> = Result<T, Error>;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Benchyard", description = "Clean, configured machines for CI jobs and testers."),
    components(schemas(Failure, crate::ids::ProcessId))
)]
struct Document;

fn router(app: App) -> Router {
    let api = OpenApiRouter::new()
        .merge(pools::routes())
        .merge(client::routes())
        .merge(roles::routes())
        .merge(commits::routes())
        .merge(leases::routes())
        .merge(benches::routes())
        .merge(ssh::routes())
        .merge(outbox::routes())
        .merge(badges::routes())
        .merge(power::routes())
        .merge(runs::routes())
        .merge(jobs::routes())
        .merge(access::routes());
    let (api, mut document) =
        OpenApiRouter::with_openapi(<Document as utoipa::OpenApi>::openapi()).nest(API, api).split_for_parts();
    complete(&mut document);
    let document = Arc::new(document);
    api.route_layer(middleware::from_fn_with_state(app.clone(), access::authenticate))
        .route("/hooks/{forge}", axum::routing::post(commits::hook))
        .route(&format!("{API}/openapi.json"), get(async move || Json(document)))
        .route("/healthz", get("ok\n"))
        .route("/badges/{file}", get(badges::public))
        .fallback(async |uri: axum::http::Uri| {
            Error::new(
                StatusCode::NOT_FOUND,
                format!("there is nothing at {}; {API}/openapi.json describes the API", uri.path()),
            )
        })
        .layer(middleware::map_response(error::as_json))
        .with_state(app)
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
    for path in document.paths.paths.values_mut() {
        for operation in [&mut path.get, &mut path.put, &mut path.post, &mut path.delete].into_iter().flatten() {
            operation.responses.responses.insert("default".into(), failure.clone().into());
        }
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

async fn download_file(content_type: &'static str, path: &std::path::Path) -> Reply<Response> {
    let file = tokio::fs::File::open(path).await?;
    Ok(download(
        content_type,
        axum::body::Body::from_stream(tokio_util::io::ReaderStream::with_capacity(file, 256 << 10)),
    ))
}

fn reader(body: axum::body::Body) -> impl tokio::io::AsyncRead + Unpin {
    use futures_util::TryStreamExt;
    tokio_util::io::StreamReader::new(body.into_data_stream().map_err(std::io::Error::other))
}

const BYTES: &str = "application/octet-stream";
const TEXT: &str = "text/plain; charset=utf-8";
