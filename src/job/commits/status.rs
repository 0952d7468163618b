//! Commit statuses. Anyone who sees the commit reads them, so they hold a state and counts, and
//! none of a run's own text.

use std::time::Duration;

use anyhow::{Result, anyhow};
use reqwest::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::ids::RunId;
use crate::job::outbox::{Answer, Undelivered};
use crate::job::{Cause, Commit, Event, Runs, Summary};
use crate::moment::Moment;
use crate::settings::ForgeKind;
use crate::store::{Message, MessageKind, NewMessage, Run, RunState, Transaction};

const MAX_CONTEXT: usize = 255;

#[derive(Serialize, Deserialize)]
struct Status {
    run: RunId,
    commit: Commit,
    context: String,
    state: RunState,
    description: String,
}

/// A commit may be a branch's, a tag's and a request's at once, and none may overwrite another.
fn context(job: &str, cell: &str, commit: &Commit) -> String {
    let kind = match () {
        () if commit.request.is_some() => "/request",
        () if commit.reference.starts_with(super::changes::TAGS) => "/tag",
        () => "",
    };
    let cell = if cell.is_empty() { String::new() } else { format!(" ({cell})") };
    let whole = format!("benchyard/{job}{kind}{cell}");
    match whole.chars().count() <= MAX_CONTEXT {
        true => whole,
        false => format!("{whole:.240} {:.12}", super::copy::digest(&whole)),
    }
}

fn description(run: &Run) -> Result<String> {
    let Summary { tests, findings, .. } = Summary::of(run)?;
    let description = match (run.state, tests.total, (tests.failed + tests.errored).saturating_sub(findings.excused)) {
        (RunState::Queued, ..) if run.held => format!("Waits for an admin: benchyard approve {}", run.id),
        (RunState::Queued, ..) => "Queued".into(),
        (RunState::Running, ..) => "Running".into(),
        (RunState::Passed, 0, _) => "Passed".into(),
        (RunState::Passed, total, _) => format!("{} of {total} tests passed", tests.passed),
        (RunState::Failed, _, 0) => "Failed".into(),
        (RunState::Failed, total, broken) => format!("{broken} of {total} tests failed"),
        (RunState::Errored, ..) => format!("No verdict; see benchyard logs {}", run.id),
        (RunState::Cancelled, ..) => "Cancelled".into(),
    };
    Ok(match findings.excused {
        0 => description,
        excused => format!("{description}; {excused} failed in quarantine"),
    })
}

fn state_word(kind: ForgeKind, state: RunState) -> &'static str {
    match (state, kind) {
        (RunState::Running, ForgeKind::GitLab) => "running",
        (RunState::Queued | RunState::Running, _) => "pending",
        (RunState::Passed, _) => "success",
        (RunState::Failed | RunState::Errored, ForgeKind::GitLab) => "failed",
        (RunState::Cancelled, ForgeKind::GitLab) => "canceled",
        (RunState::Failed, _) => "failure",
        (RunState::Errored | RunState::Cancelled, _) => "error",
    }
}

/// How long GitHub wants to be left alone, where it doesn't say so in `Retry-After`.
fn rate_limit(answer: &Answer, now: Moment) -> Option<Duration> {
    let number = |name| answer.headers.get(name)?.to_str().ok()?.parse::<i64>().ok();
    let reset = number("x-ratelimit-reset").filter(|_| number("x-ratelimit-remaining") == Some(0));
    let minute = answer.status == StatusCode::TOO_MANY_REQUESTS || answer.body.contains("rate limit");
    let until_reset = reset.map(|at| Moment::from_micros(at.saturating_mul(1_000_000)).since(now));
    until_reset.or(minute.then_some(Duration::from_secs(60)))
}

