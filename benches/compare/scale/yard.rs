//! One installation, which takes the script's calls.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::{CONTENT_TYPE, COOKIE, ORIGIN, SET_COOKIE};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};
use tokio::time::sleep;

use super::{RECEIVER, lab, script};
use crate::{BENCHYARD, Server};

const PATIENCE: Duration = Duration::from_secs(600);

pub struct Yard {
    /// 1 for the usual size.
    times: usize,
    dir: PathBuf,
    url: String,
    server: Option<Server>,
    http: reqwest::Client,
    variables: BTreeMap<String, String>,
}

/// Waits until no thread of the servers has been at work for a few looks in a row.
pub async fn until_idle(yards: &[Yard]) -> Result<()> {
    let is_busy = |server: &Server| {
        let threads = fs::read_dir(format!("/proc/{}/task", server.0.id())).into_iter().flatten().flatten();
        let mut states = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
        states.any(|state| state.contains(") R ") || state.contains(") D "))
    };
    let (started, mut idle) = (Instant::now(), 0);
    while idle < 3 {
        ensure!(started.elapsed() < PATIENCE, "the servers do not come to rest");
        idle = if yards.iter().flat_map(|yard| &yard.server).any(is_busy) { 0 } else { idle + 1 };
        sleep(Duration::from_millis(if idle == 0 { 5 } else { 1 })).await;
    }
    Ok(())
}

impl Yard {
    pub fn new(times: usize, port: u16) -> Result<Yard> {
        let dir = std::path::absolute(format!("{times}x"))?;
        fs::create_dir(&dir)?;
        let variables = [
            ("times", times.to_string()),
            ("port", port.to_string()),
            ("receiver", RECEIVER.into()),
            ("folder", script::FOLDER.into()),
        ];
        let variables = variables.map(|(name, value)| (name.to_owned(), value)).into();
        let (url, http) = (format!("http://127.0.0.1:{port}"), reqwest::Client::new());
        Ok(Yard { times, dir, url, server: None, http, variables })
    }

    pub async fn document(&self) -> Result<Value> {
        Ok(self.http.get(format!("{}/api/v1/openapi.json", self.url)).send().await?.json().await?)
    }

    fn fill(&self, text: &str) -> String {
        self.variables.iter().fold(text.into(), |text, (name, value)| text.replace(&format!("{{{name}}}"), value))
    }

    fn variable(&self, name: &str) -> &str {
        self.variables.get(name).map_or("", String::as_str)
    }

    pub async fn call(&mut self, call: &str) -> Result<()> {
        let call = self.fill(call);
        let (call, kept) = call.split_once(" -> ").map_or((call.as_str(), None), |(call, kept)| (call, Some(kept)));
        let answer = self.answer(call).await.with_context(|| format!("`{call}` in {}", self.dir.display()))?;
        let Some(kept) = kept else { return Ok(()) };
        let (name, value) = match kept.split_once(' ') {
            None => (kept, String::from_utf8(answer)?),
            Some((name, pointer)) => match serde_json::from_slice::<Value>(&answer)?.pointer(pointer) {
                None | Some(Value::Null | Value::Bool(false)) => {
                    bail!("`{call}` gave no {pointer}: {:.1000}", String::from_utf8_lossy(&answer))
                }
                Some(value) => (name, value.as_str().map_or(value.to_string(), Into::into)),
            },
        };
        // Of a sign-in link, only the secret is of use.
        self.variables.insert(name.into(), value.trim().rsplit('#').take(1).collect());
        Ok(())
    }

    pub async fn call_for_each(&mut self, count: usize, call: &str) -> Result<()> {
        for number in 0..count * self.times {
            self.call(&call.replace("{each}", &number.to_string()).replace("{fifth}", &(number / 5 * 5).to_string()))
                .await?;
        }
        Ok(())
    }

