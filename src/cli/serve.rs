//! The commands that read the server's settings.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tracing_subscriber::EnvFilter;

use super::screen::say;
use crate::provider::{self, Images};
use crate::settings::Settings;
use crate::store::LeaseState;
use crate::web::server::{self, Data};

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
    /// Also end leases that are still active
    #[arg(long)]
    force: bool,
}

impl Purge {
    pub async fn execute(self) -> Result<()> {
        let settings = self.config.load()?;
        let Data { store, .. } = &Data::open(&settings.data).await?;
        let now = crate::moment::Moment::now();
        let active = store
            .live_leases()
            .await?
            .iter()
            .filter(|lease| lease.state == LeaseState::Active && lease.deadline > now)
            .count();
        ensure!(
            active == 0 || self.force,
            "{active} leases are active, and their benches would be lost; --force goes ahead"
        );
        // Records first: whatever is then left, by a failure here, the next server sweeps.
        store.forget_machines().await?;
        for (name, provider) in provider::open_all(
            &settings,
            store.installation().await?,
            &settings.data.join("providers"),
            &Images::new(&settings),
        ) {
            let machines =
                provider::purge(&*provider).await.with_context(|| format!("cannot purge provider {name}"))?;
            say(format_args!("removed all snapshots and machines ({machines}) from provider {name}"));
        }
        Ok(())
    }
}
