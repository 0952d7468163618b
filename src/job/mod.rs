//! Runs: lease, upload, run, collect, recycle. The server drives each one, so a run outlives both
//! its client's connection and the server's own restart.

mod admit;
mod after;
mod aftermath;
mod archive;
mod attempt;
mod cause;
mod client;
mod collect;
pub mod commits;
mod difference;
mod drive;
mod excerpt;
mod folder;
mod installed;
mod junit;
mod log;
mod looks;
pub mod monitor;
mod notify;
pub mod outbox;
mod outcomes;
mod packages;
mod pause;
mod progress;
mod queue;
pub mod reliability;
mod request;
mod retention;
mod schedule;
mod shards;
mod start;
mod status;
mod steps;
mod stored;
mod verdict;
mod watch;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::io::AsyncRead;
use tokio::sync::Notify;
use tokio::sync::watch::Sender;

use crate::ids::RunId;
use crate::pool::{LeaseRequest, Pool, Refusal, Signals};
use crate::store::{Lease, Run, RunState, Token};
pub use admit::token_of;
pub use cause::{Cause, Commit, Event, Package, Upstream};
pub use client::client_program;
use drive::{for_good, is_for_good};
pub use excerpt::{Excerpt, Stretch};
pub use folder::{RunFile, RunFolders, inside, is_picture, shown_as};
pub use junit::document as junit_document;
pub use outcomes::{RankedTests, TestOutcome, pack_tests};
pub use progress::{StepState, StepView};
pub use queue::Observation;
pub use request::{Order, RunRequest, check_command};
pub use shards::ShardView;
pub use start::StartWish;
pub use status::{JobStatus, lacking_settings};
pub use verdict::{ERRORED, Summary};

/// Owns the leases of all jobs.
pub const JOBS_USER: &str = "jobs";

/// Where uploads go and commands start.
pub const WORK: &str = "/work";

/// What a run's own lease allows for uploading and collecting.
const OVERHEAD: Duration = Duration::from_secs(2 * 3600);

pub struct Runs {
    pool: Arc<Pool>,
    pub folders: RunFolders,
    commits: commits::Commits,
    packages: packages::Packages,
    live: Mutex<HashMap<RunId, Arc<Live>>>,
    /// Fires when a job's waiting runs may have their turn.
    turns: Signals<String>,
    /// Fires when a run has its upload or its split, and when a shard of it has ended.
    changes: Signals<RunId>,
    /// Fires when a job's run has its verdict.
    verdicts: Sender<()>,
    monitors: monitor::Monitors,
    watch_errors: Mutex<watch::WatchErrors>,
}

/// A run that is being driven.
#[derive(Default)]
struct Live {
    /// Why it is to be cancelled.
    cancelled: Sender<Option<String>>,
    heartbeat: Notify,
    /// Fires when the log grows, and turns true once the verdict is stored.
    over: Sender<bool>,
}

impl Live {
    fn cancel(&self, why: &str) {
        self.cancelled.send_modify(|reason| _ = reason.get_or_insert(why.into()));
    }

    async fn cancellation(&self) -> String {
        let mut reasons = self.cancelled.subscribe();
        reasons.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()).unwrap_or_default()
    }
}

impl Runs {
    /// Takes up the runs that an earlier server left unfinished.
    pub async fn open(pool: Arc<Pool>) -> Result<Arc<Runs>> {
        let unfinished = pool.store.unfinished_runs().await?;
        let folders = RunFolders::open(&pool.settings.data, pool.storage.clone(), &unfinished)?;
        let packages = packages::Packages::open(pool.settings.clone())?;
        let runs = Arc::new(Runs {
            pool,
            folders,
            commits: Default::default(),
            packages,
            live: Mutex::default(),
            turns: Signals::default(),
            changes: Signals::default(),
            verdicts: Sender::default(),
            monitors: Default::default(),
            watch_errors: Mutex::default(),
        });
        unfinished.into_iter().for_each(|run| runs.launch(run));
        runs.pool.spawn(runs.clone().retain());
        runs.pool.spawn(runs.clone().adopt_for_ever());
        runs.pool.spawn(runs.clone().intern_for_ever());
        runs.watch();
        runs.watch_reliability();
        runs.watch_monitors();
        runs.pool.spawn(runs.clone().deliver_for_ever());
        runs.pool.spawn(notify::watch_roles(runs.pool.clone()));
        runs.pool.spawn(notify::watch_leases(runs.pool.clone()));
        Ok(runs)
    }

    fn launch(self: &Arc<Self>, run: Run) {
        self.drive_once(run.id, Some(run));
    }

    /// Takes up a run whose commit got through although the database's answer didn't.
    fn adopt(self: &Arc<Self>, id: RunId) {
        self.drive_once(id, None);
    }

    fn drive_once(self: &Arc<Self>, id: RunId, run: Option<Run>) {
        if let Entry::Vacant(place) = self.live.lock().entry(id) {
            self.pool.spawn(self.clone().drive(id, run, place.insert(Arc::default()).clone()));
        }
    }

