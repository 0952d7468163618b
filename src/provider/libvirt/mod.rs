//! VMs on a libvirt host. Every file on the host is a volume, and the agent is reached through
//! libvirt's own channel, so only snapshots of memory need the host to be local.

mod channel;
mod connection;
mod domain;
mod gate;
mod ghosts;
mod host;
mod library;
mod memory;
mod monitor;
mod peers;
mod seed;
mod storage;
mod trial;

use std::io::Read;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use async_trait::async_trait;
use parking_lot::Mutex;
use virt::domain::Domain;
use virt::sys;

use super::image::ImageFile;
use super::{
    Context, Group, Holds, Inspection, Inventory, Joined, Machine, MachineKind, Origin, Outbound, Part, Provider,
    remove_file, short_hash,
};
use crate::guest::Channel;
use crate::ids::BenchId;
use crate::lab::{Download, Image, ImageSource};
use crate::progress::Progress;
use connection::{Connection, absent_is_fine};
use domain::{Boot, Definition, Disk, Format, Ram};
use gate::Gates;
use ghosts::Ghosts;
use host::Host;
use storage::Storage;

pub struct Libvirt(Arc<Inner>);

struct Inner {
    context: Context,
    control: Connection,
    /// Its own, because libvirt serves only a few calls of one connection at a time.
    probing: Connection,
    /// Likewise, so that no clone waits behind the machines that are being destroyed.
    ending: Connection,
    storage: Storage,
    gates: Gates,
    ghosts: Ghosts,
    known: Mutex<Option<Known>>,
}

/// The last inspection.
#[derive(Clone)]
struct Known {
    host: Arc<Host>,
    inspection: Inspection,
    versions: (u32, u32),
    checked: Instant,
}

/// Asking for QEMU's version can make libvirt probe it, for seconds.
const RECHECK_AFTER: Duration = Duration::from_secs(300);

impl Libvirt {
    pub(super) fn new(context: Context) -> Libvirt {
        let uri = context.settings.uri.clone().unwrap_or_else(|| {
            if rustix::process::geteuid().is_root() { "qemu:///system" } else { "qemu:///session" }.into()
        });
        Libvirt(Arc::new(Inner {
            control: Connection::new(&uri),
            probing: Connection::new(&uri),
            ending: Connection::new(&uri),
            storage: Storage::new(&context, &uri),
            gates: Gates::new(&context),
            ghosts: Ghosts::default(),
            known: Mutex::default(),
            context,
        }))
    }

    /// libvirt's calls block.
    async fn call<T: Send + 'static>(&self, call: impl FnOnce(&Inner) -> Result<T> + Send + 'static) -> Result<T> {
        let inner = self.0.clone();
        tokio::task::spawn_blocking(move || call(&inner)).await?
    }

    async fn upload(&self, file: ImageFile, progress: &Progress) -> Result<String> {
        let (name, progress) = (format!("image-{}.img", &file.sha256[..24]), progress.clone());
        self.call(move |inner| {
            let content = std::fs::File::open(&file.path)?;
            inner.pool()?.upload_once(&name, content.metadata()?.len(), content, &progress)?;
            Ok(name)
        })
        .await
    }

    async fn upload_if_given(&self, source: Option<&Download>, progress: &Progress) -> Result<Option<String>> {
        let Some(source) = source else { return Ok(None) };
        self.upload(self.0.context.images.fetch(source, progress).await?, progress).await.map(Some)
    }
}

impl Inner {
    fn host(&self) -> Result<Arc<Host>> {
        Ok(self.known.lock().as_ref().context("libvirt has not answered yet")?.host.clone())
    }

    /// Trials take seconds, so they are repeated only when libvirt or QEMU has changed.
    fn inspect(&self) -> Result<Inspection> {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(self.local(""))?;
        self.gates.renew_policy()?;
        let (connect, known) = (self.control.get()?, self.known.lock().clone());
        let libvirt = connect.lib_version()?;
        if let Some(known) =
            known.as_ref().filter(|known| known.versions.0 == libvirt && known.checked.elapsed() < RECHECK_AFTER)
        {
            return Ok(known.inspection.clone());
        }
        let versions = (libvirt, connect.hyp_version()?);
        let (host, inspection) = match known.filter(|known| known.versions == versions) {
            Some(known) => (known.host, known.inspection),
            None => Host::inspect(self).map(|(host, inspection)| (Arc::new(host), inspection))?,
        };
        *self.known.lock() = Some(Known { host, inspection: inspection.clone(), versions, checked: Instant::now() });
        Ok(inspection)
    }

