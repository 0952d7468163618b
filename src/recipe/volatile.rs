//! What steps leave on a machine that its files don't hold, and that later steps may rely on.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use super::command::Shell;
use crate::guest::Guest;
use crate::progress::plain;

#[derive(Clone, Copy)]
pub enum Volatile {
    /// Those that would not be as they are after a boot.
    Units,
    /// Background processes, temporary files and mounts. The role's services must not be running.
    Leftovers,
}

impl Volatile {
    /// Each in words for the log.
    pub async fn on(self, guest: &Guest) -> Result<BTreeSet<String>> {
        let kind = match self {
            Volatile::Units => "units",
            Volatile::Leftovers => "leftovers",
        };
        let shell = Shell::plain(guest, Some(Duration::from_secs(120)));
        let listed = shell.succeed(include_str!("volatile.sh"), &[kind]).await?.stdout;
        Ok(String::from_utf8_lossy(&listed).lines().map(plain).collect())
    }
}
