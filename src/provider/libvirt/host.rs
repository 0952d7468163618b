//! What a libvirt host can do, found by asking it and by trying.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use virt::domain::Domain;

use super::domain::{Boot, Disk, Format, LAYOUT};
use super::gate::Gates;
use super::{Inner, console_part};
use crate::ids::BenchId;
use crate::lab::{Network, Size};
use crate::progress::Progress;
use crate::provider::{Holds, Inspection, Machine, Origin, Outbound};
use crate::settings::{Accelerator, CloneFrom};

#[derive(Clone)]
pub struct Host {
    pub kvm: bool,
    pub machine: String,
    pub freezes: Holds,
    pub outbound: Outbound,
    /// Who must own a file that libvirt doesn't know QEMU to use.
    pub qemu_user: Option<(u32, u32)>,
    /// Trying takes seconds, so it is done once.
    trials: Trials,
}

/// Why not, where something was tried and failed.
#[derive(Clone, Default)]
struct Trials {
    no_kvm: Option<String>,
    no_gate: Option<String>,
}

/// What libvirt's capabilities say.
#[derive(Debug, PartialEq)]
struct Capabilities {
    offers_kvm: bool,
    machine: String,
    cpu: String,
    confinement: Option<String>,
    qemu_user: Option<(u32, u32)>,
}

impl Capabilities {
    fn parse(xml: &str) -> Result<Capabilities> {
        let document = roxmltree::Document::parse(xml)?;
        let all = |tag| document.descendants().filter(move |node| node.has_tag_name(tag));
        let text = |node: roxmltree::Node, tag| {
            Some(node.children().find(|child| child.has_tag_name(tag))?.text()?.to_owned())
        };
        let host_cpu = all("cpu").next().context("libvirt names no CPU")?;
        ensure!(text(host_cpu, "arch").as_deref() == Some("x86_64"), "VMs are supported on x86-64 hosts only");
        let arch = all("arch")
            .find(|arch| arch.attribute("name") == Some("x86_64"))
            .context("libvirt finds no QEMU for x86-64; install qemu-system-x86")?;
        let pc = arch
            .descendants()
            .find(|node| node.has_tag_name("machine") && node.text() == Some("pc"))
            .context("this QEMU has no machine type `pc`")?;
        let features =
            host_cpu.children().filter(|node| node.has_tag_name("feature")).filter_map(|node| node.attribute("name"));
        let dac = all("secmodel").find(|model| text(*model, "model").as_deref() == Some("dac"));
        Ok(Capabilities {
            offers_kvm: arch.children().any(|node| node.attribute("type") == Some("kvm")),
            machine: pc.attribute("canonical").unwrap_or("pc").into(),
            cpu: features.fold(text(host_cpu, "model").unwrap_or_default(), |cpu, feature| cpu + "+" + feature),
            confinement: all("secmodel")
                .filter_map(|model| text(model, "model"))
                .find(|model| model != "dac" && model != "none"),
            qemu_user: dac.and_then(|dac| {
                let label = text(dac, "baselabel")?;
                let (uid, gid) = label.split_once(':')?;
                Some((uid.parse().ok()?, gid.parse().ok()?))
            }),
        })
    }

    /// Why clones can't share a snapshot's memory, if so.
    fn bars_memory(&self, remote: bool) -> Option<String> {
        match &self.confinement {
            _ if remote => Some("the host is remote, and QEMU can be handed the saved state only locally".into()),
            Some(model) => Some(format!("{model} confines QEMU, and would deny it the shared memory file")),
            None => None,
        }
    }
}

impl Host {
    pub(super) fn inspect(inner: &Inner) -> Result<(Host, Inspection)> {
        let (connect, settings) = (inner.control.get()?, &inner.context.settings);
        let capabilities = Capabilities::parse(&connect.capabilities()?)?;
        let remote = reqwest::Url::parse(&inner.control.uri).is_ok_and(|uri| uri.host().is_some());
        let mut host = Host {
            kvm: false,
            machine: capabilities.machine.clone(),
            freezes: Holds::Files,
            outbound: Outbound::Cut,
            qemu_user: capabilities.qemu_user,
            trials: Trials::default(),
        };
        inner.pool()?;
        host.trials = match inner.host() {
            Ok(known) => known.trials.clone(),
            Err(_) => Trials::run(inner, &host, &capabilities, remote),
        };
        let (node, version) = (connect.node_info()?, |number: u32| {
            format!("{}.{}.{}", number / 1_000_000, number / 1000 % 1000, number % 1000)
        });
        let (libvirt, qemu) = (version(connect.lib_version()?), version(connect.hyp_version()?));
        let mut inspection = Inspection {
            capacity: inner.context.capacity(node.cpus, node.memory << 10),
            fingerprint: String::new(),
            findings: vec![format!("libvirt {libvirt} with QEMU {qemu} at {}", inner.control.uri)],
            notices: Vec::new(),
            no_network: None,
            unfenced: false,
        };
        match &host.trials.no_kvm {
            None => inspection.findings.push("VMs run under KVM".into()),
            Some(why) => inspection.notices.push(format!("VMs are emulated, which is many times slower: {why}")),
        }
        host.kvm = host.trials.no_kvm.is_none();
        match (settings.clone_from, capabilities.bars_memory(remote)) {
            (Some(CloneFrom::Disk), _) => {
                inspection.findings.push("clones boot from a snapshot's disk, as `clone_from` says".into())
            }
            (Some(CloneFrom::Memory), Some(why)) => bail!("`clone_from: memory` can't be had: {why}"),
            (None, Some(why)) => inspection
                .notices
                .push(format!("clones boot from a snapshot's disk, which is slower than resuming its memory: {why}")),
            (_, None) => {
                host.freezes = Holds::Memory;
                inspection
                    .findings
                    .push("clones resume a snapshot's memory and share its pages, which is the fastest way".into());
            }
        }
        host.outbound = match &host.trials.no_gate {
            None => Outbound::Fenced,
            Some(why) => inner.context.without_fence(why, &mut inspection),
        };
        let cpu = if host.kvm { crate::provider::short_hash(&capabilities.cpu) } else { "emulated".into() };
        let memory = if host.freezes == Holds::Memory {
            format!("qemu={qemu} libvirt={libvirt} {} cpu={cpu} layout={LAYOUT}", host.machine)
        } else {
            "disk".into()
        };
        inspection.fingerprint =
            format!("{memory} agent={} cut={}", benchyard_agent::protocol::VERSION, host.outbound == Outbound::Cut);
        Ok((host, inspection))
    }
}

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

