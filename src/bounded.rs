//! Reads what others have written whole, but never more of it than a limit.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::units::ByteSize;

/// A device or a pipe has no size to ask for.
pub fn file(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if std::fs::File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(io::Error::other(format!("it is larger than {}", ByteSize(limit as u64))));
    }
    Ok(bytes)
}

pub async fn answer(mut answer: reqwest::Response, limit: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = answer.chunk().await? {
        ensure!(body.len() + chunk.len() <= limit, "the answer is over {} MiB", limit >> 20);
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
