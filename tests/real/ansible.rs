//! Playbooks on a real bench, from the lab and from another repository.

use std::fs;

use serde_json::json;

use crate::recipes::outcomes;
use crate::support::until;
use crate::yard::{Flavour, Yard};

const THEIRS: [(&str, &str); 4] = [
    ("plays/site.yml", "\u{feff}- hosts: web:&eu\r\n  gather_facts: false\r\n  become: true\r\n  roles: [motd]\r\n"),
    ("group_vars/web.yml", "greeting: hello"),
    ("roles/motd/tasks/main.yml", "- template: { src: motd.j2, dest: /var/tmp/motd }\n  become_user: nobody"),
    (
        "roles/motd/templates/motd.j2",
        "{{ greeting }} {{ app.port + 1 }} {{ app.motto }} {{ app.key | length }} {{ own }}",
    ),
];

/// One build tries it all, because installing Ansible takes most of the time.
const RECIPE: &str = r#"
attributes: { app: { port: 80, motto: "{{ 6 * 7 }} it's $5" } }
steps:
  - { ansible: plays/site.yml, vars: { app: { key: other } } }
  - &play { ansible: plays/site.yml, groups: [web, eu], vars: { app: { key: "{{ secrets.KEY }}" } }, secrets: KEY }
  - *play
  - { ansible: plays/site.yml, creates: /var/tmp/motd }
  - { ansible: last.yml, groups: db, retries: 1, only_if: mkdir /only-once }
  - run: stat -c %U /var/tmp/motd; cat /var/tmp/motd; test ! -e /var/tmp/benchyard-playbook
  - { ansible: last.yml, groups: web, secrets: KEY, user: daemon, cwd: /, env: { HOME: /tmp } }
"#;

const LAST: &str = r#"
- hosts: web
  gather_facts: false
  tasks:
    - name: migrate
      shell: echo "no table for $(id -un) with $KEY" >&2; exit 3
"#;

#[test]
fn a_playbook_from_another_repository_runs_on_the_bench() {
    let settings =
        json!({ "git": { "./shared": {} }, "secrets": { "KEY": { "env": "SERVER_SECRET", "roles": ["r"] } } });
    let mut yard = Yard::stopped(Flavour::Podman, settings, &[]);
    for (name, content) in THEIRS {
        let path = yard.path("theirs").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    for arguments in ["init -q", "add -A", "commit -qm start"] {
        yard.git(&format!("-C ../theirs {arguments}"));
    }
    let commit = yard.git("-C ../theirs rev-parse HEAD");
    let recipe = format!("from: {{ git: {}, commit: {commit} }}{RECIPE}", yard.path("shared").display());
    yard.push(&[
        ("recipes/site/recipe.yaml", &recipe),
        ("recipes/site/group_vars/all.yml", "own: file"),
        ("recipes/site/last.yml", LAST),
        ("roles/r.yaml", "image: debian-12\nrecipes: site\nattributes: { app: { port: 8080 } }"),
    ]);

    // The repository turns up later, with no commit to the lab.
    yard.serve();
    yard.by("explain r").exits(1).says("recipes/site/recipe.yaml:1:7: can't fetch");
    yard.by("explain base").exits(0);
    fs::rename(yard.path("theirs"), yard.path("shared")).unwrap();
    let explained = until("the recipe", || yard.by("explain r --json"), |ran| ran.status == 0);
    assert_eq!(explained.json()["recipes"][0]["from"]["commit"], commit);
    assert!(explained.out.contains("\"KEY\"") && !explained.out.contains("hunter2"));
    yard.by("explain bsae").exits(1).says("did you mean `base`?");

    let failed = yard.by("run r -- true").exits(125);
    let failed = failed.says("task `migrate` (last.yml:5) failed").says("| no table for daemon with ***");
    let log = yard.by("logs r").text();
    let words: Vec<_> = outcomes(&yard, "r").iter().map(|step| step.split(' ').next().unwrap().to_owned()).collect();
    assert_eq!(words, ["changed", "changed", "unchanged", "unchanged", "unchanged", "changed", "failed"], "{log}");
    assert!(log.contains("retrying after: the bench is not among `hosts: web`"), "{log}");
    assert!(log.contains("| nobody\n  | hello 8081 {{ 6 * 7 }} it's $5 14 file\n"), "{log}");
    assert!(!(failed.err + &log + &yard.server_log()).contains("hunter2"));
}
