//! The agent's virtio-serial port as an asynchronous stream.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use benchyard_agent::protocol::PORT;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use virt::connect::Connect;
use virt::stream::Stream;
use virt::sys;

use super::connection::plainly;
use crate::guest::Channel;

const PIECE: usize = 64 << 10;
/// Far more than flow control lets an honest agent send ahead.
const MAX_QUEUED: usize = 4096;
const WOULD_BLOCK: c_int = -2;

/// Emptied to tell the reader that the stream has ended.
type Inbox = Mutex<Option<mpsc::Sender<Bytes>>>;

pub fn open(connect: Connect, domain: &str) -> Result<Channel> {
    let stream = Stream::new(&connect, sys::VIR_STREAM_NONBLOCK)?;
    // By force, because libvirt may not yet have noticed that a killed server is gone.
    let opened = connect
        .lookup_domain_by_name(domain)
        .and_then(|domain| domain.open_channel(Some(PORT), &stream, sys::VIR_DOMAIN_CHANNEL_FORCE));
    opened.map_err(plainly).context("cannot open the channel to the agent")?;

    let (inbox, mut received) = mpsc::channel(MAX_QUEUED);
    let inbox = std::sync::Arc::new(Inbox::new(Some(inbox)));
    let events = sys::VIR_STREAM_EVENT_READABLE | sys::VIR_STREAM_EVENT_ERROR | sys::VIR_STREAM_EVENT_HANGUP;
    // Not the crate's wrapper, which frees the closure while libvirt may still be calling it.
    let opaque = std::sync::Arc::into_raw(inbox.clone()).cast_mut().cast();
    // SAFETY: the stream is live, and `opaque` stays valid until libvirt calls `release`.
    let added = unsafe {
        sys::virStreamEventAddCallback(stream.as_ptr(), events as c_int, Some(on_event), opaque, Some(release))
    };
    ensure!(added == 0, "cannot watch the channel to the agent: {}", virt::error::Error::last_error().message());

    let (to, mut outbox) = tokio::io::duplex(4 * PIECE);
    tokio::spawn(async move {
        loop {
            let mut piece = Vec::with_capacity(PIECE);
            match tokio::time::timeout(Duration::from_secs(1), outbox.read_buf(&mut piece)).await {
                // A stream hears nothing of its daemon's death.
                Err(_) if connect.is_alive().unwrap_or(false) => continue,
                Ok(Ok(1..)) => {}
                _ => break,
            }
            let stream = stream.clone();
            if !matches!(tokio::task::spawn_blocking(move || send_all(&stream, &piece)).await, Ok(Ok(()))) {
                break;
            }
        }
        inbox.lock().take();
        tokio::task::spawn_blocking(move || {
            // Either fails only on a stream that has ended already.
            _ = (stream.event_remove_callback(), stream.abort());
            // Here, because closing waits for a host that hangs.
            drop(connect);
        });
    });
    let pieces =
        futures_util::stream::poll_fn(move |cx| received.poll_recv(cx).map(|piece| piece.map(std::io::Result::Ok)));
    Ok(Channel { from: Box::new(tokio_util::io::StreamReader::new(pieces)), to: Box::new(to) })
}

pub fn send_all(stream: &Stream, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        // The remote driver blocks instead of answering that it would.
        let sent = usize::try_from(stream.send(bytes).map_err(plainly)?).context("libvirt took no data")?;
        bytes = &bytes[sent..];
    }
    Ok(())
}

unsafe extern "C" fn on_event(stream: sys::virStreamPtr, events: c_int, opaque: *mut c_void) {
    // SAFETY: `opaque` is the `Arc` from `open`, which `release` has not yet dropped.
    let mut inbox = unsafe { &*opaque.cast::<Inbox>() }.lock();
    let mut piece = [0u8; PIECE];
    loop {
        // SAFETY: libvirt keeps the stream alive during a callback, and `piece` has this length.
        let read = unsafe { sys::virStreamRecv(stream, piece.as_mut_ptr().cast(), PIECE) };
        let delivered =
            |inbox: &mpsc::Sender<_>| inbox.try_send(Bytes::copy_from_slice(&piece[..read as usize])).is_ok();
        match read {
            WOULD_BLOCK if events == sys::VIR_STREAM_EVENT_READABLE as c_int => return,
            1.. if inbox.as_ref().is_some_and(delivered) => {}
            _ => break,
        }
    }
    *inbox = None;
    // SAFETY: as above. An ended stream would otherwise stay readable, and spin the event loop.
    unsafe { sys::virStreamEventUpdateCallback(stream, 0) };
}

unsafe extern "C" fn release(opaque: *mut c_void) {
    // SAFETY: libvirt calls this once, after the last event.
    drop(unsafe { std::sync::Arc::from_raw(opaque.cast::<Inbox>()) });
}
