//! What an `outbound` bench may reach: anything but the host itself, link-local addresses and
//! other leases' benches. Each bench sits alone behind a user-mode NAT, so none can reach another
//! unless it is given a link to it.
//!
//! One policy in two forms: nftables rules for a container, and a test of each frame of a VM.

use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result};
use etherparse::{EtherType, Ethernet2Slice, IpNumber, Ipv4Slice};

/// Where the NAT forwards to the host's resolver.
const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 0, 2, 3), 53);
const DHCP_SERVERS: [Ipv4Addr; 2] = [Ipv4Addr::BROADCAST, Ipv4Addr::new(10, 0, 2, 2)];

const FORBIDDEN: [(Ipv4Addr, u32); 5] = [
    (Ipv4Addr::UNSPECIFIED, 8),
    // The NAT's own addresses stand for the host's loopback.
    (Ipv4Addr::new(10, 0, 2, 0), 24),
    (Ipv4Addr::new(127, 0, 0, 0), 8),
    (Ipv4Addr::new(169, 254, 0, 0), 16),
    // Multicast and broadcast, which the host hears too.
    (Ipv4Addr::new(224, 0, 0, 0), 3),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    forbidden: Vec<(Ipv4Addr, u32)>,
    allowed: Vec<SocketAddrV4>,
}

impl Policy {
    /// For the addresses that the host has now.
    pub fn current(allowed: &[SocketAddrV4]) -> Result<Policy> {
        let interfaces = if_addrs::get_if_addrs().context("cannot list the host's addresses")?;
        let host = interfaces.iter().flat_map(|interface| match &interface.addr {
            if_addrs::IfAddr::V4(own) => [Some(own.ip), own.broadcast],
            if_addrs::IfAddr::V6(_) => [None, None],
        });
        Ok(Policy::new(host.flatten(), allowed))
    }

    fn new(host: impl Iterator<Item = Ipv4Addr>, allowed: &[SocketAddrV4]) -> Policy {
        let forbidden = FORBIDDEN.into_iter().chain(host.map(|ip| (ip, 32))).collect();
        Policy { forbidden, allowed: [&[RESOLVER], allowed].concat() }
    }

    /// Whether an Ethernet frame may leave a VM.
    pub fn passes(&self, frame: &[u8]) -> bool {
        let Ok(ethernet) = Ethernet2Slice::from_slice_without_fcs(frame) else { return false };
        let packet = match (ethernet.ether_type(), Ipv4Slice::from_slice(ethernet.payload_slice())) {
            (EtherType::ARP, _) => return true,
            (EtherType::IPV4, Ok(packet)) => packet,
            _ => return false,
        };
        let (header, to) = (packet.header(), packet.header().destination_addr());
        if !self.forbidden.iter().any(|&(net, bits)| (to.to_bits() ^ net.to_bits()) >> (32 - bits) == 0) {
            return true;
        }
        // Exceptions go by port, which a fragment could hide.
        let (&[_, _, high, low, ..], false) = (packet.payload().payload, header.is_fragmenting_payload()) else {
            return false;
        };
        let to = SocketAddrV4::new(to, u16::from_be_bytes([high, low]));
        match header.protocol() {
            IpNumber::UDP if to.port() == 67 && DHCP_SERVERS.contains(to.ip()) => true,
            IpNumber::UDP | IpNumber::TCP => self.allowed.contains(&to),
            _ => false,
        }
    }

    /// Replaces, in one step, the rules in a container's network namespace.
    pub fn nftables(&self) -> String {
        let mut rules = String::from("table inet fence\ndelete table inet fence\ntable inet fence {\nchain out {\n");
        rules.push_str(
            "type filter hook output priority 0\noif lo accept\noifname \"lease*\" accept\nmeta nfproto ipv6 reject\n",
        );
        for allowed in &self.allowed {
            _ = writeln!(
                rules,
                "ip daddr {} meta l4proto {{ tcp, udp }} th dport {} accept",
                allowed.ip(),
                allowed.port()
            );
        }
        for (net, bits) in &self.forbidden {
            _ = writeln!(rules, "ip daddr {net}/{bits} reject");
        }
        rules + "}\n}\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use etherparse::PacketBuilder;

    fn udp(to: &str) -> Vec<u8> {
        let to: SocketAddrV4 = to.parse().unwrap();
        let mut frame = Vec::new();
        PacketBuilder::ethernet2([2; 6], [4; 6])
            .ipv4([10, 0, 2, 15], to.ip().octets(), 64)
            .udp(1024, to.port())
            .write(&mut frame, b"x")
            .unwrap();
        frame
    }

    fn policy() -> Policy {
        Policy::new([Ipv4Addr::new(192, 0, 2, 1)].into_iter(), &["192.0.2.1:3142".parse().unwrap()])
    }

    #[test]
    fn the_host_and_link_local_addresses_are_out_of_reach() {
        for to in ["192.0.2.2:80", "10.0.2.3:53", "192.0.2.1:3142", "255.255.255.255:67", "10.0.3.1:22"] {
            assert!(policy().passes(&udp(to)), "{to}");
        }
        for to in [
            "192.0.2.1:80",
            "10.0.2.2:53",
            "10.0.2.3:80",
            "127.0.0.2:1",
            "169.254.7.7:80",
            "0.0.0.0:1",
            "255.255.255.255:53",
            "224.0.0.1:1",
        ] {
            assert!(!policy().passes(&udp(to)), "{to}");
        }
    }

    #[test]
    fn what_cannot_be_judged_is_dropped() {
        let mut fragment = udp("10.0.2.3:53");
        fragment[20] = 0x20;
        let mut ipv6 = Vec::new();
        PacketBuilder::ethernet2([2; 6], [4; 6]).ipv6([1; 16], [2; 16], 64).udp(1, 2).write(&mut ipv6, b"x").unwrap();
        for frame in [&fragment[..], &ipv6, &udp("192.0.2.2:80")[..20], &[]] {
            assert!(!policy().passes(frame));
        }
    }

    #[test]
    fn fuzz_fence() {
        let samples =
            ["192.0.2.0:80", "10.0.2.3:53", "192.0.2.1:3142", "255.255.255.255:67", "126.0.0.1:1", "169.255.0.1:1"];
        crate::fuzz::check(&samples.map(udp), |frame| {
            let passes = policy().passes(frame);
            // Read again by fixed offsets, as the NAT does.
            if passes && frame[12..14] != [8, 6] {
                assert_eq!(frame[12..14], [8, 0]);
                let port = frame.get(16 + 4 * usize::from(frame[14] & 15)..).and_then(|rest| rest.first_chunk());
                let port =
                    port.filter(|_| frame[20] & 0x3f == 0 && frame[21] == 0).map(|port| u16::from_be_bytes(*port));
                match frame[30..34] {
                    [10, 0, 2, 3] => assert_eq!(port, Some(53)),
                    [192, 0, 2, 1] => assert_eq!(port, Some(3142)),
                    [255, 255, 255, 255] | [10, 0, 2, 2] => assert_eq!(port, Some(67)),
                    [0 | 127 | 224..=255, ..] | [10, 0, 2, _] | [169, 254, ..] => panic!("it reaches the host"),
                    _ => {}
                }
            }
            passes
        });
    }
}
