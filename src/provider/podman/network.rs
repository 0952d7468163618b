//! A container's network namespace, changed from outside. The container has no capability to undo that.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use tokio::process::Command;

use super::{Podman, host, podman};
use crate::ids::BenchId;
use crate::provider::fence::Policy;
use crate::provider::{Group, program};

impl Podman {
    /// A running container's first process, and whether it has a way out.
    async fn namespace(&self, bench: BenchId) -> Result<Option<(String, bool)>> {
        let format = "--format={{.State.Pid}} {{.HostConfig.NetworkMode}}";
        let found = podman(&["inspect", format, &self.context.machine_name(bench)]).await?;
        let (pid, network) = found.trim().split_once(' ').context("Podman did not name the container's process")?;
        Ok((pid != "0").then(|| (pid.into(), network != "none")))
    }

    async fn inside(&self, pid: &str, program: PathBuf, option: &str, input: &str) -> Result<String> {
        let mut enter = Command::new("nsenter");
        enter.args(["--target", pid, "--net"]);
        if self.host()?.rootless {
            enter.args(["--user", "--preserve-credentials"]);
        }
        program::output(enter.arg(program).args([option, "-"]), input.as_bytes()).await
    }

    /// Puts a container under the current policy.
    pub(super) async fn fence(&self, bench: BenchId) -> Result<()> {
        let policy = Policy::current(&self.context.settings.allow)?;
        if self.fenced.lock().get(&bench) == Some(&policy) {
            return Ok(());
        }
        if let Some((pid, true)) = self.namespace(bench).await? {
            let fenced = self.inside(&pid, host::nft()?, "-f", &policy.nftables()).await;
            fenced.context("cannot fence the container's network")?;
        }
        self.fenced.lock().insert(bench, policy);
        Ok(())
    }

    /// Lays a cable to each other container of the group. With no switch in between, any of them
    /// may stop, and only its own cables go with it.
    pub(super) async fn link(&self, own: usize, group: &Group) -> Result<()> {
        let find = async |bench: &Option<BenchId>| match bench {
            Some(bench) => Ok(self.namespace(*bench).await?.map(|(pid, _)| pid)),
            None => anyhow::Ok(None),
        };
        let pids = futures_util::future::try_join_all(group.benches.iter().map(find)).await?;
        let pid = pids[own].as_ref().context("the container has stopped")?;
        let ip = async |pid: &str, commands: &str| self.inside(pid, host::ip()?, "-batch", commands).await;
        // By the far end's process too: the cable of a container that has just ended may linger.
        let cable = |slot: usize, pid: &str| format!("lease{slot}-{pid}");
        let peers = || {
            pids.iter().enumerate().filter_map(|(slot, pid)| Some((slot, pid.as_ref()?))).filter(|peer| peer.0 != own)
        };

        let _alone = self.joining.lock().await;
        let present = ip(pid, "link show").await?;
        for (slot, other) in peers() {
            let (here, there) = (cable(slot, other), cable(own, pid));
            let mut commands = String::new();
            if !present.contains(&format!(" {here}@")) {
                _ = writeln!(commands, "link add {here} type veth peer name {there} netns {other}");
            }
            let plug = |name: &str, from, to| {
                let (from, to) = (Group::address(from), Group::address(to));
                format!("link set {name} up\nroute replace {to} dev {name} src {from}\n")
            };
            let own_address = |slot| format!("address replace {}/32 dev lo\n", Group::address(slot));
            ip(pid, &(commands + &own_address(own) + &plug(&here, own, slot))).await?;
            ip(other, &(own_address(slot) + &plug(&there, slot, own))).await?;
        }
        Ok(())
    }
}
