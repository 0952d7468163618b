//! Bytes to text.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// Invalid bytes become U+FFFD, because captured output holds anything.
pub(super) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding(bytes).decode_with_bom_removal(bytes).0
}

/// A file with its text edited, in the encoding that it had. `edit` takes and gives UTF-8.
pub fn edit_text(bytes: &[u8], mut edit: impl FnMut(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let encoding = encoding(bytes);
    if encoding == UTF_8 {
        return edit(bytes);
    }
    let text = encoding.decode_without_bom_handling(bytes).0;
    let edited = edit(text.as_bytes());
    if edited == text.as_bytes() {
        // The encoding is only a guess.
        return edit(bytes);
    }
    let edited = String::from_utf8_lossy(&edited);
    // encoding_rs writes no UTF-16.
    match encoding {
        _ if encoding == UTF_16BE => edited.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ if encoding == UTF_16LE => edited.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => encoding.encode(&edited).0.into_owned(),
    }
}

fn encoding(bytes: &[u8]) -> &'static Encoding {
    match bytes {
        _ if let Some((marked, _)) = Encoding::for_bom(bytes) => marked,
        [0, 1..=255, ..] => UTF_16BE,
        [1..=255, 0, ..] => UTF_16LE,
        _ => declared(bytes).unwrap_or(UTF_8),
    }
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
