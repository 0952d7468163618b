//! What has changed between two runs, by name.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Difference {
    name: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Difference {
    pub fn of(name: &str, from: Option<&str>, to: Option<&str>) -> Option<Difference> {
        (from != to).then(|| Difference { name: name.into(), from: from.map(Into::into), to: to.map(Into::into) })
    }

    pub fn all(from: &BTreeMap<String, String>, to: &BTreeMap<String, String>) -> Vec<Difference> {
        let names: BTreeSet<_> = from.keys().chain(to.keys()).collect();
        let differs =
            |name: &String| Difference::of(name, from.get(name).map(String::as_str), to.get(name).map(String::as_str));
        names.into_iter().filter_map(differs).collect()
    }

    /// Of two lists with a package a line.
    pub fn of_packages(from: &str, to: &str) -> Vec<Difference> {
        Difference::all(&versions(from), &versions(to))
    }

    pub fn words(&self) -> String {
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
