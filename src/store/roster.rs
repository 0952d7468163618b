//! The servers that share a PostgreSQL database, and which of them leads. All of it goes through a
//! connection of its own, in single statements, so that a frozen server holds no lock.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, Executor, query, query_as, query_scalar};

use super::columns::Flag;
use super::postgres::MIGRATIONS;
use super::tokens::new_secret;
use super::{Postgres, TooNew, installation, migrate};
use crate::ids::{InstallationId, ServerId};
use crate::moment::Moment;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Server {
    pub id: ServerId,
    pub host: String,
    /// Where the others reach it.
    pub url: String,
    /// The one that it shows there, in DER.
    pub certificate: Option<Vec<u8>>,
    /// The local providers that it reaches.
    pub providers: Vec<String>,
    /// All that are in its settings.
    pub knows: Vec<String>,
    /// Whether it has `storage`.
    pub stores: bool,
    pub version: String,
}

#[derive(Clone, Debug, PartialEq, sqlx::FromRow)]
pub struct Lead {
    pub server: Option<ServerId>,
    #[sqlx(try_from = "i64")]
    pub epoch: u64,
    pub beat: i64,
    pub key: String,
    pub installation: InstallationId,
    /// See [`super::Store::uses_storage`].
    #[sqlx(try_from = "Flag")]
    pub stored: bool,
    /// The lab's head as the leader last recorded it.
    pub lab_commit: Option<String>,
}

/// What one look has found.
#[derive(Clone, Debug)]
pub struct Roll {
    pub lead: Lead,
    /// Those that have been heard from lately.
    pub servers: Vec<Server>,
    /// By provider.
    pub homes: BTreeMap<String, String>,
}

impl Roll {
    pub fn leader(&self) -> Option<&Server> {
        self.servers.iter().find(|server| Some(server.id) == self.lead.server)
    }
}

pub struct Roster {
    pub database: Postgres,
    connection: Option<AnyConnection>,
}

impl Roster {
    /// Sets up an empty database. Any other is migrated by whoever leads next, never under a leader.
    pub async fn open(database: Postgres) -> Result<Roster> {
        let open = async {
            let mut connection = database.connect().await?;
            if is_empty(&mut connection).await? {
                migrate(&MIGRATIONS, &mut connection).await?;
            }
            // By the clock, to stay ahead of what a restored database's former leaders have stored.
            let first =
                query("INSERT INTO leader (one, epoch, beat, key) VALUES (1, $1, 0, $2) ON CONFLICT DO NOTHING");
            first.bind(Moment::now()).bind(new_secret()).execute(&mut connection).await?;
            refuse_newer(&mut connection).await?;
            installation::id(&mut connection).await
        };
        open.await.with_context(|| database.cannot_open())?;
        Ok(Roster { database, connection: None })
    }

