//! Jobs.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::runs::{RunPath, RunView, view, views};
use super::{App, Caller, Reply};
use crate::job::JobStatus;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(list_jobs)).routes(routes!(start_job)).routes(routes!(rerun))
}

/// The lab's jobs, with their problems
#[utoipa::path(get, path = "/jobs", responses((status = OK, body = Vec<JobStatus>)))]
async fn list_jobs(State(app): State<App>) -> Reply<Json<Vec<JobStatus>>> {
    Ok(Json(app.runs.job_statuses().await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct JobPath {
    job: String,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct StartWish {
    pub parameters: BTreeMap<String, String>,
}

/// Start a job: one run for each cell of its matrix
#[utoipa::path(post, path = "/jobs/{job}/start", params(JobPath), request_body = Option<StartWish>, responses((status = CREATED, body = Vec<RunView>)))]
async fn start_job(
    State(app): State<App>,
    caller: Caller,
    Path(at): Path<JobPath>,
    wish: Option<Json<StartWish>>,
) -> Reply<(StatusCode, Json<Vec<RunView>>)> {
    let runs = app.runs.start(&caller, &at.job, wish.unwrap_or_default().0.parameters).await?;
    Ok((StatusCode::CREATED, views(&app, runs).await?))
}

/// Repeat a job's run, with the same commit, package and role version
#[utoipa::path(post, path = "/runs/{run}/rerun", params(RunPath), responses((status = CREATED, body = RunView)))]
async fn rerun(State(app): State<App>, caller: Caller, Path(at): Path<RunPath>) -> Reply<(StatusCode, Json<RunView>)> {
    Ok((StatusCode::CREATED, view(&app, app.runs.rerun(&caller, at.run).await?).await?))
}
