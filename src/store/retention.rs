//! What finished runs and idle snapshots take up, and what of it has been removed.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as, query_scalar};

use super::Store;
use crate::ids::{RunId, SnapshotId};
use crate::moment::Moment;

/// The parts of a run that expire apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Blob {
    Log,
    Files,
}

/// Serving, but with no bench, nobody waiting for one, and no newer version that has yet to pass.
macro_rules! is_idle {
    () => {
        "state = 'serving' AND NOT EXISTS (SELECT 1 FROM benches WHERE snapshot = snapshots.id)
         AND role NOT IN (SELECT role FROM snapshots WHERE state IN ('building', 'trial', 'failed'))
         AND role NOT IN (SELECT role FROM slots JOIN leases ON lease = leases.id
                          WHERE leases.state IN ('waiting', 'active') AND bench IS NULL)"
    };
}

impl Store {
    /// Some of the runs that finished after `since` and have not been measured.
    pub async fn unmeasured_runs(&self, since: Moment) -> Result<Vec<(RunId, Moment)>> {
        let select = "SELECT id, finished_at FROM runs WHERE finished_at > $1
            AND NOT EXISTS (SELECT 1 FROM blobs WHERE run = runs.id) ORDER BY finished_at LIMIT 1000";
        Ok(query_as(select).bind(since).fetch_all(&self.readers).await?)
    }

    pub async fn add_blobs(&self, blobs: &[(RunId, Moment, Blob, u64)]) -> Result<()> {
        let mut tx = self.begin().await?;
        for &(run, finished_at, blob, size) in blobs {
            let insert = query("INSERT INTO blobs (run, finished_at, kind, size) VALUES ($1, $2, $3, $4)");
            insert.bind(run).bind(finished_at).bind(blob).bind(i64::try_from(size)?).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    /// The size of all that are left, and the oldest of them with their sizes.
    pub async fn blobs(&self, blob: Blob) -> Result<(u64, Vec<(RunId, Moment, i64)>)> {
        let sum = query_scalar("SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM blobs WHERE kind = $1 AND size > 0");
        let total: i64 = sum.bind(blob).fetch_one(&self.readers).await?;
        let oldest =
            "SELECT run, finished_at, size FROM blobs WHERE kind = $1 AND size > 0 ORDER BY finished_at LIMIT 1000";
        Ok((total.try_into()?, query_as(oldest).bind(blob).fetch_all(&self.readers).await?))
    }

    /// Comes before the removal, so that nothing ever looks empty.
    pub async fn expire_blob(&self, run: RunId, blob: Blob) -> Result<()> {
        let expire = query("UPDATE blobs SET expired_at = $3 WHERE run = $1 AND kind = $2 AND expired_at IS NULL");
        expire.bind(run).bind(blob).bind(Moment::now()).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn blob_removed(&self, run: RunId, blob: Blob) -> Result<()> {
        query("UPDATE blobs SET size = 0 WHERE run = $1 AND kind = $2")
            .bind(run)
            .bind(blob)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn blob_expired_at(&self, run: RunId, blob: Blob) -> Result<Option<Moment>> {
        let select =
            query_scalar("SELECT expired_at FROM blobs WHERE run = $1 AND kind = $2 AND expired_at IS NOT NULL");
        Ok(select.bind(run).bind(blob).fetch_optional(&self.readers).await?)
    }

    /// Each with the time at which it last had a bench.
    pub async fn idle_snapshots(&self) -> Result<Vec<(SnapshotId, Moment)>> {
        Ok(query_as(concat!("SELECT id, used_at FROM snapshots WHERE ", is_idle!())).fetch_all(&self.readers).await?)
    }

    /// False if it is in use again.
    pub async fn retire_idle_snapshot(&self, id: SnapshotId) -> Result<bool> {
        let retire = query(concat!("UPDATE snapshots SET state = 'retired' WHERE id = $1 AND ", is_idle!()));
        Ok(retire.bind(id).execute(&self.writer).await?.rows_affected() == 1)
    }
}
