//! Memory snapshots. The RAM stays in its file, which clones map privately; a migration that
//! skips shared memory carries only the devices' state, a few hundred kilobytes.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::json;
use virt::domain::Domain;

use super::monitor;
use crate::ids::FreezeId;

const DEADLINE: Duration = Duration::from_secs(60);

pub fn ram_part(snapshot: FreezeId) -> String {
    format!("{snapshot}.ram")
}

pub fn state_part(snapshot: FreezeId) -> String {
    format!("{snapshot}.state")
}

pub fn save(paused: &Domain, to: &Path) -> Result<()> {
    let file = File::create(to)?;
    migrate(paused, "migrate", &file)?;
    Ok(file.sync_all()?)
}

pub fn load(waiting: &Domain, from: &Path) -> Result<()> {
    migrate(waiting, "migrate-incoming", &File::open(from).with_context(|| format!("cannot read {}", from.display()))?)
}

fn migrate(domain: &Domain, command: &str, state: &File) -> Result<()> {
    monitor::execute(
        domain,
        "migrate-set-capabilities",
        json!({ "capabilities": [{ "capability": "x-ignore-shared", "state": true }] }),
    )?;
    monitor::pass(domain, "state", state)?;
    monitor::execute(domain, command, json!({ "uri": "fd:state" }))?;
    let started = Instant::now();
    loop {
        let migration = monitor::execute(domain, "query-migrate", json!({}))?;
        match migration["status"].as_str() {
            Some("completed") => return Ok(()),
            Some("failed" | "cancelled") => bail!("QEMU gave up: {}", migration["error-desc"]),
            _ if started.elapsed() > DEADLINE => bail!("QEMU did not finish within {DEADLINE:?}"),
            _ => std::thread::sleep(Duration::from_millis(2)),
        }
    }
}
