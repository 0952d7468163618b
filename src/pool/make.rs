//! The life of a machine: building a snapshot, making a bench, checking one, destroying one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tracing::{info, warn};

use super::links::IDLE_PATIENCE;
use super::plan::CLONE_ATTEMPTS;
use super::site::{in_time, origin_of};
use super::{Pool, Site, Work, back_off, identity};
use crate::guest::Guest;
use crate::ids::BenchId;
use crate::lab::{Network, Role};
use crate::moment::Moment;
use crate::progress::Tail;
use crate::provider::{Holds, Machine, MachineKind, Origin};
use crate::recipe::{self, Applier};
use crate::store::{BenchState, Snapshot, SnapshotState};
use crate::units::Span;

/// The work is no longer wanted, which is nobody's failure.
#[derive(Debug, thiserror::Error)]
#[error("given up")]
struct Cancelled;

impl Work {
    /// Calls that make things are never put under this: one that finished late would leak.
    async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancel.run_until_cancelled(work).await.ok_or(Cancelled)?
    }
}

fn machine(bench: BenchId, role: &Role, origin: Origin) -> Machine {
    Machine {
        bench,
        hostname: identity::hostname(&role.name, bench),
        size: role.size,
        network: role.network,
        origin,
        becomes: None,
    }
}

