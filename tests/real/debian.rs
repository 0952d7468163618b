//! Whole operating systems: the starter lab, package managers and a stock cloud image.

use std::path::Path;

use serde_json::json;

use crate::packages;
use crate::publisher::Publisher;
use crate::recipes::outcomes;
use crate::smtp::Smtp;
use crate::support::fixture;
use crate::yard::{Flavour, Yard};

const WEB: &str = include_str!("../../roles/web.yaml");

on!(the_starter_lab_does_the_main_job: Podman; also Libvirt, Rootless);
fn the_starter_lab_does_the_main_job(flavour: Flavour) {
    let smtp = Smtp::start();
    let settings = json!({ "smtp": smtp.settings(), "notify": { "qa": { "kind": "mail", "to": ["qa@example.com"] } } });
    let yard = Yard::with(flavour, settings, &[("roles/web.yaml", WEB)]);
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/shop-tests");
    let line = format!("run web --wait 1h --upload {} --results 'reports/*.xml' -- python3 -m pytest", tests.display());
    // The tests write to the database, so a second pass shows a clean bench.
    for _ in 0..2 {
        assert!(yard.by(&line).says("passed (3 tests: 3 passed)").text().contains("3 passed in"));
    }
    let environment = yard.get(&format!("runs/{}/environment", yard.get("runs")[0]["id"].as_str().unwrap()));
    assert!(
        environment["packages"]
            .as_array()
            .unwrap()
            .iter()
            .any(|package| package.as_str().unwrap().starts_with("nginx=1."))
    );
    yard.by("lease web --name b").exits(0);
    if yard.sh("b", "test -d /run/systemd/system").status == 0 {
        assert_eq!(
            yard.sh("b", "systemctl is-system-running; systemctl is-active nginx shop").text(),
            "running\nactive\nactive"
        );
        yard.sh("b", "curl -s localhost/items; until journalctl -u shop | grep -q 'GET /items'; do sleep 0.1; done")
            .exits(0);
    } else {
        assert_eq!(flavour, Flavour::Rootless);
    }
    if flavour.is_vm() {
        assert_eq!(yard.sh("b", "df -BG --output=size / | tail -1").text(), "10G");
        // A client and a server on two VMs, also after the server has booted from its own disk.
        yard.by("lease web web --name pair").exits(0);
        let look = || {
            [("pair-web", "hostname; cat /etc/machine-id"), ("pair-web-2", "curl -fsS web")]
                .map(|(bench, script)| yard.sh(bench, script).text())
        };
        let (before, boot) = (look(), yard.sh("pair-web", "cat /proc/sys/kernel/random/boot_id").text());
        assert!(before[1].contains("Welcome to the shop"), "{before:?}");
        yard.by("reboot pair-web").exits(0);
        assert_ne!(yard.sh("pair-web", "cat /proc/sys/kernel/random/boot_id").text(), boot);
        assert_eq!(look(), before);
        assert!(yard.by("console pair-web").text().contains("reboot: Power down"));
        yard.by("release pair").exits(0);

        packages::a_new_deb_is_installed(&yard, "web", "notify: [{ to: qa, on: [always] }]");
        smtp.mail("deb passed: shop 1.10+git1-1").says("benchyard logs r-");
    } else {
        yard.push(&[("roles/web.yaml", &WEB.replace("Welcome to the shop", "Sale"))]);
        assert_eq!(yard.by("run web --require-current -- curl -s localhost").text(), r#"{"greeting": "Sale"}"#);
    }
    yard.by("release b").exits(0);
    yard.warm("web", 1);
    yard.assert_no_leak(1);
}

#[test]
#[ignore = "scripts/test --all"]
fn a_bootstrapped_image_boots_as_a_vm_and_grows_to_its_size() {
    let yard = Yard::start(Flavour::Libvirt, &[]);
    let look = "systemctl is-system-running; df -BG --output=size / | tail -1 | tr -d ' '; id -un tester";
    assert_eq!(yard.by(&format!("run base --wait 1h -- sh -ec \"{look}\"")).text(), "running\n10G\ntester");
}

const PACKAGES: &str = r#"
steps:
  - package: [hello=2.10-3, dnf, rpm, createrepo-c]
  - package: [hello=2.10-3, dnf]
  - run: |
      for version in 1 2; do
        printf 'Name: probe\nVersion: %s\nRelease: 1\nSummary: s\nLicense: MIT\nBuildArch: noarch\n%%description\n%%files\n' $version > /tmp/spec
        rpmbuild --quiet -bb --define '_rpmdir /srv/rpms' /tmp/spec
      done
      createrepo_c /srv/rpms
      mkdir -p /etc/yum.repos.d
      printf '[local]\nname=local\nbaseurl=file:///srv/rpms\ngpgcheck=0\n' > /etc/yum.repos.d/local.repo
      rm /usr/bin/apt-get
  - package: probe=1-1
  - package: [probe, probe=1-1]
"#;

#[test]
fn apt_and_dnf_install_exact_versions_once() {
    let lab = [
        ("roles/r.yaml", "image: debian-12\nrecipes: packages"),
        ("recipes/packages/recipe.yaml", PACKAGES),
        ("roles/typo.yaml", "image: debian-12\nrecipes: typo"),
        ("recipes/typo/recipe.yaml", "steps: [package: helo]"),
    ];
    let private = Publisher::private();
    let yard = Yard::with(Flavour::Podman, private.settings(), &lab);
    assert_eq!(yard.by("run r -- sh -c 'hello; rpm -q probe'").text(), "Hello, world!\nprobe-1-1.noarch");
    let words: Vec<_> = outcomes(&yard, "r").iter().map(|step| step.split(' ').next().unwrap().to_owned()).collect();
    assert_eq!(words, ["changed", "unchanged", "changed", "changed", "unchanged"]);
    yard.by("run typo -- true").exits(125).says("Unable to locate package helo");
    packages::apt_and_dnf_install_what_was_published(&yard, &private, "base", "r");
}

#[test]
#[ignore = "scripts/test --all"]
fn the_starter_labs_small_roles_work() {
    let yard = Yard::start(Flavour::Podman, &[]);
    for (role, command) in
        [("base", "id tester"), ("python", "python3 -m venv /tmp/v"), ("postgres", "psql test -c 'CREATE TABLE t ()'")]
    {
        yard.by(&format!("run {role} -- {command}")).exits(0);
    }
}

#[test]
#[ignore = "scripts/test --all"]
fn a_stock_cloud_image_works_unchanged() {
    let image = format!("vm: {{ disk: {} }}", fixture("cloud/disk.qcow2"));
    let lab = [
        ("images/cloud.yaml", &*image),
        ("roles/r.yaml", "image: cloud\nrecipes: hello\nboot_timeout: 10m"),
        ("recipes/hello/recipe.yaml", "steps: [package: hello]"),
    ];
    let yard = Yard::start(Flavour::Libvirt, &lab);
    yard.by("lease r r --name twin --wait 20m").exits(0);
    assert_eq!(
        yard.sh("twin-r", "hello; cloud-init status; df -BG --output=size / | tail -1 | tr -d ' '").text(),
        "Hello, world!\nstatus: done\n10G"
    );
    // What the running sshd really presents is each clone's own key.
    let presented = ["twin-r", "twin-r-2"].map(|bench| {
        let key =
            yard.sh("twin-r", &format!("ssh-keyscan -T 60 -t ed25519 {bench} 2>/dev/null | cut -d' ' -f2-")).text();
        assert_eq!(key, yard.sh(bench, "cat /etc/ssh/ssh_host_ed25519_key.pub").text());
        key
    });
    assert_ne!(presented[0], presented[1]);
}

#[test]
#[ignore = "scripts/test --all"]
fn a_given_kernel_needs_only_systemd_on_the_disk() {
    let [disk, kernel, initrd] = ["disk.qcow2", "vmlinuz", "initrd.img"].map(|file| fixture(&format!("cloud/{file}")));
    let image = format!(
        "vm: {{ disk: {disk}, kernel: {kernel}, initrd: {initrd}, cmdline: root=/dev/vda1 console=ttyS0 cloud-init=disabled systemd.mask=systemd-networkd-wait-online.service }}"
    );
    let yard = Yard::start(
        Flavour::Libvirt,
        &[("images/plain.yaml", &image), ("roles/r.yaml", "image: plain\nboot_timeout: 10m")],
    );
    yard.by("run r -- sh -ec 'test ! -e /var/lib/cloud/instance; systemctl is-active multi-user.target'").exits(0);
}
