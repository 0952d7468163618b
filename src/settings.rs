//! `benchyard.yaml`, the server's own settings.

mod forge;
mod git;
mod notify;
mod provider;
mod repositories;
mod retention;
mod servers;
mod storage;
mod web;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::lab::Remote;
use crate::units::{ByteSize, Span};
pub use forge::{Forge, ForgeKind, Forges};
pub use notify::{Destination, DestinationKind, Heartbeat, Smtp, SmtpTls};
pub use provider::{Accelerator, CloneFrom, Provider, ProviderKind, PullPolicy};
pub use repositories::RepositoryAccess;
pub use retention::{Limits, Retention, Unused};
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

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Lab {
    pub url: String,
    pub branch: String,
    poll: Option<Span>,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub ssh_key: Option<PathBuf>,
    pub known_hosts: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    pub proxy: Option<String>,
}

impl Default for Lab {
    fn default() -> Self {
        Lab {
            url: "lab".into(),
            branch: "main".into(),
            poll: None,
            username: None,
            password: None,
            ssh_key: None,
            known_hosts: None,
            ca: None,
            proxy: None,
        }
    }
}

impl Lab {
    /// As git decides it: a colon before any slash makes a URL.
    fn is_path(&self) -> bool {
        !self.url.split('/').next().is_some_and(|first| first.contains(':'))
    }

    pub fn remote(&self) -> Result<Remote> {
        Ok(Remote {
            url: self.url.clone(),
            branch: self.branch.clone(),
            username: self.username.clone(),
            password: self
                .password
                .as_ref()
                .map(Secret::reveal)
                .transpose()
                .context("cannot get the lab's password")?,
            ssh_key: self.ssh_key.clone(),
            known_hosts: self.known_hosts.clone(),
            ca: self.ca.clone(),
            proxy: self.proxy.clone(),
        })
    }

    pub fn poll(&self) -> Duration {
        self.poll.unwrap_or(seconds(if self.is_path() { 1 } else { 30 })).0
    }
}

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

/// The certificates in a `ca` of the settings.
pub fn certificates(ca: &Path) -> Result<Vec<reqwest::Certificate>> {
    let read = || anyhow::Ok(reqwest::Certificate::from_pem_bundle(&std::fs::read(ca)?)?);
    read().with_context(|| format!("cannot read `ca` at {}", ca.display()))
}

const MAX_SECRET: usize = 1 << 20;

/// Where a secret is; its value never stands in a settings file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "`{ env: NAME }` or `{ file: PATH }`")]
pub struct Secret {
    env: Option<String>,
    file: Option<PathBuf>,
}

impl Secret {
    pub fn reveal(&self) -> Result<String> {
        match (&self.env, &self.file) {
            (Some(name), None) => {
                std::env::var(name).with_context(|| format!("cannot read the server's variable {name}"))
            }
            (None, Some(path)) => {
                let bytes = crate::bounded::file(path, MAX_SECRET)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
                // A secret that is read amiss only shows as somebody else's refusal.
                ensure!(!malformed && !text.contains('\0'), "{} is not UTF-8 text; save it as UTF-8", path.display());
                // Blank lines at the end are the editor's, but a space may belong to the secret.
                let (secret, blank) = text.split_at(text.trim_end().len());
                Ok([secret, blank.split(['\r', '\n']).next().unwrap_or_default()].concat())
            }
            _ => bail!("a secret is written `{{ env: NAME }}` or `{{ file: PATH }}`, one of the two"),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RoleSecret {
    env: Option<String>,
    file: Option<PathBuf>,
    #[serde(default)]
    roles: Vec<String>,
    #[serde(default)]
    jobs: Vec<String>,
}

impl RoleSecret {
    pub fn reveal(&self) -> Result<String> {
        Secret { env: self.env.clone(), file: self.file.clone() }.reveal()
    }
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
        let anchored = |path: &Path| folder.join(path).components().collect::<PathBuf>();
        self.anchor_notify(folder);
        self.web.anchor(folder);
        self.data = anchored(&self.data);
        self.git.anchor(folder);
        self.forges.anchor(folder);
        if self.lab.is_path() {
            self.lab.url = anchored(self.lab.url.as_ref()).display().to_string();
        }
        self.repositories.anchor(folder);
        self.storage.iter_mut().for_each(|storage| storage.anchor(folder));
        let (lab, images) = (&mut self.lab, &mut self.images);
        let paths = [&mut lab.ssh_key, &mut lab.known_hosts, &mut lab.ca, &mut images.cache, &mut images.ca]
            .into_iter()
            .chain(lab.password.iter_mut().chain(&mut self.database_password).map(|secret| &mut secret.file))
            .chain(images.logins.values_mut().map(|login| &mut login.password.file))
            .chain(self.secrets.values_mut().map(|secret| &mut secret.file))
            .chain(self.providers.values_mut().flat_map(|provider| [&mut provider.storage, &mut provider.kubeconfig]));
        paths.flatten().for_each(|path| *path = anchored(path));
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
        for source in &self.images.debian_sources {
            let has_login = source
                .split_whitespace()
                .filter_map(|word| reqwest::Url::parse(word).ok())
                .any(|url| !url.username().is_empty());
            ensure!(
                !has_login,
                "`images.debian_sources` holds a login, which every bench could read in its sources.list"
            );
        }
        Ok(())
    }

    /// The value of a secret that a step of `role` names.
    pub fn secret_for(&self, role: &str, name: &str) -> Result<String> {
        self.granted(name, "role", role, |secret| &secret.roles)
    }

    pub fn secret_for_job(&self, job: &str, name: &str) -> Result<String> {
        self.granted(name, "job", job, |secret| &secret.jobs)
    }

    fn granted(&self, name: &str, kind: &str, to: &str, allowed: fn(&RoleSecret) -> &Vec<String>) -> Result<String> {
        let secret = self.secrets.get(name).with_context(|| {
            format!("the server has no secret {name}; add `{name}: {{ env: {name}, {kind}s: [{to}] }}` under `secrets` in its settings")
        })?;
        ensure!(
            allowed(secret).iter().any(|allowed| allowed == to),
            "secret {name} is not for {kind} {to}; add the {kind} to its `{kind}s` in the server's settings"
        );
        secret.reveal().with_context(|| format!("cannot get secret {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> (tempfile::TempDir, Result<Settings>) {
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
        ] {
            let error = format!("{:#}", load(text).1.unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_secret_goes_only_to_its_roles() {
        let (dir, settings) = load("secrets: { KEY: { file: key, roles: [web] } }");
        std::fs::write(dir.path().join("key"), "\u{feff}hunter2\r\n").unwrap();
        let settings = settings.unwrap();
        assert_eq!(settings.secret_for("web", "KEY").unwrap(), "hunter2");
        assert!(settings.secret_for("db", "KEY").unwrap_err().to_string().contains("not for role db"));
    }

    #[test]
    fn a_secret_file_is_read_exactly_or_not_at_all() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let reveal = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            Secret { env: None, file: Some(file.path().into()) }.reveal().map_err(|error| format!("{error:#}"))
        };
        assert_eq!(reveal(b"\xff\xfea\0\xe9\0\r\0\n\0").unwrap(), "aé");
        assert_eq!(reveal(b"a\nb \n  \n").unwrap(), "a\nb ");
        for (bytes, cause) in
            [(&b"a\xe9"[..], "not UTF-8"), (b"a\0b\0", "not UTF-8"), (&[b'a'; MAX_SECRET + 1], "than 1MiB")]
        {
            assert!(reveal(bytes).unwrap_err().contains(cause));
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
