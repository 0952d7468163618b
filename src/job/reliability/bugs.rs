//! The one bug of a test in quarantine: filing it, reopening it, and seeing it closed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing::{info, warn};

use crate::ids::{RunId, TestId};
use crate::job::notify::{Text, fenced, line};
use crate::job::outbox::Undelivered;
use crate::job::{Cause, Runs};
use crate::lab::{Address, Job, QuarantineRules};
use crate::store::{Message, MessageKind, NewMessage, Quarantine, Transaction};

const MAX_TRACE: usize = 60;
const LONGEST_NAP: Duration = Duration::from_secs(3600);
const WATCHED: &str = "the bugs of its tests in quarantine";

/// A message's body.
#[derive(Serialize, Deserialize)]
struct Filing {
    repo: Address,
    job: String,
    test: TestId,
    /// In microseconds, which the text of a time lacks.
    opened_at: i64,
    failed_in: Option<RunId>,
}

impl Runs {
    /// The name of the forge, if it takes bugs from us.
    fn tracker(&self, repo: &Address) -> Option<&str> {
        self.pool.settings.forges.hosting(repo).filter(|(_, forge, _)| forge.token.is_some()).map(|(name, ..)| name)
    }

    pub(in crate::job) fn bug_problem(&self, job: &Job) -> Option<String> {
        let repo = job.quarantine.as_ref().filter(|rules| rules.needs_bugs)?.bugs.as_ref()?;
        let problem = || {
            format!("cannot file bugs in {repo}: the server's settings need its host under `forges`, with a `token`")
        };
        self.tracker(repo).is_none().then(problem)
    }

    pub(super) async fn announce_bug(
        &self,
        tx: &mut Transaction,
        rules: &QuarantineRules,
        new: &Quarantine,
        failed_in: Option<RunId>,
    ) -> Result<()> {
        let Some((repo, forge)) = rules.bugs.as_ref().and_then(|repo| Some((repo.clone(), self.tracker(repo)?))) else {
            return Ok(());
        };
        let message = NewMessage {
            kind: MessageKind::Bug,
            destination: format!("forge:{forge}"),
            topic: format!("bug {} {}", repo.identity(), new.test),
            replaces: false,
            about: format!("a bug in {repo} for {}", line(&new.name)),
            body: serde_json::to_string(&Filing {
                repo,
                job: new.job.clone(),
                test: new.test,
                opened_at: new.opened_at.micros(),
                failed_in,
            })?,
        };
        self.pool.store.enqueue(tx, &message).await.map(drop)
    }

    async fn evidence(&self, open: &Quarantine, failed_in: Option<RunId>) -> Result<String> {
        let (settings, mut text) = (&self.pool.settings, Text::default());
        let by = open.opened_by.as_ref().map(|user| format!(" by {user}")).unwrap_or_default();
        text.say_with(format!("In the quarantine of job {}{by}:", open.job), [open.name.clone(), open.reason.clone()]);
        if let Some(id) = failed_in {
            let run = self.get(id).await?;
            let Cause { commit, package, .. } = Cause::of(&run)?.unwrap_or_default();
            let snapshot = self.pool.store.snapshot(run.snapshot.context("the run had no bench")?).await?;
            let facts = [
                commit.map(|commit| format!("commit {}", commit.id)),
                package.map(|package| format!("package {} {}", package.name, package.version)),
                Some(format!("role {} at version {}", snapshot.role, snapshot.version)),
                Some(run.cell).filter(|cell| !cell.is_empty()),
            ];
            text.say_with("It ran on:", facts.into_iter().flatten());
            let failures = self.tests_where(id, |test| test.name_id == open.test).await?;
            if let Some(more) = failures.into_iter().map(|test| test.more).max_by_key(|more| more.message.len()) {
                text.list("It said:", more.message.lines().chain(more.details.lines()).map(String::from), 0);
            }
            text.say_with("To measure how often it fails:", [format!("benchyard repeat {id} --times 50")]);
        }
        let links = [
            failed_in.and_then(|run| Some(format!("- [The run]({})\n", settings.run_url(run)?))),
            settings
                .link(format_args!("tests/{}?job={}", open.test, open.job))
                .map(|url| format!("- [Its history]({url})\n")),
        ];
        Ok(format!("{}\n\n{}", fenced(&text.body(MAX_TRACE)), links.into_iter().flatten().collect::<String>()))
    }

