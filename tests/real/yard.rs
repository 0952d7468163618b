//! One server with its lab. Dropping it purges it, and fails the test if anything is left.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::http::Client;
use crate::support::{Gate, OUTSIDE, Ran, Running, fixture, run, until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavour {
    Podman,
    Rootless,
    Libvirt,
    /// `qemu:///session`, as an ordinary user.
    Session,
    /// The slower way of cloning.
    FromDisk,
    /// Reached as another host would be.
    Remote,
    Kubernetes,
}

impl Flavour {
    pub fn is_vm(self) -> bool {
        !matches!(self, Flavour::Podman | Flavour::Rootless | Flavour::Kubernetes)
    }

    pub fn settings(self) -> Value {
        let mut provider = match self {
            Flavour::Podman | Flavour::Rootless => return json!({ "kind": "podman" }),
            Flavour::Kubernetes => return json!({ "kind": "kubernetes" }),
            Flavour::Libvirt => json!({ "clone_from": "memory" }),
            Flavour::Session => json!({}),
            Flavour::FromDisk => json!({ "clone_from": "disk" }),
            Flavour::Remote => {
                let relay = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/real/remote-shell");
                json!({ "uri": format!("qemu+ssh://elsewhere/system?command={}", relay.display()) })
            }
        };
        provider["kind"] = "libvirt".into();
        // The same on every machine, and without the seconds of trying KVM.
        provider["accelerator"] = "emulation".into();
        // So that tests can count machines.
        provider["start_ahead"] = 0.into();
        provider
    }

    /// A program as the user who runs the server.
    pub fn command(self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        if !matches!(self, Flavour::Rootless | Flavour::Session) {
            return Command::new(program);
        }
        let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/as-user"));
        command.arg(program).env("STORAGE_DRIVER", "overlay");
        command
    }

    pub fn sh(self, script: &str) -> Ran {
        run(self.command("sh").args(["-ec", script]).current_dir("/tmp"))
    }
}

/// A copy that the unprivileged user can run, wherever the checkout is.
pub fn shared_copy(program: &Path) -> PathBuf {
    let copy = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o755))
        .tempdir()
        .unwrap()
        .keep()
        .join("benchyard");
    // By another process: one of ours that forks while the copy is open would make it busy.
    run(Command::new("cp").arg(program).arg(&copy)).exits(0);
    copy
}

pub fn benchyard() -> &'static Path {
    static COPY: OnceLock<PathBuf> = OnceLock::new();
    let program = std::env::var("BENCHYARD_BINARY").unwrap_or(env!("CARGO_BIN_EXE_benchyard").into());
    COPY.get_or_init(|| shared_copy(program.as_ref()))
}

pub fn tiny_image() -> String {
    let [disk, kernel, initrd, rootfs] =
        ["disk.qcow2", "vmlinuz", "initrd", "rootfs.tar"].map(|file| fixture(&format!("tiny/{file}")));
    format!(
        "vm: {{ disk: {disk}, kernel: {kernel}, initrd: {initrd}, cmdline: console=ttyS0 quiet root=/dev/vda }}\ncontainer: {{ rootfs: {rootfs} }}\n"
    )
}

/// A role on the tiny image.
pub fn tiny(more: &str) -> String {
    format!("image: tiny\nsize: {{ memory: 128MiB }}\n{more}\n")
}

pub struct Yard {
    pub flavour: Flavour,
    pub gate: Gate,
    pub url: String,
    dir: tempfile::TempDir,
    server: Option<Running>,
    /// Starts the name of all that the installation makes.
    pub prefix: String,
    pub cluster: Option<Cluster>,
    /// For the server.
    pub variables: Vec<(&'static str, String)>,
    pub program: PathBuf,
}

impl Yard {
    pub fn start(flavour: Flavour, files: &[(&str, &str)]) -> Yard {
        Yard::with(flavour, json!({}), files)
    }

