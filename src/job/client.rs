//! The client-only program, which lies beside the server's.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use benchyard_agent::protocol::Access;

use crate::guest::Guest;
use crate::pool::Refusal;

pub fn client_program() -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name("benchyard-client");
    let missing = "this server offers no client; put `benchyard-client`, which is built with it, beside its program";
    ensure!(path.is_file(), Refusal::NotFound(missing.into()));
    Ok(path)
}

/// The program alone: no token goes with it.
pub(super) async fn put_on(guest: &Guest) -> Result<()> {
    let program = tokio::fs::read(client_program()?).await.context("cannot read the client")?;
    guest.put_directory("/usr/local/bin", Access::default()).await?;
    guest.put_file("/usr/local/bin/benchyard", &program, Access { mode: Some(0o755), ..Access::default() }).await?;
    Ok(())
}
