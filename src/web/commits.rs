//! Webhooks, which anyone may send, and the approval of a fork's run.

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::Semaphore;
use tracing::{info, warn};
use utoipa_axum::routes;

use super::Need::Admin;
use super::runs::{RunPath, RunView, view};
use super::{App, Caller, Json, Reply, Routes};
use crate::job::commits::{Heard, MAX_BODY};
use crate::pool::Refusal;

const SMALL_BODY: usize = 256 << 10;
/// A body is read before its sender is known, so only a few large ones are held at a time.
static LARGE_BODIES: Semaphore = Semaphore::const_new(2);

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Admin, routes!(approve)).open("/hooks/{forge}", axum::routing::post(hook))
}

/// Let a fork's request run, in all cells of its matrix, at this run's commit only
#[utoipa::path(post, path = "/runs/{run}/approve", params(RunPath), responses((status = OK, body = RunView)))]
async fn approve(State(app): State<App>, caller: Caller, Path(at): Path<RunPath>) -> Reply<Json<RunView>> {
    let run = app.runs.approve(at.run).await?;
    info!(run = %run.id, by = caller.user, "approved");
    view(&app, run).await
}

/// What is ignored is answered with 200, because GitLab switches off a webhook that keeps failing.
async fn hook(State(app): State<App>, Path(forge): Path<String>, request: Request) -> Reply<(StatusCode, String)> {
    app.runs.hooked_forge(&forge)?;
    let (request, body) = request.into_parts();
    let read = async {
        let (mut pieces, mut body, mut turn) = (body.into_data_stream(), Vec::new(), None);
        while let Some(piece) = pieces.next().await {
            let piece = piece.map_err(|error| Refusal::Invalid(format!("the body broke off: {error}")))?;
            if body.len() + piece.len() > MAX_BODY {
                let limit = MAX_BODY >> 20;
                Err(Refusal::TooLarge(format!(
                    "a webhook's body is at most {limit} MiB; the next poll finds the change"
                )))?;
            }
            body.extend_from_slice(&piece);
            if body.len() > SMALL_BODY && turn.is_none() {
                turn = Some(LARGE_BODIES.acquire().await?);
            }
        }
        Reply::Ok((body, turn))
    };
    let (body, turn) = super::error::in_time(read).await??;
    let hear = move || {
        let _turn = turn;
        app.runs.hear(&forge, &request.headers, &body).inspect_err(|error| warn!(forge, "refused a webhook: {error:#}"))
    };
    Ok(match tokio::task::spawn_blocking(hear).await?? {
        Heard::Looking(project) => (StatusCode::ACCEPTED, format!("looking at {project}\n")),
        Heard::Unwatched(project) => (StatusCode::OK, format!("ignored: no job watches {project} on this forge\n")),
        Heard::OtherEvent => (StatusCode::OK, "ignored: this event moves no ref\n".into()),
    })
}
