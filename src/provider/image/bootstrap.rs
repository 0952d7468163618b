//! Builds an image from Debian's packages, by `bootstrap.sh`.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::lab::Bootstrap;
use crate::progress::{Progress, Tail, plain};
use crate::provider::{MachineKind, program};
use crate::settings;

const SCRIPT: &str = include_str!("bootstrap.sh");
const EVERYWHERE: &str = "systemd,systemd-sysv,dbus,procps,iproute2,ca-certificates";
const IN_VMS: &str = "udev,linux-image-cloud-amd64,initramfs-tools,zstd,grub-pc-bin,grub-common,fdisk,e2fsprogs";
const DEADLINE: Duration = Duration::from_secs(3600);

/// `bootstrap.sh` with its arguments for one image.
pub struct Script {
    /// Kind, suite, packages, then the sources.
    arguments: Vec<String>,
    proxy: Option<String>,
}

/// In namespaces of its own, so that its mounts and processes end with it, and it with us.
fn script(arguments: &[String]) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]);
    if !rustix::process::geteuid().is_root() {
        command.args(["--map-auto", "--map-root-user"]);
    }
    command.args(["sh", "-euc", SCRIPT, "bootstrap"]).args(arguments);
    // The server's own variables may hold secrets, and packages' scripts would see them.
    command.env_clear().env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

/// Tries the namespaces and looks for the tools, building nothing.
pub async fn check(kind: MachineKind) -> Result<()> {
    program::output(&mut script(&[kind.word().into()]), b"").await.map(drop)
}

impl Script {
    pub fn new(spec: &Bootstrap, kind: MachineKind, settings: &settings::Images) -> Script {
        let own = [EVERYWHERE].into_iter().chain((kind == MachineKind::Vm).then_some(IN_VMS));
        let packages = own.chain(spec.packages.iter().map(String::as_str)).collect::<Vec<_>>().join(",");
        let sources = settings.debian_sources.iter().map(|source| source.replace("{suite}", &spec.debian));
        let arguments = [kind.word().into(), spec.debian.clone(), packages].into_iter().chain(sources).collect();
        Script { arguments, proxy: settings.proxy.clone() }
    }

    pub fn key(&self) -> String {
        format!("{:?}{SCRIPT}", self.arguments)
    }

    pub async fn build(&self, file: &Path, progress: &Progress) -> Result<()> {
        let title = format!("building the Debian {} image", self.arguments[1]);
        progress.begin(&title);
        let mut command = script(&self.arguments);
        for name in ["http_proxy", "https_proxy", "no_proxy"] {
            let set = self.proxy.clone().filter(|_| name != "no_proxy");
            command.envs(set.or(std::env::var(name).ok()).map(|value| (name, value)));
        }
        command.current_dir(file.parent().context("the image has no folder")?);
        let mut child = program::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()))?;
        let mut lines = BufReader::new(child.stderr.take().context("no pipe")?).split(b'\n');
        let mut tail = Tail::default();
        let follow = async {
            while let Some(line) = lines.next_segment().await? {
                let line = plain(String::from_utf8_lossy(&line).trim_end());
                progress.log(format_args!("  {line}"));
                tail.push(format!("{line}\n").as_bytes());
                if let Some(stage) = line.strip_prefix("I: ").filter(|stage| stage.ends_with("...")) {
                    progress.doing(format_args!("{title}: {}", stage.trim_end_matches('.')));
                }
            }
            child.wait().await
        };
        let status =
            tokio::time::timeout(DEADLINE, follow).await.with_context(|| format!("{title} took over an hour"))??;
        ensure!(status.success(), "{title} failed{tail}");
        Ok(())
    }
}
