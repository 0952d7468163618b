//! Bytes to text.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// A byte order mark overrides the guess. Invalid bytes become U+FFFD, because captured output
/// holds anything.
pub(super) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let guess = match bytes {
        [0, 1..=255, ..] => UTF_16BE,
        [1..=255, 0, ..] => UTF_16LE,
        _ => declared(bytes).unwrap_or(UTF_8),
    };
    guess.decode(bytes).0
}

fn declared(bytes: &[u8]) -> Option<&'static Encoding> {
    let rest = bytes.trim_ascii_start().strip_prefix(b"<?xml")?;
    let end = rest.iter().take(256).position(|&byte| byte == b'>')?;
    let (_, rest) = str::from_utf8(&rest[..end]).ok()?.split_once("encoding")?;
    let label = rest.split(['"', '\'']).nth(1)?;
    // .NET declares UTF-16 in files that it then saves as UTF-8. A declaration that reads as
    // ASCII is not UTF-16, and `output_encoding` maps that to UTF-8.
    Some(Encoding::for_label(label.as_bytes())?.output_encoding())
}
