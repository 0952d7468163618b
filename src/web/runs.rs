//! Runs.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Need::{Tester, Viewer};
use super::leases::{self, LeaseView, LeasedBench};
use super::{App, BYTES, Caller, Json, Noted, Once, Reply, Routes, TEXT, download, reader, save_as};
use crate::ids::{LeaseId, RunId, TestId};
use crate::job::{
    Cause, Excerpt, Order, RunFile, RunRequest, ShardView, StepView, Stretch, Summary, TestOutcome, shown_as,
};
use crate::lab::cell_label;
use crate::moment::Moment;
use crate::pool::{Refusal, Waiting};
use crate::results::Counts;
use crate::store::{Blob, LeaseState, Repeats, Run, RunFilter, RunState, Slot, Snapshot};
use crate::units::Span;

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Tester, routes!(create_run))
        .api(Viewer, routes!(list_runs))
        .api(Viewer, routes!(show_run))
        .unaudited(Tester, routes!(upload))
        .unaudited(Tester, routes!(heartbeat))
        .api(Tester, routes!(cancel))
        .api(Viewer, routes!(run_log))
        .api(Viewer, routes!(tests))
        .api(Viewer, routes!(junit))
        .api(Viewer, routes!(environment))
        .api(Viewer, routes!(files))
        .api(Viewer, routes!(file))
        .api(Viewer, routes!(archive))
        .api(Viewer, routes!(excerpt))
        .api(Tester, routes!(enter_kept_bench))
        .api(Tester, routes!(lease_like_run))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RunView {
    pub id: RunId,
    /// Null for `benchyard run`.
    pub job: Option<String>,
    /// Its value on each axis of the job's matrix.
    pub cell: BTreeMap<String, String>,
    pub cause: Option<Cause>,
    /// It waits for an admin's approval, or never got it.
    pub held: bool,
    pub state: RunState,
    pub steps: Vec<StepView>,
    /// Those of a sharded run, which has no steps of its own.
    #[serde(default)]
    pub shards: Vec<ShardView>,
    /// The run that this is a shard of.
    pub shard_of: Option<RunId>,
    /// The run whose reliability this measures.
    pub repeat_of: Option<RunId>,
    pub role: String,
    pub command: Vec<String>,
    pub link: Option<String>,
    /// Null while a job's run waits for its turn.
    pub lease: Option<LeaseId>,
    pub bench: Option<LeasedBench>,
    pub waiting: Option<Waiting>,
    /// How long the client may be silent, if the run wants heartbeats.
    pub heartbeat: Option<Span>,
    /// What `benchyard run` exits with.
    pub exit_code: Option<u8>,
    /// Why it did not pass.
    pub reason: Option<String>,
    pub notes: Vec<String>,
    pub tests: Counts,
    /// Those of the failed tests that were in quarantine, and so don't count.
    #[serde(default)]
    pub quarantined: Vec<TestId>,
    /// While its bench is kept for a look.
    pub kept_until: Option<Moment>,
    pub created_at: Moment,
    pub started_at: Option<Moment>,
    pub finished_at: Option<Moment>,
}

impl RunView {
    /// Its job and cell.
    pub fn title(&self) -> String {
        let job = self.job.as_deref().unwrap_or("-");
        if self.cell.is_empty() { job.into() } else { format!("{job} ({})", cell_label(&self.cell)) }
    }
}

/// What a run's bench really had.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
struct Environment {
    role_version: String,
    lab_commit: String,
    provider: String,
    image_digest: String,
    packages: Vec<String>,
}

pub(super) async fn views(app: &App, runs: Vec<Run>) -> Reply<Json<Vec<RunView>>> {
    let mut views = Vec::new();
    for run in runs {
        views.push(view(app, run).await?.0);
    }
    Ok(Json(views))
}

