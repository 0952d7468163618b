//! Places where benches run. A provider only creates, joins, freezes, lists and destroys machines,
//! and opens one byte stream to the agent; everything else is written once, above [`crate::guest`].

mod fence;
mod image;
mod kubernetes;
mod libvirt;
mod placement;
mod podman;
mod program;
pub mod relay;
pub mod simulated;

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use async_trait::async_trait;
use benchyard_agent::protocol::Card;
use serde::{Deserialize, Serialize};

use crate::guest::Channel;
use crate::ids::{BenchId, FreezeId, InstallationId, LeaseId, SnapshotId};
use crate::lab::{Image, ImageSource, Network, Size};
use crate::progress::Progress;
use crate::settings::{self, ProviderKind, Settings};
pub use image::Images;
pub use placement::{Ranks, placement};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MachineKind {
    Vm,
    Container,
}

impl MachineKind {
    pub fn word(self) -> &'static str {
        match self {
            MachineKind::Vm => "vm",
            MachineKind::Container => "container",
        }
    }

    pub fn can_run(self, image: &Image) -> bool {
        match (&image.source, self) {
            (ImageSource::Bootstrap(_), _) => true,
            (ImageSource::ReadyMade { vm, .. }, MachineKind::Vm) => vm.is_some(),
            (ImageSource::ReadyMade { container, .. }, MachineKind::Container) => container.is_some(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Resources {
    pub cpus: i64,
    /// In bytes.
    pub memory: i64,
}

impl Resources {
    pub fn holds(self, size: Resources) -> bool {
        self.cpus >= size.cpus && self.memory >= size.memory
    }

    /// How often it holds `size`.
    pub fn times(self, size: Resources) -> i64 {
        let parts = [self.cpus.checked_div(size.cpus), self.memory.checked_div(size.memory)];
        parts.into_iter().flatten().min().unwrap_or_default()
    }

    pub fn plus(self, size: Resources, times: i64) -> Resources {
        Resources { cpus: self.cpus + size.cpus * times, memory: self.memory + size.memory * times }
    }
}

impl From<Size> for Resources {
    fn from(size: Size) -> Resources {
        Resources { cpus: size.cpus.into(), memory: size.memory as i64 }
    }
}

impl std::fmt::Display for Resources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} CPU{} and {}",
            self.cpus,
            if self.cpus == 1 { "" } else { "s" },
            crate::units::ByteSize(self.memory as u64)
        )
    }
}

/// What a provider found out about its host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inspection {
    pub capacity: Resources,
    /// What to raise for more, if not the `capacity` setting.
    pub limited_by: Option<String>,
    /// All that a snapshot depends on; one made under another fingerprint is not cloned.
    pub fingerprint: String,
    /// How it works here, for `doctor` and the log.
    pub findings: Vec<String>,
    /// Where it works less well than it could, with the mend.
    pub notices: Vec<String>,
    /// Why `outbound` benches get no network, if so.
    pub no_network: Option<String>,
    /// They get one that is not fenced.
    pub unfenced: bool,
}

/// How much of a machine an [`Origin`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Holds {
    /// A bare image: recipes are still to be applied.
    Image,
    /// Configured files: a clone boots and starts its services.
    Files,
    /// A running machine: a clone resumes.
    Memory,
}

/// What machines are made from: an image that a provider has prepared, or a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub holds: Holds,
    pub image_digest: String,
    /// The names of the provider's [`Part`]s that it needs.
    pub parts: Vec<String>,
    /// The provider's own.
    pub detail: serde_json::Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub bench: BenchId,
    pub hostname: String,
    pub size: Size,
    pub network: Network,
    pub origin: Origin,
    /// The snapshot or layer that it will be frozen into.
    pub becomes: Option<FreezeId>,
}

/// Something that a provider stores for this installation: a disk, a memory file, an image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Bench(BenchId),
    Snapshot(SnapshotId),
    /// Whichever origins name it.
    Shared,
}

