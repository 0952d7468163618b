//! What the local Podman can do.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;

use super::podman;
use crate::guest::AGENT;
use crate::provider::{Context, Inspection, Outbound};

#[derive(Clone)]
pub struct Host {
    pub rootless: bool,
    pub cpus: u32,
    pub runs_systemd: bool,
    pub limits_cpus: bool,
    pub limits_memory: bool,
    /// Podman limits processes by default, and fails where cgroups can't.
    pub lacks_pids: bool,
    pub outbound: Outbound,
    /// Instead of Podman's default runtime.
    pub needs_runc: bool,
    /// The file that containers mount.
    pub agent: PathBuf,
}

#[derive(Deserialize)]
struct Info {
    host: HostInfo,
    store: Storage,
    version: Version,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Storage {
    graph_driver_name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HostInfo {
    cpus: u32,
    mem_total: u64,
    cgroup_version: String,
    cgroup_controllers: Option<Vec<String>>,
    service_is_remote: bool,
    security: Security,
    oci_runtime: Runtime,
}

#[derive(Deserialize)]
struct Runtime {
    name: String,
}

#[derive(Deserialize)]
struct Security {
    rootless: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Version {
    version: String,
}

/// In `PATH` or in `sbin`, which an ordinary user's `PATH` lacks.
fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|dir| dir.join(program))
        .find(|file| file.exists())
}

pub fn ip() -> Result<PathBuf> {
    find("ip").context("ip is missing; install iproute2")
}

pub fn nft() -> Result<PathBuf> {
    find("nft").context("nft is missing; install nftables")
}

impl Host {
    pub async fn inspect(context: &Context) -> Result<(Host, Inspection)> {
        let Info { host, store, version } =
            serde_json::from_str(&podman(&["info", "--format=json"]).await?).context("cannot read `podman info`")?;
        ensure!(
            !host.service_is_remote,
            "this Podman is a client of a remote service; run the server where the containers run"
        );
        let rootless = host.security.rootless;
        // crun refuses a host that has controllers in both versions of cgroups.
        let hybrid = std::fs::read_to_string("/sys/fs/cgroup/unified/cgroup.controllers")
            .is_ok_and(|names| !names.trim().is_empty());
        let needs_runc = !rootless && hybrid && host.oci_runtime.name == "crun";
        ensure!(!needs_runc || find("runc").is_some(), "crun can't use this host's hybrid cgroups; install runc");
        let has_cgroups = !rootless || host.cgroup_version == "v2";
        let controls = |name: &str| has_cgroups && host.cgroup_controllers.iter().flatten().any(|has| has == name);
        let mut inspection = Inspection {
            capacity: context.capacity(host.cpus, host.mem_total),
            fingerprint: format!("podman rootless={rootless}"),
            findings: vec![
                format!("Podman {}, {}", version.version, if rootless { "rootless" } else { "as root" }),
                "clones start from a snapshot's files, and then start their services".into(),
            ],
            ..Inspection::default()
        };
        if !has_cgroups {
            inspection.notices.push("rootless containers on cgroup v1 get no limits and no systemd, so the agent supervises each service's ExecStart".into());
        } else if !controls("cpu") || !controls("memory") {
            inspection.notices.push("a role's `size` is counted but not enforced; delegate the cpu and memory controllers of cgroup v2 to this user".into());
        }
        if store.graph_driver_name == "vfs" {
            inspection.notices.push("every container copies its whole image, because Podman stores with vfs; set `driver = \"overlay\"` in its storage.conf".into());
        }
        let outbound = match (find("slirp4netns"), nft()) {
            (Some(_), Ok(_)) => Outbound::Fenced,
            (Some(_), Err(why)) => context.without_fence(&why.to_string(), &mut inspection),
            (None, _) => {
                inspection.cut_off("benches get no network, because slirp4netns is missing; install it".into())
            }
        };
        inspection.fingerprint +=
            &format!(" systemd={has_cgroups} agent={} {outbound:?}", benchyard_agent::protocol::VERSION);
        let agent = install_agent(context).context("cannot write the agent into the data folder")?;
        let host = Host {
            rootless,
            cpus: host.cpus,
            runs_systemd: has_cgroups,
            limits_cpus: controls("cpu"),
            limits_memory: controls("memory"),
            lacks_pids: has_cgroups && !controls("pids"),
            outbound,
            needs_runc,
            agent,
        };
        Ok((host, inspection))
    }
}

/// Replaced, never rewritten: running containers keep the file that they mounted.
fn install_agent(context: &Context) -> Result<PathBuf> {
    let path = context.folder.join("agent");
    if std::fs::read(&path).ok().as_deref() != Some(AGENT) {
        std::fs::create_dir_all(&context.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&context.folder)?;
        file.write_all(AGENT)?;
        file.as_file().set_permissions(std::fs::Permissions::from_mode(0o755))?;
        file.persist(&path)?;
    }
    Ok(path)
}
