//! A process's terminal over a WebSocket.

use std::time::Duration;

use anyhow::{Result, bail};
use axum::Extension;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade};
use axum::extract::{Path, Query, State};
use axum::response::Response;
use benchyard_agent::protocol::{APPEND, SPOOL_BYTES};
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use tokio::sync::{mpsc, watch};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::benches::{OnBench, ProcessPath, Terminal};
use super::{App, Need, Reply, Routes};
use crate::guest::{self, Event, Guest};
use crate::people::Permit;

/// How far output may run ahead of the screen, so that Ctrl-C still bites in a flood.
const AHEAD: u64 = 256 << 10;
const MAX_MESSAGE: usize = 16 << 10;
/// Keeps a proxy from closing a quiet socket.
const PING_EVERY: Duration = Duration::from_secs(10);
/// The close code that says that attaching again at this offset would not help.
const GONE: u16 = 4410;

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Need::Tester, routes!(attach_terminal))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Position {
    /// Bytes of output already received.
    #[serde(default)]
    #[param(required = false)]
    offset: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Signal {
    Size(Terminal),
    /// The output up to this offset is on the screen.
    Shown(u64),
}

/// Attach to a process over a WebSocket
///
/// The server sends one frame of output a message. The client sends input as binary messages, and as
/// text `{"size": {"rows": 24, "columns": 80}}` and `{"shown": OFFSET}`; output pauses 256 KiB past that offset.
#[utoipa::path(get, path = "/benches/{bench}/processes/{process}/socket", params(ProcessPath, Position), responses((status = SWITCHING_PROTOCOLS)))]
async fn attach_terminal(
    State(app): State<App>,
    OnBench(guest): OnBench,
    Extension(permit): Extension<Permit>,
    Path(at): Path<ProcessPath>,
    Query(position): Query<Position>,
    upgrade: WebSocketUpgrade,
) -> Reply<Response> {
    Ok(upgrade.max_message_size(MAX_MESSAGE).max_frame_size(MAX_MESSAGE).on_upgrade(async move |mut socket| {
        let process = at.process.to_string();
        let ended = tokio::select! {
            ended = relay(&mut socket, &guest, &process, position.offset) => ended,
            why = permit.withdrawn() => Err(why.into()),
            () = app.pool.stopping() => return,
        };
        let gone = ended.is_err_and(|error| matches!(error.downcast_ref(), Some(guest::Error::Refused(_))));
        // The client may have left.
        _ = socket
            .send(Message::Close(Some(CloseFrame { code: if gone { GONE } else { 1000 }, reason: "".into() })))
            .await;
    }))
}

async fn relay(socket: &mut WebSocket, guest: &Guest, process: &str, offset: u64) -> Result<()> {
    let mut output = guest.attach(process, None, offset).await?;
    let (to, mut from) = socket.split();
    let (to, shown, (typed, mut keys)) = (tokio::sync::Mutex::new(to), watch::Sender::new(offset), mpsc::channel(1024));
    let send = async {
        loop {
            let shown = *shown.subscribe().wait_for(|shown| output.offset() < shown.saturating_add(AHEAD)).await?;
            // What is kept lets a page that is loaded again draw its screen.
            output.acknowledge(shown.min(output.offset()).saturating_sub(SPOOL_BYTES as u64 / 2)).await?;
            let event = output.next().await?;
            to.lock().await.send(Message::Binary(event.encode())).await?;
            if matches!(event, Event::Exit(_)) {
                return Ok(());
            }
        }
    };
    let receive = async {
        while let Some(message) = from.next().await {
            match message? {
                Message::Binary(bytes) => typed.send(bytes).await?,
                Message::Text(text) => match serde_json::from_str(&text)? {
                    Signal::Size(size) => guest.resize(process, size.into()).await?,
                    Signal::Shown(offset) => _ = shown.send_replace(offset),
                },
                _ => {}
            }
        }
        Ok(())
    };
    // Apart from `receive`, because a program may read no input until its output has been taken.
    let feed = async {
        while let Some(bytes) = keys.recv().await {
            match guest.input(process, APPEND, false, &bytes[..]).await {
                // It has ended, as its output will say.
                Ok(()) | Err(guest::Error::Refused(_)) => {}
                Err(error) => bail!(error),
            }
        }
        Ok(())
    };
    let ping = async {
        loop {
            tokio::time::sleep(PING_EVERY).await;
            to.lock().await.send(Message::Ping(Default::default())).await?;
        }
    };
    tokio::select! {
        ended = send => ended,
        ended = receive => ended,
        ended = feed => ended,
        ended = ping => ended,
    }
}
