//! Each test's suite and name, once for all runs. A row costs far more than parsing its test, so a
//! verdict stores its new names as one value, which is turned into rows afterwards in short transactions.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use super::columns::{BATCH, placeholders, text};
use super::{Store, StoredTest, Transaction};
use crate::ids::{RunId, TestId};

/// How many names hold the writer at a time.
const TURN: usize = 5 * BATCH;
/// They take 9 MiB.
const MAX_REMEMBERED: usize = 900_000;

/// A suite and a name by their id.
type Names = HashMap<TestId, (String, String)>;

#[derive(Default)]
pub(super) struct Interned {
    /// Some of the ids that have a row. No row is ever deleted.
    known: Mutex<HashSet<TestId>>,
    arrived: Notify,
}

impl Interned {
    /// The names that are not known to have a row, if there are any.
    pub fn pack_new(&self, ids: &[TestId], tests: &[StoredTest]) -> Option<Vec<u8>> {
        let known = self.known.lock();
        let new: Vec<_> = ids.iter().zip(tests).filter(|(id, _)| !known.contains(id)).collect();
        drop(known);
        let texts = || new.iter().flat_map(|(_, test)| [&test.suite, &test.name]);
        let mut plain = Vec::with_capacity(texts().map(|text| size_of::<u32>() + text.len()).sum());
        for text in texts() {
            plain.extend_from_slice(&(text.len() as u32).to_le_bytes());
            plain.extend_from_slice(text.as_bytes());
        }
        (!plain.is_empty()).then(|| lz4_flex::block::compress_prepend_size(&plain))
    }

    fn remember(&self, ids: &[TestId]) {
        let mut known = self.known.lock();
        if known.len() + ids.len() > MAX_REMEMBERED {
            known.clear();
        }
        known.extend(ids);
    }
}

fn unpack(packed: &[u8]) -> Option<Names> {
    fn take<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
        let length = u32::from_le_bytes(rest.split_off(..size_of::<u32>())?.try_into().ok()?);
        str::from_utf8(rest.split_off(..length as usize)?).ok()
    }
    let plain = lz4_flex::block::decompress_size_prepended(packed).ok()?;
    let (mut rest, mut names) = (&plain[..], Names::new());
    while !rest.is_empty() {
        let (suite, name) = (take(&mut rest)?, take(&mut rest)?);
        names.insert(TestId::of(suite, name), (text(suite), text(name)));
    }
    Some(names)
}

impl Store {
    pub(super) async fn insert_new_names(&self, tx: &mut Transaction, run: RunId, packed: &[u8]) -> Result<()> {
        query("INSERT INTO new_test_names (run, names) VALUES ($1, $2)")
            .bind(run)
            .bind(packed)
            .execute(&mut **tx)
            .await?;
        self.names.arrived.notify_one();
        Ok(())
    }

    async fn new_names(&self, run: RunId) -> Result<Names> {
        let select = query_scalar::<_, Vec<u8>>("SELECT names FROM new_test_names WHERE run = $1").bind(run);
        let Some(packed) = select.fetch_optional(&self.readers).await? else { return Ok(Names::new()) };
        spawn_blocking(move || unpack(&packed))
            .await?
            .with_context(|| format!("the test names of run {run} are damaged"))
    }

    pub async fn interned_names(&self, ids: &[TestId]) -> Result<Names> {
        let mut names = Names::new();
        for batch in ids.chunks(BATCH) {
            let sql = format!("SELECT id, suite, name FROM test_names WHERE id IN {}", placeholders(1, batch.len()));
            let select = query_as::<_, (TestId, String, String)>(AssertSqlSafe(sql));
            let rows = batch.iter().fold(select, |select, &id| select.bind(id)).fetch_all(&self.readers).await?;
            names.extend(rows.into_iter().map(|(id, suite, name)| (id, (suite, name))));
        }
        Ok(names)
    }

    /// At least these names of a run's.
    pub(super) async fn test_names(&self, run: RunId, mut ids: Vec<TestId>) -> Result<Names> {
        // First, because they go only once all have rows.
        let mut names = self.new_names(run).await?;
        ids.retain(|id| !names.contains_key(id));
        names.extend(self.interned_names(&ids).await?);
        Ok(names)
    }

    /// Some of the tests whose `suite::name` holds this text, in any letter case; the shortest first.
    pub async fn search_tests(&self, text: &str, limit: u32) -> Result<Vec<(TestId, String, String)>> {
        let select = query_as(
            "SELECT id, suite, name FROM test_names WHERE LOWER(suite || '::' || name) LIKE LOWER($1) ESCAPE '!'
             ORDER BY LENGTH(suite) + LENGTH(name), suite, name LIMIT $2",
        );
        let pattern = format!("%{}%", text.replace('!', "!!").replace('%', "!%").replace('_', "!_"));
        Ok(select.bind(pattern).bind(i64::from(limit)).fetch_all(&self.readers).await?)
    }

