//! The .deb, the .rpm and the container image, installed as docs/install.md says.
//! `BENCHYARD_BINARY` names another build to pack, such as a release.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::{Mutex, MutexGuard};
use serde_json::json;

use crate::cluster::Cluster;
use crate::commits::Work;
use crate::git_host::GitHost;
use crate::support::{HOST, OUTSIDE, Ran, Running, fixture, run, source, until};
use crate::yard::tiny;

/// Returns the package's file.
fn package(kind: &str, folder: &Path) -> PathBuf {
    let binary = std::env::var_os("BENCHYARD_BINARY").unwrap_or(env!("CARGO_BIN_EXE_benchyard").into());
    let mut script = Command::new(source("scripts/package"));
    script.arg("--binary").arg(binary).arg("--out").arg(folder).arg(kind);
    run(script.env("DPKG_DEB_COMPRESSOR_TYPE", "none")).text().into()
}

fn mirror() -> String {
    format!("deb [trusted=yes] http://{OUTSIDE}/debian bookworm main")
}

const INSTALL_DEB: &str = "apt-get install --yes --reinstall /root/*.deb";

/// A throw-away Debian root in which systemd runs.
struct Host {
    systemd: Running,
    folder: tempfile::TempDir,
    /// They share the sandbox's network, and so the server's port.
    _alone: MutexGuard<'static, ()>,
}

impl Host {
    /// With the package in `/root`.
    fn with(kind: &str) -> (Host, PathBuf) {
        static PORT: Mutex<()> = Mutex::new(());
        let (alone, folder) = (PORT.lock(), tempfile::tempdir().unwrap());
        let systemd = Running::start(Command::new(source("scripts/sandbox.d/systemd")).arg("boot").arg(folder.path()));
        let host = Host { systemd, folder, _alone: alone };
        let up = |(ran, _): &(Ran, String)| ["running", "degraded"].contains(&ran.out.trim());
        until("systemd", || (host.sh("systemctl is-system-running"), host.systemd.said()), up);
        let file = package(kind, &host.folder.path().join("root/root"));
        (host, file)
    }

    /// As root.
    fn sh(&self, script: &str) -> Ran {
        run(Command::new(source("scripts/sandbox.d/systemd")).arg("sh").arg(self.folder.path()).arg(script))
    }

    fn ok(&self, script: &str) -> String {
        let ran = self.sh(script);
        assert!(ran.status == 0, "{script}\n{}{}\n{}", ran.out, ran.err, self.sh("journalctl -n 60").out);
        ran.out.trim().into()
    }

    /// Makes the busybox role `r` the lab's only one.
    fn shrink_lab(&self, user: &str, lab: &str) {
        self.ok(&format!(
            "cd {lab}; rm roles/* jobs/*; printf '{}' >roles/r.yaml
            echo 'container: {{ rootfs: \"http://{OUTSIDE}/tiny/rootfs.tar\", sha256: \"{}\" }}' >images/tiny.yaml
            runuser -u {user} -- sh -c 'git add -A; git -c user.name=T -c user.email=t@example.com commit -qm tiny'",
            tiny(""),
            &run(Command::new("sha256sum").arg(fixture("tiny/rootfs.tar"))).text()[..64],
        ));
    }

    fn start(&self) {
        self.ok("systemctl enable --now benchyard; benchyard login </var/lib/benchyard/data/admin.token");
    }

    /// Runs a command that restarts the server, and checks that the leased bench `b` took no harm.
    fn restart_by(&self, command: &str) {
        let server = || self.ok("systemctl show --property MainPID benchyard");
        let before = server();
        self.ok(command);
        assert_ne!(server(), before);
        let look = || self.sh(&format!("benchyard exec b -- wget -q -O /dev/null http://{OUTSIDE}/"));
        until("the bench and its network", look, |ran| ran.status == 0);
    }

