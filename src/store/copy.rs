//! Copies every row from one kind of database to the other. SQLite's side says what the tables are.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use sqlx::any::{AnyArguments, AnyRow};
use sqlx::{AnyConnection, Arguments, AssertSqlSafe, Connection, Row, query, query_as, query_scalar, query_with};

use super::columns::{placeholders, text};
use super::{Postgres, Store, roster, sqlite};

/// Few, because a row may hold megabytes.
const BATCH: usize = 50;

/// A table's name, and each column's name and type.
type Table = (String, Vec<(String, String)>);

/// In the order in which they were made, so each comes after those that it refers to.
async fn tables(sqlite: &mut AnyConnection) -> Result<Vec<Table>> {
    let names = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT GLOB '_sqlx*' AND name NOT GLOB 'sqlite_*' ORDER BY rowid";
    let mut tables = Vec::new();
    for name in query_scalar::<_, String>(names).fetch_all(&mut *sqlite).await? {
        let columns = query_as("SELECT name, type FROM pragma_table_info($1)").bind(&name);
        let columns = columns.fetch_all(&mut *sqlite).await?;
        tables.push((name, columns));
    }
    Ok(tables)
}

fn values(rows: &[AnyRow], columns: &[(String, String)]) -> Result<AnyArguments> {
    let mut values = AnyArguments::default();
    for row in rows {
        for (index, (_, kind)) in columns.iter().enumerate() {
            let added = match kind.as_str() {
                "BIGINT" => values.add(row.try_get::<Option<i64>, _>(index)?),
                "BLOB" => values.add(row.try_get::<Option<Vec<u8>>, _>(index)?),
                _ => values.add(row.try_get::<Option<String>, _>(index)?.as_deref().map(text)),
            };
            added.map_err(anyhow::Error::from_boxed)?;
        }
    }
    Ok(values)
}

async fn copy(from: &mut AnyConnection, to: &mut AnyConnection, tables: &[Table]) -> Result<()> {
    for (table, columns) in tables {
        let names = columns.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
        let mut batches =
            query(AssertSqlSafe(format!("SELECT {names} FROM {table}"))).fetch(&mut *from).try_chunks(BATCH);
        while let Some(rows) = batches.try_next().await.map_err(|failed| failed.1)? {
            let insert = format!("INSERT INTO {table} ({names}) VALUES {}", placeholders(rows.len(), columns.len()));
            let inserted = query_with(AssertSqlSafe(insert), values(&rows, columns)?).execute(&mut *to).await;
            inserted.with_context(|| format!("cannot copy the table {table}"))?;
        }
    }
    Ok(())
}

impl Postgres {
    /// Writes the database as of one moment to a new SQLite file, while servers go on using it.
    pub async fn copy_to(&self, file: &Path) -> Result<()> {
        let mut connection = self.connect().await.with_context(|| self.cannot_open())?;
        let mut from = connection.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        let (version, pool) = (roster::version(&mut from).await?, sqlite::connect(file).await?);
        ensure!(sqlite::MIGRATIONS.version_exists(version), super::TooNew(version));
        sqlite::MIGRATIONS.run_to(version, &pool).await?;
        let mut to = pool.begin().await?;
        let tables = tables(&mut to).await?;
        copy(&mut from, &mut to, &tables).await?;
        to.commit().await?;
        pool.close().await;
        Ok(())
    }
}

impl Store {
    /// Whether no server has ever worked on it.
    pub async fn is_unused(&self) -> Result<bool> {
        Ok(query("SELECT 1 FROM providers LIMIT 1").fetch_optional(&self.readers).await?.is_none())
    }

    /// Fills an unused database from a SQLite one, all or nothing.
    pub async fn fill_from(&self, sqlite: &Store) -> Result<()> {
        let (mut from, mut to) = (sqlite.readers.begin().await?, self.begin().await?);
        query("DELETE FROM installation").execute(&mut *to).await?;
        let tables = tables(&mut from).await?;
        copy(&mut from, &mut to, &tables).await?;
        Ok(to.commit().await?)
    }
}
