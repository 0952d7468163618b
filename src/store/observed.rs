//! What each job last saw of the things that it watches.

use std::collections::BTreeMap;

use anyhow::Result;
use sqlx::{query, query_as};

use super::{Store, Transaction};

impl Store {
    /// A job's values whose keys start with `prefix`, by whole key.
    pub async fn observed(&self, job: &str, prefix: &str) -> Result<BTreeMap<String, String>> {
        let select = "SELECT subject, value FROM observed WHERE job = $1 AND substr(subject, 1, length($2)) = $2";
        Ok(query_as(select).bind(job).bind(prefix).fetch_all(&self.readers).await?.into_iter().collect())
    }

    /// False unless the stored value was `from`. `None` is no value.
    pub async fn swap_observed(
        &self,
        tx: &mut Transaction,
        (job, key): (&str, &str),
        from: Option<&str>,
        to: Option<&str>,
    ) -> Result<bool> {
        let sql = match (from, to) {
            (None, None) => return Ok(true),
            (None, Some(_)) => "INSERT INTO observed (job, subject, value) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            (Some(_), None) => "DELETE FROM observed WHERE job = $1 AND subject = $2 AND value = $3",
            (Some(_), Some(_)) => "UPDATE observed SET value = $4 WHERE job = $1 AND subject = $2 AND value = $3",
        };
        let swap = from.into_iter().chain(to).fold(query(sql).bind(job).bind(key), |swap, value| swap.bind(value));
        Ok(swap.execute(&mut **tx).await?.rows_affected() == 1)
    }

    /// Each job, key and value, for the keys that start with `prefix`.
    pub async fn all_observed(&self, prefix: &str) -> Result<Vec<(String, String, String)>> {
        let select = "SELECT job, subject, value FROM observed WHERE substr(subject, 1, length($1)) = $1";
        Ok(query_as(select).bind(prefix).fetch_all(&self.readers).await?)
    }
}
