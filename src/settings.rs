//! `benchyard.yaml`, the server's own settings.

mod forge;
mod git;
mod images;
mod lab;
mod notify;
mod provider;
mod repositories;
mod retention;
mod secret;
mod servers;
mod storage;
mod web;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use serde::Deserialize;

use crate::units::{ByteSize, Span};
pub use forge::{Forge, ForgeKind, Forges};
pub use images::{Images, Login};
pub use lab::Lab;
pub use notify::{Destination, DestinationKind, Heartbeat, Smtp, SmtpTls};
pub use provider::{Accelerator, CloneFrom, Provider, ProviderKind, PullPolicy};
pub use repositories::RepositoryAccess;
pub use retention::{Limits, Retention, Unused};
pub use secret::{RoleSecret, Secret};
pub use storage::Storage;
pub use web::{Oidc, Tls};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    pub listen: SocketAddr,
    /// The server's address for others, in links.
    pub public_url: Option<String>,
    pub web: web::Web,
    pub smtp: Option<Smtp>,
    pub notify: BTreeMap<String, Destination>,
    pub heartbeat: Option<Heartbeat>,
    /// The jobs whose badges need no token; `*` for all.
    pub public_badges: Vec<String>,
    pub data: PathBuf,
    pub database: Option<String>,
    pub database_password: Option<Secret>,
    pub server: servers::Server,
    pub lab: Lab,
    pub git: git::Git,
    pub forges: Forges,
    pub providers: BTreeMap<String, Provider>,
    pub images: Images,
    pub repositories: repositories::Repositories,
    pub retention: Retention,
    /// How long recipes must have taken for a build to keep a layer. Default: see `pool::layers`.
    pub layer_after: Option<Span>,
    pub storage: Option<Storage>,
    pub secrets: BTreeMap<String, RoleSecret>,
    pub leases: Leases,
    pub runs: Runs,
    pub webdriver: WebDriver,
    /// How often idle benches are checked and leaks are swept.
    pub check_every: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            listen: ([127, 0, 0, 1], 7070).into(),
            public_url: None,
            web: Default::default(),
            smtp: None,
            notify: BTreeMap::new(),
            heartbeat: None,
            public_badges: Vec::new(),
            data: "data".into(),
            database: None,
            database_password: None,
            server: Default::default(),
            lab: Lab::default(),
            git: git::Git::default(),
            forges: Forges::default(),
            providers: [("here".into(), Provider::default())].into(),
            images: Images::default(),
            repositories: Default::default(),
            retention: Default::default(),
            layer_after: None,
            storage: None,
            secrets: BTreeMap::new(),
            leases: Leases::default(),
            runs: Runs::default(),
            webdriver: WebDriver::default(),
            check_every: seconds(30),
        }
    }
}

