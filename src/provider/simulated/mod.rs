//! Machines that exist in the server's memory alone, for tests and benchmarks. Nothing is run, and
//! nothing of the host is touched.

mod agent;
#[cfg(test)]
mod levers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use async_trait::async_trait;
use parking_lot::Mutex;

use super::{
    Context, Group, Holds, Inspection, Inventory, Joined, Machine, MachineKind, Origin, Part, Provider, short_hash,
};
use crate::guest::Channel;
use crate::ids::BenchId;
use crate::lab::Image;
use crate::progress::Progress;
use agent::Agent;

pub struct Simulated {
    context: Context,
    /// Random, because no snapshot outlives the process.
    fingerprint: String,
    /// Both by their whole names, as on a host that others use too.
    machines: Mutex<BTreeMap<String, Arc<Agent>>>,
    parts: Mutex<BTreeSet<String>>,
}

impl Simulated {
    pub(super) fn new(context: Context) -> Simulated {
        let fingerprint = hex::encode(crate::ids::random::<8>());
        Simulated { context, fingerprint, machines: Mutex::default(), parts: Mutex::default() }
    }

    fn agent(&self, bench: BenchId) -> Result<Arc<Agent>> {
        self.machines.lock().get(&self.context.machine_name(bench)).cloned().context("there is no such machine")
    }

    fn part_name(&self, part: &str) -> String {
        format!("{}/{part}", self.context.prefix)
    }
}

#[async_trait]
impl Provider for Simulated {
    fn kind(&self) -> MachineKind {
        MachineKind::Container
    }

    async fn inspect(&self) -> Result<Inspection> {
        Ok(Inspection {
            capacity: self.context.capacity(1 << 20, 1 << 50),
            fingerprint: self.fingerprint.clone(),
            findings: vec!["simulated".into()],
            notices: vec![
                "`kind: simulated` runs nothing, and only pretends that commands pass; it is for benchmarks of the server"
                    .into(),
            ],
            ..Inspection::default()
        })
    }

    async fn prepare(&self, image: &Image, _: &Progress) -> Result<Origin> {
        let part = format!("image-{}", short_hash(&image.name));
        self.parts.lock().insert(self.part_name(&part));
        Ok(Origin { holds: Holds::Image, image_digest: "simulated".into(), parts: vec![part], detail: ().into() })
    }

    async fn create(&self, machine: &Machine) -> Result<()> {
        for part in &machine.origin.parts {
            ensure!(self.parts.lock().contains(&self.part_name(part)), "{part} is gone");
        }
        let (name, mut machines) = (self.context.machine_name(machine.bench), self.machines.lock());
        ensure!(!machines.contains_key(&name), "{name} exists already");
        machines.insert(name, Agent::new(&machine.hostname));
        Ok(())
    }

    async fn connect(&self, bench: BenchId) -> Result<Channel> {
        self.agent(bench)?.connect()
    }

    async fn is_running(&self, bench: BenchId) -> Result<bool> {
        Ok(self.agent(bench).is_ok_and(|agent| agent.is_running()))
    }

    async fn stop(&self, bench: BenchId) -> Result<()> {
        self.agent(bench).iter().for_each(|agent| agent.power_off());
        Ok(())
    }

    async fn start(&self, machine: &Machine) -> Result<()> {
        self.agent(machine.bench).map(|agent| agent.power_on())
    }

    async fn join(&self, bench: BenchId, group: &Group) -> Result<Joined> {
        group.slot_of(bench).map(|_| group.by_slot(None))
    }

    async fn console(&self, _: BenchId) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn freezes(&self) -> Holds {
        Holds::Memory
    }

    async fn freeze(&self, machine: &Machine) -> Result<Origin> {
        let part = machine.becomes.context("the machine was not made to be frozen")?.to_string();
        self.agent(machine.bench)?.power_off();
        self.parts.lock().insert(self.part_name(&part));
        let mut origin = Origin { holds: Holds::Memory, ..machine.origin.clone() };
        origin.parts.push(part);
        Ok(origin)
    }

    async fn destroy(&self, bench: BenchId) -> Result<()> {
        self.machines.lock().remove(&self.context.machine_name(bench)).inspect(|agent| agent.power_off());
        Ok(())
    }

    async fn list(&self) -> Result<Inventory> {
        let ours = self.part_name("");
        let part = |name: &String| Some(Part { name: name.strip_prefix(&ours)?.into() });
        let parts = self.parts.lock().iter().filter_map(part).collect();
        let machines = self.machines.lock().keys().filter_map(|name| self.context.bench_named(name)).collect();
        Ok(Inventory { machines, parts })
    }

    async fn remove(&self, part: &Part) -> Result<()> {
        self.parts.lock().remove(&self.part_name(&part.name));
        Ok(())
    }
}
