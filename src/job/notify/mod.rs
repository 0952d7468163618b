//! Tells people and other programs what happened. The outbox holds only a [`Notice`]; the words are
//! found when it is delivered, outside the transaction that everything else waits for.

mod badge;
mod changes;
mod chat;
mod incidents;
mod leases;
mod mail;
mod pagers;
mod roles;
mod text;
pub(super) mod verdicts;
mod webhook;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Runs;
use super::outbox::Undelivered;
use crate::ids::MessageId;
use crate::pool::Refusal;
use crate::settings::DestinationKind;
use crate::store::{Message, MessageKind, NewMessage};
pub(super) use leases::watch_leases;
pub(super) use roles::watch_roles;
pub(super) use text::{Text, fenced, line};
pub(super) use webhook::call;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Notice {
    Verdict(verdicts::Verdict),
    BrokenChange(roles::BrokenChange),
    Expiry(leases::Expiry),
    Incident(Box<super::monitor::IncidentView>),
    Test,
}

/// A message's body.
#[derive(Serialize, Deserialize)]
struct Letter {
    /// A mail has one, so that a refused or deferred address holds up no other.
    to: Option<String>,
    notice: Notice,
}

impl Letter {
    fn message(&self, destination: &str, topic: &str, about: &str) -> Result<NewMessage> {
        let to = self.to.as_ref().map(|to| format!(", to {to}")).unwrap_or_default();
        Ok(NewMessage {
            kind: MessageKind::Notice,
            destination: destination.into(),
            topic: format!("{topic}{to}"),
            replaces: false,
            about: format!("{}{to}", line(about)),
            body: serde_json::to_string(self)?,
        })
    }
}

impl Runs {
    /// An unknown destination gets one too, which then fails where admins look.
    fn messages(&self, destination: &str, topic: &str, about: &str, notice: &Notice) -> Result<Vec<NewMessage>> {
        let recipients = match self.pool.settings.notify.get(destination) {
            Some(known) if known.kind == DestinationKind::Mail => {
                known.to.iter().map(|to| Some(to.0.to_string())).collect()
            }
            _ => vec![None],
        };
        recipients
            .into_iter()
            .map(|to| Letter { to, notice: notice.clone() }.message(destination, topic, about))
            .collect()
    }

    pub async fn test_destination(&self, name: &str) -> Result<Vec<MessageId>> {
        self.pool.settings.destination(name).map_err(|unknown| Refusal::NotFound(unknown.to_string()))?;
        // A topic of its own, so that it doesn't wait for an earlier test.
        let (topic, mut ids) = (MessageId::random().to_string(), Vec::new());
        for message in self.messages(name, &topic, "a test", &Notice::Test)? {
            ids.push(self.pool.store.post(&message).await?);
        }
        Ok(ids)
    }

    /// For people, and a webhook's `type` and `data`.
    async fn spell_out(&self, notice: &Notice, destination: &str) -> Result<(Text, &'static str, Value)> {
        Ok(match notice {
            Notice::Verdict(verdict) => {
                let report = self.report(verdict).await?;
                (report.text(), "run.finished", json!(report))
            }
            Notice::BrokenChange(change) => (change.text(), "role.broken", json!(change)),
            Notice::Expiry(expiry) => (expiry.text(&self.pool.settings), "lease.expiring", json!(expiry)),
            Notice::Incident(incident) => (incidents::text(incident), "incident.changed", json!(incident)),
            Notice::Test => {
                let mut text = Text { title: "A test message".into(), ..Text::default() };
                text.say(format!("An admin sent this to try the destination {destination}."));
                (text, "test", json!({ "destination": destination }))
            }
        })
    }

    pub(super) async fn deliver_notice(&self, message: &Message) -> Result<(), Undelivered> {
        let (settings, name) = (&self.pool.settings, &message.destination);
        let Letter { to, notice } = serde_json::from_str(&message.body)?;
        if let Notice::Expiry(expiry) = &notice
            && expiry.is_outdated(&self.pool).await?
        {
            return Ok(self.pool.store.withdraw_message(message.id).await?);
        }
        let destination = (name != roles::COMMITTERS && name != leases::OWNERS).then(|| settings.destination(name));
        let destination = destination.transpose().map_err(Undelivered::ForGood)?;
        let (text, event, data) = self.spell_out(&notice, name).await?;
        let post = async |body| webhook::post(destination.context("it has no `url`")?, message.id, &body).await;
        match (destination.map_or(DestinationKind::Mail, |destination| destination.kind), to) {
            (DestinationKind::Slack, _) => post(chat::slack(&text)).await,
            (DestinationKind::Mattermost, _) => post(chat::mattermost(&text)).await,
            (DestinationKind::Webhook, _) => {
                post(json!({ "type": event, "timestamp": message.created_at, "data": data })).await
            }
            (DestinationKind::PagerDuty | DestinationKind::Alertmanager, _) => {
                self.page(destination.context("it has no `url`")?, message.id, &notice).await
            }
            (DestinationKind::Mail, to) => {
                let changed = "the settings for mail have changed since it was queued";
                let (smtp, to) = settings.smtp.as_ref().zip(to).context(changed).map_err(Undelivered::ForGood)?;
                mail::send(smtp, &to, message, &text).await
            }
        }
    }
}
