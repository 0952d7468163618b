//! Pools, providers and the lab.

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use utoipa_axum::routes;

use super::Need::{Admin, Tester, Viewer};
use super::{App, Json, Reply, Routes, TEXT, download_file};
use crate::pool::{LabStatus, PoolStatus, ProviderStatus, Usage};
use crate::units::Span;

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(list_pools))
        .api(Admin, routes!(rebuild))
        .api(Viewer, routes!(build_log))
        .api(Viewer, routes!(providers))
        .api(Viewer, routes!(usage))
        .api(Admin, routes!(drain))
        .api(Admin, routes!(undrain))
        .api(Admin, routes!(sweep))
        .api(Viewer, routes!(lab))
        .api(Tester, routes!(fetch_lab))
}

/// Every role's pool
#[utoipa::path(get, path = "/pools", responses((status = OK, body = Vec<PoolStatus>)))]
async fn list_pools(State(app): State<App>) -> Reply<Json<Vec<PoolStatus>>> {
    Ok(Json(app.pool.pools().await?))
}

/// Build a role anew, while its present snapshot keeps serving
#[utoipa::path(post, path = "/pools/{role}/rebuild", params(("role" = String, Path)), responses((status = ACCEPTED)))]
async fn rebuild(State(app): State<App>, Path(role): Path<String>) -> Reply<StatusCode> {
    app.pool.rebuild(&role).await?;
    Ok(StatusCode::ACCEPTED)
}

/// The log of a role's latest build: each step, its outcome and its time
#[utoipa::path(get, path = "/pools/{role}/log", params(("role" = String, Path)), responses((status = OK, body = String)))]
async fn build_log(State(app): State<App>, Path(role): Path<String>) -> Reply<Response> {
    download_file(TEXT, &app.pool.latest_build_log(&role).await?).await
}

/// Each provider's health and capacity
#[utoipa::path(get, path = "/providers", responses((status = OK, body = Vec<ProviderStatus>)))]
async fn providers(State(app): State<App>) -> Reply<Json<Vec<ProviderStatus>>> {
    Ok(Json(app.pool.providers().await?))
}

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Period {
    /// From 1h to 30d. Default: 24h.
    window: Option<Span>,
}

/// Waiting times, warm hits and benches in use, in 48 equal buckets, oldest first
#[utoipa::path(get, path = "/usage", params(Period), responses((status = OK, body = Vec<Usage>)))]
async fn usage(State(app): State<App>, Query(period): Query<Period>) -> Reply<Json<Vec<Usage>>> {
    Ok(Json(app.pool.usage(period.window.map_or(Duration::from_hours(24), |window| window.0)).await?))
}

/// Empty a provider: its idle benches go, no new ones come, and its leases run out
#[utoipa::path(put, path = "/providers/{provider}/drain", params(("provider" = String, Path)), responses((status = NO_CONTENT)))]
async fn drain(State(app): State<App>, Path(provider): Path<String>) -> Reply<StatusCode> {
    app.pool.drain(&provider, true).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Let a provider take benches again
#[utoipa::path(delete, path = "/providers/{provider}/drain", params(("provider" = String, Path)), responses((status = NO_CONTENT)))]
async fn undrain(State(app): State<App>, Path(provider): Path<String>) -> Reply<StatusCode> {
    app.pool.drain(&provider, false).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Destroy the machines that a restored database doesn't know
#[utoipa::path(delete, path = "/providers/{provider}/strays", params(("provider" = String, Path)), responses((status = ACCEPTED)))]
async fn sweep(State(app): State<App>, Path(provider): Path<String>) -> Reply<StatusCode> {
    app.pool.give_up_strays(&provider).await?;
    Ok(StatusCode::ACCEPTED)
}

/// The commit that the server goes by, and its problems
#[utoipa::path(get, path = "/lab", responses((status = OK, body = LabStatus)))]
async fn lab(State(app): State<App>) -> Json<LabStatus> {
    Json(app.pool.lab_status())
}

/// Fetch the lab now
#[utoipa::path(post, path = "/lab/fetch", responses((status = OK, body = LabStatus)))]
async fn fetch_lab(State(app): State<App>) -> Reply<Json<LabStatus>> {
    app.pool.fetch_lab().await?;
    Ok(Json(app.pool.lab_status()))
}
