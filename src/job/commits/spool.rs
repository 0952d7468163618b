//! A pipe through a file. The bench unpacks while the archive is still being written, and yet a
//! bench that reads slowly can't keep the writer inside libgit2.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

const PIECE: usize = 128 << 10;

struct Writer {
    file: Arc<File>,
    /// The length of each piece.
    written: mpsc::UnboundedSender<usize>,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.file.write(&bytes[..bytes.len().min(PIECE)])?;
        // A reader that has left has its own reason to tell.
        _ = self.written.send(length);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The reader ends when the writer is dropped.
pub fn open(folder: &Path) -> io::Result<(impl Write + Send + use<>, impl AsyncRead + Unpin + use<>)> {
    let (file, (written, lengths)) = (Arc::new(tempfile::tempfile_in(folder)?), mpsc::unbounded_channel());
    let pieces = stream::try_unfold((file.clone(), lengths, 0), |(file, mut lengths, offset)| async move {
        let Some(length) = lengths.recv().await else { return io::Result::Ok(None) };
        let (from, mut piece) = (file.clone(), vec![0; length]);
        let piece =
            tokio::task::spawn_blocking(move || from.read_exact_at(&mut piece, offset).map(|()| piece)).await??;
        Ok(Some((Bytes::from(piece), (file, lengths, offset + length as u64))))
    });
    Ok((BufWriter::with_capacity(PIECE, Writer { file, written }), StreamReader::new(Box::pin(pieces))))
}
