//! SSH to a leased bench. The server speaks it and the agent does the work, so no bench needs sshd.
//!
//! The request's token is the only credential: once upgraded, SSH itself asks for nothing.

mod command;
mod connection;
mod tunnel;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use utoipa_axum::routes;

use super::Need::Tester;
use super::benches::OnBench;
use super::{App, Error, Reply, Routes};

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Tester, routes!(connect_ssh))
}

/// Turn the connection into an SSH connection to the bench
///
/// Send `Connection: upgrade` and `Upgrade: ssh`. SSH's `none` authentication then succeeds, and
/// its user name picks the account on the bench.
#[utoipa::path(get, path = "/benches/{bench}/ssh", params(("bench" = String, Path)), responses((status = SWITCHING_PROTOCOLS)))]
async fn connect_ssh(
    State(app): State<App>,
    OnBench(guest): OnBench,
    Path(bench): Path<String>,
    request: Request,
) -> Reply<Response> {
    if request.headers().get(header::UPGRADE).is_none_or(|to| to != "ssh") {
        return Err(Error::new(StatusCode::UPGRADE_REQUIRED, "send `Connection: upgrade` and `Upgrade: ssh`"));
    }
    app.pool.spawn(async move {
        let Ok(client) = hyper::upgrade::on(request).await else { return };
        // Most clients just hang up, which counts as an error.
        if let Err(error) = connection::serve(hyper_util::rt::TokioIo::new(client), guest).await {
            tracing::debug!(bench, "an SSH connection ended: {error}");
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, "ssh")]).into_response())
}
