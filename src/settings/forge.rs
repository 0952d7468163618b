//! `forges`: the hosts that send webhooks and take commit statuses.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Secret;
use crate::lab::Address;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct Forges(BTreeMap<String, Forge>);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forge {
    pub kind: ForgeKind,
    /// Where its pages are.
    url: String,
    /// Only where that doesn't follow from `url`.
    api: Option<String>,
    pub token: Option<Secret>,
    pub webhook_secret: Option<Secret>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ForgeKind {
    GitHub,
    GitLab,
    #[serde(alias = "forgejo")]
    Gitea,
}

impl Forge {
    pub fn api(&self) -> String {
        let url = self.url.trim_end_matches('/');
        match (&self.api, self.kind) {
            (Some(api), _) => api.trim_end_matches('/').into(),
            (None, ForgeKind::GitHub) if url.eq_ignore_ascii_case("https://github.com") => {
                "https://api.github.com".into()
            }
            (None, ForgeKind::GitHub) => format!("{url}/api/v3"),
            (None, ForgeKind::GitLab) => format!("{url}/api/v4"),
            (None, ForgeKind::Gitea) => format!("{url}/api/v1"),
        }
    }

    /// A repository's name here, such as `qa/shop`, if it is here.
    pub fn project(&self, repository: &Address) -> Option<String> {
        let own = Address::parse(&self.url).ok()?;
        // SSH has a port of its own, and knows nothing of a folder that the pages are under.
        let skipped = match repository.is_ssh() {
            true => (own.host()?.0 == repository.host()?.0).then_some(0)?,
            false => own.covers(repository)?,
        };
        Some(repository.path_without_git().splitn(skipped + 1, '/').nth(skipped)?.to_owned())
    }
}

impl Forges {
    pub fn get(&self, name: &str) -> Option<&Forge> {
        self.0.get(name)
    }

    /// The name of the forge that a repository is on, the forge, and the repository's name there.
    pub fn hosting(&self, repository: &Address) -> Option<(&str, &Forge, String)> {
        self.0.iter().find_map(|(name, forge)| Some((name.as_str(), forge, forge.project(repository)?)))
    }

    pub(super) fn anchor(&mut self, folder: &Path) {
        let secrets = self.0.values_mut().flat_map(|forge| [&mut forge.token, &mut forge.webhook_secret]).flatten();
        secrets.filter_map(|secret| secret.file.as_mut()).for_each(|path| *path = folder.join(&path));
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (name, forge) in &self.0 {
            ensure!(
                !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)),
                "a forge's name is part of its webhook's URL; write `{name}` in letters, digits, `-` and `_`"
            );
            for (key, url) in [("url", &forge.url), ("api", &forge.api())] {
                let address = Address::parse(url).with_context(|| format!("`forges.{name}.{key}` is not a URL"))?;
                ensure!(address.is_http(), "`forges.{name}.{key}` must start with `https://` or `http://`");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_found_on_its_forge_by_https_and_by_ssh() {
        let text = "hub: { kind: github, url: 'https://github.com/' }
corp: { kind: forgejo, url: 'https://example.com:8443/git' }";
        let forges: Forges = crate::yaml::parse("forges", text.as_bytes()).unwrap();
        forges.validate().unwrap();
        let found = |url| {
            let (_, forge, project) = forges.hosting(&Address::parse(url).unwrap())?;
            Some(format!("{} {project}", forge.api()))
        };
        assert_eq!(found("git@github.com:qa/shop.git").unwrap(), "https://api.github.com qa/shop");
        for url in ["https://example.com:8443/git/qa/shop.git", "ssh://git@example.com:2222/qa/shop"] {
            assert_eq!(found(url).unwrap(), "https://example.com:8443/git/api/v1 qa/shop");
        }
        for url in ["https://example.com/git/qa/shop", "https://github.com.example.org/qa/shop", "/srv/shop"] {
            assert_eq!(found(url), None, "{url}");
        }
    }
}
