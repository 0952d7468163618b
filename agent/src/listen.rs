//! The ways in: a virtio-serial port in a VM; a socket, and a relay to it, in a container.

use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, thread};

use rustix::fs::{Mode, OFlags};

use crate::port::{self, Port};
use crate::{Agent, Tried, handshake};

const SOCKET_DIR: &str = "/run/benchyard";
const SOCKET: &str = "/run/benchyard/agent.sock";
const CONNECTED: &str = "/run/benchyard/connected";

pub async fn on_port() -> io::Result<()> {
    let path = loop {
        match port::find() {
            Some(path) => break path,
            None => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    };
    let port = rustix::fs::open(&path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
    let port = Arc::new(port.tried(|| format!("open {}", path.display()))?);
    let agent = Arc::new(Agent::default());
    loop {
        let watched = port.clone();
        tokio::task::spawn_blocking(move || port::await_host(&watched)).await??;
        // Registered anew each time, because tokio remembers a hang-up for good.
        let channel = Port(crate::watched(port.try_clone()?)?);
        let session = async {
            handshake::announce(&mut &channel).await?;
            agent.clone().serve(&channel, &channel).await
        };
        // A connection ends in an error whenever the server leaves in mid-frame. The next one starts clean.
        _ = session.await;
    }
}

pub async fn on_socket() -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(SOCKET_DIR)?;
    if Path::new(SOCKET).exists() {
        fs::remove_file(SOCKET)?;
    }
    let listener = tokio::net::UnixListener::bind(SOCKET).tried(|| format!("listen on {SOCKET}"))?;
    let agent = Arc::new(Agent::default());
    loop {
        let (from, to) = listener.accept().await?.0.into_split();
        tokio::spawn(agent.clone().serve(from, to));
    }
}

/// Joins standard input and output to the agent's socket, until either side leaves.
pub fn relay() -> io::Result<()> {
    let mut attempts = 0..1000;
    let socket = loop {
        match std::os::unix::net::UnixStream::connect(SOCKET) {
            Err(_) if attempts.next().is_some() => thread::sleep(Duration::from_millis(5)),
            connected => break connected.tried(|| "reach the agent".into())?,
        }
    };
    if !Path::new(CONNECTED).exists() {
        fs::write(CONNECTED, "")?;
    }
    let sending = socket.try_clone()?;
    thread::spawn(move || {
        // However the copy ends, the other direction must end with it.
        _ = pass(io::stdin(), &sending);
        sending.shutdown(std::net::Shutdown::Both)
    });
    pass(&socket, fs::File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?))
}

/// Not `io::copy`: its splice holds a pipe's lock while it waits for the socket.
fn pass(mut from: impl io::Read, mut to: impl io::Write) -> io::Result<()> {
    let mut chunk = vec![0; crate::frame::CHUNK];
    loop {
        match from.read(&mut chunk)? {
            0 => return Ok(()),
            read => to.write_all(&chunk[..read])?,
        }
    }
}

/// A container's first process: starts the agent, then becomes systemd or reaps orphans.
pub fn init(may_run_systemd: bool) -> io::Result<()> {
    let start_agent =
        || Command::new(std::env::current_exe()?).arg("socket").process_group(0).spawn().map(|child| child.id());
    let systemd =
        ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"].into_iter().find(|path| Path::new(path).exists());
    if let Some(systemd) = systemd.filter(|_| may_run_systemd) {
        // The agent's first facts must already show systemd.
        fs::create_dir_all("/run/systemd/system")?;
        start_agent()?;
        // The server connects once it has fenced the network; no service may start before that.
        while !Path::new(CONNECTED).exists() {
            thread::sleep(Duration::from_millis(10));
        }
        return Err(Command::new(systemd).exec());
    }
    extern "C" fn leave(_: libc::c_int) {
        // SAFETY: `_exit` may be called in a handler.
        unsafe { libc::_exit(0) }
    }
    // The kernel drops a signal to a first process that has no handler, and the engine would then wait.
    // SAFETY: see `leave`.
    unsafe { libc::signal(libc::SIGTERM, leave as *const () as libc::sighandler_t) };
    let mut agent = start_agent()?;
    loop {
        let ended = rustix::io::retry_on_intr(|| rustix::process::wait(rustix::process::WaitOptions::empty()))?;
        if ended.is_some_and(|(pid, _)| pid.as_raw_nonzero().get() as u32 == agent) {
            thread::sleep(Duration::from_millis(100));
            agent = start_agent()?;
        }
    }
}
