//! Processes on a guest.

use std::time::Duration;

use benchyard_agent::frame::{self, Frame, Kind};
use benchyard_agent::protocol::{Exit, Request, Spec, Status, Window};
use tokio::io::{AsyncRead, AsyncWriteExt};

use super::{Error, Guest, Result, Stream};
use crate::ids::ProcessId;

/// How long past a process's time-out the agent may take to report it.
const PATIENCE: Duration = Duration::from_secs(30);
const ACKNOWLEDGE_EVERY: u64 = 1 << 20;

pub enum Event {
    /// A `Stdout` or `Stderr` frame.
    Output(Frame),
    Exit(Exit),
}

impl Event {
    /// The frame in which the API passes it on.
    pub fn encode(&self) -> bytes::Bytes {
        match self {
            Event::Output(output) => frame::encode(output.kind, &output.payload),
            Event::Exit(exit) => frame::encode(Kind::Exit, serde_json::json!(exit).to_string().as_bytes()),
        }
    }
}

/// A process's output, from some offset on.
pub struct Attachment {
    stream: Stream,
    offset: u64,
    acknowledged: u64,
}

impl Attachment {
    /// Where the next event starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub async fn next(&mut self) -> Result<Event> {
        let frame = frame::read_within(&mut self.stream, frame::MAX_PIECE).await?;
        self.offset += frame.encoded_len();
        match frame.kind {
            Kind::Stdout | Kind::Stderr => Ok(Event::Output(frame)),
            Kind::Exit => Ok(Event::Exit(frame.json()?)),
            other => Err(Error::Garbled(format!("a {other:?} frame in a process's output"))),
        }
    }

    /// Lets the agent forget the output before `offset`. Small advances are saved up.
    pub async fn acknowledge(&mut self, offset: u64) -> Result<()> {
        if offset >= self.acknowledged + ACKNOWLEDGE_EVERY {
            self.acknowledge_now(offset).await?;
        }
        Ok(())
    }

    pub async fn acknowledge_now(&mut self, offset: u64) -> Result<()> {
        if offset > 0 {
            self.stream.write_u64(offset).await?;
        }
        self.acknowledged = offset;
        Ok(())
    }
}

impl Guest {
    pub async fn start(&self, id: &str, spec: Spec) -> Result<()> {
        self.ask(&Request::Start { id: id.into(), spec: spec.into() }).await
    }

    /// With `spec`, starts the process first, unless the id was started before.
    pub async fn attach(&self, id: &str, spec: Option<Spec>, offset: u64) -> Result<Attachment> {
        let stream = self.open(&Request::Attach { id: id.into(), spec: spec.map(Box::new), offset }).await?;
        Ok(Attachment { stream, offset, acknowledged: offset })
    }

    /// Starts a process that is stopped, and its output dropped, when the attachment or the connection ends.
    pub async fn hold(&self, id: &str, spec: Spec) -> Result<Attachment> {
        let stream = self.open(&Request::Hold { id: id.into(), spec: spec.into() }).await?;
        Ok(Attachment { stream, offset: 0, acknowledged: 0 })
    }

    pub async fn signal(&self, id: &str, name: &str) -> Result<()> {
        self.ask(&Request::Signal { id: id.into(), name: name.into() }).await
    }

    /// Runs a process to its end, passing on its output.
    pub async fn execute(&self, spec: Spec, mut output: impl FnMut(&Frame)) -> Result<Exit> {
        let deadline = spec.timeout.map_or(Duration::MAX, |timeout| timeout + PATIENCE);
        let follow = async {
            let mut process = self.attach(&ProcessId::random().to_string(), Some(spec), 0).await?;
            loop {
                match process.next().await? {
                    Event::Output(frame) => output(&frame),
                    Event::Exit(exit) => return Ok(exit),
                }
                process.acknowledge(process.offset()).await?;
            }
        };
        tokio::time::timeout(deadline, follow).await.map_err(|_| Error::Lost)?
    }

    pub async fn input(&self, id: &str, offset: u64, end: bool, bytes: impl AsyncRead + Unpin) -> Result<()> {
        self.ask_with_body(&Request::Input { id: id.into(), offset, end }, bytes).await
    }

    pub async fn resize(&self, id: &str, size: Window) -> Result<()> {
        self.ask(&Request::Resize { id: id.into(), size }).await
    }

    pub async fn status(&self, id: &str) -> Result<Option<Status>> {
        self.ask(&Request::Status { id: id.into() }).await
    }

    pub async fn stop(&self, id: &str) -> Result<()> {
        self.ask(&Request::Stop { id: id.into() }).await
    }
}