    fn remove(&self, part: &str) -> Result<()> {
        remove_file(&self.local(part))?;
        self.pool()?.delete(part)
    }

    fn pool(&self) -> Result<storage::Pool<'_>> {
        self.storage.open(&self.control.get()?)
    }

    fn domain(&self, bench: BenchId) -> Result<Option<Domain>> {
        self.domain_on(&self.control, bench)
    }

    fn running(&self, bench: BenchId) -> Result<Domain> {
        self.domain(bench)?.context("the VM has stopped")
    }

    fn domain_on(&self, connection: &Connection, bench: BenchId) -> Result<Option<Domain>> {
        let found = absent_is_fine(connection.get()?.lookup_domain_by_name(&self.context.machine_name(bench)))?;
        Ok(found.filter(|domain| !self.ghosts.has(domain)))
    }

    /// Where the server keeps a part that the host needn't have.
    fn local(&self, part: &str) -> PathBuf {
        self.context.folder.join("parts").join(part)
    }

    fn create(&self, machine: &Machine, host: &Host) -> Result<()> {
        resume(&self.create_paused(machine, host)?)
    }

    fn create_paused(&self, machine: &Machine, host: &Host) -> Result<Domain> {
        let pool = self.pool()?;
        let mut boot: Boot = serde_json::from_value(machine.origin.detail.clone())?;
        boot.add_overlay(machine);
        pool.create_overlay(&boot.disks[0], &boot.disks[1])?;
        if let Some(snapshot) = machine.becomes.filter(|_| host.freezes == Holds::Memory) {
            let (ram, size) = (memory::ram_part(snapshot), domain::ram_bytes(machine.size));
            match boot.frozen {
                Some(layer) => pool.copy(&memory::ram_part(layer), &ram, size, host.qemu_user)?,
                None => drop(pool.create_empty(&ram, size, host.qemu_user)?),
            }
        }
        pool.create_empty(&console_part(machine.bench), 0, None)?;
        self.boot(machine, &boot, host)
    }

    /// From its own disk, whatever it was cloned from.
    fn start(&self, machine: &Machine, host: &Host) -> Result<()> {
        self.stop(machine.bench)?;
        let mut boot = Boot { frozen: None, ..serde_json::from_value(machine.origin.detail.clone())? };
        boot.add_overlay(machine);
        resume(&self.boot(machine, &boot, host)?)
    }

    /// Leaves it paused.
    fn boot(&self, machine: &Machine, boot: &Boot, host: &Host) -> Result<Domain> {
        let ram = match (boot.frozen, machine.becomes.filter(|_| host.freezes == Holds::Memory)) {
            (_, Some(snapshot)) => Ram::In(memory::ram_part(snapshot)),
            (Some(snapshot), None) => Ram::CopyOf(memory::ram_part(snapshot)),
            (None, None) => Ram::Plain,
        };
        let outbound = host.outbound.for_role(machine.network);
        let definition = Definition {
            name: &self.context.machine_name(machine.bench),
            host,
            folder: self.storage.folder(),
            size: machine.size,
            boot,
            ram,
            outbound,
            console: &console_part(machine.bench),
            // A snapshot of memory is flushed from outside.
            durable: machine.becomes.is_some() && host.freezes == Holds::Files,
        };
        // Paused, for a clone to load its state first.
        let domain = self.control.get()?.create_domain_xml(&definition.xml(), sys::VIR_DOMAIN_START_PAUSED);
        let domain = domain.map_err(connection::plainly).context("cannot start the VM")?;
        if outbound == Outbound::Fenced {
            self.gates.install(machine.bench, &domain).context("cannot fence the VM's network")?;
        }
        if let Some(snapshot) = boot.frozen {
            memory::load(&domain, &self.local(&memory::state_part(snapshot))).context("cannot restore the snapshot")?;
        }
        Ok(domain)
    }

    fn freeze(&self, machine: &Machine, host: &Host) -> Result<Origin> {
        let snapshot = machine.becomes.context("the machine was not made to be frozen")?;
        let domain = self.running(machine.bench)?;
        let mut origin = machine.origin.clone();
        let mut boot: Boot = serde_json::from_value(origin.detail)?;
        boot.add_overlay(machine);
        origin.parts.push(boot.disks[0].volume.clone());
        origin.holds = host.freezes;
        domain.suspend()?;
        if origin.holds == Holds::Memory {
            memory::save(&domain, &self.local(&memory::state_part(snapshot))).context("cannot save the VM's state")?;
            origin.parts.extend([memory::ram_part(snapshot), memory::state_part(snapshot)]);
            // Of a layer below it, only the disk is still needed.
            if let Some(layer) = boot.frozen.replace(snapshot) {
                origin.parts.retain(|part| *part != memory::ram_part(layer) && *part != memory::state_part(layer));
            }
        }
        domain.destroy()?;
        origin.detail = serde_json::to_value(boot)?;
        Ok(origin)
    }

    fn stop(&self, bench: BenchId) -> Result<()> {
        if let Some(domain) = self.domain_on(&self.ending, bench)? {
            absent_is_fine(self.ghosts.destroy(&domain))
                .or_else(|error| if self.domain(bench)?.is_none() { Ok(None) } else { Err(error) })?;
        }
        self.gates.remove(bench)
    }

    fn destroy(&self, bench: BenchId) -> Result<()> {
        self.stop(bench)?;
        let pool = self.pool()?;
        [format!("{bench}.qcow2"), console_part(bench)].iter().try_for_each(|part| pool.delete(part))
    }

    fn list(&self) -> Result<Inventory> {
        let domains = self.ghosts.sift(self.control.get()?.list_all_domains(0)?);
        let machines = domains.iter().filter_map(|domain| self.context.bench_named(&domain.name().ok()?)).collect();
        let mut names = self.pool()?.list()?;
        for entry in std::fs::read_dir(self.local("")).into_iter().flatten() {
            names.push(entry?.file_name().to_string_lossy().into());
        }
        // An image's mark goes first, so that no half of one ever looks whole.
        names.sort_by(|a, b| b.cmp(a));
        Ok(Inventory { machines, parts: names.into_iter().map(|name| Part { name }).collect() })
    }
}

