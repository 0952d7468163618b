//! A database that servers share. Only the leader writes, on one connection, as with SQLite.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Url;
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::Migrator;
use sqlx::{AnyConnection, Connection, Executor, query};

use super::{Store, migrate};
use crate::term::Term;

pub(super) static MIGRATIONS: Migrator = sqlx::migrate!("migrations/postgres");

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Postgres(pub Url);

/// Without the password.
impl fmt::Display for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = self.0.clone();
        _ = shown.set_password(None);
        shown.set_query(None);
        shown.fmt(f)
    }
}

/// The writer holds a lock for as long as it is connected, and gets it only in its own epoch. So
/// ending the holder's connection is all it takes to refuse every later write of a former leader.
async fn become_writer(connection: &mut AnyConnection, epoch: i64) -> sqlx::Result<()> {
    // A server's own setting may favour speed, but what was acknowledged must last.
    connection.execute("SET lock_timeout = '3s'; SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'").await?;
    let evict = "SELECT pg_terminate_backend(pid) FROM pg_locks, leader WHERE epoch = $1 AND locktype = 'advisory'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND classid = 0 AND objid = 'leader'::regclass::oid";
    query(evict).bind(epoch).execute(&mut *connection).await?;
    for step in [
        "SELECT 1 FROM leader, pg_advisory_lock('leader'::regclass::oid::bigint) WHERE epoch = $1",
        "SELECT 1 FROM leader WHERE epoch = $1",
    ] {
        query(step).bind(epoch).fetch_one(&mut *connection).await?;
    }
    // Every write goes by an index. A plan that was made while a table was small would otherwise scan it for long after.
    let plans = "RESET lock_timeout; SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan";
    connection.execute(plans).await.map(drop)
}

impl Postgres {
    pub(super) async fn connect(&self) -> Result<AnyConnection> {
        sqlx::any::install_default_drivers();
        let connect = tokio::time::timeout(PATIENCE, AnyConnection::connect(self.0.as_str()));
        Ok(connect.await.unwrap_or(Err(sqlx::Error::PoolTimedOut))?)
    }

    pub fn cannot_open(&self) -> String {
        format!("cannot open the database {self}; check that it runs, and `database` in the settings")
    }
}

impl Store {
    /// For the server that has won this term.
    pub async fn lead(database: &Postgres, term: Term) -> Result<Store> {
        sqlx::any::install_default_drivers();
        let options = |connections| {
            let options = AnyPoolOptions::new().max_connections(connections).acquire_timeout(PATIENCE);
            // The database may have restarted meanwhile.
            options.test_before_acquire(false).before_acquire(|connection, known| {
                Box::pin(async move { Ok(known.idle_for < Duration::from_secs(1) || connection.ping().await.is_ok()) })
            })
        };
        let epoch = i64::try_from(term.epoch)?;
        let writer = options(1).after_connect(move |connection, _| Box::pin(become_writer(connection, epoch)));
        let readers = options(4).after_connect(|connection, _| {
            // A transaction sees one moment. One that a frozen server leaves open must not hold up migrations.
            let set = "SET default_transaction_isolation = 'repeatable read'; SET default_transaction_read_only = on;
                SET idle_in_transaction_session_timeout = '30s'; SET jit = off";
            Box::pin(async move { connection.execute(set).await.map(drop) })
        });
        let open = async {
            let writer = writer.connect(database.0.as_str()).await?;
            migrate(&MIGRATIONS, &mut *writer.acquire().await?).await?;
            anyhow::Ok(Store::new(readers.connect(database.0.as_str()).await?, writer, term))
        };
        open.await.with_context(|| database.cannot_open())
    }
}
