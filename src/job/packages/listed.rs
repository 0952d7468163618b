//! What a repository says of its files. All of it is somebody else's text.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use aws_lc_rs::digest::{self, Algorithm};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    /// As RPM's metadata spells it.
    pub kind: &'static str,
    pub algorithm: &'static Algorithm,
    pub hex: String,
}

static ALGORITHMS: [(&str, &Algorithm); 6] = [
    ("sha256", &digest::SHA256),
    ("sha512", &digest::SHA512),
    ("sha384", &digest::SHA384),
    ("sha224", &digest::SHA224),
    ("sha1", &digest::SHA1_FOR_LEGACY_USE_ONLY),
    ("sha", &digest::SHA1_FOR_LEGACY_USE_ONLY),
];

impl Checksum {
    pub fn parse(kind: &str, hex: &str) -> Result<Checksum> {
        let Some(&(kind, algorithm)) = ALGORITHMS.iter().find(|(known, _)| known.eq_ignore_ascii_case(kind)) else {
            bail!("{:?} is no kind of checksum that Benchyard accepts; publish with SHA-256", brief(kind));
        };
        let is_whole = hex::decode(hex).is_ok_and(|bytes| bytes.len() == algorithm.output_len());
        ensure!(is_whole, "{:?} is not a {kind} checksum", brief(hex));
        Ok(Checksum { kind, algorithm, hex: hex.to_ascii_lowercase() })
    }
}

pub struct Hasher(digest::Context);

impl Hasher {
    /// Of the same kind as `like`, or SHA-256.
    pub fn new(like: Option<&Checksum>) -> Hasher {
        Hasher(digest::Context::new(like.map_or(&digest::SHA256, |checksum| checksum.algorithm)))
    }

    pub fn finish(self) -> String {
        hex::encode(self.0.finish())
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// Below the repository's URL.
    pub path: String,
    pub checksum: Checksum,
    pub size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub arch: String,
    pub file: Listed,
}

impl Package {
    /// The version reaches commands, variables and mails.
    pub fn checked(self) -> Result<Package> {
        let is_plain = |text: &str| {
            text.len() <= 200
                && text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || ".+~^:_-".contains(c))
        };
        ensure!(is_plain(&self.version), "{:?} is not a version", brief(&self.version));
        ensure!(is_plain(&self.arch), "{:?} is not an architecture", brief(&self.arch));
        ensure!((1..=1000).contains(&self.file.path.len()), "its file has no name, or one of over 1,000 bytes");
        Ok(self)
    }
}

/// The start of a text, for a message.
pub fn brief(text: &str) -> String {
    text.chars().take(140).collect()
}
