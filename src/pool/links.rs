//! The open connection to each bench's agent, and the watch on its health.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use benchyard_agent::protocol::SET_UP;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{Leased, Pool, Refusal, Site};
use crate::guest::Guest;
use crate::ids::BenchId;
use crate::progress::Progress;
use crate::recipe::Applier;
use crate::store::{BenchState, Phase, Snapshot};
use crate::units::Span;

/// How long a leased bench may be silent before work on it fails. Its lease stays.
pub const LEASED_PATIENCE: Duration = Duration::from_secs(60);
/// Idle benches are cheap to replace.
pub const IDLE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Stopped(pub String);

#[derive(Debug, thiserror::Error)]
#[error("the connection was given up")]
struct Closed;

/// A request to an agent, which may never answer.
pub async fn answered<T, E: Into<anyhow::Error>>(
    patience: Duration,
    request: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    timeout(patience, request).await.context("its agent does not answer")?.map_err(Into::into)
}

/// The channel is exclusive, so connecting is done under each bench's own lock.
#[derive(Default)]
pub struct Links(Mutex<HashMap<BenchId, Arc<Link>>>);

#[derive(Default)]
struct Link {
    connecting: tokio::sync::Mutex<()>,
    guest: Mutex<Option<Guest>>,
    relinking: AtomicBool,
    /// An attempt that went on would take the channel from the next one.
    closed: CancellationToken,
}