    /// `settings` go over the usual ones; those under `here` are the provider's.
    pub fn with(flavour: Flavour, settings: Value, files: &[(&str, &str)]) -> Yard {
        let mut yard = Yard::stopped(flavour, settings, files);
        yard.serve();
        yard
    }

    pub fn stopped(flavour: Flavour, mut settings: Value, files: &[(&str, &str)]) -> Yard {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o777)).unwrap();
        let cluster = (flavour == Flavour::Kubernetes).then(Cluster::start);
        let yard = Yard {
            flavour,
            gate: Gate::new(),
            url: String::new(),
            dir,
            server: None,
            prefix: String::new(),
            cluster,
            variables: Vec::new(),
            program: benchyard().into(),
        };
        run(yard.local().args(["init", "."])).exits(0);
        let mut provider = yard.cluster.as_ref().map_or(flavour.settings(), Cluster::settings);
        provider["capacity"] = json!({ "cpus": 16, "memory": "16GiB" });
        provider["allow"] = json!([yard.gate.address()]);
        let own = settings.as_object_mut().unwrap().remove("here").unwrap_or(json!({}));
        provider.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        let mut all = json!({
            "listen": "127.0.0.1:0",
            "lab": { "url": "lab", "poll": "1s" },
            "providers": { "here": provider },
            // So that tests can count snapshots, however slow the machine is.
            "layer_after": "1d",
            "images": {
                "cache": format!("/tmp/images-{}", flavour.sh("id -u").text()),
                "debian_sources": [format!("deb [trusted=yes] http://{OUTSIDE}/debian {{suite}} main")],
            },
        });
        all.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        fs::write(yard.path("benchyard.yaml"), all.to_string()).unwrap();
        yard.git("rm -qr roles/web.yaml roles/chrome.yaml roles/toolbox.yaml jobs");
        yard.push(&[&[("images/tiny.yaml", tiny_image().as_str())], files].concat());
        yard
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// `benchyard` as the server's user, in its folder.
    pub fn local(&self) -> Command {
        let mut command = self.flavour.command(&self.program);
        command.current_dir(self.dir.path());
        command
    }

    pub fn serve(&mut self) {
        self.server = Some(self.launch("benchyard.yaml"));
    }

    /// Starts a server on these settings, and points the clients at it.
    pub fn launch(&mut self, config: &str) -> Running {
        let mut command = self.local();
        command.args(["serve", "--json", "--config", config]).env("SERVER_SECRET", "hunter2-secret");
        let server = Running::start(command.envs(self.variables.clone()).stdin(Stdio::null()));
        let said = until(
            "the server start",
            || server.said(),
            |said| said.contains("listening on") || said.contains("benchyard: error"),
        );
        let url = said.split_once("listening on ").unwrap_or_else(|| panic!("{said}")).1.split('"').next().unwrap();
        // A restarted server must be where its clients expect it.
        let settings = fs::read_to_string(self.path(config)).unwrap();
        fs::write(self.path(config), settings.replace("127.0.0.1:0", url.split_once("://").unwrap().1)).unwrap();
        let installation = said.split_once("\"installation\":\"").unwrap().1.split('"').next().unwrap();
        (self.prefix, self.url) = (format!("benchyard-{installation}"), url.into());
        server
    }

    /// Writes the settings under this name, with `changes` over them.
    pub fn configure(&self, name: &str, changes: Value) {
        let mut all: Value = serde_json::from_slice(&fs::read(self.path("benchyard.yaml")).unwrap()).unwrap();
        all.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        fs::write(self.path(name), all.to_string()).unwrap();
    }

    pub fn kill(&mut self) {
        self.server.as_ref().unwrap().signal(Signal::KILL);
        self.server.take().unwrap().finish();
    }

    pub fn stop(&mut self) {
        self.server.as_ref().unwrap().signal(Signal::TERM);
        self.server.take().unwrap().finish().exits(0);
    }

