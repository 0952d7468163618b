//! Tests of runs. There are millions a day, so names are interned, outcomes are packed, and only
//! tests with more to say get a row.

use std::collections::HashMap;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::columns::{placeholders, text};
use super::{Store, Transaction};
use crate::ids::RunId;

const PACKED_BYTES: usize = 13;
const BATCH: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredTest {
    pub suite: String,
    pub name: String,
    pub outcome: u8,
    pub millis: u32,
    pub details: Option<String>,
}

impl StoredTest {
    fn name_id(&self) -> i64 {
        let hash = Sha256::new()
            .chain_update(self.suite.len().to_le_bytes())
            .chain_update(&self.suite)
            .chain_update(&self.name)
            .finalize();
        i64::from_le_bytes(std::array::from_fn(|index| hash[index]))
    }
}

pub(super) async fn insert(tx: &mut Transaction, run: RunId, tests: &[StoredTest]) -> Result<()> {
    if tests.is_empty() {
        return Ok(());
    }
    let mut packed = Vec::with_capacity(tests.len() * PACKED_BYTES);
    for batch in tests.chunks(BATCH) {
        let sql = format!(
            "INSERT INTO test_names (id, suite, name) VALUES {} ON CONFLICT DO NOTHING",
            placeholders(batch.len(), 3)
        );
        let mut intern = query(AssertSqlSafe(sql));
        for test in batch {
            let id = test.name_id();
            intern = intern.bind(id).bind(text(&test.suite)).bind(text(&test.name));
            packed.extend(id.to_le_bytes().into_iter().chain([test.outcome]).chain(test.millis.to_le_bytes()));
        }
        intern.execute(&mut **tx).await?;
    }
    query("INSERT INTO test_outcomes (run, packed) VALUES ($1, $2)").bind(run).bind(packed).execute(&mut **tx).await?;
    let detailed: Vec<_> =
        (0i64..).zip(tests).filter_map(|(position, test)| Some((position, test.details.as_ref()?))).collect();
    for batch in detailed.chunks(BATCH) {
        let sql = format!("INSERT INTO test_details (run, position, details) VALUES {}", placeholders(batch.len(), 3));
        let insert = batch.iter().fold(query(AssertSqlSafe(sql)), |insert, &(position, details)| {
            insert.bind(run).bind(position).bind(details)
        });
        insert.execute(&mut **tx).await?;
    }
    Ok(())
}

/// What is packed of a test.
#[derive(Clone, Copy)]
pub struct PackedTest {
    position: i64,
    pub name_id: i64,
    pub outcome: u8,
    millis: u32,
}

impl Store {
    /// In the order of the result files.
    pub async fn packed_tests(&self, run: RunId) -> Result<Vec<PackedTest>> {
        let packed: Option<Vec<u8>> = query_scalar("SELECT packed FROM test_outcomes WHERE run = $1")
            .bind(run)
            .fetch_optional(&self.readers)
            .await?;
        let unpack = |(position, &[id @ .., outcome, a, b, c, d]): (i64, &[u8; PACKED_BYTES])| PackedTest {
            position,
            name_id: i64::from_le_bytes(id),
            outcome,
            millis: u32::from_le_bytes([a, b, c, d]),
        };
        Ok((0..).zip(packed.unwrap_or_default().as_chunks().0).map(unpack).collect())
    }

    /// Adds the names and details to some of a run's tests.
    pub async fn unpack_tests(&self, run: RunId, outcomes: &[PackedTest]) -> Result<Vec<StoredTest>> {
        let mut names = HashMap::new();
        for batch in outcomes.chunks(BATCH) {
            let sql = format!("SELECT id, suite, name FROM test_names WHERE id IN {}", placeholders(1, batch.len()));
            let select = batch.iter().fold(query_as::<_, (i64, String, String)>(AssertSqlSafe(sql)), |select, test| {
                select.bind(test.name_id)
            });
            names.extend(
                select.fetch_all(&self.readers).await?.into_iter().map(|(id, suite, name)| (id, (suite, name))),
            );
        }
        let positions = || outcomes.iter().map(|test| test.position);
        let details =
            query_as("SELECT position, details FROM test_details WHERE run = $1 AND position BETWEEN $2 AND $3")
                .bind(run)
                .bind(positions().min())
                .bind(positions().max())
                .fetch_all(&self.readers)
                .await?;
        let mut details: HashMap<i64, String> = details.into_iter().collect();
        let test = |&PackedTest { position, name_id, outcome, millis }| {
            let (suite, name) = names.get(&name_id).context("a test's name is missing from the database")?.clone();
            Ok(StoredTest { suite, name, outcome, millis, details: details.remove(&position) })
        };
        outcomes.iter().map(test).collect()
    }
}