    pub async fn call_until_it_works(&mut self, call: &str) -> Result<()> {
        let (started, mut pause) = (Instant::now(), Duration::from_millis(5));
        loop {
            match self.call(call).await {
                Err(_) if started.elapsed() < PATIENCE => sleep(pause).await,
                outcome => return outcome,
            }
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    async fn answer(&mut self, call: &str) -> Result<Vec<u8>> {
        let (call, input) = call.split_once(" <- ").unwrap_or((call, ""));
        let (word, rest) = call.split_once(' ').unwrap_or((call, ""));
        match word {
            "GET" | "POST" | "PUT" | "DELETE" => return self.request(word, rest, input).await,
            "serve" => self.serve(rest).await?,
            "@kill" => self.server = None,
            "@lab" => {
                let (folder, roles) = rest.split_once(' ').context("it needs a folder and a number of roles")?;
                lab::write(&self.dir.join(folder), roles.parse::<usize>()? * self.times)?;
            }
            "@sql" => {
                let sql = self.fill(&fs::read_to_string(rest)?);
                let database = format!("sqlite://{}/data/benchyard.db", self.dir.display());
                let mut database = SqliteConnection::connect(&database).await?;
                sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut database).await?;
                database.close().await?;
            }
            "$" => return self.run(self.command("sh", ["-ec", rest]), "", 0).await,
            "!" => return self.run(self.benchyard(rest)?, input, 1).await,
            _ => return self.run(self.benchyard(call)?, input, 0).await,
        }
        Ok(Vec::new())
    }

    /// Pages and the session's own endpoints get the cookie, and all others the token.
    async fn request(&mut self, method: &str, path: &str, body: &str) -> Result<Vec<u8>> {
        let start = if path.starts_with('/') { "" } else { "/api/v1/" };
        let request = self.http.request(method.parse()?, format!("{}{start}{path}", self.url));
        let request = match start.is_empty() || path.starts_with("session") {
            true => request.header(COOKIE, self.variable("cookie")).header(ORIGIN, &self.url),
            false => request.bearer_auth(self.variable("token")),
        };
        let request = match body {
            "" => request,
            _ if body.starts_with('{') => request.header(CONTENT_TYPE, "application/json").body(body.to_owned()),
            file => request.body(fs::read(self.dir.join(file))?),
        };
        let answer = request.send().await?;
        let (status, was_sent_away) =
            (answer.status(), answer.url().query().is_some_and(|query| query.starts_with("next=")));
        if let Some(cookie) = answer.headers().get(SET_COOKIE) {
            self.variables.insert("cookie".into(), cookie.to_str()?.split(';').take(1).collect());
        }
        let body = answer.bytes().await?;
        ensure!(status.is_success() && !was_sent_away, "{status}: {:.1000}", String::from_utf8_lossy(&body));
        Ok(body.into())
    }

    fn command(&self, program: &str, arguments: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&self.dir).env("XDG_CONFIG_HOME", &self.dir);
        command
            .env("BENCHYARD_URL", &self.url)
            .env("BENCHYARD_TOKEN", self.variable("token"))
            .env("BENCHYARD", &*BENCHYARD);
        command
    }

    fn benchyard(&self, line: &str) -> Result<Command> {
        Ok(self.command(&BENCHYARD, shlex::split(line).context("a quote is not closed")?))
    }

    async fn run(&self, mut command: Command, input: &str, status: i32) -> Result<Vec<u8>> {
        command.stdin(if input.is_empty() { Stdio::null() } else { File::open(self.dir.join(input))?.into() });
        let output = tokio::process::Command::from(command).output().await?;
        let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(output.status.code() == Some(status), "{}: {out:.1000}{err:.1000}", output.status);
        Ok(output.stdout)
    }

    /// Returns once the server answers.
    async fn serve(&mut self, arguments: &str) -> Result<()> {
        let log = self.dir.join("server.log");
        let mut server = Server(self.benchyard(&format!("serve {arguments}"))?.stderr(File::create(&log)?).spawn()?);
        while self.request("GET", "/readyz", "").await.is_err() {
            ensure!(server.0.try_wait()?.is_none(), "the server has ended: {}", fs::read_to_string(&log)?);
            sleep(Duration::from_millis(2)).await;
        }
        self.server = Some(server);
        Ok(())
    }
}
