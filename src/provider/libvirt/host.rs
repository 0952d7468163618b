//! What a libvirt host can do, found by asking it and by trying.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context as _, Result, bail, ensure};

use super::Inner;
use super::domain::LAYOUT;
use super::trial::Trial;
use crate::provider::{Holds, Inspection, Outbound, short_hash};
use crate::settings::{Accelerator, CloneFrom};

#[derive(Clone)]
pub struct Host {
    pub kvm: bool,
    /// Naming it saves libvirt from probing every QEMU that it has.
    pub emulator: String,
    pub machine: String,
    pub freezes: Holds,
    pub outbound: Outbound,
    /// Who must own a file that libvirt doesn't know QEMU to use.
    pub qemu_user: Option<(u32, u32)>,
}

/// What libvirt's capabilities say.
#[derive(Debug, PartialEq)]
struct Capabilities {
    offers_kvm: bool,
    emulator: String,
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
            emulator: text(arch, "emulator").context("libvirt names no QEMU")?,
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

/// Whether the local `/dev/kvm` is its owner's alone, and QEMU is somebody else.
fn kvm_shuts_out(qemu_user: Option<(u32, u32)>) -> bool {
    let Ok(kvm) = std::fs::metadata("/dev/kvm") else { return false };
    kvm.mode() & 0o066 == 0 && qemu_user.is_some_and(|(uid, _)| uid != 0 && uid != kvm.uid())
}

impl Host {
    pub(super) fn inspect(inner: &Inner) -> Result<(Host, Inspection)> {
        let (connect, settings) = (inner.control.get()?, &inner.context.settings);
        let capabilities = Capabilities::parse(&connect.capabilities()?)?;
        let uri = reqwest::Url::parse(&inner.control.uri)?;
        let remote = uri.host().is_some();
        inner.pool()?;
        let version = |number: u32| format!("{}.{}.{}", number / 1_000_000, number / 1000 % 1000, number % 1000);
        let (node, libvirt, qemu) =
            (connect.node_info()?, version(connect.lib_version()?), version(connect.hyp_version()?));
        let mut found = Inspection {
            capacity: inner.context.capacity(node.cpus, node.memory << 10),
            findings: vec![format!("libvirt {libvirt} with QEMU {qemu} at {uri}")],
            ..Inspection::default()
        };
        let mut host = Host {
            kvm: false,
            emulator: capabilities.emulator.clone(),
            machine: capabilities.machine.clone(),
            freezes: Holds::Files,
            outbound: Outbound::Cut,
            qemu_user: capabilities.qemu_user,
        };
        let setup = short_hash(format!("{uri} {libvirt} {qemu} {capabilities:?}"));
        let fails =
            |trial: Trial, host: &Host| trial.attempt(inner, host, &setup).err().map(|error| format!("{error:#}"));

        let no_kvm = match settings.accelerator {
            Some(Accelerator::Kvm) => None,
            Some(Accelerator::Emulation) => Some("the provider's `accelerator` setting says so".into()),
            None if !remote && uri.path() == "/system" && kvm_shuts_out(capabilities.qemu_user) => Some(
                "QEMU's user can't open /dev/kvm, which also makes libvirt probe for seconds at each start; \
                 `chgrp kvm /dev/kvm; chmod 660 /dev/kvm` mends that"
                    .into(),
            ),
            None if !capabilities.offers_kvm => {
                Some("the host offers no KVM; check /dev/kvm, its rights, and nested virtualisation".into())
            }
            None => fails(Trial::Kvm, &host)
                .map(|why| format!("KVM is offered but does not work ({why}); `accelerator: kvm` insists on it")),
        };
        host.kvm = no_kvm.is_none();
        match no_kvm {
            None => found.findings.push("VMs run under KVM".into()),
            Some(why) => found.notices.push(format!("VMs are emulated, which is many times slower: {why}")),
        }

        let no_memory = match (settings.clone_from, capabilities.bars_memory(remote)) {
            (Some(CloneFrom::Disk), _) => Some("the provider's `clone_from` setting says so".into()),
            (Some(CloneFrom::Memory), Some(why)) => bail!("`clone_from: memory` can't be had: {why}"),
            (None, None) => fails(Trial::Memory, &host).map(|why| format!("a trial failed: {why}")),
            (_, barred) => barred,
        };
        host.freezes = if no_memory.is_none() { Holds::Memory } else { Holds::Files };
        match no_memory {
            None => found
                .findings
                .push("clones resume a snapshot's memory and share its pages, which is the fastest way".into()),
            Some(why) => found
                .notices
                .push(format!("clones boot from a snapshot's disk, which is slower than resuming its memory: {why}")),
        }

        let no_gate = if remote { Some("the host is remote".into()) } else { fails(Trial::Gate, &host) };
        host.outbound = no_gate.map_or(Outbound::Fenced, |why| inner.context.without_fence(&why, &mut found));

        let cpu = if host.kvm { short_hash(&capabilities.cpu) } else { "emulated".into() };
        let frozen = match host.freezes {
            Holds::Memory => format!("qemu={qemu} libvirt={libvirt} {} cpu={cpu} layout={LAYOUT}", host.machine),
            Holds::Files | Holds::Image => "disk".into(),
        };
        found.fingerprint = format!("{frozen} agent={} {:?}", benchyard_agent::protocol::VERSION, host.outbound);
        Ok((host, found))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confined_qemu_is_never_given_the_memory_file() {
        let xml = "<capabilities><host><cpu><arch>x86_64</arch><model>EPYC</model><feature name='ht'/></cpu>
            <secmodel><model>apparmor</model></secmodel>
            <secmodel><model>dac</model><baselabel type='kvm'>+64055:+104</baselabel></secmodel></host>
            <guest><arch name='x86_64'><emulator>/bin/qemu</emulator>
            <machine canonical='pc-i440fx-7.2'>pc</machine><domain type='kvm'/></arch></guest></capabilities>";
        let confined = Capabilities::parse(xml).unwrap();
        assert_eq!(
            (confined.offers_kvm, confined.qemu_user, &*confined.machine),
            (true, Some((64055, 104)), "pc-i440fx-7.2")
        );
        assert!(confined.bars_memory(false).unwrap().starts_with("apparmor confines"));
        assert_eq!(Capabilities::parse(&xml.replace("apparmor", "none")).unwrap().bars_memory(false), None);
    }
}
