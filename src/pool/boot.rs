//! Brings a machine up, from asking its provider until its agent answers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use benchyard_agent::protocol::Spec;
use futures_util::FutureExt;

use super::links::answered;
use super::site::in_time;
use super::{Pool, Site, Work, identity};
use crate::guest::Guest;
use crate::ids::BenchId;
use crate::lab::Role;
use crate::progress::Tail;
use crate::provider::{Holds, Machine, NoRoom, Origin};
use crate::recipe;
use crate::units::Span;

const ROLLOUT_PATIENCE: Duration = Duration::from_secs(120);

/// The work is no longer wanted, which is nobody's failure.
#[derive(Debug, thiserror::Error)]
#[error("given up")]
pub struct Cancelled;

impl Work {
    /// Calls that make things are never put under this: one that finished late would leak.
    pub(super) async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancel.run_until_cancelled(work).await.ok_or(Cancelled)?
    }

    fn may_wait_for_room(&self) -> Result<()> {
        let overdue = self.rolls_out && self.progress.is_cramped() && self.began.elapsed() > ROLLOUT_PATIENCE;
        ensure!(!overdue, "{}", self.progress.now());
        Ok(())
    }
}

pub(super) fn machine(bench: BenchId, role: &Role, origin: Origin) -> Machine {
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
    /// Creates a machine, waits until it is up, and gives it its identity.
    pub(super) async fn start(
        self: &Arc<Self>,
        site: &Site,
        machine: &Machine,
        role: &Role,
        work: &Work,
    ) -> Result<Guest> {
        work.progress.begin(match machine.origin.holds {
            Holds::Image => "booting the image",
            _ if machine.becomes.is_some() => "starting from the layer",
            Holds::Files | Holds::Memory => "cloning the snapshot",
        });
        ensure!(!work.cancel.is_cancelled(), Cancelled);
        let resumed = site.resume_ahead(machine.bench).await?;
        while !resumed && let Err(error) = in_time("create the machine", site.provider.create(machine)).await {
            work.progress.cramped(error.downcast::<NoRoom>()?);
            work.may_wait_for_room()?;
            work.unless_cancelled(tokio::time::sleep(Duration::from_secs(1)).map(Ok)).await?;
        }
        work.unless_cancelled(self.await_arrival(site, machine, role, work)).await?;
        let guest = self.await_boot(site, machine, role, machine.origin.holds != Holds::Memory, work).await?;
        let identity = identity::fresh(&machine.hostname, site.provider.kind())?;
        work.unless_cancelled(answered(role.boot_timeout, guest.renew(identity))).await?;
        if machine.origin.holds == Holds::Memory && machine.becomes.is_none() && !self.is_awaited(&role.name) {
            // A clone's first command pays for its page faults, and an emulated one's for translating the kernel too.
            let spec = Spec { argv: vec!["true".into()], ..Spec::default() };
            work.unless_cancelled(answered(role.boot_timeout, guest.execute(spec, |_| {}))).await?;
        }
        Ok(guest)
    }

    fn is_awaited(&self, role: &str) -> bool {
        self.census().pools.iter().any(|pool| pool.role == role && pool.waiting > 0)
    }

    /// The wait for room has no end of its own: the planner gives the bench up when nobody wants it.
    async fn await_arrival(&self, site: &Site, machine: &Machine, role: &Role, work: &Work) -> Result<()> {
        let (mut arrival, mut waited) = (site.provider.arrive(machine, &work.progress), Duration::ZERO);
        let tick = Duration::from_millis(500);
        loop {
            if let Ok(arrived) = tokio::time::timeout(tick, &mut arrival).await {
                return arrived;
            }
            work.may_wait_for_room()?;
            waited += if work.progress.is_cramped() { Duration::ZERO } else { tick };
            ensure!(
                waited < role.boot_timeout,
                "the machine did not come up within the role's `boot_timeout` of {}: {}",
                Span(role.boot_timeout),
                work.progress.now()
            );
        }
    }

    /// Waits for the agent, and after a `cold` start for the init system too.
    pub(super) async fn await_boot(
        self: &Arc<Self>,
        site: &Site,
        machine: &Machine,
        role: &Role,
        cold: bool,
        work: &Work,
    ) -> Result<Guest> {
        let boot = async {
            let guest = self.link(site, machine.bench, role.boot_timeout).await?;
            if cold {
                let settled = tokio::time::timeout(role.boot_timeout, recipe::settle(&guest)).await;
                settled.map_err(|_| anyhow!("it did not finish booting within {}", Span(role.boot_timeout)))??;
            }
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
}
