//! One look at a repository, for all jobs that watch it. A commit is fetched before its run is
//! queued, so no later force-push can take it away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use git2::Oid;
use tracing::{debug, info, warn};

use super::changes::{BRANCHES, Change, Kind, LOOKED, Seen, prefix};
use super::copy::{RepoCopy, Since};
use super::forge::{Project, Request};
use super::listing::Listing;
use super::top_up::top_up;
use crate::job::{Cause, Commit, Observation, Runs};
use crate::lab::{Job, Push};

const API_TRIES: u32 = 3;

pub struct Look<'a> {
    pub runs: &'a Arc<Runs>,
    pub copy: &'a RepoCopy,
    pub listing: Listing,
    /// What signed webhooks said, oldest first.
    pub told: &'a [Request],
    /// By ref.
    pub requests: BTreeMap<String, Request>,
}

pub fn pushes<'a>(job: &'a Job, repository: &str) -> Vec<&'a Push> {
    job.on.push.iter().filter(|push| push.repo.identity() == repository).collect()
}

impl Look<'_> {
    /// True if a ref had moved since the listing.
    pub async fn start_runs(mut self, jobs: &[Arc<Job>]) -> Result<bool> {
        let (store, repository) = (&self.runs.pool.store, self.copy.address.identity());
        let (mut watchers, mut wanted) = (Vec::new(), BTreeSet::new());
        for job in jobs {
            let seen = Seen {
                refs: store.observed(&job.name, &prefix(&repository)).await?,
                looked: store.observed(&job.name, LOOKED).await?,
                repository: repository.clone(),
            };
            let pushes = pushes(job, &repository);
            for change in seen.changes(&pushes, &self.listing) {
                let Some(head) = change.to.filter(|_| !change.first_look) else { continue };
                self.describe(&change.reference, head).await;
                let concerned = change.concerns(&pushes, self.requests.get(&change.reference));
                let filtered = concerned.iter().any(|push| !push.paths.is_empty());
                wanted.extend(filtered.then(|| self.base(&change)));
                wanted.extend((!concerned.is_empty()).then_some(change.reference));
            }
            watchers.push((job, pushes, seen));
        }
        let mut moved = false;
        if !wanted.is_empty() && !self.tops_up(&wanted).await {
            let names = wanted.clone();
            let fetched = self.copy.blocking(move |copy| copy.fetch(&names)).await?;
            // A ref that has moved meanwhile counts where it was fetched.
            for name in wanted {
                moved |= fetched.get(&name) != self.listing.get(&name);
                match fetched.get(&name) {
                    Some(id) => self.listing.insert(name, *id),
                    None => self.listing.remove(&name),
                };
            }
        }
        for (job, pushes, seen) in watchers {
            let mut observations = seen.first_looks(&pushes);
            let is_new = !observations.is_empty();
            for change in seen.changes(&pushes, &self.listing) {
                observations.push(self.judge(&pushes, change).await?);
            }
            if !observations.is_empty() {
                let queued = self.runs.observe(job, observations).await?;
                ensure!(queued.is_some(), "the stored refs changed during the look");
            }
            if is_new {
                info!("job {} now watches {}", job.name, self.copy.address);
            }
        }
        Ok(moved)
    }

    async fn tops_up(&self, names: &BTreeSet<String>) -> bool {
        let refs = names.iter().filter_map(|name| Some((name.clone(), *self.listing.get(name)?))).collect();
        let topped_up = top_up(&self.runs.commits.clients, self.copy, refs).await;
        topped_up.inspect_err(|why| debug!("{} needs a whole fetch: {why:#}", self.copy.address)).is_ok()
    }

    /// Ends a closed request's runs that await approval, or the end of a pause.
    pub async fn withdraw(&self, number: u64) -> Result<()> {
        // The delivery may be a late one, and the request open again.
        if self.ask_forge(number).await.is_ok_and(|request| request.open) {
            return Ok(());
        }
        let (store, prefix) = (&self.runs.pool.store, prefix(&self.copy.address.identity()));
        for reference in self.listing.keys().filter(|name| Request::number_in(name) == Some(number)) {
            let lane = format!("{prefix}{reference}");
            store.drop_deferred(&lane).await?;
            for run in store.unfinished_runs().await?.iter().filter(|run| run.held && run.lane.as_ref() == Some(&lane))
            {
                self.runs.live(run.id).inspect(|live| live.cancel("its request was closed"));
            }
        }
        Ok(())
    }

    /// Finds out what a ref's request aims at and where it comes from, if the ref is a request's.
    async fn describe(&mut self, reference: &str, head: Oid) {
        let Some(number) = Request::number_in(reference).filter(|_| !self.requests.contains_key(reference)) else {
            return;
        };
        let request = match self.told.iter().rfind(|told| told.number == number && told.head == Some(head)) {
            Some(told) => told.clone(),
            None => self.ask_forge(number).await.unwrap_or_else(|error| {
                warn!("request #{number} of {} counts as a fork's: {error:#}", self.copy.address);
                Request::unknown(number)
            }),
        };
        self.requests.insert(reference.into(), request);
    }

    async fn ask_forge(&self, number: u64) -> Result<Request> {
        let project = Project::of(&self.runs.pool.settings, &self.runs.commits.clients, &self.copy.address)?;
        let mut tries = 1;
        loop {
            let is_passing = |error: &anyhow::Error| {
                let failed = error.downcast_ref::<reqwest::Error>();
                failed.is_some_and(|error| error.status().is_none_or(|status| status.is_server_error()))
            };
            match project.request(number).await {
                Err(error) if tries < API_TRIES && is_passing(&error) => tries += 1,
                answer => return answer,
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// The ref that a new branch or a request is compared with.
    fn base(&self, change: &Change) -> String {
        let target = self.requests.get(&change.reference).and_then(|request| request.target.as_ref());
        target.map_or("HEAD".into(), |target| format!("{BRANCHES}{target}"))
    }

    /// `None` if it can't be told.
    async fn changed_paths(&self, change: &Change, new: Oid) -> Result<Option<Vec<String>>> {
        let since = match (change.kind, &change.from) {
            (Kind::Tag, _) => None,
            (Kind::Branch, Some(old)) => Some(Since::Commit(old.parse()?)),
            // The first push of the default branch itself has nothing to be compared with.
            _ => self.listing.get(&self.base(change)).filter(|base| **base != new).copied().map(Since::PartingFrom),
        };
        let Some(since) = since else { return Ok(None) };
        self.copy.blocking(move |copy| copy.changed_paths(since, new)).await
    }

    async fn judge(&self, pushes: &[&Push], change: Change) -> Result<Observation> {
        let request = self.requests.get(&change.reference);
        let mut concerned = change.concerns(pushes, request);
        let stored = Observation {
            key: format!("{}{}", prefix(&self.copy.address.identity()), change.reference),
            from: change.from.clone(),
            to: change.to.map(|id| id.to_string()),
            ..Observation::default()
        };
        let Some(id) = change.to.filter(|_| !concerned.is_empty()) else {
            return Ok(Observation { supersedes: concerned.iter().any(|push| push.supersede), ..stored });
        };
        // A tag may name a file or a tree.
        if change.kind == Kind::Tag && !self.copy.blocking(move |copy| copy.is_commit(id)).await? {
            return Ok(stored);
        }
        if concerned.iter().any(|push| !push.paths.is_empty())
            && let Some(paths) = self.changed_paths(&change, id).await?
        {
            concerned
                .retain(|push| push.paths.is_empty() || paths.iter().map(String::as_str).any(push.paths.matcher()));
        }
        let Some(push) = concerned.first() else { return Ok(stored) };
        let fork = change.kind == Kind::Request && request.is_none_or(|request| request.fork);
        let commit = Commit {
            repo: push.repo.clone(),
            id: id.to_string(),
            request: Request::number_in(&change.reference),
            reference: change.reference,
            fork,
        };
        let cause = Cause { event: change.kind.event(), commit: Some(commit), untrusted: fork, ..Cause::default() };
        Ok(Observation { cause: Some(cause), supersedes: push.supersede, held: fork, ..stored })
    }
}
