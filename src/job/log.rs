//! A run's log holds each step's frames as the agent sent them, so what it has of a step is the
//! offset at which to attach again.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use benchyard_agent::frame::{self, HEADER, Kind};
use benchyard_agent::protocol::Exit;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncSeekExt};
use tokio_util::io::StreamReader;

use super::Runs;
use super::stored::Pin;
use crate::ids::RunId;
use crate::storage::patiently;
use crate::store::Outage;

pub struct Log {
    file: File,
    pub length: u64,
    /// Known if the step is complete.
    pub exit: Option<Exit>,
    /// With `storage`.
    pin: Option<Pin>,
}

/// The agent keeps the output until the disk has room again.
fn unwritable() -> Outage {
    Outage("cannot write the run's log".into())
}

impl Log {
    /// Reads the latest step, which starts at `from`. Drops a last frame that a crash left half written.
    pub fn open(path: &Path, from: u64) -> Result<Log> {
        fs::create_dir_all(path.parent().context("the log has no folder")?).with_context(unwritable)?;
        let file = File::options().read(true).append(true).create(true).open(path).with_context(unwritable)?;
        let (size, mut reader) = (file.metadata()?.len(), BufReader::new(&file));
        ensure!(from <= size, "the end of the run's log is lost");
        reader.seek(SeekFrom::Start(from))?;
        let (mut length, mut exit, mut header) = (from, None, [0; HEADER]);
        while reader.read_exact(&mut header).is_ok() {
            let [kind, payload @ ..] = header;
            let payload = u32::from_be_bytes(payload);
            let end = length + HEADER as u64 + u64::from(payload);
            if end > size {
                break;
            }
            length = end;
            if kind == Kind::Exit as u8 {
                exit = Some(serde_json::from_reader(reader.by_ref().take(payload.into()))?);
                break;
            }
            reader.seek_relative(payload.into())?;
        }
        file.set_len(length)?;
        Ok(Log { file, length, exit, pin: None })
    }

    pub(super) fn shipped_by(self, pin: Pin) -> Log {
        pin.log.ends_at(self.length);
        Log { pin: Some(pin), ..self }
    }

    /// How much would outlast this server, and so may be acknowledged. Waits while too much would not.
    pub async fn safe(&self) -> Result<u64> {
        let Some(pin) = &self.pin else { return Ok(self.length) };
        pin.log.keep_up().await
    }

    /// Ships what is written while it is polled. Returns only a failure.
    pub fn shipper(&self) -> impl Future<Output = anyhow::Error> + use<> {
        let pin = self.pin.clone();
        async move {
            let Some(pin) = pin else { return std::future::pending().await };
            pin.log.ship_for_ever().await
        }
    }

    /// Whether the storage has failed since this was last asked.
    pub fn was_held_up(&self) -> bool {
        self.pin.as_ref().is_some_and(|pin| pin.log.was_held_up())
    }

    pub fn append(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        let frame = frame::encode(kind, payload);
        // No reader could get past half a frame.
        self.file.write_all(&frame).inspect_err(|_| _ = self.file.set_len(self.length)).with_context(unwritable)?;
        self.length += frame.len() as u64;
        self.pin.iter().for_each(|pin| pin.log.ends_at(self.length));
        Ok(())
    }
}

impl Runs {
    /// The output alone, without its frames.
    pub async fn log_text(
        &self,
        id: RunId,
        follow: bool,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + use<>> {
        let frames = StreamReader::new(Box::pin(self.read_log(id, 0, follow).await?.fuse()));
        Ok(futures_util::stream::try_unfold(frames, async |mut frames| {
            if frames.fill_buf().await?.is_empty() {
                return io::Result::Ok(None);
            }
            let frame = frame::read(&mut frames).await?;
            Ok(Some((if frame.kind == Kind::Exit { Default::default() } else { frame.payload }, frames)))
        }))
    }

    /// A log's bytes from `offset`. With `follow`, it ends only when the run has its verdict.
    pub async fn read_log(
        &self,
        id: RunId,
        offset: u64,
        follow: bool,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + use<>> {
        let (live, pool) = (self.live(id), self.pool.clone());
        let fetch = || self.folders.readable_log(id, live.is_some());
        let over = live.as_ref().filter(|_| follow).map(|live| live.over.subscribe());
        // The run waits out an outage, and its client would cancel it on giving up.
        let log = Arc::new(if over.is_some() { patiently(fetch).await? } else { fetch().await? });
        Ok(futures_util::stream::try_unfold((None, over), move |(mut file, mut over): (Option<tokio::fs::File>, _)| {
            let (log, pool) = (log.clone(), pool.clone());
            async move {
                loop {
                    // Looked at before reading, so that no last output is missed.
                    let finished = over.as_mut().is_none_or(|over| *over.borrow_and_update());
                    if file.is_none() && log.path.exists() {
                        file.insert(tokio::fs::File::open(&log.path).await?).seek(SeekFrom::Start(offset)).await?;
                    }
                    let mut chunk = Vec::with_capacity(256 << 10);
                    if let Some(open) = &mut file
                        && open.read_buf(&mut chunk).await? > 0
                    {
                        return Ok(Some((chunk.into(), (file, over))));
                    }
                    let Some(over) = over.as_mut().filter(|_| !finished) else { return Ok(None) };
                    tokio::select! {
                        Ok(()) = over.changed() => {}
                        // An error, not an end: the reader must come back for the rest.
                        () = pool.stopping() => return Err(io::Error::other("the server is stopping")),
                    }
                }
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_an_outage() {
        let file = File::options().append(true).open("/dev/full").unwrap();
        let mut log = Log { file, length: 0, exit: None, pin: None };
        assert!(crate::store::is_outage(&log.append(Kind::Stdout, b"one").unwrap_err()));
        assert_eq!(log.length, 0);
    }

    #[test]
    fn a_log_cut_anywhere_resumes_at_a_whole_frame() {
        let dir = tempfile::tempdir().unwrap();
        let exit = Exit { status: 3, timed_out: false };
        let whole =
            [frame::encode(Kind::Stdout, b"one"), frame::encode(Kind::Exit, &serde_json::to_vec(&exit).unwrap())]
                .concat();
        for cut in 0..=whole.len() {
            fs::write(dir.path().join("log"), &whole[..cut]).unwrap();
            let log = Log::open(&dir.path().join("log"), 0).unwrap();
            let expected = if cut == whole.len() { (cut, Some(exit)) } else { (if cut < 8 { 0 } else { 8 }, None) };
            assert_eq!((log.length as usize, log.exit), expected);
            assert_eq!(fs::read(dir.path().join("log")).unwrap(), whole[..expected.0]);
        }
    }
}
