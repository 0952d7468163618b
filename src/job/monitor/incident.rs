//! What people and pagers see of an incident.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::ids::{IncidentId, RunId};
use crate::job::Runs;
use crate::lab::{Cell, Severity};
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::store::{Incident, IncidentState, Runner, Token};
use crate::units::Span;

/// What was so when it opened. It stays, so that those who heard of its start hear of its end.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Breach {
    pub summary: String,
    pub matrix: Cell,
    /// `heartbeat`, `failures`, `pass_rate` or `duration`.
    pub rule: String,
    pub severity: Severity,
    pub owner: Option<String>,
    pub guide: Option<String>,
    pub notify: Vec<String>,
    /// The run to look at: the one that stalled, or the last that did not pass.
    pub run: Option<RunId>,
    /// How long the rule must be kept for it to resolve.
    pub healthy_for: Span,
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct IncidentView {
    pub id: IncidentId,
    pub job: String,
    pub cell: String,
    pub state: IncidentState,
    #[serde(flatten)]
    pub breach: Breach,
    pub opened_at: Moment,
    pub healthy_since: Option<Moment>,
    pub acknowledged_by: Option<String>,
    pub silenced_until: Option<Moment>,
    pub resolution: Option<String>,
    pub resolved_at: Option<Moment>,
    /// With `public_url`: its page, and its run's log, report and files in one download.
    pub url: Option<String>,
    pub archive_url: Option<String>,
}

/// A job and its cell, in words.
pub fn runner_title(job: &str, cell: &str) -> String {
    if cell.is_empty() { job.into() } else { format!("{job} ({cell})") }
}

impl IncidentView {
    pub fn runner(&self) -> String {
        runner_title(&self.job, &self.cell)
    }
}

/// By job and cell.
pub(super) type Runners = HashMap<(String, String), Runner>;

impl Runs {
    pub(super) async fn runners(&self) -> Result<Runners> {
        let runners = self.pool.store.runners().await?.into_iter();
        Ok(runners.map(|runner| ((runner.job.clone(), runner.cell.clone()), runner)).collect())
    }

    pub(super) fn view_of(&self, incident: Incident, runners: &Runners) -> Result<IncidentView> {
        let Incident {
            id, job, cell, breach, opened_at, healthy_since, acknowledged_by, resolution, resolved_at, ..
        } = incident;
        let (breach, settings): (Breach, _) = (serde_json::from_str(&breach)?, &self.pool.settings);
        let silenced_until = runners.get(&(job.clone(), cell.clone())).and_then(|runner| runner.silenced_until);
        let silenced_until = silenced_until.filter(|&until| until > Moment::now() && resolved_at.is_none());
        let state = match (resolved_at, silenced_until, &acknowledged_by) {
            (Some(_), ..) => IncidentState::Resolved,
            (_, Some(_), _) => IncidentState::Silenced,
            (.., Some(_)) => IncidentState::Acknowledged,
            _ => IncidentState::Open,
        };
        Ok(IncidentView {
            url: settings.link(format_args!("incidents/{id}")),
            archive_url: breach.run.and_then(|run| settings.link(format_args!("api/v1/runs/{run}/archive"))),
            id,
            job,
            cell,
            state,
            breach,
            opened_at,
            healthy_since,
            acknowledged_by,
            silenced_until,
            resolution,
            resolved_at,
        })
    }

    /// All that are open, newest first, and then so many of the last to be resolved.
    pub async fn incidents(&self, resolved: u32) -> Result<Vec<IncidentView>> {
        let (store, runners) = (&self.pool.store, self.runners().await?);
        let mut all = store.open_incidents().await?;
        all.sort_by_key(|incident| std::cmp::Reverse(incident.opened_at));
        all.extend(store.resolved_incidents(resolved).await?);
        all.into_iter().map(|incident| self.view_of(incident, &runners)).collect()
    }

    pub async fn incident(&self, id: IncidentId) -> Result<IncidentView> {
        let unknown = || Refusal::NotFound(format!("there is no incident {id}; `benchyard incidents` lists them"));
        self.view_of(self.pool.store.incident(id).await?.ok_or_else(unknown)?, &self.runners().await?)
    }

    pub async fn acknowledge(&self, caller: &Token, id: IncidentId) -> Result<IncidentView> {
        let before = self.incident(id).await?;
        caller.may_steer(&before.job)?;
        ensure!(before.resolved_at.is_none(), Refusal::Conflict(format!("incident {id} is resolved already")));
        self.pool.store.acknowledge(id, &caller.user).await?;
        self.monitors.changed.notify_one();
        self.incident(id).await
    }
}
