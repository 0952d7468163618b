//! Every step and guard, on a guest that has only busybox.

use serde_json::json;

use crate::yard::{Flavour, Yard, tiny};

/// The outcome and the title of each step in a role's build log.
pub fn outcomes(yard: &Yard, role: &str) -> Vec<String> {
    let log = yard.by(&format!("logs {role}")).text();
    let step = |line: &str| {
        let (outcome, rest) =
            line.split_once(' ').filter(|(word, _)| ["changed", "unchanged", "skipped", "failed"].contains(word))?;
        Some(format!("{outcome} {}", rest.split_once("s  ")?.1.rsplit_once(" (recipes/")?.0))
    };
    log.lines().take_while(|line| !line.starts_with("applied")).filter_map(step).collect()
}

const STEPS: &str = r#"
attributes: { app: { port: 80, motto: "it's $5; `fine`" } }
steps:
  - user: shop
    groups: [staff]
  - directory: /srv/shop
    owner: shop
    mode: "0750"
  - file: /srv/shop/logo
    source: logo
    mode: 0600
    owner: shop
  - template: /srv/shop/index.html
    source: page.j2
    restart: web
  - file: /etc/systemd/system/clock.service
    content: "[Service]\nUser=shop\nRuntimeDirectory=clock\nExecStart=/bin/sh -c 'id -un > /run/clock/who; exec sleep 9999'\n"
    restart: web
  - service: clock
  - service: web
    command: echo >> /starts; exec httpd -f -p {{ app.port }} -h /srv/shop
  - run: echo {{ app.motto | quote }} $PLACE $(id -un) > motto
    user: shop
    cwd: /srv/shop
    env: { PLACE: "{{ facts.machine }}" }
    creates: /srv/shop/motto
  - run: touch /a
    unless: test -e /a
  - run: rm /a && touch /a /b
    only_if: test ! -e /b
  - run: "false"
    when: facts.os == 'debian'
"#;

const LAST: &str = r#"
steps:
  - run: echo >> /tries; test $(wc -l < /tries) = 3
    retries: 2
  - run: echo $KEY; echo {{ secrets.KEY | length }} > /length
    secrets: KEY
  - run: test -z "$KEY"
  - restart: clock
"#;

on!(every_step_works_and_changes_nothing_the_second_time: Podman, Libvirt; also Rootless, FromDisk);
fn every_step_works_and_changes_nothing_the_second_time(flavour: Flavour) {
    let role = tiny(
        "recipes: [first, again, last]\nattributes: { app: { port: 8080 } }\nready: wget -qO- 127.0.0.1:{{ app.port }} && test -s /run/clock/who",
    );
    let mut lab = vec![
        ("roles/r.yaml".to_owned(), &*role),
        ("roles/other.yaml".into(), &*role),
        ("recipes/last/recipe.yaml".into(), LAST),
    ];
    for recipe in ["first", "again"] {
        lab.extend(
            [
                ("recipe.yaml", STEPS),
                ("files/logo", "{{ raw }}"),
                ("templates/page.j2", "port {{ app.port }} on {{ facts.arch }}\n"),
            ]
            .map(|(file, content)| (format!("recipes/{recipe}/{file}"), content)),
        );
    }
    let settings = json!({ "secrets": { "KEY": { "env": "SERVER_SECRET", "roles": ["r"] } } });
    let yard =
        Yard::with(flavour, settings, &lab.iter().map(|(name, content)| (name.as_str(), *content)).collect::<Vec<_>>());
    yard.by("lease r --name b").exits(0);

    let steps = outcomes(&yard, "r");
    let words: Vec<_> = steps.iter().map(|step| step.split(' ').next().unwrap()).collect();
    let expected =
        [&["changed"; 10][..], &["skipped", "changed"], &["unchanged"; 10], &["skipped"], &["changed"; 4]].concat();
    assert_eq!(words, expected, "{steps:#?}");
    assert_eq!(steps[11], "changed restart web", "two steps asked for it, and it is done once");

    let machine = if flavour.is_vm() { "vm" } else { "container" };
    for (script, expected) in [
        ("wget -qO- 127.0.0.1:8080", "port 8080 on x86_64"),
        ("stat -c '%a %U %G' /srv/shop /srv/shop/logo; cat /srv/shop/logo", "750 shop shop\n600 shop shop\n{{ raw }}"),
        ("id -Gn shop; cat /run/clock/who", "shop staff\nshop"),
        ("cat /srv/shop/motto", &format!("it's $5; `fine` {machine} shop")),
        ("cat /length", "14"),
        ("killall httpd; while ! wget -qO- 127.0.0.1:8080 2>/dev/null; do sleep 0.1; done", "port 8080 on x86_64"),
    ] {
        assert_eq!(yard.sh("b", script).text(), expected, "{script}");
    }
    let log = yard.by("logs r").text();
    assert!(log.contains("| ***") && !log.contains("hunter2") && !yard.server_log().contains("hunter2"), "{log}");
    yard.by("run other -- true").exits(125).says("secret KEY is not for role other");
}
