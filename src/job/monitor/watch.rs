//! Checks every runner's rules each second, and opens, announces and resolves their incidents.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use tracing::{info, warn};

use super::incident::{Breach, Runners};
use super::rules::{Health, health, healthy_period};
use crate::ids::IncidentId;
use crate::job::Runs;
use crate::lab::{Cell, Check, Job, Monitor, Rule, cell_label};
use crate::moment::Moment;
use crate::store::{Ended, Incident, IncidentState, RunState};

const TICK: Duration = Duration::from_secs(1);
/// With no monitor, only the outgoing heartbeat needs a check.
pub(super) const IDLE_TICK: Duration = Duration::from_secs(20);
const DAY: Duration = Duration::from_hours(24);

/// A runner that is being watched.
struct Subject<'a> {
    job: &'a Job,
    monitor: &'a Monitor,
    matrix: Cell,
    cell: String,
    recent: Arc<[Ended]>,
    watched_since: Moment,
}

fn resolved(incident: &Incident, why: String) -> Incident {
    Incident { resolution: Some(why), resolved_at: Some(Moment::now()), ..incident.clone() }
}

impl Runs {
    pub(super) async fn check_rules_for_ever(self: Arc<Self>) {
        let (mut lab, started) = (self.pool.lab_changes(), Instant::now());
        loop {
            let nap = match self.check_rules(started.elapsed()).await {
                Ok(nap) => {
                    *self.monitors.checked.lock() = Some(Instant::now());
                    nap
                }
                Err(error) => {
                    warn!("cannot check the monitors: {error:#}");
                    TICK * 2
                }
            };
            tokio::select! {
                _ = lab.changed() => {}
                () = self.monitors.changed.notified() => {}
                () = tokio::time::sleep(nap) => {}
            }
        }
    }

    async fn check_rules(&self, uptime: Duration) -> Result<Duration> {
        let (store, roles, now) = (&self.pool.store, self.pool.roles(), Moment::now());
        let (runners, pauses, mut present) = (self.runners().await?, store.pauses().await?, HashSet::new());
        let open = store.open_incidents().await?.into_iter();
        let mut open: HashMap<_, _> =
            open.map(|one| ((one.job.clone(), one.cell.clone(), one.rule.clone()), one)).collect();
        for job in &self.monitored_jobs(&runners).await? {
            let Some(monitor) = &job.monitor else { continue };
            for matrix in job.cells() {
                let key = (job.name.clone(), cell_label(&matrix));
                let (runner, cell) = (runners.get(&key).cloned().unwrap_or_default(), key.1.clone());
                let paused_by = runner.paused_by.as_ref().or(pauses.get(&job.name));
                let watched_since = paused_by.is_none().then(|| runner.watched_since.unwrap_or(now));
                if watched_since != runner.watched_since {
                    store.watch_runner(&job.name, &cell, watched_since).await?;
                }
                let recent = self.recent(&self.monitors.of(&job.name, &cell), &job.name, &cell).await?;
                let subject =
                    Subject { job, monitor, matrix, cell, recent, watched_since: watched_since.unwrap_or(now) };
                for rule in &monitor.rules {
                    let before = open.remove(&(key.0.clone(), key.1.clone(), rule.key()));
                    let after = match paused_by {
                        Some(user) => before.as_ref().map(|open| resolved(open, format!("{user} paused its runner"))),
                        None => self.check_rule(&subject, rule, before.as_ref(), uptime).await?,
                    };
                    self.settle(before, after, &runners).await?;
                }
                present.insert(key);
            }
        }
        // A broken job that has never run keeps its runners and incidents until it is mended.
        let is_broken = |job: &str| roles.catalog.jobs().get(job).is_some_and(Result::is_err);
        let nap = if present.is_empty() && open.is_empty() { IDLE_TICK } else { TICK };
        for before in open.into_values() {
            let after = if is_broken(&before.job) {
                before.clone()
            } else {
                resolved(&before, "its rule has left the lab".into())
            };
            self.settle(Some(before), Some(after), &runners).await?;
        }
        for (job, cell) in runners.keys().filter(|key| !present.contains(key) && !is_broken(&key.0)) {
            store.forget_runner(job, cell).await?;
            self.monitors.forget(job, cell);
        }
        Ok(nap)
    }

