//! The cells of the jobs that have `monitor`.

use anyhow::Result;
use sqlx::{query, query_as, query_scalar};

use super::{RunState, Store, Transaction};
use crate::ids::RunId;
use crate::moment::Moment;

#[derive(Clone, Debug, Default, PartialEq, sqlx::FromRow)]
pub struct Runner {
    pub job: String,
    pub cell: String,
    /// `None` while it or its job is paused.
    pub watched_since: Option<Moment>,
    pub paused_by: Option<String>,
    pub silenced_until: Option<Moment>,
}

/// What rules need of a run with a verdict.
#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Ended {
    pub id: RunId,
    pub state: RunState,
    pub cause: Option<String>,
    pub started_at: Option<Moment>,
    pub finished_at: Moment,
}

/// Sets one column, making the row if it is missing.
macro_rules! set {
    ($column:literal, $job:expr, $cell:expr, $value:expr) => {
        query(concat!(
            "INSERT INTO runners (job, cell, ",
            $column,
            ") VALUES ($1, $2, $3) ON CONFLICT (job, cell) DO UPDATE SET ",
            $column,
            " = $3"
        ))
        .bind($job)
        .bind($cell)
        .bind($value)
    };
}

impl Store {
    pub async fn runners(&self) -> Result<Vec<Runner>> {
        Ok(query_as("SELECT * FROM runners").fetch_all(&self.readers).await?)
    }

    pub async fn watch_runner(&self, job: &str, cell: &str, since: Option<Moment>) -> Result<()> {
        Ok(set!("watched_since", job, cell, since).execute(&self.writer).await.map(drop)?)
    }

    pub async fn pause_runner(&self, job: &str, cell: &str, by: Option<&str>) -> Result<()> {
        Ok(set!("paused_by", job, cell, by).execute(&self.writer).await.map(drop)?)
    }

    pub async fn silence_runner(&self, job: &str, cell: &str, until: Option<Moment>) -> Result<()> {
        Ok(set!("silenced_until", job, cell, until).execute(&self.writer).await.map(drop)?)
    }

    pub async fn forget_runner(&self, job: &str, cell: &str) -> Result<()> {
        query("DELETE FROM runners WHERE job = $1 AND cell = $2").bind(job).bind(cell).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn paused_cells(&self, tx: &mut Transaction, job: &str) -> Result<Vec<String>> {
        let select = query_scalar("SELECT cell FROM runners WHERE job = $1 AND paused_by IS NOT NULL");
        Ok(select.bind(job).fetch_all(&mut **tx).await?)
    }

    /// Those with a run that is not over, repeats aside.
    pub async fn busy_cells(&self, tx: &mut Transaction, job: &str) -> Result<Vec<String>> {
        let select =
            query_as("SELECT cell, repeat_of FROM runs WHERE state IN ('queued', 'running') AND job = $1 AND held = 0");
        let runs: Vec<(String, Option<RunId>)> = select.bind(job).fetch_all(&mut **tx).await?;
        Ok(runs.into_iter().filter(|(_, original)| original.is_none()).map(|(cell, _)| cell).collect())
    }

    /// Newest first, repeats aside.
    pub async fn ended_runs(&self, job: &str, cell: &str, limit: u32) -> Result<Vec<Ended>> {
        let select = query_as(
            "SELECT id, state, cause, started_at, finished_at FROM runs WHERE job = $1 AND cell = $2
             AND finished_at IS NOT NULL AND state <> 'cancelled' AND repeat_of IS NULL ORDER BY created_at DESC LIMIT $3",
        );
        Ok(select.bind(job).bind(cell).bind(i64::from(limit)).fetch_all(&self.readers).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{LeaseFate, Repeats, Run, RunFilter, TestPack};

    #[tokio::test]
    async fn each_setting_of_a_runner_leaves_the_others() -> Result<()> {
        let ((_dir, store), at) = (Store::for_test().await, Some(Moment::from_micros(5)));
        store.pause_runner("j", "eu", Some("qa")).await?;
        store.watch_runner("j", "eu", at).await?;
        store.silence_runner("j", "eu", None).await?;
        store.silence_runner("j", "us", at).await?;
        assert_eq!(store.paused_cells(&mut store.begin().await?, "j").await?, ["eu"]);
        store.pause_runner("j", "eu", None).await?;
        store.forget_runner("j", "us").await?;
        let expected = Runner { job: "j".into(), cell: "eu".into(), watched_since: at, ..Runner::default() };
        assert_eq!(store.runners().await?, [expected]);
        Ok(())
    }

    #[tokio::test]
    async fn repeats_come_last_and_are_no_runners_runs() -> Result<()> {
        let (_dir, store) = Store::for_test().await;
        let new = |cell: &str, repeat_of| Run {
            job: Some("j".into()),
            cell: cell.into(),
            repeat_of,
            ..Run::new(0, String::new())
        };
        let first = new("eu", None);
        let (repeat, later, mut tx) = (new("eu", Some(first.id)), new("us", None), store.begin().await?);
        for run in [&first, &repeat, &later] {
            store.insert_run(&mut tx, run).await?;
        }
        store
            .finish_run(
                &mut tx,
                first.id,
                RunState::Passed,
                LeaseFate::Stays,
                &TestPack::default(),
                |_| Ok("{}".into()),
            )
            .await?;
        assert_eq!(store.busy_cells(&mut tx, "j").await?, ["us"]);
        tx.commit().await?;
        assert_eq!((store.runs_ahead(&repeat).await?, store.runs_ahead(&later).await?), (1, 0));
        assert_eq!((store.ended_runs("j", "eu", 9).await?.len(), store.unfinished_runs_of("j").await?.len()), (1, 2));
        assert_eq!(store.judged_in_batch(repeat.batch).await?, (0, None, None));
        assert!(matches!(store.judged_in_batch(first.batch).await?, (1, Some(_), None)));
        for (repeats, count) in [(Repeats::Without, 2), (Repeats::With, 3), (Repeats::Of(first.id), 1)] {
            assert_eq!(store.runs(RunFilter { repeats, ..RunFilter::default() }, 9).await?.len(), count);
        }
        Ok(())
    }
}
