//! What an installation keeps, and who may work on it: the data folder, the lead among several
//! servers, and backups.

pub mod backup;
mod folder;
mod seat;

use anyhow::{Result, ensure};
use tokio_util::task::AbortOnDropHandle;

use crate::settings::Settings;
use crate::store::{Postgres, Roster, Store};
use crate::term::Term;
pub use folder::Folder;
pub use seat::Seat;

/// The database, for a command that needs every server to be stopped.
pub struct Alone {
    pub store: Store,
    folder: Folder,
    roster: Option<Roster>,
    /// Keeps a server that starts meanwhile from taking over.
    _beats: Option<AbortOnDropHandle<()>>,
}

impl Alone {
    pub async fn open(settings: &Settings) -> Result<Alone> {
        let folder = Folder::lock(&settings.data)?;
        match folder.database(settings)? {
            Some(database) => Alone::on(database, folder).await,
            None => Ok(Alone { store: Store::open(&folder.sqlite()).await?, folder, roster: None, _beats: None }),
        }
    }

    async fn on(database: Postgres, folder: Folder) -> Result<Alone> {
        let mut roster = Roster::open(database).await?;
        let roll = roster.look().await?;
        let others: Vec<_> =
            roll.servers.iter().filter(|server| server.id != folder.server).map(|server| &*server.url).collect();
        ensure!(others.is_empty(), "servers are using the database, at {}; stop them first", others.join(", "));
        let Some(epoch) = roster.seize(folder.server, &roll.lead).await? else {
            anyhow::bail!("a server has just started on the database; stop it first")
        };
        let store = Store::lead(&roster.database, Term::new(epoch, std::time::Duration::MAX)).await?;
        let mut beating = Roster::open(roster.database.clone()).await?;
        let beats = tokio::spawn(async move {
            loop {
                // If the database is away, the work fails too.
                _ = beating.beat(epoch).await;
                tokio::time::sleep(seat::BEAT).await;
            }
        });
        Ok(Alone { store, folder, roster: Some(roster), _beats: Some(AbortOnDropHandle::new(beats)) })
    }

    /// Lets any server make a local provider its own. Returns where it was, unless this server reaches it.
    pub async fn unsettle(&mut self, settings: &Settings, provider: &str) -> Result<Option<String>> {
        let Some(roster) = &mut self.roster else { return Ok(None) };
        let own = settings.providers.get(provider).and_then(|provider| settings.home_of(provider));
        let home = roster.look().await?.homes.remove(provider).filter(|home| Some(home) != own.as_ref());
        roster.settle(provider, None).await.map(|()| home)
    }

    /// The folder stays locked for as long as it is kept.
    pub async fn close(self) -> Result<Folder> {
        self.store.close().await;
        if let Some(mut roster) = self.roster {
            roster.leave(self.folder.server).await?;
        }
        Ok(self.folder)
    }
}
