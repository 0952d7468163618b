//! What a warm Podman container costs.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::memory::cost_of_a_bench;
use crate::{BENCHYARD, Row, Server, commit, output, sh};

pub const ROLE: &str = "image: tiny\nsize: { memory: 128MiB }";

/// With the tiny image, and no role.
pub fn serve() -> Result<Server> {
    output(Command::new(&*BENCHYARD).args(["init", "."]))?;
    sh("rm lab/roles/* lab/jobs/*")?;
    fs::write("lab/images/tiny.yaml", "container: { rootfs: /run/fixtures/tiny/rootfs.tar }")?;
    fs::write("benchyard.yaml", "providers: { here: { kind: podman, capacity: { cpus: 8 } } }")?;
    commit()?;
    let server = Server::start()?;
    server.at_rest(0)?;
    Ok(server)
}

pub fn measure() -> Result<Vec<Row>> {
    let server = serve()?;
    Ok(vec![cost_of_a_bench("container", |warm| server.set_warm(ROLE, warm))?])
}
