//! Removes old logs, files, packages, repositories and snapshots. A run's verdict and tests stay, and
//! so does all that an unfinished run has or needs.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::task::spawn_blocking;
use tracing::{debug, warn};

use super::{Cause, Order, Runs};
use crate::ids::RunId;
use crate::moment::Moment;
use crate::pool::{Refusal, SnapshotSizes};
use crate::settings::Unused;
use crate::store::Blob;

/// Covers a clock that is set back, and the time between fetching a package and queueing its run.
const SLACK: Duration = Duration::from_secs(3600);
const MEMORY: Duration = Duration::from_hours(90 * 24);

impl Runs {
    pub(super) async fn retain(self: Arc<Self>) {
        let (mut measured_until, mut sizes) = (Moment::default(), SnapshotSizes::new());
        loop {
            tokio::time::sleep(self.pool.settings.check_every.0).await;
            let outcomes = [
                self.measure(&mut measured_until).await,
                self.expire().await,
                self.tidy_storage().await,
                self.expire_caches().await,
                self.forget().await,
                self.pool.expire_snapshots(&mut sizes).await,
                self.pool.expire_layers().await,
            ];
            for error in outcomes.into_iter().filter_map(Result::err) {
                warn!("cannot apply `retention`: {error:#}");
            }
        }
    }

    /// Only finished runs are measured, and only what is measured can expire.
    async fn measure(self: &Arc<Self>, until: &mut Moment) -> Result<()> {
        loop {
            let since = *until - SLACK;
            let (now, finished) = (Moment::now(), self.pool.store.unmeasured_runs(since).await?);
            if finished.is_empty() {
                *until = now;
                return Ok(());
            }
            let mut sizes = Vec::new();
            for (run, at) in finished {
                for blob in [Blob::Log, Blob::Files] {
                    sizes.push((run, at, blob, self.folders.size(run, blob).await?));
                }
            }
            self.pool.store.add_blobs(&sizes).await?;
        }
    }

    async fn expire(self: &Arc<Self>) -> Result<()> {
        let (store, settings, now) = (&self.pool.store, &self.pool.settings, Moment::now());
        let unfinished = store.unfinished_runs().await?;
        let mut inherited = HashSet::new();
        for follower in &unfinished {
            for run in Cause::of(follower)?.and_then(|cause| cause.after).into_iter().flat_map(|after| after.runs) {
                inherited.extend(self.parts(run).await?);
            }
        }
        let mut unjoined = HashSet::new();
        for run in unfinished.iter().filter(|run| Order::of(run).is_ok_and(|order| order.is_sharded())) {
            unjoined.extend(self.parts(run.id).await?);
        }
        for blob in [Blob::Log, Blob::Files] {
            let (total, oldest) = store.blobs(blob).await?;
            let unused = oldest
                .into_iter()
                .map(|(what, finished_at, size)| Unused { what, unused_for: now.since(finished_at), size: size as u64 })
                // The client of a run that has just ended is still fetching.
                .filter(|run| run.unused_for > settings.check_every.0)
                .filter(|run| blob == Blob::Log || !inherited.contains(&run.what))
                .filter(|run| !unjoined.contains(&run.what))
                .collect();
            let excess = match blob {
                Blob::Log => settings.retention.logs.excess(unused, total),
                Blob::Files => settings.retention.artifacts.excess(unused, total),
            };
            for run in excess {
                debug!(%run, ?blob, "expired");
                store.expire_blob(run, blob).await?;
                // One that is stuck must not keep the others from going.
                match self.folders.remove(run, blob).await {
                    Ok(()) => store.blob_removed(run, blob).await?,
                    Err(error) => warn!(%run, "cannot apply `retention`: {error:#}"),
                }
            }
        }
        Ok(())
    }

    /// Packages and repositories.
    async fn expire_caches(self: &Arc<Self>) -> Result<()> {
        let (now, unfinished) = (Moment::now(), self.pool.store.unfinished_runs().await?);
        let oldest = unfinished.iter().map(|run| now.since(run.created_at)).max();
        let (runs, spared) = (self.clone(), oldest.unwrap_or_default() + SLACK);
        spawn_blocking(move || runs.packages.sweep(spared).and(runs.prune_copies(spared))).await?
    }

    /// Drops the rows about jobs, refs, lab commits and test files that are long gone.
    async fn forget(&self) -> Result<()> {
        let (store, roles) = (&self.pool.store, self.pool.roles());
        let before = Moment::now() - MEMORY;
        store.forget_standings(before, |job| roles.catalog.jobs().contains_key(job)).await?;
        store.forget_broken_changes(before).await?;
        store.forget_file_durations(before).await?;
        store.forget_test_health(before).await?;
        self.forget_removed_pauses().await
    }

    /// Refuses to show what has expired as if it were empty.
    pub async fn still_has(&self, run: RunId, blob: Blob) -> Result<()> {
        let mut expired = None;
        for part in if blob == Blob::Files { self.parts(run).await? } else { vec![run] } {
            expired = expired.or(self.pool.store.blob_expired_at(part, blob).await?);
        }
        let Some(at) = expired else { return Ok(()) };
        let (what, key) = if blob == Blob::Log { ("log", "logs") } else { ("files", "artifacts") };
        bail!(Refusal::Gone(format!(
            "the {what} of run {run} expired at {at} (`retention.{key}` in the server's settings); its verdict and tests are kept"
        )))
    }
}