fn resume(domain: &Domain) -> Result<()> {
    domain.resume().map_err(connection::plainly)
}

fn console_part(bench: BenchId) -> String {
    format!("{bench}.log")
}

/// A file's format and the size that a guest sees.
fn describe(file: &ImageFile) -> Result<(Format, u64)> {
    let mut header = [0; 32];
    let mut content = std::fs::File::open(&file.path)?;
    content.read_exact(&mut header).with_context(|| format!("{} is too short to be a disk", file.path.display()))?;
    Ok(match header {
        [b'Q', b'F', b'I', 0xfb, ..] => {
            (Format::Qcow2, u64::from_be_bytes(std::array::from_fn(|index| header[24 + index])))
        }
        [0xfd, b'7', b'z', ..] | [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [b'K', b'D', b'M', b'V', ..] => {
            bail!("the disk is compressed or a VMDK; give a qcow2 or raw disk")
        }
        _ => (Format::Raw, content.metadata()?.len()),
    })
}

#[async_trait]
impl Provider for Libvirt {
    fn kind(&self) -> MachineKind {
        MachineKind::Vm
    }

    async fn inspect(&self) -> Result<Inspection> {
        let mut inspection = self.call(Inner::inspect).await?;
        inspection.notices.extend(self.0.ghosts.notices());
        Ok(inspection)
    }

    async fn probe(&self) -> Result<()> {
        self.call(|inner| inner.probing.get()?.lib_version().map(drop).map_err(connection::plainly)).await
    }

    async fn prepare(&self, image: &Image, progress: &Progress) -> Result<Origin> {
        let images = &self.0.context.images;
        let (file, vm) = match &image.source {
            ImageSource::Bootstrap(spec) => (images.bootstrap(spec, self.kind(), progress).await?, None),
            ImageSource::ReadyMade { vm: Some(vm), .. } => (images.fetch(&vm.disk, progress).await?, Some(vm)),
            ImageSource::ReadyMade { vm: None, .. } => bail!("image {} has no `vm`", image.name),
        };
        let (image_digest, (format, size)) = (format!("sha256:{}", file.sha256), describe(&file)?);
        let boot = Boot {
            disks: vec![Disk { volume: self.upload(file, progress).await?, format, size }],
            kernel: self.upload_if_given(vm.and_then(|vm| vm.kernel.as_ref()), progress).await?,
            initrd: self.upload_if_given(vm.and_then(|vm| vm.initrd.as_ref()), progress).await?,
            cmdline: vm.and_then(|vm| vm.cmdline.clone()),
            seed: Some(
                self.call(|inner| {
                    let name = format!("seed-{}.img", short_hash(seed::files().map(|(_, content)| content).concat()));
                    let disk = seed::disk()?;
                    inner.pool()?.upload_once(&name, disk.len() as u64, &disk[..], &Progress::default())?;
                    Ok(name)
                })
                .await?,
            ),
            frozen: None,
        };
        let uploaded = [&boot.disks[0].volume].into_iter().chain(&boot.kernel).chain(&boot.initrd).chain(&boot.seed);
        let parts = uploaded.flat_map(|name| [name.clone(), storage::mark(name)]).collect();
        Ok(Origin { holds: Holds::Image, image_digest, parts, detail: serde_json::to_value(boot)? })
    }

    async fn create(&self, machine: &Machine) -> Result<()> {
        let machine = machine.clone();
        self.call(move |inner| inner.create(&machine, &*inner.host()?)).await
    }

    async fn start_ahead(&self, machine: &Machine) -> Result<()> {
        let machine = machine.clone();
        self.call(move |inner| inner.create_paused(&machine, &*inner.host()?).map(drop)).await
    }

    async fn resume(&self, bench: BenchId) -> Result<()> {
        self.call(move |inner| resume(&inner.running(bench)?)).await
    }

    async fn connect(&self, bench: BenchId) -> Result<Channel> {
        self.call(move |inner| {
            // A connection of its own: libvirt stops reading from a client while any of its streams
            // is full, so a guest that doesn't read would otherwise stall all the others.
            let connect = Connection::new(&inner.control.uri).get()?;
            let channel = channel::open(connect, &inner.context.machine_name(bench))?;
            if inner.gates.needs_attendant(bench) {
                let domain = inner.running(bench)?;
                inner.gates.take_over(bench, &domain).context("cannot take over the VM's network")?;
            }
            Ok(channel)
        })
        .await
    }

    async fn is_running(&self, bench: BenchId) -> Result<bool> {
        self.call(move |inner| Ok(inner.domain(bench)?.is_some())).await
    }

    async fn stop(&self, bench: BenchId) -> Result<()> {
        self.call(move |inner| inner.stop(bench)).await
    }

    async fn start(&self, machine: &Machine) -> Result<()> {
        let machine = machine.clone();
        self.call(move |inner| inner.start(&machine, &*inner.host()?)).await
    }

    async fn join(&self, bench: BenchId, group: &Group) -> Result<Joined> {
        let (lease, slot) = (group.lease, group.slot_of(bench)?);
        let plug = move |inner: &Inner| peers::plug(&inner.running(bench)?, lease, slot);
        Ok(group.by_slot(Some(self.call(plug).await?)))
    }

    async fn console(&self, bench: BenchId) -> Result<Vec<u8>> {
        self.call(move |inner| inner.pool()?.download(&console_part(bench))).await
    }

    fn freezes(&self) -> Holds {
        self.0.host().map_or(Holds::Files, |host| host.freezes)
    }

    async fn freeze(&self, machine: &Machine) -> Result<Origin> {
        let machine = machine.clone();
        self.call(move |inner| {
            let origin = inner.freeze(&machine, &*inner.host()?)?;
            if origin.holds == Holds::Memory {
                // Or a power cut would leave a snapshot that looks whole and isn't.
                rustix::fs::syncfs(std::fs::File::open(inner.storage.folder())?)?;
            }
            Ok(origin)
        })
        .await
    }

    async fn destroy(&self, bench: BenchId) -> Result<()> {
        self.call(move |inner| inner.destroy(bench)).await
    }

    async fn list(&self) -> Result<Inventory> {
        self.call(Inner::list).await
    }

    async fn size(&self, part: &Part) -> Result<u64> {
        let name = part.name.clone();
        self.call(move |inner| {
            inner.local(&name).metadata().map(|file| file.len()).or_else(|_| inner.pool()?.size(&name))
        })
        .await
    }

    async fn remove(&self, part: &Part) -> Result<()> {
        let part = part.clone();
        self.call(move |inner| inner.remove(&part.name)).await
    }

    async fn close(&self) -> Result<()> {
        self.call(|inner| inner.pool()?.remove()).await
    }
}
