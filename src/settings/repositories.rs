//! `repositories`: how to reach and trust package repositories, by the start of their URL.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use reqwest::Url;
use serde::Deserialize;

use super::{Secret, has_login, web_url};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct Repositories(BTreeMap<String, RepositoryAccess>);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RepositoryAccess {
    pub username: Option<String>,
    pub password: Option<Secret>,
    /// Sent as `Authorization: Bearer`.
    pub token: Option<Secret>,
    pub ca: Option<PathBuf>,
    pub proxy: Option<String>,
    /// The OpenPGP keys, one of which must have signed the repository's top file.
    pub key: Option<PathBuf>,
}

fn segments(url: &Url) -> Vec<&str> {
    url.path().split('/').filter(|segment| !segment.is_empty()).collect()
}

impl Repositories {
    /// Makes relative paths start at the settings' folder.
    pub(super) fn anchor(&mut self, folder: &Path) {
        for RepositoryAccess { password, token, ca, key, .. } in self.0.values_mut() {
            let secrets = [password, token].into_iter().flatten().map(|secret| &mut secret.file);
            secrets.chain([ca, key]).flatten().for_each(|path| *path = folder.join(&path));
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (prefix, access) in &self.0 {
            let shown = prefix.rsplit('@').next().unwrap_or_default();
            ensure!(
                web_url(prefix).is_ok_and(|url| !has_login(&url)),
                "`{shown}` under `repositories` must start with http:// or https://, and hold no login"
            );
            ensure!(
                access.username.is_some() || access.password.is_none(),
                "`{shown}` under `repositories` has a `password` but no `username`"
            );
            ensure!(
                access.username.is_none() || access.token.is_none(),
                "`{shown}` under `repositories` has both a `username` and a `token`; keep one"
            );
        }
        Ok(())
    }

    /// The longest prefix counts, by whole hosts and path segments, and takes nothing from shorter ones.
    pub fn access(&self, url: &Url) -> RepositoryAccess {
        let covers = |prefix: &Url| prefix.origin() == url.origin() && segments(url).starts_with(&segments(prefix));
        let matches =
            self.0.iter().filter_map(|(prefix, access)| Some((Url::parse(prefix).ok().filter(covers)?, access)));
        matches.max_by_key(|(prefix, _)| segments(prefix).len()).map(|(_, access)| access.clone()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Repositories> {
        let repositories: Repositories = crate::yaml::parse("settings", text.as_bytes())?;
        repositories.validate().map(|()| repositories)
    }

    #[test]
    fn the_longest_whole_prefix_gives_the_login() {
        let repositories =
            load("{ 'https://example.com': { username: all }, 'https://example.com/qa/': { username: qa } }").unwrap();
        for (url, user) in [
            ("https://example.com:443/qa", Some("qa")),
            ("https://example.com/qa/apt/", Some("qa")),
            ("https://example.com/qa2/", Some("all")),
            ("https://example.com/qa/../other/", Some("all")),
            ("http://example.com/qa/", None),
            ("https://example.com.example.org/qa/", None),
        ] {
            assert_eq!(repositories.access(&url.parse().unwrap()).username.as_deref(), user, "{url}");
        }
    }

    #[test]
    fn mistakes_name_their_cause_and_no_password() {
        for (text, cause) in [
            ("example.com: {}", "must start with http"),
            ("'https://me:hunter2@example.com': {}", "hold no login"),
            ("'https://example.com': { password: { env: A } }", "no `username`"),
        ] {
            let error = load(text).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
