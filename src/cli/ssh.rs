//! `ssh-config`, and the `ssh-proxy` that it has ssh start.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::BufMut;
use reqwest::{Method, Upgraded};
use tokio::io::{AsyncWriteExt, BufReader, copy_buf};

use super::client::Client;
use super::screen::print;
use crate::web::leases::LeaseView;

const SUFFIX: &str = ".benchyard";
const BUFFER: usize = 256 << 10;

pub async fn config(client: &Client) -> Result<()> {
    // Or somebody else's choice of a name could capture this user's connections to a real host.
    let leases: Vec<LeaseView> = client.call(Method::GET, &["leases"], &[("owned", true)]).await?;
    let names = leases.iter().flat_map(|lease| &lease.benches).map(|bench| bench.name.as_str());
    print(fragment(&std::env::current_exe().context("cannot find this program's own path")?, names)?)
}

fn fragment<'a>(program: &Path, names: impl Iterator<Item = &'a str>) -> Result<String> {
    let path = program.to_str().filter(|path| !path.contains(char::is_control));
    let path = path.with_context(|| format!("ssh_config cannot hold the path {program:?}; move this program"))?;
    // ssh expands `%`, then gives the line to a shell.
    let program = shlex::try_quote(path)?.replace('%', "%%");
    // No dots: a lease named `git.example.com` must not capture that host's connections.
    let plain = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let names: String = names.filter(plain).flat_map(|name| [" ", name]).collect();
    // `%n`, because `%h` is in lower case.
    Ok(format!(
        "\
# Written by `benchyard ssh-config`. NAME{SUFFIX} also reaches benches that are leased later.
Host *{SUFFIX}{names}
    ProxyCommand {program} ssh-proxy -- '%n'
    User root
    # SSH runs inside the connection to the API, which identifies both ends.
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    GlobalKnownHostsFile /dev/null
    LogLevel ERROR"
    ))
}

/// Join standard input and output to a bench's SSH connection
#[derive(clap::Args)]
pub struct Proxy {
    /// A leased bench's id or name, with or without `.benchyard`
    host: String,
}

impl Proxy {
    pub async fn execute(self) -> Result<u8> {
        let (from, mut to) = match self.connect().await {
            Ok(tunnel) => tokio::io::split(tunnel),
            Err(error) => return refuse(&format!("benchyard: {error:#}")).await.map(|()| 1),
        };
        let (mut from, mut stdout) = (BufReader::with_capacity(BUFFER, from), tokio::io::stdout());
        let send = async {
            // However sending ends, the server may have more to say.
            _ = copy_buf(&mut BufReader::with_capacity(BUFFER, tokio::io::stdin()), &mut to).await;
            _ = to.shutdown().await;
            std::future::pending().await
        };
        // ssh reports a connection that ends too early.
        tokio::select! {
            _ = copy_buf(&mut from, &mut stdout) => {}
            () = send => {}
        }
        _ = stdout.flush().await;
        Ok(0)
    }

    async fn connect(&self) -> Result<Upgraded> {
        let (client, bench) = (Client::new()?, self.host.strip_suffix(SUFFIX).unwrap_or(&self.host));
        client.upgrade(&["benches", bench, "ssh"], "ssh").await
    }
}

/// Gives the reason as an SSH server would (RFC 4253, 6 and 11.1). With `ControlPersist`, which
/// Ansible sets, ssh throws our stderr away.
async fn refuse(reason: &str) -> Result<()> {
    const DISCONNECT: u8 = 1;
    const BY_APPLICATION: u32 = 11;
    let mut payload = vec![DISCONNECT];
    payload.put_u32(BY_APPLICATION);
    for text in [reason, ""] {
        payload.put_u32(text.len() as u32);
        payload.put_slice(text.as_bytes());
    }
    let padding = 16 - (5 + payload.len()) % 8;
    let mut answer = b"SSH-2.0-Benchyard\r\n".to_vec();
    answer.put_u32((1 + payload.len() + padding) as u32);
    answer.put_u8(padding as u8);
    answer.put_slice(&payload);
    answer.put_bytes(0, padding);
    let mut stdout = tokio::io::stdout();
    stdout.write_all(&answer).await?;
    stdout.flush().await?;
    // ssh writes before it reads, and would report a broken pipe instead.
    let (mut stdin, mut nowhere) = (tokio::io::stdin(), tokio::io::sink());
    _ = tokio::time::timeout(Duration::from_secs(5), tokio::io::copy(&mut stdin, &mut nowhere)).await;
    Ok(())
}
