//! One framing for messages, bodies, process output and stored logs: kind, length, bytes.
//!
//! A lost connection reads as a plain end of stream, so all that matters ends in a frame.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::Stream;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const HEADER: usize = 5;
pub const MAX_PAYLOAD: usize = 16 << 20;
pub const CHUNK: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// JSON.
    Message = 0,
    Stdout = 1,
    Stderr = 2,
    /// JSON: [`crate::protocol::Exit`].
    Exit = 3,
    /// A piece of a body.
    Data = 4,
    /// The end of a body: empty, or the reason why the body is not whole.
    End = 5,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: Kind,
    pub payload: Bytes,
}

impl Frame {
    pub fn encoded_len(&self) -> u64 {
        (HEADER + self.payload.len()) as u64
    }

    pub fn json<T: DeserializeOwned>(&self) -> io::Result<T> {
        serde_json::from_slice(&self.payload).map_err(invalid)
    }
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

pub fn encode(kind: Kind, payload: &[u8]) -> Bytes {
    let mut frame = BytesMut::with_capacity(HEADER + payload.len());
    frame.put_u8(kind as u8);
    frame.put_u32(payload.len() as u32);
    frame.put_slice(payload);
    frame.freeze()
}

pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    use Kind::*;
    let mut header = [0; HEADER];
    from.read_exact(&mut header).await?;
    let [kind, length @ ..] = header;
    let kinds = [Message, Stdout, Stderr, Exit, Data, End];
    let kind = *kinds.get(usize::from(kind)).ok_or_else(|| invalid(format!("unknown frame kind {kind}")))?;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_PAYLOAD {
        return Err(invalid(format!("a frame of {length} bytes is over the limit of {MAX_PAYLOAD}")));
    }
    let mut payload = vec![0; length];
    from.read_exact(&mut payload).await?;
    Ok(Frame { kind, payload: payload.into() })
}

pub async fn send(to: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    to.write_all(&encode(Kind::Message, &serde_json::to_vec(message)?)).await
}

pub async fn receive<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    read(from).await?.json()
}

pub async fn send_body(to: &mut (impl AsyncWrite + Unpin), mut body: impl AsyncRead + Unpin) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(CHUNK - HEADER);
    loop {
        chunk.clear();
        match body.read_buf(&mut chunk).await {
            Ok(0) => return to.write_all(&encode(Kind::End, b"")).await,
            Ok(_) => to.write_all(&encode(Kind::Data, &chunk)).await?,
            Err(error) => {
                to.write_all(&encode(Kind::End, error.to_string().as_bytes())).await?;
                return Err(error);
            }
        }
    }
}

/// The pieces of a body; one that is cut short ends in an error.
pub fn body<R: AsyncRead + Unpin>(from: R) -> impl Stream<Item = io::Result<Bytes>> {
    futures_util::stream::try_unfold(from, |mut from| async move {
        let frame = read(&mut from).await?;
        match frame.kind {
            Kind::Data => Ok(Some((frame.payload, from))),
            Kind::End if frame.payload.is_empty() => Ok(None),
            Kind::End => Err(io::Error::other(String::from_utf8_lossy(&frame.payload).into_owned())),
            other => Err(invalid(format!("a {other:?} frame inside a body"))),
        }
    })
}

/// Reads what `write` writes on a blocking thread, and then fails if `write` did.
pub fn produced_by(
    write: impl FnOnce(&mut dyn io::Write) -> io::Result<()> + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    use futures_util::StreamExt;
    let (reader, writer) = tokio::io::duplex(4 * CHUNK);
    let task = tokio::task::spawn_blocking(move || {
        let mut writer = io::BufWriter::with_capacity(CHUNK, tokio_util::io::SyncIoBridge::new(writer));
        write(&mut writer)?;
        io::Write::flush(&mut writer)
    });
    let failure = futures_util::stream::once(task)
        .filter_map(async |done| done.unwrap_or_else(|panic| Err(panic.into())).err().map(Err));
    tokio_util::io::ReaderStream::with_capacity(reader, CHUNK).chain(failure)
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::TryStreamExt;

    #[tokio::test]
    async fn a_body_cut_anywhere_is_an_error() {
        let mut wire = Vec::new();
        send_body(&mut wire, &b"hello"[..]).await.unwrap();
        let whole: Vec<Bytes> = body(&wire[..]).try_collect().await.unwrap();
        assert_eq!(whole.concat(), b"hello");
        for cut in 0..wire.len() {
            assert!(body(&wire[..cut]).try_collect::<Vec<_>>().await.is_err(), "cut at {cut}");
        }
    }

    #[tokio::test]
    async fn an_oversized_frame_is_refused_unread() {
        let error = read(&mut &[1, 0xff, 0xff, 0xff, 0xff][..]).await.unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }
}
