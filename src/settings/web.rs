//! `web`: how browsers reach the server, and how people sign in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use reqwest::Url;
use serde::{Deserialize, Deserializer, de};

use super::{Secret, Settings, seconds, web_url};
use crate::units::Span;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Web {
    pub tls: Option<Tls>,
    /// Whose `X-Forwarded-For` is believed.
    #[serde(deserialize_with = "networks")]
    pub proxies: Vec<IpNet>,
    /// Benches' own web ports are served at names below this.
    pub bench_domain: Option<String>,
    pub session: Span,
    pub oidc: Option<Oidc>,
    /// How long the audit log keeps an entry.
    pub audit: Span,
}

impl Default for Web {
    fn default() -> Self {
        Web {
            tls: None,
            proxies: ["127.0.0.0/8", "::1/128"].iter().flat_map(|network| network.parse()).collect(),
            bench_domain: None,
            session: seconds(7 * 86_400),
            oidc: None,
            audit: seconds(365 * 86_400),
        }
    }
}

fn networks<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpNet>, D::Error> {
    let network = |text: String| {
        let network = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from));
        network
            .map_err(|_| de::Error::custom(format!("`{text}` is not an address, or a network such as `10.0.0.0/24`")))
    };
    Vec::deserialize(from)?.into_iter().map(network).collect()
}

/// PEM files.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Oidc {
    /// On the button.
    pub name: Option<String>,
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    pub ca: Option<PathBuf>,
    /// Asked for beside `openid`, `profile` and `email`.
    #[serde(default)]
    pub scopes: Vec<String>,
    /// The groups that give each access; `*` is everybody whom the provider knows.
    #[serde(default)]
    pub viewers: Vec<String>,
    #[serde(default)]
    pub testers: Vec<String>,
    #[serde(default)]
    pub admins: Vec<String>,
}

impl Web {
    pub(super) fn anchor(&mut self, folder: &Path) {
        let mut paths: Vec<_> = self.tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key]).collect();
        if let Some(Oidc { client_secret, ca, .. }) = &mut self.oidc {
            paths.extend(ca.iter_mut().chain(client_secret.iter_mut().flat_map(|secret| &mut secret.file)));
        }
        paths.into_iter().for_each(|path| *path = folder.join(&path));
    }
}

impl Settings {
    pub fn public_address(&self) -> Option<Url> {
        web_url(self.public_url.as_ref()?).ok()
    }

    pub(super) fn validate_web(&self) -> Result<()> {
        if let Some(oidc) = &self.web.oidc {
            web_url(&oidc.issuer).context("cannot use `web.oidc.issuer`")?;
            ensure!(
                self.public_url.is_some(),
                "`web.oidc` needs `public_url`, to which the provider sends people back"
            );
        }
        if let Some(domain) = &self.web.bench_domain {
            let plain = domain
                .split('.')
                .all(|label| !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'));
            ensure!(
                plain,
                "`web.bench_domain` is a bare domain such as `benches.example.net`, with no `*.`, scheme or port"
            );
        }
        ensure!(self.web.session >= seconds(60), "`web.session` must be at least 1m");
        Ok(())
    }
}
