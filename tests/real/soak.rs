//! The fault campaign, under load: two servers, PostgreSQL, S3 and every kind of provider.
//! `scripts/soak` runs it, and docs/servers.md has its figures.

use std::collections::BTreeSet;
use std::fs;
use std::time::Instant;

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::Cluster;
use crate::faults::Disk;
use crate::git_host::GitHost;
use crate::hosts::Host;
use crate::load::Load;
use crate::postgres::Postgres;
use crate::s3::S3;
use crate::server::Server;
use crate::support::until;
use crate::witness::{SCRIPT, Witness};
use crate::yard::{Flavour, Yard, tiny};

/// In the order in which they must end.
struct Soak {
    load: Option<Load>,
    servers: [Server; 2],
    yard: Yard,
    disks: [Disk; 2],
    cluster: Cluster,
    far: Host,
    git: GitHost,
    s3: S3,
    postgres: Postgres,
}

fn sh(script: &str) -> String {
    Flavour::Podman.sh(script).text()
}

fn role(provider: &str, warm: u32, more: &str) -> String {
    tiny(&format!("runs_on: [{provider}]\nnetwork: none\npool: {{ warm: {warm} }}\n{more}"))
}

/// Prints how long it takes from now until all is well.
fn recovers(fault: &str, all_is_well: impl FnOnce()) {
    let began = Instant::now();
    all_is_well();
    println!("| {fault} | {:.1} s |", began.elapsed().as_secs_f32());
}

impl Soak {
    fn start() -> Soak {
        let (postgres, s3, git, far, cluster) =
            (Postgres::start(), S3::start(), GitHost::start(), Host::start(9), Cluster::start());
        let mut providers = json!({
            "here": Flavour::Libvirt.settings(),
            "far": { "kind": "libvirt", "uri": far.uri(), "accelerator": "emulation" },
            "box": { "kind": "podman" },
            "pods": cluster.settings(),
        });
        providers["here"].as_object_mut().unwrap().remove("start_ahead");
        providers
            .as_object_mut()
            .unwrap()
            .values_mut()
            .for_each(|one| one["capacity"] = json!({ "cpus": 16, "memory": "16GiB" }));
        let lab = json!({ "url": format!("{}/lab", git.url), "poll": "2s" });
        let settings = json!({ "providers": providers, "lab": lab, "database": postgres.create("yard"), "storage": s3.settings() });
        let mut yard = Yard::stopped(Flavour::Libvirt, settings, &[]);
        for (name, provider, warm) in
            [("vm", "here", 1), ("idle", "here", 1), ("box", "box", 2), ("pod", "pods", 1), ("far", "far", 0)]
        {
            let job = json!({ "role": name, "steps": [{ "run": format!("echo $BENCHYARD_RUN; {SCRIPT}") }], "results": ["r.tap"] });
            yard.push(&[
                (&format!("roles/{name}.yaml"), &role(provider, warm, "")),
                (&format!("jobs/{name}.yaml"), &job.to_string()),
            ]);
        }
        std::os::unix::fs::symlink(yard.path("lab/.git"), git.root.path().join("lab")).unwrap();
        let disks = ["data", "data-b"].map(|folder| Disk::at(&yard.path(folder), "128m"));
        let servers = ["benchyard", "b"].map(|name| Server::start(&mut yard, name));
        for role in ["vm", "idle", "box", "pod", "far"] {
            yard.by(&format!("run {role} -- true")).exits(0);
        }
        let mix = |number| match number {
            _ if number % 9 == 0 => "vm",
            _ if number % 20 == 1 => "pod",
            _ => "box",
        };
        let load = Some(Load::start(servers.each_ref().map(|server| server.url.clone()), yard.token(), mix));
        Soak { load, servers, yard, disks, cluster, far, git, s3, postgres }
    }

    fn load(&self) -> &Load {
        self.load.as_ref().unwrap()
    }

