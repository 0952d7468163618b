//! Tests whose failures don't count, now and in the past.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as, query_scalar};

use super::columns::text;
use super::{Store, Transaction};
use crate::ids::TestId;
use crate::moment::Moment;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, sqlx::FromRow, utoipa::ToSchema)]
pub struct Quarantine {
    pub job: String,
    pub test: TestId,
    /// `suite::name`.
    pub name: String,
    pub reason: String,
    /// Null if it was found flaky.
    pub opened_by: Option<String>,
    pub opened_at: Moment,
    /// The identity of the bug's repository.
    #[serde(skip)]
    pub tracker: Option<String>,
    /// The bug's number, once it has been filed or reopened.
    pub bug: Option<i64>,
    pub bug_url: Option<String>,
    /// Why it ended.
    pub ending: Option<String>,
    pub closed_at: Option<Moment>,
}

impl Quarantine {
    pub fn new(job: &str, test: TestId, name: String, reason: String) -> Quarantine {
        Quarantine {
            job: job.into(),
            test,
            name,
            reason,
            opened_by: None,
            opened_at: Moment::now(),
            tracker: None,
            bug: None,
            bug_url: None,
            ending: None,
            closed_at: None,
        }
    }
}

impl Store {
    /// False if the test is in quarantine already, or `cap` of its job's tests are.
    pub async fn open_quarantine(&self, tx: &mut Transaction, new: &Quarantine, cap: u32) -> Result<bool> {
        let open = query_scalar::<_, TestId>("SELECT test FROM quarantines WHERE job = $1 AND closed_at IS NULL");
        let open = open.bind(&new.job).fetch_all(&mut **tx).await?;
        if open.contains(&new.test) || open.len() >= cap as usize {
            return Ok(false);
        }
        let insert = query(
            "INSERT INTO quarantines (job, test, name, reason, opened_by, opened_at) VALUES ($1, $2, $3, $4, $5, $6)",
        );
        let insert = insert.bind(&new.job).bind(new.test).bind(text(&new.name)).bind(text(&new.reason));
        insert.bind(&new.opened_by).bind(new.opened_at).execute(&mut **tx).await?;
        Ok(true)
    }

    pub async fn close_quarantine(&self, open: &Quarantine, ending: &str) -> Result<()> {
        let close = query(
            "UPDATE quarantines SET ending = $4, closed_at = $5
             WHERE test = $1 AND job = $2 AND opened_at = $3 AND closed_at IS NULL",
        );
        let close = close.bind(open.test).bind(&open.job).bind(open.opened_at);
        close.bind(ending).bind(Moment::now()).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn record_bug(&self, of: &Quarantine, tracker: &str, number: i64, url: &str) -> Result<()> {
        let record = query(
            "UPDATE quarantines SET tracker = $4, bug = $5, bug_url = $6 WHERE test = $1 AND job = $2 AND opened_at = $3",
        );
        let record = record.bind(of.test).bind(&of.job).bind(of.opened_at);
        record.bind(tracker).bind(number).bind(text(url)).execute(&self.writer).await?;
        Ok(())
    }

    /// Of one job or all; oldest first.
    pub async fn open_quarantines(&self, job: Option<&str>) -> Result<Vec<Quarantine>> {
        let select =
            query_as("SELECT * FROM quarantines WHERE closed_at IS NULL AND $1 IN ('', job) ORDER BY opened_at");
        Ok(select.bind(job.unwrap_or_default()).fetch_all(&self.readers).await?)
    }

    pub async fn closed_quarantines(&self, job: Option<&str>, since: Moment) -> Result<Vec<Quarantine>> {
        let select = query_as("SELECT * FROM quarantines WHERE closed_at >= $2 AND $1 IN ('', job)");
        Ok(select.bind(job.unwrap_or_default()).bind(since).fetch_all(&self.readers).await?)
    }

    /// In any job; newest first.
    pub async fn quarantines_of(&self, test: TestId) -> Result<Vec<Quarantine>> {
        let select = query_as("SELECT * FROM quarantines WHERE test = $1 ORDER BY opened_at DESC");
        Ok(select.bind(test).fetch_all(&self.readers).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_job_has_a_test_in_quarantine_once_and_no_more_than_its_cap() -> Result<()> {
        let (_dir, store) = Store::for_test().await;
        let open = async |job, test| {
            let (new, mut tx) = (Quarantine::new(job, TestId(test), "n".into(), "r".into()), store.begin().await?);
            let opened = store.open_quarantine(&mut tx, &new, 2).await?;
            tx.commit().await?;
            anyhow::Ok(opened)
        };
        for (job, test, opens) in [("a", 1, true), ("a", 1, false), ("a", 2, true), ("a", 3, false), ("b", 1, true)] {
            assert_eq!(open(job, test).await?, opens, "{job} {test}");
        }
        let first = store.open_quarantines(Some("a")).await?.remove(0);
        store.record_bug(&first, "host/shop", 7, "url").await?;
        store.close_quarantine(&first, "lifted").await?;
        assert!(open("a", 1).await?);
        // An answer about the former bug comes late.
        store.close_quarantine(&first, "closed").await?;
        assert_eq!(store.open_quarantines(None).await?.len(), 3);
        let closed = store.closed_quarantines(None, Moment::default()).await?;
        assert_eq!((closed[0].bug, closed[0].ending.as_deref()), (Some(7), Some("lifted")));
        assert_eq!(store.quarantines_of(TestId(1)).await?[2..], closed);
        Ok(())
    }
}