impl Part {
    /// A part's name starts with its owner's id, up to the first dot.
    pub fn owner(&self) -> Owner {
        let stem = self.name.split('.').next().unwrap_or_default();
        stem.parse().map(Owner::Bench).or(stem.parse().map(Owner::Snapshot)).unwrap_or(Owner::Shared)
    }
}

/// This installation's things on a provider, and nobody else's.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub machines: Vec<BenchId>,
    pub parts: Vec<Part>,
}

/// The benches of one lease, which reach each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    pub lease: LeaseId,
    /// By slot; `None` where there is no machine now.
    pub benches: Vec<Option<BenchId>>,
}

impl Group {
    /// From the range for benchmarks (RFC 2544), which no real network uses.
    fn address(slot: usize) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, 0, slot as u8 + 1)
    }

    fn slot_of(&self, bench: BenchId) -> Result<usize> {
        self.benches.iter().position(|&member| member == Some(bench)).context("the bench has left its lease")
    }

    fn by_slot(&self, card: Option<Card>) -> Joined {
        Joined { addresses: (0..self.benches.len()).map(|slot| Some(Group::address(slot).into())).collect(), card }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Joined {
    /// By slot.
    pub addresses: Vec<Option<IpAddr>>,
    /// For the guest to set up.
    pub card: Option<Card>,
}

/// The provider refuses a machine for now, although its capacity would hold it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoRoom(String);

#[async_trait]
pub trait Provider: Send + Sync {
    fn kind(&self) -> MachineKind;

    /// Tries the host. It must have succeeded once before machines are made.
    async fn inspect(&self) -> Result<Inspection>;

    /// Whether the host still answers. It is called every few seconds, so it must be cheap.
    async fn probe(&self) -> Result<()> {
        Ok(())
    }

    /// Builds or fetches the image, and brings it to where machines can start from it.
    async fn prepare(&self, image: &Image, progress: &Progress) -> Result<Origin>;

    /// Starts a machine. After a failure, `destroy` removes what was made.
    async fn create(&self, machine: &Machine) -> Result<()>;

    /// Does all of `create` but let the machine run, which is left to `resume`.
    async fn start_ahead(&self, _machine: &Machine) -> Result<()> {
        bail!("this provider starts no machines ahead")
    }

    async fn resume(&self, _bench: BenchId) -> Result<()> {
        bail!("this provider starts no machines ahead")
    }

    /// Waits until a machine that was created is there to connect to. It may be given up at any point.
    async fn arrive(&self, _machine: &Machine, _progress: &Progress) -> Result<()> {
        Ok(())
    }

    async fn connect(&self, bench: BenchId) -> Result<Channel>;

    async fn is_running(&self, bench: BenchId) -> Result<bool>;

    /// Why a machine has ended, if that is known.
    fn fate(&self, _bench: BenchId) -> Option<String> {
        None
    }

    /// Why its machines can neither be stopped nor rebooted, if so.
    fn cannot_stop(&self) -> Option<&'static str> {
        None
    }

    /// Cuts a machine's power, and keeps its files. One that is off already is no error.
    async fn stop(&self, _bench: BenchId) -> Result<()> {
        bail!("this provider stops no machines")
    }

    /// Boots a stopped machine from its own files.
    async fn start(&self, _machine: &Machine) -> Result<()> {
        bail!("this provider stops no machines")
    }

    /// Lets a machine and the rest of its group reach each other, once each has joined. It may be repeated.
    async fn join(&self, bench: BenchId, group: &Group) -> Result<Joined>;

    /// What the machine printed while it booted.
    async fn console(&self, bench: BenchId) -> Result<Vec<u8>>;

    /// What `freeze` keeps here; with [`Holds::Image`] there are no snapshots.
    fn freezes(&self) -> Holds;

    /// Turns a machine into what it `becomes`, on top of its origin. It is good only for `destroy` then.
    async fn freeze(&self, machine: &Machine) -> Result<Origin>;

    /// Removes a machine and its own parts. One that is gone already is no error.
    async fn destroy(&self, bench: BenchId) -> Result<()>;

    async fn list(&self) -> Result<Inventory>;

    /// The bytes that a snapshot's part takes up.
    async fn size(&self, _part: &Part) -> Result<u64> {
        Ok(0)
    }

    async fn remove(&self, part: &Part) -> Result<()>;

    /// Removes the empty place where parts were kept, if there is one.
    async fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// What every provider is given.
struct Context {
    /// Starts the name of all that this provider makes for this installation.
    prefix: String,
    /// A private folder on the server.
    folder: PathBuf,
    settings: settings::Provider,
    images: Arc<Images>,
}

impl Context {
    fn machine_name(&self, bench: BenchId) -> String {
        format!("{}-{bench}", self.prefix)
    }

    fn bench_named(&self, name: &str) -> Option<BenchId> {
        name.strip_prefix(&self.prefix)?.strip_prefix('-')?.parse().ok()
    }

    fn capacity(&self, host_cpus: u32, host_memory: u64) -> Resources {
        let set = self.settings.capacity;
        Resources {
            cpus: set.cpus.unwrap_or(host_cpus).into(),
            memory: set.memory.map_or(host_memory, |size| size.0) as i64,
        }
    }

    /// What `outbound` gets where the fence can't be built for the reason given.
    fn without_fence(&self, why: &str, inspection: &mut Inspection) -> Outbound {
        if self.settings.unfenced_network {
            inspection.notices.push(format!("benches can reach this host's services and link-local addresses: {why}"));
            inspection.unfenced = true;
            return Outbound::Unfenced;
        }
        inspection.cut_off(format!("benches get no network, because it can't be fenced: {why}. `unfenced_network: true` in the provider's settings accepts the risk"))
    }
}

impl Inspection {
    fn cut_off(&mut self, why: String) -> Outbound {
        self.notices.push(why.clone());
        self.no_network = Some(why);
        Outbound::Cut
    }
}

/// The network that a machine really gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outbound {
    Fenced,
    Unfenced,
    Cut,
}

