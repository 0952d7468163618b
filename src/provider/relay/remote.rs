//! A provider that is local to another server's host, reached through that server.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::TryStreamExt;
use reqwest::{Method, RequestBuilder, Response, header};
use serde_json::Value;
use tokio::io::AsyncBufReadExt;

use super::{Call, EPOCH, Line, PATH};
use crate::guest::Channel;
use crate::ids::BenchId;
use crate::peers::Peers;
use crate::progress::Progress;

pub struct Remote {
    pub name: String,
    /// The host that its settings name.
    pub host: Option<String>,
    pub peers: Arc<Peers>,
}

impl Remote {
    async fn send(
        &self,
        epoch: u64,
        rest: &str,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let (Remote { name, host, peers }, roll) = (self, self.peers.roll());
        let Some(server) = roll.servers.iter().find(|server| server.providers.contains(name)) else {
            match roll.homes.get(name) {
                Some(home) => bail!(
                    "it is local to {home}, and waits for the server there; if that is gone for good, `benchyard purge --provider {name}` forgets it"
                ),
                None => bail!("it waits for a server on host {}", host.as_deref().unwrap_or_default()),
            }
        };
        let request =
            complete(peers.request(server, Method::POST, &format!("{PATH}{name}{rest}")).header(EPOCH, epoch));
        let response = request.send().await.map_err(reqwest::Error::without_url);
        let response = response.with_context(|| format!("cannot reach its server at {}", server.url))?;
        if response.status().as_u16() >= 300 {
            bail!("{}", response.json::<Value>().await?["error"].as_str().unwrap_or_default());
        }
        Ok(response)
    }

    pub async fn call(&self, epoch: u64, call: &Call, progress: &Progress) -> Result<Value> {
        let answer = self.send(epoch, "", |request| request.json(call)).await?.bytes_stream();
        let mut lines = tokio_util::io::StreamReader::new(answer.map_err(std::io::Error::other)).lines();
        loop {
            match serde_json::from_str(&lines.next_line().await?.context("its server has stopped")?)? {
                Line::Doing(what) => progress.doing(what),
                Line::Done(outcome) => return outcome.map_err(|why| anyhow!(why)),
            }
        }
    }

    pub async fn connect(&self, epoch: u64, bench: BenchId) -> Result<Channel> {
        let upgrade =
            |request: RequestBuilder| request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, "agent");
        let (from, to) = tokio::io::split(self.send(epoch, &format!("/{bench}"), upgrade).await?.upgrade().await?);
        Ok(Channel { from: Box::new(from), to: Box::new(to) })
    }
}
