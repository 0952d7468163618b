//! What the server may ask. Each request has a stream of its own and gets one [`Reply`].

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Raised when an older agent can no longer serve; snapshots that hold one are then rebuilt.
pub const VERSION: u32 = 2;

/// The name of a VM's virtio-serial port. Short, because libvirt makes a socket's path of it.
pub const PORT: &str = "benchyard";

/// A file that lasts until the next boot: while it is missing, the bench has booted anew.
pub const SET_UP: &str = "/run/benchyard/set-up";

/// Where a container has the agent.
pub const IN_CONTAINER: &str = "/.benchyard/agent";

/// How much unacknowledged output a process may have before it is made to wait.
pub const SPOOL_BYTES: usize = 16 << 20;
/// As the offset of input: after all that was sent before.
pub const APPEND: u64 = u64::MAX;
/// Of a body that the agent holds whole: a file that is put, or input.
pub const MAX_BODY: usize = 64 << 20;
/// The files in one listing.
pub const MAX_LISTED: usize = 50_000;

pub const MAX_STREAMS: usize = 512;

pub fn mux_config() -> yamux::Config {
    let mut config = yamux::Config::default();
    config
        .set_max_num_streams(MAX_STREAMS)
        .set_max_connection_receive_window(Some(MAX_STREAMS * yamux::DEFAULT_CREDIT as usize + (16 << 20)))
        .set_split_send_size(64 << 10);
    config
}

pub type Reply<T> = Result<T, String>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Ping,
    /// Replies with [`Facts`].
    Facts,
    /// Also writes [`SET_UP`].
    Renew(Identity),
    Join(Membership),
    /// Starts a process, unless one has this id.
    Start {
        id: String,
        spec: Box<Spec>,
    },
    /// Starts the process if `spec` is given and the id is new, replies, then sends its output
    /// frames from `offset`. The server acknowledges offsets as big-endian `u64`s.
    Attach {
        id: String,
        spec: Option<Box<Spec>>,
        offset: u64,
    },
    /// As `Attach` with a new id, but the process is stopped once this stream or the connection ends.
    Hold {
        id: String,
        spec: Box<Spec>,
    },
    /// Sends the process's group the signal of this name, such as `TERM`.
    Signal {
        id: String,
        name: String,
    },
    /// A body follows: the bytes of standard input from `offset`. Repeats are dropped.
    Input {
        id: String,
        offset: u64,
        end: bool,
    },
    Resize {
        id: String,
        size: Window,
    },
    /// Replies with the [`Status`] of the process with this id, if there is one that has not ended.
    Status {
        id: String,
    },
    /// Ends the process's group and drops its output.
    Stop {
        id: String,
    },
    /// A body follows. Replies whether anything changed.
    PutFile {
        path: String,
        access: Access,
    },
    /// Replies whether anything changed.
    PutDirectory {
        path: String,
        access: Access,
    },
    /// Replies whether the path exists.
    Exists {
        path: String,
    },
    /// Replies, then sends the file as a body.
    Read {
        path: String,
    },
    /// Replies with the [`Entry`] of each file that matches.
    List {
        root: String,
        globs: Vec<String>,
    },
    /// A tar body follows. With `single`, it holds one tree of that name, which goes where
    /// `cp -r` would put it; without, its entries go inside `path`.
    Unpack {
        path: String,
        single: Option<String>,
    },
    /// Replies, then sends a tar body that holds `path` under its last component.
    Pack {
        path: String,
    },
    /// Replies, then joins the stream to a TCP port on the bench's loopback.
    Connect {
        port: u16,
    },
    /// Writes all cached data to disk.
    Sync,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Facts {
    pub os_release: String,
    pub arch: String,
    pub kernel: String,
    pub hostname: String,
    pub systemd: bool,
}

/// What makes a clone itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    pub hostname: String,
    pub machine_id: String,
    pub host_keys: Vec<HostKey>,
    /// Absent for a container, whose kernel is the host's.
    pub kernel: Option<KernelIdentity>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HostKey {
    /// As in `ssh_host_KIND_key`.
    pub kind: String,
    pub private: String,
    pub public: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct KernelIdentity {
    pub since_epoch: Duration,
    pub entropy: [u8; 32],
}

/// A bench's place among those of its lease.
#[derive(Debug, Serialize, Deserialize)]
pub struct Membership {
    /// Each bench's address and names.
    pub hosts: Vec<(IpAddr, Vec<String>)>,
    pub card: Option<Card>,
}

/// A network card that is being plugged in, and its address in a network of 256.
#[derive(Debug, Serialize, Deserialize)]
pub struct Card {
    pub mac: String,
    pub address: Ipv4Addr,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spec {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Default: the user's home.
    pub cwd: Option<String>,
    /// Default: root.
    pub user: Option<String>,
    pub timeout: Option<Duration>,
    /// Texts to hide in the output.
    pub mask: Vec<String>,
    pub io: Io,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Io {
    /// Output is spooled; input is empty.
    #[default]
    Output,
    Pipes,
    Terminal(Window),
    /// Output is appended to this file, and the process is started again whenever it ends.
    Supervised {
        log: String,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Status {
    /// `None` while a supervised process waits to be started again.
    pub up_for: Option<Duration>,
}

/// The content of a process's last frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell reports it: 128 plus the signal for a killed process.
    pub status: u8,
    pub timed_out: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Access {
    pub owner: Option<String>,
    pub group: Option<String>,
    pub mode: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Relative to the root that was listed.
    pub path: String,
    /// Indexes of the globs that match.
    pub globs: Vec<usize>,
    pub size: u64,
    /// Differs after any write to the file.
    pub stamp: String,
    /// A link whose target is not below the root.
    pub leads_out: bool,
}
