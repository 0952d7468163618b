//! `git`: how to reach repositories other than the lab, by the start of their URL.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Secret;
use crate::lab::{Address, Hosts, Remote, real_path};

/// [`Hosts::remote`] gives what to fetch an address with, or refuses it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct Git(BTreeMap<String, Option<Access>>);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Access {
    username: Option<String>,
    password: Option<Secret>,
    ssh_key: Option<PathBuf>,
    known_hosts: Option<PathBuf>,
    ca: Option<PathBuf>,
    proxy: Option<String>,
}

impl Git {
    /// Makes relative paths start at the settings' folder.
    pub(super) fn anchor(&mut self, folder: &Path) {
        for (mut prefix, mut access) in std::mem::take(&mut self.0) {
            // Not a bare word, which is more likely a host without its scheme.
            if ["./", "../"].iter().any(|start| prefix.starts_with(start)) {
                prefix = real_path(&folder.join(&prefix)).display().to_string();
            }
            if let Some(Access { password, ssh_key, known_hosts, ca, .. }) = &mut access {
                let paths =
                    [ssh_key, known_hosts, ca].into_iter().chain(password.as_mut().map(|secret| &mut secret.file));
                paths.flatten().for_each(|path| *path = folder.join(&path));
            }
            self.0.insert(prefix, access);
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.0.keys().try_for_each(|prefix| {
            let shown = prefix.rsplit('@').next().unwrap_or_default();
            Address::parse(prefix).map(drop).with_context(|| format!("`{shown}` under `git` is not the start of a URL"))
        })
    }
}

impl Hosts for Git {
    /// The longest prefix counts, and takes nothing from shorter ones.
    fn named(&self, address: &Address) -> Option<Result<Remote>> {
        let matches = self.0.iter().filter_map(|entry| Some((Address::parse(entry.0).ok()?.covers(address)?, entry)));
        let (_, (prefix, access)) = matches.max_by_key(|(length, _)| *length)?;
        let Access { username, password, ssh_key, known_hosts, ca, proxy } = access.clone().unwrap_or_default();
        let password = password.as_ref().map(Secret::reveal).transpose();
        let password = password.with_context(|| format!("cannot get the password for {prefix}"));
        Some(password.map(|password| Remote {
            username,
            password,
            ssh_key,
            known_hosts,
            ca,
            proxy,
            ..address.plain_remote()
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Settings;

    fn load(dir: &Path, text: &str) -> Result<Git> {
        std::fs::write(dir.join("benchyard.yaml"), text).unwrap();
        Ok(Settings::load(&dir.join("benchyard.yaml"))?.git)
    }

    fn remote(git: &Git, url: &str) -> Result<Remote> {
        git.remote(&Address::parse(url).unwrap())
    }

    #[test]
    fn the_longest_prefix_gives_the_login_and_the_labs_goes_nowhere() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("key"), "sesame\r\n").unwrap();
        let text = "lab: { url: 'https://example.org/lab', username: lab, password: { file: key } }
git:
  https://example.com: { username: all, ca: ca.pem }
  https://example.com/qa: { username: qa, password: { file: key } }";
        let git = load(dir.path(), text).unwrap();
        let login = |url| remote(&git, url).map(|remote| (remote.username, remote.password, remote.ca)).unwrap();
        assert_eq!(login("https://example.com/qa/a"), (Some("qa".into()), Some("sesame".into()), None));
        assert_eq!(login("https://example.com/qa2/a"), (Some("all".into()), None, Some(dir.path().join("ca.pem"))));
        assert_eq!(login("https://example.org/recipes"), (None, None, None));
        assert!(remote(&git, "git@example.com:qa/a").unwrap_err().to_string().contains("the server's SSH keys"));
    }

    #[test]
    fn a_named_folder_opens_nothing_beside_it() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("shared")).unwrap();
        std::os::unix::fs::symlink("..", dir.path().join("shared/up")).unwrap();
        let git = load(dir.path(), "git:\n  ./shared:\n").unwrap();
        for (path, allowed) in [("shared/a", true), ("shared2/a", false), ("shared/up/private", false)] {
            assert_eq!(remote(&git, dir.path().join(path).to_str().unwrap()).is_ok(), allowed, "{path}");
        }
    }

    #[test]
    fn a_prefix_is_a_url_without_a_login() {
        let dir = tempfile::tempdir().unwrap();
        for (prefix, cause) in [("example.com", "write `https://"), ("https://me:hunter2@example.com", "holds a login")]
        {
            let error = format!("{:#}", load(dir.path(), &format!("git: {{ '{prefix}': {{}} }}")).unwrap_err());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
