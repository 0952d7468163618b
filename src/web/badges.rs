//! Jobs' badges. A page that shows one can send no token, so the settings name those that need none.

use axum::extract::{Path, Query, State};
use axum::http::{HeaderValue, header};
use axum::response::Response;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Need::Viewer;
use super::{App, Reply, Routes, download};
use crate::pool::Refusal;

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(badge)).open("/badges/{file}", axum::routing::get(public))
}

/// Others are let through, because pages add their own to defeat caches.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct BadgeWish {
    /// Default: `main`, else `master`, else that of the latest verdict.
    branch: Option<String>,
}

/// A job's state as a picture
#[utoipa::path(get, path = "/jobs/{job}/badge", params(("job" = String, Path), BadgeWish), responses((status = OK, content_type = "image/svg+xml")))]
async fn badge(State(app): State<App>, Path(job): Path<String>, Query(wish): Query<BadgeWish>) -> Reply<Response> {
    let mut response = download("image/svg+xml", app.runs.badge(&job, wish.branch.as_deref()).await?.into());
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    Ok(response)
}

/// A job that is private, broken or unknown gets the same answer, which tells nothing of the lab.
async fn public(State(app): State<App>, Path(file): Path<String>, wish: Query<BadgeWish>) -> Reply<Response> {
    let job = file.strip_suffix(".svg").unwrap_or(&file);
    if !app.pool.settings.public_badges.iter().any(|open| open == "*" || open == job) || app.runs.job(job).is_err() {
        Err(Refusal::NotFound(
            "there is no such badge; `public_badges` in the server's settings names the jobs that have one".into(),
        ))?;
    }
    badge(State(app), Path(job.into()), wish).await
}
