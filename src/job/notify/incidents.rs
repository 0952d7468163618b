//! Who hears of an incident, and what people are told.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Notice;
use super::text::Text;
use crate::job::Runs;
use crate::job::monitor::IncidentView;
use crate::store::{IncidentState, Transaction};

pub fn text(incident: &IncidentView) -> Text {
    let (breach, id) = (&incident.breach, incident.id);
    let (word, news) = match incident.state {
        IncidentState::Open => {
            (format!("{:?}", breach.severity), format!("`benchyard acknowledge {id}` says that you are on it"))
        }
        IncidentState::Acknowledged => {
            ("Acknowledged".into(), format!("{} is on it", incident.acknowledged_by.as_deref().unwrap_or_default()))
        }
        IncidentState::Silenced => {
            ("Silenced".into(), format!("until {}", incident.silenced_until.unwrap_or_default()))
        }
        IncidentState::Resolved => ("Resolved".into(), incident.resolution.clone().unwrap_or_default()),
    };
    let title = format!("{word}: {}: {}", incident.runner(), breach.summary);
    let mut text = Text { title, link: incident.url.clone(), ..Text::default() };
    let archive = incident.archive_url.clone().or(breach.run.map(|run| format!("benchyard download {run} --archive")));
    let facts = [("Owner", &breach.owner), ("Guide", &breach.guide), ("Log, report and screenshots", &archive)];
    let facts = facts.into_iter().filter_map(|(label, fact)| Some(format!("{label}: {}", fact.as_ref()?)));
    text.say_with(format!("Incident {id}, open since {}: {news}", incident.opened_at), facts);
    text
}

impl Runs {
    pub(in crate::job) async fn announce_incident(&self, tx: &mut Transaction, incident: IncidentView) -> Result<()> {
        let (topic, about) = (incident.id.to_string(), format!("{} {}", incident.id, text(&incident).title));
        let destinations: BTreeSet<_> = incident.breach.notify.iter().cloned().collect();
        let notice = Notice::Incident(incident.into());
        for destination in destinations {
            for message in self.messages(&destination, &topic, &about, &notice)? {
                self.pool.store.enqueue(tx, &message).await?;
            }
        }
        Ok(())
    }
}
