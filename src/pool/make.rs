//! The life of a machine: building a snapshot, making a bench, checking one, destroying one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::{info, warn};

use super::boot::{Cancelled, machine};
use super::build::Build;
use super::layers::Layering;
use super::links::IDLE_PATIENCE;
use super::plan::CLONE_ATTEMPTS;
use super::site::{in_time, origin_of};
use super::{Pool, Work, back_off};
use crate::guest::Guest;
use crate::ids::BenchId;
use crate::lab::Network;
use crate::moment::Moment;
use crate::progress::StepOutcome;
use crate::provider::Holds;
use crate::recipe::{self, Applier};
use crate::store::{BenchState, Snapshot, SnapshotState, is_outage};
use crate::units::Span;

impl Pool {
    /// Applies a role version once and freezes it.
    pub(super) async fn build(self: &Arc<Self>, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<()> {
        info!(role = snapshot.role, version = snapshot.version, provider = snapshot.provider, "building");
        work.progress.log(format_args!(
            "role {} version {} on {}, from commit {}",
            snapshot.role, snapshot.version, snapshot.provider, snapshot.lab_commit
        ));
        match self.try_build(bench, snapshot, work).await {
            Ok(()) => {
                work.progress.end_step(StepOutcome::Changed);
                self.store.begin_trial(snapshot.id).await?
            }
            Err(error) => self.failed(bench, snapshot, error, work).await?,
        }
        self.store.move_bench(bench, BenchState::Building, BenchState::Destroying).await.map(drop)
    }

    /// Makes a bench from a snapshot, and offers it once it is ready.
    pub(super) async fn make(self: &Arc<Self>, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<()> {
        let started = Instant::now();
        match self.try_make(bench, snapshot, work).await {
            Ok(guest) => {
                work.progress.end_step(StepOutcome::Changed);
                if snapshot.state == SnapshotState::Trial {
                    work.progress.log("the first bench is ready; this version now serves");
                    // It has passed without layers where an attempt with them may have failed.
                    if snapshot.failures > 0 {
                        self.store.start_afresh(&snapshot.role, &snapshot.provider).await?;
                    }
                }
                self.offer(bench, &guest, self.store.bench_ready(bench, snapshot)).await?;
                info!(%bench, role = snapshot.role, version = snapshot.version, took = ?started.elapsed(), "warm");
                if snapshot.state == SnapshotState::Trial {
                    self.site(&snapshot.provider)?.sweep_soon.notify_one();
                }
                Ok(())
            }
            Err(error) => {
                self.failed(bench, snapshot, error, work).await?;
                self.store.move_bench(bench, BenchState::Starting, BenchState::Destroying).await.map(drop)
            }
        }
    }

    async fn try_make(self: &Arc<Self>, bench: BenchId, snapshot: &Snapshot, work: &Work) -> Result<Guest> {
        let (site, role) = (self.site(&snapshot.provider)?, self.lab.role_of(snapshot).await?);
        let machine = machine(bench, &role, origin_of(snapshot)?);
        let mut guest = self.start(site, &machine, &role, work).await?;
        if machine.origin.holds == Holds::Image {
            let build = Build { pool: self, site, snapshot, role: &role, work };
            guest = build.apply(&machine, guest, &mut Layering::default()).await?.0;
        }
        if machine.origin.holds == Holds::Memory && !recipe::has_work_after_resume(&role) {
            return Ok(guest);
        }
        work.unless_cancelled(async {
            let applier = Applier::new(&guest, &role, site.provider.kind(), &self.settings, &work.progress).await?;
            if machine.origin.holds == Holds::Files {
                applier.start_services(usize::MAX).await?;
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

    async fn failed(&self, bench: BenchId, snapshot: &Snapshot, error: anyhow::Error, work: &Work) -> Result<()> {
        work.progress.fail(format_args!("{error:#}"));
        if error.is::<Cancelled>() {
            return Ok(());
        }
        // Not the role's fault. The reconciler gives up a bench whose task has left no outcome.
        if is_outage(&error) {
            return Err(error);
        }
        let site = self.site(&snapshot.provider)?;
        if site.is_away().await {
            // Not the role's fault, so it is made anew without a pause, here or elsewhere.
            warn!(%bench, provider = site.name, "giving up a bench, because its provider is away: {error:#}");
            tokio::time::sleep(Duration::from_secs(2)).await;
            return self.store.retire_snapshot(snapshot.id, SnapshotState::Building).await;
        }
        let mut error = format!("{error:#}");
        if let Some(fate) = site.provider.fate(bench).filter(|fate| !error.contains(fate)) {
            error = format!("{fate}: {error}");
        }
        let cut_off = site.health().ok().and_then(|found| found.no_network.clone());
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
        self.role_news.notify_one();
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
            Err(_) if self.site(&snapshot.provider)?.is_away().await => {
                tokio::time::sleep(Duration::from_secs(1)).await;
                Ok(())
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