    /// From the installation to the removal.
    fn live_through(&self, install: &str, upgrade: &str, remove: &str) {
        // Another user's range, which ours must not overlap.
        self.ok("echo other:100000:65536 | tee /etc/subuid >/etc/subgid");
        self.ok(install);
        self.ok("cd /usr/share; test -s bash-completion/completions/benchyard; zgrep -q '^== tokio ' doc/benchyard/notices.gz");
        self.shrink_lab("benchyard", "/var/lib/benchyard/lab");
        self.start();
        assert_eq!(self.ok("stat -c %U /proc/$(systemctl show --value --property MainPID benchyard)"), "benchyard");
        assert_eq!(self.ok("benchyard run r -- echo hello"), "hello");
        self.ok("benchyard lease r --name b; echo '# ours' >>/etc/benchyard/benchyard.yaml");

        self.restart_by(upgrade);
        assert_eq!(self.ok("tail -1 /etc/benchyard/benchyard.yaml"), "# ours");
        assert_eq!(self.ok("grep -h benchyard /etc/subuid /etc/subgid"), ["benchyard:165536:65536"; 2].join("\n"));

        self.ok("systemctl stop benchyard; su - benchyard -c 'benchyard purge --force --config /etc/benchyard/benchyard.yaml'");
        self.ok(&format!("systemctl start benchyard; {remove}"));
        assert_eq!(self.ok("find /etc/systemd /var/lib/systemd /usr/bin -name 'benchyard*'"), "");
        assert_eq!(self.ok("! grep -sx benchyard /proc/[0-9]*/comm"), "");
        self.ok(install);
        self.start();
        assert!(self.ok("benchyard runs").contains("passed"));
    }
}

#[test]
#[ignore = "scripts/test --all"]
fn the_deb_serves_under_systemd_and_keeps_benches_and_data() {
    let (host, _) = Host::with("deb");
    host.live_through(INSTALL_DEB, INSTALL_DEB, "apt-get purge --yes benchyard");

    // The same program, for somebody who wants no service.
    host.ok("systemctl stop benchyard; useradd --create-home tester; su - tester -c 'benchyard init yard'");
    host.shrink_lab("tester", "/home/tester/yard/lab");
    let steps = "set -e; cd yard; benchyard serve >log 2>&1 &
        until grep -qs -e listening -e error log; do sleep 0.1; done
        benchyard login <data/admin.token; benchyard run r -- echo hello";
    assert_eq!(host.ok(&format!("su - tester -c '{steps}'")), "hello");
}

#[test]
#[ignore = "scripts/test --all"]
fn the_debs_starter_lab_boots_systemd_in_rootless_benches() {
    let (host, _) = Host::with("deb");
    host.ok(INSTALL_DEB);
    let settings = format!("images: {{ debian_sources: [\"{}\"] }}", mirror());
    host.ok(&format!("echo '{settings}' >>/etc/benchyard/benchyard.yaml"));
    host.ok("su - benchyard -c 'benchyard doctor --config /etc/benchyard/benchyard.yaml'");
    host.start();
    assert_eq!(host.ok("benchyard run web --wait 1h -- systemctl is-active nginx"), "active");
    host.ok("benchyard run web -- curl -fsS localhost/health");
}

/// No image of the Red Hat family is at hand, so its dependencies are read but not resolved.
#[test]
#[ignore = "scripts/test --all"]
fn the_rpm_does_the_same_on_a_debian_root() {
    let (host, file) = Host::with("rpm");
    let query = |option| run(Command::new("rpm").args(["-qp", option]).arg(&file)).text();
    assert!(["libssl.so.3", "shadow-utils"].iter().all(|name| query("--requires").contains(name)));
    assert!(query("--recommends").contains("podman"));
    assert_eq!(query("--configfiles"), "/etc/benchyard/benchyard.yaml");
    host.ok(&format!("echo '{}' >/etc/apt/sources.list; apt-get update; apt-get install --yes rpm", mirror()));
    host.live_through(
        "rpm --install --nodeps /root/*.rpm",
        "rpm --reinstall --nodeps /root/*.rpm",
        "rpm --erase benchyard",
    );
}

