//! A run's log holds each step's frames as the agent sent them, so what it has of a step is the
//! offset at which to attach again.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use benchyard_agent::frame::{self, Frame, HEADER, Kind, MAX_PAYLOAD};
use benchyard_agent::protocol::Exit;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncSeekExt};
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

/// Walks a log's whole frames. After each header, the caller reads or skips the payload in `file`.
pub(super) struct Frames {
    pub file: BufReader<File>,
    /// Where the next frame starts.
    pub at: u64,
    pub length: u64,
}

impl Frames {
    pub fn of(file: File) -> io::Result<Frames> {
        Ok(Frames { length: file.metadata()?.len(), file: BufReader::with_capacity(16 << 10, file), at: 0 })
    }

    pub fn seek(&mut self, to: u64) -> io::Result<()> {
        self.at = self.file.seek(SeekFrom::Start(to))?;
        Ok(())
    }

    /// The kind and the size of the next frame, if all of it is there.
    pub fn header(&mut self) -> io::Result<Option<(u8, u32)>> {
        let mut header = [0; HEADER];
        if self.at + HEADER as u64 > self.length {
            return Ok(None);
        }
        self.file.read_exact(&mut header)?;
        let [kind, size @ ..] = header;
        let size = u32::from_be_bytes(size);
        let end = self.at + HEADER as u64 + u64::from(size);
        if end > self.length || size as usize > MAX_PAYLOAD {
            return Ok(None);
        }
        self.at = end;
        Ok(Some((kind, size)))
    }
}

/// Half a frame at the end is no failure: it is still being written, or a crash has left it.
fn output_in(log: impl AsyncRead + Unpin) -> impl Stream<Item = io::Result<Frame>> {
    futures_util::stream::try_unfold(log, |mut log| async move {
        loop {
            match frame::read(&mut log).await {
                Ok(frame) if frame.kind == Kind::Exit => {}
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
                read => return read.map(|frame| Some((frame, log))),
            }
        }
    })
}

impl Log {
    /// Reads the latest step, which starts at `from`. Drops a last frame that a crash left half written.
    pub fn open(path: &Path, from: u64) -> Result<Log> {
        fs::create_dir_all(path.parent().context("the log has no folder")?).with_context(unwritable)?;
        let file = File::options().read(true).append(true).create(true).open(path).with_context(unwritable)?;
        let (mut frames, mut exit) = (Frames::of(file)?, None);
        ensure!(from <= frames.length, "the end of the run's log is lost");
        frames.seek(from)?;
        while let Some((kind, size)) = frames.header()? {
            if kind == Kind::Exit as u8 {
                exit = Some(serde_json::from_reader(frames.file.by_ref().take(size.into()))?);
                break;
            }
            frames.file.seek_relative(size.into())?;
        }
        let (file, length) = (frames.file.into_inner(), frames.at);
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
        Ok(self.log_output(id, follow).await?.map_ok(|frame| frame.payload))
    }

    /// The frames of stdout and stderr.
    pub(super) async fn log_output(
        &self,
        id: RunId,
        follow: bool,
    ) -> Result<impl Stream<Item = io::Result<Frame>> + Send + use<>> {
        Ok(output_in(StreamReader::new(Box::pin(self.read_log(id, 0, follow).await?.fuse()))))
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

    #[tokio::test]
    async fn a_log_cut_anywhere_gives_the_output_of_its_whole_frames() {
        let frames = [(Kind::Stdout, "one"), (Kind::Exit, "{}"), (Kind::Stderr, "two")];
        let whole = frames.map(|(kind, text)| frame::encode(kind, text.as_bytes())).concat();
        for cut in 0..=whole.len() {
            let texts: Vec<_> = output_in(&whole[..cut]).map_ok(|frame| frame.payload).try_collect().await.unwrap();
            assert_eq!(texts, ["one", "two"][..usize::from(cut >= 8) + usize::from(cut == whole.len())]);
        }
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
