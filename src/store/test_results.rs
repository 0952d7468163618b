//! Tests of runs. There are millions a day, so names are interned, outcomes are packed, and only
//! tests with more to say get a row.

use std::collections::HashMap;

use anyhow::{Context, Result};
use sqlx::{AssertSqlSafe, query, query_as};

use super::columns::{BATCH, placeholders};
use super::{Store, Transaction};
use crate::ids::{RunId, TestId};

const PACKED_BYTES: usize = 13;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredTest {
    pub suite: String,
    pub name: String,
    pub outcome: u8,
    pub millis: u32,
    pub details: Option<String>,
}

/// A run's tests as they are written, so that no work on them holds the writer.
#[derive(Default)]
pub struct TestPack {
    outcomes: Vec<u8>,
    new_names: Option<Vec<u8>>,
    /// Each with its test's position.
    details: Vec<(i64, String)>,
}

/// What is packed of a test.
#[derive(Clone, Copy)]
pub struct PackedTest {
    /// The run or the shard that has stored it.
    pub run: RunId,
    position: i64,
    pub name_id: TestId,
    pub outcome: u8,
    pub millis: u32,
}

impl Store {
    /// Hashes each name, so many tests belong on a blocking thread.
    pub fn pack_tests(&self, tests: Vec<StoredTest>) -> TestPack {
        let ids: Vec<_> = tests.iter().map(|test| TestId::of(&test.suite, &test.name)).collect();
        let new_names = self.names.pack_new(&ids, &tests);
        let (mut outcomes, mut details) = (Vec::with_capacity(tests.len() * PACKED_BYTES), Vec::new());
        for ((position, id), test) in (0..).zip(ids).zip(tests) {
            outcomes.extend_from_slice(&id.0.to_le_bytes());
            outcomes.push(test.outcome);
            outcomes.extend_from_slice(&test.millis.to_le_bytes());
            details.extend(test.details.map(|more| (position, more)));
        }
        TestPack { outcomes, new_names, details }
    }

    pub(super) async fn insert_tests(&self, tx: &mut Transaction, run: RunId, pack: &TestPack) -> Result<()> {
        if pack.outcomes.is_empty() {
            return Ok(());
        }
        let insert = query("INSERT INTO test_outcomes (run, packed) VALUES ($1, $2)");
        insert.bind(run).bind(&pack.outcomes[..]).execute(&mut **tx).await?;
        if let Some(names) = &pack.new_names {
            self.insert_new_names(tx, run, names).await?;
        }
        for batch in pack.details.chunks(BATCH) {
            let sql =
                format!("INSERT INTO test_details (run, position, details) VALUES {}", placeholders(batch.len(), 3));
            let insert = batch.iter().fold(query(AssertSqlSafe(sql)), |insert, (position, details)| {
                insert.bind(run).bind(*position).bind(details)
            });
            insert.execute(&mut **tx).await?;
        }
        Ok(())
    }

    /// In the order of the result files. A sharded run's are those of its shards.
    pub async fn packed_tests(&self, run: RunId) -> Result<Vec<PackedTest>> {
        self.packed_tests_where(run, |_| true).await
    }

    pub async fn packed_tests_where(
        &self,
        run: RunId,
        wanted: impl Fn(&PackedTest) -> bool,
    ) -> Result<Vec<PackedTest>> {
        let select = query_as::<_, (RunId, Vec<u8>)>(
            "SELECT run, packed FROM test_outcomes JOIN (
                 SELECT id, created_at FROM runs WHERE id = $1 UNION ALL SELECT id, created_at FROM runs WHERE parent = $1
             ) AS parts ON run = id ORDER BY created_at",
        );
        let mut tests = Vec::new();
        for (run, packed) in select.bind(run).fetch_all(&self.readers).await? {
            let unpack = |(position, &[id @ .., outcome, a, b, c, d]): (i64, &[u8; PACKED_BYTES])| PackedTest {
                run,
                position,
                name_id: TestId(i64::from_le_bytes(id)),
                outcome,
                millis: u32::from_le_bytes([a, b, c, d]),
            };
            tests.extend((0..).zip(packed.as_chunks().0).map(unpack).filter(&wanted));
        }
        Ok(tests)
    }

    /// Adds the names and details to some tests.
    pub async fn unpack_tests(&self, outcomes: &[PackedTest]) -> Result<Vec<StoredTest>> {
        let mut by_run = HashMap::<_, Vec<_>>::new();
        outcomes.iter().for_each(|test| by_run.entry(test.run).or_default().push(*test));
        let (mut names, mut details) = (HashMap::new(), HashMap::new());
        for (run, tests) in by_run {
            names.extend(self.test_names(run, tests.iter().map(|test| test.name_id).collect()).await?);
            let positions = || tests.iter().map(|test| test.position);
            let select = query_as::<_, (i64, String)>(
                "SELECT position, details FROM test_details WHERE run = $1 AND position BETWEEN $2 AND $3",
            );
            let select = select.bind(run).bind(positions().min()).bind(positions().max());
            let rows = select.fetch_all(&self.readers).await?;
            details.extend(rows.into_iter().map(|(position, more)| ((run, position), more)));
        }
        let test = |&PackedTest { run, position, name_id, outcome, millis }| {
            let (suite, name) = names.get(&name_id).context("a test's name is missing from the database")?.clone();
            Ok(StoredTest { suite, name, outcome, millis, details: details.remove(&(run, position)) })
        };
        outcomes.iter().map(test).collect()
    }
}
