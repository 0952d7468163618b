//! Compares a repository's refs with those that a job last saw. All of it is pure.
//!
//! A job stores every ref of the kinds that it watches, so that a wider filter starts nothing.

use std::collections::BTreeMap;

use git2::Oid;

use super::forge::Request;
use super::listing::Listing;
use crate::job::{Commit, Event, Observation};
use crate::lab::{Job, Patterns, Push};
use crate::yaml::did_you_mean;

/// Starts the key whose presence says that a job has had its first look at a kind of refs.
pub const LOOKED: &str = "git-looked ";
pub const BRANCHES: &str = "refs/heads/";
pub const TAGS: &str = "refs/tags/";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Branch,
    Tag,
    Request,
}

impl Kind {
    pub const ALL: [Kind; 3] = [Kind::Branch, Kind::Tag, Kind::Request];

    pub fn of(reference: &str) -> Option<Kind> {
        match () {
            () if reference.starts_with(BRANCHES) => Some(Kind::Branch),
            () if reference.starts_with(TAGS) => Some(Kind::Tag),
            () => Request::number_in(reference).map(|_| Kind::Request),
        }
    }

    pub fn patterns(self, push: &Push) -> &Patterns {
        match self {
            Kind::Branch => &push.branches,
            Kind::Tag => &push.tags,
            Kind::Request => &push.pull_requests,
        }
    }

    pub fn event(self) -> Event {
        match self {
            Kind::Branch => Event::Push,
            Kind::Tag => Event::Tag,
            Kind::Request => Event::PullRequest,
        }
    }

    pub fn looked_key(self, repository: &str) -> String {
        format!("{LOOKED}{self:?} {repository}")
    }

    pub fn is_watched(self, pushes: &[&Push]) -> bool {
        pushes.iter().any(|push| !self.patterns(push).is_empty())
    }
}

/// Whether a push of this branch or tag would start the job, whatever it changed.
pub fn is_watched(job: &Job, commit: &Commit) -> bool {
    let mut pushes = job.on.push.iter().filter(|push| push.repo.is_same_repository(&commit.repo));
    let matches = |start, patterns: &Patterns| commit.reference.strip_prefix(start).is_some_and(patterns.matcher());
    pushes.any(|push| matches(BRANCHES, &push.branches) || matches(TAGS, &push.tags))
}

/// Says so if a filter matches none of the branches. Tags are left out: the first may be yet to come.
pub fn unmatched(pushes: &[&Push], listing: &Listing) -> Option<String> {
    let branches = || listing.keys().filter_map(|name| name.strip_prefix(BRANCHES));
    let mut filters =
        pushes.iter().flat_map(|push| [("branches", &push.branches), ("pull_requests", &push.pull_requests)]);
    let (key, Patterns(globs)) = filters.find(|(_, filter)| !filter.is_empty() && !branches().any(filter.matcher()))?;
    let mend = match (did_you_mean(&globs[0], branches()), branches().next()) {
        (_, None) => "; push one".into(),
        (near, Some(one)) if near.is_empty() => format!("; it has, for example, `{one}`"),
        (near, _) => near,
    };
    Some(format!("no branch matches `{key}: [{}]`{mend}", globs.join(", ")))
}

/// Starts the keys of a repository's refs.
pub fn prefix(repository: &str) -> String {
    format!("git {repository} ")
}

/// What a job has stored.
pub struct Seen {
    pub repository: String,
    /// By whole key.
    pub refs: BTreeMap<String, String>,
    pub looked: BTreeMap<String, String>,
}

#[derive(Debug)]
pub struct Change {
    pub reference: String,
    pub kind: Kind,
    pub from: Option<String>,
    pub to: Option<Oid>,
    /// It is only to be stored.
    pub first_look: bool,
}

impl Seen {
    fn has_looked(&self, kind: Kind) -> bool {
        self.looked.contains_key(&kind.looked_key(&self.repository))
    }

    pub fn first_looks(&self, pushes: &[&Push]) -> Vec<Observation> {
        let new = Kind::ALL.into_iter().filter(|kind| kind.is_watched(pushes) && !self.has_looked(*kind));
        let mark = |kind: Kind| Observation {
            key: kind.looked_key(&self.repository),
            to: Some(String::new()),
            ..Observation::default()
        };
        new.map(mark).collect()
    }

    pub fn changes(&self, pushes: &[&Push], listing: &Listing) -> Vec<Change> {
        let prefix = prefix(&self.repository);
        let gone = self.refs.keys().map(|key| &key[prefix.len()..]).filter(|name| !listing.contains_key(*name));
        let change = |name: &str| {
            let kind = Kind::of(name).filter(|kind| kind.is_watched(pushes))?;
            let (from, to) = (self.refs.get(&format!("{prefix}{name}")).cloned(), listing.get(name).copied());
            let moved = from != to.map(|id| id.to_string()) && git2::Reference::is_valid_name(name);
            moved.then(|| Change { reference: name.into(), kind, from, to, first_look: !self.has_looked(kind) })
        };
        listing.keys().map(String::as_str).chain(gone).filter_map(change).collect()
    }
}

impl Change {
    /// The entries that this concerns, but for their `paths`.
    pub fn concerns<'a>(&self, pushes: &[&'a Push], request: Option<&Request>) -> Vec<&'a Push> {
        if self.first_look || request.is_some_and(|request| !request.open) {
            return Vec::new();
        }
        let name = match self.kind {
            Kind::Branch => self.reference.strip_prefix(BRANCHES),
            Kind::Tag => self.reference.strip_prefix(TAGS),
            Kind::Request => request.and_then(|request| request.target.as_deref()),
        };
        // A request that may aim anywhere waits for approval anyway.
        let matches = |patterns: &Patterns| !patterns.is_empty() && name.is_none_or(patterns.matcher());
        pushes.iter().copied().filter(|push| matches(self.kind.patterns(push))).collect()
    }
}
