//! Each job's newest run, for the list of jobs.

use std::collections::HashMap;

use anyhow::Result;
use sqlx::{AssertSqlSafe, query_as};

use super::columns::{BATCH, placeholders};
use super::{RunState, Store};
use crate::ids::RunId;
use crate::moment::Moment;

impl Store {
    /// By job: the run, its state, and when it was queued.
    pub async fn last_runs(&self, jobs: &[&str]) -> Result<HashMap<String, (RunId, RunState, Moment)>> {
        let mut last = HashMap::new();
        for batch in jobs.chunks(BATCH) {
            let select = format!(
                "SELECT job, id, state, created_at FROM runs WHERE id IN (
                     SELECT (SELECT id FROM runs WHERE job = asked.column1 AND repeat_of IS NULL AND parent IS NULL
                         ORDER BY created_at DESC LIMIT 1)
                     FROM (VALUES {}) AS asked)",
                placeholders(batch.len(), 1)
            );
            let select = batch.iter().fold(query_as(AssertSqlSafe(select)), |select, &job| select.bind(job));
            let rows: Vec<(String, RunId, RunState, Moment)> = select.fetch_all(&self.readers).await?;
            last.extend(rows.into_iter().map(|(job, id, state, created_at)| (job, (id, state, created_at))));
        }
        Ok(last)
    }
}
