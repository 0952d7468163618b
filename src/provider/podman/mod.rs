//! Containers on the local Podman, as root or rootless. A snapshot is a committed image.

mod host;
mod network;

use std::collections::HashMap;
use std::process::Stdio;

use anyhow::{Context as _, Result, bail};
use async_trait::async_trait;
use benchyard_agent::protocol::IN_CONTAINER;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::io::AsyncBufReadExt;
use tokio::process::Command;

use super::fence::Policy;
use super::{
    Context, Group, Holds, Inspection, Inventory, Joined, Machine, MachineKind, Origin, Outbound, Part, Provider,
    program,
};
use crate::guest::Channel;
use crate::ids::BenchId;
use crate::lab::{ContainerImage, Image, ImageSource};
use crate::progress::{Progress, Tail};
use host::Host;

pub struct Podman {
    context: Context,
    host: Mutex<Option<Host>>,
    importing: tokio::sync::Mutex<()>,
    joining: tokio::sync::Mutex<()>,
    /// The policy that each container is known to be under.
    fenced: Mutex<HashMap<BenchId, Policy>>,
}

async fn podman(arguments: &[&str]) -> Result<String> {
    program::output(Command::new("podman").args(arguments), b"").await
}

/// A listing fails if anybody removes one of its entries meanwhile, so it is repeated.
async fn listing(arguments: &[&str]) -> Result<String> {
    let mut repeats = 0..5;
    loop {
        match podman(arguments).await {
            Err(_) if repeats.next().is_some() => tokio::time::sleep(std::time::Duration::from_millis(200)).await,
            listed => return listed,
        }
    }
}

impl Podman {
    pub(super) fn new(context: Context) -> Podman {
        Podman {
            context,
            host: Mutex::default(),
            importing: Default::default(),
            joining: Default::default(),
            fenced: Mutex::default(),
        }
    }

    fn host(&self) -> Result<Host> {
        self.host.lock().clone().context("Podman has not answered yet")
    }

    fn repository(&self) -> String {
        format!("localhost/{}", self.context.prefix.trim_end_matches('-'))
    }

    fn reference(&self, part: &str) -> String {
        format!("{}:{part}", self.repository())
    }

    /// Podman, for a command that starts a container.
    fn starter(&self) -> Command {
        let mut podman = Command::new("podman");
        // Under systemd, this variable makes Podman leave the container's monitor in our unit.
        podman.env_remove("INVOCATION_ID");
        // That monitor leaves a file in its working folder when a container runs out of memory.
        podman.current_dir(&self.context.folder);
        podman
    }

    async fn pull(&self, reference: &str, progress: &Progress) -> Result<Origin> {
        progress.begin(format_args!("pulling {reference}"));
        // A tag may have moved; without a registry, the copy that is here serves.
        let pulled = match reference.starts_with("localhost/") {
            true => Ok(String::new()),
            false => podman(&["pull", "--quiet", "--", reference]).await,
        };
        let id = podman(&["image", "inspect", "--format={{.Id}}", "--", reference]).await;
        let id = id
            .or_else(|missing| pulled.and(Err(missing)))
            .with_context(|| format!("cannot get the image {reference}"))?;
        Ok(Origin {
            holds: Holds::Image,
            image_digest: format!("sha256:{}", id.trim()),
            parts: Vec::new(),
            detail: id.trim().into(),
        })
    }
}

#[async_trait]
impl Provider for Podman {
    fn kind(&self) -> MachineKind {
        MachineKind::Container
    }

    async fn inspect(&self) -> Result<Inspection> {
        let (host, inspection) = Host::inspect(&self.context).await?;
        let outbound = host.outbound;
        *self.host.lock() = Some(host);
        // The host's addresses may have changed under running benches.
        if outbound == Outbound::Fenced {
            let benches: Vec<_> = self.fenced.lock().keys().copied().collect();
            for bench in benches {
                if let Err(error) = self.fence(bench).await {
                    tracing::warn!(%bench, "cannot renew a fence: {error:#}");
                }
            }
        }
        Ok(inspection)
    }

