//! APT and RPM repositories. Only the server talks to them: it checks what it fetches and copies
//! that onto the bench, which therefore needs neither a login nor a route to the repository.

mod apt;
mod cache;
mod host;
mod install;
mod limits;
mod listed;
mod repository;
mod rpm;
mod seen;
mod signature;
mod source;
#[cfg(test)]
mod tests;
mod unpack;
mod version;
mod watch;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::folder::remove_folder;
use super::for_good;
use crate::settings::Settings;
use host::Host;
use repository::Repository;
use source::{Format, Layout, Source};

pub struct Packages {
    settings: Arc<Settings>,
    /// Checked package files.
    files: PathBuf,
    /// Indexes and unfinished downloads, which no later server needs.
    scratch: PathBuf,
    repositories: Mutex<HashMap<Source, Arc<Repository>>>,
}

impl Packages {
    pub fn open(settings: Arc<Settings>) -> Result<Packages> {
        let [files, scratch] = ["files", "scratch"].map(|name| settings.data.join("packages").join(name));
        let made =
            remove_folder(&scratch).and_then(|()| [&files, &scratch].into_iter().try_for_each(fs::create_dir_all));
        made.context("cannot use `packages` in the data folder")?;
        Ok(Packages { settings, files, scratch, repositories: Mutex::default() })
    }

    /// The same one for all jobs that name it.
    fn repository(&self, source: &Source) -> Result<Arc<Repository>> {
        let mut repositories = self.repositories.lock();
        if let Some(known) = repositories.get(source) {
            return Ok(known.clone());
        }
        let url = source.url.parse()?;
        let access = self.settings.repositories.access(&url);
        let repository =
            Repository::new(source.clone(), Host::new(url, access).map_err(for_good)?, self.scratch.clone());
        Ok(repositories.entry(source.clone()).or_insert(repository.into()).clone())
    }
}
