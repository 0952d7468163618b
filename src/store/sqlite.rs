//! The default database: one file, for one server.

use std::path::Path;

use anyhow::{Context, Result};
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::Migrator;
use sqlx::{AnyPool, AssertSqlSafe, Executor, query};

use super::{Store, migrate};
use crate::term::Term;

pub(super) static MIGRATIONS: Migrator = sqlx::migrate!("migrations/sqlite");

/// FULL: what was acknowledged survives a power cut too. Every request waits for a checkpoint, so one comes only each 40 MB.
const PRAGMAS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 10000";
/// Ids are random, so a write needs any page of their indexes. A statement that writes several rows keeps a
/// journal, which would otherwise be a file.
const WRITER_PRAGMAS: &str = "PRAGMA cache_size = -16384; PRAGMA temp_store = MEMORY";

/// Leaves its tables as they are.
pub(super) async fn connect(file: &Path) -> Result<AnyPool> {
    pool(file, 1, "").await
}

async fn pool(file: &Path, connections: u32, pragmas: &'static str) -> Result<AnyPool> {
    sqlx::any::install_default_drivers();
    let url = reqwest::Url::from_file_path(file).ok().context("the database's path is not absolute")?;
    let options = AnyPoolOptions::new().max_connections(connections).test_before_acquire(false).after_connect(
        move |connection, _| {
            Box::pin(async move { connection.execute(AssertSqlSafe(format!("{PRAGMAS}; {pragmas}"))).await.map(drop) })
        },
    );
    Ok(options.connect(&format!("sqlite://{}?mode=rwc", url.path())).await?)
}

/// Writes the database as of one moment to a new file, while a server goes on using it.
pub async fn copy_sqlite(file: &Path, to: &Path) -> Result<()> {
    let pool = connect(file).await?;
    query("VACUUM INTO $1").bind(to.to_str().context("the path is not UTF-8")?).execute(&pool).await?;
    pool.close().await;
    Ok(())
}

impl Store {
    pub async fn open(file: &Path) -> Result<Store> {
        let open = async {
            let writer = pool(file, 1, WRITER_PRAGMAS).await?;
            migrate(&MIGRATIONS, &mut *writer.acquire().await?).await?;
            anyhow::Ok(Store::new(pool(file, 4, "").await?, writer, Term::endless()))
        };
        open.await.with_context(|| format!("cannot open the database {}", file.display()))
    }
}
