//! Promises 1, 2 and 9: a bench is one lease's own, is itself, and is kept at arm's length.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::TcpListener;

use serde_json::json;

use crate::support::{HOST, LINK_LOCAL, OUTSIDE, run, until};
use crate::yard::{Flavour, Yard, tiny};

on!(promise_1_racing_clients_never_share_a_bench: Podman; also Libvirt);
fn promise_1_racing_clients_never_share_a_bench(flavour: Flavour) {
    let yard = Yard::start(flavour, &[("roles/r.yaml", &tiny("pool: { warm: 8, max: 8 }"))]);
    yard.warm("r", 8);
    // Each leaves a file and a process behind, and fails if it finds another's.
    let script = "run r -- sh -ec 'mkdir /mine; ! pidof sleep; sleep 600 >/dev/null 2>&1 & hostname'";
    let mut clients: Vec<_> = (0..64).map(|_| yard.background(script)).collect();
    let within_max = || {
        let machines = yard.machines();
        assert!(machines.len() <= 8, "{machines:?} at once");
        clients.iter_mut().map(|client| client.child.try_wait().unwrap()).filter(Option::is_none).count()
    };
    until("all clients served", within_max, |&left| left == 0);
    assert_eq!(clients.into_iter().map(|client| client.finish().text()).collect::<BTreeSet<_>>().len(), 64);
    yard.warm("r", 8);
    yard.assert_no_leak(8);
}

on!(promise_1_a_released_lease_reaches_nothing: Podman; also Libvirt);
fn promise_1_a_released_lease_reaches_nothing(flavour: Flavour) {
    let yard = Yard::start(flavour, &[("roles/r.yaml", &tiny(""))]);
    let lease = yard.by("lease r --json").exits(0).json();
    let (id, bench) = (lease["id"].as_str().unwrap(), lease["benches"][0]["id"].as_str().unwrap());
    let mut attached = yard.background(&format!("exec {bench} -- sh -c 'echo in; sleep 600'"));
    assert_eq!(attached.line(), "in");
    yard.by(&format!("release {id}")).exits(0);
    yard.by(&format!("release {id}")).exits(0);
    attached.finish().exits(125).says("was released");
    for (line, status) in [
        ("exec X -- true", 125),
        ("run --lease X -- true", 125),
        ("cp X:/etc/passwd .", 1),
        ("extend X", 1),
        ("forward X 0:1", 1),
    ] {
        for reference in [id, bench] {
            yard.by(&line.replace('X', reference)).exits(status).says("released");
        }
    }
    yard.assert_no_leak(0);
}

const IDENTITY: &str = r#"
steps:
  - file: /etc/ssh/ssh_host_rsa_key
    content: the snapshot's own
  - service: resumed
    command: cat /proc/sys/kernel/random/uuid > /run/resumed; exec sleep 9999
  - service: restarted
    command: hostname > /run/restarted; exec sleep 9999
    restart_on_clone: true
  - run: until test -s /run/resumed; do sleep 0.05; done
  - run: date -s '2001-01-01 00:00:00'
    when: facts.machine == 'vm'
  - run: hostname > /etc/registered
    each_bench: true
"#;

on!(promise_2_clones_differ: Podman, Libvirt; also Rootless, Session, FromDisk);
fn promise_2_clones_differ(flavour: Flavour) {
    let role = tiny("recipes: identity\nready: test -s /run/resumed && grep -q $(hostname) /run/restarted");
    let yard = Yard::start(flavour, &[("roles/r.yaml", &role), ("recipes/identity/recipe.yaml", IDENTITY)]);
    yard.by("lease r r --name twin").exits(0);
    let both = |script: &str| ["twin-r", "twin-r-2"].map(|bench| yard.sh(bench, script).text());
    for script in [
        "head -c 16 /dev/urandom | md5sum",
        "hostname",
        "cat /etc/machine-id",
        "cat /etc/ssh/ssh_host_ed25519_key",
        "cat /etc/ssh/ssh_host_ecdsa_key.pub",
    ] {
        let [one, two] = both(script);
        assert!(one != two && one.len() > 10, "{script}: {one}");
    }
    assert_eq!(both("ls /etc/ssh | grep -c rsa_key || true"), ["0", "0"]);
    assert_eq!(both("cat /etc/registered"), both("hostname"));
    let [one, two] = both("cat /run/resumed");
    assert_eq!(
        one == two,
        matches!(flavour, Flavour::Libvirt | Flavour::Session),
        "only a snapshot of memory resumes its processes"
    );

    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, theirs, after) = (now(), both("date +%s"), now());
    assert!(
        theirs.iter().all(|time| (before - 5..=after + 1).contains(&time.parse().unwrap())),
        "{theirs:?} at {before}"
    );
    std::fs::write(yard.path("key"), yard.sh("twin-r", "cat /etc/ssh/ssh_host_ed25519_key").exits(0).out).unwrap();
    let derived = run(std::process::Command::new("sh")
        .args(["-c", "chmod 600 key; ssh-keygen -y -f key"])
        .current_dir(yard.path("")))
    .text();
    assert_eq!(derived, yard.sh("twin-r", "cat /etc/ssh/ssh_host_ed25519_key.pub").text());
}

