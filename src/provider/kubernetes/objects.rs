//! The objects that a bench is made of.

use std::collections::BTreeMap;

use anyhow::Result;
use benchyard_agent::protocol::IN_CONTAINER;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::{Value, from_value, json};

use super::Source;
use crate::guest::{AGENT, LOADER};
use crate::ids::BenchId;
use crate::lab::Network;
use crate::provider::{Context, Machine, short_hash};

/// On all that this provider makes for this installation.
pub const OWNER: &str = "benchyard/owner";
const BENCH: &str = "benchyard/bench";
pub const CONTAINER: &str = "bench";
const PIECES: &str = "/.benchyard-pieces";

/// Where nodes, pods and services usually are.
const PRIVATE: [&str; 4] = ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16"];

/// The loader, then the agent, in pieces that fit a ConfigMap. Each is named by its content.
pub fn pieces() -> impl Iterator<Item = (String, &'static [u8])> {
    [LOADER].into_iter().chain(AGENT.chunks(1_000_000)).map(|piece| (format!("agent-{}", short_hash(piece)), piece))
}

impl Context {
    pub(super) fn object_name(&self, part: &str) -> String {
        format!("{}-{part}", self.prefix)
    }

    fn metadata(&self, name: String, bench: Option<BenchId>) -> Value {
        let mut labels =
            BTreeMap::from([("app.kubernetes.io/managed-by", "benchyard".into()), (OWNER, self.prefix.clone())]);
        labels.extend(bench.map(|bench| (BENCH, bench.to_string())));
        json!({ "name": name, "labels": labels })
    }

    pub(super) fn config_map(&self, part: &str, piece: &[u8]) -> Result<ConfigMap> {
        Ok(ConfigMap {
            metadata: from_value(self.metadata(self.object_name(part), None))?,
            binary_data: Some([(part.into(), ByteString(piece.into()))].into()),
            immutable: Some(true),
            data: None,
        })
    }

    /// Changes with each setting that decides where a pod runs and how it is fenced.
    pub(super) fn shape(&self) -> String {
        let set = &self.settings;
        let fence = json!([set.allow, set.unfenced_network, set.private_networks]);
        short_hash(json!([fence, set.runtime_class, set.node_selector, set.tolerations]).to_string())
    }

    pub(super) fn overcommit(&self) -> u32 {
        self.settings.overcommit.map_or(1, Into::into)
    }

    pub(super) fn pod(&self, machine: &Machine) -> Result<Pod> {
        let (settings, size, pieces) = (&self.settings, machine.size, &machine.origin.parts);
        let image = match from_value(machine.origin.detail.clone())? {
            Source::Registry(reference) => reference,
            Source::Archive(_) | Source::Cached { .. } => settings.base_image.clone().unwrap_or("busybox".into()),
        };
        let mut command: Vec<_> = pieces.iter().map(|piece| format!("{PIECES}/{piece}")).collect();
        command.insert(1, IN_CONTAINER.into());
        let sources: Vec<_> =
            pieces.iter().map(|piece| json!({ "configMap": { "name": self.object_name(piece) } })).collect();
        let secrets: Vec<_> = settings.pull_secrets.iter().flatten().map(|name| json!({ "name": name })).collect();
        let resources = |millis: u32, disk: u64| json!({ "cpu": format!("{millis}m"), "memory": size.memory.to_string(), "ephemeral-storage": disk.to_string() });
        let mut metadata = self.metadata(self.machine_name(machine.bench), Some(machine.bench));
        // An autoscaler would otherwise end a lease to save a node.
        metadata["annotations"] = json!({ "cluster-autoscaler.kubernetes.io/safe-to-evict": "false" });
        Ok(from_value(json!({
            "metadata": metadata,
            "spec": {
                "hostname": machine.hostname,
                "restartPolicy": "Never",
                // With none, the object would be gone while its container still runs.
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "imagePullSecrets": secrets,
                "nodeSelector": settings.node_selector,
                "tolerations": settings.tolerations,
                "runtimeClassName": settings.runtime_class,
                "volumes": [
                    { "name": "pieces", "projected": { "sources": sources, "defaultMode": 0o555 } },
                    { "name": "agent", "emptyDir": {} },
                ],
                "containers": [{
                    "name": CONTAINER,
                    "image": image,
                    "imagePullPolicy": settings.pull_policy,
                    "command": command,
                    "workingDir": "/",
                    "volumeMounts": [
                        { "name": "pieces", "mountPath": PIECES, "readOnly": true },
                        { "name": "agent", "mountPath": std::path::Path::new(IN_CONTAINER).parent() },
                    ],
                    "resources": {
                        "limits": resources(1000 * size.cpus, size.disk),
                        // As with a VM's disk, little of the size is ever written.
                        "requests": resources((1000 * size.cpus).div_ceil(self.overcommit()), size.disk / 10),
                    },
                    // Recipes need root, but only the container's.
                    "securityContext": {
                        "runAsUser": 0,
                        "runAsGroup": 0,
                        "privileged": false,
                        "allowPrivilegeEscalation": false,
                        "capabilities": { "drop": ["NET_RAW", "MKNOD"] },
                        "seccompProfile": { "type": "RuntimeDefault" },
                    },
                }],
            },
        }))?)
    }

    /// A bench's fence. The first rule of each direction is for its lease, see [`Self::among`].
    pub(super) fn policy(&self, machine: &Machine) -> Result<NetworkPolicy> {
        let own = self.among(&[machine.bench]);
        let both = |port: u16| json!([{ "protocol": "TCP", "port": port }, { "protocol": "UDP", "port": port }]);
        let mut egress = vec![json!({ "to": own })];
        if machine.network == Network::Outbound {
            let mut except = self.settings.private_networks.clone().unwrap_or(PRIVATE.map(Into::into).into());
            except.push("169.254.0.0/16".into());
            let open = json!({ "to": [{ "ipBlock": { "cidr": "0.0.0.0/0", "except": except } }] });
            let system =
                json!({ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": "kube-system" } } });
            egress.extend([
                if self.settings.unfenced_network { json!({}) } else { open },
                json!({ "to": [system], "ports": both(53) }),
            ]);
            for allowed in &self.settings.allow {
                let to = json!([{ "ipBlock": { "cidr": format!("{}/32", allowed.ip()) } }]);
                egress.push(json!({ "to": to, "ports": both(allowed.port()) }));
            }
        }
        Ok(from_value(json!({
            "metadata": self.metadata(self.machine_name(machine.bench), Some(machine.bench)),
            "spec": {
                "podSelector": own[0]["podSelector"],
                "policyTypes": ["Ingress", "Egress"],
                "ingress": [{ "from": own }],
                "egress": egress,
            },
        }))?)
    }

    /// These benches' pods, as a policy's peers.
    pub(super) fn among(&self, benches: &[BenchId]) -> Value {
        let listed = json!([{ "key": BENCH, "operator": "In", "values": benches }]);
        json!([{ "podSelector": { "matchLabels": { OWNER: self.prefix }, "matchExpressions": listed } }])
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_piece_fits_a_config_map() {
        assert!(super::pieces().all(|(_, piece)| piece.len() < 1 << 20));
    }
}
