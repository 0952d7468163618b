//! The network among a lease's VMs: a second card each, on a multicast group of the host's loopback.
//!
//! It needs no bridge and no root, works on a remote host, and goes on while the server is down.
//! The card is plugged in only for a lease of several benches, so no other guest waits for it at boot.

use std::net::Ipv4Addr;

use anyhow::Result;
use benchyard_agent::protocol::Card;
use serde_json::json;
use sha2::{Digest, Sha256};
use virt::domain::Domain;

use super::monitor;
use crate::ids::LeaseId;
use crate::provider::Group;

const ID: &str = "lease";

pub fn plug(domain: &Domain, lease: LeaseId, slot: usize) -> Result<Card> {
    let card = Card { mac: format!("52:54:00:18:00:{slot:02x}"), address: Group::address(slot) };
    if monitor::children(domain, "/machine/peripheral")?.iter().any(|device| device == ID) {
        return Ok(card);
    }
    // 38 bits of the lease's id, so that no two leases meet.
    let hash = Sha256::digest(lease.to_string());
    let port = 16_384 + u16::from_be_bytes([hash[3], hash[4]]) % 16_384;
    let group = format!("{}:{port}", Ipv4Addr::new(239, hash[0], hash[1], hash[2]));
    // Fails unless an earlier attempt was cut off half-way.
    _ = monitor::execute(domain, "netdev_del", json!({ "id": ID }));
    monitor::execute(
        domain,
        "netdev_add",
        json!({ "type": "socket", "id": ID, "mcast": group, "localaddr": "127.0.0.1" }),
    )?;
    let device =
        json!({ "driver": "virtio-net-pci", "id": ID, "netdev": ID, "mac": card.mac, "addr": "0x11", "romfile": "" });
    monitor::execute(domain, "device_add", device).map(|_| card)
}
