use super::*;

/// The keys of a role of three recipes, after replacing text in the lab. Each comes with its number of recipes.
fn keys(role: &str, from: &str, to: &str) -> Vec<(usize, String)> {
    let text = "image: debian\nrecipes: [a, b, c]\nattributes: { x: 1, y: { z: 2, idle: 3 }, w: true }\n#more";
    let files = [
        ("recipes/a/recipe.yaml", "steps: [{ run: 'one {{ x }}' }, { run: each, each_bench: true }]"),
        ("recipes/b/recipe.yaml", "steps: [{ run: 'two {{ y.z }}' }, { service: db, restart: db }]"),
        ("recipes/b/site.yml", "- hosts: all"),
        ("recipes/c/recipe.yaml", "steps: [{ run: three, when: w }]"),
        (&*format!("roles/{role}.yaml"), text),
    ]
    .map(|(path, text)| (path.to_owned(), text.replace(from, to)));
    let role = catalog(&files.each_ref().map(|(path, text)| (&**path, &**text))).role(role).unwrap().unwrap();
    role.prefixes().iter().map(|prefix| (prefix.recipes, prefix.key("ground"))).collect()
}

fn common(one: Vec<(usize, String)>, other: Vec<(usize, String)>) -> Vec<usize> {
    one.into_iter().filter(|key| other.contains(key)).map(|(recipes, _)| recipes).collect()
}

#[test]
fn a_change_counts_from_the_first_recipe_that_sees_it() {
    for (from, to, kept) in [
        ("one", "uno", 0),
        ("x: 1", "x: 9", 0),
        ("two", "due", 1),
        ("z: 2", "z: 9", 1),
        ("three", "tre", 2),
        ("w: true", "w: false", 2),
        ("idle: 3", "idle: 9", 3),
        ("run: each", "run: every, secrets: [TOKEN]", 3),
        ("#more", "ready: x", 3),
    ] {
        assert_eq!(common(keys("web", "#more", ""), keys("db", from, to)), Vec::from_iter(1..=kept), "{to}");
    }
}

#[test]
fn what_may_be_read_counts_as_read() {
    let lab = |step: &str, idle: u32| {
        let role = format!("image: debian\nrecipes: [app]\nattributes: {{ y: {{ z: 1, idle: {idle} }}, k: z }}");
        let files = [(RECIPE, &*format!("steps: [{step}]")), ("recipes/app/site.yml", "- hosts: all"), (ROLE, &role)];
        web(&files).prefixes()[0].key("ground")
    };
    for step in ["ansible: site.yml", "run: '{{ y[k] }}'", "{ run: a, when: 'y | length > 1' }"] {
        assert_ne!(lab(step, 1), lab(step, 2), "{step}");
    }
    for (read, shared) in [("facts.hostname", 1), ("facts[\"hostname\"]", 1), ("facts.os", 3)] {
        assert_eq!(common(keys("web", "y.z", read), keys("db", "y.z", read)).len(), shared, "{read}");
    }
}

#[test]
fn none_holds_a_secret_or_depends_on_a_later_service() {
    for (from, to, expected) in [
        ("service: db,", "service: db, secrets: [TOKEN],", &[1][..]),
        ("run: three", "service: db, command: other", &[1, 3]),
        ("run: three", "service: db.service, command: other", &[1, 3]),
        ("run: three", "service: '{{ x }}'", &[1, 3]),
        ("run: three", "service: web", &[1, 2, 3]),
        ("run: each", "service: db", &[1]),
    ] {
        assert_eq!(Vec::from_iter(keys("web", from, to).iter().map(|key| key.0)), expected, "{to}");
    }
}
