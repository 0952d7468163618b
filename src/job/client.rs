//! The client-only program, which lies beside the server's.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use benchyard_agent::frame::produced_by;
use tokio_util::io::StreamReader;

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
    let mut program = File::open(client_program()?).context("cannot read the client")?;
    let archive = produced_by(move |to| {
        let mut archive = tar::Builder::new(to);
        archive.append_file("benchyard", &mut program).and_then(|()| archive.finish())
    });
    guest.unpack("/usr/local/bin", None, StreamReader::new(Box::pin(archive))).await?;
    Ok(())
}
