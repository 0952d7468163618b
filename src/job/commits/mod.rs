//! Commits: watching repositories, putting a commit on a bench, and telling the forge.
//!
//! A webhook only wakes a repository's watcher. What starts a run is a ref that differs from the
//! stored one, and every URL comes from the lab or the settings.

mod archive;
mod bugs;
mod changes;
mod copy;
mod forge;
mod hook;
mod http;
mod listing;
mod look;
mod prune;
mod repack;
mod spool;
mod status;
mod top_up;
mod watcher;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use reqwest::header::HeaderMap;

use super::{Commit, Runs, WORK};
use crate::guest::Guest;
use crate::lab::{Address, Checkout};
use crate::pool::Refusal;
use crate::settings::{Forge, Secret};
pub(super) use changes::is_watched;
use copy::RepoCopy;
pub use hook::MAX_BODY;

#[derive(Default)]
pub(super) struct Commits {
    clients: http::Clients,
    lister: listing::Lister,
    /// By the repository's identity.
    watchers: Mutex<HashMap<String, Arc<watcher::Watcher>>>,
}

/// What came of a webhook that was accepted.
pub enum Heard {
    Looking(String),
    Unwatched(String),
    OtherEvent,
}

impl Runs {
    /// The forge whose webhooks arrive under this name, and what they must know.
    pub fn hooked_forge(&self, name: &str) -> Result<(&Forge, &Secret)> {
        let forge = self.pool.settings.forges.get(name);
        let unknown = || Refusal::NotFound("the server's settings have no forge of this name under `forges`".into());
        let unsigned = || Refusal::Forbidden(format!("forge {name} takes no webhooks until it has a `webhook_secret`"));
        let forge = forge.ok_or_else(unknown)?;
        Ok((forge, forge.webhook_secret.as_ref().ok_or_else(unsigned)?))
    }

    /// Blocks while it checks the signature.
    pub fn hear(&self, name: &str, headers: &HeaderMap, body: &[u8]) -> Result<Heard> {
        let (forge, secret) = self.hooked_forge(name)?;
        // The sender is a stranger, who is told nothing of the server's files.
        let secret = secret.reveal().inspect_err(|error| tracing::error!("forge {name}: {error:#}"));
        let secret = secret.ok().context("cannot get the forge's `webhook_secret`; see the server's log")?;
        let Some(hint) = hook::Delivery { kind: forge.kind, headers, body }.read(&secret)? else {
            return Ok(Heard::OtherEvent);
        };
        let watchers = self.commits.watchers.lock();
        let is_meant = |watcher: &&Arc<watcher::Watcher>| {
            forge.project(&watcher.address).is_some_and(|project| project.eq_ignore_ascii_case(&hint.project))
        };
        match watchers.values().filter(is_meant).inspect(|watcher| watcher.hint(&hint)).count() {
            0 => Ok(Heard::Unwatched(hint.project)),
            _ => Ok(Heard::Looking(hint.project)),
        }
    }

    pub(super) fn project(&self, repository: &Address) -> Result<forge::Project<'_>> {
        forge::Project::of(&self.pool.settings, &self.commits.clients, repository)
    }

    /// What `checkout` stands for now.
    pub(super) async fn resolve(&self, checkout: &Checkout) -> Result<Commit> {
        let wanted = checkout.reference.clone().unwrap_or("HEAD".into());
        let context = format!("cannot find `{wanted}` in {}", checkout.repo);
        let copy = RepoCopy::open(&self.pool.settings, &checkout.repo)?;
        let (reference, id) = copy.blocking(move |copy| copy.resolve(&wanted)).await.context(context)?;
        Ok(Commit { repo: checkout.repo.clone(), id: id.to_string(), reference, request: None, fork: false })
    }

    /// The newest few of the commits that `new` has and `old` lacks, in words, and how many there are.
    pub(super) async fn commits_between(&self, old: &Commit, new: &Commit, few: usize) -> Result<(Vec<String>, usize)> {
        let ends = (old.id.parse()?, new.id.parse()?);
        RepoCopy::open(&self.pool.settings, &new.repo)?.blocking(move |copy| copy.log(ends, few)).await
    }

    /// Puts the commit's files into the working folder. May be repeated.
    pub(super) async fn check_out(&self, guest: &Guest, checkout: &Checkout, commit: &Commit) -> Result<()> {
        let (settings, id) = (self.pool.settings.clone(), commit.id.parse()?);
        let submodules = match (checkout.submodules, commit.fork) {
            (false, _) => archive::Submodules::None,
            (true, true) => archive::Submodules::Public,
            (true, false) => archive::Submodules::All,
        };
        let copy = RepoCopy::open(&settings, &commit.repo)?;
        let (writer, reader) = spool::open(&settings.data)?;
        let pack = copy.blocking(move |copy| archive::write(&settings, copy, id, submodules, writer));
        let (packed, unpacked) = tokio::join!(pack, guest.unpack(WORK, None, reader));
        packed.with_context(|| format!("cannot check out {id} of {}", commit.repo))?;
        Ok(unpacked?)
    }
}
