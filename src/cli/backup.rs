//! `backup`, `restore` and `move-to-postgres`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::screen::say;
use super::serve::Config;
use crate::installation::backup;

#[derive(clap::Args)]
pub struct Backup {
    /// A new file; it will hold the admin token
    file: PathBuf,
    #[command(flatten)]
    config: Config,
}

impl Backup {
    pub async fn execute(self) -> Result<()> {
        let written = backup::back_up(&self.config.load()?, &self.file).await;
        written.with_context(|| format!("cannot write the backup {}", self.file.display()))?;
        say(format_args!("wrote {}", self.file.display()));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Restore {
    /// What `backup` wrote; it may have been compressed since
    file: PathBuf,
    /// Set aside the SQLite database that is in the data folder
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    config: Config,
}

impl Restore {
    pub async fn execute(self) -> Result<()> {
        let restored = backup::restore(&self.config.load()?, &self.file, self.replace).await;
        let aside = restored.with_context(|| format!("cannot restore {}", self.file.display()))?;
        aside.inspect(|aside| say(format_args!("the former database is now {}", aside.display())));
        say("restored; once a server runs, `benchyard providers` names the machines that the backup doesn't know");
        Ok(())
    }
}

pub async fn move_to_postgres(config: Config) -> Result<()> {
    let former = backup::move_to_postgres(&config.load()?).await.context("cannot move to PostgreSQL")?;
    say(format_args!("moved; start the server. {} is no longer used", former.display()));
    Ok(())
}
