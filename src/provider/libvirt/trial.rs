//! Finds out what a host can do by trying it on a tiny VM.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use virt::domain::Domain;

use super::domain::{Boot, Disk, Format};
use super::gate::Gates;
use super::host::Host;
use super::{Inner, console_part, memory};
use crate::ids::{BenchId, SnapshotId};
use crate::lab::{Network, Size};
use crate::progress::Progress;
use crate::provider::{Holds, Machine, Origin, Outbound};

/// A boot sector that counts down from 100 million, then says `OK` on the serial port. Real KVM
/// needs a fraction of a second; one that only pretends, by interpreting, needs minutes.
const COUNTDOWN: [u8; 22] = [
    0x66, 0xb9, 0x00, 0xe1, 0xf5, 0x05, // mov ecx, 100000000
    0x66, 0x49, // dec ecx
    0x75, 0xfc, // jnz back
    0xba, 0xf8, 0x03, // mov dx, 0x3f8
    0xb0, b'O', 0xee, // out dx, 'O'
    0xb0, b'K', 0xee, // out dx, 'K'
    0xf4, 0xeb, 0xfd, // halt for good
];
const PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug)]
pub enum Trial {
    Kvm,
    Gate,
    Memory,
}

impl Trial {
    /// A pass is remembered for as long as `setup` stays the same, so that a restart is quick and
    /// a busy moment can't demote a host.
    pub(super) fn attempt(self, inner: &Inner, host: &Host, setup: &str) -> Result<()> {
        let (file, line) = (inner.context.folder.join("trials"), format!("{self:?} {setup}\n"));
        let passed = std::fs::read_to_string(&file).unwrap_or_default();
        if !passed.contains(&line) {
            self.run(inner, host)?;
            std::fs::write(file, passed + &line)?;
        }
        Ok(())
    }

    fn run(self, inner: &Inner, host: &Host) -> Result<()> {
        let (bench, clone, snapshot) = (BenchId::random(), BenchId::random(), SnapshotId::random().into());
        let mut sector = vec![0; 1 << 20];
        sector[..COUNTDOWN.len()].copy_from_slice(&COUNTDOWN);
        sector[510..512].copy_from_slice(&[0x55, 0xaa]);
        let disk = Disk { volume: format!("{bench}.img"), format: Format::Raw, size: sector.len() as u64 };
        let detail = serde_json::to_value(Boot { disks: vec![disk.clone()], ..Boot::default() })?;
        let machine = Machine {
            bench,
            hostname: String::new(),
            size: Size { cpus: 1, memory: 32 << 20, disk: 0 },
            network: Network::Outbound,
            origin: Origin { holds: Holds::Image, image_digest: String::new(), parts: Vec::new(), detail },
            becomes: None,
        };
        let soon = |check: &dyn Fn(&Domain) -> Result<()>| {
            let started = Instant::now();
            loop {
                match check(&inner.domain(bench)?.context("a trial guest crashed")?) {
                    Err(_) if started.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(50)),
                    outcome => return outcome,
                }
            }
        };
        let outcome =
            inner.pool()?.upload(&disk.volume, disk.size, &sector[..], &Progress::default()).and_then(
                |()| match self {
                    Trial::Kvm => {
                        inner.create(&machine, &Host { kvm: true, ..host.clone() })?;
                        soon(&|_| {
                            ensure!(
                                inner.pool()?.download(&console_part(bench))?.ends_with(b"OK"),
                                "a trial guest did not run within {PATIENCE:?}"
                            );
                            Ok(())
                        })
                    }
                    Trial::Gate => {
                        inner.create(&machine, &Host { outbound: Outbound::Fenced, ..host.clone() })?;
                        soon(&Gates::verify)
                    }
                    Trial::Memory => {
                        let (host, builder) = (
                            Host { freezes: Holds::Memory, ..host.clone() },
                            Machine { becomes: Some(snapshot), ..machine.clone() },
                        );
                        inner.create(&builder, &host)?;
                        inner.create(
                            &Machine { bench: clone, origin: inner.freeze(&builder, &host)?, ..machine.clone() },
                            &host,
                        )
                    }
                },
            );
        let parts =
            [format!("{snapshot}.qcow2"), memory::ram_part(snapshot), memory::state_part(snapshot), disk.volume];
        let removed = inner
            .destroy(clone)
            .and(inner.destroy(bench))
            .and_then(|()| parts.iter().try_for_each(|part| inner.remove(part)));
        // What is left here, the sweep finds.
        removed.unwrap_or_else(|error| tracing::warn!("cannot remove a trial VM: {error:#}"));
        outcome
    }
}