    pub(in crate::job) async fn deliver_bug(&self, message: &Message) -> Result<(), Undelivered> {
        let Filing { repo, job, test, opened_at, failed_in } = serde_json::from_str(&message.body)?;
        let (store, project, tracker) = (&self.pool.store, self.project(&repo)?, repo.identity());
        let all = store.quarantines_of(test).await?;
        let Some(open) =
            all.iter().find(|one| one.job == job && one.opened_at.micros() == opened_at && one.closed_at.is_none())
        else {
            return Ok(store.withdraw_message(message.id).await?);
        };
        let (evidence, mark) = (self.evidence(open, failed_in).await?, format!("<!-- benchyard {test} -->"));
        let known = match all.iter().find(|one| one.tracker.as_ref() == Some(&tracker)).and_then(|one| one.bug) {
            Some(number) => project.bug(number).await?,
            None => None,
        };
        let bug = match known {
            Some(bug) => {
                project.comment(&bug, &evidence).await?;
                bug
            }
            // An attempt may have got through although its answer didn't.
            None if let Some(bug) = project.bug_marked(&mark).await? => bug,
            None => {
                let title = format!("Flaky test: `{:.200}`", line(&open.name).replace('`', "'"));
                let effect = "This test's failures don't fail runs until this bug is closed. A relapse reopens it.";
                project.file_bug(&title, &format!("{effect}\n\n{evidence}\n{mark}")).await?
            }
        };
        if bug.is_closed() {
            project.reopen(&bug).await?;
        }
        // Only now, or its being closed would end the quarantine.
        Ok(store.record_bug(open, &tracker, bug.number, &bug.url).await?)
    }

    pub(super) async fn follow_bugs(self: Arc<Self>) {
        let (mut lab, mut looked) = (self.pool.lab_changes(), HashMap::new());
        loop {
            let nap = self.look_at_bugs(&mut looked).await.unwrap_or_else(|error| {
                warn!("cannot follow the quarantines: {error:#}");
                Duration::from_secs(10)
            });
            _ = tokio::time::timeout(nap, lab.changed()).await;
        }
    }

    /// `looked` has each job's last look. Returns how long nothing is due.
    async fn look_at_bugs(&self, looked: &mut HashMap<String, Instant>) -> Result<Duration> {
        let (store, roles, mut nap) = (&self.pool.store, self.pool.roles(), LONGEST_NAP);
        let (jobs, open) = (roles.catalog.jobs(), store.open_quarantines(None).await?);
        for open in &open {
            if jobs.get(&open.job).is_none_or(|job| job.as_ref().is_ok_and(|job| job.quarantine.is_none())) {
                store.close_quarantine(open, "its job no longer has `quarantine`").await?;
            }
        }
        looked.retain(|job, _| jobs.contains_key(job));
        for job in jobs.values().flatten() {
            let Some(QuarantineRules { bugs: Some(repo), poll, .. }) = &job.quarantine else { continue };
            if looked.get(&job.name).is_none_or(|at| at.elapsed() >= poll.0) {
                let own = open.iter().filter(|open| open.job == job.name && open.tracker == Some(repo.identity()));
                self.watched(&job.name, WATCHED, self.end_if_closed(repo, own.collect()).await.err().as_ref());
                looked.insert(job.name.clone(), Instant::now());
            }
            nap = nap.min(poll.0.saturating_sub(looked[&job.name].elapsed()));
        }
        Ok(nap)
    }

    async fn end_if_closed(&self, repo: &Address, quarantines: Vec<&Quarantine>) -> Result<()> {
        let mut outcome = Ok(());
        for (open, number) in quarantines.into_iter().filter_map(|open| Some((open, open.bug?))) {
            match self.project(repo)?.bug(number).await.map_err(Undelivered::into_error)? {
                Some(bug) if bug.is_closed() => {
                    info!(job = open.job, test = open.name, "a test is back, as its bug was closed");
                    self.pool.store.close_quarantine(open, "its bug was closed").await?;
                }
                Some(_) => {}
                // A token that has lost its access gets the same answer.
                None => outcome = Err(anyhow::anyhow!("bug {number} is gone or hidden; lift {} by hand", open.test)),
            }
        }
        outcome
    }
}
