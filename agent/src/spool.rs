//! A process's output frames, kept until the server acknowledges them. A full spool makes the
//! process wait, so output is bounded and never lost.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::watch;

use crate::frame::{self, CHUNK, Kind};
use crate::protocol::SPOOL_BYTES;

#[derive(Default)]
struct Contents {
    /// The offset of the first byte held.
    start: u64,
    bytes: VecDeque<u8>,
    closed: bool,
}

impl Contents {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

#[derive(Default)]
pub struct Spool(watch::Sender<Contents>);

impl Spool {
    pub async fn room(&self) {
        // The sender is ours, so the wait cannot fail.
        _ = self.0.subscribe().wait_for(|held| held.bytes.len() < SPOOL_BYTES - 4 * CHUNK).await;
    }

    pub fn push(&self, kind: Kind, payload: &[u8]) {
        // Masking can make a chunk much longer.
        for piece in payload.chunks(frame::MAX_PIECE) {
            self.0.send_modify(|held| {
                held.bytes.extend(&frame::header(kind, piece.len()));
                held.bytes.extend(piece);
                held.closed = kind == Kind::Exit;
            });
        }
    }

    fn acknowledge(&self, offset: u64) {
        self.0.send_modify(|held| {
            let offset = offset.clamp(held.start, held.end());
            held.bytes.drain(..(offset - held.start) as usize);
            held.start = offset;
            if held.closed {
                held.bytes.shrink_to(2 * held.bytes.len());
            }
        });
    }

    pub fn holds(&self, offset: u64) -> io::Result<()> {
        let held = self.0.borrow();
        match (held.start..=held.end()).contains(&offset) {
            true => Ok(()),
            false => Err(io::Error::other(format!("the output at offset {offset} is no longer kept"))),
        }
    }

    /// Sends from `offset` and takes acknowledgements, until the server leaves.
    pub async fn attach(&self, stream: impl AsyncRead + AsyncWrite, mut offset: u64) -> io::Result<()> {
        let (mut from, mut to) = tokio::io::split(stream);
        let mut changes = self.0.subscribe();
        let send = async {
            loop {
                changes.wait_for(|held| held.end() > offset).await.map_err(io::Error::other)?;
                // Straight from the spool, which is borrowed only for each poll.
                let write = std::future::poll_fn(|cx| {
                    let held = self.0.borrow();
                    let skip = offset.checked_sub(held.start).ok_or(io::ErrorKind::NotFound)? as usize;
                    let (front, back) = held.bytes.as_slices();
                    let rest = if skip < front.len() { &front[skip..] } else { &back[skip - front.len()..] };
                    Pin::new(&mut to).poll_write(cx, rest)
                });
                match write.await? {
                    0 => return Err(io::ErrorKind::WriteZero.into()),
                    written => offset += written as u64,
                }
            }
        };
        let acknowledgements = async {
            while let Ok(offset) = from.read_u64().await {
                self.acknowledge(offset);
            }
        };
        // Acknowledgements come first: the last one arrives together with the server's leaving.
        tokio::select! {
            biased;
            () = acknowledgements => Ok(()),
            failed = send => failed,
        }
    }
}