const fn seconds(count: u64) -> Span {
    Span(Duration::from_secs(count))
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Leases {
    /// No lease reaches further ahead than this.
    pub max_ttl: Span,
    /// How many benches of failed runs are kept at a time.
    pub max_kept: u32,
    /// How long before a personal lease expires its owner is warned; at most half its time to live.
    pub warn_before: Span,
    /// How long an expired personal lease can be recovered.
    pub grace: Span,
}

impl Default for Leases {
    fn default() -> Self {
        Leases { max_ttl: seconds(7 * 86_400), max_kept: 3, warn_before: seconds(900), grace: seconds(86_400) }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Runs {
    /// A run whose client is silent for this long is cancelled.
    pub heartbeat: Span,
    pub max_upload: ByteSize,
    pub max_log: ByteSize,
    /// For all of a run's result files and artifacts together.
    pub max_artifacts: ByteSize,
}

impl Default for Runs {
    fn default() -> Self {
        Runs {
            heartbeat: seconds(30),
            max_upload: ByteSize(8 << 30),
            max_log: ByteSize(4 << 30),
            max_artifacts: ByteSize(8 << 30),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct WebDriver {
    /// A session with no command for this long ends.
    pub idle: Span,
    /// For a new session's bench.
    pub wait: Span,
}

impl Default for WebDriver {
    fn default() -> Self {
        WebDriver { idle: seconds(300), wait: seconds(600) }
    }
}

fn anchored(folder: &Path, path: &Path) -> PathBuf {
    folder.join(path).components().collect()
}

/// The error doesn't repeat the text, which may be a secret.
fn web_url(text: &str) -> Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.context("it is not a URL that starts with https:// or http://")
}

fn has_login(url: &Url) -> bool {
    !url.username().is_empty() || url.password().is_some()
}

/// For requests to an outside service, with the `ca` and the `proxy` that its settings name.
pub fn http_client(ca: Option<&Path>, proxy: Option<&str>) -> Result<reqwest::ClientBuilder> {
    let mut client = reqwest::Client::builder();
    if let Some(ca) = ca {
        let read = || anyhow::Ok(reqwest::Certificate::from_pem_bundle(&std::fs::read(ca)?)?);
        client = client.tls_certs_merge(read().with_context(|| format!("cannot read `ca` at {}", ca.display()))?);
    }
    if let Some(proxy) = proxy {
        // Not the cause, which may show a password.
        client = client.proxy(reqwest::Proxy::all(proxy).ok().context("its `proxy` is not a URL")?);
    }
    Ok(client)
}

impl Settings {
    pub fn load(file: &Path) -> Result<Settings> {
        let bytes = crate::bounded::file(file, crate::yaml::MAX_BYTES).with_context(|| {
            format!(
                "cannot read the settings {} (`benchyard init DIR` writes some; name them with --config)",
                file.display()
            )
        })?;
        let mut settings: Settings = crate::yaml::parse(&file.display().to_string(), &bytes)?;
        settings.anchor(std::path::absolute(file)?.parent().context("the settings are not in a folder")?);
        settings.validate().with_context(|| file.display().to_string())?;
        Ok(settings)
    }

    /// Makes relative paths start at the settings' folder.
    fn anchor(&mut self, folder: &Path) {
        self.anchor_notify(folder);
        self.web.anchor(folder);
        self.data = anchored(folder, &self.data);
        self.git.anchor(folder);
        self.forges.anchor(folder);
        self.lab.anchor(folder);
        self.images.anchor(folder);
        self.repositories.anchor(folder);
        self.storage.iter_mut().for_each(|storage| storage.anchor(folder));
        let paths = (self.database_password.iter_mut().map(|secret| &mut secret.file))
            .chain(self.secrets.values_mut().map(|secret| &mut secret.file))
            .chain(self.providers.values_mut().flat_map(|provider| [&mut provider.storage, &mut provider.kubeconfig]));
        paths.flatten().for_each(|path| *path = anchored(folder, path));
    }

    fn validate(&self) -> Result<()> {
        self.git.validate()?;
        self.forges.validate()?;
        self.validate_notify()?;
        self.validate_web()?;
        self.validate_servers()?;
        ensure!(!self.providers.is_empty(), "`providers` is empty; leave it out to use the local Podman");
        self.providers.iter().try_for_each(|(name, provider)| provider.validate(name))?;
        for (key, span) in [
            ("lab.poll", self.lab.poll()),
            ("check_every", self.check_every.0),
            ("runs.heartbeat", self.runs.heartbeat.0),
            ("webdriver.idle", self.webdriver.idle.0),
        ] {
            ensure!(span >= Duration::from_millis(100), "`{key}` must be at least 100ms");
        }
        self.repositories.validate()?;
        self.storage.iter().try_for_each(|storage| storage.validate(&self.data))?;
        self.images.validate()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn load(text: &str) -> (tempfile::TempDir, Result<Settings>) {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("benchyard.yaml"), text).unwrap();
        let settings = Settings::load(&dir.path().join("benchyard.yaml"));
        (dir, settings)
    }

    #[test]
    fn defaults_are_loopback_podman_and_folders_beside_the_file() {
        let (dir, settings) = load("");
        let settings = settings.unwrap();
        assert_eq!(settings.listen.to_string(), "127.0.0.1:7070");
        assert_eq!(settings.data, dir.path().join("data"));
        assert_eq!(Path::new(&settings.lab.url), dir.path().join("lab"));
        assert_eq!(settings.providers["here"].kind, ProviderKind::Podman);
    }

    #[test]
    fn a_git_url_is_not_taken_for_a_path() {
        for url in ["git@example.com:lab.git", "https://example.com/lab.git"] {
            assert_eq!(load(&format!("lab: {{ url: \"{url}\" }}")).1.unwrap().lab.url, url);
        }
    }

    #[test]
    fn mistakes_name_their_cause() {
        for (text, cause) in [
            ("listn: 127.0.0.1:1", "did you mean `listen`"),
            ("providers: { a: { kind: podman, uri: x } }", "only `kind: libvirt`"),
            ("storage: { url: \"https://s3.example.com/b\" }", "goes in `storage.endpoint`"),
            ("storage: { url: data/blobs }", "in the data folder"),
            ("storage: { url: bucket, region: eu }", "takes no other key"),
            ("storage: { url: \"s3://b\", access_key: { env: A } }", "needs both"),
            ("images: { debian_sources: [\"deb http://u:p@h/debian {suite} main\"] }", "holds a login"),
            ("images: { debian_sources: [\"http://:p@h/debian\"] }", "holds a login"),
        ] {
            let error = format!("{:#}", load(text).1.unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn fuzz_settings() {
        let sample = "listen: 127.0.0.1:1\npublic_url: https://a.example.com\nlab: { url: ./lab, poll: 30s }\n\
            providers:\n  a: &a { kind: libvirt, capacity: { cpus: 2, memory: 1GiB }, allow: ['192.0.2.1:80'] }\n  b: *a\n\
            forges: { c: { kind: gitlab, url: 'https://git.example.com', webhook_secret: { env: K } } }\n\
            secrets: { K: { file: k, roles: [web] } }\nretention: { logs: { age: 90d, size: 20GiB } }\n";
        crate::fuzz::check(&[sample], |bytes| {
            crate::yaml::parse::<Settings>("s", bytes).is_ok_and(|read| read.validate().is_ok())
        });
    }
}
