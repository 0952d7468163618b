//! Joins a bench to the others of its lease. All in system calls: a guest need not have `ip`.

use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use std::time::{Duration, Instant};
use std::{fs, io};

use crate::Tried;
use crate::identity::set_hosts;
use crate::protocol::{Card, Membership};

const PATIENCE: Duration = Duration::from_secs(60);

pub fn join(membership: &Membership) -> io::Result<()> {
    if let Some(card) = &membership.card {
        set_up(card).tried(|| "set up the lease's network card".into())?;
    }
    set_hosts("# this lease", membership.hosts.iter().map(|(address, names)| format!("{address} {}", names.join(" "))))
}

fn set_up(card: &Card) -> io::Result<()> {
    let name_if_ours = |entry: fs::DirEntry| {
        let is_ours = fs::read_to_string(entry.path().join("address")).ok()?.trim() == card.mac;
        is_ours.then(|| entry.file_name().to_string_lossy().into_owned())
    };
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if let Some(name) = fs::read_dir("/sys/class/net")?.flatten().find_map(name_if_ours) {
            match configure(&name, card.address) {
                // udev has just renamed it. If it does so later, the card keeps its address.
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                outcome => return outcome,
            }
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Err(io::Error::other("the lease's network card did not appear; the kernel needs ACPI PCI hotplug"))
}

fn configure(name: &str, address: Ipv4Addr) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let set = |what, ifr_ifru| {
        let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru };
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
        // SAFETY: each of these requests reads one `ifreq`, which lives through the call.
        match unsafe { libc::ioctl(socket.as_raw_fd(), what, &request) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    for (what, ip) in [(libc::SIOCSIFADDR, address), (libc::SIOCSIFNETMASK, Ipv4Addr::new(255, 255, 255, 0))] {
        let mut ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: [0; 14] };
        // After the port's two bytes.
        ifru_addr.sa_data[2..6].copy_from_slice(&ip.octets().map(|octet| octet as libc::c_char));
        set(what, libc::__c_anonymous_ifr_ifru { ifru_addr })?;
    }
    let ifru_flags = (libc::IFF_UP | libc::IFF_BROADCAST | libc::IFF_MULTICAST) as libc::c_short;
    set(libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags })
}
