//! `jobs/NAME.yaml`: what to do on which role, and on which events. A run keeps a copy of its job.

mod events;
mod monitor;
mod patterns;
mod read;
mod reliability;
mod schedule;
mod schema;
mod steps;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::library::Shelf;
use super::node::Name;
use super::{Address, Problem, assemble};
use crate::store::Priority;
use crate::units::Span;
pub use monitor::{Check, Monitor, Rule, Severity};
pub use patterns::{Patterns, tidy_glob, tidy_test_glob};
pub(super) use read::read;
pub use reliability::{Levels, QuarantineRules, Rolling};
pub use schedule::Schedule;
pub(super) use schema::schema as job_schema;

pub const MAX_SHARDS: u32 = 64;

/// One value from each axis of a matrix.
pub type Cell = BTreeMap<String, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub description: String,
    /// At least one. Steps run on the last unless they name another.
    pub benches: Vec<JobBench>,
    pub on: Events,
    /// Filled in from the first `push` if it is not written. `None`: nothing is checked out.
    pub checkout: Option<Checkout>,
    pub parameters: BTreeMap<String, Parameter>,
    /// The axis `image` swaps every bench's image, and `role` the last bench's role.
    pub matrix: Vec<(String, Vec<String>)>,
    pub env: BTreeMap<String, String>,
    pub secrets: Vec<String>,
    /// Whether its steps can call `benchyard`.
    #[serde(default)]
    pub client: bool,
    pub steps: Vec<JobStep>,
    /// For all steps together, but those marked `always`.
    pub timeout: Span,
    /// For benches.
    pub wait: Span,
    /// Further attempts after a fault of ours.
    pub retries: u32,
    pub results: Vec<String>,
    pub artifacts: Vec<String>,
    /// Over how many sets of benches its test files are split.
    pub shards: Option<u32>,
    #[serde(default)]
    pub test_files: Vec<String>,
    pub keep: Option<Keep>,
    pub priority: Priority,
    /// How many of its runs may hold or await benches at a time.
    pub concurrency: Option<u32>,
    pub notify: Vec<Notify>,
    #[serde(default)]
    pub levels: Levels,
    pub rolling: Option<Rolling>,
    pub quarantine: Option<QuarantineRules>,
    pub monitor: Option<Monitor>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobBench {
    /// Empty if the job has just a `role`.
    pub name: String,
    pub role: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Events {
    pub push: Vec<Push>,
    pub package: Vec<PackageWatch>,
    pub schedule: Vec<Schedule>,
    pub after: Vec<After>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Push {
    pub repo: Address,
    /// All, if none of this and the next two is written.
    pub branches: Patterns,
    pub tags: Patterns,
    /// The branches that requests aim at; `true` is all, and empty is none.
    pub pull_requests: Patterns,
    /// Empty: any change counts.
    pub paths: Patterns,
    pub poll: Span,
    /// Whether a newer commit cancels the unfinished runs of its ref.
    pub supersede: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackageWatch {
    pub repository: PackageRepository,
    /// At least one.
    pub names: Vec<String>,
    pub arch: Option<String>,
    pub poll: Span,
}

/// Each `url` is HTTP or HTTPS, with no login, query or final slash.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PackageRepository {
    Apt {
        url: String,
        suite: String,
        component: String,
    },
    /// `folder` ends in a slash, as in sources.list: `./`.
    Flat {
        url: String,
        folder: String,
    },
    Rpm {
        url: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct After {
    pub job: String,
    /// Whether a pull request's runs count.
    pub pull_requests: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkout {
    pub repo: Address,
    /// A branch, a tag or a commit; `None` is the repository's `HEAD`.
    pub reference: Option<String>,
    pub submodules: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Parameter {
    pub description: String,
    /// Without one, a start must give a value.
    pub default: Option<String>,
    /// Empty: any text.
    pub choices: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStep {
    pub name: Option<String>,
    pub action: JobAction,
    /// An index into the job's benches.
    pub bench: usize,
    pub timeout: Option<Span>,
    pub env: BTreeMap<String, String>,
    /// Runs after a failure or a time-out too.
    pub always: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobAction {
    Run(String),
    /// Each `name` or `name=version`.
    Install(Vec<String>),
    Reboot,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Keep {
    /// After a pass too.
    pub always: bool,
    pub span: Span,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notify {
    /// A name under `notify` in the server's settings.
    pub to: String,
    pub on: Vec<NotifyOn>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NotifyOn {
    Failure,
    Recovery,
    Always,
}

impl Job {
    /// Every combination, the last axis changing fastest. Without a matrix, one empty cell.
    pub fn cells(&self) -> Vec<Cell> {
        self.matrix.iter().fold(vec![Cell::new()], |cells, (axis, values)| {
            let with = |cell: &Cell, value: &String| cell.clone().into_iter().chain([(axis.clone(), value.clone())]);
            cells.iter().flat_map(|cell| values.iter().map(|value| with(cell, value).collect())).collect()
        })
    }

    /// Whether a pass of that job starts this one.
    pub fn follows(&self, job: &str, pull_request: bool) -> bool {
        self.on.after.iter().any(|after| after.job == job && (after.pull_requests || !pull_request))
    }

    /// The role of each bench in a cell.
    pub fn roles<'a>(&'a self, cell: &'a Cell) -> Vec<&'a str> {
        let mut roles: Vec<_> = self.benches.iter().map(|bench| bench.role.as_str()).collect();
        if let (Some(last), Some(role)) = (roles.last_mut(), cell.get("role")) {
            *last = role;
        }
        roles
    }
}

impl JobStep {
    /// One short line.
    pub fn title(&self) -> String {
        let text = match (&self.name, &self.action) {
            (Some(text), _) | (_, JobAction::Run(text)) => text.trim().to_owned(),
            (_, JobAction::Install(names)) => format!("install {}", names.join(" ")),
            (_, JobAction::Reboot) => "reboot".into(),
        };
        let start: String = text.chars().take_while(|c| !c.is_control()).take(72).collect();
        if start == text { start } else { start + " ..." }
    }

    /// How long it may take when `left` of the job's time is left.
    pub fn allowed(&self, left: Duration) -> Duration {
        match self.always {
            true => self.timeout.map_or(Duration::from_mins(10), |own| own.0),
            false => self.timeout.map_or(left, |own| own.0.min(left)),
        }
    }
}

/// `image=debian-12, region=eu`; empty without a matrix.
pub fn cell_label(cell: &Cell) -> String {
    cell.iter().map(|(axis, value)| format!("{axis}={value}")).collect::<Vec<_>>().join(", ")
}

pub(super) struct JobFile {
    job: Arc<Job>,
    after: Vec<Name>,
}

pub type CheckedJob = Result<Arc<Job>, Vec<Problem>>;

/// The jobs in circles, and those that they follow: what stays when each job that none follows is taken away.
fn near_circles(shelf: &Shelf<JobFile>) -> HashSet<&str> {
    let upstreams = |name: &str| {
        let file = shelf.entries.get(name).and_then(|entry| entry.value.as_ref());
        file.into_iter().flat_map(|file| &file.after).map(|name| name.text.as_str())
    };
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

/// Checks what jobs say of each other. A job that follows a broken one is not broken by that.
pub(super) fn link(shelf: &Shelf<JobFile>) -> BTreeMap<String, CheckedJob> {
    let leads_to = |start: &str, goal: &str| {
        let (mut open, mut seen) = (vec![start], HashSet::new());
        while let Some(name) = open.pop() {
            let file = shelf.entries.get(name).and_then(|entry| entry.value.as_ref()).filter(|_| seen.insert(name));
            open.extend(file.iter().flat_map(|file| &file.after).map(|name| name.text.as_str()));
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
