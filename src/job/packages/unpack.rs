//! Reads an index as a stream, however it is compressed.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use liblzma::stream::{CONCATENATED, Stream};

use super::limits::{UNPACKED_INDEX, WINDOW};

/// In the order in which an APT index is looked for.
pub const SUFFIXES: [&str; 7] = [".xz", ".zst", ".gz", ".bz2", ".lzma", ".lz4", ""];

pub fn suffix(name: &str) -> &'static str {
    SUFFIXES.into_iter().find(|suffix| name.ends_with(suffix)).unwrap_or_default()
}

/// `name` is the repository's name for `file`.
pub fn read(file: &Path, name: &str, parse: impl FnOnce(&mut dyn BufRead) -> Result<()>) -> Result<()> {
    let packed = BufReader::new(File::open(file)?);
    let plain: Box<dyn Read> = match suffix(name) {
        ".xz" | ".lzma" => {
            Box::new(liblzma::bufread::XzDecoder::new_stream(packed, Stream::new_auto_decoder(WINDOW.0, CONCATENATED)?))
        }
        ".zst" => {
            let mut decoder = zstd::Decoder::with_buffer(packed)?;
            decoder.window_log_max(WINDOW.0.ilog2())?;
            Box::new(decoder)
        }
        ".gz" => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        ".bz2" => Box::new(bzip2::bufread::MultiBzDecoder::new(packed)),
        ".lz4" => Box::new(lz4_flex::frame::FrameDecoder::new(packed)),
        _ if name.ends_with(".zck") => bail!("zchunk can't be read; publish an index in another compression beside it"),
        _ => Box::new(packed),
    };
    let mut plain = BufReader::with_capacity(64 << 10, plain.take(UNPACKED_INDEX.0 + 1));
    let parsed = parse(&mut plain);
    ensure!(plain.get_ref().limit() > 0, "unpacked, it is over the limit of {UNPACKED_INDEX}");
    parsed
}