/// A service of the host, on all its addresses. Returns its port.
fn host_service() -> u16 {
    let listener = TcpListener::bind("0.0.0.0:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            _ = std::io::Read::read(&mut stream, &mut [0; 1024]);
            _ = stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n");
        }
    });
    port
}

/// Those of the places that answer the bench.
fn reached(yard: &Yard, bench: &str, places: &[String]) -> BTreeSet<String> {
    let script = format!(
        "for place in {}; do (timeout 4 wget -q -O /dev/null http://$place/ && echo $place) & done; wait",
        places.join(" ")
    );
    yard.sh(bench, &script).text().lines().map(String::from).collect()
}

on!(promise_9_outbound_reaches_only_outward: Podman, Rootless, Libvirt; also Session, FromDisk);
fn promise_9_outbound_reaches_only_outward(flavour: Flavour) {
    let mut yard = Yard::start(flavour, &[("roles/r.yaml", &tiny("")), ("roles/none.yaml", &tiny("network: none"))]);
    for line in ["lease r --name a", "lease r --name b", "lease none --name none"] {
        yard.by(line).exits(0);
    }
    let port = host_service();
    let neighbour = yard.sh("b", "httpd -p 8080 -h /etc; echo up > /etc/index.html; ip -4 -o addr | awk '$2 != \"lo\" { print $4 }' | cut -d/ -f1").text();
    let places = [
        OUTSIDE.into(),
        LINK_LOCAL.into(),
        format!("{HOST}:{port}"),
        format!("10.0.2.2:{port}"),
        format!("10.0.2.3:{port}"),
        format!("{neighbour}:8080"),
    ];
    // What is refused below is there, and answers others.
    for place in &places[..3] {
        run(std::process::Command::new("curl").args(["-sf", place])).exits(0);
    }
    assert_eq!(reached(&yard, "b", &places[5..]).len(), 1);

    let outside_only = BTreeSet::from([OUTSIDE.to_owned()]);
    assert_eq!(reached(&yard, "a", &places), outside_only);
    assert_eq!(reached(&yard, "none", &places), BTreeSet::new());
    // Root on the bench can't take the fence down, and it holds across a restart.
    yard.sh("a", &format!("ip route add {HOST} via 10.0.2.2 || true")).exits(0);
    yard.kill();
    yard.serve();
    assert_eq!(reached(&yard, "a", &places), outside_only);

    // A process may end meanwhile, and only a VM has a seed.
    let look = "env; cat /proc/*/environ /proc/*/cmdline /proc/mounts /run/benchyard-seed/*-data || true";
    let visible = yard.sh("a", look).text();
    assert!(visible.contains("PATH=") && !visible.contains(&yard.token()) && !visible.contains("hunter2"), "{visible}");
}

#[test]
fn promise_9_a_provider_that_cannot_fence_gives_no_network() {
    let lab = [("roles/r.yaml", &*tiny("")), ("roles/needy.yaml", &*tiny("recipes: fetch"))];
    let fetch = format!("steps: [run: timeout 3 wget -q -O /dev/null http://{OUTSIDE}/]");
    let lab = [&lab[..], &[("recipes/fetch/recipe.yaml", &fetch)]].concat();
    let yard = Yard::start(Flavour::Remote, &lab);
    yard.by("lease r --name a").exits(0);
    assert_eq!(reached(&yard, "a", &[OUTSIDE.into()]), BTreeSet::new());
    yard.by("run needy -- true").exits(125).says("`unfenced_network: true`");
    let doctor = run(yard.local().arg("doctor")).text();
    assert!(
        doctor.contains("benches get no network")
            && doctor.contains("slower than resuming its memory: the host is remote"),
        "{doctor}"
    );

    Yard::with(Flavour::Remote, json!({ "here": { "unfenced_network": true } }), &lab).by("run needy -- true").exits(0);
}