impl Links {
    fn open(&self, bench: BenchId) -> Option<Guest> {
        self.0.lock().get(&bench)?.guest.lock().clone().filter(|guest| !guest.is_closed())
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// Ends all that is going on with the bench.
    pub fn close(&self, bench: BenchId) {
        let Some(link) = self.0.lock().remove(&bench) else { return };
        link.closed.cancel();
        link.guest.lock().take().inspect(Guest::close);
    }
}

impl Pool {
    /// The open connection, or a new one. Keeps trying for as long as the machine runs.
    pub(super) async fn link(self: &Arc<Self>, site: &Site, bench: BenchId, patience: Duration) -> Result<Guest> {
        let link = self.links.0.lock().entry(bench).or_default().clone();
        let mut last_failure = None;
        let connect = async {
            let _alone = link.connecting.lock().await;
            if let Some(guest) = self.links.open(bench) {
                return Ok(guest);
            }
            loop {
                let greet = async { anyhow::Ok(Guest::greet(site.provider.connect(bench).await?, site.epoch).await?) };
                match greet.await {
                    Ok(guest) => {
                        *link.guest.lock() = Some(guest.clone());
                        self.spawn(self.clone().watch(bench, guest.clone()));
                        return Ok(guest);
                    }
                    Err(error) => last_failure = Some(error),
                }
                if matches!(site.provider.is_running(bench).await, Ok(false)) {
                    bail!(Stopped(site.provider.fate(bench).unwrap_or("its machine has stopped".into())));
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let connected =
            timeout(patience, async { link.closed.run_until_cancelled(connect).await.ok_or(Closed)? }).await;
        connected.unwrap_or_else(|_| {
            let cause = last_failure.map(|error| format!(" ({error:#})")).unwrap_or_default();
            Err(anyhow!("its agent did not answer within {}{cause}", Span(patience)))
        })
    }

    /// The connection to a bench that is leased. Waits while it boots.
    pub async fn reach(self: &Arc<Self>, Leased { bench, snapshot }: Leased) -> Result<Guest> {
        if let Some(guest) = self.links.open(bench) {
            return Ok(guest);
        }
        let site = self.site(&self.store.snapshot(snapshot).await?.provider)?;
        loop {
            self.await_running(bench).await?;
            let connect = async {
                let guest = self.link(site, bench, LEASED_PATIENCE).await?;
                let set_up = answered(LEASED_PATIENCE, guest.exists(SET_UP)).await?;
                anyhow::Ok(set_up.then_some(guest))
            };
            match connect.await {
                // It may have been released while we connected.
                Ok(Some(guest)) if self.state_of(bench).await? == Some(BenchState::Leased) => return Ok(guest),
                Ok(Some(_)) => self.links.close(bench),
                // It has rebooted by itself.
                Ok(None) => _ = self.shift(bench, Phase::Running, Phase::Booting, None).await?,
                Err(error) if error.is::<Closed>() => {}
                Err(error) if error.is::<Stopped>() => {
                    self.stopped(site, bench, Phase::Running, &error.to_string()).await?
                }
                Err(error) if site.is_away().await => {
                    bail!(Refusal::Away(format!(
                        "cannot reach bench {bench}: provider {} is away: {error:#}",
                        site.name
                    )))
                }
                Err(error) => bail!(Refusal::Unreachable(format!("cannot reach bench {bench}: {error:#}"))),
            }
        }
    }

    /// Keeps a leased bench connected: a VM's network needs it, and a stopped machine is noticed.
    pub(super) fn relink(self: &Arc<Self>, leased: Leased) {
        let bench = leased.bench;
        let link = self.links.0.lock().entry(bench).or_default().clone();
        if self.links.open(bench).is_none() && !link.relinking.swap(true, Ordering::Relaxed) {
            let pool = self.clone();
            self.spawn(async move {
                if let Err(error) = pool.reach(leased).await {
                    tracing::info!("{error:#}");
                }
                // A guest that hangs up at once must not keep us busy.
                tokio::time::sleep(Duration::from_secs(1)).await;
                link.relinking.store(false, Ordering::Relaxed);
                pool.wake();
            });
        }
    }

    async fn state_of(&self, bench: BenchId) -> Result<Option<BenchState>> {
        Ok(self.store.bench(bench).await?.map(|bench| bench.state))
    }

    /// Takes a warm bench off offer the moment its connection ends or a check fails.
    fn watch(self: Arc<Self>, bench: BenchId, guest: Guest) -> futures_util::future::BoxFuture<'static, ()> {
        Box::pin(async move {
            let checks = async {
                loop {
                    tokio::time::sleep(self.settings.check_every.0).await;
                    match self.check(bench, &guest).await {
                        Ok(true) => {}
                        Ok(false) => return guest.close(),
                        Err(error) => warn!(%bench, "cannot check a bench: {error:#}"),
                    }
                }
            };
            tokio::select! {
                biased;
                () = guest.closed() => {}
                () = checks => {}
            }
            match self.store.move_bench(bench, BenchState::Warm, BenchState::Unchecked).await {
                Ok(_) => self.wake_soon(),
                Err(error) => warn!(%bench, "cannot record a lost connection: {error:#}"),
            }
        })
    }

    /// False if the connection is dead.
    async fn check(&self, bench: BenchId, guest: &Guest) -> Result<bool> {
        let Some(found) = self.store.bench(bench).await? else { return Ok(false) };
        if found.state != BenchState::Warm {
            return Ok(matches!(timeout(LEASED_PATIENCE, guest.ping()).await, Ok(Ok(()))));
        }
        let snapshot = self.store.snapshot(found.snapshot).await?;
        if let Err(error) = self.examine(&snapshot, guest).await
            && !self.site(&snapshot.provider)?.is_away().await
            && self.store.move_bench(bench, BenchState::Warm, BenchState::Destroying).await?
        {
            warn!(%bench, role = snapshot.role, "replacing an idle bench: {error:#}");
            self.wake();
        }
        Ok(true)
    }

    /// Whether an idle bench still answers and is still ready.
    pub(super) async fn examine(&self, snapshot: &Snapshot, guest: &Guest) -> Result<()> {
        let role = self.lab.role_of(snapshot).await?;
        let set_up = answered(IDLE_PATIENCE, guest.exists(SET_UP)).await?;
        anyhow::ensure!(set_up, "it has rebooted");
        if role.ready.is_some() {
            let (kind, progress) = (self.site(&snapshot.provider)?.provider.kind(), Progress::default());
            let patience = role.ready_timeout.min(IDLE_PATIENCE);
            let ready = async {
                Applier::new(guest, &role, kind, &self.settings, &progress).await?.await_ready(patience).await
            };
            answered(LEASED_PATIENCE, ready).await?;
        }
        Ok(())
    }
}
