//! A pod's first program. A ConfigMap holds a mebibyte, which the agent exceeds, and an image need
//! not have even a shell. So this joins the agent's pieces, and becomes it.
//!
//! Arguments: the file to write, then its pieces.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;

fn main() -> io::Result<()> {
    let mut paths = std::env::args_os().skip(1);
    let agent = paths.next().ok_or(io::ErrorKind::InvalidInput)?;
    let mut whole = File::options().write(true).create_new(true).mode(0o755).open(&agent)?;
    for piece in paths {
        io::copy(&mut File::open(piece)?, &mut whole)?;
    }
    drop(whole);
    Err(std::process::Command::new(agent).arg("init").exec())
}
