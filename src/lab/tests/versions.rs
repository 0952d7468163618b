use super::*;

const SUM: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

/// The version of one lab, after replacing text in its files and their names.
fn version(from: &str, to: &str) -> String {
    let files = [
        (IMAGE, &*format!("vm: {{ disk: /one.qcow2, sha256: {SUM} }}")),
        (RECIPE, "steps:\n- run: |\n    echo {{ db.port }}\n    echo {{ word[1:] }}\n  timeout: 1m\n- { file: /a, source: a.txt }\n"),
        ("recipes/app/files/a.txt", "hello"),
        (ROLE, "image: debian\nrecipes: [app]\nattributes: { db: { port: 5432, unused: 7 }, word: xyz }\n#more"),
    ]
    .map(|(path, text)| (path.replace(from, to), text.replace(from, to)));
    web(&files.each_ref().map(|(path, text)| (&**path, &**text))).version.clone()
}

#[test]
fn versions_are_stable_between_releases() {
    assert_eq!(version("#more", ""), "a59594716418");
}

#[test]
fn what_shapes_a_bench_counts() {
    let base = version("#more", "");
    for (from, to) in [
        ("0123", "3210"),
        ("echo", "printf"),
        ("hello", "hullo"),
        ("5432", "5433"),
        ("xyz", "xzy"),
        ("timeout: 1m", "each_bench: true"),
        ("#more", "size: { cpus: 2 }"),
        ("#more", "network: none"),
        ("#more", "ready: x"),
        ("#more", "snapshot: false"),
    ] {
        assert_ne!(version(from, to), base, "{to}");
    }
}

#[test]
fn nothing_else_counts() {
    let base = version("#more", "");
    for (from, to) in [
        ("one.qcow2", "two.qcow2"),
        ("abcdef", "ABCDEF"),
        ("debian", "renamed"),
        ("app", "renamed"),
        ("a.txt", "b.txt"),
        ("\n", "\r\n"),
        ("steps:", "# comment\n\nsteps:"),
        ("port: 5432, unused: 7", "other: 8, port: 5432"),
        ("timeout: 1m", "timeout: 2m"),
        ("#more", "description: x\npool: { warm: 1 }\nruns_on: vm\nready_timeout: 1s"),
        ("#more", "size: { memory: 1024M }"),
    ] {
        assert_eq!(version(from, to), base, "{to}");
    }
}

#[test]
fn a_recipes_end_counts_only_for_restarts() {
    let same_when_split = |first: &str| {
        let joined = web(&[(RECIPE, &format!("steps: [{first}, {{ run: b }}]"))]);
        let split = web(&[
            ("recipes/first/recipe.yaml", &format!("steps: [{first}]")),
            (RECIPE, "needs: first\nsteps: [{ run: b }]"),
        ]);
        joined.version == split.version
    };
    assert!(same_when_split("{ run: a }"));
    assert!(!same_when_split("{ run: a, restart: s }"));
}
