//! `providers`, `servers`, `drain` and `sweep`.

use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Method;

use super::client::Client;
use super::screen::{Wait, print_json, print_table, say};
use crate::pool::{ProviderStatus, Waiting};
use crate::units::ByteSize;
use crate::web::servers::ServerView;

pub async fn list(client: &Client, json: bool) -> Result<()> {
    let providers: Vec<ProviderStatus> = client.get(&["providers"]).await?;
    if json {
        return print_json(&providers);
    }
    for provider in &providers {
        provider.notices.iter().for_each(|notice| say(format_args!("provider {}: {notice}", provider.name)));
    }
    let row = |provider: ProviderStatus| {
        let state = match (provider.error, provider.draining) {
            (Some(error), _) => format!("set aside: {}", error.lines().next().unwrap_or_default()),
            (None, true) if provider.benches == provider.parked => "drained".into(),
            (None, true) => "draining".into(),
            (None, false) => "up".into(),
        };
        let (used, bytes) = (provider.used, |bytes| ByteSize(bytes as u64));
        let [cpus, memory] = provider.capacity.map_or(["-".into(), "-".into()], |has| {
            [format!("{}/{}", used.cpus, has.cpus), format!("{}/{}", bytes(used.memory), bytes(has.memory))]
        });
        [provider.name, provider.kind, provider.benches.to_string(), provider.leased.to_string(), cpus, memory, state]
    };
    print_table(["PROVIDER", "KIND", "BENCHES", "LEASED", "CPUS", "MEMORY", "STATE"], providers.into_iter().map(row))
}

pub async fn servers(client: &Client, json: bool) -> Result<()> {
    let servers: Vec<ServerView> = client.get(&["servers"]).await?;
    if json {
        return print_json(&servers);
    }
    if servers.is_empty() {
        say("there is one server, on SQLite");
        return Ok(());
    }
    let row = |ServerView { host, url, leads, providers, version }| {
        [host, url, if leads { "leads" } else { "stands by" }.into(), providers.join(", "), version]
    };
    print_table(["HOST", "URL", "STATE", "LOCAL PROVIDERS", "VERSION"], servers.into_iter().map(row))
}

pub async fn sweep(client: &Client, name: &str) -> Result<()> {
    let providers: Vec<ProviderStatus> = client.get(&["providers"]).await?;
    let strays = providers.iter().filter(|provider| provider.name == name).flat_map(|provider| &provider.strays);
    let strays = strays.map(ToString::to_string).collect::<Vec<_>>().join(", ");
    client.once(client.request(Method::DELETE, &["providers", name, "strays"])).await?;
    say(if strays.is_empty() { format!("provider {name} has no strays") } else { format!("destroying {strays}") });
    Ok(())
}

#[derive(clap::Args)]
pub struct Drain {
    provider: String,
    /// Return only when its last bench is gone, or stopped for a grace period
    #[arg(long)]
    wait: bool,
    /// Let it take benches again
    #[arg(long, conflicts_with = "wait")]
    undo: bool,
}

impl Drain {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let (name, mut wait) = (&self.provider, Wait::default());
        let method = if self.undo { Method::DELETE } else { Method::PUT };
        client.once(client.request(method, &["providers", name, "drain"])).await?;
        if self.undo {
            say(format_args!("provider {name} takes benches again"));
            return Ok(());
        }
        loop {
            let providers: Vec<ProviderStatus> = client.get(&["providers"]).await?;
            let ProviderStatus { benches, leased, parked, .. } = providers
                .into_iter()
                .find(|provider| provider.name == *name && provider.draining)
                .context("somebody has ended the draining")?;
            let state = match benches {
                0 => format!("provider {name} is empty; `benchyard drain {name} --undo` brings it back"),
                _ if benches == parked => format!(
                    "nothing runs on provider {name}, but it holds the stopped benches of expired leases: {parked}; they can be recovered after `benchyard drain {name} --undo`"
                ),
                _ => format!("provider {name} is draining; benches left: {benches}, of them leased: {leased}"),
            };
            if benches == parked || !self.wait {
                wait.end();
                say(state);
                return Ok(());
            }
            wait.show(&Waiting { position: 0, reason: state });
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}
