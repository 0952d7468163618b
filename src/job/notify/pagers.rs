//! PagerDuty and Alertmanager, which keep an alert until it is resolved.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tracing::warn;

use super::{Notice, webhook};
use crate::ids::MessageId;
use crate::job::Runs;
use crate::job::monitor::IncidentView;
use crate::job::outbox::Undelivered;
use crate::moment::Moment;
use crate::settings::{Destination, DestinationKind};
use crate::store::IncidentState;

pub const ONLY_INCIDENTS: &str = "takes only incidents; name it under `monitor`";
const TEST: &str = "An admin of Benchyard is trying this destination";

/// Leaves out what is null.
fn tidy(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}

fn event(incident: &IncidentView) -> Value {
    let action = match incident.state {
        IncidentState::Open => "trigger",
        IncidentState::Acknowledged => "acknowledge",
        // Only a resolved one pages again.
        IncidentState::Silenced | IncidentState::Resolved => "resolve",
    };
    let breach = &incident.breach;
    let links =
        [("Incident", &incident.url), ("Guide", &breach.guide), ("Log, report and screenshots", &incident.archive_url)];
    let links = links.into_iter().filter_map(|(text, href)| Some(json!({ "text": text, "href": href.as_ref()? })));
    json!({
        "event_action": action,
        "dedup_key": incident.id,
        "client": "Benchyard",
        "links": links.collect::<Vec<_>>(),
        "payload": {
            "summary": format!("{:.200}: {}", incident.runner(), breach.summary),
            "source": format!("{:.200}", incident.runner()),
            "severity": breach.severity,
            "timestamp": incident.opened_at,
            "class": breach.rule,
            "custom_details": tidy(json!({ "owner": breach.owner, "matrix": breach.matrix, "run": breach.run })),
        },
    })
}

/// Alertmanager's silences are its own, so ours ends the alert, which comes back afterwards.
fn alert(incident: &IncidentView, lasts: Duration) -> Value {
    let breach = &incident.breach;
    let mut labels = tidy(json!({
        "alertname": "BenchyardMonitor",
        "incident": incident.id,
        "job": incident.job,
        "rule": breach.rule,
        "severity": breach.severity,
        "owner": breach.owner,
    }));
    for (axis, value) in &breach.matrix {
        labels[format!("matrix_{}", axis.replace('-', "_"))] = json!(value);
    }
    let fires = matches!(incident.state, IncidentState::Open | IncidentState::Acknowledged);
    tidy(json!({
        "labels": labels,
        "annotations": tidy(json!({
            "summary": format!("{}: {}", incident.runner(), breach.summary),
            "runbook_url": breach.guide,
            "archive_url": incident.archive_url,
            "acknowledged_by": incident.acknowledged_by,
        })),
        "startsAt": incident.opened_at,
        "endsAt": Moment::now() + if fires { lasts } else { Duration::ZERO },
        "generatorURL": incident.url,
    }))
}

impl Runs {
    /// Long enough for several renewals to fail.
    fn alert_lasts(&self) -> Duration {
        (self.pool.settings.check_every.0 * 4).max(Duration::from_mins(10))
    }

    pub(super) async fn page(&self, to: &Destination, id: MessageId, notice: &Notice) -> Result<(), Undelivered> {
        let mut body = match (to.kind == DestinationKind::PagerDuty, notice) {
            (true, Notice::Incident(incident)) => event(incident),
            (false, Notice::Incident(incident)) => json!([alert(incident, self.alert_lasts())]),
            (true, Notice::Test) => json!({
                "event_action": "trigger",
                "dedup_key": id,
                "payload": { "summary": TEST, "source": "Benchyard", "severity": "info" },
            }),
            (false, Notice::Test) => {
                json!([{ "labels": { "alertname": "BenchyardTest", "severity": "info" }, "annotations": { "summary": TEST } }])
            }
            _ => return Err(Undelivered::ForGood(anyhow!("it {ONLY_INCIDENTS}"))),
        };
        if let Some(key) = &to.routing_key {
            body["routing_key"] = key.reveal().context("cannot get its `routing_key`")?.into();
        }
        webhook::post(to, id, &body).await
    }

    /// Alertmanager forgets alerts that are not sent again, and all when it restarts.
    pub(in crate::job) async fn renew_alerts_for_ever(self: Arc<Self>) {
        let settings = &self.pool.settings;
        let managers: Vec<_> =
            settings.notify.iter().filter(|(_, to)| to.kind == DestinationKind::Alertmanager).collect();
        if managers.is_empty() {
            return;
        }
        loop {
            tokio::time::sleep(settings.check_every.0).await;
            for &(destination, to) in &managers {
                if let Err(failure) = self.renew_alerts(destination, to).await {
                    warn!(destination, "cannot renew the alerts: {:#}", failure.into_error());
                }
            }
        }
    }

    async fn renew_alerts(&self, name: &String, to: &Destination) -> Result<(), Undelivered> {
        let mut incidents = self.incidents(0).await?;
        incidents.retain(|incident| incident.state != IncidentState::Silenced && incident.breach.notify.contains(name));
        let alerts: Vec<_> = incidents.iter().map(|incident| alert(incident, self.alert_lasts())).collect();
        if alerts.is_empty() { Ok(()) } else { webhook::post(to, MessageId::random(), &json!(alerts)).await }
    }
}