/// `needed` is what the token must be allowed to do.
pub(super) fn judge(kind: ForgeKind, answer: &Answer, needed: &str) -> Result<(), Undelivered> {
    match (answer.judge(), kind, answer.status.as_u16()) {
        // It has that state already.
        (_, ForgeKind::GitLab, 400) if answer.body.contains("Cannot transition status") => Ok(()),
        (Err(Undelivered::ForGood(error)), ForgeKind::GitLab, 409) => Err(Undelivered::ForNow(error)),
        (Err(Undelivered::ForGood(error) | Undelivered::ForNow(error)), ForgeKind::GitHub, 403 | 429)
            if let Some(pause) = rate_limit(answer, Moment::now()) =>
        {
            Err(Undelivered::Throttled(error, pause))
        }
        (Err(Undelivered::ForGood(error)), _, 401 | 403 | 404) => {
            Err(Undelivered::ForGood(anyhow!("{error}; check that the forge's `token` may {needed}")))
        }
        (judged, ..) => judged,
    }
}

impl Runs {
    /// A run that a clock or a package started says nothing about its commit.
    pub(in crate::job) async fn post_status(&self, tx: &mut Transaction, run: &Run) -> Result<()> {
        let (Some(job), Some(Cause { event, commit: Some(commit), .. })) = (&run.job, Cause::of(run)?) else {
            return Ok(());
        };
        let forge = self.pool.settings.forges.hosting(&commit.repo).filter(|(_, forge, _)| forge.token.is_some());
        let (Event::Push | Event::Tag | Event::PullRequest | Event::After, Some((name, _, project))) = (event, forge)
        else {
            return Ok(());
        };
        let (context, description) = (context(job, &run.cell, &commit), description(run)?);
        let message = NewMessage {
            kind: MessageKind::Status,
            destination: format!("forge:{name}"),
            topic: format!("{project} {} {context}", commit.id),
            replaces: true,
            about: format!("{context} on {project} at {:.12}: {description}", commit.id),
            body: serde_json::to_string(&Status { run: run.id, commit, context, state: run.state, description })?,
        };
        self.pool.store.enqueue(tx, &message).await.map(drop)
    }

    pub(in crate::job) async fn deliver_status(&self, message: &Message) -> Result<(), Undelivered> {
        let Status { run, commit, context, state, description } = serde_json::from_str(&message.body)?;
        let project = self.project(&commit.repo)?;
        let kind = project.forge.kind;
        let mut body = json!({ "state": state_word(kind, state), "context": context, "description": description });
        if let Some(url) = self.pool.settings.run_url(run) {
            body["target_url"] = url.into();
        }
        // GitLab finds a request's own branch by itself, but none has a fork's commit.
        let reference = match commit.request {
            Some(_) => commit.fork.then_some(commit.reference.as_str()),
            None => commit.reference.splitn(3, '/').nth(2),
        };
        if let Some(reference) = reference.filter(|name| kind == ForgeKind::GitLab && name.len() <= 255) {
            body["ref"] = reference.into();
        }
        let answer = Answer::to(project.call(Method::POST, &format!("statuses/{}", commit.id))?.json(&body)).await?;
        judge(kind, &answer, "set this repository's statuses")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forges_refusal_is_final_only_if_waiting_cannot_help() {
        let spent = [("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1")];
        for (kind, status, headers, body, expected) in [
            (ForgeKind::GitLab, 400, &[][..], "Cannot transition status via :run", "sent"),
            (ForgeKind::GitLab, 400, &[], "name is too long", "given up"),
            (ForgeKind::GitLab, 409, &[], "", "again"),
            (ForgeKind::GitHub, 403, &[("retry-after", "7")], "rate limit", "after 7s"),
            (ForgeKind::GitHub, 403, &spent, "", "after 0ns"),
            (ForgeKind::GitHub, 403, &[], "You have exceeded a secondary rate limit", "after 60s"),
            (ForgeKind::GitHub, 403, &[], "Resource not accessible", "given up"),
            (ForgeKind::Gitea, 502, &[], "", "again"),
        ] {
            let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            let answer = Answer { status: StatusCode::from_u16(status).unwrap(), headers, body: body.into() };
            let judged = match judge(kind, &answer, "") {
                Ok(()) => "sent".into(),
                Err(Undelivered::ForNow(_)) => "again".into(),
                Err(Undelivered::ForGood(_)) => "given up".into(),
                Err(Undelivered::Throttled(_, pause)) => format!("after {pause:?}"),
            };
            assert_eq!(judged, expected, "{kind:?} {status} {body}");
        }
    }
}
