//! `images`: where images come from, and where they are kept.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use reqwest::Url;
use serde::Deserialize;

use super::{Secret, anchored, has_login};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Images {
    /// Default: `images` in the data folder.
    pub cache: Option<PathBuf>,
    /// Mirror URLs or whole `deb` lines, with `{suite}` for the suite. Default: Debian's own.
    pub debian_sources: Vec<String>,
    pub ca: Option<PathBuf>,
    pub proxy: Option<String>,
    /// By `HOST` or `HOST:PORT`.
    pub logins: BTreeMap<String, Login>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub username: String,
    pub password: Secret,
}

impl Images {
    pub(super) fn anchor(&mut self, folder: &Path) {
        let passwords = self.logins.values_mut().map(|login| &mut login.password.file);
        passwords.chain([&mut self.cache, &mut self.ca]).flatten().for_each(|path| *path = anchored(folder, path));
    }

    pub(super) fn validate(&self) -> Result<()> {
        let mut words = self.debian_sources.iter().flat_map(|source| source.split_whitespace());
        ensure!(
            !words.any(|word| Url::parse(word).is_ok_and(|url| has_login(&url))),
            "`images.debian_sources` holds a login, which every bench could read in its sources.list"
        );
        Ok(())
    }
}
