//! A job's `level`, `levels`, `rolling` and `quarantine`.

use std::time::Duration;

use globset::{Glob, GlobSet};
use serde::{Deserialize, Serialize};

use super::Checkout;
use super::patterns::{check_glob, globs};
use crate::lab::Address;
use crate::lab::fields::{Field, Fields};
use crate::units::Span;

pub const ROLLING_KEYS: &[&str] = &["times", "pause"];
pub const QUARANTINE_KEYS: &[&str] = &["max", "bugs", "poll", "statuses"];

const MAX_LEVELS: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Levels {
    /// Each level's globs for `suite::name`. The first that matches decides.
    patterns: Vec<(String, Vec<String>)>,
    otherwise: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rolling {
    /// For each run that passed.
    pub times: u32,
    /// Between two repeats in one cell.
    pub pause: Span,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuarantineRules {
    pub max: u32,
    /// Where bugs are filed.
    pub bugs: Option<Address>,
    /// Whether `bugs` was written, and must therefore work.
    pub needs_bugs: bool,
    /// How often a bug is looked at.
    pub poll: Span,
    /// What the command exits with when tests have failed, and nothing else has.
    pub statuses: Vec<u8>,
}

impl Levels {
    /// Gives the level of a test by its `suite::name`.
    pub fn matcher<'a>(&'a self) -> impl Fn(&str) -> Option<&'a str> {
        let compile = |(level, texts): &'a (String, Vec<String>)| {
            Some((level, GlobSet::new(texts.iter().filter_map(|text| Glob::new(text).ok())).ok()?))
        };
        let levels: Vec<_> = self.patterns.iter().filter_map(compile).collect();
        move |test| {
            let matching = levels.iter().find(|(_, globs)| globs.is_match(test)).map(|(level, _)| *level);
            matching.or(self.otherwise.as_ref()).map(String::as_str)
        }
    }
}

fn is_level(text: &str) -> bool {
    (1..=40).contains(&text.len()) && !text.contains(char::is_control)
}

pub fn levels(job: Fields<'_>) -> Levels {
    const WHAT: &str = "a level's name of up to 40 bytes";
    let check = |text: &str| check_glob(text, text).map(|()| text.to_owned());
    let mut patterns = Vec::new();
    for (place, level) in job.read("levels", Field::open_map).into_iter().flat_map(Fields::iter) {
        match patterns.len() {
            _ if !is_level(level.key) => level.report.add(place.problem(format!("`{}` is not {WHAT}", level.key))),
            MAX_LEVELS => level.report.add(place.problem(format!("a job has at most {MAX_LEVELS} levels"))),
            _ => patterns.extend(globs(level, check).map(|globs| (level.key.to_owned(), globs))),
        }
    }
    Levels { patterns, otherwise: job.read("level", |field| field.text_that(is_level, WHAT)).map(str::to_owned) }
}

/// The inner `None` is `true`, which takes the defaults.
fn switch<'a>(field: Field<'a>, keys: &[&str]) -> Option<Option<Fields<'a>>> {
    if field.scalar().is_some() { field.boolean()?.then_some(None) } else { field.map(keys).map(Some) }
}

pub fn rolling(field: Field<'_>) -> Option<Rolling> {
    let fields = switch(field, ROLLING_KEYS)?;
    let get = |key| fields?.get(key);
    Some(Rolling {
        times: get("times").and_then(|field| field.number(1..=10_000)).unwrap_or(1000),
        pause: get("pause").and_then(|field| field.at_least(Span(Duration::ZERO))).unwrap_or(Span(Duration::ZERO)),
    })
}

pub fn quarantine(field: Field<'_>, checkout: Option<&Checkout>) -> Option<QuarantineRules> {
    let fields = switch(field, QUARANTINE_KEYS)?;
    let get = |key| fields?.get(key);
    let bugs = match get("bugs") {
        Some(field) if field.is_word("false") => None,
        Some(field) if !field.is_word("true") => field.address(),
        Some(field) if checkout.is_none() => field.refuse("the job checks nothing out; give `bugs` a repository's URL"),
        _ => checkout.map(|checkout| checkout.repo.clone()),
    };
    // The higher ones are time-outs, missing programs and signals.
    let statuses = get("statuses").map(|all| all.items().filter_map(|one| Some(one.number(1..=123)? as u8)).collect());
    Some(QuarantineRules {
        max: get("max").and_then(|field| field.number(1..=500)).unwrap_or(20),
        needs_bugs: bugs.is_some() && get("bugs").is_some(),
        bugs,
        poll: get("poll")
            .and_then(|field| field.at_least(Span(Duration::from_secs(1))))
            .unwrap_or(Span(Duration::from_mins(5))),
        statuses: statuses.unwrap_or(vec![1]),
    })
}
