//! Builds that go on from what earlier ones have applied.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

/// A recipe that leaves another stamp each time that it is applied.
fn stamping(name: &str, more: &str) -> (String, String) {
    let stamp = format!("run: mkdir -p /stamps; cat /proc/sys/kernel/random/uuid >/stamps/{name}");
    (format!("recipes/{name}/recipe.yaml"), format!("steps:\n- {stamp}\n{more}"))
}

fn role(name: &str, more: &str) -> (String, String) {
    (format!("roles/{name}.yaml"), tiny(more))
}

fn push(yard: &Yard, files: &[(String, String)]) {
    yard.push(&Vec::from_iter(files.iter().map(|(path, text)| (&**path, &**text))));
}

fn start(flavour: Flavour, mut settings: Value, files: &[(String, String)]) -> Yard {
    settings["layer_after"] = "0s".into();
    let yard = Yard::with(flavour, settings, &[]);
    push(&yard, files);
    yard
}

/// Of the role's current version, in the order of the recipes' names.
fn stamps(yard: &Yard, role: &str) -> Vec<String> {
    let stamps = yard.by(&format!("run {role} --require-current -- sh -c 'cat /stamps/*'")).text();
    stamps.lines().map(Into::into).collect()
}

fn same(one: &[String], other: &[String]) -> Vec<bool> {
    one.iter().zip(other).map(|(one, other)| one == other).collect()
}

fn log(yard: &Yard, role: &str) -> String {
    yard.by(&format!("logs {role}")).text()
}

fn frozen_parts(yard: &Yard) -> BTreeSet<String> {
    yard.parts().into_iter().filter(|part| part.starts_with("s-")).collect()
}

on!(only_what_follows_a_change_is_applied: Podman, Libvirt; also FromDisk, Rootless, Session, Remote);
fn only_what_follows_a_change_is_applied(flavour: Flavour) {
    let a = "- { service: web, command: httpd -f -p 80 -h /stamps }\n- { run: hostname >/each, each_bench: true }";
    let b = "- { file: /word, content: '{{ word }}', restart: web }";
    // It needs the service of a recipe that is skipped.
    let c = |edition: u32| {
        stamping("c", &format!("- {{ run: 'wget -qO /{edition} 127.0.0.1/a; test ! -e /each', retries: 5 }}"))
    };
    let r = role("r", "recipes: [a, b, c]\nattributes: { word: one }");
    let yard = start(flavour, json!({}), &[stamping("a", a), stamping("b", b), c(1), r]);
    let first = stamps(&yard, "r");
    assert!(!log(&yard, "r").contains("from a layer"));

    push(&yard, &[c(2)]);
    assert_eq!(same(&first, &stamps(&yard, "r")), [true, true, false], "{}", log(&yard, "r"));
    let said = log(&yard, "r");
    assert!(said.contains("from a layer: a, b (") && !said.contains("booting the image"), "{said}");
    let check = "cmp /2 /stamps/a; test ! -e /1; hostname | cmp /each; until wget -qO- 127.0.0.1/b; do sleep 0.1; done";
    assert_eq!(yard.by(&format!("run r -- sh -ec '{check}'")).text(), first[1]);

    push(&yard, &[role("other", "recipes: [a, b]\nattributes: { word: two }")]);
    assert_eq!(same(&first, &stamps(&yard, "other")), [true, false]);
    assert!(log(&yard, "other").contains("from a layer: a ("));
}

fn two_recipes(flavour: Flavour) -> (Yard, Vec<String>) {
    let yard = start(flavour, json!({}), &[stamping("a", ""), stamping("b", ""), role("r", "recipes: [a, b]")]);
    let first = stamps(&yard, "r");
    (yard, first)
}

fn edit_last(yard: &Yard, word: &str) -> Vec<String> {
    push(yard, &[stamping("b", &format!("- run: echo {word}"))]);
    stamps(yard, "r")
}

on!(no_build_goes_back_behind_a_rebuild: Podman; also Libvirt);
fn no_build_goes_back_behind_a_rebuild(flavour: Flavour) {
    let (yard, first) = two_recipes(flavour);
    // The rebuild is asked for while a build on the old layer is under way.
    push(&yard, &[stamping("b", "- run: GATE")]);
    let held = yard.gate.hold();
    yard.by("rebuild r").exits(0);
    held.pass();
    yard.gate.hold().pass();
    let rebuilt = until("a rebuild", || stamps(&yard, "r"), |new| new[0] != first[0]);

    // The first version's own layer is still there.
    push(&yard, &[stamping("b", "")]);
    let back = stamps(&yard, "r");
    assert_eq!((same(&back, &rebuilt), same(&back, &first)), (vec![true, false], vec![false, false]));
}

