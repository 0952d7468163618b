//! What a run is asked to do.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use benchyard_agent::protocol::Spec;
use serde::{Deserialize, Serialize};

use super::WORK;
use super::shards::{self, Sharding};
use crate::ids::SnapshotId;
use crate::lab::{Cell, Job, JobAction, JobStep, MAX_SHARDS, Variant, cell_label, tidy_glob, tidy_test_glob};
use crate::pool::{Pool, Refusal};
use crate::store::{Lease, Priority, Run, Token};
use crate::units::Span;

const MAX_GLOBS: usize = 100;

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunRequest {
    /// May be left out with `lease`.
    pub role: Option<String>,
    /// Further roles, whose benches the command reaches by those names.
    #[serde(default)]
    pub with: Vec<String>,
    pub image: Option<String>,
    /// Takes the roles from this branch, tag or commit of the lab.
    #[serde(rename = "ref")]
    pub reference: Option<String>,
    /// Gives an unmerged `ref` the roles' secrets. For admins.
    #[serde(default)]
    pub with_secrets: bool,
    /// Default: the token's.
    pub priority: Option<Priority>,
    /// Runs on this lease or leased bench, and leaves it leased.
    pub lease: Option<String>,
    /// The program and its arguments; no shell reads them.
    pub command: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Masked in the log and in results, and forgotten when the run ends.
    #[serde(default)]
    pub secret_env: BTreeMap<String, String>,
    /// The run waits for `PUT /runs/{id}/upload`.
    #[serde(default)]
    pub upload: bool,
    /// Globs, relative to the working folder.
    #[serde(default)]
    pub results: Vec<String>,
    #[serde(default)]
    pub artifacts: Vec<String>,
    /// Splits the test files over this many benches. Each shard's files follow the command, or
    /// replace its argument `{files}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shards: Option<u32>,
    /// Globs of the files that are split; a leading `!` excludes. Default: the usual names of tests.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub test_files: Vec<String>,
    pub keep_on_failure: Option<Span>,
    /// Default: 1h.
    #[serde(default = "minutes::<60>")]
    pub timeout: Span,
    /// How long to wait for a bench. Default: 30m.
    #[serde(default = "minutes::<30>")]
    pub wait: Span,
    #[serde(default)]
    pub require_current: bool,
    /// The run is cancelled when `POST /runs/{id}/heartbeat` stops coming.
    #[serde(default)]
    pub heartbeat: bool,
    /// Where the run came from, such as a CI job's page.
    pub link: Option<String>,
    /// Tests in quarantine fail the run as others do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_quarantine: bool,
}

fn minutes<const N: u64>() -> Span {
    Span(Duration::from_secs(60 * N))
}

/// The part of a request that is kept for good. It holds no variables.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// With secrets masked.
    pub command: Vec<String>,
    pub owns_lease: bool,
    pub upload: bool,
    pub results: Vec<String>,
    pub artifacts: Vec<String>,
    pub keep_on_failure: Option<Span>,
    pub timeout: Span,
    pub heartbeat: bool,
    pub link: Option<String>,
    /// As it was when the run was queued.
    pub job: Option<Job>,
    pub cell: Cell,
    /// What the benches of the run that this repeats were made from.
    pub like: Vec<SnapshotId>,
    pub sharding: Option<Sharding>,
    /// Which shard this is, from 0. `None` for the run as a whole.
    pub shard: Option<usize>,
    #[serde(default)]
    pub no_quarantine: bool,
}

impl Order {
    pub(super) fn of_job(job: &Job, cell: Cell) -> Order {
        Order {
            command: Vec::new(),
            owns_lease: true,
            upload: false,
            results: job.results.clone(),
            artifacts: job.artifacts.clone(),
            keep_on_failure: job.keep.map(|keep| keep.span),
            timeout: job.timeout,
            heartbeat: false,
            link: None,
            job: Some(job.clone()),
            sharding: job.shards.map(|count| Sharding {
                count,
                test_files: job.test_files.clone(),
                scope: format!("job {} {}", job.name, cell_label(&cell)),
            }),
            shard: None,
            no_quarantine: false,
            cell,
            like: Vec::new(),
        }
    }

    /// Whether shards do its work.
    pub fn is_sharded(&self) -> bool {
        self.sharding.is_some() && self.shard.is_none()
    }

    /// A `benchyard run` has one, on the bench in `slot`. Its text is only for show.
    pub(super) fn steps(&self, slot: usize) -> Vec<JobStep> {
        let command = || {
            let action = JobAction::Run(self.command.join(" "));
            vec![JobStep { name: None, action, bench: slot, timeout: None, env: BTreeMap::new(), always: false }]
        };
        self.job.as_ref().map_or_else(command, |job| job.steps.clone())
    }

    /// What the job calls the bench in a slot, if it has `benches`.
    pub(super) fn bench_name(&self, slot: usize) -> Option<&str> {
        Some(self.job.as_ref()?.benches.get(slot)?.name.as_str()).filter(|name| !name.is_empty())
    }

