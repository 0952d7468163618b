use serde_json::{Value, json};

use super::*;

fn explained(files: &[(&str, &str)]) -> Value {
    json!(catalog(files).explain("web").unwrap().unwrap())
}

fn at(file: &str, line: usize) -> Value {
    json!({ "file": file, "line": line })
}

#[test]
fn recipes_come_in_order_with_every_reason() {
    let web = explained(&[
        (RECIPE, "needs: os\nsteps:\n- template: /a\n  content: '{{ secrets.KEY }}'\n  secrets: KEY"),
        ("recipes/os/recipe.yaml", ""),
        ("roles/base.yaml", "image: debian\nrecipes: os"),
        (ROLE, "image: debian\ninclude: base\nrecipes: app"),
    ]);
    let [os, app] = &web["recipes"].as_array().unwrap()[..] else { panic!("{web}") };
    assert_eq!(
        os["wanted_by"],
        json!([
            { "kind": "role", "name": "base", "at": at("roles/base.yaml", 2) },
            { "kind": "recipe", "name": "app", "at": at(RECIPE, 1) },
        ])
    );
    let step = &app["steps"][0];
    assert_eq!(
        json!([step["action"], step["subject"], step["secrets"], step["at"]]),
        json!(["template", "/a", ["KEY"], at(RECIPE, 3)])
    );
}

#[test]
fn attributes_say_where_they_were_set_and_what_they_replace() {
    let base = "roles/base.yml";
    let web = explained(&[
        (
            RECIPE,
            "\u{feff}attributes:\r\n  db:\r\n    port: 1\r\n    a.b: 1.10\r\n  tls: false\r\n  log: { to: x }\r\n",
        ),
        (base, "image: debian\nattributes: { db: { port: 2 } }"),
        (
            ROLE,
            "image: debian\ninclude: base\nrecipes: app\nattributes:\n  db: { port: 3 }\n  tls: { key: k }\n  log: []",
        ),
    ]);
    let set = |name: &str, value: Value, at: Value| json!({ "name": name, "value": value, "at": at });
    let over = |mut set: Value, overrides: &[Value]| {
        set["overrides"] = overrides.into();
        set
    };
    assert_eq!(
        web["attributes"],
        json!([
            over(set("db[\"a.b\"]", json!("1.10"), at(RECIPE, 4)), &[]),
            over(
                set("db.port", json!(3), at(ROLE, 5)),
                &[set("db.port", json!(2), at(base, 2)), set("db.port", json!(1), at(RECIPE, 3))]
            ),
            over(set("log", json!([]), at(ROLE, 7)), &[set("log", json!({ "to": "x" }), at(RECIPE, 6))]),
            over(set("tls.key", json!("k"), at(ROLE, 6)), &[set("tls", json!(false), at(RECIPE, 5))]),
        ])
    );
}

#[test]
fn a_broken_role_gives_its_problems() {
    let error = catalog(&[(RECIPE, "stepz: []")]).explain("web").unwrap().unwrap_err().to_string();
    assert!(error.contains("recipes/app/recipe.yaml:1:1: unknown key `stepz`"), "{error}");
}