impl Trials {
    fn run(inner: &Inner, host: &Host, capabilities: &Capabilities, remote: bool) -> Trials {
        let no_kvm = match inner.context.settings.accelerator {
            Some(Accelerator::Kvm) => None,
            Some(Accelerator::Emulation) => Some("the provider's `accelerator` setting says so".into()),
            None if !capabilities.offers_kvm => {
                Some("the host offers no KVM; check /dev/kvm, its rights, and nested virtualisation".into())
            }
            None => {
                let finished = |bench, _: &Domain| {
                    ensure!(
                        inner.pool()?.download(&console_part(bench))?.ends_with(b"OK"),
                        "a trial guest did not run within {PATIENCE:?}"
                    );
                    Ok(())
                };
                let failure = trial(inner, &Host { kvm: true, ..host.clone() }, finished).err();
                failure.map(|error| {
                    format!("KVM is offered but does not work ({error:#}); `accelerator: kvm` insists on it")
                })
            }
        };
        let no_gate = match &capabilities.confinement {
            _ if remote => Some("the host is remote".into()),
            Some(model) => {
                let failure = trial(inner, &Host { outbound: Outbound::Fenced, ..host.clone() }, |_, domain| {
                    Gates::verify(domain)
                })
                .err();
                failure.map(|error| format!("{model} confines QEMU ({error:#})"))
            }
            None => None,
        };
        Trials { no_kvm, no_gate }
    }
}

/// Starts a tiny VM and waits for `check` to pass.
fn trial(inner: &Inner, host: &Host, check: impl Fn(BenchId, &Domain) -> Result<()>) -> Result<()> {
    let bench = BenchId::random();
    let mut sector = vec![0; 1 << 20];
    sector[..COUNTDOWN.len()].copy_from_slice(&COUNTDOWN);
    sector[510..512].copy_from_slice(&[0x55, 0xaa]);
    let disk = Disk { volume: format!("{bench}.img"), format: Format::Raw, size: sector.len() as u64 };
    let run = || {
        inner.pool()?.upload(&disk.volume, disk.size, &sector[..], &Progress::default())?;
        let detail = serde_json::to_value(Boot { disks: vec![disk.clone()], ..Boot::default() })?;
        let origin = Origin { holds: Holds::Image, image_digest: String::new(), parts: Vec::new(), detail };
        let size = Size { cpus: 1, memory: 32 << 20, disk: 0 };
        inner.create(
            &Machine { bench, hostname: String::new(), size, network: Network::Outbound, origin, becomes: None },
            host,
        )?;
        let started = Instant::now();
        loop {
            match check(bench, &inner.domain(bench)?.context("a trial guest crashed")?) {
                Err(_) if started.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(50)),
                outcome => return outcome,
            }
        }
    };
    let outcome = run();
    // What is left here, the sweep finds.
    if let Err(error) = inner.destroy(bench).and_then(|()| inner.pool()?.delete(&disk.volume)) {
        tracing::warn!("cannot remove a trial VM: {error:#}");
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confined_qemu_is_never_given_the_memory_file() {
        let xml = "<capabilities><host><cpu><arch>x86_64</arch><model>EPYC</model><feature name='ht'/></cpu>
            <secmodel><model>apparmor</model></secmodel>
            <secmodel><model>dac</model><baselabel type='kvm'>+64055:+104</baselabel></secmodel></host>
            <guest><arch name='x86_64'><machine canonical='pc-i440fx-7.2'>pc</machine><domain type='kvm'/></arch></guest></capabilities>";
        let confined = Capabilities::parse(xml).unwrap();
        assert_eq!(
            (confined.offers_kvm, confined.qemu_user, &*confined.machine),
            (true, Some((64055, 104)), "pc-i440fx-7.2")
        );
        assert!(confined.bars_memory(false).unwrap().starts_with("apparmor confines"));
        assert_eq!(Capabilities::parse(&xml.replace("apparmor", "none")).unwrap().bars_memory(false), None);
    }
}
