//! What a repository may ask of the server. `docs/settings.md` states them.

use crate::units::ByteSize;

/// `InRelease`, `Release`, `repomd.xml` and their signatures.
pub const TOP_FILE: ByteSize = ByteSize(8 << 20);
pub const INDEX: ByteSize = ByteSize(1 << 30);
pub const UNPACKED_INDEX: ByteSize = ByteSize(4 << 30);
/// One line of an APT index, or one tag or text of an RPM index.
pub const PIECE: ByteSize = ByteSize(1 << 20);
/// What unpacking may take; `xz -9` needs 65 MiB.
pub const WINDOW: ByteSize = ByteSize(128 << 20);
pub const PACKAGE: ByteSize = ByteSize(8 << 30);
pub const XML_DEPTH: usize = 16;
/// The entries that one reading of an index keeps.
pub const MATCHES: usize = 50_000;
/// The versions that one look starts runs for.
pub const NEW_VERSIONS: usize = 10;
