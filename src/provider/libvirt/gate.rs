//! Fences a VM's network. QEMU sends each frame that the guest transmits to the server, which
//! hands back those that the policy passes.
//!
//! This needs neither root nor a helper process. While the server is down nothing leaves, but the
//! NAT's state is QEMU's, so connections carry on once it is back.

use std::collections::HashMap;
use std::fs::File;
use std::net::SocketAddrV4;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use parking_lot::{Mutex, RwLock};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio_util::task::AbortOnDropHandle;
use virt::domain::Domain;

use super::domain::NETDEV;
use super::monitor;
use crate::ids::BenchId;
use crate::provider::fence::Policy;
use crate::provider::{Context, remove_file};

/// From the guest to us, and from us to the NAT.
const SIDES: [&str; 2] = ["out", "in"];
const MAX_FRAME: usize = 128 << 10;

pub struct Gates {
    folder: PathBuf,
    allow: Vec<SocketAddrV4>,
    policy: Arc<RwLock<Option<Policy>>>,
    attended: Mutex<HashMap<BenchId, AbortOnDropHandle<std::io::Result<()>>>>,
}

fn redirector(id: &str, mut properties: serde_json::Value) -> serde_json::Value {
    for (key, value) in [("qom-type", "filter-redirector"), ("id", id), ("netdev", NETDEV), ("queue", "rx")] {
        properties[key] = value.into();
    }
    properties
}

/// QEMU's options for a VM that starts barred, so that no frame leaves before its gate stands.
pub fn barred() -> [(&'static str, String); 2] {
    [
        ("-chardev", "null,id=nowhere".into()),
        ("-object", format!("filter-redirector,id=bar,netdev={NETDEV},queue=rx,outdev=nowhere")),
    ]
}

impl Gates {
    pub fn new(context: &Context) -> Gates {
        Gates {
            folder: context.folder.join("parts"),
            allow: context.settings.allow.clone(),
            policy: Arc::default(),
            attended: Mutex::default(),
        }
    }

    /// Follows changes to the host's addresses.
    pub fn renew_policy(&self) -> Result<()> {
        *self.policy.write() = Some(Policy::current(&self.allow)?);
        Ok(())
    }

    /// Through a descriptor, because a socket's path is limited to 107 bytes.
    fn at<T>(&self, bench: BenchId, side: &str, open: impl FnOnce(String) -> std::io::Result<T>) -> std::io::Result<T> {
        let folder = File::open(&self.folder)?;
        open(format!("/proc/self/fd/{}/{bench}.{side}", folder.as_raw_fd()))
    }

    /// QEMU listens, on sockets that we bind in our private folder, so any later server can attend.
    pub fn install(&self, bench: BenchId, paused: &Domain) -> Result<()> {
        for side in SIDES {
            monitor::pass(paused, side, self.at(bench, side, UnixListener::bind)?)?;
            let socket = json!({ "addr": { "type": "fd", "data": { "str": side } }, "server": true, "wait": false });
            monitor::execute(
                paused,
                "chardev-add",
                json!({ "id": format!("gate-{side}"), "backend": { "type": "socket", "data": socket } }),
            )?;
        }
        self.open(bench, paused)
    }

    /// Whether QEMU took our connections; a confined one may not be allowed to.
    pub fn verify(domain: &Domain) -> Result<()> {
        let devices = monitor::execute(domain, "query-chardev", json!({}))?;
        let connected = |device: &&serde_json::Value| {
            device["label"].as_str().is_some_and(|label| label.starts_with("gate-"))
                && device["filename"].as_str().is_some_and(|name| !name.starts_with("disconnected"))
        };
        ensure!(
            devices.as_array().context("no devices")?.iter().filter(connected).count() == SIDES.len(),
            "QEMU did not accept the server's sockets"
        );
        Ok(())
    }

    pub fn needs_attendant(&self, bench: BenchId) -> bool {
        self.attended.lock().get(&bench).is_none_or(|task| task.is_finished())
            && self.folder.join(format!("{bench}.in")).exists()
    }

    /// Takes over a gate whose attendant has left. QEMU's filter never reads from a second one, so
    /// it is replaced, behind a bar that drops everything.
    pub fn take_over(&self, bench: BenchId, domain: &Domain) -> Result<()> {
        let objects = monitor::children(domain, "/objects")?;
        let has = |id: &str| objects.iter().any(|object| object == id);
        if !has("bar") {
            monitor::execute(domain, "object-add", redirector("bar", json!({ "outdev": "nowhere" })))?;
        }
        if has("gate") {
            monitor::execute(domain, "object-del", json!({ "id": "gate" }))?;
        }
        self.open(bench, domain)
    }

    /// Puts the filter in, starts passing frames, and lifts the bar.
    fn open(&self, bench: BenchId, domain: &Domain) -> Result<()> {
        monitor::execute(
            domain,
            "object-add",
            redirector("gate", json!({ "outdev": "gate-out", "indev": "gate-in" })),
        )?;
        self.renew_policy()?;
        let [from, to] = SIDES.map(|side| {
            let socket = self.at(bench, side, UnixStream::connect)?;
            socket.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(socket)
        });
        let attendant = AbortOnDropHandle::new(tokio::spawn(filter(from?, to?, self.policy.clone())));
        monitor::execute(domain, "object-del", json!({ "id": "bar" }))?;
        self.attended.lock().insert(bench, attendant);
        Ok(())
    }

    pub fn remove(&self, bench: BenchId) -> Result<()> {
        self.attended.lock().remove(&bench);
        Ok(SIDES.iter().try_for_each(|side| remove_file(&self.folder.join(format!("{bench}.{side}"))))?)
    }
}

/// QEMU blocks while it writes a frame, so reading never waits for writing: like any router, the
/// gate drops what it has no room for.
async fn filter(
    from: tokio::net::UnixStream,
    to: tokio::net::UnixStream,
    policy: Arc<RwLock<Option<Policy>>>,
) -> std::io::Result<()> {
    let (mut from, mut to) = (BufReader::new(from), BufWriter::new(to));
    let (queue, mut queued) = tokio::sync::mpsc::channel::<Vec<u8>>(1024);
    let judge = async {
        loop {
            let length = from.read_u32().await? as usize;
            if length > MAX_FRAME {
                return Err(std::io::ErrorKind::InvalidData.into());
            }
            let mut frame = vec![0; length];
            from.read_exact(&mut frame).await?;
            if policy.read().as_ref().is_some_and(|policy| policy.passes(&frame)) {
                _ = queue.try_send(frame);
            }
        }
    };
    let forward = async {
        while let Some(frame) = queued.recv().await {
            to.write_u32(frame.len() as u32).await?;
            to.write_all(&frame).await?;
            if queued.is_empty() {
                to.flush().await?;
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = judge => ended,
        ended = forward => ended,
    }
}
