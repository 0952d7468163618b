//! `reboot`, `stop`, `power on`, `reset` and `console`.

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;

use super::client::Client;
use super::lease::await_lease;
use super::screen::{print, print_json, say, say_if_behind, word};
use crate::pool::Change;
use crate::store::Phase;
use crate::web::leases::{LeaseView, LeasedBench};
use crate::web::power::ChangeWish;

#[derive(clap::Args)]
pub struct Bench {
    /// A leased bench's id or name
    bench: String,
}

#[derive(clap::Subcommand)]
pub enum Power {
    /// Boot it from its own files, once its provider has room
    On(Bench),
    /// The same as `benchyard stop`
    Off(Bench),
}

impl Bench {
    pub async fn change(self, client: &Client, change: Change, json: bool) -> Result<()> {
        // A reset changes the id, so the bench is followed by its name.
        let before: LeaseView = client.get(&["leases", &self.bench]).await?;
        let name = before
            .benches
            .iter()
            .find(|bench| bench.id.to_string() == self.bench)
            .map_or(&self.bench, |bench| &bench.name);
        let named = |bench: &&LeasedBench| bench.name == *name;
        let alone = before.benches.len() <= 1 && !before.benches.iter().any(|bench| named(&bench));
        let find = |lease: &LeaseView| lease.benches.iter().position(|bench| named(&bench) || alone && lease.settled);

        let lease = client.post(&["benches", &self.bench, "changes"], &ChangeWish { change }).await?;
        let done = |lease: &LeaseView| {
            let at_rest = |bench: &LeasedBench| bench.phase.is_none_or(Phase::is_settled);
            lease.settled || change != Change::Reset && find(lease).is_some_and(|at| at_rest(&lease.benches[at]))
        };
        let lease = await_lease(client, lease, done).await?;
        let bench = &lease.benches[find(&lease).context("the bench has left its lease")?];
        let Some(phase) = bench.phase.filter(|&phase| (phase == Phase::Stopped) == (change == Change::Stop)) else {
            bail!("bench {}: {}", bench.name, bench.note.as_deref().unwrap_or("somebody has changed it meanwhile"));
        };
        // A stopped bench's note only says how it came to be so.
        ensure!(
            bench.note.is_none() || phase == Phase::Stopped,
            "bench {}: {}",
            bench.name,
            bench.note.as_deref().unwrap_or_default()
        );
        if change == Change::Reset {
            say_if_behind(bench);
        }
        say(format_args!("bench {} ({}) is {}", bench.name, bench.id, word(phase)));
        if json { print_json(&lease) } else { Ok(()) }
    }

    pub async fn console(self, client: &Client) -> Result<()> {
        let text =
            client.once(client.request(Method::GET, &["benches", &self.bench, "console"])).await?.bytes().await?;
        if text.is_empty() {
            say("its console has shown nothing, as is usual for a container");
        }
        String::from_utf8_lossy(&anstream::adapter::strip_bytes(&text).into_vec()).lines().try_for_each(print)
    }
}
