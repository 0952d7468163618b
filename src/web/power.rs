//! A leased bench as a whole: its power, its replacement, its console.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Need::Tester;
use super::leases::{LeaseView, view};
use super::{App, Caller, Json, Noted, Reply, Routes, TEXT, download};
use crate::pool::Change;

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Tester, routes!(change_bench)).api(Tester, routes!(console))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangeWish {
    pub change: Change,
}

/// Reboot, stop, power on or reset a bench
///
/// It is done when the lease is `settled` again. The bench's `phase` and `note` then say how it went.
#[utoipa::path(post, path = "/benches/{bench}/changes", params(("bench" = String, Path)), request_body = ChangeWish, responses((status = ACCEPTED, body = LeaseView)))]
async fn change_bench(
    State(app): State<App>,
    caller: Caller,
    Path(bench): Path<String>,
    note: Noted,
    Json(wish): Json<ChangeWish>,
) -> Reply<(StatusCode, Json<LeaseView>)> {
    note.add(super::word(wish.change));
    Ok((StatusCode::ACCEPTED, Json(view(&app.pool, app.pool.change(&caller, &bench, wish.change).await?))))
}

/// The end of what a VM printed on its serial port, or a container's first process
#[utoipa::path(get, path = "/benches/{bench}/console", params(("bench" = String, Path)), responses((status = OK, body = String)))]
async fn console(State(app): State<App>, caller: Caller, Path(bench): Path<String>) -> Reply<Response> {
    Ok(download(TEXT, app.pool.console(&caller, &bench).await?.into()))
}
