//! What is learnt from finished runs about flaky tests.

use anyhow::Result;
use sqlx::{query, query_as, query_scalar};

use super::{Store, Transaction};
use crate::ids::{RunId, TestId};
use crate::moment::Moment;

#[derive(Debug, PartialEq, sqlx::FromRow)]
pub struct FlakyTest {
    pub job: String,
    pub test: TestId,
    #[sqlx(try_from = "i64")]
    pub failures: u64,
    pub last_at: Moment,
}

impl Store {
    pub async fn await_review(&self, tx: &mut Transaction, run: RunId) -> Result<()> {
        let insert = query("INSERT INTO unreviewed (run, finished_at) VALUES ($1, $2)");
        insert.bind(run).bind(Moment::now()).execute(&mut **tx).await?;
        Ok(())
    }

    pub async fn next_unreviewed(&self) -> Result<Option<RunId>> {
        Ok(query_scalar("SELECT run FROM unreviewed ORDER BY finished_at LIMIT 1")
            .fetch_optional(&self.readers)
            .await?)
    }

    /// False if it was reviewed already.
    pub async fn mark_reviewed(&self, tx: &mut Transaction, run: RunId) -> Result<bool> {
        Ok(query("DELETE FROM unreviewed WHERE run = $1").bind(run).execute(&mut **tx).await?.rows_affected() == 1)
    }

    /// JSON that `job` defines.
    pub async fn comparison(&self, digest: &str) -> Result<Option<String>> {
        let select = query_scalar("SELECT state FROM comparisons WHERE digest = $1");
        Ok(select.bind(digest).fetch_optional(&self.readers).await?)
    }

    pub async fn put_comparison(&self, tx: &mut Transaction, digest: &str, state: &str) -> Result<()> {
        let put = query(
            "INSERT INTO comparisons (digest, state, seen_at) VALUES ($1, $2, $3)
             ON CONFLICT (digest) DO UPDATE SET state = $2, seen_at = $3",
        );
        put.bind(digest).bind(state).bind(Moment::now()).execute(&mut **tx).await?;
        Ok(())
    }

    pub async fn add_flake(&self, tx: &mut Transaction, run: RunId, flake: &FlakyTest) -> Result<()> {
        let insert = query(
            "INSERT INTO flakes (job, test, run, failures, seen_at) VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(&flake.job).bind(flake.test).bind(run).bind(i64::try_from(flake.failures)?);
        insert.bind(flake.last_at).execute(&mut **tx).await?;
        Ok(())
    }

    /// Those with the most failures first.
    pub async fn flaky_tests(&self, job: Option<&str>, since: Moment, limit: u32) -> Result<Vec<FlakyTest>> {
        let select = query_as(
            "SELECT job, test, CAST(SUM(failures) AS BIGINT) AS failures, MAX(seen_at) AS last_at FROM flakes
             WHERE seen_at >= $1 AND $2 IN ('', job) GROUP BY job, test ORDER BY 3 DESC, 4 DESC LIMIT $3",
        );
        Ok(select.bind(since).bind(job.unwrap_or_default()).bind(i64::from(limit)).fetch_all(&self.readers).await?)
    }

    /// The runs in which a test is known to have been flaky.
    pub async fn flaky_runs(&self, test: TestId) -> Result<Vec<RunId>> {
        Ok(query_scalar("SELECT run FROM flakes WHERE test = $1").bind(test).fetch_all(&self.readers).await?)
    }

    /// Quarantines stay, because they name the bug that a relapse reopens.
    pub async fn forget_test_health(&self, before: Moment) -> Result<()> {
        for forget in [
            "DELETE FROM comparisons WHERE seen_at < $1",
            "DELETE FROM flakes WHERE seen_at < $1",
            "DELETE FROM trends WHERE since < $1",
            "DELETE FROM incidents WHERE resolved_at < $1",
        ] {
            query(forget).bind(before).execute(&self.writer).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Run;

    #[tokio::test]
    async fn a_run_is_reviewed_once_and_its_flakes_add_up() -> Result<()> {
        let (_dir, store) = Store::for_test().await;
        let flake = |job: &str, test, failures, at| FlakyTest {
            job: job.into(),
            test: TestId(test),
            failures,
            last_at: Moment::from_micros(at),
        };
        let (run, mut tx) = (Run::new(0, String::new()), store.begin().await?);
        store.insert_run(&mut tx, &run).await?;
        store.await_review(&mut tx, run.id).await?;
        for flake in [flake("a", -1, 2, 5), flake("a", -1, 1, 7), flake("b", 2, 1, 9), flake("a", 2, 9, 1)] {
            store.add_flake(&mut tx, RunId::random(), &flake).await?;
        }
        store.put_comparison(&mut tx, "d", "old").await?;
        store.put_comparison(&mut tx, "d", "new").await?;
        tx.commit().await?;
        assert_eq!((store.next_unreviewed().await?, store.comparison("d").await?), (Some(run.id), Some("new".into())));
        let since = Moment::from_micros(2);
        assert_eq!(store.flaky_tests(None, since, 9).await?, [flake("a", -1, 3, 7), flake("b", 2, 1, 9)]);
        assert_eq!(store.flaky_tests(Some("b"), since, 9).await?.len(), 1);
        store.forget_test_health(since).await?;
        assert_eq!(store.flaky_runs(TestId(2)).await?.len(), 1);
        let mut tx = store.begin().await?;
        assert!(store.mark_reviewed(&mut tx, run.id).await? && !store.mark_reviewed(&mut tx, run.id).await?);
        Ok(())
    }
}
