//! Work on a leased bench. Output and input go by offsets, so a client can always attach again.

use std::collections::BTreeMap;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Path, Query, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use benchyard_agent::frame;
use benchyard_agent::protocol::{Io, SPOOL_BYTES, Spec, Window};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Need::{Tester, Viewer};
use super::lasting::Upgrade;
use super::{App, BYTES, Caller, Error, Json, Noted, Reply, Routes, download};
use crate::guest::{self, Attachment, Event, Guest};
use crate::ids::ProcessId;
use crate::job::{WORK, check_command};
use crate::people::Permit;
use crate::pool::BenchStatus;
use crate::units::Span;

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(list_benches))
        .api(Tester, routes!(start_process))
        .unaudited(Tester, routes!(stop_process))
        .unaudited(Tester, routes!(process_output))
        .unaudited(Tester, routes!(process_input))
        .unaudited(Tester, routes!(resize_terminal))
        .api(Tester, routes!(connect_port))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProcessWish {
    /// The program and its arguments; no shell reads them.
    pub command: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Default: `/work` for root, else the user's home.
    pub cwd: Option<String>,
    /// Default: root.
    pub user: Option<String>,
    pub timeout: Option<Span>,
    /// Keeps standard input open; otherwise it is empty.
    #[serde(default)]
    pub input: bool,
    pub terminal: Option<Terminal>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
}

impl From<Terminal> for Window {
    fn from(Terminal { rows, columns }: Terminal) -> Window {
        Window { rows, columns }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct ProcessPath {
    /// A leased bench's id or name.
    #[expect(dead_code, reason = "it describes the path, and `OnBench` reads it")]
    bench: String,
    /// Chosen by the client: `p-` and twelve digits.
    pub process: ProcessId,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Position {
    /// Bytes already received or sent.
    #[serde(default)]
    #[param(required = false)]
    offset: u64,
    /// For input: nothing more will come.
    #[serde(default)]
    #[param(required = false)]
    end: bool,
}

/// The caller's running bench that the path names.
pub(super) struct OnBench(pub Guest);

impl FromRequestParts<App> for OnBench {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, app: &App) -> Reply<OnBench> {
        #[derive(Deserialize)]
        struct Named {
            bench: String,
        }
        let caller = Caller::from_request_parts(request, app).await?;
        let named = Path::<Named>::from_request_parts(request, app).await;
        let Path(Named { bench }) = named.map_err(|refusal| Error::new(refusal.status(), refusal.body_text()))?;
        Ok(OnBench(app.pool.enter(&caller, &bench).await?))
    }
}

/// Every bench, leased or not
#[utoipa::path(get, path = "/benches", responses((status = OK, body = Vec<BenchStatus>)))]
async fn list_benches(State(app): State<App>) -> Reply<Json<Vec<BenchStatus>>> {
    Ok(Json(app.pool.benches().await?))
}

/// Start a process, unless this id was started before
#[utoipa::path(put, path = "/benches/{bench}/processes/{process}", params(ProcessPath), request_body = ProcessWish, responses((status = NO_CONTENT)))]
async fn start_process(
    OnBench(guest): OnBench,
    Path(at): Path<ProcessPath>,
    note: Noted,
    Json(wish): Json<ProcessWish>,
) -> Reply<StatusCode> {
    // Arguments may hold secrets.
    wish.command.first().inspect(|program| note.add(program));
    check_command(&wish.command, &wish.env)?;
    let mut cwd = wish.cwd;
    if wish.user.is_none() {
        guest.put_directory(WORK, Default::default()).await?;
        cwd = Some(super::files::absolute(&cwd.unwrap_or_default()));
    }
    let io = wish.terminal.map_or(if wish.input { Io::Pipes } else { Io::Output }, |size| Io::Terminal(size.into()));
    let spec = Spec {
        argv: wish.command,
        env: wish.env,
        cwd,
        user: wish.user,
        timeout: wish.timeout.map(|span| span.0),
        mask: Vec::new(),
        io,
    };
    guest.start(&at.process.to_string(), spec).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// End a process and drop its output
#[utoipa::path(delete, path = "/benches/{bench}/processes/{process}", params(ProcessPath), responses((status = NO_CONTENT)))]
async fn stop_process(OnBench(guest): OnBench, Path(at): Path<ProcessPath>) -> Reply<StatusCode> {
    guest.stop(&at.process.to_string()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Follow a process's output
///
/// Frames: one byte of kind (1 stdout, 2 stderr, 3 exit), four of length (big-endian), then the
/// content. The last is the exit: `{"status": 0, "timed_out": false}`.
#[utoipa::path(get, path = "/benches/{bench}/processes/{process}/output", params(ProcessPath, Position), responses((status = OK, content_type = BYTES)))]
async fn process_output(
    OnBench(guest): OnBench,
    Path(at): Path<ProcessPath>,
    Query(position): Query<Position>,
) -> Reply<Response> {
    let process = guest.attach(&at.process.to_string(), None, position.offset).await?;
    let frames = futures_util::stream::try_unfold(Some(process), async |process: Option<Attachment>| {
        let Some(mut process) = process else { return Ok::<_, guest::Error>(None) };
        // What is still on its way to the client stays in the spool.
        process.acknowledge(process.offset().saturating_sub(SPOOL_BYTES as u64 / 2)).await?;
        let event = process.next().await?;
        Ok(Some((event.encode(), matches!(event, Event::Output(_)).then_some(process))))
    });
    Ok(download(BYTES, Body::from_stream(frames)))
}

/// Send a process up to 2 MiB of input; bytes that were sent before are dropped
#[utoipa::path(post, path = "/benches/{bench}/processes/{process}/input", params(ProcessPath, Position), request_body(content_type = BYTES), responses((status = NO_CONTENT)))]
async fn process_input(
    OnBench(guest): OnBench,
    Path(at): Path<ProcessPath>,
    Query(position): Query<Position>,
    bytes: Bytes,
) -> Reply<StatusCode> {
    guest.input(&at.process.to_string(), position.offset, position.end, &bytes[..]).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a process's terminal
#[utoipa::path(put, path = "/benches/{bench}/processes/{process}/terminal", params(ProcessPath), request_body = Terminal, responses((status = NO_CONTENT)))]
async fn resize_terminal(
    OnBench(guest): OnBench,
    Path(at): Path<ProcessPath>,
    Json(size): Json<Terminal>,
) -> Reply<StatusCode> {
    guest.resize(&at.process.to_string(), size.into()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Turn the connection into one to a port on the bench's loopback
///
/// Send `Connection: upgrade` and `Upgrade: tcp`.
#[utoipa::path(get, path = "/benches/{bench}/ports/{port}", params(("bench" = String, Path), ("port" = u16, Path)), responses((status = SWITCHING_PROTOCOLS)))]
async fn connect_port(
    State(app): State<App>,
    OnBench(guest): OnBench,
    Extension(permit): Extension<Permit>,
    Path((_, port)): Path<(String, u16)>,
    request: Request,
) -> Reply<Response> {
    let upgrade = Upgrade::to("tcp", request)?;
    let mut inside = guest.connect(port).await?;
    Ok(upgrade.accept(&app, async move |mut outside| {
        // Either side may leave at any time; the other then sees its connection end.
        let joined = tokio::io::copy_bidirectional_with_sizes(&mut outside, &mut inside, frame::CHUNK, frame::CHUNK);
        tokio::select! {
            biased;
            _ = permit.withdrawn() => {}
            _ = joined => {}
            () = guest.closed() => {}
        }
    }))
}
