//! A provider whose every call waits until the simulation decides its fate.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::guest::Channel;
use crate::ids::BenchId;
use crate::lab::Image;
use crate::progress::Progress;
use crate::provider::simulated::Simulated;
use crate::provider::{Group, Holds, Inspection, Inventory, Joined, Machine, MachineKind, Origin, Part, Provider};

#[derive(Clone)]
pub enum Call {
    /// One that changes no machine.
    Ask(&'static str),
    Prepare,
    List,
    Create(Machine),
    Start(Machine),
    Freeze(Machine),
    Stop(BenchId),
    Destroy(BenchId),
    Remove(Part),
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Call::Ask(what) => f.write_str(what),
            Call::Prepare => f.write_str("prepare"),
            Call::List => f.write_str("list"),
            Call::Create(machine) => write!(f, "create {}", machine.bench),
            Call::Start(machine) => write!(f, "start {}", machine.bench),
            Call::Freeze(machine) => write!(f, "freeze {}", machine.bench),
            Call::Stop(bench) => write!(f, "stop {bench}"),
            Call::Destroy(bench) => write!(f, "destroy {bench}"),
            Call::Remove(part) => write!(f, "remove {}", part.name),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Succeeds,
    Fails,
    FailsAfterEffect,
    /// Until its caller gives up.
    Hangs,
    /// Fails, and takes effect at some later step.
    Late,
    /// Succeeds, and takes effect again at some later step.
    Twice,
    /// A listing is the one before, or empty.
    Stale,
    Empty,
    /// A creation finds no room, or gives a machine on which every command fails.
    NoRoom,
    Sick,
}

pub struct Pending {
    pub host: Arc<Host>,
    pub call: Call,
    pub decide: oneshot::Sender<Fate>,
}

pub struct Host {
    pub name: &'static str,
    /// Like a cluster, it keeps no snapshots and stops no machines.
    pub has_pods: bool,
    pub machines: Simulated,
    pub last_listing: Mutex<Inventory>,
}

impl Host {
    /// For a call whose caller is long gone, so that nobody hears how it went.
    pub async fn take_effect(&self, call: &Call) {
        _ = match call {
            Call::Create(machine) => self.machines.create(machine).await,
            Call::Start(machine) => self.machines.start(machine).await,
            Call::Freeze(machine) => self.machines.freeze(machine).await.map(drop),
            Call::Stop(bench) => self.machines.stop(*bench).await,
            Call::Destroy(bench) => self.machines.destroy(*bench).await,
            Call::Remove(part) => self.machines.remove(part).await,
            Call::Ask(_) | Call::Prepare | Call::List => Ok(()),
        };
    }
}

pub struct Fated {
    pub host: Arc<Host>,
    pub pending: Arc<Mutex<Vec<Pending>>>,
}

impl Fated {
    async fn fated<T>(&self, call: Call, effect: impl Future<Output = Result<T>>) -> Result<(T, Fate)> {
        let (decide, decided) = oneshot::channel();
        self.pending.lock().push(Pending { host: self.host.clone(), call, decide });
        let fate = decided.await?;
        match fate {
            Fate::Fails | Fate::Late => {}
            Fate::FailsAfterEffect => drop(effect.await?),
            Fate::Hangs => std::future::pending().await,
            Fate::NoRoom => return Err(Simulated::no_room()),
            Fate::Succeeds | Fate::Twice | Fate::Stale | Fate::Empty | Fate::Sick => return Ok((effect.await?, fate)),
        }
        bail!("a simulated fault")
    }

    async fn call<T>(&self, call: Call, effect: impl Future<Output = Result<T>>) -> Result<T> {
        Ok(self.fated(call, effect).await?.0)
    }
}

#[async_trait]
impl Provider for Fated {
    fn kind(&self) -> MachineKind {
        self.host.machines.kind()
    }

    async fn inspect(&self) -> Result<Inspection> {
        self.call(Call::Ask("inspect"), self.host.machines.inspect()).await
    }

    async fn probe(&self) -> Result<()> {
        self.call(Call::Ask("probe"), self.host.machines.probe()).await
    }

    async fn prepare(&self, image: &Image, progress: &Progress) -> Result<Origin> {
        self.call(Call::Prepare, self.host.machines.prepare(image, progress)).await
    }

    async fn create(&self, machine: &Machine) -> Result<()> {
        if self.fated(Call::Create(machine.clone()), self.host.machines.create(machine)).await?.1 == Fate::Sick {
            self.host.machines.sicken(machine.bench);
        }
        Ok(())
    }

    async fn connect(&self, bench: BenchId) -> Result<Channel> {
        self.call(Call::Ask("connect"), self.host.machines.connect(bench)).await
    }

    async fn is_running(&self, bench: BenchId) -> Result<bool> {
        self.call(Call::Ask("is running"), self.host.machines.is_running(bench)).await
    }

    fn cannot_stop(&self) -> Option<&'static str> {
        self.host.has_pods.then_some("they are pods")
    }

    async fn stop(&self, bench: BenchId) -> Result<()> {
        self.call(Call::Stop(bench), self.host.machines.stop(bench)).await
    }

    async fn start(&self, machine: &Machine) -> Result<()> {
        self.call(Call::Start(machine.clone()), self.host.machines.start(machine)).await
    }

    async fn join(&self, bench: BenchId, group: &Group) -> Result<Joined> {
        self.call(Call::Ask("join"), self.host.machines.join(bench, group)).await
    }

    async fn console(&self, bench: BenchId) -> Result<Vec<u8>> {
        self.call(Call::Ask("console"), self.host.machines.console(bench)).await
    }

    fn freezes(&self) -> Holds {
        if self.host.has_pods { Holds::Image } else { self.host.machines.freezes() }
    }

    async fn freeze(&self, machine: &Machine) -> Result<Origin> {
        self.call(Call::Freeze(machine.clone()), self.host.machines.freeze(machine)).await
    }

    async fn destroy(&self, bench: BenchId) -> Result<()> {
        self.call(Call::Destroy(bench), self.host.machines.destroy(bench)).await
    }

    async fn list(&self) -> Result<Inventory> {
        let (now, fate) = self.fated(Call::List, self.host.machines.list()).await?;
        let copy = Inventory { machines: now.machines.clone(), parts: now.parts.clone() };
        let before = std::mem::replace(&mut *self.host.last_listing.lock(), copy);
        Ok(match fate {
            Fate::Stale => before,
            Fate::Empty => Inventory::default(),
            _ => now,
        })
    }

    async fn size(&self, part: &Part) -> Result<u64> {
        self.call(Call::Ask("size"), self.host.machines.size(part)).await
    }

    async fn remove(&self, part: &Part) -> Result<()> {
        self.call(Call::Remove(part.clone()), self.host.machines.remove(part)).await
    }

    async fn close(&self) -> Result<()> {
        self.host.machines.close().await
    }
}
