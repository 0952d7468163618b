//! Working on a leased bench, and looking after the server.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{PERSON, Running, run};
use crate::yard::{Flavour, Yard, benchyard, tiny};

fn leased(flavour: Flavour) -> Yard {
    let yard = Yard::start(flavour, &[("roles/r.yaml", &tiny(""))]);
    yard.by("lease r --name b").exits(0);
    yard
}

on!(exec_is_a_binary_safe_pipe: Podman, Libvirt);
fn exec_is_a_binary_safe_pipe(flavour: Flavour) {
    let yard = leased(flavour);
    // More than the agent's spool, so input and output must flow at once.
    let bytes: Vec<u8> = (0..24u32 << 20).map(|number| (number % 251) as u8).collect();
    let mut cat = Running::start(yard.client(&["exec", "b", "--", "cat"]).stdin(Stdio::piped()));
    let (mut input, sent) = (cat.child.stdin.take().unwrap(), bytes.clone());
    std::thread::spawn(move || input.write_all(&sent));
    assert!(cat.finish().exits(0).bytes == bytes);

    assert_eq!(
        yard.by("exec b --env A=1 --cwd /tmp --user 1234 -- sh -c 'echo $A $PWD $(id -u); echo no >&2; exit 9'")
            .exits(9)
            .says("no")
            .out,
        "1 /tmp 1234\n"
    );
    yard.by("exec b --timeout 200ms -- sleep 600").exits(124);
    yard.by("exec b --user nobody-here -- true").exits(125).says("no user `nobody-here`");
    // A daemon that keeps the output open holds nobody up, and lives on.
    yard.sh("b", "sleep 600 &").exits(0);
    yard.sh("b", "pidof sleep").exits(0);
}

on!(shell_is_a_real_terminal: Podman; also Libvirt);
fn shell_is_a_real_terminal(flavour: Flavour) {
    let yard = leased(flavour);
    let mut person = Command::new("timeout");
    person
        .args(["120", "python3", "-c", PERSON, "re\"\"sized", "resized"])
        .arg(benchyard())
        .args(["shell", "b"])
        .env("BENCHYARD_URL", &yard.url)
        .env("BENCHYARD_TOKEN", yard.token());
    run(&mut person).exits(5);
}

on!(cp_and_forward_reach_the_bench: Podman; also Libvirt);
fn cp_and_forward_reach_the_bench(flavour: Flavour) {
    let yard = leased(flavour);
    fs::create_dir_all(yard.path("tree/empty")).unwrap();
    fs::write(yard.path("tree/index.html"), "hello").unwrap();
    fs::set_permissions(yard.path("tree/index.html"), fs::Permissions::from_mode(0o750)).unwrap();
    for line in ["cp tree b:/tmp", "cp tree b:/srv/site", "cp tree/index.html b:renamed", "cp tree/. b:/tmp/flat"] {
        yard.by(line).exits(0);
    }
    yard.sh("b", "test -d /tmp/tree/empty -a -x /srv/site/index.html -a -f /work/renamed -a -f /tmp/flat/index.html")
        .exits(0);
    for line in ["cp b:/srv/site back", "cp b:renamed .", "cp b:/srv/site/index.html one"] {
        yard.by(line).exits(0);
    }
    assert_eq!(
        ["back/index.html", "renamed", "one"].map(|file| fs::read_to_string(yard.path(file)).unwrap()),
        ["hello"; 3]
    );
    yard.by("cp b:/nothing one").exits(1).says("cannot read /nothing");
    yard.by("cp tree b:/proc/nowhere/x").exits(1).says("cannot unpack into /proc/nowhere/x");

    yard.sh("b", "httpd -p 127.0.0.1:8080 -h /srv/site").exits(0);
    let mut forward = yard.background("forward b 0:8080");
    let address = forward.line().split(' ').next().unwrap().to_owned();
    assert_eq!(run(Command::new("curl").args(["-sS", &address, &address])).text(), "hellohello");
    // More connections than the agent's stream has room for wait, and break nothing.
    let crowd: Vec<_> = (0..600).map(|_| std::net::TcpStream::connect(&address).unwrap()).collect();
    yard.sh("b", "until test $(netstat -tn | grep -c ':8080 .*ESTABLISHED') -ge 400; do sleep 0.2; done").exits(0);
    drop(crowd);
    assert_eq!(run(Command::new("curl").args(["-sS", &address])).text(), "hello");
    yard.by("release b").exits(0);
    forward.finish().exits(1).says("released");
}

