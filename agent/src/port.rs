//! A VM's virtio-serial port.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::protocol::PORT;

/// By its name in sysfs, which needs no udev.
pub fn find() -> Option<PathBuf> {
    let mut ports = fs::read_dir("/sys/class/virtio-ports").ok()?.flatten();
    let port = ports.find(|port| fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == PORT))?;
    Some(Path::new("/dev").join(port.file_name())).filter(|path| path.exists())
}

/// A port with no host reads end-of-file at once, so this waits for an edge instead of spinning.
pub fn await_host(port: &OwnedFd) -> io::Result<()> {
    let edges = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(
        &edges,
        port,
        epoll::EventData::new_u64(0),
        epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET,
    )?;
    loop {
        let mut state = [PollFd::new(port, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut state, Some(&Timespec::default())))?;
        if !state[0].revents().contains(PollFlags::HUP) {
            return Ok(());
        }
        let mut events = Vec::with_capacity(1);
        rustix::io::retry_on_intr(|| epoll::wait(&edges, rustix::buffer::spare_capacity(&mut events), None))?;
    }
}

/// Not tokio's pipe: that takes a short read for an empty queue, but a port gives a page at a time.
pub struct Port(pub AsyncFd<OwnedFd>);

impl AsyncRead for &Port {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut readable = ready!(self.0.poll_read_ready(cx))?;
            let hung_up = readable.ready().is_read_closed();
            match readable.try_io(|port| Ok(rustix::io::read(port, to.initialize_unfilled())?)) {
                Ok(read) => return Poll::Ready(read.map(|read| to.advance(read))),
                // The host has left and come back, so this connection is over.
                Err(_) if hung_up => return Poll::Ready(Ok(())),
                Err(_) => {}
            }
        }
    }
}

impl AsyncWrite for &Port {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut writable = ready!(self.0.poll_write_ready(cx))?;
            let hung_up = writable.ready().is_write_closed();
            match writable.try_io(|port| Ok(rustix::io::write(port, bytes)?)) {
                Ok(written) => return Poll::Ready(written),
                Err(_) if hung_up => return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
                Err(_) => {}
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
