//! SSH to a leased bench. The server speaks it and the agent does the work, so no bench needs sshd.
//!
//! The request's token is the only credential: once upgraded, SSH itself asks for nothing.

mod command;
mod connection;
mod tunnel;

use axum::Extension;
use axum::extract::{Path, Request, State};
use axum::response::Response;
use utoipa_axum::routes;

use super::Need::Tester;
use super::benches::OnBench;
use super::lasting::Upgrade;
use super::{App, Reply, Routes};
use crate::people::Permit;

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
    Extension(permit): Extension<Permit>,
    Path(bench): Path<String>,
    request: Request,
) -> Reply<Response> {
    Ok(Upgrade::to("ssh", request)?.accept(&app, async move |client| {
        // Most clients just hang up, which counts as an error.
        if let Err(error) = connection::serve(client, guest, permit).await {
            tracing::debug!(bench, "an SSH connection ended: {error}");
        }
    }))
}
