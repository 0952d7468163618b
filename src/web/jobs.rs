//! Jobs.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Need::{Tester, Viewer};
use super::runs::{RunPath, RunView, view, views};
use super::{App, Caller, Json, Reply, Routes};
use crate::job::{JobStatus, StartWish};

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(list_jobs))
        .api(Tester, routes!(start_job))
        .api(Tester, routes!(pause_job))
        .api(Tester, routes!(resume_job))
        .api(Tester, routes!(cancel_job))
        .api(Tester, routes!(rerun))
}

/// The lab's jobs, with their problems
#[utoipa::path(get, path = "/jobs", responses((status = OK, body = Vec<JobStatus>)))]
async fn list_jobs(State(app): State<App>) -> Reply<Json<Vec<JobStatus>>> {
    Ok(Json(app.runs.job_statuses(None).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct JobPath {
    pub job: String,
}

/// Start a job: one run for each cell of its matrix
#[utoipa::path(post, path = "/jobs/{job}/start", params(JobPath), request_body = Option<StartWish>, responses((status = CREATED, body = Vec<RunView>)))]
async fn start_job(
    State(app): State<App>,
    caller: Caller,
    Path(at): Path<JobPath>,
    wish: Option<Json<StartWish>>,
) -> Reply<(StatusCode, Json<Vec<RunView>>)> {
    let runs = app.runs.start(&caller, &at.job, wish.unwrap_or_default().0).await?;
    Ok((StatusCode::CREATED, views(&app, runs).await?))
}

/// Cancel all of a job's runs that are not over
#[utoipa::path(post, path = "/jobs/{job}/cancel", params(JobPath), responses((status = NO_CONTENT)))]
async fn cancel_job(State(app): State<App>, caller: Caller, Path(at): Path<JobPath>) -> Reply<StatusCode> {
    caller.may_steer(&at.job)?;
    app.runs.cancel_all(&at.job).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Stop a job from starting runs
#[utoipa::path(put, path = "/jobs/{job}/pause", params(JobPath), responses((status = NO_CONTENT)))]
async fn pause_job(State(app): State<App>, caller: Caller, Path(at): Path<JobPath>) -> Reply<StatusCode> {
    caller.may_steer(&at.job)?;
    app.runs.pause(&at.job, Some(&caller.user)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resume a job, and start it for the newest of what has changed meanwhile
#[utoipa::path(delete, path = "/jobs/{job}/pause", params(JobPath), responses((status = NO_CONTENT)))]
async fn resume_job(State(app): State<App>, caller: Caller, Path(at): Path<JobPath>) -> Reply<StatusCode> {
    caller.may_steer(&at.job)?;
    app.runs.pause(&at.job, None).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Repeat a job's run, with the same commit, package and role version
#[utoipa::path(post, path = "/runs/{run}/rerun", params(RunPath), responses((status = CREATED, body = RunView)))]
async fn rerun(State(app): State<App>, caller: Caller, Path(at): Path<RunPath>) -> Reply<(StatusCode, Json<RunView>)> {
    Ok((StatusCode::CREATED, view(&app, app.runs.rerun(&caller, at.run).await?).await?))
}
