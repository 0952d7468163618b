//! An entry of `providers`.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::units::ByteSize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ProviderKind {
    #[default]
    Podman,
    Libvirt,
    Kubernetes,
    /// Runs nothing: for tests and benchmarks of the server itself.
    #[value(skip)]
    Simulated,
}

/// One shape for all kinds, because a tagged enum loses the positions in error messages.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    pub kind: ProviderKind,
    #[serde(default)]
    pub capacity: Capacity,
    /// Services that `outbound` benches may reach although the fence forbids their address.
    #[serde(default)]
    pub allow: Vec<SocketAddrV4>,
    /// Gives `outbound` benches a network where it can't be fenced.
    #[serde(default)]
    pub unfenced_network: bool,
    /// With several servers: whose host a local provider is on. Default: that of the first to start.
    pub host: Option<String>,
    pub uri: Option<String>,
    pub storage: Option<PathBuf>,
    pub accelerator: Option<Accelerator>,
    pub clone_from: Option<CloneFrom>,
    /// For how many empty pools a paused clone is kept.
    pub start_ahead: Option<usize>,
    /// Default: `KUBECONFIG`, `~/.kube/config`, or the credentials of the server's own pod.
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// Default: the credentials' own.
    pub namespace: Option<String>,
    pub pull_policy: Option<PullPolicy>,
    pub pull_secrets: Option<Vec<String>>,
    pub node_selector: Option<BTreeMap<String, String>>,
    pub tolerations: Option<Vec<Toleration>>,
    pub runtime_class: Option<String>,
    /// What a pod starts from when its image is in no registry.
    pub base_image: Option<String>,
    /// Divides a pod's request for CPUs.
    pub overcommit: Option<NonZeroU32>,
    /// What `outbound` pods may not reach, besides link-local addresses.
    pub private_networks: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum PullPolicy {
    #[serde(alias = "always")]
    Always,
    #[serde(alias = "if_not_present")]
    IfNotPresent,
    #[serde(alias = "never")]
    Never,
}

/// As in a pod's definition, but refusing unknown keys.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Toleration {
    key: Option<String>,
    operator: Option<String>,
    value: Option<String>,
    effect: Option<String>,
    toleration_seconds: Option<i64>,
}

impl ProviderKind {
    pub fn word(self) -> &'static str {
        match self {
            ProviderKind::Podman => "podman",
            ProviderKind::Libvirt => "libvirt",
            ProviderKind::Kubernetes => "kubernetes",
            ProviderKind::Simulated => "simulated",
        }
    }
}

impl Provider {
    pub fn most_ahead(&self) -> usize {
        self.start_ahead.unwrap_or(if self.kind == ProviderKind::Libvirt { 4 } else { 0 })
    }

    pub(super) fn validate(&self, name: &str) -> Result<()> {
        use ProviderKind::{Kubernetes, Libvirt};
        let plain = (1..=20).contains(&name.len())
            && !name.ends_with('-')
            && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        ensure!(plain, "name the provider `{name}` with up to 20 lower-case letters, digits and dashes");
        ensure!(
            name != "vm" && name != "container",
            "`{name}` has a meaning in `runs_on`; give the provider another name"
        );
        for (key, given, kind) in [
            ("uri", self.uri.is_some(), Libvirt),
            ("storage", self.storage.is_some(), Libvirt),
            ("accelerator", self.accelerator.is_some(), Libvirt),
            ("clone_from", self.clone_from.is_some(), Libvirt),
            ("start_ahead", self.start_ahead.is_some(), Libvirt),
            ("kubeconfig", self.kubeconfig.is_some(), Kubernetes),
            ("context", self.context.is_some(), Kubernetes),
            ("namespace", self.namespace.is_some(), Kubernetes),
            ("pull_policy", self.pull_policy.is_some(), Kubernetes),
            ("pull_secrets", self.pull_secrets.is_some(), Kubernetes),
            ("node_selector", self.node_selector.is_some(), Kubernetes),
            ("tolerations", self.tolerations.is_some(), Kubernetes),
            ("runtime_class", self.runtime_class.is_some(), Kubernetes),
            ("base_image", self.base_image.is_some(), Kubernetes),
            ("overcommit", self.overcommit.is_some(), Kubernetes),
            ("private_networks", self.private_networks.is_some(), Kubernetes),
        ] {
            ensure!(
                !given || self.kind == kind,
                "provider `{name}` has `{key}`, which only `kind: {}` takes",
                kind.word()
            );
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Capacity {
    pub cpus: Option<u32>,
    pub memory: Option<ByteSize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    Kvm,
    Emulation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CloneFrom {
    Memory,
    Disk,
}
