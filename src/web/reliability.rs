//! Tests' histories, quarantines and repeats.

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Need::{Tester, Viewer};
use super::jobs::JobPath;
use super::runs::RunPath;
use super::{App, Caller, Json, Reply, Routes, TEXT, download};
use crate::ids::{RunId, TestId};
use crate::job::reliability::{ExportFormat, NamedTest, Reliability, Repetition, TestHistory};
use crate::store::Quarantine;
use crate::units::Span;

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(search_tests))
        .api(Viewer, routes!(test_history))
        .api(Viewer, routes!(reliability))
        .api(Viewer, routes!(list_quarantines))
        .api(Viewer, routes!(export_quarantine))
        .api(Tester, routes!(quarantine_test))
        .api(Tester, routes!(lift_quarantine))
        .api(Tester, routes!(repeat_run))
        .api(Viewer, routes!(show_repeats))
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Search {
    /// A part of `suite::name`, in any letter case.
    pub search: String,
}

/// Up to 50 tests by their names, the shortest first
#[utoipa::path(get, path = "/tests", params(Search), responses((status = OK, body = Vec<NamedTest>)))]
async fn search_tests(State(app): State<App>, Query(wish): Query<Search>) -> Reply<Json<Vec<NamedTest>>> {
    Ok(Json(app.runs.search_tests(&wish.search).await?))
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct HistoryWish {
    /// Only this job's runs.
    pub job: Option<String>,
    /// The `older` of the page before.
    pub before: Option<RunId>,
}

/// A page of a test's executions, newest first
#[utoipa::path(get, path = "/tests/{test}", params(("test" = TestId, Path), HistoryWish), responses((status = OK, body = TestHistory)))]
async fn test_history(
    State(app): State<App>,
    Path(test): Path<TestId>,
    Query(wish): Query<HistoryWish>,
) -> Reply<Json<TestHistory>> {
    Ok(Json(app.runs.test_history(test, wish.job.as_deref(), wish.before).await?))
}

#[derive(Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ReliabilityWish {
    /// Only this job's tests
    pub job: Option<String>,
    /// Over this time; 14d by default, and at most 90d
    #[arg(long, value_name = "TIME")]
    pub window: Option<Span>,
}

/// Reliability over time, each level's figures, the worst offenders and the open quarantines
#[utoipa::path(get, path = "/reliability", params(ReliabilityWish), responses((status = OK, body = Reliability)))]
async fn reliability(State(app): State<App>, Query(wish): Query<ReliabilityWish>) -> Reply<Json<Reliability>> {
    Ok(Json(app.runs.reliability(wish.job.as_deref(), wish.window.unwrap_or(Reliability::WINDOW)).await?))
}

#[derive(Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct QuarantineFilter {
    /// Only this job's
    pub job: Option<String>,
}

/// The tests in quarantine
#[utoipa::path(get, path = "/quarantines", params(QuarantineFilter), responses((status = OK, body = Vec<Quarantine>)))]
async fn list_quarantines(
    State(app): State<App>,
    Query(filter): Query<QuarantineFilter>,
) -> Reply<Json<Vec<Quarantine>>> {
    Ok(Json(app.runs.quarantines(filter.job.as_deref()).await?))
}

#[derive(Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ExportWish {
    #[arg(long, value_enum)]
    #[param(inline)]
    pub format: Option<ExportFormat>,
}

/// A job's tests in quarantine, for a framework to skip
#[utoipa::path(get, path = "/jobs/{job}/quarantine", params(JobPath, ExportWish), responses((status = OK, body = String, content_type = "text/plain")))]
async fn export_quarantine(
    State(app): State<App>,
    Path(at): Path<JobPath>,
    Query(wish): Query<ExportWish>,
) -> Reply<Response> {
    Ok(download(TEXT, app.runs.export_quarantine(&at.job, wish.format.unwrap_or_default()).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct QuarantinePath {
    job: String,
    test: TestId,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct QuarantineWish {
    pub reason: String,
}

/// Put a test into a job's quarantine
#[utoipa::path(put, path = "/jobs/{job}/quarantine/{test}", params(QuarantinePath), request_body = QuarantineWish, responses((status = OK, body = Quarantine)))]
async fn quarantine_test(
    State(app): State<App>,
    caller: Caller,
    Path(at): Path<QuarantinePath>,
    Json(wish): Json<QuarantineWish>,
) -> Reply<Json<Quarantine>> {
    Ok(Json(app.runs.quarantine(&caller, &at.job, at.test, &wish.reason).await?))
}

/// Let a test's failures count again; its bug stays as it is
#[utoipa::path(delete, path = "/jobs/{job}/quarantine/{test}", params(QuarantinePath), responses((status = NO_CONTENT)))]
async fn lift_quarantine(State(app): State<App>, caller: Caller, Path(at): Path<QuarantinePath>) -> Reply<StatusCode> {
    app.runs.lift_quarantine(&caller, &at.job, at.test).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RepeatWish {
    /// Default 50, at most 500.
    pub times: Option<u32>,
}

/// Repeat a job's run on fresh benches, to measure how often it fails
#[utoipa::path(post, path = "/runs/{run}/repeats", params(RunPath), request_body = RepeatWish, responses((status = CREATED, body = Repetition)))]
async fn repeat_run(
    State(app): State<App>,
    caller: Caller,
    Path(at): Path<RunPath>,
    Json(wish): Json<RepeatWish>,
) -> Reply<(StatusCode, Json<Repetition>)> {
    Ok((StatusCode::CREATED, Json(app.runs.repeat(&caller, at.run, wish.times.unwrap_or(50)).await?)))
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RepeatFilter {
    /// Only those that were asked for together.
    pub batch: Option<RunId>,
}

/// How often a run's latest 1,000 repeats have failed
#[utoipa::path(get, path = "/runs/{run}/repeats", params(RunPath, RepeatFilter), responses((status = OK, body = Repetition)))]
async fn show_repeats(
    State(app): State<App>,
    Path(at): Path<RunPath>,
    Query(filter): Query<RepeatFilter>,
) -> Reply<Json<Repetition>> {
    Ok(Json(app.runs.repetition(at.run, filter.batch).await?))
}
