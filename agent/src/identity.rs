//! Makes a clone differ from its snapshot. All in system calls: a user is waiting, and an
//! emulated guest takes tens of milliseconds to start any program.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::{fs, io};

use rustix::process::{Pid, Signal, kill_process};

use crate::Tried;
use crate::files::{Rights, put_file};
use crate::protocol::{Facts, HostKey, Identity, KernelIdentity, SET_UP};

pub fn facts() -> Facts {
    let uname = rustix::system::uname();
    Facts {
        os_release: fs::read_to_string("/etc/os-release").unwrap_or_default(),
        arch: uname.machine().to_string_lossy().into(),
        kernel: uname.release().to_string_lossy().into(),
        hostname: uname.nodename().to_string_lossy().into(),
        systemd: Path::new("/run/systemd/system").is_dir(),
    }
}

pub fn renew(identity: &Identity) -> io::Result<()> {
    // A container's engine names it.
    if let Some(kernel) = &identity.kernel {
        reseed(kernel).tried(|| "reseed the kernel's random numbers".into())?;
        let now = rustix::time::Timespec::try_from(kernel.since_epoch).map_err(io::Error::other)?;
        rustix::time::clock_settime(rustix::time::ClockId::Realtime, now).tried(|| "set the clock".into())?;
        rename(&identity.hostname)?;
    }
    write(SET_UP, "")?;
    set_machine_id(&identity.machine_id)?;
    replace_host_keys(&identity.host_keys).tried(|| "replace the SSH host keys".into())
}

fn write(path: impl AsRef<Path>, text: &str) -> io::Result<()> {
    put_file(path.as_ref(), text.as_bytes(), &Rights::default()).map(drop)
}

/// Writing to `/dev/urandom` is not enough: the generator must be told to use the new pool now.
fn reseed(kernel: &KernelIdentity) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        bytes: libc::c_int,
        entropy: [u8; 32],
    }
    let info = PoolInfo { bits: 256, bytes: 32, entropy: kernel.entropy };
    let device = fs::File::open("/dev/urandom")?;
    // SAFETY: `info` has the layout of `rand_pool_info` and lives through the call.
    let failed = unsafe {
        libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &info) < 0
            || libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn rename(hostname: &str) -> io::Result<()> {
    rustix::system::sethostname(hostname.as_bytes()).tried(|| "set the host name".into())?;
    write("/etc/hostname", &format!("{hostname}\n"))?;
    set_hosts("# this bench", [format!("127.0.1.1 {hostname}")])
}

/// Replaces the lines of `/etc/hosts` that end in `mark`.
pub fn set_hosts(mark: &str, lines: impl IntoIterator<Item = String>) -> io::Result<()> {
    let hosts = fs::read_to_string("/etc/hosts").unwrap_or_else(|_| "127.0.0.1 localhost\n".into());
    let others = hosts.lines().filter(|line| !line.ends_with(mark)).map(|line| format!("{line}\n"));
    write("/etc/hosts", &others.chain(lines.into_iter().map(|line| format!("{line} {mark}\n"))).collect::<String>())
}

fn set_machine_id(id: &str) -> io::Result<()> {
    let old = fs::read_to_string("/etc/machine-id").unwrap_or_default();
    write("/etc/machine-id", &format!("{id}\n"))?;
    let dbus = Path::new("/var/lib/dbus/machine-id");
    if dbus.exists() {
        write(dbus, &format!("{id}\n"))?;
    }
    // A running journald goes on writing under the old id, while journalctl looks under the new.
    let journal = Path::new("/var/log/journal");
    if !old.trim().is_empty() && journal.join(old.trim()).is_dir() && !journal.join(id).exists() {
        std::os::unix::fs::symlink(old.trim(), journal.join(id))?;
    }
    Ok(())
}

fn replace_host_keys(keys: &[HostKey]) -> io::Result<()> {
    let Ok(entries) = fs::read_dir("/etc/ssh") else { return Ok(()) };
    for entry in entries {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"ssh_host_") {
            fs::remove_file(entry.path())?;
        }
    }
    for key in keys {
        let path = format!("/etc/ssh/ssh_host_{}_key", key.kind);
        put_file(path.as_ref(), key.private.as_bytes(), &Rights::mode(0o600))?;
        write(format!("{path}.pub"), &format!("{}\n", key.public))?;
    }
    // Before OpenSSH 9.8, which brought this program, each connection reads the keys afresh.
    let caches_keys = ["/usr/lib/openssh", "/usr/libexec/openssh", "/usr/lib/ssh"]
        .iter()
        .any(|dir| Path::new(dir).join("sshd-session").exists());
    if caches_keys
        && let Ok(pid) = fs::read_to_string("/run/sshd.pid")
        && fs::read_to_string(format!("/proc/{}/comm", pid.trim())).is_ok_and(|name| name.trim() == "sshd")
        && let Some(pid) = pid.trim().parse().ok().and_then(Pid::from_raw)
    {
        kill_process(pid, Signal::HUP)?;
    }
    Ok(())
}
