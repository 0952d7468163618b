//! A Kubernetes cluster of a test's own, which the server may use with the documented rights alone.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::{Value, json};

use crate::support::{Ran, program, run, source};

pub struct Cluster(tempfile::TempDir);

fn programs() -> PathBuf {
    program("kubernetes/bin")
}

impl Cluster {
    pub fn start() -> Cluster {
        static NEXT: AtomicU8 = AtomicU8::new(0);
        let cluster = Cluster(tempfile::tempdir().unwrap());
        let net = format!("10.213.{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let settings = [("K8S_LAB_NET", net.as_str()), ("K8S_LAB_REACH", "198.51.100.0/24")];
        run(cluster.lab("up").envs(settings).env("K8S_BIN", programs())).exits(0);
        cluster
            .sh(&format!(
                "kubectl create namespace benches
                kubectl label namespace benches pod-security.kubernetes.io/enforce=baseline
                kubectl apply --validate=false --filename {}
                cp $KUBECONFIG server
                token=$(kubectl create token benchyard)
                kubectl --kubeconfig server config set-credentials benchyard --token $token
                kubectl --kubeconfig server config set-context --current --user benchyard
                kubectl --kubeconfig server config delete-user admin",
                source("deploy/kubernetes.yaml").display()
            ))
            .exits(0);
        cluster
    }

    pub fn lab(&self, verb: &str) -> Command {
        let mut command = Command::new(source("scripts/k8s-lab"));
        command.arg(verb).arg(self.0.path().join("lab"));
        command
    }

    /// The provider's.
    pub fn settings(&self) -> Value {
        json!({
            "kind": "kubernetes",
            "kubeconfig": self.0.path().join("server"),
            "namespace": "benches",
            "pull_policy": "never",
            "base_image": "k8s-lab.invalid/pause:1",
            "overcommit": 8,
        })
    }

    /// A script in which `kubectl` is the cluster's admin, in the benches' namespace.
    pub fn sh(&self, script: &str) -> Ran {
        let kubectl =
            format!("kubectl() {{ {}/kubectl --cache-dir cache --namespace benches \"$@\"; }}", programs().display());
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{kubectl}\n{script}")]).current_dir(&self.0);
        run(shell.env("KUBECONFIG", self.0.path().join("lab/kubeconfig")))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        run(&mut self.lab("down"));
    }
}
