//! One framing for messages, bodies, process output and stored logs: kind, length, bytes.
//!
//! A lost connection reads as a plain end of stream, so all that matters ends in a frame.

use std::io;

use bytes::Bytes;
use futures_util::Stream;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

pub const HEADER: usize = 5;
pub const MAX_PAYLOAD: usize = 16 << 20;
/// Of a piece of a body or of output. Many are on their way at once.
pub const MAX_PIECE: usize = 1 << 20;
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

pub fn header(kind: Kind, length: usize) -> [u8; HEADER] {
    let [a, b, c, d] = (length as u32).to_be_bytes();
    [kind as u8, a, b, c, d]
}

pub fn encode(kind: Kind, payload: &[u8]) -> Bytes {
    [&header(kind, payload.len()), payload].concat().into()
}

pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    read_within(from, MAX_PAYLOAD).await
}

pub async fn read_within(from: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Frame> {
    use Kind::*;
    let mut header = [0; HEADER];
    from.read_exact(&mut header).await?;
    let [kind, length @ ..] = header;
    let kinds = [Message, Stdout, Stderr, Exit, Data, End];
    let kind = *kinds.get(usize::from(kind)).ok_or_else(|| invalid(format!("unknown frame kind {kind}")))?;
    let length = u32::from_be_bytes(length) as usize;
    if length > limit {
        return Err(invalid(format!("a frame of {length} bytes is over the limit of {limit}")));
    }
    // Not zeroed first: an emulated guest pays dearly for each pass over the bytes.
    let (mut payload, mut rest) = (Vec::with_capacity(length), from.take(length as u64));
    while payload.len() < length {
        if rest.read_buf(&mut payload).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(Frame { kind, payload: payload.into() })
}

pub async fn send(to: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    to.write_all(&encode(Kind::Message, &serde_json::to_vec(message)?)).await
}

pub async fn receive<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    read(from).await?.json()
}

pub async fn send_body(to: &mut (impl AsyncWrite + Unpin), mut body: impl AsyncRead + Unpin) -> io::Result<()> {
    let mut frame = Vec::with_capacity(CHUNK);
    loop {
        frame.resize(HEADER, 0);
        match body.read_buf(&mut frame).await {
            Ok(0) => return to.write_all(&encode(Kind::End, b"")).await,
            Ok(length) => {
                frame[..HEADER].copy_from_slice(&header(Kind::Data, length));
                to.write_all(&frame).await?
            }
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
        let frame = read_within(&mut from, MAX_PIECE).await?;
        match frame.kind {
            Kind::Data => Ok(Some((frame.payload, from))),
            Kind::End if frame.payload.is_empty() => Ok(None),
            Kind::End => Err(io::Error::other(String::from_utf8_lossy(&frame.payload).into_owned())),
            other => Err(invalid(format!("a {other:?} frame inside a body"))),
        }
    })
}

/// Hands over whole pieces, which are large because each costs two switches of threads.
struct Pieces(Vec<u8>, mpsc::Sender<io::Result<Bytes>>);

const PIECE: usize = 4 * (CHUNK - HEADER);

impl io::Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() == PIECE {
            self.flush()?;
        }
        let taken = bytes.len().min(PIECE - self.0.len());
        self.0.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        let piece = std::mem::replace(&mut self.0, Vec::with_capacity(PIECE));
        self.1.blocking_send(Ok(piece.into())).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Reads what `write` writes on a blocking thread, and then fails if `write` did.
pub fn produced_by(
    write: impl FnOnce(&mut dyn io::Write) -> io::Result<()> + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    use futures_util::StreamExt;
    let (pieces, mut written) = mpsc::channel(2);
    let task = tokio::task::spawn_blocking(move || {
        let mut writer = Pieces(Vec::new(), pieces);
        write(&mut writer)?;
        io::Write::flush(&mut writer)
    });
    let failure = futures_util::stream::once(task)
        .filter_map(async |done| done.unwrap_or_else(|panic| Err(panic.into())).err().map(Err));
    futures_util::stream::poll_fn(move |cx| written.poll_recv(cx)).chain(failure)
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

    #[test]
    fn fuzz_frames() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let log = [encode(Kind::Stdout, b"one"), encode(Kind::Exit, br#"{"status":0,"timed_out":false}"#)].concat();
        let sent = [encode(Kind::Data, b"one"), encode(Kind::Data, b""), encode(Kind::End, b"")].concat();
        crate::fuzz::check(&[log, sent], |bytes| {
            let (mut rest, mut again) = (bytes, Vec::new());
            while let Ok(frame) = runtime.block_on(read(&mut rest)) {
                _ = frame.json::<crate::protocol::Exit>();
                again.extend(encode(frame.kind, &frame.payload));
            }
            assert!(bytes.starts_with(&again));
            _ = runtime.block_on(body(bytes).try_collect::<Vec<_>>());
            again == bytes
        });
    }

    /// Only decoded: answering them would run commands here.
    #[test]
    fn fuzz_requests() {
        let samples = [
            r#"{"Attach":{"id":"p","offset":7,"spec":{"argv":["a"],"env":{"A":"é"},"cwd":null,"user":"u","timeout":{"secs":1,"nanos":2},"mask":["m"],"io":{"Terminal":{"rows":24,"columns":80}}}}}"#,
            r#"{"Join":{"hosts":[["10.1.0.2",["a"]]],"card":{"mac":"m","address":"10.1.0.2"}}}"#,
            r#"{"PutFile":{"path":"/a","access":{"owner":"o","group":null,"mode":420}}}"#,
            r#"{"List":{"root":"/work","globs":["**/{a,b}[0-9]*.xml"]}}"#,
        ];
        crate::fuzz::check(&samples, |bytes| {
            let decode = |payload: Vec<u8>| {
                Frame { kind: Kind::Message, payload: payload.into() }.json::<crate::protocol::Request>()
            };
            let Ok(request) = decode(bytes.into()) else { return false };
            assert_eq!(format!("{:?}", decode(serde_json::to_vec(&request).unwrap()).unwrap()), format!("{request:?}"));
            if let crate::protocol::Request::List { globs, .. } = request {
                globs.iter().for_each(|glob| _ = crate::files::matcher(glob));
            }
            true
        });
    }
}
