//! Shards are runs with a `parent`. What they need to agree on is here too.

use std::collections::HashMap;

use anyhow::{Context, Result};
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::columns::{BATCH, placeholders, text};
use super::stock::TermsOf;
use super::{NewLease, Run, Store, Transaction, job_runs};
use crate::ids::{BenchId, RunId, SnapshotId};
use crate::moment::Moment;

impl Store {
    /// Queues a run with its shards.
    pub async fn open_sharded_run(&self, run: &Run, shards: &[(Run, NewLease)], terms: TermsOf<'_>) -> Result<()> {
        let mut tx = self.begin().await?;
        self.insert_shards(&mut tx, shards, terms).await?;
        self.insert_run(&mut tx, run).await?;
        Ok(tx.commit().await?)
    }

    /// Like [`Self::admit`], for a run whose shards have the leases.
    pub async fn admit_shards(
        &self,
        run: &Run,
        limit: Option<u32>,
        shards: &[(Run, NewLease)],
        terms: TermsOf<'_>,
    ) -> Result<()> {
        let (mut tx, (_, first)) = (self.begin().await?, shards.first().context("there is no shard")?);
        if !job_runs::has_turn(&mut tx, run, limit).await? {
            return Ok(());
        }
        self.insert_shards(&mut tx, shards, terms).await?;
        let admit = query("UPDATE runs SET lease = $2 WHERE id = $1 AND lease IS NULL").bind(run.id).bind(first.id);
        if admit.execute(&mut *tx).await?.rows_affected() == 1 {
            tx.commit().await?;
        }
        Ok(())
    }

    async fn insert_shards(&self, tx: &mut Transaction, shards: &[(Run, NewLease)], terms: TermsOf<'_>) -> Result<()> {
        for (shard, lease) in shards {
            self.open_within(tx, lease, terms).await?;
            self.insert_run(tx, shard).await?;
        }
        Ok(())
    }

    /// In their order. None for an ordinary run.
    pub async fn shards(&self, run: RunId) -> Result<Vec<Run>> {
        let select = query_as("SELECT * FROM runs WHERE parent = $1 ORDER BY created_at");
        Ok(select.bind(run).fetch_all(&self.readers).await?)
    }

    /// Records that a shard has started. Returns the run if that is the first.
    pub async fn start_sharded_run(
        &self,
        tx: &mut Transaction,
        run: RunId,
        (bench, snapshot): (BenchId, SnapshotId),
    ) -> Result<Option<Run>> {
        let start = query_as(
            "UPDATE runs SET state = 'running', started_at = $2, bench = $3, snapshot = $4
             WHERE id = $1 AND state = 'queued' RETURNING *",
        );
        Ok(start.bind(run).bind(Moment::now()).bind(bench).bind(snapshot).fetch_all(&mut **tx).await?.pop())
    }

    /// Marks the unfinished shards, so that they are cancelled even if the server dies now.
    pub async fn cancel_shards(&self, run: RunId, why: &str) -> Result<Vec<RunId>> {
        let mark = "UPDATE runs SET cancelled = COALESCE(cancelled, $2)
            WHERE parent = $1 AND state IN ('queued', 'running') RETURNING id";
        let mut tx = self.begin().await?;
        let marked = query_scalar(mark).bind(run).bind(text(why)).fetch_all(&mut *tx).await?;
        tx.commit().await?;
        Ok(marked)
    }

    /// Whether a shard of this run has yet to get its benches.
    pub async fn has_waiting_shard(&self, run: RunId) -> Result<bool> {
        let waiting = "SELECT 1 FROM runs r LEFT JOIN leases l ON l.id = r.lease WHERE r.parent = $1
            AND r.state IN ('queued', 'running') AND COALESCE(l.state, 'waiting') = 'waiting' LIMIT 1";
        Ok(query(waiting).bind(run).fetch_optional(&self.readers).await?.is_some())
    }

    /// Stores a run's split, unless it has one.
    pub async fn offer_split(&self, run: RunId, shards: usize, files: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        let insert = query("INSERT INTO splits (run, shards, files) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
        insert.bind(run).bind(i64::try_from(shards)?).bind(files).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    pub async fn split(&self, run: RunId) -> Result<Option<String>> {
        let select = query_scalar("SELECT files FROM splits WHERE run = $1 AND files IS NOT NULL");
        Ok(select.bind(run).fetch_optional(&self.readers).await?)
    }

    /// How many of a run's shards have files, once that is known.
    pub async fn needed_shards(&self, run: RunId) -> Result<Option<usize>> {
        let select = query_scalar::<_, i64>("SELECT shards FROM splits WHERE run = $1").bind(run);
        Ok(select.fetch_optional(&self.readers).await?.map(usize::try_from).transpose()?)
    }

    pub async fn forget_split(&self, tx: &mut Transaction, run: RunId) -> Result<()> {
        query("UPDATE splits SET files = NULL WHERE run = $1").bind(run).execute(&mut **tx).await?;
        Ok(())
    }

    /// In milliseconds.
    pub async fn file_durations(&self, scope: &str) -> Result<HashMap<String, u64>> {
        let select = query_as::<_, (String, i64)>("SELECT file, millis FROM file_durations WHERE scope = $1");
        let rows = select.bind(scope).fetch_all(&self.readers).await?;
        Ok(rows.into_iter().map(|(file, millis)| (file, millis.unsigned_abs())).collect())
    }

    pub async fn put_file_durations(&self, tx: &mut Transaction, scope: &str, files: &[(String, u64)]) -> Result<()> {
        let now = Moment::now();
        for batch in files.chunks(BATCH) {
            let sql = format!(
                "INSERT INTO file_durations (scope, file, millis, seen_at) VALUES {}
                 ON CONFLICT (scope, file) DO UPDATE SET millis = excluded.millis, seen_at = excluded.seen_at",
                placeholders(batch.len(), 4)
            );
            let put = batch.iter().fold(query(AssertSqlSafe(sql)), |put, (file, millis)| {
                put.bind(scope).bind(file).bind(i64::from(u32::try_from(*millis).unwrap_or(u32::MAX))).bind(now)
            });
            put.execute(&mut **tx).await?;
        }
        Ok(())
    }

    pub async fn forget_file_durations(&self, before: Moment) -> Result<()> {
        let mut tx = self.begin().await?;
        query("DELETE FROM file_durations WHERE seen_at < $1").bind(before).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }
}
