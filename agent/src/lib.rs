//! The static program inside each bench, and the protocol that the server speaks to it.
//!
//! It knows primitives only (facts, processes, files, sockets, identity), so that snapshots
//! outlive server upgrades. It outlives its connection, as do the processes that it started.

mod accounts;
pub mod files;
pub mod frame;
#[cfg(test)]
#[path = "../../tests/shared/fuzz.rs"]
mod fuzz;
pub mod handshake;
mod identity;
mod listen;
pub mod mask;
mod peers;
mod port;
mod process;
pub mod protocol;
mod root;
mod serve;
mod sftp;
mod spool;

use std::io;
use std::os::fd::OwnedFd;
use std::process::ExitCode;

use tokio::io::unix::AsyncFd;

pub use serve::Agent;

pub fn main() -> ExitCode {
    // Commands inherit these, and a shell that starts us in the background leaves signals ignored.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
        // SAFETY: the default disposition runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("port") => block_on(listen::on_port()),
        Some("socket") => block_on(listen::on_socket()),
        Some("sftp") => block_on(sftp::serve()),
        Some("relay") => listen::relay(),
        Some("init") => listen::init(false),
        Some("init-systemd") => listen::init(true),
        Some("replace-root") => root::replace(),
        _ => Err(io::Error::other("the Benchyard server starts this program; it has no other use")),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("benchyard agent: {error}");
            ExitCode::FAILURE
        }
    }
}

fn block_on(main: impl Future<Output = io::Result<()>>) -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(main)
}

fn watched(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

/// Puts what was tried in front of why it failed.
trait Tried<T> {
    fn tried(self, what: impl FnOnce() -> String) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Tried<T> for Result<T, E> {
    fn tried(self, what: impl FnOnce() -> String) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {}: {error}", what()))
        })
    }
}
