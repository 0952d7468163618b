//! What differs between a run and the last pass before it.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;

use super::text::Text;
use crate::ids::RunId;
use crate::job::difference::Difference;
use crate::job::{Cause, Runs};
use crate::store::{Run, Slot};

const MAX_LISTED: usize = 50;

#[derive(Debug, Serialize)]
pub struct Changes {
    run: RunId,
    commit: Option<Difference>,
    /// The first few of those that the last pass did not have, newest first.
    commits: Vec<String>,
    commit_count: usize,
    package: Option<Difference>,
    parameters: Vec<Difference>,
    /// Their versions.
    roles: Vec<Difference>,
    /// The first few.
    bench_packages: Vec<Difference>,
    bench_package_count: usize,
}

impl Runs {
    async fn slots(&self, run: &Run) -> Result<Vec<Slot>> {
        Ok(self.lease_of(run).await?.map(|lease| lease.slots).unwrap_or_default())
    }

    /// `None` if the last pass is no longer kept.
    pub(super) async fn changes(&self, last_pass: RunId, run: &Run) -> Result<Option<Changes>> {
        let store = &self.pool.store;
        let Some(passed) = store.run(last_pass).await? else { return Ok(None) };
        let (then, now) = (Cause::of(&passed)?.unwrap_or_default(), Cause::of(run)?.unwrap_or_default());
        let moved = then.commit.zip(now.commit).filter(|(then, now)| then.id != now.id);
        let (commits, commit_count) = match &moved {
            // The message is worth sending without them.
            Some((then, now)) => self.commits_between(then, now, MAX_LISTED).await.unwrap_or_default(),
            None => Default::default(),
        };
        let (mut roles, mut packages) = (BTreeSet::new(), BTreeSet::new());
        let (before, after) = (self.slots(&passed).await?, self.slots(run).await?);
        for (slot, (then, now)) in before.iter().zip(&after).enumerate() {
            let Some((old, new)) = then.snapshot.zip(now.snapshot) else { continue };
            roles.extend(Difference::of(&now.role, then.version.as_deref(), now.version.as_deref()));
            let after_steps = |run| async move { self.folders.packages(run, slot).await.ok().flatten() };
            // A run that broke off has no list; both are then compared as they began.
            let lists = match after_steps(last_pass).await.zip(after_steps(run.id).await) {
                None => store.packages(old).await?.zip(store.packages(new).await?),
                both => both,
            };
            packages.extend(lists.iter().flat_map(|(old, new)| Difference::of_packages(old, new)));
        }
        let package = then.package.zip(now.package);
        Ok(Some(Changes {
            run: last_pass,
            commit: moved.and_then(|(then, now)| Difference::of(&now.reference, Some(&then.id), Some(&now.id))),
            commits,
            commit_count,
            package: package.and_then(|(then, now)| Difference::of(&now.name, Some(&then.version), Some(&now.version))),
            parameters: Difference::all(&then.parameters, &now.parameters),
            roles: roles.into_iter().collect(),
            bench_package_count: packages.len(),
            bench_packages: packages.into_iter().take(MAX_LISTED).collect(),
        }))
    }
}

impl Changes {
    pub fn describe(&self, text: &mut Text) {
        let short = |id: &Option<String>| format!("{:.12}", id.as_deref().unwrap_or_default());
        let commit =
            self.commit.iter().map(|commit| format!("commit {} -> {}", short(&commit.from), short(&commit.to)));
        let others = [("package", self.package.as_slice()), ("parameter", &self.parameters), ("role", &self.roles)];
        let others =
            others.into_iter().flat_map(|(kind, all)| all.iter().map(move |one| format!("{kind} {}", one.words())));
        let mut lines: Vec<_> = commit.chain(others).collect();
        if lines.is_empty() && self.bench_packages.is_empty() {
            lines.push("no commit, package or role has changed".into());
        }
        text.say_with(format!("Since the last pass, {}:", self.run), lines);
        text.list("Commits:", self.commits.iter().cloned(), self.commit_count);
        text.list(
            "Packages on the bench:",
            self.bench_packages.iter().map(Difference::words),
            self.bench_package_count,
        );
    }
}
