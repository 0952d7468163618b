//! The packages that a job's benches had after its steps, so that a re-run can name those that differ.

use std::time::Duration;

use anyhow::{Context, Result};
use tracing::warn;

use super::attempt::Attempt;
use super::difference::Difference;
use crate::recipe;
use crate::storage::patiently;
use crate::store::Lease;

const PATIENCE: Duration = Duration::from_secs(60);
const SHOWN: usize = 50;

impl Attempt<'_> {
    /// Returns notes. A bench that a test has broken just has no list.
    pub async fn compare_packages(&self, lease: &Lease) -> Vec<String> {
        let compare = |slot| async move {
            let compared = self.compare(lease, slot).await;
            compared.inspect_err(|error| warn!(run = %self.run.id, "cannot list a bench's packages: {error:#}"))
        };
        // The first shard stands for all.
        let is_first = self.driver.order.shard.is_none_or(|index| index == 0);
        let slots = (0..lease.slots.len()).filter(|_| self.cause.is_some() && is_first);
        futures_util::future::join_all(slots.map(compare)).await.into_iter().flatten().flatten().collect()
    }

    async fn compare(&self, lease: &Lease, slot: usize) -> Result<Option<String>> {
        let (runs, order) = (self.driver.runs, &self.driver.order);
        let list = async { recipe::installed(&runs.pool.reach(lease.leased(slot)?).await?).await };
        let now = tokio::time::timeout(PATIENCE, list).await.context("no answer")??;
        runs.folders.put_packages(self.driver.whole_id(), slot, &now).await?;
        let Some(former) = self.cause.as_ref().and_then(|cause| cause.rerun_of) else { return Ok(None) };
        let bench = order.bench_name(slot).map(|name| format!(" on {name}")).unwrap_or_default();
        Ok(match patiently(|| runs.folders.packages(former, slot)).await? {
            Some(before) => {
                differences(&before, &now).map(|all| format!("packages{bench} differ from run {former}'s: {all}"))
            }
            None => Some(format!("packages{bench} were not compared: run {former} has no list of them")),
        })
    }
}

fn differences(before: &str, after: &str) -> Option<String> {
    let all: Vec<_> =
        Difference::of_packages(before, after).iter().map(|one| format!("{:.200}", one.words())).collect();
    let rest = all.len().checked_sub(SHOWN + 1).map(|more| format!(", and {} more", more + 1)).unwrap_or_default();
    (!all.is_empty()).then(|| format!("{}{rest}", all[..all.len().min(SHOWN)].join(", ")))
}
