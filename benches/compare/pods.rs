//! A run on a warm pod, against kubectl on the same cluster and image.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::containers::ROLE;
use crate::memory::cost_of_a_bench;
use crate::{BENCHYARD, Row, Sample, Server, commit, output, seconds, sh};

const CLIENT: &str = env!("CARGO_BIN_EXE_benchyard-client");
const IMAGE: &str = "k8s-lab.invalid/tiny:1";
const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/k8s-lab");

pub fn measure() -> Result<Vec<Row>> {
    let programs = format!("{}/kubernetes/bin", std::env::var("BENCHYARD_PROGRAMS")?);
    let kubeconfig = output(Command::new(LAB).args(["up", "cluster"]).env("K8S_BIN", &programs))?;
    output(Command::new(LAB).args(["import", "cluster", IMAGE, "/run/fixtures/tiny/rootfs.tar"]))?;
    let kubectl = |line: &str| {
        let mut kubectl = Command::new(format!("{programs}/kubectl"));
        output(kubectl.args(["--kubeconfig", &kubeconfig, "--cache-dir", "cache"]).args(line.split(' ')))
    };

    output(Command::new(&*BENCHYARD).args(["init", "."]))?;
    sh("rm lab/roles/* lab/jobs/*")?;
    fs::write("lab/images/tiny.yaml", format!("container: {IMAGE}"))?;

    let provider = format!("kind: kubernetes, kubeconfig: {kubeconfig}, pull_policy: never, overcommit: 8");
    fs::write("benchyard.yaml", format!("providers: {{ cluster: {{ {provider} }} }}"))?;
    commit()?;
    let server = Server::start()?;
    server.at_rest(0)?;
    let cost = cost_of_a_bench("pod", |warm| server.set_warm(ROLE, warm))?;
    server.set_warm(ROLE, 3)?;
    let run_true = |program| {
        Sample::of(21, |_| {
            server.at_rest(3)?;
            seconds(|| server.by_program(program, "run plain -- true"))
        })
    };
    let ours = [
        ("`benchyard-client run -- true`, warm pod", run_true(CLIENT)?),
        ("`benchyard run -- true`, warm pod", run_true(&BENCHYARD)?),
    ];
    server.at_rest(3)?;

    let create = Sample::of(7, |round| {
        seconds(|| {
            kubectl(&format!("run pod-{round} --image {IMAGE} --image-pull-policy Never -- sleep 9999"))?;
            kubectl(&format!("wait pod/pod-{round} --for condition=Ready"))?;
            kubectl(&format!("exec pod-{round} -- true"))
        })
    })?;
    let exec = Sample::of(21, |_| seconds(|| kubectl("exec pod-0 -- true")))?;
    output(Command::new(LAB).args(["down", "cluster"]))?;
    let baselines = [("`kubectl exec true`", exec, 4), ("create a pod, then `kubectl exec true`", create, 30)];
    let rows = |(path, ours): (_, Sample)| {
        baselines.clone().map(|(name, theirs, target)| (path, ours.clone(), name, theirs, "s", target))
    };
    Ok(ours.into_iter().flat_map(rows).map(Row::from).chain([cost]).collect())
}
