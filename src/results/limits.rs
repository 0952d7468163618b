//! Bounds on what one file can make the server hold.

/// The largest file that [`parse`](super::parse) accepts.
pub const MAX_FILE_BYTES: u64 = 256 << 20;

// Past these, the file is refused.
pub(super) const MAX_TESTS: usize = 1_000_000;
pub(super) const MAX_DEPTH: usize = 128;
pub(super) const MAX_ATTRIBUTES: usize = 256;

// Past these, text is cut. A suite's name is copied into each of its tests, so it gets the least.
pub(super) const MAX_SUITE_BYTES: usize = 256;
pub(super) const MAX_NAME_BYTES: usize = 1024;
pub(super) const MAX_MESSAGE_BYTES: usize = 2048;
pub(super) const MAX_DETAILS_BYTES: usize = 64 << 10;

// Past these, attachments are left out.
pub(super) const MAX_ATTACHMENTS: usize = 256;
pub(super) const MAX_PATH_BYTES: usize = 4096;
