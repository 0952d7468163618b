//! Polls each repository once for all jobs that watch it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::watch;
use tracing::{info, warn};

use super::Source;
use super::install::names_to_install;
use super::listed::Package;
use super::repository::Repository;
use super::seen::Seen;
use crate::job::{self, Cause, Event, Observation, Runs};
use crate::lab::Job;

const PREFIX: &str = "package ";

/// A package's name completes the key.
fn prefix(source: &Source) -> String {
    format!("{PREFIX}{source} {} ", source.arch)
}

/// A job, and what it watches in one repository.
struct Watcher {
    job: Arc<Job>,
    names: Vec<String>,
    poll: Duration,
}

type Watchers = Arc<Vec<Watcher>>;

impl Runs {
    /// Keeps one task for each repository that the lab's jobs name.
    pub(in crate::job) async fn follow_packages(self: Arc<Self>) {
        let (mut lab, mut tasks) = (self.pool.lab_changes(), HashMap::<Source, watch::Sender<Watchers>>::new());
        loop {
            let wanted = by_source(&self.jobs());
            if let Err(error) = self.forget_unwatched_packages(&wanted).await {
                warn!("cannot forget the packages that no job watches: {error:#}");
            }
            tasks.retain(|source, _| wanted.contains_key(source));
            self.packages.repositories.lock().retain(|source, _| wanted.contains_key(source));
            for (source, watchers) in wanted {
                if let Some(task) = tasks.get(&source) {
                    task.send_replace(watchers.into());
                    continue;
                }
                let (task, watchers) = watch::channel(watchers.into());
                self.pool.spawn(self.clone().follow_repository(source.clone(), watchers));
                tasks.insert(source, task);
            }
            if lab.changed().await.is_err() {
                return;
            }
        }
    }

    async fn forget_unwatched_packages(&self, wanted: &HashMap<Source, Vec<Watcher>>) -> Result<()> {
        let mut watched = BTreeSet::new();
        for (source, watchers) in wanted {
            for Watcher { job, names, .. } in watchers {
                watched.extend(names.iter().map(|name| (job.name.clone(), prefix(source) + name)));
            }
        }
        let mut stored = self.pool.store.all_observed(PREFIX).await?;
        stored.retain(|(job, key, _)| !watched.contains(&(job.clone(), key.clone())));
        self.forget_observed(stored).await
    }

    async fn follow_repository(self: Arc<Self>, source: Source, mut changes: watch::Receiver<Watchers>) {
        loop {
            let watchers = changes.borrow_and_update().clone();
            let look = async {
                let repository = self.packages.repository(&source)?;
                // With what their steps install, so that one reading of the index serves those too.
                let names = watchers.iter().flat_map(|watcher| {
                    watcher.names.iter().cloned().chain(names_to_install(&watcher.job).map(str::to_owned))
                });
                let listed = repository.look().await?.find(source.format(), names.collect()).await?;
                anyhow::Ok((repository, listed))
            };
            let look = look.await;
            for watcher in watchers.iter() {
                let outcome = match &look {
                    Ok((repository, listed)) => self.compare_versions(watcher, repository, listed).await,
                    Err(error) => Err(anyhow!("{error:#}")),
                };
                self.watched(&watcher.job.name, &source.to_string(), outcome.err().as_ref());
            }
            let poll = watchers.iter().map(|watcher| watcher.poll).min().unwrap_or(Duration::MAX);
            if let Ok(Err(_)) = tokio::time::timeout(poll, changes.changed()).await {
                return;
            }
        }
    }

    /// Stores what is new to a job, together with the runs that it starts.
    async fn compare_versions(self: &Arc<Self>, watcher: &Watcher, from: &Repository, all: &[Package]) -> Result<()> {
        let (job, source) = (&watcher.job, &from.source);
        let prefix = prefix(source);
        let stored = self.pool.store.observed(&job.name, &prefix).await?;
        let (mut changes, mut started, mut problem) = (Vec::new(), BTreeSet::new(), None);
        let mut news = Vec::new();
        for name in &watcher.names {
            let (key, packages) = (format!("{prefix}{name}"), source.versions(all, name));
            let versions: Vec<_> = packages.iter().map(|package| package.version.as_str()).collect();
            let mut value = stored.get(&key).cloned();
            let mut seen = value.as_deref().map_or(Ok(Seen::first(&versions)), serde_json::from_str)?;
            seen.note(&versions);
            let mut causes = Vec::new();
            for package in packages {
                if !seen.due.contains(&package.version) {
                    continue;
                }
                if let Err(error) = self.secure(job, from, all, package).await {
                    problem = Some(error.context(format!("{name} {} starts no run yet", package.version)));
                    continue;
                }
                seen.due.remove(&package.version);
                // Packages of one build come together, and are one change.
                if started.insert(&package.version) {
                    let (repository, version) = (source.to_string(), package.version.clone());
                    let package = Some(job::Package { repository, name: name.clone(), version });
                    causes.push(Some(Cause { event: Event::Package, package, ..Cause::default() }));
                }
            }
            let to = Some(serde_json::to_string(&seen)?);
            if value != to {
                news.push(format!("{name} is at {} in {source}", versions.last().unwrap_or(&"no version")));
                causes.resize(causes.len().max(1), None);
            }
            for cause in causes {
                let from = std::mem::replace(&mut value, to.clone());
                changes.push(Observation { key: key.clone(), from, to: to.clone(), cause, ..Observation::default() });
            }
            if versions.is_empty() {
                problem = problem.or(Some(anyhow!("it lists no package {name} for {}", source.arch)));
            }
        }
        if !changes.is_empty() && self.observe(job, changes).await?.is_some() {
            news.iter().for_each(|news| info!(job = job.name, "{news}"));
        }
        problem.map_or(Ok(()), Err)
    }

    /// Fetches a version's files before its run is queued: an index may be uploaded before them,
    /// and they may be gone again before the run has a bench.
    async fn secure(&self, job: &Job, repository: &Repository, all: &[Package], package: &Package) -> Result<()> {
        let others = names_to_install(job).filter(|name| *name != package.name);
        let others: Vec<_> = others.filter_map(|name| repository.source.version(all, name, &package.version)).collect();
        self.packages.fetch(repository, package).await?;
        for other in others {
            self.packages.fetch(repository, other).await?;
        }
        Ok(())
    }
}

fn by_source(jobs: &[Arc<Job>]) -> HashMap<Source, Vec<Watcher>> {
    let mut sources = HashMap::<_, Vec<Watcher>>::new();
    for job in jobs {
        for watch in &job.on.package {
            let watchers = sources.entry(Source::of(watch)).or_default();
            if watchers.last().is_none_or(|last| last.job.name != job.name) {
                watchers.push(Watcher { job: job.clone(), names: Vec::new(), poll: Duration::MAX });
            }
            let Some(watcher) = watchers.last_mut() else { continue };
            watcher.poll = watcher.poll.min(watch.poll.0);
            for name in &watch.names {
                if !watcher.names.contains(name) {
                    watcher.names.push(name.clone());
                }
            }
        }
    }
    sources
}