    async fn prepare(&self, image: &Image, progress: &Progress) -> Result<Origin> {
        if let ImageSource::ReadyMade { container: Some(ContainerImage::Reference(name)), .. } = &image.source {
            return self.pull(name, progress).await;
        }
        let file = self.context.images.root_file_system(image, progress).await?;
        let part = format!("image-{}", &file.sha256[..24]);
        let reference = self.reference(&part);
        let _alone = self.importing.lock().await;
        if podman(&["image", "exists", &reference]).await.is_err() {
            progress.begin("importing the image into Podman");
            // Or two servers could make one image of the same archive, and Podman lose one of its names.
            let label = format!("--change=LABEL benchyard={}", self.context.prefix);
            program::output(
                Command::new("podman").args(["import", "--quiet", &label]).arg(&file.path).arg(&reference),
                b"",
            )
            .await?;
        }
        Ok(Origin {
            holds: Holds::Image,
            image_digest: format!("sha256:{}", file.sha256),
            parts: vec![part],
            detail: reference.into(),
        })
    }

    async fn create(&self, machine: &Machine) -> Result<()> {
        let host = self.host()?;
        let outbound = host.outbound.for_role(machine.network);
        let mut run = self.starter();
        run.args(["run", "--detach", "--pull=never", "--user=0", "--workdir=/", "--no-healthcheck"]);
        run.args(host.needs_runc.then_some("--runtime=runc"));
        run.args(["--name", &self.context.machine_name(machine.bench), "--hostname", &machine.hostname]);
        // Volumes would stay out of the snapshot, and the host's proxy settings may hold a login.
        run.args(["--image-volume=ignore", "--http-proxy=false", "--log-driver=k8s-file", "--log-opt=max-size=1m"]);
        // Raw sockets would pass under the fence.
        run.args(["--cap-drop=NET_RAW", "--cap-drop=NET_ADMIN"]);
        run.arg(if outbound == Outbound::Cut { "--network=none" } else { "--network=slirp4netns:enable_ipv6=false" });
        // Podman's own defaults fail where the hard limits are lower and can't be raised.
        // Podman lowers its own limit on processes to the kernel's.
        let pid_max = std::fs::read_to_string("/proc/sys/kernel/pid_max")?.trim().parse()?;
        for (name, resource, most) in [("nofile", Resource::Nofile, 1 << 20), ("nproc", Resource::Nproc, pid_max)] {
            run.arg(format!("--ulimit={name}={0}:{0}", getrlimit(resource).maximum.unwrap_or(most).min(most)));
        }
        run.args(host.lacks_pids.then_some("--pids-limit=-1"));
        if host.limits_cpus {
            run.arg(format!("--cpus={}", machine.size.cpus.min(host.cpus)));
        }
        if host.limits_memory {
            run.arg(format!("--memory={}", machine.size.memory));
        }
        run.arg(format!("--volume={}:{IN_CONTAINER}:ro,z", host.agent.display())).args(["--entrypoint", IN_CONTAINER]);
        run.arg(if host.runs_systemd { "--systemd=always" } else { "--tmpfs=/run:exec" });
        run.arg(machine.origin.detail.as_str().context("the snapshot names no image")?);
        program::output(run.arg(if host.runs_systemd { "init-systemd" } else { "init" }), b"").await?;
        Ok(())
    }

