//! The commands that read the server's settings.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tracing_subscriber::EnvFilter;

use super::screen::say;
use crate::installation::Alone;
use crate::moment::Moment;
use crate::provider::{self, Images};
use crate::settings::Settings;
use crate::store::Slot;
use crate::web::server;

#[derive(clap::Args)]
pub struct Config {
    /// The server's settings
    #[arg(long, value_name = "FILE", default_value = "benchyard.yaml", env = "BENCHYARD_CONFIG")]
    config: PathBuf,
}

impl Config {
    pub fn load(&self) -> Result<Settings> {
        Settings::load(&self.config)
    }
}

#[derive(clap::Args)]
#[command(after_help = "Logs go to stderr, with --json as one object a line. BENCHYARD_LOG=debug shows more.")]
pub struct Serve {
    #[command(flatten)]
    config: Config,
}

impl Serve {
    pub async fn execute(self, json: bool) -> Result<()> {
        let levels = EnvFilter::try_from_env("BENCHYARD_LOG").unwrap_or_else(|_| "benchyard=info".into());
        let logs = tracing_subscriber::fmt().with_env_filter(levels).with_writer(std::io::stderr).with_target(false);
        match json {
            true => logs.json().flatten_event(true).init(),
            false => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        }
        server::serve(self.config.load()?).await
    }
}

#[derive(clap::Args)]
pub struct Purge {
    #[command(flatten)]
    config: Config,
    /// Only this one; if it is no longer in the settings, its machines are just forgotten
    #[arg(long)]
    provider: Option<String>,
    /// Also end leases that are still active
    #[arg(long)]
    force: bool,
}

impl Purge {
    pub async fn execute(self) -> Result<()> {
        let settings = self.config.load()?;
        let mut alone = Alone::open(&settings).await?;
        let purged = self.purge(&settings, &mut alone).await;
        alone.close().await.and(purged)
    }

    async fn purge(self, settings: &Settings, alone: &mut Alone) -> Result<()> {
        let store = alone.store.clone();
        let (snapshots, _) = store.machines().await?;
        let mut names: BTreeSet<_> =
            settings.providers.keys().chain(snapshots.iter().map(|snapshot| &snapshot.provider)).collect();
        names.retain(|name| self.provider.as_ref().is_none_or(|only| only == *name));
        ensure!(
            !names.is_empty(),
            "there is no provider {} in the settings or in the database; check its name",
            self.provider.unwrap_or_default()
        );
        let there = |slot: &Slot| slot.provider.as_ref().is_some_and(|provider| names.contains(provider));
        let active = store
            .live_leases()
            .await?
            .iter()
            .filter(|lease| lease.deadline > Moment::now() && lease.slots.iter().any(there))
            .count();
        ensure!(active == 0 || self.force, "the benches of active leases ({active}) would be lost; --force goes ahead");
        // Records first: whatever is then left, by a failure here, the next server sweeps.
        for name in &names {
            store.forget_provider(name).await?;
        }
        let providers = provider::open_all(
            settings,
            store.installation().await?,
            &settings.data.join("providers"),
            &Images::new(settings),
        );
        for name in names {
            let elsewhere = alone.unsettle(settings, name).await?.is_some();
            let Some((_, provider)) = providers.iter().find(|(known, _)| known == name && !elsewhere) else {
                say(format_args!("forgot provider {name}; any machines that it still has are yours to remove"));
                continue;
            };
            let machines =
                provider::purge(&**provider).await.with_context(|| format!("cannot purge provider {name}"))?;
            say(format_args!("removed all snapshots and machines ({machines}) from provider {name}"));
        }
        Ok(())
    }
}
