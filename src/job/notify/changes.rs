//! What differs between a run and the last pass before it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Serialize;

use super::text::Text;
use crate::ids::RunId;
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

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Difference {
    name: String,
    from: Option<String>,
    to: Option<String>,
}

impl Difference {
    fn of(name: &str, from: Option<&str>, to: Option<&str>) -> Option<Difference> {
        (from != to).then(|| Difference { name: name.into(), from: from.map(Into::into), to: to.map(Into::into) })
    }

    fn all(from: &BTreeMap<String, String>, to: &BTreeMap<String, String>) -> Vec<Difference> {
        let names: BTreeSet<_> = from.keys().chain(to.keys()).collect();
        let differs =
            |name: &String| Difference::of(name, from.get(name).map(String::as_str), to.get(name).map(String::as_str));
        names.into_iter().filter_map(differs).collect()
    }

    fn words(&self) -> String {
        match (&self.from, &self.to) {
            (Some(from), Some(to)) => format!("{} {from} -> {to}", self.name),
            (Some(from), None) => format!("{} {from} (gone)", self.name),
            (None, to) => format!("{} {} (new)", self.name, to.as_deref().unwrap_or_default()),
        }
    }
}

/// Lines of `NAME=VERSION`, or apk's `NAME-VERSION-rN`. RPM can have several versions of one name.
fn versions(packages: &str) -> BTreeMap<String, String> {
    let mut versions = BTreeMap::<String, String>::new();
    for line in packages.lines() {
        let apk = || line.rmatch_indices('-').nth(1).map(|(at, _)| (&line[..at], &line[at + 1..]));
        let (name, version) = line.split_once('=').or_else(apk).unwrap_or((line, ""));
        versions.entry(name.into()).and_modify(|known| *known += &format!(", {version}")).or_insert(version.into());
    }
    versions
}

impl Runs {
    async fn slots(&self, run: &Run) -> Result<Vec<Slot>> {
        match run.lease {
            Some(lease) => Ok(self.pool.lease_by_id(lease).await?.slots),
            None => Ok(Vec::new()),
        }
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
            let after_steps = |run| std::fs::read_to_string(self.folders.packages(run, slot)).ok();
            // A run that broke off has no list; both are then compared as they began.
            let lists = match after_steps(last_pass).zip(after_steps(run.id)) {
                None => store.packages(old).await?.zip(store.packages(new).await?),
                both => both,
            };
            packages.extend(lists.iter().flat_map(|(old, new)| Difference::all(&versions(old), &versions(new))));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packages_are_compared_by_name_in_each_managers_format() {
        let old = versions("libc6:amd64=2.36-9\nsame=1\ngone=1\nkernel=5\nca-certificates-2024-r0\n");
        let new = versions("libc6:amd64=2.36-10\nsame=1\nnew=1:2\nkernel=5\nkernel=6\nca-certificates-2025-r1\n");
        let said: Vec<_> = Difference::all(&old, &new).iter().map(Difference::words).collect();
        let expected = "ca-certificates 2024-r0 -> 2025-r1; gone 1 (gone); kernel 5 -> 5, 6; libc6:amd64 2.36-9 -> 2.36-10; new 1:2 (new)";
        assert_eq!(said.join("; "), expected);
    }
}
