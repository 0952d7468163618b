//! `jobs/NAME.yaml`: what to do on which role, and on which events. A run keeps a copy of its job.

mod events;
mod link;
mod monitor;
mod patterns;
mod read;
mod reliability;
mod schedule;
mod schema;
mod steps;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Address;
use crate::store::Priority;
use crate::units::Span;
pub use link::CheckedJob;
pub(super) use link::{JobFile, link};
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
