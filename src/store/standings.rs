//! The latest verdict of each job, matrix cell and ref: what a recovery and a badge go by.

use std::collections::BTreeMap;

use anyhow::Result;
use sqlx::{query, query_as, query_scalar};

use super::columns::Flag;
use super::{Run, RunState, Store, Transaction};
use crate::ids::RunId;
use crate::moment::Moment;

/// Within a job and a cell, the runs that follow on from each other.
#[derive(Debug, Default)]
pub struct Series {
    pub git_ref: String,
    /// A pull or merge request, which says nothing about the job's own state.
    pub proposed: bool,
}

/// How things stood before a verdict.
#[derive(Debug, Default, PartialEq)]
pub struct Before {
    /// `None` for the first verdict, and for one that a later run's has overtaken.
    pub state: Option<RunState>,
    pub last_pass: Option<RunId>,
}

impl Store {
    /// `at` is the time of the run's event, which orders the verdicts.
    pub async fn record_verdict(&self, tx: &mut Transaction, run: &Run, series: &Series, at: Moment) -> Result<Before> {
        // A run that broke before its commit was known stands without a ref, until any branch has a verdict.
        let also = if series.proposed { series.git_ref.as_str() } else { "" };
        let rows: Vec<(RunState, Moment, Option<RunId>)> = query_as(
            "SELECT state, queued_at, last_pass FROM standings WHERE job = $1 AND cell = $2 AND git_ref IN ($3, $4) ORDER BY queued_at DESC",
        )
        .bind(&run.job)
        .bind(&run.cell)
        .bind(&series.git_ref)
        .bind(also)
        .fetch_all(&mut **tx)
        .await?;
        let mut last_pass = rows.iter().find_map(|(.., last_pass)| *last_pass);
        if last_pass.is_none() {
            let elsewhere = "SELECT last_pass FROM standings WHERE job = $1 AND cell = $2 AND proposed = 0 AND last_pass IS NOT NULL
                ORDER BY queued_at DESC LIMIT 1";
            last_pass = query_scalar(elsewhere).bind(&run.job).bind(&run.cell).fetch_optional(&mut **tx).await?;
        }
        if rows.first().is_some_and(|(_, queued_at, _)| *queued_at > at) {
            return Ok(Before::default());
        }
        query("DELETE FROM standings WHERE job = $1 AND cell = $2 AND git_ref IN ($3, $4)")
            .bind(&run.job)
            .bind(&run.cell)
            .bind(&series.git_ref)
            .bind(also)
            .execute(&mut **tx)
            .await?;
        query("INSERT INTO standings (job, cell, git_ref, proposed, state, queued_at, last_pass) VALUES ($1, $2, $3, $4, $5, $6, $7)")
            .bind(&run.job)
            .bind(&run.cell)
            .bind(&series.git_ref)
            .bind(Flag(series.proposed))
            .bind(run.state)
            .bind(at)
            .bind(if run.state == RunState::Passed { Some(run.id) } else { last_pass })
            .execute(&mut **tx)
            .await?;
        Ok(Before { state: rows.first().map(|(state, ..)| *state), last_pass })
    }