pub(super) async fn view(app: &App, run: Run) -> Reply<Json<RunView>> {
    let (order, summary, lease) = (Order::of(&run)?, Summary::of(&run)?, app.runs.lease_of(&run).await?);
    let mut slot = lease.as_ref().map(|lease| lease.slots[run.slot].clone());
    if let Some((slot, snapshot)) = slot.as_mut().filter(|slot| run.bench != slot.bench).zip(run.snapshot) {
        let Snapshot { version, provider, .. } = app.pool.store.snapshot(snapshot).await?;
        *slot =
            Slot { bench: run.bench, phase: None, version: Some(version), provider: Some(provider), ..slot.clone() };
    }
    let waiting = match &lease {
        _ if run.state.is_final() || run.bench.is_some() => None,
        Some(lease) => app.pool.waiting(lease),
        None => app.runs.held_up(&run, &order).await?,
    };
    let shards = if order.is_sharded() { app.runs.shard_views(run.id).await? } else { Vec::new() };
    let mut tests = summary.tests;
    shards.iter().filter(|_| !run.state.is_final()).for_each(|shard| tests += shard.tests);
    let meant = order.job.as_ref().map(|job| job.roles(&order.cell)[run.slot].to_owned());
    Ok(Json(RunView {
        id: run.id,
        cause: Cause::of(&run)?,
        steps: StepView::all(&run, &order, &summary)?,
        shards,
        shard_of: run.parent,
        repeat_of: run.repeat_of,
        quarantined: summary.findings.quarantined.into_iter().collect(),
        job: run.job,
        cell: order.cell,
        held: run.held,
        state: run.state,
        role: slot.as_ref().map(|slot| slot.role.clone()).or(meant).unwrap_or_default(),
        command: order.command,
        link: order.link,
        lease: run.lease,
        bench: slot.as_ref().and_then(LeasedBench::of),
        waiting,
        heartbeat: order.heartbeat.then_some(app.pool.settings.runs.heartbeat),
        exit_code: summary.exit_code,
        reason: summary.reason,
        notes: summary.notes,
        tests,
        kept_until: lease.filter(|lease| summary.kept && lease.state == LeaseState::Active).map(|lease| lease.deadline),
        created_at: run.created_at,
        started_at: run.started_at,
        finished_at: run.finished_at,
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct RunPath {
    pub run: RunId,
}

/// Queue a run
#[utoipa::path(post, path = "/runs", params(Once), request_body = RunRequest, responses((status = CREATED, body = RunView)))]
async fn create_run(
    State(app): State<App>,
    caller: Caller,
    note: Noted,
    Once { key }: Once,
    Json(request): Json<RunRequest>,
) -> Reply<(StatusCode, Json<RunView>)> {
    let run = app.runs.submit(&caller, key.as_deref(), request).await?;
    note.add(run.id);
    Ok((StatusCode::CREATED, view(&app, run).await?))
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Page {
    /// Only this job's.
    pub job: Option<String>,
    /// Default 50, at most 1,000.
    pub limit: Option<u32>,
    pub state: Option<RunState>,
    /// The last run of the page before.
    pub before: Option<RunId>,
    /// Lists the repeats of this run, which are otherwise left out.
    pub repeats_of: Option<RunId>,
}

/// Runs, newest first
#[utoipa::path(get, path = "/runs", params(Page), responses((status = OK, body = Vec<RunView>)))]
async fn list_runs(State(app): State<App>, Query(page): Query<Page>) -> Reply<Json<Vec<RunView>>> {
    for named in page.before.into_iter().chain(page.repeats_of) {
        app.runs.get(named).await?;
    }
    let repeats = page.repeats_of.map_or(Repeats::Without, Repeats::Of);
    let filter = RunFilter { job: page.job.as_deref(), state: page.state, before: page.before, repeats };
    let runs = app.pool.store.runs(filter, page.limit.unwrap_or(50).min(1000)).await?;
    // A job that has left the lab keeps its runs.
    if let Some(job) = page.job.filter(|_| runs.is_empty() && page.before.is_none()) {
        app.runs.require_job(&job)?;
    }
    views(&app, runs).await
}

/// One run
#[utoipa::path(get, path = "/runs/{run}", params(RunPath), responses((status = OK, body = RunView)))]
async fn show_run(State(app): State<App>, Path(at): Path<RunPath>) -> Reply<Json<RunView>> {
    view(&app, app.runs.get(at.run).await?).await
}

/// The tar archive that a run with `upload` waits for
#[utoipa::path(put, path = "/runs/{run}/upload", params(RunPath), request_body(content_type = "application/x-tar"), responses((status = NO_CONTENT)))]
async fn upload(State(app): State<App>, caller: Caller, Path(at): Path<RunPath>, archive: Body) -> Reply<StatusCode> {
    app.runs.upload(app.runs.own(&caller, at.run).await?, reader(archive)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Say that the run's client is alive
#[utoipa::path(post, path = "/runs/{run}/heartbeat", params(RunPath), responses((status = OK, body = RunView)))]
async fn heartbeat(State(app): State<App>, caller: Caller, Path(at): Path<RunPath>) -> Reply<Json<RunView>> {
    let run = app.runs.own(&caller, at.run).await?;
    app.runs.heartbeat(run.id);
    view(&app, run).await
}

/// Cancel a run; one that is over keeps its verdict
#[utoipa::path(post, path = "/runs/{run}/cancel", params(RunPath), responses((status = OK, body = RunView)))]
async fn cancel(State(app): State<App>, caller: Caller, Path(at): Path<RunPath>) -> Reply<Json<RunView>> {
    view(&app, app.runs.cancel(app.runs.own(&caller, at.run).await?.id).await?).await
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct LogWish {
    /// Stays open until the run has its verdict.
    pub follow: Option<bool>,
    /// Gives frames, as for a process's output, from this offset. Without it: plain text.
    pub offset: Option<u64>,
}

/// A run's output
#[utoipa::path(get, path = "/runs/{run}/log", params(RunPath, LogWish), responses((status = OK, content((String = "text/plain"), ("application/octet-stream")))))]
async fn run_log(State(app): State<App>, Path(at): Path<RunPath>, Query(wish): Query<LogWish>) -> Reply<Response> {
    app.runs.still_has(at.run, Blob::Log).await?;
    let (id, follow) = (app.runs.get(at.run).await?.id, wish.follow == Some(true));
    Ok(match wish.offset {
        Some(offset) => download(BYTES, Body::from_stream(app.runs.read_log(id, offset.min(1 << 40), follow).await?)),
        None => download(TEXT, Body::from_stream(app.runs.log_text(id, follow).await?)),
    })
}

/// One of the three, as an offset that an excerpt or a step gave.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct ExcerptWish {
    from: Option<u64>,
    before: Option<u64>,
    /// Like `from`, but waits for output, and skips to the end if that is far ahead. The default is 0.
    following: Option<u64>,
}

/// About 64 KiB of a run's output, with its colours
#[utoipa::path(get, path = "/runs/{run}/excerpt", params(RunPath, ExcerptWish), responses((status = OK, body = Excerpt)))]
async fn excerpt(
    State(app): State<App>,
    Path(at): Path<RunPath>,
    Query(wish): Query<ExcerptWish>,
) -> Reply<Json<Excerpt>> {
    let stretch = wish.from.map(Stretch::From).or(wish.before.map(Stretch::Before));
    Ok(Json(app.runs.excerpt(at.run, stretch.unwrap_or(Stretch::Following(wish.following.unwrap_or(0)))).await?))
}

/// Get at the bench that a run has kept
#[utoipa::path(post, path = "/runs/{run}/kept", params(RunPath), responses((status = OK, body = LeaseView)))]
async fn enter_kept_bench(State(app): State<App>, caller: Caller, Path(at): Path<RunPath>) -> Reply<Json<LeaseView>> {
    Ok(Json(leases::view(&app.pool, app.runs.enter_kept(&caller, at.run).await?)))
}

/// Lease clean benches of the roles, image and version that a run had
#[utoipa::path(post, path = "/runs/{run}/fresh", params(RunPath), responses((status = CREATED, body = LeaseView)))]
async fn lease_like_run(
    State(app): State<App>,
    caller: Caller,
    note: Noted,
    Path(at): Path<RunPath>,
) -> Reply<(StatusCode, Json<LeaseView>)> {
    let lease = app.runs.lease_like(&caller, at.run).await?;
    note.add(lease.id);
    Ok((StatusCode::CREATED, Json(leases::view(&app.pool, lease))))
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct TestFilter {
    /// Only the tests that failed or errored.
    pub failed: Option<bool>,
}

/// A run's tests
#[utoipa::path(get, path = "/runs/{run}/tests", params(RunPath, TestFilter), responses((status = OK, body = Vec<TestOutcome>)))]
async fn tests(
    State(app): State<App>,
    Path(at): Path<RunPath>,
    Query(filter): Query<TestFilter>,
) -> Reply<Json<Vec<TestOutcome>>> {
    Ok(Json(match filter.failed {
        Some(true) => app.runs.failed_tests(at.run).await?,
        _ => app.runs.tests(at.run).await?,
    }))
}

/// A finished run's tests as one JUnit file
#[utoipa::path(get, path = "/runs/{run}/junit", params(RunPath), responses((status = OK, content_type = "application/xml")))]
async fn junit(State(app): State<App>, Path(at): Path<RunPath>) -> Reply<Response> {
    Ok(download("application/xml", app.runs.junit(at.run).await?.into()))
}

/// The version, image and packages that a run's bench had
#[utoipa::path(get, path = "/runs/{run}/environment", params(RunPath), responses((status = OK, body = Environment)))]
async fn environment(State(app): State<App>, Path(at): Path<RunPath>) -> Reply<Json<Environment>> {
    let run = app.runs.get(at.run).await?;
    let snapshot = run.snapshot.or(app.runs.lease_of(&run).await?.and_then(|lease| lease.slots[run.slot].snapshot));
    let snapshot = app
        .pool
        .store
        .snapshot(snapshot.ok_or_else(|| Refusal::Conflict(format!("run {} has had no bench", run.id)))?)
        .await?;
    let packages = app.pool.store.packages(snapshot.id).await?.unwrap_or_default().lines().map(String::from).collect();
    let image_digest = app.pool.image_digest(snapshot.id).await?;
    Ok(Json(Environment {
        role_version: snapshot.version,
        lab_commit: snapshot.lab_commit,
        provider: snapshot.provider,
        image_digest,
        packages,
    }))
}

/// A run's result files, artifacts and attachments
#[utoipa::path(get, path = "/runs/{run}/files", params(RunPath), responses((status = OK, body = Vec<RunFile>)))]
async fn files(State(app): State<App>, Path(at): Path<RunPath>) -> Reply<Json<Vec<RunFile>>> {
    let id = app.runs.get(at.run).await?.id;
    app.runs.still_has(id, Blob::Files).await?;
    Ok(Json(app.runs.files(id).await?))
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct FileWish {
    /// As the list of files gives it.
    pub path: String,
}

/// One of a run's files
#[utoipa::path(get, path = "/runs/{run}/file", params(RunPath, FileWish), responses((status = OK, content_type = BYTES)))]
async fn file(State(app): State<App>, Path(at): Path<RunPath>, Query(wish): Query<FileWish>) -> Reply<Response> {
    app.runs.still_has(at.run, Blob::Files).await?;
    let shown_as = shown_as(&wish.path);
    let pieces = app.runs.file(at.run, &wish.path).await?;
    let response = download(shown_as.unwrap_or(BYTES), Body::from_stream(pieces));
    Ok(if shown_as.is_some() { response } else { save_as(&wish.path, response) })
}

/// A run's log, report and files as one .tar.gz
#[utoipa::path(get, path = "/runs/{run}/archive", params(RunPath), responses((status = OK, content_type = "application/gzip")))]
async fn archive(State(app): State<App>, Path(at): Path<RunPath>) -> Reply<Response> {
    let about = serde_json::to_vec_pretty(&view(&app, app.runs.get(at.run).await?).await?.0)?;
    let archive = Body::from_stream(app.runs.archive(at.run, about).await?);
    Ok(save_as(&format!("{}.tar.gz", at.run), download("application/gzip", archive)))
}
