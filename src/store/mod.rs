//! All SQL, one file a subject. Every change of state is a guarded write: no row changed means
//! that somebody else came first.

mod accounts;
mod audit;
mod benches;
mod clock;
mod columns;
mod copy;
mod figures;
mod flakes;
mod grace;
mod hand_over;
mod holdings;
mod incidents;
mod installation;
mod job_runs;
mod last_runs;
mod layers;
mod leases;
mod names;
mod observed;
mod opening;
mod outbox;
mod passes;
mod pauses;
mod phases;
mod postgres;
mod quarantines;
mod quotas;
mod retention;
mod role_versions;
mod roster;
mod runners;
mod runs;
mod shards;
mod shares;
mod snapshots;
mod sqlite;
mod standings;
mod stock;
mod strays;
mod test_names;
mod test_results;
#[cfg(test)]
mod tests;
mod tokens;
mod trends;
#[cfg(test)]
pub mod turnstile;
mod usage;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::{Any, AnyConnection, AnyPool};

use crate::term::Term;
pub use accounts::Account;
pub use audit::AuditEntry;
pub use benches::{Bench, BenchState, Load};
pub use figures::{Backlog, Events};
pub use flakes::FlakyTest;
pub use incidents::{Incident, IncidentState};
pub use layers::Layer;
pub use leases::{Lease, LeaseState, NameTaken, NewLease, Slot};
pub use names::MAX_LEASE_NAME;
pub use outbox::{Attempt, Message, MessageKind, MessageState, NewMessage};
pub use passes::Purpose;
pub use phases::Phase;
pub use postgres::Postgres;
pub use quarantines::Quarantine;
pub use quotas::{Holder, Quotas};
pub use retention::Blob;
pub use role_versions::{StoredBuild, StoredVersion};
pub use roster::{Lead, Roll, Roster, Server};
pub use runners::{Ended, Runner};
pub use runs::{LeaseFate, Repeats, Run, RunFilter, RunState};
pub use snapshots::{Snapshot, SnapshotState};
pub use sqlite::copy_sqlite;
pub use standings::Series;
pub use stock::Terms;
pub use test_results::{PackedTest, StoredTest, TestPack};
pub use tokens::{Access, Priority, Scope, Token, TokenKind};
pub use trends::{Line, Tally};
pub use usage::Counts;

pub type Transaction = sqlx::Transaction<'static, Any>;

/// Whether the database, the storage or the disk failed, and not the work itself, which is then worth taking up again.
pub fn is_outage(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref()).any(|error| match error {
        sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed => true,
        // PostgreSQL's classes for connections, logins, resources and shutdowns; SQLite's codes for a full or failing disk.
        sqlx::Error::Database(error) => error.code().is_some_and(|code| match code.len() {
            5 => ["08", "25", "28", "3D", "40", "53", "55", "57", "58"].contains(&&code[..2]),
            _ => code.parse::<u32>().is_ok_and(|code| matches!(code & 0xff, 10 | 13)),
        }),
        _ => false,
    }) || error.is::<Outage>()
        || is_full_disk(error)
}

pub fn is_full_disk(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|error| matches!(error.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem))
}

/// As an error's context, makes it count for [`is_outage`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Outage(pub String);

#[derive(Clone)]
pub struct Store {
    pub term: Term,
    readers: AnyPool,
    /// One connection, so a transaction that reads before it writes needs no locks of its own.
    writer: AnyPool,
    enqueued: Arc<tokio::sync::Notify>,
    meter: Arc<usage::Meter>,
    counter: Arc<opening::Counter>,
    holdings: Arc<holdings::Holdings>,
    seen_tokens: Arc<tokens::Seen>,
    names: Arc<test_names::Interned>,
}

#[derive(Debug, thiserror::Error)]
#[error("a newer Benchyard has written it (format {0}); upgrade this one, or restore a backup from before")]
pub struct TooNew(i64);

/// Whether a request holds text that the database can't take, which is to say a NUL.
pub fn is_bad_text(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .and_then(sqlx::Error::as_database_error)
        .is_some_and(|error| error.code().as_deref() == Some("22021"))
}

async fn migrate(migrations: &Migrator, connection: &mut AnyConnection) -> Result<()> {
    match migrations.run_direct(None, connection, false).await {
        Err(MigrateError::VersionMissing(version)) => bail!(TooNew(version)),
        migrated => Ok(migrated?),
    }
}

impl Store {
    fn new(readers: AnyPool, writer: AnyPool, term: Term) -> Store {
        Store {
            term,
            readers,
            writer,
            enqueued: Default::default(),
            meter: Default::default(),
            counter: Default::default(),
            holdings: Default::default(),
            seen_tokens: Default::default(),
            names: Default::default(),
        }
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    /// Returns once the writer has been out of reach for 45 seconds in which the database answered.
    pub async fn writer_hangs(&self) {
        let mut misses = 0;
        while misses < 3 {
            tokio::time::sleep(Duration::from_secs(5)).await;
            let missed = matches!(self.writer.acquire().await, Err(sqlx::Error::PoolTimedOut));
            misses = if missed && self.term.has_lasted(Duration::from_secs(15)) { misses + 1 } else { 0 };
        }
    }

    /// Holds the one writer until it ends.
    pub async fn begin(&self) -> Result<Transaction> {
        Ok(self.writer.begin().await?)
    }
}
