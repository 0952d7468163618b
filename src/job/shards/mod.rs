//! A sharded run does no work itself. Each of its shards is a run with a lease of its own, so shards
//! wait, start over and outlive a restart as any run does, and a small pool serves them in turn.

mod durations;
mod join;
mod share;
mod split;

use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::progress::Progress;
use super::{Order, RunFile, Runs, Summary};
use crate::ids::{BenchId, LeaseId, RunId};
use crate::moment::Moment;
use crate::pool::{MAX_WAIT, Waiting};
use crate::results::Counts;
use crate::storage::Pieces;
use crate::store::{LeaseState, NewLease, Run, RunState};
pub use join::ShardEnd;
pub use share::{Share, check_placeholder};

/// Why a shard is cancelled when there are more shards than files.
pub const SPARE: &str = "no test file was left for it";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sharding {
    pub count: u32,
    pub test_files: Vec<String>,
    /// Runs of one scope learn from each other's durations.
    pub scope: String,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct ShardView {
    /// A shard is a run, with its own log, steps and tests.
    pub id: RunId,
    pub state: RunState,
    /// How many test files it has; 0 until it starts.
    pub files: usize,
    pub tests: Counts,
    pub bench: Option<BenchId>,
    pub waiting: Option<Waiting>,
    /// While its bench is kept for a look.
    pub kept_until: Option<Moment>,
    pub started_at: Option<Moment>,
    pub finished_at: Option<Moment>,
}

/// Where a shard's files are among the run's.
pub fn folder(index: usize) -> String {
    format!("shard-{}", index + 1)
}

/// How long a shard waits for a bench that `before` others may each have first.
pub fn wait_behind(before: u32, wait: Duration, order: &Order) -> Duration {
    (wait + order.timeout.0 * before).min(MAX_WAIT)
}

/// The shards of a run, each with a lease like the given one, which is the first's.
pub fn draft(run: &Run, first: &NewLease) -> Result<Vec<(Run, NewLease)>> {
    let mut order = Order { heartbeat: false, ..Order::of(run)? };
    let (count, now) = (order.sharding.as_ref().context("it has no shards")?.count, Moment::now());
    let shard = |index: u32| {
        let id = if index == 0 { first.id } else { LeaseId::random() };
        let mut lease = NewLease { id, wait: wait_behind(index, first.wait, &order), ..first.clone() };
        lease.slots.iter_mut().for_each(|(name, _)| *name = name.replace(&first.id.suffix(), &id.suffix()));
        order.shard = Some(index as usize);
        let shard = Run {
            parent: Some(run.id),
            cause: run.cause.clone(),
            lease: Some(id),
            // Their order goes by this.
            created_at: now + Duration::from_micros(index.into()),
            ..Run::new(run.slot, serde_json::to_string(&order)?)
        };
        Ok((shard, lease))
    };
    (0..count).map(shard).collect()
}

impl Runs {
    /// The run itself, unless it is a shard.
    pub(super) async fn whole(&self, run: &Run) -> Result<Run> {
        match run.parent {
            Some(whole) => self.get(whole).await,
            None => Ok(run.clone()),
        }
    }

    /// Those that hold a run's files: its shards, or else itself.
    pub(super) async fn parts(&self, id: RunId) -> Result<Vec<RunId>> {
        let shards = self.pool.store.shards(id).await?;
        Ok(if shards.is_empty() { vec![id] } else { shards.iter().map(|shard| shard.id).collect() })
    }

    /// A run's shards, and those that are left without a file.
    async fn needed_and_spare(&self, id: RunId) -> Result<(Vec<Run>, Vec<Run>)> {
        // In this order, or a shard that has found itself spare could be taken for a cancelled one.
        let mut needed = self.pool.store.shards(id).await?;
        let count = self.pool.store.needed_shards(id).await?.map_or(needed.len(), |count| count.min(needed.len()));
        let spare = needed.split_off(count);
        Ok((needed, spare))
    }

    pub async fn files(&self, id: RunId) -> Result<Vec<RunFile>> {
        let mut files = Vec::new();
        for part in self.parts(id).await? {
            files.extend(self.folders.list(part).await?);
        }
        Ok(files)
    }

    pub async fn file(&self, id: RunId, path: &str) -> Result<Pieces> {
        let (parts, top) = (self.parts(id).await?, path.split('/').next().unwrap_or_default());
        let holder = parts.into_iter().enumerate().find(|(index, _)| folder(*index) == top);
        self.folders.file(holder.map_or(id, |(_, part)| part), path).await
    }

    pub async fn shard_views(&self, id: RunId) -> Result<Vec<ShardView>> {
        let mut views = Vec::new();
        for shard in self.needed_and_spare(id).await?.0 {
            let (summary, share) = (Summary::of(&shard)?, Progress::of(&shard)?.share);
            let waits = !shard.state.is_final() && shard.bench.is_none();
            let lease = if waits || summary.kept { self.lease_of(&shard).await? } else { None };
            views.push(ShardView {
                id: shard.id,
                state: shard.state,
                files: summary.shard.map(|end| end.files).or(share.map(|share| share.files.len())).unwrap_or_default(),
                tests: summary.tests,
                bench: shard.bench,
                waiting: lease.as_ref().filter(|_| waits).and_then(|lease| self.pool.waiting(lease)),
                kept_until: lease.filter(|lease| !waits && lease.state == LeaseState::Active).map(|kept| kept.deadline),
                started_at: shard.started_at,
                finished_at: shard.finished_at,
            });
        }
        Ok(views)
    }
}