    async fn adopt_for_ever(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            self.pool.store.unfinished_run_ids().await.into_iter().flatten().for_each(|id| self.adopt(id));
        }
    }

    fn live(&self, id: RunId) -> Option<Arc<Live>> {
        self.live.lock().get(&id).cloned()
    }

    /// Returns the same run whenever the caller gives the same key.
    pub async fn submit(self: &Arc<Self>, caller: &Token, key: Option<&str>, request: RunRequest) -> Result<Run> {
        let id = key.map_or_else(RunId::random, |key| RunId::derived(&[&caller.user, &caller.name, key]));
        if key.is_some()
            && let Some(run) = self.pool.store.run(id).await?
        {
            self.adopt(id);
            return Ok(run);
        }
        let (order, spec) = request.check(&self.pool, caller)?;
        let (new_lease, lease, slot) = match &request.lease {
            Some(reference) => {
                let lease = self.pool.own_lease(caller, reference).await?;
                ensure!(lease.is_usable(), lease.inactive());
                let slot = request.slot_in(&lease, reference)?;
                (None, lease.id, slot)
            }
            None => {
                let wish = LeaseRequest {
                    roles: request.with.into_iter().chain(request.role).collect(),
                    name: None,
                    image: request.image,
                    reference: request.reference,
                    with_secrets: request.with_secrets,
                    priority: request.priority,
                    ttl: request.timeout.0 + OVERHEAD,
                    wait: request.wait.0,
                    require_current: request.require_current,
                    personal: false,
                    tentative: false,
                };
                let new = self.pool.draft_lease(caller, wish).await?;
                let (id, last) = (new.id, new.slots.len() - 1);
                (Some(new), id, last)
            }
        };
        let run = Run { id, batch: id, lease: Some(lease), ..Run::new(slot, serde_json::to_string(&order)?) };
        self.folders.put_spec(run.id, &spec).await?;
        let (store, terms) = (&self.pool.store, self.pool.terms());
        let opened = match new_lease.as_ref().filter(|_| order.is_sharded()) {
            Some(lease) => async { store.open_sharded_run(&run, &shards::draft(&run, lease)?, &terms).await }.await,
            None => store.open_run(&run, new_lease.as_ref(), &terms).await,
        };
        if let Err(error) = opened {
            // The commit may have got through, or a repeat of the request may have come first.
            let stored = self.pool.store.run(id).await?;
            return stored.ok_or(error).inspect(|_| self.adopt(id)).inspect_err(|_| self.folders.clear_pending(id));
        }
        self.launch(run.clone());
        Ok(run)
    }

    pub async fn get(&self, id: RunId) -> Result<Run> {
        Ok(self.pool.store.run(id).await?.ok_or_else(|| Refusal::NotFound(format!("there is no run {id}")))?)
    }

    pub async fn lease_of(&self, run: &Run) -> Result<Option<Lease>> {
        match run.lease {
            Some(lease) => self.pool.lease_by_id(lease).await.map(Some),
            None => Ok(None),
        }
    }

    /// For a caller who means to steer it.
    pub async fn own(&self, caller: &Token, id: RunId) -> Result<Run> {
        let run = self.get(id).await?;
        let whole = self.whole(&run).await?;
        whole.job.iter().try_for_each(|job| caller.may_steer(job))?;
        // A job's runs are everybody's.
        if let Some(lease) = run.lease.filter(|_| whole.job.is_none()) {
            caller.may_use(&self.pool.lease_by_id(lease).await?)?;
        }
        Ok(run)
    }

    pub async fn upload(&self, run: Run, archive: impl AsyncRead + Unpin) -> Result<()> {
        let id = run.id;
        ensure!(Order::of(&run)?.upload, Refusal::Conflict(format!("run {id} was started without `upload`")));
        // An upload that is repeated after a lost answer is no error.
        if run.state == RunState::Queued && !self.folders.upload(id).exists() {
            self.folders.put_upload(id, archive, self.pool.settings.runs.max_upload).await?;
        } else {
            tokio::io::copy(&mut { archive }, &mut tokio::io::sink()).await?;
        }
        match self.live(id) {
            Some(_) => self.changes.fire(&id),
            None => self.folders.clear_pending(id),
        }
        Ok(())
    }

    pub fn heartbeat(&self, id: RunId) {
        self.live(id).inspect(|live| live.heartbeat.notify_one());
    }

    /// Cancels all of a job's runs that are not over.
    pub async fn cancel_all(&self, job: &str) -> Result<()> {
        let mut runs = self.pool.store.unfinished_runs().await?;
        runs.retain(|run| run.job.as_deref() == Some(job));
        if runs.is_empty() {
            self.job(job)?;
        }
        // At once, or each that ends would let the next one start.
        futures_util::future::try_join_all(runs.iter().map(|run| self.cancel(run.id))).await.map(drop)
    }

    /// Returns once the run is over. One that has its verdict already keeps it.
    pub async fn cancel(&self, id: RunId) -> Result<Run> {
        if let Some(live) = self.live(id) {
            live.cancel("the run was cancelled");
            live.over.subscribe().wait_for(|over| *over).await?;
        }
        self.get(id).await
    }
}
