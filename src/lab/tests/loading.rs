use std::time::Duration;

use serde_json::json;

use super::*;
use crate::lab::{Action, Mirror, Network, PoolSize, Scope, Size};

#[test]
fn what_threads_share_is_send_and_sync() {
    fn shared<T: Send + Sync>() {}
    shared::<(Catalog, Mirror, Scope)>();
}

#[test]
fn a_role_needs_only_an_image() {
    let role = web(&[(ROLE, "image: debian")]);
    assert_eq!(role.size, Size { cpus: 1, memory: 1 << 30, disk: 10 << 30 });
    assert_eq!(role.pool, PoolSize { warm: 0, auto: None, max: None });
    assert_eq!((role.network, role.snapshot), (Network::Outbound, true));
    assert_eq!([role.ready_timeout, role.boot_timeout], [2, 5].map(Duration::from_mins));
}

#[test]
fn recipes_expand_depth_first_and_attributes_merge_deeply() {
    let role = web(&[
        (RECIPE, "needs: [lib, os]\nattributes: { a: { x: 1, y: 1, z: [1, 2] } }"),
        ("recipes/lib/recipe.YML", "needs: os"),
        ("recipes/os/recipe.yaml", ""),
        ("recipes/first/recipe.yaml", ""),
        ("roles/base.yml", "image: debian\nrecipes: first\nsize: { cpus: 4 }\nattributes: { a: { y: 2, z: [2] } }"),
        (ROLE, "image: debian\ninclude: base\nrecipes: [app, first]\nattributes: { a: { z: [3] } }"),
    ]);
    let names: Vec<_> = role.recipes.iter().map(|recipe| &recipe.name).collect();
    assert_eq!(names, ["first", "os", "lib", "app"]);
    assert_eq!(json!(role.attributes), json!({ "a": { "x": 1, "y": 2, "z": [3] } }));
    assert_eq!(role.size.cpus, 1);
}

#[test]
fn user_and_restart_yield_to_other_actions() {
    let role = web(&[(
        RECIPE,
        "steps:\n- { user: a, restart: s }\n- { user: a, run: true, env: { A: 1.10 }, when: false }\n- restart: [s, t]",
    )]);
    let [user, run, first, second] = &role.recipes[0].steps[..] else { panic!("{role:?}") };
    assert!(matches!(&user.action, Action::User { name, .. } if name.source == "a"));
    assert!(user.user.is_none() && user.restart[0].source == "s");
    assert!(matches!(&run.action, Action::Run(command) if command.source == "true"));
    assert_eq!(run.user.as_ref().unwrap().source, "a");
    assert_eq!(run.env["A"].source, "1.10");
    assert_eq!(run.when.as_ref().unwrap().0.source, "false");
    assert_eq!(run.timeout, Duration::from_mins(10));
    assert!(matches!(&first.action, Action::Restart(name) if name.source == "s"));
    assert!(matches!(&second.action, Action::Restart(name) if name.source == "t"));
    assert!(second.restart.is_empty());
}

#[test]
fn modes_are_octal() {
    for mode in ["0644", "644", "'644'", "0o644"] {
        let role = web(&[(RECIPE, &format!("steps: [{{ directory: /a, mode: {mode} }}]"))]);
        let Action::Directory { access, .. } = &role.recipes[0].steps[0].action else { panic!() };
        assert_eq!(access.mode, Some(0o644));
    }
}

#[test]
fn a_broken_file_breaks_only_its_users() {
    let catalog = catalog(&[
        ("images/bad.yaml", "["),
        ("recipes/bad/recipe.yaml", "stepz: []"),
        ("roles/a.yaml", "image: bad"),
        ("roles/b.yaml", "image: debian\nrecipes: bad"),
        ("roles/c.yaml", "image: debian\ninclude: b"),
        ("roles/d.yaml", "image: debian\ninclude: a"),
    ]);
    let valid = |name: &&str| catalog.role(name).unwrap().is_ok();
    assert_eq!(Vec::from_iter(catalog.role_names().filter(valid)), ["d", "web"]);
    assert_eq!(catalog.problems().len(), 2);
    assert!(valid(&"a@debian") && !valid(&"web@bad"));
}

#[test]
fn a_role_can_take_another_image() {
    let catalog =
        catalog(&[("images/alpine.yaml", "container: alpine:3"), (ROLE, "image: debian\npool: { warm: 2, max: 3 }")]);
    let [own, other] = ["web", "web@alpine"].map(|name| catalog.role(name).unwrap().unwrap());
    assert_eq!((&*other.name, &*other.image.name), ("web@alpine", "alpine"));
    assert_eq!(other.pool, PoolSize { warm: 0, auto: None, max: Some(3) });
    assert_ne!(own.version, other.version);
    assert!(catalog.role("web@x").is_none() && catalog.role("x@alpine").is_none());
}

#[test]
fn diamonds_of_includes_are_walked_once() {
    let files: Vec<_> = (1..60)
        .map(|n| (format!("roles/r{n}.yaml"), format!("image: debian\ninclude: [r{0}, r{0}]", n - 1)))
        .chain([("roles/r0.yaml".into(), "image: debian\nrecipes: app".into())])
        .collect();
    let files: Vec<_> = files.iter().map(|(path, text)| (&**path, &**text)).collect();
    assert_eq!(catalog(&files).role("r59").unwrap().unwrap().recipes.len(), 1);
}

#[test]
fn a_thousand_roles_share_their_recipe() {
    let steps = "steps:\n".to_owned() + &"- run: echo {{ port }}\n".repeat(20);
    let role = |n| format!("image: debian\nrecipes: app\nattributes: {{ port: {n} }}");
    let files: Vec<_> = (0..1000).map(|n| (format!("roles/r{n}.yaml"), role(n))).collect();
    let mut files: Vec<_> = files.iter().map(|(path, text)| (&**path, &**text)).collect();
    files.extend([(RECIPE, &*steps), (ROLE, "image: debian")]);
    let catalog = catalog(&files);
    let [first, last] = ["r0", "r999"].map(|name| catalog.role(name).unwrap().unwrap());
    assert!(Arc::ptr_eq(&first.recipes[0], &last.recipes[0]));
}

#[test]
fn a_folder_without_roles_is_no_lab() {
    let error = Catalog::from_dir(TempDir::new().unwrap().path()).unwrap_err();
    assert!(error.to_string().contains("has no `roles/` folder"), "{error}");
}
