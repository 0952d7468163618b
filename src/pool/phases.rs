//! Takes a leased bench out of each phase that is not settled. Every step may be repeated, so a
//! restarted server goes on where the last one was.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use benchyard_agent::protocol::{Membership, SET_UP};
use tokio::time::timeout;
use tracing::{info, warn};

use super::boot::{Cancelled, machine};
use super::links::{IDLE_PATIENCE, Stopped, answered};
use super::site::{in_time, origin_of};
use super::{Pool, Site, Work, identity, lease};
use crate::guest::Guest;
use crate::ids::BenchId;
use crate::lab::Role;
use crate::provider::Group;
use crate::recipe::Applier;
use crate::store::{Phase, Snapshot, is_outage};

/// How long a guest has to shut down before its power is cut.
const SHUTDOWN: Duration = Duration::from_secs(90);

impl Pool {
    /// Moves a bench on, and tells those who wait for it. False if it was not in phase `from`.
    pub(super) async fn shift(&self, bench: BenchId, from: Phase, to: Phase, note: Option<&str>) -> Result<bool> {
        let moved = self.store.move_phase(bench, from, to, note).await?;
        self.shifted.lock().extend((moved && to.is_changing()).then_some(bench));
        self.announce(bench).await.map(|()| moved)
    }

    async fn announce(&self, bench: BenchId) -> Result<()> {
        self.store.find_lease(&bench.to_string()).await?.inspect(|lease| self.lease_changes.fire(&lease.id));
        self.wake();
        Ok(())
    }

    /// A leased bench's machine has stopped unasked. Where its files are kept, so is the bench.
    pub(super) async fn stopped(&self, site: &Site, bench: BenchId, from: Phase, why: &str) -> Result<()> {
        info!(%bench, "{why}");
        if site.provider.cannot_stop().is_none() {
            return self.shift(bench, from, Phase::Stopped, Some(why)).await.map(drop);
        }
        self.store.lose(bench, why).await?;
        self.announce(bench).await
    }

    /// Both halves of a reboot are one task, so that no pass stands between them.
    pub(super) async fn advance(
        self: &Arc<Self>,
        bench: BenchId,
        phase: Phase,
        snapshot: &Snapshot,
        work: &Work,
    ) -> Result<()> {
        if self.leave_phase(bench, phase, snapshot, work).await? && phase == Phase::Rebooting {
            self.leave_phase(bench, Phase::Booting, snapshot, work).await?;
        }
        Ok(())
    }

    /// Returns whether the bench has moved on as intended.
    async fn leave_phase(
        self: &Arc<Self>,
        bench: BenchId,
        phase: Phase,
        snapshot: &Snapshot,
        work: &Work,
    ) -> Result<bool> {
        let site = self.site(&snapshot.provider)?;
        let step = async {
            let role = self.lab.role_of(snapshot).await?;
            match phase {
                Phase::Joining | Phase::Rejoining => {
                    work.progress.doing("connecting it to the lease's other benches");
                    let join =
                        async { self.join(site, bench, &self.link(site, bench, role.boot_timeout).await?).await };
                    work.unless_cancelled(join).await.map(|()| (Phase::Running, None))
                }
                Phase::Stopping => self.shut_down(site, bench, &role, work).await.map(|()| (Phase::Stopped, None)),
                Phase::Rebooting => self.shut_down(site, bench, &role, work).await.map(|()| (Phase::Booting, None)),
                Phase::Booting => {
                    self.boot(site, bench, &role, snapshot, work).await.map(|note| (Phase::Running, note))
                }
                Phase::Running | Phase::Stopped | Phase::Waiting => Ok((phase, None)),
            }
        };
        match step.await {
            Ok((next, note)) => self.shift(bench, phase, next, note.as_deref()).await,
            Err(error) if error.is::<Cancelled>() => Ok(false),
            Err(error) if is_outage(&error) => Err(error),
            Err(error) => self.phase_failed(site, bench, phase, error).await.map(|()| false),
        }
    }