    /// A connection whose work failed or was given up is not used again.
    async fn with<T>(&mut self, work: impl AsyncFnOnce(&mut AnyConnection) -> Result<T>) -> Result<T> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let mut connection = self.database.connect().await?;
                // A busy disk must not look like a dead leader.
                connection.execute("SET synchronous_commit = off").await?;
                connection
            }
        };
        let done = work(&mut connection).await?;
        self.connection = Some(connection);
        Ok(done)
    }

    pub async fn announce(&mut self, me: &Server) -> Result<()> {
        let announce = query(
            "INSERT INTO servers (id, about, seen_at) VALUES ($1, $2, now()) ON CONFLICT (id) DO UPDATE SET about = $2, seen_at = now()",
        );
        let announce = announce.bind(me.id).bind(serde_json::to_string(me)?);
        self.with(async move |connection| Ok(announce.execute(connection).await.map(drop)?)).await
    }

    /// Shows that the leader of this epoch is well.
    pub async fn beat(&mut self, epoch: u64) -> Result<()> {
        let beat = query("UPDATE leader SET beat = beat + 1 WHERE epoch = $1").bind(i64::try_from(epoch)?);
        self.with(async move |connection| Ok(beat.execute(connection).await.map(drop)?)).await
    }

    pub async fn look(&mut self) -> Result<Roll> {
        self.with(async |connection| {
            let lead =
                "SELECT leader.*, id AS installation, stored, (SELECT lab_commit FROM followed_lab) FROM leader, installation";
            let lead = query_as(lead).fetch_one(&mut *connection).await?;
            let servers = "SELECT about FROM servers WHERE seen_at > now() - interval '7s' ORDER BY id";
            let servers: Vec<String> = query_scalar(servers).fetch_all(&mut *connection).await?;
            let servers = servers.iter().map(|about| serde_json::from_str(about)).collect::<Result<_, _>>()?;
            let homes = query_as("SELECT provider, home FROM homes").fetch_all(connection).await?.into_iter().collect();
            Ok(Roll { lead, servers, homes })
        })
        .await
    }

    /// Returns the new epoch, unless the leader has stirred since `seen` or somebody else came first.
    pub async fn seize(&mut self, me: ServerId, seen: &Lead) -> Result<Option<u64>> {
        let seize = query_scalar::<_, i64>(
            "UPDATE leader SET server = $1, epoch = epoch + 1 WHERE epoch = $2 AND beat = $3
             RETURNING epoch, set_config('synchronous_commit', 'on', true)",
        );
        let seize = seize.bind(me).bind(i64::try_from(seen.epoch)?).bind(seen.beat);
        self.with(async move |connection| {
            refuse_newer(connection).await?;
            query("DELETE FROM servers WHERE seen_at < now() - interval '1 day'").execute(&mut *connection).await?;
            Ok(seize.fetch_all(connection).await?.pop().map(u64::try_from).transpose()?)
        })
        .await
    }

    /// Lets another server lead at once.
    pub async fn leave(&mut self, me: ServerId) -> Result<()> {
        let leave =
            query("WITH gone AS (DELETE FROM servers WHERE id = $1) UPDATE leader SET server = NULL WHERE server = $1");
        self.with(async move |connection| Ok(leave.bind(me).execute(connection).await.map(drop)?)).await
    }

    /// The first claim stays. `None` gives a provider's home up.
    pub async fn settle(&mut self, provider: &str, home: Option<&str>) -> Result<()> {
        let write = match home {
            Some(home) => query("INSERT INTO homes (home, provider) VALUES ($1, $2) ON CONFLICT DO NOTHING").bind(home),
            None => query("DELETE FROM homes WHERE provider = $1"),
        };
        let write = write.bind(provider);
        self.with(async move |connection| Ok(write.execute(connection).await.map(drop)?)).await
    }
}

impl Postgres {
    /// Changes nothing. Returns what it found, in words.
    pub async fn examine(&self) -> Result<String> {
        let examine = async {
            let mut connection = self.connect().await?;
            let empty = is_empty(&mut connection).await?;
            if !empty {
                refuse_newer(&mut connection).await?;
            }
            anyhow::Ok(format!("{self} answers, and {}", if empty { "is empty" } else { "holds an installation" }))
        };
        examine.await.with_context(|| self.cannot_open())
    }
}

/// Also refuses one that can't hold every text.
async fn is_empty(connection: &mut AnyConnection) -> Result<bool> {
    let encoding: String =
        query_scalar("SELECT current_setting('server_encoding')").fetch_one(&mut *connection).await?;
    ensure!(
        encoding == "UTF8",
        "its encoding is {encoding}; make one with `createdb --encoding UTF8 --template template0`"
    );
    Ok(query("SELECT 1 WHERE to_regclass('leader') IS NULL").fetch_optional(connection).await?.is_some())
}

pub(super) async fn version(connection: &mut AnyConnection) -> Result<i64> {
    Ok(query_scalar("SELECT MAX(version) FROM _sqlx_migrations").fetch_one(connection).await?)
}

async fn refuse_newer(connection: &mut AnyConnection) -> Result<()> {
    let version = version(connection).await?;
    ensure!(MIGRATIONS.version_exists(version), TooNew(version));
    Ok(())
}