    /// Drops old verdicts, but for a present job's on its latest ref and on the branches that it still sees.
    pub async fn forget_standings(&self, before: Moment, is_present: impl Fn(&str) -> bool) -> Result<()> {
        let jobs = query_scalar::<_, String>("SELECT DISTINCT job FROM standings WHERE queued_at < $1");
        for job in jobs.bind(before).fetch_all(&self.readers).await? {
            let forget = query(
                "DELETE FROM standings WHERE job = $1 AND queued_at < $2 AND ($3 = 0 OR proposed = 1 OR (
                     git_ref <> (SELECT git_ref FROM standings WHERE job = $1 AND proposed = 0 ORDER BY queued_at DESC LIMIT 1)
                     AND NOT EXISTS (SELECT 1 FROM observed WHERE job = $1 AND subject LIKE 'git %'
                         AND substr(subject, length(subject) - length(git_ref)) = ' ' || git_ref)))",
            );
            forget.bind(&job).bind(before).bind(Flag(is_present(&job))).execute(&self.writer).await?;
        }
        Ok(())
    }

    /// The latest run that passed in each cell, requests aside.
    pub async fn last_passes(&self, job: &str) -> Result<BTreeMap<String, RunId>> {
        let select = query_as(
            "SELECT standings.cell, last_pass FROM standings JOIN runs ON runs.id = last_pass
             WHERE standings.job = $1 AND proposed = 0 ORDER BY runs.created_at",
        );
        let mut passes = BTreeMap::new();
        passes.extend::<Vec<(String, RunId)>>(select.bind(job).fetch_all(&self.readers).await?);
        Ok(passes)
    }

    /// Whether a later event than that at `at` has had a verdict in this run's job and cell, requests aside.
    pub async fn is_overtaken(&self, run: &Run, at: Moment) -> Result<bool> {
        let later = query("SELECT 1 FROM standings WHERE job = $1 AND cell = $2 AND proposed = 0 AND queued_at > $3");
        Ok(later.bind(&run.job).bind(&run.cell).bind(at).fetch_optional(&self.readers).await?.is_some())
    }

    /// The refs on which a job has verdicts, requests aside; the latest first.
    pub async fn judged_refs(&self, job: &str) -> Result<Vec<String>> {
        let refs = "SELECT git_ref FROM standings WHERE job = $1 AND proposed = 0 GROUP BY git_ref ORDER BY MAX(queued_at) DESC";
        Ok(query_scalar(refs).bind(job).fetch_all(&self.readers).await?)
    }

    /// Cells and their verdicts on a ref or on none, oldest first.
    pub async fn standings(&self, job: &str, git_ref: &str) -> Result<Vec<(String, RunState)>> {
        let select = "SELECT cell, state FROM standings WHERE job = $1 AND git_ref IN ($2, '') ORDER BY queued_at";
        Ok(query_as(select).bind(job).bind(git_ref).fetch_all(&self.readers).await?)
    }
}

#[cfg(test)]
mod tests {
    use RunState::*;

    use super::*;

    #[tokio::test]
    async fn a_verdict_follows_that_of_its_own_cell_and_ref() {
        let (_dir, store) = Store::for_test().await;
        let judge = async |queued, cell: &str, git_ref: &str, state| {
            let created_at = Moment::from_micros(queued);
            let run = Run { job: Some("j".into()), cell: cell.into(), state, created_at, ..Run::new(0, String::new()) };
            let series = Series { git_ref: git_ref.into(), proposed: git_ref == "request" };
            let mut tx = store.begin().await.unwrap();
            let before = store.record_verdict(&mut tx, &run, &series, created_at).await.unwrap();
            tx.commit().await.unwrap();
            (run.id, (before.state, before.last_pass))
        };
        let pass = Some(judge(1, "eu", "main", Passed).await.0);
        assert_eq!(judge(2, "us", "main", Failed).await.1, (None, None));
        assert_eq!(judge(4, "eu", "main", Failed).await.1, (Some(Passed), pass));
        assert_eq!(judge(3, "eu", "main", Passed).await.1, (None, None), "overtaken");
        assert_eq!(judge(5, "eu", "request", Passed).await.1, (None, pass));
        assert_eq!(judge(6, "eu", "main", Passed).await.1, (Some(Failed), pass));
        judge(7, "eu", "", Errored).await;
        assert_eq!(judge(8, "eu", "main", Passed).await.1.0, Some(Errored));
        assert_eq!(store.judged_refs("j").await.unwrap(), ["main"]);
        assert_eq!(store.standings("j", "main").await.unwrap(), [("us".into(), Failed), ("eu".into(), Passed)]);

        // The first is deleted, and no pattern for the `main` that is still seen.
        for (queued, branch) in [(9, "ma_n"), (10, "latest")] {
            judge(queued, "eu", branch, Passed).await;
        }
        let mut tx = store.begin().await.unwrap();
        store.swap_observed(&mut tx, ("j", "git host/shop main"), None, Some("1")).await.unwrap();
        tx.commit().await.unwrap();
        let left = async |before, present| {
            store.forget_standings(Moment::from_micros(before), |_| present).await.unwrap();
            (store.judged_refs("j").await.unwrap().join(" "), store.standings("j", "request").await.unwrap().len())
        };
        assert_eq!(left(5, true).await, ("latest ma_n main".into(), 1));
        assert_eq!(left(20, true).await, ("latest main".into(), 0));
        assert_eq!(left(20, false).await, (String::new(), 0));
    }
}
