//! One task for each watched repository. A poll, a webhook and a changed job all say "look now".

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use git2::Oid;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::changes::{Kind, LOOKED, TAGS, prefix, unmatched};
use super::copy::RepoCopy;
use super::forge::Request;
use super::hook::Hint;
use super::look::{Look, pushes};
use crate::job::Runs;
use crate::lab::{Address, Job};

const MAX_HINTS: usize = 100;
/// How often to look again, with growing pauses, for what a webhook has announced.
const RECHECKS: u32 = 5;

pub struct Watcher {
    pub address: Address,
    state: Mutex<State>,
    wake: Notify,
    stop: CancellationToken,
}

#[derive(Default)]
struct State {
    jobs: Vec<Arc<Job>>,
    /// Counts the changes to what the jobs watch.
    revision: u64,
    expected: Vec<(String, Oid)>,
    rechecks: u32,
    requests: Vec<Request>,
    /// The requests that webhooks have called closed, until their runs are withdrawn.
    closed: Vec<u64>,
    /// By job, what is wrong with its filters.
    unmatched: BTreeMap<String, String>,
}

fn remember<T>(list: &mut Vec<T>, new: Option<T>) {
    list.extend(new);
    list.drain(..list.len().saturating_sub(MAX_HINTS));
}

impl Watcher {
    fn new(address: Address) -> Watcher {
        Watcher { address, state: Mutex::default(), wake: Notify::new(), stop: CancellationToken::new() }
    }

    pub fn hint(&self, hint: &Hint) {
        let mut state = self.state.lock();
        remember(&mut state.expected, hint.expected.clone());
        remember(&mut state.requests, hint.request.clone());
        remember(
            &mut state.closed,
            hint.request.as_ref().filter(|request| !request.open).map(|request| request.number),
        );
        state.rechecks = 0;
        self.wake.notify_one();
    }

    fn assign(&self, jobs: Vec<Arc<Job>>) {
        let watched = |jobs: &[Arc<Job>]| jobs.iter().map(|job| (job.name.clone(), job.on.push.clone())).collect();
        let mut state = self.state.lock();
        let (before, now): (Vec<_>, Vec<_>) = (watched(&state.jobs), watched(&jobs));
        state.jobs = jobs;
        if before != now {
            state.revision += 1;
            self.wake.notify_one();
        }
    }

    async fn watch(&self, runs: Arc<Runs>) {
        let (hasher, mut settled, mut failures) = (RandomState::new(), None, 0u32);
        // The first pause is shorter, so that repositories aren't all polled at the same moment.
        let mut share = (hasher.hash_one(&self.address) % 1000 + 1) as f64 / 1000.0;
        self.wake.notified().await;
        loop {
            // Boxed, so that a resting watcher is small.
            let looked = Box::pin(self.look(&runs, &hasher, &mut settled)).await;
            failures = if looked.is_ok() { 0 } else { failures + 1 };
            let pause = {
                let (mut state, repository) = (self.state.lock(), self.address.identity());
                for job in &state.jobs {
                    runs.watched(&job.name, &self.address.to_string(), looked.as_ref().err());
                }
                let polls = state.jobs.iter().flat_map(|job| pushes(job, &repository)).map(|push| push.poll.0);
                let poll = polls.min().unwrap_or(Duration::MAX);
                if state.rechecks == RECHECKS {
                    state.expected.clear();
                }
                match (failures, state.expected.is_empty()) {
                    (0, true) => poll.mul_f64(std::mem::replace(&mut share, 1.0)),
                    (0, false) => {
                        state.rechecks += 1;
                        poll.min(Duration::from_millis(250 << state.rechecks))
                    }
                    _ => poll.min(Duration::from_secs(1 << failures.min(20))),
                }
            };
            _ = tokio::time::timeout(pause, self.wake.notified()).await;
        }
    }

