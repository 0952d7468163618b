//! Mails a broken role change to its committer. This goes by what the lab and the store say now,
//! so a failure just before a crash is mailed after it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use lettre::message::Mailbox;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::text::{Text, line};
use super::{Letter, Notice};
use crate::lab::Change;
use crate::pool::{BrokenRole, Pool};
use crate::settings::Smtp;
use crate::store::NewMessage;

/// Their name in the outbox.
pub const COMMITTERS: &str = "smtp:committers";
const MAX_ERRORS: usize = 5;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BrokenChange {
    commit: String,
    summary: String,
    roles: Vec<String>,
    /// Of the first few roles: a recipe that breaks many gives the same for each.
    errors: Vec<String>,
}

impl BrokenChange {
    pub fn text(&self) -> Text {
        let BrokenChange { commit, summary, roles, errors } = self;
        let plural = if roles.len() == 1 { "" } else { "s" };
        let title = format!("Your lab commit {commit:.12} broke role{plural} {}", roles.join(", "));
        let mut text = Text { title, ..Text::default() };
        text.say(format!("Commit {commit:.12}: {summary}"));
        for error in errors {
            let mut lines = error.lines().map(|line| line.trim_start().to_owned());
            text.say_with(lines.next().unwrap_or_default(), lines);
        }
        text.say("A role's last working version keeps serving. A failed build is retried, in case its cause lies outside the lab.");
        let logs = roles.iter().take(1).map(|role| format!("benchyard logs {role}"));
        text.say_with(
            "To see what is broken now, and the log of the latest build:",
            ["benchyard pools".into()].into_iter().chain(logs),
        );
        text
    }
}

fn letter(smtp: &Smtp, change: &Change, broken: &[&BrokenRole]) -> Result<Option<NewMessage>> {
    let Some(address) = change.email.parse().ok().filter(|address| smtp.mails_committer(address)) else {
        info!(commit = change.commit, "a broken change is not mailed to `{}`", line(&change.email));
        return Ok(None);
    };
    let names: BTreeSet<_> = broken.iter().map(|role| role.name.clone()).collect();
    let broken = BrokenChange {
        commit: change.commit.clone(),
        summary: line(&change.summary),
        roles: names.into_iter().collect(),
        errors: broken.iter().take(MAX_ERRORS).map(|role| role.error.clone()).collect(),
    };
    let (about, to) = (broken.text().title, Some(Mailbox::new(None, address).to_string()));
    Letter { to, notice: Notice::BrokenChange(broken) }.message(COMMITTERS, &change.commit, &about).map(Some)
}

/// `traced` spares reading the lab's history again for a role that is still broken the same way.
async fn mail_committers(pool: &Pool, smtp: &Smtp, traced: &mut BTreeSet<(String, String)>) -> Result<()> {
    let key = |role: &BrokenRole| (role.name.clone(), role.version.clone().unwrap_or_else(|| role.error.clone()));
    let broken = pool.broken_roles().await?;
    let mut by_commit = BTreeMap::<_, Vec<_>>::new();
    for role in broken.iter().filter(|role| !traced.contains(&key(role))) {
        by_commit.entry(&role.commit).or_default().push(role);
    }
    for (commit, roles) in by_commit {
        for (change, names) in pool.last_changes(commit, roles.iter().map(|role| role.name.clone()).collect()).await? {
            let roles: Vec<_> = roles.iter().copied().filter(|role| names.contains(&role.name)).collect();
            if let Some(message) = letter(smtp, &change, &roles)? {
                pool.store.report_broken_change(&change.commit, &message).await?;
            }
        }
    }
    *traced = broken.iter().map(key).collect();
    Ok(())
}

pub async fn watch_roles(pool: Arc<Pool>) {
    let Some(smtp) = &pool.settings.smtp else { return };
    let mut traced = BTreeSet::new();
    loop {
        match mail_committers(&pool, smtp, &mut traced).await {
            Ok(()) => pool.role_news.notified().await,
            Err(error) => {
                warn!("cannot look for broken role changes: {error:#}");
                _ = tokio::time::timeout(Duration::from_secs(60), pool.role_news.notified()).await;
            }
        }
    }
}
