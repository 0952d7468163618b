//! Bad input gets an error that names the cause, and the server keeps serving.

use std::process::Command;

use crate::support::{OUTSIDE, fixture, run};
use crate::yard::{Flavour, Yard, tiny};

on!(each_fault_is_named_and_the_rest_keeps_working: Podman; also Libvirt);
fn each_fault_is_named_and_the_rest_keeps_working(flavour: Flavour) {
    let image = |location: &str, sha256: &str| {
        format!("vm: {{ disk: {location}{sha256} }}\ncontainer: {{ rootfs: {location}{sha256} }}")
    };
    let wrong = format!(", sha256: {}", "a".repeat(64));
    let lab = [
        ("roles/good.yaml", tiny("pool: { warm: 1 }")),
        ("roles/broken.yaml", "image: [tiny".into()),
        ("roles/no-image.yaml", "image: tinny".into()),
        ("roles/no-file.yaml", "image: no-file".into()),
        ("images/no-file.yaml", image("/no/such/file", "")),
        ("roles/no-url.yaml", "image: no-url".into()),
        ("images/no-url.yaml", image(&format!("http://{OUTSIDE}/nothing"), &wrong)),
        ("roles/tampered.yaml", "image: tampered".into()),
        ("images/tampered.yaml", image(&format!("http://{OUTSIDE}/tiny/rootfs.tar"), &wrong)),
        ("roles/no-suite.yaml", "image: no-suite".into()),
        ("images/no-suite.yaml", "bootstrap: { debian: bookwyrm }".into()),
        ("roles/hangs.yaml", tiny("recipes: hang")),
        ("recipes/hang/recipe.yaml", "steps:\n  - run: echo waiting for a lock; sleep 600\n    timeout: 1s".into()),
        ("roles/unready.yaml", tiny("ready: echo refused; false\nready_timeout: 1s")),
        ("roles/crashes.yaml", tiny("recipes: crash")),
        ("recipes/crash/recipe.yaml", "steps: [{ service: app, command: /nope }]".into()),
        ("roles/elsewhere.yaml", tiny("runs_on: cluster")),
        ("roles/greedy.yaml", tiny("recipes: greedy")),
        ("recipes/greedy/recipe.yaml", "steps: [{ run: env, secrets: KEY }]".into()),
    ];
    let yard = Yard::start(flavour, &lab.each_ref().map(|(name, content)| (*name, content.as_str())));
    for (arguments, cause) in [
        ("broken", "roles/broken.yaml:1:"),
        ("goood", "no role `goood`; did you mean `good`?"),
        ("no-image", "did you mean `tiny`?"),
        ("no-file", "/no/such/file on the server: No such file"),
        ("no-url", "client error (404"),
        ("tampered", "but the lab says aaaa"),
        ("no-suite", "building the Debian bookwyrm image failed"),
        ("hangs", "recipes/hang/recipe.yaml:2:5 failed: it did not end within 1s\n  | waiting for a lock"),
        ("unready", "did not pass within 1s: exit status 1\n  | refused"),
        ("crashes", "it keeps ending; the log of service app ends with:\n  | sh: line 0: /nope: not found"),
        ("elsewhere", "no provider can run role elsewhere"),
        ("greedy", "the server has no secret KEY"),
        ("good --artifacts ../etc/passwd", "leaves the working folder"),
        ("good --results /etc/*.xml", "leaves the working folder"),
        ("good --results '['", "is not a glob"),
        ("good --timeout 90", "90"),
        ("good --upload nowhere", "cannot upload nowhere"),
    ] {
        yard.by(&format!("run {arguments} -- true")).exits(125).says(cause);
    }
    yard.by("run good echo hi").exits(125).says("goes after `--`");
    yard.by("run good -- true").exits(0);
}

#[test]
fn a_guest_that_never_boots_is_reported_with_its_console() {
    let [disk, kernel] = ["disk.qcow2", "vmlinuz"].map(|file| fixture(&format!("tiny/{file}")));
    let lab = [
        ("images/panics.yaml", &*format!("vm: {{ disk: {disk}, kernel: {kernel} }}")),
        ("roles/panics.yaml", "image: panics\nsize: { memory: 128MiB }\nboot_timeout: 20s"),
        ("images/silent.yaml", &*format!("vm: {{ disk: {disk} }}")),
        ("roles/silent.yaml", "image: silent\nsize: { memory: 128MiB }\nboot_timeout: 2s"),
    ];
    let yard = Yard::start(Flavour::Libvirt, &lab);
    yard.by("run silent -- true").exits(125).says("its agent did not answer within 2s").says("It printed nothing");
    yard.by("run panics -- true").exits(125).says("Unable to mount root fs");
    yard.assert_no_leak(0);
}

on!(an_image_is_downloaded_once: Podman; also Libvirt);
fn an_image_is_downloaded_once(flavour: Flavour) {
    let by_url = |file: &str| {
        let sum = run(Command::new("sha256sum").arg(fixture(file))).text();
        format!("http://{OUTSIDE}/{file}, sha256: '{}'", sum[..64].to_uppercase())
    };
    let image = crate::yard::tiny_image()
        .replace(&fixture("tiny/disk.qcow2"), &by_url("tiny/disk.qcow2"))
        .replace(&fixture("tiny/rootfs.tar"), &by_url("tiny/rootfs.tar"));
    let settings = serde_json::json!({ "images": {} });
    let yard = Yard::with(
        flavour,
        settings,
        &[("images/tiny.yaml", &image), ("roles/a.yaml", &tiny("")), ("roles/b.yaml", &tiny("network: none"))],
    );
    for (role, downloads) in [("a", true), ("b", false)] {
        yard.by(&format!("run {role} -- true")).exits(0);
        assert_eq!(yard.by(&format!("logs {role}")).text().contains("downloading http://"), downloads);
    }
}
