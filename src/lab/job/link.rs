//! Checks each job's `after` against the other jobs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::Job;
use crate::lab::library::Shelf;
use crate::lab::node::Name;
use crate::lab::{Problem, assemble};

pub struct JobFile {
    pub job: Arc<Job>,
    pub after: Vec<Name>,
}

pub type CheckedJob = Result<Arc<Job>, Vec<Problem>>;

/// The jobs that this one follows.
fn upstreams<'a>(shelf: &'a Shelf<JobFile>, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let file = shelf.entries.get(name).and_then(|entry| entry.value.as_ref());
    file.into_iter().flat_map(|file| &file.after).map(|name| name.text.as_str())
}

/// The jobs in circles, and those that they follow: what stays when each job that none follows is taken away.
fn near_circles(shelf: &Shelf<JobFile>) -> HashSet<&str> {
    let upstreams = |name| upstreams(shelf, name);
    let mut followers = HashMap::<&str, usize>::new();
    shelf.names().flat_map(upstreams).for_each(|upstream| *followers.entry(upstream).or_default() += 1);
    let mut last: Vec<_> = shelf.names().filter(|name| !followers.contains_key(name)).collect();
    while let Some(name) = last.pop() {
        for upstream in upstreams(name) {
            if *followers.entry(upstream).and_modify(|left| *left -= 1).or_default() == 0 {
                last.push(upstream);
            }
        }
    }
    followers.into_iter().filter(|(_, left)| *left > 0).map(|(name, _)| name).collect()
}

/// A job that follows a broken one is not broken by that.
pub fn link(shelf: &Shelf<JobFile>) -> BTreeMap<String, CheckedJob> {
    let leads_to = |start: &str, goal: &str| {
        let (mut open, mut seen) = (vec![start], HashSet::new());
        while let Some(name) = open.pop() {
            if seen.insert(name) {
                open.extend(upstreams(shelf, name));
            }
        }
        seen.contains(goal)
    };
    let (suspects, mut jobs) = (near_circles(shelf), BTreeMap::new());
    for (name, entry) in &shelf.entries {
        let mut problems = entry.problems.clone();
        for upstream in entry.value.iter().flat_map(|file| &file.after) {
            problems.extend(shelf.find(upstream).err());
            if suspects.contains(name.as_str()) && leads_to(&upstream.text, name) {
                let circle = format!("`{}` in turn runs after `{name}`, so they would never end", upstream.text);
                problems.push(upstream.place.problem(format!("{circle}; remove one `after`")));
            }
        }
        let job = entry.value.as_ref().filter(|_| problems.is_empty()).map(|file| file.job.clone());
        jobs.insert(name.clone(), job.ok_or_else(|| assemble::tidy(problems)));
    }
    jobs
}
