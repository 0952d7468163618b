//! The server's end of the agent protocol. A guest is untrusted: all that it sends is bounded.

mod listing;
mod process;
mod stream;
#[cfg(test)]
pub(crate) mod tests;

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use benchyard_agent::protocol::{Access, Entry, Facts, Identity, MAX_STREAMS, Membership, Reply, Request, mux_config};
use benchyard_agent::{frame, handshake};
use bytes::Bytes;
use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, BufReader, BufWriter};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use tokio_util::sync::CancellationToken;

pub use process::{Attachment, Event};
pub use stream::Stream;

/// Far longer than an honest agent needs for any answer that doesn't wait for a process.
const PATIENCE: Duration = Duration::from_secs(600);
/// Of any reply but a listing.
const MAX_REPLY: usize = 1 << 20;
/// Every warm bench has two. They join a short message to its header; longer ones pass them by.
const BUFFER: usize = 2 << 10;

/// The agent itself, a static program.
pub static AGENT: &[u8] = include_bytes!(concat!(env!("BENCHYARD_GUEST_PROGRAMS"), "/agent"));
/// Puts the agent together in a pod.
pub static LOADER: &[u8] = include_bytes!(concat!(env!("BENCHYARD_GUEST_PROGRAMS"), "/loader"));

/// A byte stream to an agent, as a provider opens it.
pub struct Channel {
    pub from: Box<dyn AsyncRead + Send + Unpin>,
    pub to: Box<dyn AsyncWrite + Send + Unpin>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The agent answered that it could not.
    #[error("{0}")]
    Refused(String),
    /// Worth another try on a new connection.
    #[error("the connection to the bench was lost")]
    Lost,
    #[error("the bench's agent broke the protocol: {0}")]
    Garbled(String),
}