#[test]
#[ignore = "scripts/test --all"]
fn the_image_runs_in_the_cluster_and_makes_benches_there() {
    let (cluster, git) = (Cluster::start(), GitHost::at(HOST));
    let lab = Work::new(git.root.path().join("lab.git"));
    lab.sh(&format!(
        "mkdir images roles; echo 'container: k8s-lab.invalid/tiny:1' >images/tiny.yaml; printf '{}' >roles/r.yaml
        git add .; git commit -qm first",
        tiny("")
    ));
    let folder = PathBuf::from(cluster.sh("pwd").text());
    package("deb", &folder.join("packages"));
    let (deploy, mirror, limits) = (source("deploy"), mirror(), "--ulimit nofile=1024:1024 --ulimit nproc=1024:1024");
    cluster
        .sh(&format!(
            "mmdebstrap --quiet --mode=root --variant=apt bookworm base.tar '{mirror}'
            podman import --quiet base.tar localhost/base
            podman --runtime runc build --network host {limits} --build-arg BASE=localhost/base \\
                --file {}/Containerfile --tag k8s-lab.invalid/benchyard:1 packages
            podman save --quiet --output image.tar k8s-lab.invalid/benchyard:1
            podman rmi k8s-lab.invalid/benchyard:1 localhost/base",
            deploy.display()
        ))
        .exits(0);
    run(cluster.lab("load").arg(folder.join("image.tar"))).exits(0);
    run(cluster.lab("import").args(["k8s-lab.invalid/tiny:1", &fixture("tiny/rootfs.tar")])).exits(0);

    // What an operator fills in, and what this cluster lacks: pulls, kube-proxy and a maker of volumes.
    let node = cluster.sh("kubectl get node lab --output 'jsonpath={.status.addresses[0].address}'").text();
    let api = format!(
        "{{ name: KUBERNETES_SERVICE_HOST, value: {node} }}, {{ name: KUBERNETES_SERVICE_PORT, value: '6443' }}"
    );
    let mut manifest = fs::read_to_string(deploy.join("kubernetes-server.yaml")).unwrap();
    for (written, ours) in [
        (
            "registry.example.com/benchyard:0.1.0",
            format!("k8s-lab.invalid/benchyard:1\n          imagePullPolicy: Never\n          env: [{api}]"),
        ),
        ("https://git.example.com", git.url.clone()),
        ("kind: kubernetes", "kind: kubernetes, pull_policy: never, overcommit: 8".into()),
    ] {
        assert!(manifest.contains(written), "{written}");
        manifest = manifest.replace(written, &ours);
    }
    let on_the_node = json!({ "matchExpressions": [{ "key": "kubernetes.io/hostname", "operator": "Exists" }] });
    let volume = json!({ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": "data" }, "spec": {
        "capacity": { "storage": "1Ti" },
        "accessModes": ["ReadWriteOnce"],
        "local": { "path": folder.join("volume") },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [on_the_node] } },
    } });
    fs::write(folder.join("server.yaml"), format!("{manifest}---\n{volume}")).unwrap();
    let label = "kubectl label namespace benches pod-security.kubernetes.io/warn=restricted --overwrite";
    let applied = cluster.sh(&format!("mkdir volume; {label}; kubectl apply --filename server.yaml")).exits(0);
    assert!(!applied.err.contains("would violate"), "{}", applied.err);

    let inside = |script: &str| {
        let look = || cluster.sh("kubectl get pods; kubectl get events; kubectl logs benchyard-0").out;
        until("a ready server", look, |seen| {
            seen.lines().any(|line| line.starts_with("benchyard-0") && line.contains("1/1"))
        });
        let token = "export BENCHYARD_TOKEN=$(cat /var/lib/benchyard/data/admin.token)";
        cluster.sh(&format!("kubectl exec benchyard-0 -- sh -ec '{token}; {script}'")).text()
    };
    assert_eq!(inside("id -u"), "7070");
    assert_eq!(inside("benchyard run r -- echo hello"), "hello");
    inside("benchyard lease r --name b; benchyard exec b -- touch /kept");
    let pods = cluster.sh("kubectl get pods --output name").text();
    assert!(pods.contains("-cluster-b-"), "{pods}");
    let addresses = "kubectl get endpoints benchyard --output 'jsonpath={.subsets[0].ports[0].port}'";
    until("the service's address", || cluster.sh(addresses).out, |port| port == "7070");

    cluster.sh("kubectl delete pod benchyard-0").exits(0);
    assert!(inside("benchyard exec b -- test -e /kept; benchyard runs").contains("passed"));
}