#[test]
#[ignore = "scripts/test --all"]
fn rebuild_every_applies_all_recipes() {
    let (yard, first) = two_recipes(Flavour::Podman);
    push(&yard, &[role("r", "recipes: [a, b]\nrebuild_every: 10s")]);
    let rebuilt = until("a rebuild", || stamps(&yard, "r"), |new| *new != first);
    assert_eq!(same(&first, &rebuilt), [false, false]);
}

#[test]
fn no_layer_holds_a_secret_or_loses_what_a_step_has_left() {
    let secrets = json!({ "secrets": { "KEY": { "env": "SERVER_SECRET", "roles": ["r"] } } });
    let lab = [
        stamping("a", ""),
        stamping("b", "- run: echo >/tmp/download; setsid sleep 999 >/dev/null 2>&1 &"),
        stamping("c", "- { run: 'rm /tmp/download; killall sleep; echo $KEY >/key', secrets: [KEY] }"),
        role("r", "recipes: [a, b, c]"),
        role("other", "recipes: [a, b, c]"),
    ];
    let yard = start(Flavour::Podman, secrets, &lab);
    stamps(&yard, "r");
    let said = log(&yard, "r");
    assert!(said.contains("would lose /tmp/download; the process ") && !said.contains("without layers"), "{said}");
    yard.by("lease other").exits(1).says("secret KEY is not for role other");
    assert!(log(&yard, "other").contains("from a layer: a ("));
}

#[test]
#[ignore = "scripts/test --all"]
fn an_unmerged_change_uses_layers_and_leaves_none() {
    let (yard, first) = two_recipes(Flavour::Podman);
    let (file, text) = stamping("b", "- run: echo idea");
    yard.git("worktree add -q -b idea ../idea");
    std::fs::write(yard.path("idea").join(file), text).unwrap();
    yard.git("-C ../idea commit -qam try");
    let idea = stamps(&yard, "r --ref idea");
    assert_eq!(same(&first, &idea), [true, false]);
    assert_eq!(same(&edit_last(&yard, "idea"), &idea), [true, false]);
}

#[test]
#[ignore = "scripts/test --all"]
fn a_role_that_fails_on_a_layer_of_files_is_built_without() {
    let lab =
        [stamping("a", "- run: mkdir /run/a"), stamping("b", "- run: rmdir /run/a"), role("r", "recipes: [a, b]")];
    let yard = start(Flavour::Podman, json!({}), &lab);
    assert_eq!(stamps(&yard, "r").len(), 2);
    assert!(log(&yard, "r").contains("it passed without layers"));
}

on!(a_damaged_layer_gives_a_fresh_build: Podman; also Libvirt, FromDisk);
fn a_damaged_layer_gives_a_fresh_build(flavour: Flavour) {
    let (yard, first) = two_recipes(flavour);
    let (prefix, layer) = (&yard.prefix, frozen_parts(&yard).first().unwrap()[..14].to_owned());
    let folder = format!("/var/lib/libvirt/images/{prefix}-here");
    let damage = match flavour {
        Flavour::Libvirt => format!("truncate -s 1M {folder}/{layer}.ram"),
        Flavour::FromDisk => format!("rm {folder}/{layer}.qcow2"),
        _ => format!("podman untag localhost/{prefix}-here:{layer}"),
    };
    flavour.sh(&damage).exits(0);
    assert_eq!(same(&first, &edit_last(&yard, "new")), [false, false]);
    let said = log(&yard, "r");
    assert!(said.contains("from a layer: a (") && said.contains("building again without layers"), "{said}");
}