    /// The rule's incident as it should now be.
    async fn check_rule(
        &self,
        of: &Subject<'_>,
        rule: &Rule,
        open: Option<&Incident>,
        uptime: Duration,
    ) -> Result<Option<Incident>> {
        let now = Moment::now();
        Ok(match (health(rule.check, &of.recent, of.watched_since, now), open) {
            // Our own downtime is not blamed on a runner before it has had time for a run.
            (_, None) if matches!(rule.check, Check::Heartbeat(span) if uptime < span.min(of.job.timeout).0) => None,
            (Health::Broken(summary), None) => Some(self.new_incident(of, rule, summary).await?),
            (_, None) => None,
            (health, Some(open))
                if health == Health::Kept || health == Health::Unknown && open.healthy_since.is_some() =>
            {
                let (since, breach): (_, Breach) =
                    (open.healthy_since.unwrap_or(now), serde_json::from_str(&open.breach)?);
                Some(match now >= since + breach.healthy_for.0 {
                    true => resolved(open, format!("it has been healthy for {}", breach.healthy_for)),
                    false => Incident { healthy_since: Some(since), ..open.clone() },
                })
            }
            (_, Some(open)) => Some(Incident { healthy_since: None, ..open.clone() }),
        })
    }

    async fn new_incident(&self, of: &Subject<'_>, rule: &Rule, summary: String) -> Result<Incident> {
        let (store, job, key) = (&self.pool.store, &of.job.name, rule.key());
        let failed = of.recent.iter().find(|run| run.state != RunState::Passed).map(|run| run.id);
        let run = match rule.check {
            Check::Heartbeat(_) => {
                let stalled = self.unfinished_in(job, &of.cell).await?.first().map(|run| run.id);
                stalled.or(of.recent.first().map(|run| run.id))
            }
            Check::Duration { .. } => of.recent.first().map(|run| run.id),
            Check::Failures(_) | Check::PassRate { .. } => failed,
        };
        let relapses = store.relapses((job, &of.cell, &key), Moment::now() - DAY).await?;
        let Rule { severity, owner, guide, notify, check } = rule.clone();
        let (matrix, healthy_for) = (of.matrix.clone(), healthy_period(of.monitor.healthy_for, relapses));
        let breach =
            Breach { summary, matrix, rule: check.word().into(), severity, owner, guide, notify, run, healthy_for };
        Ok(Incident {
            id: IncidentId::random(),
            job: job.clone(),
            cell: of.cell.clone(),
            rule: key,
            breach: serde_json::to_string(&breach)?,
            opened_at: Moment::now(),
            healthy_since: None,
            acknowledged_by: None,
            told: None,
            resolution: None,
            resolved_at: None,
        })
    }

    /// Stores what has changed, with the messages that tell of it.
    async fn settle(&self, before: Option<Incident>, after: Option<Incident>, runners: &Runners) -> Result<()> {
        let Some(mut after) = after else { return Ok(()) };
        let view = self.view_of(after.clone(), runners)?;
        // Whoever has not heard of it hears only when it calls for them.
        let is_news = after.told.map_or(view.state == IncidentState::Open, |told| told != view.state);
        after.told = is_news.then_some(view.state).or(after.told);
        if before.as_ref() == Some(&after) {
            return Ok(());
        }
        let mut tx = self.pool.store.begin().await?;
        self.pool.store.put_incident(&mut tx, &after).await?;
        if is_news {
            info!(incident = %view.id, state = ?view.state, "{}: {}", view.runner(), view.breach.summary);
            self.announce_incident(&mut tx, view).await?;
        }
        Ok(tx.commit().await?)
    }
}