    async fn connect(&self, bench: BenchId) -> Result<Channel> {
        // Until the first connection only the agent runs, so nothing starts before the fence stands.
        if self.host()?.outbound == Outbound::Fenced {
            // It may have been started anew, in a new network namespace.
            self.fenced.lock().remove(&bench);
            self.fence(bench).await?;
        }
        let mut exec = Command::new("podman");
        exec.current_dir(&self.context.folder);
        exec.args([
            "exec",
            "--interactive",
            "--detach-keys=",
            &self.context.machine_name(bench),
            IN_CONTAINER,
            "relay",
        ]);
        let mut relay = program::spawn(exec.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let (Some(to), Some(from), Some(complaints)) = (relay.stdin.take(), relay.stdout.take(), relay.stderr.take())
        else {
            bail!("no pipes")
        };
        // The relay ends when its input does.
        tokio::spawn(async move {
            let mut complaints = tokio::io::BufReader::new(complaints);
            if let Ok(first @ [_, ..]) = complaints.fill_buf().await {
                tracing::debug!(%bench, "podman exec said:{}", Tail::of(first));
            }
            _ = tokio::io::copy(&mut complaints, &mut tokio::io::sink()).await;
            relay.wait().await
        });
        Ok(Channel { from: Box::new(from), to: Box::new(to) })
    }

    async fn is_running(&self, bench: BenchId) -> Result<bool> {
        let filter = format!("--filter=name=^{}$", self.context.machine_name(bench));
        Ok(!listing(&["ps", "--quiet", "--all", "--filter=status=running", "--filter=status=paused", &filter])
            .await?
            .trim()
            .is_empty())
    }

    async fn stop(&self, bench: BenchId) -> Result<()> {
        self.fenced.lock().remove(&bench);
        podman(&["stop", "--ignore", "--time=0", &self.context.machine_name(bench)]).await.map(drop)
    }

    async fn start(&self, machine: &Machine) -> Result<()> {
        program::output(self.starter().args(["start", &self.context.machine_name(machine.bench)]), b"").await.map(drop)
    }

    async fn join(&self, bench: BenchId, group: &Group) -> Result<Joined> {
        self.link(group.slot_of(bench)?, group).await.map(|()| group.by_slot(None))
    }

    async fn console(&self, bench: BenchId) -> Result<Vec<u8>> {
        let logs = Command::new("podman").args(["logs", &self.context.machine_name(bench)]).output().await?;
        Ok([logs.stdout, logs.stderr].concat())
    }

    fn freezes(&self) -> Holds {
        Holds::Files
    }

    async fn freeze(&self, machine: &Machine) -> Result<Origin> {
        let part = machine.becomes.context("the machine was not made to be frozen")?.to_string();
        let reference = self.reference(&part);
        podman(&["commit", "--quiet", &self.context.machine_name(machine.bench), &reference]).await?;
        let parts = [&machine.origin.parts[..], &[part]].concat();
        Ok(Origin { holds: Holds::Files, parts, detail: reference.into(), ..machine.origin.clone() })
    }

    async fn destroy(&self, bench: BenchId) -> Result<()> {
        self.fenced.lock().remove(&bench);
        podman(&["rm", "--force", "--ignore", "--time=0", "--volumes", &self.context.machine_name(bench)])
            .await
            .map(drop)
    }

    async fn list(&self) -> Result<Inventory> {
        // `--external` adds what a killed `podman run` left in storage.
        let containers = listing(&["ps", "--all", "--external", "--format={{.Names}}"]).await?;
        let images = listing(&["images", "--format={{.Repository}}:{{.Tag}}"]).await?;
        let ours = self.reference("");
        Ok(Inventory {
            machines: containers.lines().filter_map(|name| self.context.bench_named(name)).collect(),
            parts: images.lines().filter_map(|image| Some(Part { name: image.strip_prefix(&ours)?.into() })).collect(),
        })
    }

    /// Only its own layer, as the image below is shared.
    async fn size(&self, part: &Part) -> Result<u64> {
        let layers = podman(&["history", "--format=json", &self.reference(&part.name)]).await?;
        serde_json::from_str::<serde_json::Value>(&layers)?[0]["size"].as_u64().context("Podman lists no layer")
    }

    async fn remove(&self, part: &Part) -> Result<()> {
        podman(&["rmi", "--ignore", &self.reference(&part.name)]).await.map(drop)
    }
}