    /// `settled` is a hash of the last listing that was dealt with, which spares the store.
    async fn look(&self, runs: &Arc<Runs>, hasher: &RandomState, settled: &mut Option<u64>) -> Result<()> {
        let copy = &RepoCopy::open(&runs.pool.settings, &self.address)?;
        let listing = runs.commits.lister.list(&runs.commits.clients, copy).await.context("cannot list its refs")?;
        let (jobs, told, closed, hash) = {
            let mut state = self.state.lock();
            // For a tag, a webhook names the tag's own object.
            state.expected.retain(|(name, id)| listing.get(name).is_none_or(|at| at != id && !name.starts_with(TAGS)));
            (
                state.jobs.clone(),
                state.requests.clone(),
                state.closed.clone(),
                hasher.hash_one((&listing, state.revision)),
            )
        };
        let look = Look { runs, copy, listing, told: &told, requests: BTreeMap::new() };
        for number in closed {
            look.withdraw(number).await?;
            self.state.lock().closed.retain(|closed| *closed != number);
        }
        if settled.take() != Some(hash) {
            let repository = self.address.identity();
            let check = |job: &Arc<Job>| Some((job.name.clone(), unmatched(&pushes(job, &repository), &look.listing)?));
            let unmatched = jobs.iter().filter_map(check).collect();
            self.state.lock().unmatched = unmatched;
            if look.start_runs(&jobs).await? {
                return Ok(());
            }
        }
        *settled = Some(hash);
        Ok(())
    }
}

impl Runs {
    pub(in crate::job) async fn follow_commits(self: Arc<Self>) {
        let mut lab = self.pool.lab_changes();
        loop {
            if let Err(error) = self.forget_unwatched().await {
                warn!("cannot forget the refs that no job watches: {error:#}");
            }
            self.assign_watchers();
            if lab.changed().await.is_err() {
                return;
            }
        }
    }

    /// By repository, why a job's filter can start nothing there.
    pub(in crate::job) fn unmatched_filters(&self, job: &Job) -> Vec<(String, String)> {
        let watchers = self.commits.watchers.lock();
        let watchers = job.on.push.iter().filter_map(|push| watchers.get(&push.repo.identity()));
        let why = |watcher: &Watcher| watcher.state.lock().unmatched.get(&job.name).cloned();
        watchers.filter_map(|watcher| Some((watcher.address.to_string(), why(watcher)?))).collect()
    }

    fn assign_watchers(self: &Arc<Self>) {
        let mut wanted = BTreeMap::<String, (Address, Vec<Arc<Job>>)>::new();
        for job in self.jobs() {
            for push in &job.on.push {
                let (_, jobs) = wanted.entry(push.repo.identity()).or_insert((push.repo.clone(), Vec::new()));
                if jobs.last().is_none_or(|last| last.name != job.name) {
                    jobs.push(job.clone());
                }
            }
        }
        let mut watchers = self.commits.watchers.lock();
        let is_wanted = |repository: &String, watcher: &Watcher| {
            wanted.get(repository).is_some_and(|(address, _)| *address == watcher.address)
        };
        watchers
            .extract_if(|repository, watcher| !is_wanted(repository, watcher))
            .for_each(|(_, old)| old.stop.cancel());
        for (repository, (address, jobs)) in wanted {
            let start = || {
                let (watcher, runs) = (Arc::new(Watcher::new(address)), self.clone());
                let own = watcher.clone();
                self.pool.spawn(async move { _ = own.stop.run_until_cancelled(own.watch(runs)).await });
                watcher
            };
            watchers.entry(repository).or_insert_with(start).assign(jobs);
        }
    }

    /// So that watching them again begins with a first look. A broken job keeps its refs, and
    /// catches up once it is mended.
    async fn forget_unwatched(&self) -> Result<()> {
        let (store, roles) = (&self.pool.store, self.pool.roles());
        for (name, looked, value) in store.all_observed(LOOKED).await? {
            let repository = looked.splitn(3, ' ').last().unwrap_or_default();
            let kind = Kind::ALL.into_iter().find(|kind| kind.looked_key(repository) == looked);
            let is_kept = match roles.catalog.jobs().get(&name) {
                Some(Ok(job)) => kind.is_some_and(|kind| kind.is_watched(&pushes(job, repository))),
                Some(Err(_)) => true,
                None => false,
            };
            if is_kept {
                continue;
            }
            let prefix = prefix(repository);
            let refs = store.observed(&name, &prefix).await?;
            let refs = refs.iter().filter(|(key, _)| Kind::of(&key[prefix.len()..]) == kind);
            let mut tx = store.begin().await?;
            for (key, value) in refs.chain([(&looked, &value)]).collect::<Vec<_>>() {
                store.swap_observed(&mut tx, (&name, key), Some(value), None).await?;
            }
            tx.commit().await?;
        }
        Ok(())
    }
}