impl Outbound {
    fn for_role(self, network: Network) -> Outbound {
        if network == Network::None { Outbound::Cut } else { self }
    }
}

/// The providers in the settings, by name. `folder` is where they keep their files.
pub fn open_all(
    settings: &Settings,
    installation: InstallationId,
    folder: &std::path::Path,
    images: &Arc<Images>,
) -> Vec<(String, Arc<dyn Provider>)> {
    let open = |(name, settings): (&String, &settings::Provider)| {
        let context = Context {
            prefix: format!("benchyard-{installation}-{name}"),
            folder: folder.join(name),
            settings: settings.clone(),
            images: images.clone(),
        };
        let provider: Arc<dyn Provider> = match settings.kind {
            ProviderKind::Podman => Arc::new(podman::Podman::new(context)),
            ProviderKind::Libvirt => Arc::new(libvirt::Libvirt::new(context)),
            ProviderKind::Kubernetes => Arc::new(kubernetes::Kubernetes::new(context)),
            ProviderKind::Simulated => Arc::new(simulated::Simulated::new(context)),
        };
        (name.clone(), provider)
    };
    settings.providers.iter().map(open).collect()
}

/// Removes all that the installation has on a provider. Returns how many machines there were.
pub async fn purge(provider: &dyn Provider) -> Result<usize> {
    let machines = provider.list().await?.machines;
    futures_util::future::try_join_all(machines.iter().map(|&bench| provider.destroy(bench))).await?;
    for part in provider.list().await?.parts {
        provider.remove(&part).await?;
    }
    provider.close().await?;
    Ok(machines.len())
}

/// Twelve hex digits that stand for some content in a name.
fn short_hash(content: impl AsRef<[u8]>) -> String {
    use sha2::Digest;
    hex::encode(&sha2::Sha256::digest(content)[..6])
}

/// Treats a file that is already gone as removed.
pub fn remove_file(path: &std::path::Path) -> std::io::Result<()> {
    std::fs::remove_file(path)
        .or_else(|error| if error.kind() == std::io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
