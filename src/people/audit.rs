//! The audit log. Entries are written in batches, so that no hand-over waits for one.

use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::People;
use crate::moment::Moment;
use crate::store::AuditEntry;

const GATHER: Duration = Duration::from_millis(500);
/// Of one transaction, which a hand-over may have to wait for.
const BATCH: usize = 32;

#[derive(Default)]
pub struct Unwritten {
    entries: Mutex<Vec<AuditEntry>>,
    added: Notify,
    /// Keeps batches in order.
    writing: tokio::sync::Mutex<()>,
}

impl People {
    pub fn record(&self, entry: AuditEntry) {
        self.unwritten.entries.lock().push(entry);
        self.unwritten.added.notify_one();
    }

    pub async fn write_audit(&self) -> Result<()> {
        let _alone = self.unwritten.writing.lock().await;
        let (entries, now) = (self.unwritten.entries.lock().clone(), Moment::now());
        for batch in entries.chunks(BATCH) {
            self.store.add_to_audit(batch, now - self.settings.web.audit.0).await?;
            self.unwritten.entries.lock().drain(..batch.len());
        }
        Ok(())
    }

    pub async fn write_audit_for_ever(&self) {
        loop {
            self.unwritten.added.notified().await;
            tokio::time::sleep(GATHER).await;
            if let Err(error) = self.write_audit().await {
                tracing::error!("cannot write the audit log: {error:#}");
                self.unwritten.added.notify_one();
            }
        }
    }

    /// Newest first.
    pub async fn audit(&self, user: Option<&str>, before: Option<i64>, limit: u32) -> Result<Vec<AuditEntry>> {
        self.write_audit().await?;
        let account = match user {
            Some(user) => self.store.account(&user.to_lowercase()).await?,
            None => None,
        };
        self.store.audit(account.as_ref().map(|account| account.name.as_str()).or(user), before, limit).await
    }
}