    pub fn server_process(&self) -> u32 {
        self.server.as_ref().unwrap().child.id()
    }

    pub fn server_log(&self) -> String {
        self.server.as_ref().unwrap().said()
    }

    pub fn token(&self) -> String {
        fs::read_to_string(self.path("data/admin.token")).unwrap().trim().into()
    }

    pub fn git(&self, arguments: &str) -> String {
        self.flavour
            .sh(&format!(
                "cd {}; git -c user.name=Test -c user.email=test@example.com {arguments}",
                self.path("lab").display()
            ))
            .text()
    }

    /// Commits files, with `GATE` standing for the gate's command, and waits until the server has read them.
    pub fn push(&self, files: &[(&str, &str)]) {
        for (name, content) in files {
            let path = self.path("lab").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content.replace("GATE", &self.gate.command())).unwrap();
        }
        self.git("add -A");
        self.git("commit -q --allow-empty -m change");
        if self.server.is_some() {
            let head = self.git("rev-parse HEAD");
            // Sooner than its poll would.
            self.request("POST", "/api/v1/lab/fetch", &self.token(), None);
            until("the commit on the server", || self.get("lab"), |lab| lab["commit"] == head);
        }
    }

    pub fn client(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(benchyard());
        command
            .args(arguments)
            .env("BENCHYARD_URL", &self.url)
            .env("BENCHYARD_TOKEN", self.token())
            .current_dir(self.dir.path())
            .stdin(Stdio::null());
        command
    }

    /// The words are split as a shell would.
    pub fn by(&self, line: &str) -> Ran {
        self.background(line).finish()
    }

    pub fn background(&self, line: &str) -> Running {
        let words = shlex::split(&line.replace("GATE", &self.gate.command())).unwrap();
        Running::start(&mut self.client(&words.iter().map(String::as_str).collect::<Vec<_>>()))
    }

    /// Like `background`, with another token than the admin's.
    pub fn background_with(&self, token: &str, line: &str) -> Running {
        let words = shlex::split(line).unwrap();
        Running::start(self.client(&words.iter().map(String::as_str).collect::<Vec<_>>()).env("BENCHYARD_TOKEN", token))
    }

    /// The id of the bench in a lease's first slot.
    pub fn bench_of(&self, lease: &str) -> String {
        self.get(&format!("leases/{lease}"))["benches"][0]["id"].as_str().unwrap().into()
    }

    /// A script on a leased bench.
    pub fn sh(&self, bench: &str, script: &str) -> Ran {
        run(&mut self.client(&["exec", bench, "--", "sh", "-ec", script]))
    }

    pub fn caller(&self, token: &str) -> Client {
        Client::new(&self.url).bearer(token)
    }

    /// The status and the body.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, token: &str, body: Option<&str>) -> (u16, String) {
        let answer = self.caller(token).try_send(method, path, body.map(String::from)).unwrap();
        (answer.status, answer.body)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let answer = self.caller(&self.token()).send("GET", &format!("/api/v1/{path}"), None);
        assert_eq!(answer.status, 200, "{}", answer.body);
        answer.json()
    }

    pub fn pool(&self, role: &str) -> Value {
        self.get("pools").as_array().unwrap().iter().find(|pool| pool["role"] == role).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn provider(&self, name: &str) -> Value {
        self.get("providers").as_array().unwrap().iter().find(|provider| provider["name"] == name).unwrap().clone()
    }

    #[track_caller]
    pub fn warm(&self, role: &str, count: u32) -> Value {
        until(
            &format!("{count} warm of {role}"),
            || self.pool(role),
            |pool| pool["warm"] == count && pool["starting"] == 0,
        )
    }

    /// The ids of the benches that the server knows.
    pub fn benches(&self) -> BTreeSet<String> {
        self.get("benches").as_array().unwrap().iter().map(|bench| bench["id"].as_str().unwrap().into()).collect()
    }

    /// The machines that the server has started ahead.
    pub fn ahead(&self) -> BTreeSet<String> {
        serde_json::from_value(self.provider("here")["ahead"].clone()).unwrap()
    }

    pub fn machine_name(&self, bench: &str) -> String {
        format!("{}-here-{bench}", self.prefix)
    }

    /// The lines that start with `prefix`, without it. A listing fails while other tests remove things.
    fn listed(&self, script: &str, prefix: &str) -> BTreeSet<String> {
        let list = || self.cluster.as_ref().map_or_else(|| self.flavour.sh(script), |cluster| cluster.sh(script));
        let listing = until("a listing", list, |ran| ran.status == 0).out;
        listing.lines().filter_map(|line| Some(line.strip_prefix(prefix)?.into())).collect()
    }

    /// The benches' ids, by the engine's own account.
    pub fn machines(&self) -> BTreeSet<String> {
        let script = match self.flavour {
            Flavour::Kubernetes => "kubectl get pods --output custom-columns=:metadata.name",
            Flavour::Podman | Flavour::Rootless => "podman ps -a --format '{{.Names}}'",
            _ => "virsh -q list --all --name",
        };
        self.listed(script, &self.machine_name(""))
    }

    /// Disks, memory files, sockets and images, by the host's own account.
    pub fn parts(&self) -> BTreeSet<String> {
        let (prefix, own) = (&self.prefix, self.path("data/providers/here"));
        if self.flavour == Flavour::Kubernetes {
            let script = "kubectl get configmaps,networkpolicies --output custom-columns=:metadata.name";
            return self.listed(script, &self.machine_name(""));
        }
        if !self.flavour.is_vm() {
            return self
                .listed("podman images --format '{{.Repository}}:{{.Tag}}'", &format!("localhost/{prefix}-here:"));
        }
        let folders = format!("/var/lib/libvirt/images/{prefix}-here {}", own.display());
        self.listed(&format!("find {folders} ! -type d ! -name trials -printf '%f\\n' || true"), "")
    }

    /// Ends a machine behind the server's back.
    pub fn kill_machine(&self, bench: &str) {
        let verb = if self.flavour.is_vm() { "virsh destroy" } else { "podman kill" };
        self.flavour.sh(&format!("{verb} {}", self.machine_name(bench))).exits(0);
    }

    /// Waits until the host holds just these many machines, all known, and one snapshot for each role that serves.
    #[track_caller]
    pub fn assert_no_leak(&self, machines: usize) {
        let look = || {
            let parts = self.parts();
            let owners = |prefix: &str| {
                let own = parts.iter().filter(|part| part.starts_with(prefix));
                own.map(|part| part[..14].to_owned()).collect::<BTreeSet<_>>()
            };
            let serving = self
                .get("pools")
                .as_array()
                .unwrap()
                .iter()
                .filter(|pool| pool["version"].is_string() && self.cluster.is_none())
                .count();
            (self.machines(), &self.benches() | &self.ahead(), owners("b-"), owners("s-"), serving)
        };
        until("no leak", look, |(real, known, disks, snapshots, serving)| {
            real == known && real.len() == machines && disks.is_subset(known) && snapshots.len() == *serving
        });
    }
}

impl Drop for Yard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.server.take().inspect(|server| eprintln!("the server's log:\n{}", server.said()));
            run(self.local().args(["purge", "--force"]));
        } else if !self.prefix.is_empty() {
            if self.server.is_some() {
                assert!(!self.server_log().contains("panicked"), "{}", self.server_log());
                self.stop();
            }
            // What a stopped server had asked for may still appear, so purge until nothing does.
            let purge = || (run(self.local().args(["purge", "--force"])), self.machines(), self.parts());
            until("an empty provider", purge, |(ran, machines, parts)| {
                ran.status == 0 && machines.is_empty() && parts.is_empty()
            });
        }
    }
}
