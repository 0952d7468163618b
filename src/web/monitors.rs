//! Monitors' runners and incidents.

use axum::extract::{Path, Query, State};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Need::{Tester, Viewer};
use super::jobs::JobPath;
use super::{App, Caller, Json, Noted, Reply, Routes, word};
use crate::ids::IncidentId;
use crate::job::monitor::{IncidentView, RunnerView, RunnerWish};

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(list_runners))
        .api(Tester, routes!(change_runner))
        .api(Viewer, routes!(list_incidents))
        .api(Viewer, routes!(show_incident))
        .api(Tester, routes!(acknowledge_incident))
}

/// Each cell of each job that has `monitor`
#[utoipa::path(get, path = "/monitors", responses((status = OK, body = Vec<RunnerView>)))]
async fn list_runners(State(app): State<App>) -> Reply<Json<Vec<RunnerView>>> {
    Ok(Json(app.runs.board(None).await?))
}

/// Restart, pause or silence some of a monitor's runners
#[utoipa::path(post, path = "/monitors/{job}/changes", params(JobPath), request_body = RunnerWish, responses((status = OK, body = Vec<RunnerView>)))]
async fn change_runner(
    State(app): State<App>,
    caller: Caller,
    note: Noted,
    Path(at): Path<JobPath>,
    Json(wish): Json<RunnerWish>,
) -> Reply<Json<Vec<RunnerView>>> {
    note.add(format_args!("{} {}", word(wish.change), wish.cell.as_deref().unwrap_or("all")));
    Ok(Json(app.runs.change_runners(&caller, &at.job, wish).await?))
}

#[derive(Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct IncidentFilter {
    /// Also so many resolved ones, at most 1,000
    #[arg(long, value_name = "COUNT")]
    pub resolved: Option<u32>,
}

/// The open incidents, newest first
#[utoipa::path(get, path = "/incidents", params(IncidentFilter), responses((status = OK, body = Vec<IncidentView>)))]
async fn list_incidents(
    State(app): State<App>,
    Query(filter): Query<IncidentFilter>,
) -> Reply<Json<Vec<IncidentView>>> {
    Ok(Json(app.runs.incidents(filter.resolved.unwrap_or(0).min(1000)).await?))
}

/// One incident
#[utoipa::path(get, path = "/incidents/{incident}", params(("incident" = IncidentId, Path)), responses((status = OK, body = IncidentView)))]
async fn show_incident(State(app): State<App>, Path(id): Path<IncidentId>) -> Reply<Json<IncidentView>> {
    Ok(Json(app.runs.incident(id).await?))
}

/// Say that you attend to an incident
#[utoipa::path(post, path = "/incidents/{incident}/acknowledge", params(("incident" = IncidentId, Path)), responses((status = OK, body = IncidentView)))]
async fn acknowledge_incident(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<IncidentId>,
) -> Reply<Json<IncidentView>> {
    Ok(Json(app.runs.acknowledge(&caller, id).await?))
}
