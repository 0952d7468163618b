//! The command line as a client of the API.

use std::io::{IsTerminal, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use benchyard_agent::frame::{self, Frame};
use futures_util::TryStreamExt;
use reqwest::{Method, RequestBuilder, Response, StatusCode, Upgraded, Url, header};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncBufReadExt;
use tokio::time::timeout;

use super::screen::say;
use crate::web::{API, Failure, IDEMPOTENCY_KEY, LOCAL_HOST};

const DEFAULT_URL: &str = "http://127.0.0.1:7070";
/// For how many seconds a server that has answered before may be away.
const PATIENCE: u64 = 300;
/// The same for one that has only hung up on us, in seconds too.
const FIRST_PATIENCE: u64 = 15;
/// A frozen server says nothing, so a load balancer is given the chance to pick another.
const QUIET: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base: Url,
    token: String,
    patience: Arc<AtomicU64>,
    away: Arc<AtomicBool>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    url: String,
    token: String,
}

fn login_file() -> Result<PathBuf> {
    let config = config_folder(std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from), std::env::home_dir());
    Ok(config.context("there is no home folder to keep the login in")?.join("benchyard/login.json"))
}

/// An empty or relative one would put the token into the current folder, and from there into uploads and commits.
fn config_folder(named: Option<PathBuf>, home: Option<PathBuf>) -> Option<PathBuf> {
    named.into_iter().chain(home.map(|home| home.join(".config"))).find(|folder| folder.is_absolute())
}

fn parse_url(url: &str) -> Result<Url> {
    let parsed = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    parsed.with_context(|| format!("`{url}` is not a server's address; those look like {DEFAULT_URL}"))
}