fn chains_stay_shallow_and_nothing_leaks(flavour: Flavour) {
    let names = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"];
    let mut lab = Vec::from(names.map(|name| stamping(name, if name == "j" { "- run: GATE" } else { "" })));
    lab.push(role("r", &format!("recipes: [{}]\npool: {{ warm: 1 }}", names.join(", "))));
    let mut yard = start(flavour, json!({ "check_every": "500ms" }), &lab);
    // A crash in the last recipe loses only that one.
    let lost = yard.gate.hold();
    assert_eq!(log(&yard, "r").matches("keeping a layer").count(), 8);
    yard.kill();
    yard.configure("benchyard.yaml", json!({ "retention": { "layers": { "age": "10s" } } }));
    yard.serve();
    yard.gate.hold().pass();
    drop(lost);
    let first = stamps(&yard, "r");
    assert!(log(&yard, "r").contains("from a layer: a, b, c, d, e, f, g, h, i ("));
    push(&yard, &[stamping("j", "")]);
    assert_eq!(stamps(&yard, "r")[..9], first[..9]);

    yard.git("rm -q roles/r.yaml");
    yard.push(&[]);
    until("all parts go", || yard.parts(), BTreeSet::is_empty);
    yard.assert_no_leak(0);
    if !flavour.is_vm() {
        let images = format!("podman images --all --quiet --filter label=benchyard={}-here", yard.prefix);
        until("no image without a name", || flavour.sh(&images), |ran| ran.status == 0 && ran.out.is_empty());
    }
}

#[test]
#[ignore = "scripts/test --all"]
fn containers_keep_few_layers_and_leak_none() {
    chains_stay_shallow_and_nothing_leaks(Flavour::Podman);
}

#[test]
#[ignore = "scripts/test --all"]
fn vms_keep_few_layers_and_leak_none() {
    chains_stay_shallow_and_nothing_leaks(Flavour::Libvirt);
}

/// Each file's kind, mode, owner, link and content, but for logs, caches and what names a machine.
const FILES: &str = r"cd /; set -- etc home opt root srv usr var \( -path var/log -o -path var/tmp -o -path var/cache/ldconfig \
    -o -path 'var/cache/apt/*.bin' -o -name machine-id -o -name random-seed -o -path etc/hostname -o -path etc/hosts \) -prune -o
    find $@ -printf '%p %y %m %U:%G %l\n'; find $@ -type f -print0 | xargs -0 md5sum";

fn a_cached_result_has_the_files_of_a_fresh_one(flavour: Flavour) {
    let recipe = |name: &str, steps: &str| (format!("recipes/{name}/recipe.yaml"), format!("steps: [{steps}]"));
    let last = |word: &str| {
        recipe(
            "site",
            &format!("package: hello=2.10-3, run: hello -g {word} >/srv/{word}, run: curl -fso /srv/got localhost"),
        )
    };
    let role = |name: &str, more: &str| {
        let role = format!("image: debian-12\nrecipes: [server, tools, site]\nsize: {{ memory: 512MiB }}\n{more}");
        (format!("roles/{name}.yaml"), role)
    };
    let lab = [
        recipe("server", "package: 'nginx=1.22.*', service: nginx"),
        recipe(
            "tools",
            "package: tree=2.1.0-1, user: shop, { file: /var/www/html/index.html, content: hi, restart: nginx }",
        ),
        last("one"),
        role("cached", ""),
        role("fresh", "layers: false"),
    ];
    let yard = start(flavour, json!({}), &lab);
    yard.by("run cached --wait 1h -- true").exits(0);
    push(&yard, &[last("two")]);
    let [cached, fresh] = ["cached", "fresh"].map(|role| {
        yard.by(&format!("lease {role} --name {role} --require-current --wait 1h")).exits(0);
        let files = yard.sh(role, &format!("set -f; {FILES}")).text();
        files.lines().map(String::from).collect::<BTreeSet<_>>()
    });
    let said = log(&yard, "cached");
    assert!(said.contains("from a layer: server, tools (") && !said.contains("without layers"), "{said}");
    assert!(!log(&yard, "fresh").contains("layer"));
    assert!(cached.len() > 10_000 && cached.iter().any(|file| file.ends_with(" srv/two")));
    assert_eq!(&cached ^ &fresh, BTreeSet::new());
}

#[test]
#[ignore = "scripts/test --all"]
fn a_cached_container_has_the_files_of_a_fresh_one() {
    a_cached_result_has_the_files_of_a_fresh_one(Flavour::Podman);
}

#[test]
#[ignore = "scripts/test --all"]
fn a_cached_vm_has_the_files_of_a_fresh_one() {
    a_cached_result_has_the_files_of_a_fresh_one(Flavour::Libvirt);
}
