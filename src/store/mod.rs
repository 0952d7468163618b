//! All SQL, one file a subject. Every change of state is a guarded write: no row changed means
//! that somebody else came first.

mod accounts;
mod audit;
mod benches;
mod columns;
mod figures;
mod grace;
mod hand_over;
mod installation;
mod job_runs;
mod known;
mod leases;
mod observed;
mod outbox;
mod passes;
mod pauses;
mod phases;
mod retention;
mod role_versions;
mod runs;
mod shares;
mod snapshots;
mod standings;
mod test_results;
mod tokens;
mod usage;

use std::path::Path;

use anyhow::{Context, Result};
use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyPool, Executor};

use crate::term::Term;
pub use accounts::Account;
pub use audit::AuditEntry;
pub use benches::{Bench, BenchState};
pub use figures::{Backlog, Events};
pub use hand_over::Terms;
pub use leases::{Lease, LeaseState, NameTaken, NewLease, Slot};
pub use outbox::{Attempt, Message, MessageKind, MessageState, NewMessage};
pub use passes::Purpose;
pub use phases::Phase;
pub use retention::Blob;
pub use role_versions::{StoredBuild, StoredVersion};
pub use runs::{LeaseFate, Run, RunFilter, RunState};
pub use snapshots::{Snapshot, SnapshotState};
pub use standings::Series;
pub use test_results::{PackedTest, StoredTest};
pub use tokens::{Access, Holder, Priority, Quotas, Scope, Token, TokenKind};
pub use usage::Counts;

pub type Transaction = sqlx::Transaction<'static, Any>;

/// Whether the database or the blob store failed, and not the work itself, which is then worth taking up again.
pub fn is_outage(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref()).any(|error| match error {
        sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed => true,
        // PostgreSQL's classes for connections, resources and shutdowns; SQLite's codes for a full or failing disk.
        sqlx::Error::Database(error) => error.code().is_some_and(|code| match code.len() {
            5 => ["08", "53", "57", "58", "25"].contains(&&code[..2]),
            _ => code.parse::<u32>().is_ok_and(|code| matches!(code & 0xff, 10 | 13)),
        }),
        _ => false,
    }) || error.is::<Outage>()
}

/// As an error's context, makes it count for [`is_outage`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Outage(pub String);

#[derive(Clone)]
pub struct Store {
    pub term: Term,
    readers: AnyPool,
    /// One connection: SQLite has one writer, and a queue is faster than its busy-waiting.
    writer: AnyPool,
    enqueued: std::sync::Arc<tokio::sync::Notify>,
    tally: std::sync::Arc<usage::Tally>,
}

impl Store {
    pub async fn open(file: &Path) -> Result<Store> {
        sqlx::any::install_default_drivers();
        let url = reqwest::Url::from_file_path(file).ok().context("the database's path is not absolute")?;
        let url = format!("sqlite://{}?mode=rwc", url.path());
        let connect = |connections| {
            AnyPoolOptions::new()
                .max_connections(connections)
                .test_before_acquire(false)
                // FULL: what was acknowledged survives a power cut too.
                .after_connect(|connection, _| {
                    Box::pin(async {
                        connection.execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL").await.map(drop)
                    })
                })
                .connect(&url)
        };
        let open = async {
            let writer = connect(1).await?;
            sqlx::migrate!("migrations/sqlite").run(&writer).await?;
            anyhow::Ok(Store {
                term: Term::endless(),
                readers: connect(4).await?,
                writer,
                enqueued: Default::default(),
                tally: Default::default(),
            })
        };
        open.await.with_context(|| format!("cannot open the database {}", file.display()))
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    /// Holds the one writer until it ends.
    pub async fn begin(&self) -> Result<Transaction> {
        Ok(self.writer.begin().await?)
    }
}