    /// The leader's index and the other's, to which the clients then go.
    fn sides(&mut self) -> (usize, usize) {
        let leader = usize::from(self.servers[1].leads());
        self.yard.url = self.servers[1 - leader].url.clone();
        (leader, 1 - leader)
    }

    fn serves(&self, role: &str) {
        self.yard.by(&format!("run {role} -- mkdir /used")).exits(0);
    }

    fn takes_over(&self, fault: &str, other: usize) {
        let are_up = |all: &serde_json::Value| {
            all.as_array().unwrap().iter().all(|one| one["name"] == "here" || one["error"].is_null())
        };
        recovers(&format!("{fault}: until a new run has passed"), || {
            recovers(&format!("{fault}: until the other has its providers"), || {
                self.servers[other].await_lead();
                until("its providers", || self.yard.get("providers"), are_up);
            });
            self.serves("box");
        });
    }

    /// With a run on each of these roles throughout.
    fn witnessed(&mut self, roles: &[&str], fault: impl FnOnce(&mut Soak, usize, usize)) {
        let (leader, other) = self.sides();
        let witnesses: Vec<_> = roles.iter().map(|role| Witness::start(&self.yard, role)).collect();
        fault(self, leader, other);
        witnesses.into_iter().for_each(|witness| witness.finish(&self.yard));
    }

    /// A job's run must start over on a fresh bench, and pass.
    fn harm_a_bench(&self, fault: &str, job: &str, harm: impl FnOnce(&str)) {
        let witness = Witness::follow(&self.yard, &format!("start {job} --follow"));
        let bench = witness.bench(&self.yard);
        harm(&bench);
        recovers(fault, || {
            _ = until("a fresh bench", || witness.bench(&self.yard), |now| !now.is_empty() && *now != bench)
        });
        assert!(witness.release(&self.yard).ends_with("\n40000\n"));
    }

    fn harm_the_servers(&mut self) {
        for _ in 0..2 {
            self.witnessed(&["vm", "box", "pod", "far"], |soak, leader, other| {
                soak.servers[leader].kill();
                soak.takes_over("The leader is killed", other);
                soak.servers[leader].restart(&mut soak.yard);
            });
        }
        for _ in 0..2 {
            self.witnessed(&["vm", "box", "pod", "far"], |soak, leader, other| {
                soak.servers[leader].process().signal(Signal::STOP);
                soak.takes_over("The leader is frozen", other);
                soak.servers[leader].process().signal(Signal::CONT);
                until("it stand by", || soak.servers[leader].leads(), |leads| !leads);
            });
        }
        self.witnessed(&["vm", "box"], |soak, _, other| {
            soak.servers[other].kill();
            recovers("The other server is killed and restarted", || {
                soak.servers[other].restart(&mut soak.yard);
                soak.serves("box");
            });
        });
    }

    fn harm_what_they_use(&mut self) {
        self.witnessed(&["vm", "box"], |soak, leader, _| {
            soak.postgres.kill();
            until("it unready", || soak.servers[leader].readiness(), |status| *status == 503);
            recovers("PostgreSQL is killed, and restarted", || {
                soak.postgres.restart();
                soak.serves("box");
            });
        });
        self.witnessed(&["box"], |soak, _, _| {
            soak.s3.kill();
            let asks = soak.yard.background("run box -- true");
            until("it told why", || asks.said(), |said| said.contains("trying again"));
            soak.s3.restart();
            recovers("The storage is killed, and back", || _ = asks.finish().exits(0));
        });
        self.witnessed(&["vm"], |soak, _, _| {
            sh("kill -KILL $(cat /run/libvirtd.pid)");
            until("it set aside", || soak.yard.provider("here"), |here| here["error"].is_string());
            recovers("libvirtd is killed, and restarted", || {
                sh("setsid --fork libvirtd > /dev/null 2>&1");
                soak.serves("vm");
            });
        });
        self.witnessed(&["box"], |soak, leader, _| {
            soak.disks[leader].fill();
            let asks = soak.yard.background("run box -- seq 100000");
            until("it noticed", || soak.servers[leader].process().said(), |said| said.contains("No space left"));
            soak.disks[leader].free();
            recovers("The leader's disk is full, and freed", || _ = asks.finish().exits(0));
        });
        self.witnessed(&["far"], |soak, _, _| {
            soak.far.cable("down");
            until("it set aside", || soak.yard.provider("far"), |far| far["error"].is_string());
            soak.load().reach(soak.load().done() + 10);
            soak.far.cable("up");
            recovers("A host is cut off, and back", || {
                _ = until("it back", || soak.yard.provider("far"), |far| far["error"].is_null())
            });
        });
    }