    /// Returns when there may be something for [`Self::intern_test_names`] to do.
    pub async fn test_names_arrived(&self) {
        self.names.arrived.notified().await;
    }

    /// Gives each new name its row.
    pub async fn intern_test_names(&self) -> Result<()> {
        // Through the writer, which comes after the transaction that has woken us.
        let next = || query_scalar::<_, RunId>("SELECT run FROM new_test_names LIMIT 1").fetch_optional(&self.writer);
        while let Some(run) = next().await? {
            let names = self.new_names(run).await?;
            let mut ids: Vec<_> = names.keys().copied().collect();
            // So that each turn writes few of the index's pages.
            ids.sort_unstable();
            for turn in ids.chunks(TURN) {
                self.intern(turn, &names).await?;
                self.names.remember(turn);
            }
            let mut tx = self.begin().await?;
            query("DELETE FROM new_test_names WHERE run = $1").bind(run).execute(&mut *tx).await?;
            tx.commit().await?;
        }
        Ok(())
    }

    async fn intern(&self, ids: &[TestId], names: &Names) -> Result<()> {
        // After a restart, most have one.
        let present = self.interned_names(ids).await?;
        let absent: Vec<_> = ids.iter().filter(|id| !present.contains_key(id)).collect();
        if absent.is_empty() {
            return Ok(());
        }
        let mut tx = self.begin().await?;
        for batch in absent.chunks(BATCH) {
            let rows = placeholders(batch.len(), 3);
            let sql = format!("INSERT INTO test_names (id, suite, name) VALUES {rows} ON CONFLICT DO NOTHING");
            let insert = batch.iter().fold(query(AssertSqlSafe(sql)), |insert, &id| {
                let (suite, name) = &names[id];
                insert.bind(*id).bind(suite).bind(name)
            });
            insert.execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{LeaseFate, Run, RunState};

    /// Returns the run, and the number of names that it brought.
    async fn store_run(store: &Store, tests: &[StoredTest]) -> Result<(RunId, usize)> {
        let (run, pack) = (Run::new(0, String::new()), store.pack_tests(tests.to_vec()));
        let mut tx = store.begin().await?;
        store.insert_run(&mut tx, &run).await?;
        store.finish_run(&mut tx, run.id, RunState::Passed, LeaseFate::Stays, &pack, |_| Ok("{}".into())).await?;
        tx.commit().await?;
        Ok((run.id, store.new_names(run.id).await?.len()))
    }

    #[tokio::test]
    async fn names_can_be_read_before_and_after_they_have_rows_and_are_stored_once() -> Result<()> {
        let (_dir, store) = Store::for_test().await;
        let test = |number: u32| StoredTest {
            suite: format!("süite {}", number / 10),
            name: "x".repeat(number as usize % 10),
            outcome: 0,
            millis: number,
            details: None,
        };
        let tests: Vec<_> = (0..1201).chain([0]).map(test).collect();
        let read = async |run| store.unpack_tests(&store.packed_tests(run).await?).await;
        let count = async |select: &'static str| query_scalar::<_, i64>(select).fetch_one(&store.readers).await;

        let (first, new) = store_run(&store, &tests[..1200]).await?;
        assert!(new == 1200 && read(first).await? == tests[..1200]);
        store.intern_test_names().await?;
        assert!(read(first).await? == tests[..1200]);

        let (second, new) = store_run(&store, &tests).await?;
        assert!(new == 1 && read(second).await? == tests);
        // As after a restart.
        store.names.known.lock().clear();
        let (third, _) = store_run(&store, &tests).await?;
        store.intern_test_names().await?;
        assert!(read(third).await? == tests && store_run(&store, &tests).await?.1 == 0);
        assert_eq!(count("SELECT COUNT(*) FROM test_names").await?, 1201);
        assert_eq!(count("SELECT COUNT(*) FROM new_test_names").await?, 0);
        assert_eq!(store.search_tests("TE 12::XX", 1).await?[0].0, TestId::of("süite 12", "xx"));
        assert!(store.search_tests("_", 1).await?.is_empty());
        Ok(())
    }

    #[test]
    fn an_id_is_what_stored_runs_have() {
        assert_eq!(TestId::of("s", "good"), TestId(-7639833827195980304));
    }
}
