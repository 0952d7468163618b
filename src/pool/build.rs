//! Applies a role's recipes and freezes the result. A layer is frozen just as a snapshot is, and the
//! build then goes on from it, so the first build and those that reuse the layer take the same path.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use benchyard_agent::protocol::SET_UP;
use tokio::time::Instant;
use tracing::warn;

use super::boot::{Cancelled, machine};
use super::layers::Layering;
use super::site::in_time;
use super::{Pool, Site, Work};
use crate::guest::Guest;
use crate::ids::{BenchId, FreezeId};
use crate::lab::Role;
use crate::provider::{Holds, Machine, MachineKind, Origin};
use crate::recipe::{Applier, Halt, Volatile};
use crate::store::{Snapshot, is_outage};

#[derive(Clone, Copy)]
pub(super) struct Build<'a> {
    pub pool: &'a Arc<Pool>,
    pub site: &'a Site,
    pub snapshot: &'a Snapshot,
    pub role: &'a Role,
    pub work: &'a Work,
}

impl Pool {
    pub(super) async fn try_build(self: &Arc<Self>, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<()> {
        let (site, role) = (self.site(&snapshot.provider)?, self.lab.role_of(snapshot).await?);
        work.progress.begin_step(format_args!("preparing image {}", role.image.name), None);
        let preparing = site.preparing.read().await;
        let prepare =
            tokio::time::timeout(Duration::from_secs(2 * 3600), site.provider.prepare(&role.image, &work.progress));
        let prepared = work.unless_cancelled(async { prepare.await.context("it took over two hours")? }).await;
        let image = prepared.with_context(|| format!("cannot prepare image {}", role.image.name))?;
        self.store.set_origin(snapshot.id, &serde_json::to_string(&image)?).await?;
        drop(preparing);
        if !role.snapshot || site.provider.freezes() == Holds::Image {
            return Ok(());
        }
        let build = Build { pool: self, site, snapshot, role: &role, work };
        let mut layering = Layering::choose(&build, &image).await?;
        match build.run(bench, &image, &mut layering).await {
            Err(error)
                if layering.in_doubt && !error.is::<Cancelled>() && !is_outage(&error) && !site.is_away().await =>
            {
                build.again_without_layers(bench, &image, layering, error).await
            }
            outcome => outcome,
        }
    }
}

impl Build<'_> {
    fn keeps_files_only(&self) -> bool {
        self.site.provider.freezes() == Holds::Files
    }

    async fn applier<'a>(&'a self, guest: &'a Guest) -> Result<Applier<'a>> {
        Applier::new(guest, self.role, self.site.provider.kind(), &self.pool.settings, &self.work.progress).await
    }

    async fn destroy(&self, bench: BenchId) -> Result<()> {
        self.pool.links.close(bench);
        in_time("destroy the machine", self.site.provider.destroy(bench)).await
    }

    async fn run(&self, bench: BenchId, image: &Origin, layering: &mut Layering) -> Result<()> {
        loop {
            let mut machine = machine(bench, self.role, image.clone());
            if let Some(layer) = &layering.base {
                (layering.in_doubt, layering.untried) = (true, Some(layer.id));
                machine.origin = serde_json::from_str(&layer.origin)?;
                // What its recipes have set up may know the name.
                if layer.role == self.role.name {
                    machine.hostname = layer.hostname.clone();
                }
            }
            let id = FreezeId { snapshot: self.snapshot.id, number: layering.freezes };
            (machine.becomes, layering.freezes) = (Some(id), id.number + 1);
            let began = Instant::now();
            let guest = self.pool.start(self.site, &machine, self.role, self.work).await?;
            layering.started(began.elapsed(), machine.origin.holds, self.keeps_files_only());
            let (guest, halt) = self.apply(&machine, guest, layering).await?;
            let is_layer = halt == Halt::Pause || self.work.unless_cancelled(self.finish(&guest, layering)).await?;
            let origin = serde_json::to_string(&self.freeze(&machine, &guest).await?)?;
            self.pool.store.set_origin(self.snapshot.id, &origin).await?;
            if is_layer {
                let layer = layering.keep(self, id, machine.hostname, origin)?;
                self.pool.store.add_layer(layer).await?;
            }
            if halt == Halt::End {
                return Ok(());
            }
            self.destroy(bench).await?;
        }
    }

    async fn again_without_layers(
        &self,
        bench: BenchId,
        image: &Origin,
        failed: Layering,
        error: anyhow::Error,
    ) -> Result<()> {
        let (Snapshot { id, role, provider, .. }, store) = (self.snapshot, &self.pool.store);
        warn!(role, provider, "building again without layers: {error:#}");
        self.work.progress.fail(format_args!("{error:#}"));
        self.work.progress.log(format_args!("{error:#}\na layer may be the cause; building again without layers"));
        if let Some(layer) = failed.untried {
            store.forget_layer(layer).await?;
        }
        self.destroy(bench).await?;
        store.build_on_image(*id, &serde_json::to_string(image)?).await?;
        self.run(bench, image, &mut Layering::none_after(&failed)).await?;
        self.work.progress.log("it passed without layers; if that keeps happening, give the role `layers: false`");
        store.start_afresh(role, provider).await
    }