    fn harm_the_lab(&mut self) {
        let is_served = |soak: &Soak| {
            let head = soak.yard.git("rev-parse HEAD");
            until("the commit", || soak.yard.get("lab"), |lab| lab["commit"] == head);
            until("its version", || soak.yard.pool("box"), |pool| pool["version"] == pool["lab_version"]);
        };
        self.witnessed(&["box"], |soak, _, _| {
            let port = soak.git.url.rsplit(':').next().unwrap();
            sh(&format!(
                "nft 'table inet cut {{ chain in {{ type filter hook input priority 0; tcp dport {port} drop; }}; }}'"
            ));
            soak.yard.push(&[("roles/box.yaml", &role("box", 2, "ready: 'true'"))]);
            soak.load().reach(soak.load().done() + 10);
            sh("nft delete table inet cut");
            recovers("The git server is cut off, and back", || is_served(soak));
        });
        self.witnessed(&["box"], |soak, _, _| {
            soak.yard.git("reset -q --hard HEAD~");
            soak.yard.push(&[("README.md", "")]);
            recovers("The lab is force-pushed", || is_served(soak));
        });
    }

    fn harm_benches(&self) {
        let (yard, name) =
            (&self.yard, |provider: &str, bench: &str| format!("{}-{provider}-{bench}", self.yard.prefix));
        self.harm_a_bench("QEMU is killed", "vm", |bench| {
            sh(&format!("kill -KILL $(cat /run/libvirt/qemu/{}.pid)", name("here", bench)));
        });
        for (fault, job, mode) in
            [("A VM's agent is killed", "vm", "port"), ("A container's agent is killed", "box", "socket")]
        {
            let kill = format!("grep -q {mode} /proc/$PPID/cmdline; kill -KILL $PPID");
            self.harm_a_bench(fault, job, |bench| assert_eq!(yard.sh(bench, &kill).status, 125));
        }
        self.harm_a_bench("A pod is deleted", "pod", |bench| {
            self.cluster.sh(&format!("kubectl delete pod {} --wait=false", name("pods", bench))).exits(0);
        });
        let benches = yard.get("benches");
        let idle =
            benches.as_array().unwrap().iter().find(|bench| bench["role"] == "idle").unwrap()["id"].as_str().unwrap();
        yard.kill_machine(idle);
        recovers("A warm domain is destroyed", || {
            until("it replaced", || yard.benches(), |benches| !benches.contains(idle));
            yard.warm("idle", 1);
        });
        yard.by("run vm -- sh -c 'cat /dev/zero > /filler'").exits(1).says("No space left");
        recovers("A guest's disk is full", || self.serves("vm"));
    }

    /// The leader's memory in KiB, its descriptors, its children, and its data folder in KiB.
    fn measure(&mut self) -> [u64; 4] {
        let leader = self.sides().0;
        let (pid, data) = (self.servers[leader].process().child.id(), self.yard.path(["data", "data-b"][leader]));
        let look = || {
            [
                sh(&format!("awk '/^RssAnon/ {{ print $2 }}' /proc/{pid}/status")),
                fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count().to_string(),
                sh(&format!("pgrep --count --parent {pid} || true")),
                sh(&format!("df -k --output=used {} | tail -1", data.display())),
            ]
            .map(|figure| figure.parse::<u64>().unwrap())
        };
        let figures = look();
        let database = self.postgres.sql("yard", "SELECT pg_database_size('yard') / 1024").text();
        println!("| {} | {figures:?} | {database} |", self.load().done());
        figures
    }