impl Client {
    pub fn new() -> Result<Client> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let stored =
            login_file().ok().and_then(|file| serde_json::from_slice::<Stored>(&std::fs::read(file).ok()?).ok());
        let url = parse_url(
            &variable("BENCHYARD_URL")
                .or(stored.as_ref().map(|stored| stored.url.clone()))
                .unwrap_or(DEFAULT_URL.into()),
        )?;
        // A stored token goes to no other server than its own.
        let token = variable("BENCHYARD_TOKEN")
            .or(stored.filter(|stored| stored.url == url.as_str()).map(|stored| stored.token));
        let token = token.with_context(|| {
            format!(
                "there is no token for {url}; set BENCHYARD_TOKEN, or run `benchyard login {url} < data/admin.token`"
            )
        })?;
        Client::to(url, &token)
    }

    fn to(base: Url, token: &str) -> Result<Client> {
        let mut http = reqwest::Client::builder().connect_timeout(Duration::from_secs(10));
        if base.scheme() == "http" {
            // Loading the system's certificates would take longer than a whole run.
            http = http.tls_certs_only([]);
        }
        if matches!(base.host_str(), Some("127.0.0.1" | "localhost" | "[::1]" | LOCAL_HOST)) {
            // Browsers know that name, but not every system's resolver does.
            let loopback = [(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()];
            http = http.no_proxy().resolve_to_addrs(LOCAL_HOST, &loopback);
        }
        Ok(Client {
            http: http.build()?,
            base,
            token: token.trim().into(),
            patience: Arc::default(),
            away: Arc::default(),
        })
    }

    /// Each piece of the path is escaped.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(API.split('/').skip(1)).extend(path);
        }
        self.http.request(method, url).bearer_auth(&self.token)
    }

    /// `Ok(Err(_))` is worth another try.
    async fn attempt(&self, request: RequestBuilder) -> Result<Result<Response>> {
        let response = match request.send().await {
            Ok(response) => response,
            Err(error) => {
                if !error.is_connect() && broke_off(&error) {
                    self.patience.fetch_max(FIRST_PATIENCE, Ordering::Relaxed);
                }
                let cause = anyhow::Error::new(error).root_cause().to_string();
                return Ok(Err(anyhow!(
                    "cannot reach the server at {}: {cause}; check that it runs, and BENCHYARD_URL",
                    self.base
                )));
            }
        };
        let status = response.status();
        if status.is_success() || status.is_informational() {
            self.patience.store(PATIENCE, Ordering::Relaxed);
            self.away.store(false, Ordering::Relaxed);
            return Ok(Ok(response));
        }
        let failure = response.json::<Failure>().await;
        // Only our server answers in this shape, and its 503 asks for another try.
        if failure.is_ok() {
            self.patience.store(PATIENCE, Ordering::Relaxed);
        }
        let failure = failure.map_or_else(
            |_| format!("{} answered {status}; is that a Benchyard server?", self.base),
            |failure| failure.error,
        );
        match status {
            StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT => {
                Ok(Err(anyhow!(failure)))
            }
            _ => bail!(failure),
        }
    }

    /// For a request that must not be repeated.
    pub async fn once(&self, request: RequestBuilder) -> Result<Response> {
        self.attempt(request).await?
    }

    /// For a request that may be repeated: once the server has answered, it waits out a restart.
    pub async fn insist(&self, request: impl Fn() -> Result<RequestBuilder>) -> Result<Response> {
        self.insist_within(Duration::MAX, request).await
    }

    /// Also repeats a request whose answer has not begun in this time.
    pub async fn insist_within(
        &self,
        limit: Duration,
        request: impl Fn() -> Result<RequestBuilder>,
    ) -> Result<Response> {
        let started = Instant::now();
        loop {
            let silent = |_| Ok(Err(anyhow!("the server at {} does not answer", self.base)));
            match timeout(limit, self.attempt(request()?)).await.unwrap_or_else(silent)? {
                Err(error) if started.elapsed().as_secs() < self.patience.load(Ordering::Relaxed) => {
                    if started.elapsed() > Duration::from_secs(1) && !self.away.swap(true, Ordering::Relaxed) {
                        say(format_args!("{error:#}; trying again"));
                    }
                    tokio::time::sleep(
                        (started.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(1)),
                    )
                    .await;
                }
                outcome => return outcome,
            }
        }
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        query: &(impl Serialize + ?Sized),
    ) -> Result<T> {
        let mut attempts = 0..3;
        loop {
            match self.insist(|| Ok(self.request(method.clone(), path).query(query))).await?.bytes().await {
                Err(_) if attempts.next().is_some() => {}
                body => return serde_json::from_slice(&body?).context(UNREADABLE),
            }
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.call(Method::GET, path, &()).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        read(self.once(self.request(Method::POST, path).json(body)).await?).await
    }

    /// For a lease or a run, which is made once however often it has to be asked for.
    pub async fn create<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        let key = hex::encode(crate::ids::random::<16>());
        read(self.insist(|| Ok(self.request(Method::POST, &[path]).header(IDEMPOTENCY_KEY, &key).json(body))).await?)
            .await
    }

    /// A connection that goes on in another protocol.
    pub async fn upgrade(&self, path: &[&str], protocol: &'static str) -> Result<Upgraded> {
        let request = self.request(Method::GET, path).version(reqwest::Version::HTTP_11);
        let request = request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, protocol);
        let upgraded = self.once(request).await?.upgrade().await;
        upgraded.context("cannot upgrade the connection; a proxy in front of the server must pass on `Upgrade`")
    }

    /// Frames from `path` until the server ends them, attaching again whenever the stream breaks.
    pub async fn frames(
        &self,
        path: &[&str],
        follow: bool,
        mut each: impl AsyncFnMut(Frame) -> Result<()>,
    ) -> Result<()> {
        let (mut offset, mut fruitless) = (0, 0);
        loop {
            let attached = Instant::now();
            let response = self
                .insist_within(if follow { QUIET } else { Duration::MAX }, || {
                    Ok(self.request(Method::GET, path).query(&[("offset", offset)]).query(&[("follow", follow)]))
                })
                .await?;
            let mut stream = body_reader(response);
            while let Ok(Ok(buffered)) = timeout(QUIET, stream.fill_buf()).await {
                if buffered.is_empty() {
                    return Ok(());
                }
                let Ok(Ok(frame)) = timeout(QUIET, frame::read(&mut stream)).await else { break };
                (offset, fruitless) = (offset + frame.encoded_len(), 0);
                each(frame).await?;
            }
            // A proxy may well cut a quiet stream now and then, but not at once.
            fruitless = if attached.elapsed() < Duration::from_secs(1) { fruitless + 1 } else { 0 };
            ensure!(fruitless < 50, "the output keeps breaking off at byte {offset}; see the server's log");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

fn broke_off(error: &reqwest::Error) -> bool {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    causes.any(|cause| {
        cause.downcast_ref().is_some_and(hyper::Error::is_incomplete_message) || cause.is::<std::io::Error>()
    })
}

const UNREADABLE: &str = "cannot read the server's answer; do the versions match?";

async fn read<T: DeserializeOwned>(response: Response) -> Result<T> {
    response.json().await.context(UNREADABLE)
}

pub fn body_reader(response: Response) -> impl tokio::io::AsyncBufRead + Unpin + Send {
    tokio_util::io::StreamReader::new(response.bytes_stream().map_err(std::io::Error::other))
}

#[derive(clap::Args)]
#[command(after_help = "The token is read from standard input:\n  benchyard login < data/admin.token")]
pub struct Login {
    #[arg(default_value = DEFAULT_URL, env = "BENCHYARD_URL")]
    url: String,
}

impl Login {
    pub async fn execute(self) -> Result<()> {
        let (url, mut token) = (parse_url(&self.url)?, String::new());
        if std::io::stdin().is_terminal() {
            say(format_args!("paste the token for {url}"));
            let _hidden = super::exec::Mode::change(|mode| mode.local_modes.remove(rustix::termios::LocalModes::ECHO))?;
            std::io::stdin().read_line(&mut token)?;
        } else {
            std::io::stdin().read_line(&mut token)?;
        }
        ensure!(
            !token.trim().is_empty(),
            "no token came on standard input; try `benchyard login {url} < data/admin.token`"
        );
        let client = Client::to(url.clone(), &token)?;
        client.get::<serde_json::Value>(&["lab"]).await?;
        let path = login_file()?;
        let folder = path.parent().context("the login has no folder")?;
        std::fs::create_dir_all(folder)?;
        // A temporary file has mode 0600.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec(&Stored { url: url.to_string(), token: client.token })?)?;
        file.persist(&path)?;
        say(format_args!("logged in to {url}; the token is in {}", path.display()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_login_is_never_kept_in_the_current_folder() {
        for (named, kept) in [("", "/home/qa/.config"), ("config", "/home/qa/.config"), ("/etc/qa", "/etc/qa")] {
            assert_eq!(config_folder(Some(named.into()), Some("/home/qa".into())), Some(kept.into()));
        }
    }
}