    /// Applies the recipes up to the next layer or the end, rebooting where they say so. Returns the last connection.
    pub async fn apply(&self, machine: &Machine, mut guest: Guest, layering: &mut Layering) -> Result<(Guest, Halt)> {
        let (Build { pool, site, role, work, .. }, mut rebooted) = (*self, false);
        loop {
            let halt = work.unless_cancelled(self.apply_until_halt(&guest, layering, rebooted)).await?;
            if halt != Halt::Reboot {
                return Ok((guest, halt));
            }
            if let Some(why) = site.provider.cannot_stop() {
                bail!("a `reboot` step can't run on {}, because {why}; give the role `runs_on: [vm]`", site.name);
            }
            pool.shut_down(site, machine.bench, role, work).await?;
            in_time("start the machine", site.provider.start(machine)).await?;
            (guest, rebooted) = (pool.await_boot(site, machine, role, true, work).await?, true);
            guest.put_file(SET_UP, b"", Default::default()).await?;
        }
    }

    async fn apply_until_halt(&self, guest: &Guest, layering: &mut Layering, rebooted: bool) -> Result<Halt> {
        let applier = self.applier(guest).await?;
        layering.facts = applier.lasting_facts();
        if self.keeps_files_only() && layering.may_keep_more() {
            layering.from_boot = &Volatile::Units.on(guest).await? | &Volatile::Leftovers.on(guest).await?;
        }
        if rebooted {
            applier.resume_services().await?;
        } else if let Some(layer) = &layering.base {
            let (now, then) = (&layering.facts, &layer.facts);
            ensure!(now == then, "the machine's facts are `{now}`, but the layer's recipes saw `{then}`");
            if self.keeps_files_only() {
                applier.start_services(layering.done).await?;
            }
            // A machine that resumes goes on as if nothing had happened, but one that boots may lack something.
            (layering.in_doubt, layering.untried) = (self.keeps_files_only(), None);
        }
        loop {
            let (done, halt) = applier.build(layering.done, |done| layering.is_due(done)).await?;
            layering.done = done;
            match halt {
                Halt::End => self.pool.store.set_packages(self.snapshot.id, &applier.packages().await?).await?,
                Halt::Reboot => {}
                Halt::Pause => {
                    layering.in_doubt = true;
                    self.work.progress.begin(format_args!("keeping a layer after {}", layering.last_recipe(self.role)));
                    if !self.ready_for_layer(guest, layering).await? {
                        if self.keeps_files_only() {
                            applier.start_services(done).await?;
                        }
                        (layering.in_doubt, layering.settled) = (self.keeps_files_only(), done);
                        continue;
                    }
                }
            }
            return Ok(halt);
        }
    }

    /// Readies the machine to become the snapshot. Returns whether that can be a layer too.
    async fn finish(&self, guest: &Guest, layering: &Layering) -> Result<bool> {
        self.work.progress.begin("freezing the snapshot");
        if layering.is_due(layering.done) {
            return self.ready_for_layer(guest, layering).await;
        }
        if self.keeps_files_only() {
            self.applier(guest).await?.stop_services(layering.done).await?;
        }
        Ok(false)
    }

    /// Whether later steps would find on a layer what they find here. It stops the services if only files are kept.
    async fn ready_for_layer(&self, guest: &Guest, layering: &Layering) -> Result<bool> {
        let (applier, mut lost) = (self.applier(guest).await?, Vec::new());
        if applier.lasting_facts() != layering.facts {
            lost.push("the facts as they were at the boot".to_owned());
        }
        if self.keeps_files_only() {
            lost.extend(&Volatile::Units.on(guest).await? - &layering.from_boot);
            applier.stop_services(layering.done).await?;
            lost.extend(&Volatile::Leftovers.on(guest).await? - &layering.from_boot);
        }
        if !lost.is_empty() {
            self.work.progress.log(format_args!("no layer here, as it would lose {:.500}", lost.join("; ")));
        }
        Ok(lost.is_empty())
    }

    async fn freeze(&self, machine: &Machine, guest: &Guest) -> Result<Origin> {
        let provider = &self.site.provider;
        // In a container this would flush the whole host, which reads the same cache anyway.
        if provider.kind() == MachineKind::Vm {
            self.work.unless_cancelled(in_time("flush the guest's disk", async { Ok(guest.sync().await?) })).await?;
        }
        self.pool.links.close(machine.bench);
        if provider.freezes() == Holds::Memory {
            // Lets the agent go back to listening; if it hasn't, each clone needs a second greeting.
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        in_time("freeze the machine", provider.freeze(machine)).await.context("cannot freeze the snapshot")
    }
}
