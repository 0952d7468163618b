//! A VM's definition. A clone's devices must match its snapshot's, so both come from here.

use std::path::Path;

use benchyard_agent::protocol::PORT;
use quick_xml::escape::escape;
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::seed;
use super::storage::path_xml;
use crate::ids::FreezeId;
use crate::lab::Size;
use crate::provider::{Machine, Outbound};

/// Raised with any change to the devices, which makes older memory snapshots unusable.
pub const LAYOUT: u32 = 1;

/// QEMU's id of the VM's network back end.
pub const NETDEV: &str = "benchnet";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Qcow2,
    Raw,
}

impl Format {
    pub fn word(self) -> &'static str {
        match self {
            Format::Qcow2 => "qcow2",
            Format::Raw => "raw",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Disk {
    pub volume: String,
    pub format: Format,
    pub size: u64,
}

/// The detail of an origin: the volumes that a VM starts from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Boot {
    /// Each is backed by the next.
    pub disks: Vec<Disk>,
    pub seed: Option<String>,
    pub kernel: Option<String>,
    pub initrd: Option<String>,
    pub cmdline: Option<String>,
    /// The snapshot whose memory it resumes.
    pub frozen: Option<FreezeId>,
}

impl Boot {
    /// Puts the machine's own disk on top. A builder's bears the name of the snapshot that it becomes.
    pub fn add_overlay(&mut self, machine: &Machine) {
        let owner = machine.becomes.map_or(machine.bench.to_string(), |snapshot| snapshot.to_string());
        let size = machine.size.disk.max(self.disks[0].size);
        self.disks.insert(0, Disk { volume: format!("{owner}.qcow2"), format: Format::Qcow2, size });
    }
}

pub enum Ram {
    Plain,
    /// Lives in this volume, which becomes the snapshot's. It starts as a copy of a layer's, or empty.
    In(String),
    /// Shares this volume's pages with every other clone, until it writes to them.
    CopyOf(String),
}

pub struct Definition<'a> {
    pub name: &'a str,
    pub host: &'a Host,
    pub folder: &'a Path,
    pub size: Size,
    pub boot: &'a Boot,
    pub ram: Ram,
    pub outbound: Outbound,
    pub console: &'a str,
    /// Whether the guest's flushes reach the host's disk. A bench doesn't outlive its host.
    pub durable: bool,
}

/// libvirt rounds memory up to whole mebibytes.
pub fn ram_bytes(size: Size) -> u64 {
    size.memory.next_multiple_of(1 << 20)
}

impl Definition<'_> {
    pub fn xml(&self) -> String {
        let Definition { name, host, size, .. } = self;
        let (kind, cpu) = match host.kvm {
            true => ("kvm", "<cpu mode='host-passthrough' check='none'/>"),
            // The oldest model that current distributions accept; vector units are slow to emulate.
            false => ("qemu", "<cpu mode='custom' check='none'><model>Nehalem</model></cpu>"),
        };
        let arguments: String =
            self.qemu_arguments().iter().map(|argument| format!("<qemu:arg value='{}'/>", escape(argument))).collect();
        format!(
            "<domain type='{kind}' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
              <name>{name}</name>
              <memory unit='b'>{memory}</memory>
              <vcpu>{cpus}</vcpu>
              <os><type arch='x86_64' machine='{machine}'>hvm</type>{kernel}</os>
              <features><acpi/><apic/></features>
              {cpu}
              <devices>
                <emulator>{emulator}</emulator>
                {disk}{seed}
                <controller type='usb' model='none'/>
                <serial type='file'><source path='{console}' append='on'/></serial>
                <channel type='unix'><target type='virtio' name='{PORT}'/></channel>
                <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
                <memballoon model='none'/>
              </devices>
              <qemu:commandline>{arguments}</qemu:commandline>
            </domain>",
            memory = ram_bytes(*size),
            cpus = size.cpus,
            emulator = escape(&host.emulator),
            machine = escape(&host.machine),
            kernel = self.kernel(),
            disk = self.disk(),
            seed = self.seed(),
            console = self.path(self.console),
        )
    }

    fn path(&self, volume: &str) -> String {
        path_xml(self.folder, volume)
    }

    fn kernel(&self) -> String {
        let Some(kernel) = &self.boot.kernel else { return String::new() };
        let initrd = self.boot.initrd.as_ref().map(|initrd| format!("<initrd>{}</initrd>", self.path(initrd)));
        let cmdline = format!(
            "{} {}",
            self.boot.cmdline.as_deref().unwrap_or("root=/dev/vda rw console=ttyS0"),
            seed::kernel_arguments()
        );
        format!(
            "<kernel>{}</kernel>{}<cmdline>{}</cmdline>",
            self.path(kernel),
            initrd.unwrap_or_default(),
            escape(cmdline)
        )
    }

    /// The whole chain is spelt out, so that no image can name a file of the host as its base.
    fn disk(&self) -> String {
        let Some((top, below)) = self.boot.disks.split_first() else { return String::new() };
        let chain = below.iter().rfold("<backingStore/>".into(), |rest: String, disk| {
            let (format, file) = (disk.format.word(), self.path(&disk.volume));
            format!("<backingStore type='file'><format type='{format}'/><source file='{file}'/>{rest}</backingStore>")
        });
        let (format, cache, file) =
            (top.format.word(), if self.durable { "writeback" } else { "unsafe" }, self.path(&top.volume));
        format!(
            "<disk type='file'><driver type='{format}' cache='{cache}'/><source file='{file}'/>{chain}<target dev='vda' bus='virtio'/></disk>"
        )
    }

    fn seed(&self) -> String {
        let Some(file) = self.boot.seed.as_ref().map(|seed| self.path(seed)) else { return String::new() };
        format!(
            "<disk type='file'><driver type='raw'/><source file='{file}'/><target dev='vdb' bus='virtio'/><readonly/></disk>"
        )
    }

    fn qemu_arguments(&self) -> Vec<String> {
        // Even a VM without a network gets a card and an address, or its boot would wait for one.
        let restrict = if self.outbound == Outbound::Cut { "on" } else { "off" };
        let mut options = vec![
            ("-netdev", format!("user,id={NETDEV},ipv6=off,restrict={restrict}")),
            ("-device", format!("virtio-net-pci,netdev={NETDEV},addr=0x10,romfile=")),
        ];
        if self.outbound == Outbound::Fenced {
            options.extend(super::gate::barred());
        }
        if let Ram::In(volume) | Ram::CopyOf(volume) = &self.ram {
            let path = self.folder.join(volume).to_string_lossy().replace(',', ",,");
            let share = if matches!(self.ram, Ram::In(_)) { "on" } else { "off" };
            options.push((
                "-object",
                format!("memory-backend-file,id=benchram,mem-path={path},size={},share={share}", ram_bytes(self.size)),
            ));
            options.push(("-machine", "memory-backend=benchram".into()));
        }
        if self.boot.frozen.is_some() {
            options.push(("-incoming", "defer".into()));
        }
        options.into_iter().flat_map(|(option, value)| [option.into(), value]).collect()
    }
}