    /// The domains that the server reports as beyond destroying, each checked to have no process.
    fn ghosts(&self) -> BTreeSet<String> {
        let (notices, prefix) = (self.yard.provider("here")["notices"].to_string(), self.yard.machine_name(""));
        let named = notices.split(&prefix).skip(1).map(|rest| rest[..14].to_owned());
        named.inspect(|bench| _ = sh(&format!("grep -q \"pid='0'\" /run/libvirt/qemu/{prefix}{bench}.xml"))).collect()
    }

    /// By the providers' own accounts.
    fn machines(&self) -> (BTreeSet<String>, BTreeSet<String>) {
        let bench_in = |line: &str| {
            Some(line.rmatch_indices("b-").map(|(at, _)| &line[at..]).find(|rest| rest.len() >= 14)?[..14].to_owned())
        };
        let machines = format!(
            "podman ps -a --format '{{{{.Names}}}}'; virsh -q list --all --name; virsh -qc {} list --all --name",
            self.far.uri()
        );
        let machines = sh(&machines) + "\n" + &self.cluster.sh("kubectl get pods,networkpolicies --output name").text();
        let files = self.yard.parts().into_iter().filter(|part| part.starts_with("b-"));
        (machines.lines().filter_map(bench_in).collect(), files.map(|part| part[..14].into()).collect())
    }
}

#[test]
#[ignore = "scripts/soak"]
fn nothing_is_lost_leased_twice_or_leaked() {
    let leases = std::env::var("BENCHYARD_SOAK").map_or(200, |leases| leases.parse().unwrap());
    let (mut soak, began) = (Soak::start(), Instant::now());
    soak.harm_the_servers();
    // From here on the same process leads, so what it leaks adds up.
    soak.harm_what_they_use();
    soak.harm_the_lab();
    soak.harm_benches();
    let (from, mut figures) = (soak.load().done(), vec![soak.measure()]);
    for eighth in 1..=8 {
        soak.load().reach(from + usize::saturating_sub(leases, from) * eighth / 8);
        if eighth % 4 == 2 && leases > from {
            soak.harm_benches();
        }
        figures.push(soak.measure());
    }
    let outcomes = soak.load.take().unwrap().finish();

    let count = |sql: &str| soak.postgres.sql("yard", sql).text().replace('\n', ", ");
    let by_provider = "SELECT provider, COUNT(*) FROM slots JOIN snapshots s ON s.id = snapshot GROUP BY 1 ORDER BY 1";
    println!(
        "{:.0?}; leases: {}; runs: {}",
        began.elapsed(),
        count(by_provider),
        count("SELECT state, COUNT(*) FROM runs GROUP BY 1")
    );
    assert!(outcomes.failures.is_empty(), "lost runs: {:#?}", outcomes.failures);
    assert_eq!(outcomes.hosts.values().max(), Some(&1), "a bench was leased twice");
    assert_eq!(count("SELECT COUNT(*) FROM runs WHERE state <> 'passed' AND request NOT LIKE '%/filler%'"), "0");
    let ghosts = soak.ghosts();
    println!("domains with no process that libvirt cannot destroy: {}", ghosts.len());
    let look = || (soak.machines(), soak.yard.benches(), soak.yard.ahead());
    until("only the warm benches", look, |((machines, files), benches, ahead)| {
        let known = benches | ahead;
        *machines == &known | &ghosts && benches.len() == 5 && files.is_subset(&known)
    });
    assert_eq!(soak.far.volumes("b-"), 0);
    let (first, last) = (figures[1], figures[8]);
    for (index, slack) in [first[0] / 4, 40, 10, 1024].into_iter().enumerate() {
        assert!(last[index] <= first[index] + slack, "the server has grown from {first:?} to {last:?}");
    }
}
