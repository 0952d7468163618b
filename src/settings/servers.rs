//! `database` and `server`: what several servers need to work as one.

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use serde::Deserialize;

use super::{Provider, ProviderKind, Settings, web_url};
use crate::store::Postgres;

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Server {
    /// Default: the host's name.
    host: Option<String>,
    /// Where the other servers reach this one. Default: from `listen`.
    pub url: Option<String>,
}

impl Provider {
    /// Whether only a server on its own host can reach it.
    pub fn is_local(&self) -> bool {
        let is_remote = || self.uri.as_ref().is_some_and(|uri| Url::parse(uri).is_ok_and(|uri| uri.host().is_some()));
        self.kind == ProviderKind::Podman || self.kind == ProviderKind::Libvirt && !is_remote()
    }
}

impl Settings {
    pub fn host(&self) -> String {
        self.server.host.clone().unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into())
    }

    /// Where a local provider would be if it were this server's.
    pub fn home_of(&self, provider: &Provider) -> Option<String> {
        let (host, user) = (self.host(), rustix::process::geteuid().as_raw());
        let is_ours =
            provider.is_local() && provider.host.as_ref().is_none_or(|named| named.eq_ignore_ascii_case(&host));
        is_ours.then(|| match provider.kind {
            // Its snapshots and its VMs' sockets are in the data folder.
            ProviderKind::Libvirt => format!("host {host}, folder {}", self.data.display()),
            _ => format!("host {host}, user {user}"),
        })
    }

    fn database_url(&self) -> Result<Option<Url>> {
        let read = |text: &String| {
            let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql"));
            url.context("`database` looks like `postgres://USER@HOST/NAME`; leave it out for SQLite in the data folder")
        };
        self.database.as_ref().map(read).transpose()
    }

    /// `None` stands for SQLite.
    pub fn postgres(&self) -> Result<Option<Postgres>> {
        let Some(mut url) = self.database_url()? else { return Ok(None) };
        if let Some(password) = &self.database_password {
            url.query_pairs_mut()
                .append_pair("password", &password.reveal().context("cannot get `database_password`")?);
        }
        Ok(Some(Postgres(url)))
    }

    pub(super) fn validate_servers(&self) -> Result<()> {
        let shared = self.database_url()?.is_some();
        ensure!(shared || self.database_password.is_none(), "`database_password` goes with `database`");
        self.server.url.iter().try_for_each(|url| web_url(url).map(drop)).context("cannot use `server.url`")?;
        for (name, provider) in self.providers.iter().filter(|(_, provider)| provider.host.is_some()) {
            ensure!(provider.is_local(), "provider `{name}` has `host`, but every server can reach it; leave that out");
            ensure!(
                shared || self.home_of(provider).is_some(),
                "provider `{name}` is on another `host` than {}, which takes several servers on one `database`",
                self.host()
            );
        }
        Ok(())
    }
}
