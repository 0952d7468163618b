//! Answers the server's requests on one connection.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::TryStreamExt;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::task::{JoinSet, spawn_blocking};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::files::{self, Rights};
use crate::process::Processes;
use crate::protocol::{MAX_BODY, Reply, Request, mux_config};
use crate::{Tried, frame, handshake, identity, peers};

type Stream = Compat<yamux::Stream>;

#[derive(Default)]
pub struct Agent {
    processes: Processes,
    epoch: AtomicU64,
    /// Fires when a server has connected.
    arrivals: tokio::sync::watch::Sender<()>,
}

impl Agent {
    /// Serves until the connection ends. Requests end with it; processes don't.
    pub async fn serve(
        self: Arc<Self>,
        from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut from = BufReader::with_capacity(frame::CHUNK, from);
        let claim = handshake::welcome(&mut from, &mut to, &self.epoch).await?;
        self.arrivals.send_replace(());
        let mut arrivals = self.arrivals.subscribe();
        tokio::select! {
            biased;
            // A server that was frozen still has its connection when it wakes.
            _ = arrivals.wait_for(|()| self.epoch.load(Ordering::Relaxed) > claim) => Ok(()),
            ended = self.clone().answer_all(from, to) => ended,
        }
    }

    async fn answer_all(self: Arc<Self>, from: impl AsyncRead + Unpin, to: impl AsyncWrite + Unpin) -> io::Result<()> {
        // Buffered, so that a frame's header and body leave in one write.
        let channel = tokio::io::join(from, tokio::io::BufWriter::new(to));
        let mut connection = yamux::Connection::new(channel.compat(), mux_config(), yamux::Mode::Server);
        let mut requests = JoinSet::new();
        while let Some(stream) = std::future::poll_fn(|cx| connection.poll_next_inbound(cx)).await {
            // A request fails only when its stream does, and then nobody is left to tell.
            requests.spawn(self.clone().answer(stream.map_err(io::Error::other)?.compat()));
            while requests.try_join_next().is_some() {}
        }
        Ok(())
    }

    async fn answer(self: Arc<Self>, mut stream: Stream) -> io::Result<()> {
        let request = frame::receive(&mut stream).await;
        let to = &mut stream;
        match request? {
            Request::Ping => reply(to, Ok(())).await,
            Request::Facts => reply(to, Ok(identity::facts())).await,
            Request::Renew(identity) => reply(to, identity::renew(&identity)).await,
            Request::Join(membership) => reply(to, spawn_blocking(move || peers::join(&membership)).await?).await,
            Request::Start { id, spec } => reply(to, self.processes.start(&id, *spec).map(drop)).await,
            Request::Attach { id, spec, offset } => {
                let process = match spec {
                    Some(spec) => self.processes.start(&id, *spec),
                    None => self.processes.get(&id),
                };
                let process = process.and_then(|process| process.spool.holds(offset).map(|()| process));
                proceed(to, process).await?.spool.attach(stream, offset).await
            }
            Request::Hold { id, spec } => {
                let process = self.processes.start(&id, *spec);
                // A task of its own, because this one is dropped with the connection.
                let (_held, let_go) = tokio::sync::oneshot::channel::<()>();
                tokio::spawn(async move {
                    _ = let_go.await;
                    self.processes.stop(&id).await;
                });
                proceed(to, process).await?.spool.attach(stream, 0).await
            }
            Request::Signal { id, name } => {
                reply(to, self.processes.get(&id).and_then(|process| process.signal(&name))).await
            }
            Request::Input { id, offset, end } => {
                let bytes = whole_body(to).await?;
                reply(to, async { self.processes.get(&id)?.write_input(offset, &bytes, end).await }.await).await
            }
            Request::Resize { id, size } => {
                reply(to, self.processes.get(&id).and_then(|process| process.resize(size))).await
            }
            Request::Status { id } => {
                reply(to, Ok(self.processes.get(&id).ok().and_then(|process| process.status()))).await
            }
            Request::Stop { id } => {
                self.processes.stop(&id).await;
                reply(to, Ok(())).await
            }
            Request::PutFile { path, access } => {
                let content = whole_body(to).await?;
                reply(to, Rights::resolve(&access).and_then(|rights| files::put_file(path.as_ref(), &content, &rights)))
                    .await
            }
            Request::PutDirectory { path, access } => {
                reply(to, Rights::resolve(&access).and_then(|rights| files::put_directory(path.as_ref(), &rights)))
                    .await
            }
            Request::Exists { path } => reply(to, Ok(Path::new(&path).exists())).await,
            Request::Read { path } => {
                let file = proceed(to, tokio::fs::File::open(&path).await.tried(|| format!("read {path}"))).await?;
                frame::send_body(to, file).await
            }
            Request::List { root, globs } => {
                reply(to, spawn_blocking(move || files::list(root.as_ref(), &globs)).await?).await
            }
            Request::Unpack { path, single } => {
                let (from, mut to) = tokio::io::split(stream);
                let archive =
                    SyncIoBridge::new(StreamReader::new(Box::pin(futures_util::StreamExt::fuse(frame::body(from)))));
                let unpacked = spawn_blocking(move || files::unpack(archive, path.as_ref(), single.as_deref()));
                reply(&mut to, unpacked.await?).await
            }
            Request::Pack { path } => {
                proceed(to, std::fs::metadata(&path).tried(|| format!("read {path}"))).await?;
                let archive = frame::produced_by(move |to| files::pack(path.as_ref(), to));
                frame::send_body(to, StreamReader::new(Box::pin(archive))).await
            }
            Request::Connect { port } => {
                let loopback = [std::net::Ipv6Addr::LOCALHOST.into(), std::net::Ipv4Addr::LOCALHOST.into()];
                let socket =
                    tokio::net::TcpStream::connect(&loopback.map(|ip| std::net::SocketAddr::new(ip, port))[..]).await;
                let mut socket = proceed(to, socket.tried(|| format!("connect to port {port} on the bench"))).await?;
                socket.set_nodelay(true)?;
                tokio::io::copy_bidirectional(to, &mut socket).await.map(drop)
            }
            Request::Sync => reply(to, Ok(spawn_blocking(rustix::fs::sync).await?)).await,
        }
    }
}

async fn reply<T: Serialize>(to: &mut (impl AsyncWrite + Unpin), outcome: io::Result<T>) -> io::Result<()> {
    let reply: Reply<T> = outcome.map_err(|error| error.to_string());
    frame::send(to, &reply).await
}

/// Replies whether the request can go on, and hands back what it goes on with.
async fn proceed<T>(to: &mut Stream, outcome: io::Result<T>) -> io::Result<T> {
    let reply: Reply<()> = outcome.as_ref().map(drop).map_err(ToString::to_string);
    frame::send(to, &reply).await?;
    outcome
}

/// Replies only if it fails.
async fn whole_body(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let append = async |mut whole: Vec<u8>, piece: bytes::Bytes| {
        if whole.len() + piece.len() > MAX_BODY {
            return Err(io::Error::other(format!("the content is over the limit of {} MiB", MAX_BODY >> 20)));
        }
        whole.extend_from_slice(&piece);
        Ok(whole)
    };
    match frame::body(&mut *stream).try_fold(Vec::new(), append).await {
        Ok(whole) => Ok(whole),
        failed => proceed(stream, failed).await,
    }
}
