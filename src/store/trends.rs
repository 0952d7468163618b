//! Each job's tests in sums by the hour, so that no chart reads runs.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as};

use super::{Store, Transaction};
use crate::moment::Moment;

/// Sums over some runs, or over one level's tests in them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, sqlx::FromRow, utoipa::ToSchema)]
pub struct Tally {
    pub runs: i64,
    /// The runs in which nothing failed, quarantined or not.
    pub clean: i64,
    pub passed: i64,
    /// Errored tests too.
    pub failed: i64,
    pub skipped: i64,
    #[sqlx(rename = "millis")]
    pub milliseconds: i64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Tally) {
        self.runs += other.runs;
        self.clean += other.clean;
        self.passed += other.passed;
        self.failed += other.failed;
        self.skipped += other.skipped;
        self.milliseconds = self.milliseconds.saturating_add(other.milliseconds);
    }
}

/// What a [`Tally`] is of.
#[derive(Clone, Debug, PartialEq)]
pub enum Line {
    Runs,
    Rolling,
    Level(String),
}

impl From<String> for Line {
    fn from(stored: String) -> Line {
        match stored.strip_prefix("level ") {
            Some(level) => Line::Level(level.into()),
            None if stored == "runs" => Line::Runs,
            None => Line::Rolling,
        }
    }
}

#[derive(Debug, PartialEq, sqlx::FromRow)]
pub struct Trend {
    /// How many steps after the start.
    pub position: i64,
    #[sqlx(try_from = "String")]
    pub line: Line,
    #[sqlx(flatten)]
    pub tally: Tally,
}

impl Store {
    pub const TREND_GRAIN: Duration = Duration::from_hours(1);

    pub async fn add_to_trend(
        &self,
        tx: &mut Transaction,
        job: &str,
        at: Moment,
        line: &Line,
        sum: Tally,
    ) -> Result<()> {
        let add = query(
            "INSERT INTO trends (job, since, line, runs, clean, passed, failed, skipped, millis)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (job, since, line) DO UPDATE SET
             runs = trends.runs + $4, clean = trends.clean + $5, passed = trends.passed + $6,
             failed = trends.failed + $7, skipped = trends.skipped + $8, millis = trends.millis + $9",
        );
        let line = match line {
            Line::Runs => "runs".into(),
            Line::Rolling => "rolling".into(),
            Line::Level(level) => format!("level {level}"),
        };
        let add = add.bind(job).bind(at.floor(Store::TREND_GRAIN)).bind(line);
        let numbers = [sum.runs, sum.clean, sum.passed, sum.failed, sum.skipped, sum.milliseconds];
        numbers.into_iter().fold(add, |add, number| add.bind(number)).execute(&mut **tx).await?;
        Ok(())
    }

    /// Of one job or all, summed for each `step` from `start`.
    pub async fn trends(&self, job: Option<&str>, start: Moment, step: Duration) -> Result<Vec<Trend>> {
        let sum = |column| format!("CAST(SUM({column}) AS BIGINT) AS {column}");
        let sums = ["runs", "clean", "passed", "failed", "skipped", "millis"].map(sum).join(", ");
        let of_job = if job.is_some() { "job = $3" } else { "$3 = ''" };
        let select = query_as(sqlx::AssertSqlSafe(format!(
            "SELECT (since - $1) / $2 AS position, line, {sums} FROM trends WHERE since >= $1 AND {of_job} GROUP BY 1, 2"
        )));
        let select = select.bind(start).bind(crate::units::Span(step)).bind(job.unwrap_or_default());
        Ok(select.fetch_all(&self.readers).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn sums_are_read_by_job_and_step() -> Result<()> {
        let (_dir, store) = Store::for_test().await;
        let (line, at) = (Line::Level("L0".into()), |minutes| Moment::default() + Duration::from_mins(minutes));
        let tally = |runs| Tally { runs, milliseconds: 5 * runs, ..Tally::default() };
        let mut tx = store.begin().await?;
        for (job, minutes) in [("a", 59), ("a", 61), ("a", 62), ("a", 179), ("b", 180)] {
            store.add_to_trend(&mut tx, job, at(minutes), &line, tally(1)).await?;
        }
        tx.commit().await?;
        let read = async |job| store.trends(job, at(60), Duration::from_hours(2)).await;
        assert_eq!(read(Some("a")).await?, [Trend { position: 0, line, tally: tally(3) }]);
        assert_eq!(read(None).await?.iter().map(|trend| trend.position).max(), Some(1));
        Ok(())
    }
}