    pub fn of(run: &Run) -> Result<Order> {
        Ok(serde_json::from_str(&run.request)?)
    }
}

fn invalid(why: impl Into<String>) -> Refusal {
    Refusal::Invalid(why.into())
}

/// Refuses what `execve` can't take.
pub fn check_command<'a>(command: &[String], env: impl IntoIterator<Item = (&'a String, &'a String)>) -> Result<()> {
    ensure!(command.first().is_some_and(|program| !program.is_empty()), invalid("the command is empty"));
    ensure!(command.iter().all(|word| !word.contains('\0')), invalid("the command holds a NUL character"));
    for (name, value) in env {
        ensure!(
            !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0'),
            invalid(format!("{name:?} can't be set as a variable"))
        );
    }
    Ok(())
}

fn check_globs(globs: &[String], tidy: fn(&str) -> Result<String, String>) -> Result<Vec<String>> {
    ensure!(globs.len() <= MAX_GLOBS, invalid(format!("a run takes at most {MAX_GLOBS} globs of each kind")));
    Ok(globs.iter().map(|glob| tidy(glob).map_err(invalid)).collect::<Result<_, _>>()?)
}

impl RunRequest {
    fn sharding(&self, caller: &Token) -> Result<Option<Sharding>> {
        let Some(count) = self.shards else {
            ensure!(self.test_files.is_empty(), invalid("`test_files` goes with `shards`"));
            return Ok(None);
        };
        ensure!((1..=MAX_SHARDS).contains(&count), invalid(format!("a run takes 1 to {MAX_SHARDS} shards")));
        let Some(role) = self.role.as_ref().filter(|_| self.lease.is_none()) else {
            bail!(invalid("a run on a given lease can't have shards, which lease their own benches; name a role"));
        };
        shards::check_placeholder(&self.command).map_err(invalid)?;
        let test_files = check_globs(&self.test_files, tidy_test_glob)?;
        Ok(Some(Sharding { count, test_files, scope: format!("user {} {role}", caller.user) }))
    }

    pub(super) fn check(&self, pool: &Pool, caller: &Token) -> Result<(Order, Spec)> {
        ensure!(self.role.is_some() || self.lease.is_some(), invalid("a run needs a role or a lease"));
        check_command(&self.command, self.env.iter().chain(&self.secret_env))?;
        pool.check_ttl("a time-out", self.timeout.0)?;
        self.keep_on_failure.map(|span| pool.check_ttl("the time to keep a bench", span.0)).transpose()?;
        let for_own_lease = self.keep_on_failure.is_some()
            || self.image.is_some()
            || self.require_current
            || self.reference.is_some()
            || self.priority.is_some()
            || !self.with.is_empty();
        ensure!(
            self.lease.is_none() || !for_own_lease,
            invalid(
                "a run on a given lease can't choose its benches, image, version or priority, or keep its bench; the lease decides"
            )
        );
        if let Some(link) = &self.link {
            ensure!(
                reqwest::Url::parse(link).is_ok_and(|url| matches!(url.scheme(), "http" | "https")),
                invalid("the link must be an http or https URL")
            );
        }
        let mask: Vec<_> = self.secret_env.values().cloned().collect();
        let order = Order {
            command: self.command.iter().map(|word| benchyard_agent::mask::Mask::text(&mask, word)).collect(),
            owns_lease: self.lease.is_none(),
            upload: self.upload,
            results: check_globs(&self.results, tidy_glob)?,
            artifacts: check_globs(&self.artifacts, tidy_glob)?,
            keep_on_failure: self.keep_on_failure,
            timeout: self.timeout,
            heartbeat: self.heartbeat,
            link: self.link.clone(),
            job: None,
            cell: Cell::new(),
            like: Vec::new(),
            sharding: self.sharding(caller)?,
            shard: None,
            no_quarantine: self.no_quarantine,
        };
        let env = self.env.clone().into_iter().chain(self.secret_env.clone()).collect();
        Ok((
            order,
            Spec {
                argv: self.command.clone(),
                env,
                cwd: Some(WORK.into()),
                timeout: Some(self.timeout.0),
                mask,
                ..Spec::default()
            },
        ))
    }

    /// The slot of a given lease that the run is for.
    pub(super) fn slot_in(&self, lease: &Lease, reference: &str) -> Result<usize> {
        let has_role =
            |slot: &usize| self.role.as_deref().is_none_or(|role| Variant::of(&lease.slots[*slot].role).role == role);
        let named = lease.slot_named(reference);
        let fitting: Vec<_> =
            (0..lease.slots.len()).filter(|&slot| named.is_none_or(|named| named == slot)).filter(has_role).collect();
        let [slot] = fitting[..] else {
            let benches: Vec<_> =
                lease.slots.iter().map(|slot| format!("{} (role {})", slot.name, slot.role)).collect();
            let why = match &self.role {
                Some(role) if fitting.is_empty() => format!("{reference} has no bench of role {role}"),
                _ => format!("{reference} has several benches"),
            };
            bail!(invalid(format!("{why}; name one of {}", benches.join(", "))));
        };
        Ok(slot)
    }
}
