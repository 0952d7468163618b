//! A PostgreSQL server, with its default settings.

use std::process::{Child, Command, Stdio};

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{sh, until};

pub struct Database {
    server: Child,
    /// Holds its socket.
    pub folder: TempDir,
}

impl Database {
    pub async fn start() -> Result<Database> {
        let (folder, script) = (tempfile::tempdir()?, concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/postgres"));
        let server = Command::new(script).arg("serve").arg(folder.path()).stderr(Stdio::null()).spawn()?;
        let ready = format!("$BENCHYARD_PROGRAMS/postgres/bin/pg_isready -h {} -U benchyard", folder.path().display());
        let database = Database { server, folder };
        until("PostgreSQL", async || sh(&ready)).await.map(|_| database)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        _ = kill_process(Pid::from_child(&self.server), Signal::QUIT);
        _ = self.server.wait();
    }
}
