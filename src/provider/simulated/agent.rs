//! A simulated machine's agent. It speaks the real protocol and keeps no files. Each process ends
//! at once: `false` with status 1, and all others with 0.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Result, ensure};
use benchyard_agent::protocol::{Exit, Facts, Reply, Request, SET_UP, Spec, mux_config};
use benchyard_agent::{frame, handshake};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, BufReader, DuplexStream};
use tokio::task::JoinSet;
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use tokio_util::sync::CancellationToken;

use crate::guest::{Channel, Event};

pub struct Agent {
    hostname: String,
    epoch: AtomicU64,
    pub state: Mutex<State>,
}

/// What lasts until the power goes.
#[derive(Default)]
pub struct State {
    off: bool,
    set_up: bool,
    connection: CancellationToken,
    /// Every process fails.
    pub sick: bool,
    /// It keeps its connection, and answers no request.
    pub silent: bool,
}

impl Agent {
    pub fn new(hostname: &str) -> Arc<Agent> {
        Arc::new(Agent { hostname: hostname.into(), epoch: 0.into(), state: Mutex::default() })
    }

    pub fn is_running(&self) -> bool {
        !self.state.lock().off
    }

    pub fn power_on(&self) {
        self.state.lock().off = false;
    }

    pub fn power_off(&self) {
        std::mem::replace(&mut *self.state.lock(), State { off: true, ..State::default() }).connection.cancel();
    }

    /// The channel is exclusive, so this ends the connection before it.
    pub fn connect(self: Arc<Self>) -> Result<Channel> {
        ensure!(self.is_running(), "the machine is off");
        let ((ours, theirs), connection) = (tokio::io::duplex(frame::CHUNK), CancellationToken::new());
        std::mem::replace(&mut self.state.lock().connection, connection.clone()).cancel();
        tokio::spawn(connection.run_until_cancelled_owned(self.serve(ours)));
        let (from, to) = tokio::io::split(theirs);
        Ok(Channel { from: Box::new(from), to: Box::new(to) })
    }

    async fn serve(self: Arc<Self>, channel: DuplexStream) -> io::Result<()> {
        let (from, mut to) = tokio::io::split(channel);
        // Small, because a benchmark holds thousands.
        let mut from = BufReader::with_capacity(256, from);
        handshake::welcome(&mut from, &mut to, &self.epoch).await?;
        let mut connection =
            yamux::Connection::new(tokio::io::join(from, to).compat(), mux_config(), yamux::Mode::Server);
        let mut requests = JoinSet::new();
        while let Some(stream) = std::future::poll_fn(|cx| connection.poll_next_inbound(cx)).await {
            while requests.try_join_next().is_some() {}
            requests.spawn(self.clone().answer(stream.map_err(io::Error::other)?.compat()));
        }
        Ok(())
    }

    async fn answer(self: Arc<Self>, mut stream: Compat<yamux::Stream>) -> io::Result<()> {
        let request = frame::receive(&mut stream).await?;
        if matches!(request, Request::PutFile { .. } | Request::Input { .. } | Request::Unpack { .. }) {
            frame::body(&mut stream).try_for_each(|_| std::future::ready(Ok(()))).await?;
        }
        if self.state.lock().silent {
            return std::future::pending().await;
        }
        frame::send(&mut stream, &self.reply(&request)).await?;
        let exit = match &request {
            Request::Attach { spec, .. } => self.run(spec.as_deref()),
            Request::Hold { spec, .. } => self.run(Some(spec)),
            _ => return Ok(()),
        };
        stream.write_all(&Event::Exit(exit).encode()).await
    }

    fn reply(&self, request: &Request) -> Reply<Value> {
        let mut state = self.state.lock();
        Ok(match request {
            Request::Facts => json!(Facts {
                os_release: "ID=debian\nVERSION_ID=12\n".into(),
                arch: std::env::consts::ARCH.into(),
                kernel: "simulated".into(),
                hostname: self.hostname.clone(),
                systemd: true,
            }),
            Request::Renew(_) => {
                state.set_up = true;
                Value::Null
            }
            Request::PutFile { path, .. } => {
                state.set_up |= path == SET_UP;
                json!(true)
            }
            Request::PutDirectory { .. } => json!(true),
            Request::Exists { path } => json!(path == SET_UP && state.set_up),
            Request::List { .. } => json!([]),
            Request::Read { .. } | Request::Pack { .. } | Request::Connect { .. } => {
                return Err("a simulated bench has no files and no ports".into());
            }
            _ => Value::Null,
        })
    }

    fn run(&self, spec: Option<&Spec>) -> Exit {
        let command = match spec.map(|spec| &spec.argv[..]) {
            Some([shell, _, command, ..]) if shell == "sh" => command.as_str(),
            Some([command, ..]) => command.as_str(),
            _ => "",
        };
        if command.ends_with("poweroff") {
            self.power_off();
        }
        Exit { status: (command == "false" || self.state.lock().sick).into(), timed_out: false }
    }
}