impl Pool {
    /// Applies a role version once and freezes it.
    pub(super) async fn build(self: &Arc<Self>, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<()> {
        info!(role = snapshot.role, version = snapshot.version, provider = snapshot.provider, "building");
        work.progress.log(format_args!(
            "role {} version {} on {}, from commit {}",
            snapshot.role, snapshot.version, snapshot.provider, snapshot.lab_commit
        ));
        match self.try_build(bench, snapshot, work).await {
            Ok(()) => self.store.begin_trial(snapshot.id).await?,
            Err(error) => self.failed(snapshot, error, work).await?,
        }
        self.store.move_bench(bench, BenchState::Building, BenchState::Destroying).await.map(drop)
    }

    async fn try_build(self: &Arc<Self>, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<()> {
        let (site, role) = (self.site(&snapshot.provider)?, self.lab.role_of(snapshot).await?);
        let preparing = site.preparing.read().await;
        let prepare =
            tokio::time::timeout(Duration::from_secs(2 * 3600), site.provider.prepare(&role.image, &work.progress));
        let prepared = work.unless_cancelled(async { prepare.await.context("it took over two hours")? }).await;
        let origin = prepared.with_context(|| format!("cannot prepare image {}", role.image.name))?;
        self.store.set_origin(snapshot.id, &serde_json::to_string(&origin)?).await?;
        drop(preparing);
        if !role.snapshot {
            return Ok(());
        }
        let machine = Machine { becomes: Some(snapshot.id), ..machine(bench, &role, origin) };
        let guest = self.start(site, &machine, &role, work).await?;
        work.unless_cancelled(async {
            let applier = Applier::new(&guest, &role, site.provider.kind(), &self.settings, &work.progress).await?;
            applier.build(0).await?;
            self.store.set_packages(snapshot.id, &applier.packages().await?).await?;
            work.progress.begin("freezing the snapshot");
            if site.provider.freezes() == Holds::Files {
                applier.stop_services().await?;
            }
            // In a container this would flush the whole host, which reads the same cache anyway.
            if site.provider.kind() == MachineKind::Vm {
                in_time("flush the guest's disk", async { Ok(guest.sync().await?) }).await?;
            }
            Ok(())
        })
        .await?;
        self.links.close(bench);
        if site.provider.freezes() == Holds::Memory {
            // Lets the agent go back to listening; if it hasn't, each clone needs a second greeting.
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        let frozen = in_time("freeze the machine", site.provider.freeze(&machine))
            .await
            .context("cannot freeze the snapshot")?;
        self.store.set_origin(snapshot.id, &serde_json::to_string(&frozen)?).await
    }

    /// Makes a bench from a snapshot, and offers it once it is ready.
    pub(super) async fn make(self: &Arc<Self>, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<()> {
        let started = Instant::now();
        match self.try_make(bench, snapshot, work).await {
            Ok(guest) => {
                if snapshot.state == SnapshotState::Trial {
                    work.progress.log("the first bench is ready; this version now serves");
                }
                self.offer(bench, &guest, self.store.bench_ready(bench, snapshot)).await?;
                info!(%bench, role = snapshot.role, version = snapshot.version, took = ?started.elapsed(), "warm");
                if snapshot.state == SnapshotState::Trial {
                    self.site(&snapshot.provider)?.sweep_soon.notify_one();
                }
                Ok(())
            }
            Err(error) => {
                self.failed(snapshot, error, work).await?;
                self.store.move_bench(bench, BenchState::Starting, BenchState::Destroying).await.map(drop)
            }
        }
    }

    async fn try_make(self: &Arc<Self>, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<Guest> {
        let (site, role) = (self.site(&snapshot.provider)?, self.lab.role_of(snapshot).await?);
        let machine = machine(bench, &role, origin_of(snapshot)?);
        let guest = self.start(site, &machine, &role, work).await?;
        if machine.origin.holds == Holds::Memory && !recipe::has_work_after_resume(&role) {
            return Ok(guest);
        }
        work.unless_cancelled(async {
            let applier = Applier::new(&guest, &role, site.provider.kind(), &self.settings, &work.progress).await?;
            match machine.origin.holds {
                Holds::Image => {
                    applier.build(0).await?;
                    self.store.set_packages(snapshot.id, &applier.packages().await?).await?;
                }
                Holds::Files => applier.start_services().await?,
                Holds::Memory => {}
            }
            applier.finish_clone().await
        })
        .await?;
        Ok(guest)
    }

    /// Runs the write that makes a bench warm, without missing a connection that ended just before.
    async fn offer<T>(&self, bench: BenchId, guest: &Guest, write: impl Future<Output = Result<T>>) -> Result<()> {
        write.await?;
        if guest.is_closed() {
            self.store.move_bench(bench, BenchState::Warm, BenchState::Unchecked).await?;
        }
        Ok(())
    }

    /// Creates a machine, waits until it is up, and gives it its identity.
    async fn start(self: &Arc<Self>, site: &Site, machine: &Machine, role: &Role, work: &Work) -> Result<Guest> {
        let resumes = machine.origin.holds == Holds::Memory;
        work.progress.begin(match machine.origin.holds {
            Holds::Image => "booting the image",
            Holds::Files | Holds::Memory => "cloning the snapshot",
        });
        ensure!(!work.cancel.is_cancelled(), Cancelled);
        in_time("create the machine", site.provider.create(machine)).await?;
        let boot = async {
            let guest = self.link(site, machine.bench, role.boot_timeout).await?;
            let finish = async {
                if !resumes {
                    recipe::settle(&guest).await?;
                }
                anyhow::Ok(guest.renew(identity::fresh(&machine.hostname, site.provider.kind())?).await?)
            };
            let finished = tokio::time::timeout(role.boot_timeout, finish).await;
            finished.map_err(|_| anyhow!("it did not finish booting within {}", Span(role.boot_timeout)))??;
            Ok(guest)
        };
        match work.unless_cancelled(boot).await {
            Err(error) if !error.is::<Cancelled>() => {
                let console =
                    in_time("read the console", site.provider.console(machine.bench)).await.unwrap_or_default();
                let printed = if console.is_empty() {
                    "It printed nothing".into()
                } else {
                    format!("Its console ends with:{}", Tail::of(&console))
                };
                Err(anyhow!(
                    "the machine did not come up: {error:#}. Check image {}, or raise the role's `boot_timeout`. {printed}",
                    role.image.name
                ))
            }
            outcome => outcome,
        }
    }

    async fn failed(&self, snapshot: &Snapshot, error: anyhow::Error, work: &Work) -> Result<()> {
        if error.is::<Cancelled>() {
            return Ok(());
        }
        let site = self.site(&snapshot.provider)?;
        let mut error = format!("{error:#}");
        let cut_off = site.health.lock().as_ref().ok().and_then(|found| found.no_network.clone());
        if let Some(why) = cut_off
            && self.lab.role_of(snapshot).await.is_ok_and(|role| role.network == Network::Outbound)
        {
            error += &format!("\nOn {}, {why}.", site.name);
        }
        work.progress.log(&error);
        // Other benches of it may have failed or passed since this one began.
        let snapshot = self.store.snapshot(snapshot.id).await?;
        let (serves, failures) = (snapshot.state == SnapshotState::Serving, snapshot.failures + 1);
        let pause = back_off(Duration::from_secs(if serves { 1 } else { 10 }), failures);
        warn!(role = snapshot.role, version = snapshot.version, provider = snapshot.provider, retry_in = %Span(pause), "{error}");
        // Clones that keep failing may mean that the snapshot itself is damaged.
        self.store
            .snapshot_failed(&snapshot, &error, Moment::now() + pause, serves && failures >= CLONE_ATTEMPTS)
            .await?;
        site.sweep_soon.notify_one();
        Ok(())
    }

    /// Offers a bench again once it has answered; one that doesn't is replaced.
    pub(super) async fn recheck(self: &Arc<Self>, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<()> {
        work.progress.doing("checking that it is alive");
        let check = async {
            let guest = self.link(self.site(&snapshot.provider)?, bench, IDLE_PATIENCE).await?;
            self.examine(snapshot, &guest).await.map(|()| guest)
        };
        match work.unless_cancelled(check).await {
            Ok(guest) => {
                self.offer(bench, &guest, self.store.move_bench(bench, BenchState::Unchecked, BenchState::Warm)).await
            }
            Err(error) => {
                warn!(%bench, role = snapshot.role, "replacing an idle bench: {error:#}");
                self.store.move_bench(bench, BenchState::Unchecked, BenchState::Destroying).await.map(drop)
            }
        }
    }

    /// Tries until the machine is gone. Its record counts against the capacity until then.
    pub(super) async fn destroy(&self, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<()> {
        self.links.close(bench);
        let site = self.site(&snapshot.provider)?;
        let mut failures = 0;
        while let Err(error) = in_time("destroy the machine", site.provider.destroy(bench)).await {
            failures += 1;
            warn!(%bench, provider = site.name, "cannot destroy a bench: {error:#}");
            work.progress.doing(format_args!("{error:#}"));
            tokio::time::sleep(back_off(Duration::from_millis(500), failures.min(7))).await;
        }
        self.store.forget_bench(bench).await?;
        if matches!(self.store.snapshot(snapshot.id).await?.state, SnapshotState::Failed | SnapshotState::Retired) {
            site.sweep_soon.notify_one();
        }
        Ok(())
    }
}
