use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use super::*;

const PLAYBOOK: &str = "recipes/app/site.yml";
const FILES: [(&str, &str); 3] = [
    (RECIPE, "steps: [ansible: site.yml]"),
    (PLAYBOOK, "\u{feff}- hosts: all\r\n  roles: [web]\r\n"),
    ("recipes/app/roles/web/tasks/main.yml", "- ping:"),
];

fn changed(files: &[(&str, &str)], change: impl Fn(&Path)) -> Catalog {
    let dir = folder(&[&FILES, files].concat());
    change(&dir.path().join("recipes/app"));
    Catalog::from_dir(dir.path()).unwrap()
}

#[test]
fn every_file_and_attribute_counts_for_the_version() {
    let version = |catalog: Catalog| catalog.role("web").unwrap().unwrap().version.clone();
    let base = version(changed(&[], |_| ()));
    for file in [
        ("recipes/app/roles/web/tasks/main.yml", "- setup:"),
        ("recipes/app/group_vars/all", ""),
        (RECIPE, "steps: [{ ansible: site.yml, vars: { a: 1 } }]"),
        (RECIPE, "steps: [{ ansible: site.yml, groups: web }]"),
        (ROLE, "image: debian\nrecipes: app\nattributes: { a.b: 1 }"),
    ] {
        assert_ne!(version(changed(&[file], |_| ())), base, "{file:?}");
    }
    let executable =
        |dir: &Path| std::fs::set_permissions(dir.join("site.yml"), PermissionsExt::from_mode(0o755)).unwrap();
    assert_ne!(version(changed(&[], executable)), base);
    assert_ne!(version(changed(&[], |dir| symlink("../site.yml", dir.join("roles/link")).unwrap())), base);
    assert_eq!(version(changed(&[(RECIPE, "# note\nsteps:\n- ansible: ./site.yml")], |_| ())), base);
}

#[test]
fn faults_of_playbook_steps() {
    let steps = "steps:\n- ansible: site.yaml\n- ansible: ../other/site.yml\n- ansible: roles/web/tasks/main.yml\n\
        - { ansible: site.yml, vars: { a-b: 1, c: ['{{ secrets.KEY }}', '{{ nope }}'] } }\n- { run: a, vars: {} }";
    assert_eq!(
        problems(&changed(&[(RECIPE, steps)], |_| ())),
        [
            "recipe.yaml:2:12: there is no `recipes/app/site.yaml`; did you mean `site.yml`?",
            "recipe.yaml:3:12: `../other/site.yml` is outside the recipe; put the file in `recipes/app/`",
            "recipe.yaml:5:32: `a-b` is not a variable's name; use letters, digits and `_`, and no digit first",
            "recipe.yaml:5:48: the secret `KEY` is not declared; only a step with `secrets: [KEY]` sees it",
            "recipe.yaml:5:69: in the role `web`, `nope` is undefined; set it under `attributes`",
            "recipe.yaml:6:13: `vars` has no meaning in a `run` step; it belongs to: ansible",
            "roles/web/tasks/main.yml:1:3: a playbook is a list of plays, each with `hosts`; put tasks under a play's `tasks`",
        ]
        .map(|problem| format!("recipes/app/{problem}"))
    );
}

#[test]
fn ansibles_own_tags_pass_and_links_stay_inside() {
    assert_eq!(changed(&[(PLAYBOOK, "- hosts: all\n  vars: { a: !unsafe '{{' }")], |_| ()).problems(), []);
    let found = problems(&changed(&[], |dir| symlink("../../roles", dir.join("group_vars")).unwrap()));
    assert!(found[0].contains("`recipes/app/group_vars` links to `../../roles`, outside the folder"), "{found:?}");
}