fn brief(text: &str) -> String {
    crate::progress::plain(&text.chars().take(2000).collect::<String>())
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::InvalidData => Error::Garbled(brief(&error.to_string())),
            io::ErrorKind::Other => Error::Refused(brief(&error.to_string())),
            _ => Error::Lost,
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An open connection to a bench's agent.
#[derive(Clone)]
pub struct Guest {
    wanted: mpsc::Sender<oneshot::Sender<yamux::Stream>>,
    closed: CancellationToken,
    /// Past its limit of streams, yamux ends the whole connection. Forwarded connections have a
    /// share of their own, so that they can't crowd out a run.
    requests: Arc<Semaphore>,
    tunnels: Arc<Semaphore>,
    patience: Duration,
}

impl Guest {
    /// Waits, without a deadline of its own, until the agent answers.
    pub async fn greet(channel: Channel, epoch: u64) -> io::Result<Guest> {
        let Channel { from, mut to } = channel;
        let mut from = BufReader::with_capacity(BUFFER, from);
        handshake::greet(&mut from, &mut to, u64::from_le_bytes(crate::ids::random()), epoch).await?;
        let channel = tokio::io::join(from, BufWriter::with_capacity(BUFFER, to)).compat();
        let mut connection = yamux::Connection::new(channel, mux_config(), yamux::Mode::Client);
        let (wanted, mut wishes) = mpsc::channel::<oneshot::Sender<_>>(16);
        let mut wish = None;
        let drive = std::future::poll_fn(move |cx| {
            loop {
                if wish.is_none()
                    && let Poll::Ready(next) = wishes.poll_recv(cx)
                {
                    let Some(next) = next else { return Poll::Ready(()) };
                    wish = Some(next);
                }
                let Some(waiter) = wish.take() else { break };
                match connection.poll_new_outbound(cx) {
                    // A caller that has left needs no stream.
                    Poll::Ready(Ok(stream)) => drop(waiter.send(stream)),
                    Poll::Ready(Err(_)) => return Poll::Ready(()),
                    Poll::Pending => {
                        wish = Some(waiter);
                        break;
                    }
                }
            }
            // An agent opens no streams, so any outcome here ends the connection.
            connection.poll_next_inbound(cx).map(drop)
        });
        let closed = CancellationToken::new();
        let ending = closed.clone();
        tokio::spawn(async move {
            let mut drive = std::pin::pin!(drive);
            ending.run_until_cancelled(&mut drive).await;
            ending.cancel();
        });
        let share = |streams| Arc::new(Semaphore::new(streams));
        Ok(Guest {
            wanted,
            closed,
            requests: share(MAX_STREAMS / 4),
            tunnels: share(MAX_STREAMS / 2),
            patience: PATIENCE,
        })
    }

    /// Ends the connection and all that goes through it.
    pub fn close(&self) {
        self.closed.cancel();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    async fn send(&self, request: &Request) -> Result<Stream> {
        let share = if matches!(request, Request::Connect { .. }) { &self.tunnels } else { &self.requests };
        let permit = match request {
            Request::Ping | Request::Stop { .. } | Request::Input { .. } => None,
            _ => Some(share.clone().acquire_owned().await.map_err(|_| Error::Lost)?),
        };
        self.in_time(async {
            let (waiter, stream) = oneshot::channel();
            self.wanted.send(waiter).await.map_err(|_| Error::Lost)?;
            let mut stream = Stream { inner: stream.await.map_err(|_| Error::Lost)?.compat(), _permit: permit };
            frame::send(&mut stream, request).await?;
            Ok(stream)
        })
        .await
    }

    /// An agent may answer the health check, and nothing else.
    pub async fn in_time<T>(&self, exchange: impl Future<Output = Result<T>>) -> Result<T> {
        let silent = |_| Error::Garbled(format!("it did not answer within {}", crate::units::Span(self.patience)));
        tokio::time::timeout(self.patience, exchange).await.map_err(silent)?
    }

    async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let mut stream = self.send(request).await?;
        self.in_time(reply(&mut stream, MAX_REPLY)).await
    }

    /// Has no deadline, because a body takes as long as its source or its process does.
    async fn ask_with_body<T: DeserializeOwned>(&self, request: &Request, body: impl AsyncRead + Unpin) -> Result<T> {
        let mut stream = self.send(request).await?;
        // An agent that stops reading has its reason in the reply.
        let sent = frame::send_body(&mut stream, body).await;
        let answer = reply(&mut stream, MAX_REPLY).await?;
        sent?;
        Ok(answer)
    }

    /// For requests whose reply is followed by more.
    async fn open(&self, request: &Request) -> Result<Stream> {
        let mut stream = self.send(request).await?;
        self.in_time(reply::<()>(&mut stream, MAX_REPLY)).await?;
        Ok(stream)
    }

    pub async fn ping(&self) -> Result<()> {
        self.ask(&Request::Ping).await
    }

    pub async fn facts(&self) -> Result<Facts> {
        self.ask(&Request::Facts).await
    }

    pub async fn renew(&self, identity: Identity) -> Result<()> {
        self.ask(&Request::Renew(identity)).await
    }

    pub async fn join(&self, membership: Membership) -> Result<()> {
        self.ask(&Request::Join(membership)).await
    }

    pub async fn sync(&self) -> Result<()> {
        self.ask(&Request::Sync).await
    }

    /// True if anything changed.
    pub async fn put_file(&self, path: &str, content: &[u8], access: Access) -> Result<bool> {
        self.in_time(self.ask_with_body(&Request::PutFile { path: path.into(), access }, content)).await
    }

    /// True if anything changed.
    pub async fn put_directory(&self, path: &str, access: Access) -> Result<bool> {
        self.ask(&Request::PutDirectory { path: path.into(), access }).await
    }

    pub async fn exists(&self, path: &str) -> Result<bool> {
        self.ask(&Request::Exists { path: path.into() }).await
    }

    pub async fn read(&self, path: &str) -> Result<impl futures_util::Stream<Item = Result<Bytes>> + use<>> {
        Ok(frame::body(self.open(&Request::Read { path: path.into() }).await?).err_into())
    }

    /// A small text file; `None` if it can't be opened.
    pub async fn read_text(&self, path: &str) -> Result<Option<String>> {
        const LIMIT: usize = 4 << 20;
        let pieces = match self.read(path).await {
            Err(Error::Refused(_)) => return Ok(None),
            other => other?,
        };
        let append = async |mut bytes: Vec<u8>, piece: Bytes| {
            bytes.extend(piece);
            if bytes.len() > LIMIT { Err(Error::Refused(format!("{path} is over {LIMIT} bytes"))) } else { Ok(bytes) }
        };
        Ok(Some(String::from_utf8_lossy(&self.in_time(pieces.try_fold(Vec::new(), append)).await?).into()))
    }

    pub async fn list(&self, root: &str, globs: &[String]) -> Result<Vec<Entry>> {
        if globs.is_empty() {
            return Ok(Vec::new());
        }
        let mut stream = self.send(&Request::List { root: root.into(), globs: globs.into() }).await?;
        listing::checked(self.in_time(reply(&mut stream, frame::MAX_PAYLOAD)).await?, globs.len())
    }

    pub async fn unpack(&self, path: &str, single: Option<String>, archive: impl AsyncRead + Unpin) -> Result<()> {
        self.ask_with_body(&Request::Unpack { path: path.into(), single }, archive).await
    }

    pub async fn pack(&self, path: &str) -> Result<impl futures_util::Stream<Item = Result<Bytes>> + use<>> {
        Ok(frame::body(self.open(&Request::Pack { path: path.into() }).await?).err_into())
    }

    pub async fn connect(&self, port: u16) -> Result<Stream> {
        self.open(&Request::Connect { port }).await
    }
}

async fn reply<T: DeserializeOwned>(stream: &mut Stream, limit: usize) -> Result<T> {
    let reply: Reply<T> = frame::read_within(stream, limit).await?.json()?;
    reply.map_err(|cause| Error::Refused(brief(&cause)))
}
