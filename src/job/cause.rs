//! Why a job's run was started, and on what. A re-run has the same.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::RunId;
use crate::lab::Address;
use crate::moment::Moment;
use crate::store::Run;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    #[default]
    Manual,
    Push,
    Tag,
    PullRequest,
    Package,
    Schedule,
    After,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Cause {
    pub event: Event,
    /// When it was first queued. Re-runs and followers keep this, so that old news never passes for new.
    pub seen_at: Option<Moment>,
    /// What was pushed, or what `checkout` stood for when the first cell began.
    pub commit: Option<Commit>,
    /// What was published, or the watched package's newest version when the first cell began.
    pub package: Option<Package>,
    /// When the schedule was due.
    pub due: Option<Moment>,
    /// The job that had passed, and its runs.
    pub after: Option<Upstream>,
    /// Who started or repeated it by hand.
    pub user: Option<String>,
    pub parameters: BTreeMap<String, String>,
    pub rerun_of: Option<RunId>,
    /// It is one of the repeats that the job's `rolling` starts.
    pub rolling: bool,
    /// It runs a stranger's code, and so gets no secrets.
    pub untrusted: bool,
    /// Its ref was chosen by hand, and is none that the job watches. It then counts as a request's run does.
    pub unwatched: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Commit {
    #[schema(value_type = String)]
    pub repo: Address,
    pub id: String,
    /// In full, such as `refs/heads/main` or `refs/pull/7/head`.
    #[serde(rename = "ref")]
    pub reference: String,
    /// The number of the pull or merge request.
    pub request: Option<u64>,
    /// The request is a fork's, or may be.
    #[serde(default)]
    pub fork: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Package {
    /// Its URL.
    pub repository: String,
    pub name: String,
    pub version: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Upstream {
    pub job: String,
    pub runs: Vec<RunId>,
    /// Whether a pull request began the chain.
    pub pull_request: bool,
}

impl Cause {
    /// `None` for `benchyard run`.
    pub fn of(run: &Run) -> anyhow::Result<Option<Cause>> {
        Ok(run.cause.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// Whether it runs a change that may never be merged.
    pub(super) fn is_proposed(&self) -> bool {
        self.event == Event::PullRequest
            || self.unwatched
            || self.after.as_ref().is_some_and(|upstream| upstream.pull_request)
    }

    /// What an untrusted run is, for messages.
    pub(super) fn stranger(&self) -> &'static str {
        if self.unwatched { "a ref that the job doesn't watch" } else { "a fork's request" }
    }

    /// What steps are told of it.
    pub(super) fn env(&self) -> BTreeMap<String, String> {
        let (commit, package) = (self.commit.as_ref(), self.package.as_ref());
        let below = |prefix| commit.and_then(|commit| commit.reference.strip_prefix(prefix)).map(str::to_owned);
        let facts = [
            ("EVENT", serde_json::json!(self.event).as_str().map(str::to_owned)),
            ("REPO", commit.map(|commit| commit.repo.to_string())),
            ("COMMIT", commit.map(|commit| commit.id.clone())),
            ("REF", below("")),
            ("BRANCH", below("refs/heads/")),
            ("TAG", below("refs/tags/")),
            ("PULL_REQUEST", commit.and_then(|commit| commit.request).map(|number| number.to_string())),
            ("PACKAGE", package.map(|package| package.name.clone())),
            ("PACKAGE_VERSION", package.map(|package| package.version.clone())),
            ("AFTER", self.after.as_ref().map(|upstream| upstream.job.clone())),
        ];
        let facts = facts.into_iter().filter_map(|(name, value)| Some((format!("BENCHYARD_{name}"), value?)));
        facts.chain(variables("PARAM", &self.parameters)).collect()
    }
}

/// `region` of the group `MATRIX` is `BENCHYARD_MATRIX_REGION`.
pub(super) fn variables(group: &str, values: &BTreeMap<String, String>) -> Vec<(String, String)> {
    let name = |key: &str| format!("BENCHYARD_{group}_{}", key.to_ascii_uppercase().replace('-', "_"));
    values.iter().map(|(key, value)| (name(key), value.clone())).collect()
}

impl fmt::Display for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:.12}", self.reference.splitn(3, '/').last().unwrap_or(&self.reference), self.id)
    }
}

/// A few words, for tables and messages.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.event, &self.commit, &self.package, &self.after) {
            (Event::PullRequest, Some(Commit { request: Some(number), id, .. }), ..) => {
                write!(f, "request #{number} at {id:.12}")
            }
            (Event::Push | Event::Tag | Event::PullRequest, Some(commit), ..) => commit.fmt(f),
            (Event::Package, _, Some(package), _) => write!(f, "{} {}", package.name, package.version),
            (Event::After, .., Some(upstream)) => write!(f, "after {}", upstream.job),
            (Event::Schedule, ..) => f.write_str("schedule"),
            _ => write!(f, "started by {}", self.user.as_deref().unwrap_or("hand")),
        }?;
        if let (Event::Manual | Event::Schedule, Some(commit)) = (self.event, &self.commit) {
            write!(f, ", on {commit}")?;
        }
        self.rerun_of.map_or(Ok(()), |run| write!(f, ", repeating {run}"))
    }
}