    async fn phase_failed(&self, site: &Site, bench: BenchId, phase: Phase, error: anyhow::Error) -> Result<()> {
        warn!(%bench, ?phase, "{error:#}");
        let note = format!("{error:#}");
        match phase {
            _ if site.is_away().await => tokio::time::sleep(Duration::from_secs(1)).await,
            Phase::Joining => {
                // A reset may have taken it out of its lease meanwhile.
                let Some(lease) = self.store.find_lease(&bench.to_string()).await? else { return Ok(()) };
                let why = format!("its benches could not be connected: {note}");
                if self.store.lose_lease(lease.id, bench, &why).await? {
                    self.ended(&lease);
                }
            }
            _ if error.is::<Stopped>() => self.stopped(site, bench, phase, &note).await?,
            Phase::Booting if site.provider.cannot_stop().is_none() => {
                self.links.close(bench);
                match in_time("stop the machine", site.provider.stop(bench)).await {
                    Ok(()) => _ = self.shift(bench, phase, Phase::Stopped, Some(&note)).await?,
                    // It may still run, so it keeps its room, and its boot is tried again.
                    Err(error) => {
                        warn!(%bench, "cannot stop a bench that did not boot: {error:#}");
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                }
            }
            _ => {
                self.shift(bench, phase, Phase::Running, Some(&note)).await?;
                // A parked bench is stopped again at once.
                if phase == Phase::Stopping {
                    tokio::time::sleep(Duration::from_secs(2)).await;
                }
            }
        }
        Ok(())
    }

    /// In good order if the guest answers, else by cutting its power.
    pub(super) async fn shut_down(
        self: &Arc<Self>,
        site: &Site,
        bench: BenchId,
        role: &Role,
        work: &Work,
    ) -> Result<()> {
        work.progress.begin("shutting down");
        let in_order = async {
            let (guest, kind) = (self.link(site, bench, IDLE_PATIENCE).await?, site.provider.kind());
            timeout(IDLE_PATIENCE, guest.ping()).await??;
            Applier::new(&guest, role, kind, &self.settings, &work.progress).await?.power_off(kind).await?;
            while site.provider.is_running(bench).await? {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Ok(())
        };
        match work.unless_cancelled(async { timeout(SHUTDOWN, in_order).await? }).await {
            Err(error) if error.is::<Cancelled>() => return Err(error),
            Err(error) => info!(%bench, "cutting the power: {error:#}"),
            Ok(()) => {}
        }
        self.links.close(bench);
        in_time("stop the machine", site.provider.stop(bench)).await
    }

    /// Returns what went wrong once it was up. That is its user's to look at, so it stays up.
    async fn boot(
        self: &Arc<Self>,
        site: &Site,
        bench: BenchId,
        role: &Role,
        snapshot: &Snapshot,
        work: &Work,
    ) -> Result<Option<String>> {
        work.progress.doing("booting");
        let machine = machine(bench, role, origin_of(snapshot)?);
        if !in_time("find the machine", site.provider.is_running(bench)).await? {
            self.links.close(bench);
            in_time("start the machine", site.provider.start(&machine)).await?;
        }
        let guest = self.await_boot(site, &machine, role, true, work).await?;
        let set_up = async {
            guest.put_file(SET_UP, b"", Default::default()).await?;
            self.join(site, bench, &guest).await?;
            let applier = Applier::new(&guest, role, site.provider.kind(), &self.settings, &work.progress).await?;
            applier.resume_services().await?;
            applier.await_ready(role.ready_timeout).await
        };
        match work.unless_cancelled(answered(role.boot_timeout + role.ready_timeout, set_up)).await {
            Err(error) if error.is::<Cancelled>() => Err(error),
            outcome => Ok(outcome.err().map(|error| format!("it has booted, but {error:#}"))),
        }
    }

    /// Lets the bench reach the rest of its lease, by role, by name and by host name.
    async fn join(&self, site: &Site, bench: BenchId, guest: &Guest) -> Result<()> {
        let lease = self.find_lease(&bench.to_string()).await?;
        if lease.slots.len() == 1 {
            return Ok(());
        }
        let benches = lease.slots.iter().map(|slot| slot.phase.and(slot.bench)).collect();
        let joined =
            in_time("connect the machines", site.provider.join(bench, &Group { lease: lease.id, benches })).await?;
        let labels = lease::labels(lease.slots.iter().map(|slot| slot.role.as_str()));
        let hosts = lease.slots.iter().zip(labels).zip(joined.addresses).filter_map(|((slot, label), address)| {
            let hostname = slot.bench.map(|bench| identity::hostname(&slot.role, bench));
            // A job names its benches itself.
            let label = slot.name.strip_suffix(&lease.id.suffix()).map_or(label, str::to_owned);
            Some((address?, [label, slot.name.clone()].into_iter().chain(hostname).collect()))
        });
        let membership = Membership { hosts: hosts.collect(), card: joined.card };
        answered(SHUTDOWN, guest.join(membership)).await
    }
}
