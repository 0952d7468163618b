//! Two libvirt hosts, each a daemon with files of its own, reached by the real ssh.

use std::process::Command;

use serde_json::json;

use crate::support::{Running, run, source, until};
use crate::yard::{Flavour, Yard, tiny};

pub struct Host {
    number: u8,
    power: Option<Running>,
    files: tempfile::TempDir,
}

impl Host {
    pub fn start(number: u8) -> Host {
        let mut host = Host { number, power: None, files: tempfile::tempdir().unwrap() };
        host.power_on();
        host
    }

    fn power_on(&mut self) {
        let mut script = Command::new(source("scripts/sandbox.d/host"));
        let mut running = Running::start(script.arg(self.files.path()).arg(self.number.to_string()));
        assert_eq!(running.line(), "up");
        self.power = Some(running);
    }

    pub fn uri(&self) -> String {
        format!("qemu+ssh://root@10.212.{}.2/system", self.number)
    }

    /// A cut cable answers nothing, so every open connection hangs.
    pub fn cable(&self, state: &str) {
        Flavour::Libvirt.sh(&format!("ip -netns host{} link set eth0 {state}", self.number)).exits(0);
    }

    /// Runs a script there while its libvirtd is dead.
    fn without_libvirtd(&self, script: &str) {
        let script = format!(
            "pid=$(cat /run/libvirtd.pid); kill -KILL $pid; while test -e /proc/$pid/exe; do sleep 0.05; done
            cd /run/libvirt/qemu; {script}; setsid --fork libvirtd > /dev/null 2>&1"
        );
        run(Command::new("ssh").args([&format!("root@10.212.{}.2", self.number), &script])).exits(0);
    }

    pub fn machines(&self) -> usize {
        Flavour::Libvirt.sh(&format!("virsh -q --connect {} list --name", self.uri())).text().lines().count()
    }

    pub fn volumes(&self, start: &str) -> usize {
        let find = format!("find {}/var/lib/libvirt/images -name '{start}*'", self.files.path().display());
        Flavour::Libvirt.sh(&find).text().lines().count()
    }
}

#[test]
#[ignore = "scripts/test --all"]
fn benches_spread_over_hosts_that_hang_die_and_are_drained() {
    let (a, mut b) = (Host::start(1), Host::start(2));
    let settings = |host: &Host| json!({ "kind": "libvirt", "uri": host.uri(), "accelerator": "emulation", "capacity": { "cpus": 2 } });
    let providers = json!({ "providers": { "a": settings(&a), "b": settings(&b) } });
    let yard = Yard::with(Flavour::Libvirt, providers, &[("roles/r.yaml", &tiny(""))]);
    until("both up", || yard.get("providers"), |all| all[0]["error"].is_null() && all[1]["error"].is_null());
    let lease = |line: &str| yard.by(&format!("lease {line} --json")).exits(0).json()["benches"][0]["provider"].clone();

    // The second bench follows the snapshot, although the other host is emptier.
    assert_eq!([lease("r --name first"), lease("r --name second")], ["a", "a"]);
    assert_eq!([a.machines(), b.machines(), b.volumes("image-")], [2, 0, 0]);
    yard.sh("first", "echo kept > /note").exits(0);
    yard.by("release second").exits(0);

    a.cable("down");
    until("it set aside", || yard.provider("a"), |a| a["error"].is_string());
    assert_eq!(lease("r r --name pair"), "b");
    yard.sh("pair-r", "echo hello > /root/index.html; httpd -h /root; sync").exits(0);
    assert_eq!(yard.sh("pair-r-2", "wget -q -O - r").text(), "hello");
    a.cable("up");
    until("it back", || yard.provider("a"), |a| a["error"].is_null() && a["benches"] == 1);
    assert_eq!(yard.sh("first", "cat /note").text(), "kept");

    // A power cut stops a host's VMs, and they start again from its disks.
    b.power = None;
    until("it set aside", || yard.provider("b"), |b| b["error"].is_string());
    b.power_on();
    until("the stop noticed", || yard.get("leases/pair"), |lease| lease["benches"][0]["phase"] == "stopped");
    yard.by("power on pair-r").exits(0);
    assert_eq!(yard.sh("pair-r", "cat /root/index.html").text(), "hello");
    yard.by("release pair").exits(0);

    yard.by("drain c").exits(1).says("the server has a, b");
    let drain = yard.background("drain a --wait");
    until("the draining", || drain.said(), |said| said.contains("of them leased: 1"));
    assert_eq!(lease("r --name last"), "b");
    yard.by("release first").exits(0);
    drain.finish().exits(0).says("is empty");
    assert_eq!([a.machines(), a.volumes("b-")], [0, 0]);
    yard.by("drain b").exits(0);
    yard.by("lease r --wait 200ms").exits(1).says("is draining");
    yard.by("drain a --undo").exits(0);
    assert_eq!(lease("r"), "a");

    drop(yard);
    assert_eq!([&a, &b].map(|host| host.machines() + host.volumes("*.")), [0, 0]);
}

#[test]
#[ignore = "scripts/test --all"]
fn a_domain_that_libvirt_cannot_destroy_gives_back_its_disk_and_room() {
    let host = Host::start(3);
    let provider =
        json!({ "kind": "libvirt", "uri": host.uri(), "accelerator": "emulation", "capacity": { "cpus": 1 } });
    let settings = json!({ "providers": { "here": provider }, "check_every": "1s" });
    let yard = Yard::with(Flavour::Libvirt, settings, &[("roles/r.yaml", &tiny(""))]);
    yard.by("lease r --name first").exits(0);
    let domain = yard.machine_name(&yard.bench_of("first"));

    // What libvirtd leaves when it is killed before it has recorded QEMU's process.
    host.without_libvirtd(&format!(
        r#"kill -KILL $(cat {domain}.pid); sed -i "s/<domstatus .*/<domstatus state='paused' reason='starting up' pid='0'><job type='none' async='start'\/>/" {domain}.xml"#
    ));
    yard.by("release first").exits(0);
    yard.by("run r -- true").exits(0);
    let notices = || yard.provider("here")["notices"].to_string();
    until("the mend named", notices, |notices| notices.contains(&format!("remove {domain}.xml")));
    until("no bench", || yard.benches(), |benches| benches.is_empty());
    assert_eq!([host.machines(), host.volumes("b-")], [1, 0]);

    host.without_libvirtd(&format!("rm {domain}.xml"));
    until("the notice gone", notices, |notices| notices.contains("emulated") && !notices.contains(&domain));
    assert_eq!(host.machines(), 0);
}