#[test]
fn login_stores_a_token_for_its_own_server_only() {
    let yard = Yard::start(Flavour::Podman, &[]);
    let bare = |arguments: &[&str]| {
        let mut command = yard.client(arguments);
        command.env_remove("BENCHYARD_URL").env_remove("BENCHYARD_TOKEN").env("XDG_CONFIG_HOME", yard.path("config"));
        command
    };
    run(&mut bare(&["pools"])).exits(1).says("benchyard login");
    Running::start(bare(&["login", &yard.url]).stdin(fs::File::open(yard.path("data/admin.token")).unwrap()))
        .finish()
        .exits(0);
    assert!(run(&mut bare(&["pools"])).text().contains("postgres"));
    run(bare(&["pools"]).env("BENCHYARD_URL", "http://127.0.0.1:1")).exits(1).says("no token for");
    for file in ["config/benchyard/login.json", "data/admin.token"] {
        assert_eq!(yard.path(file).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    run(yard.local().arg("serve")).exits(1).says("a server is running on the data folder");
    run(yard.local().arg("purge")).exits(1).says("a server is running on the data folder");
}

#[test]
fn kvm_is_used_only_where_it_really_works() {
    let yard = Yard::with(
        Flavour::Libvirt,
        json!({ "here": { "accelerator": null, "clone_from": null } }),
        &[("roles/r.yaml", &tiny("boot_timeout: 1m"))],
    );
    yard.by("lease r --name b").exits(0);
    let bench = yard.get("leases/b")["benches"][0]["id"].as_str().unwrap().to_owned();
    let under_kvm = Flavour::Libvirt
        .sh(&format!("virsh dumpxml {}", yard.machine_name(&bench)))
        .text()
        .contains("<domain type='kvm'");
    assert_eq!(yard.by("pools").exits(0).err.contains("VMs are emulated"), !under_kvm);
}

#[test]
fn doctor_says_what_to_mend() {
    let yard = Yard::stopped(
        Flavour::Libvirt,
        json!({ "here": { "uri": "qemu+unix:///system?socket=/no/socket" } }),
        &[
            ("roles/bad.yaml", "imag: tiny"),
            ("roles/lost.yaml", "image: tiny\nruns_on: container"),
            ("jobs/j.yaml", "role: base\non: { push: { repo: /srv/shop } }\nsteps: [run: make]\nnotify: [qa]"),
        ],
    );
    let said = run(yard.local().arg("doctor")).exits(1).out;
    assert!(said.contains("check that libvirtd runs") && said.contains("roles/bad.yaml:1:1"), "{said}");
    assert!(said.contains("no provider can run role lost"), "{said}");
    assert!(said.contains("job j: cannot notify") && said.contains("is on the server's own disk"), "{said}");
    for (flavour, finding) in [
        (Flavour::Session, "clones resume a snapshot's memory"),
        (Flavour::Rootless, "its agent answers"),
        (Flavour::Podman, "its agent answers"),
    ] {
        let said = run(Yard::stopped(flavour, json!({}), &[]).local().arg("doctor")).text();
        assert!(said.contains(finding) && !said.contains("can't be built"), "{said}");
    }
}

#[test]
fn a_provider_with_benches_cannot_just_vanish_from_the_settings() {
    let mut yard = leased(Flavour::Podman);
    yard.stop();
    let settings = fs::read_to_string(yard.path("benchyard.yaml")).unwrap();
    fs::write(yard.path("renamed.yaml"), settings.replace("\"here\"", "\"there\"")).unwrap();
    run(yard.local().args(["serve", "--config", "renamed.yaml"])).exits(1).says("provider here still has benches");
    run(yard.local().args(["purge", "--provider", "here"])).exits(1).says("active leases (1) would be lost");
    assert_eq!(yard.machines().len(), 1);
}
