use super::*;

/// Checks a lab with this one file changed. `expected` leaves out the file's name.
#[track_caller]
fn assert_problems(file: &str, text: &str, expected: &[&str]) {
    let expected: Vec<_> = expected.iter().map(|rest| format!("{file}:{rest}")).collect();
    assert_eq!(problems(&catalog(&[(file, text)])), expected);
}

#[test]
fn one_run_finds_every_fault_of_a_role() {
    assert_problems(
        ROLE,
        "image: debain\nrecipes: [ap]\nredy: x\npool: { warm: 3, max: 2 }\nsize: { memory: 512 }\n\
         attributes: { facts: 1 }\nsnapshot: no\ninclude: other",
        &[
            "1:8: there is no image `debain`; did you mean `debian`?",
            "2:11: there is no recipe `ap`; did you mean `app`?",
            "3:1: unknown key `redy`; did you mean `ready`?",
            "4:7: `warm` is 3, but `max` is only 2; raise `max`",
            "5:17: `512` has no unit; write `512MiB` or `512GiB`",
            "6:15: `facts` is reserved for Benchyard's own; rename this attribute",
            "7:11: `snapshot` takes `true` or `false`, but here is `no`",
            "8:10: there is no role `other`; add `roles/other.yaml`",
        ],
    );
}

#[test]
fn faults_of_steps() {
    assert_problems(
        RECIPE,
        "steps:\n- pakage: a\n- { run: a, service: b }\n- { run: a, mode: 644 }\n- file: /a\n\
         - { directory: /a, mode: 999 }\n- package: --purge\n- { file: /a, source: ../../x }\n\
         - { directory: /a, user: b }\n- { run: a, when: '{{ b }}' }",
        &[
            "2:3: unknown key `pakage`; did you mean `package`?",
            "3:3: a step has one action, but here are `service` and `run`; start each with `- `",
            "4:13: `mode` has no meaning in a `run` step; it belongs to: directory, file, template",
            "5:3: `file` needs `source` or `content`; for an empty file write `content: \"\"`",
            "6:26: `999` is not a mode; write octal digits, such as `0644`",
            "7:12: `--purge` is not a package; write `name` or `name=version`, and several as `[a, b]`",
            "8:23: `../../x` is outside the recipe; put the file in `recipes/app/files/`",
            "9:20: `user` says who runs commands, and here are none; did you mean `owner`?",
            "10:20: `when` is an expression already; remove `{{` and `}}`",
        ],
    );
}

#[test]
fn faults_of_images() {
    assert_problems(
        IMAGE,
        "vm:\n  disk: https://example.com/d\n  kernel: boot/k",
        &[
            "2:9: a URL needs a checksum; add `sha256` beside it",
            "3:11: `boot/k` is not an http(s) URL or an absolute path on the server",
        ],
    );
    assert_problems(IMAGE, "bootstrap: { debian: --help }", &["1:22: `--help` is not a suite, such as `bookworm`"]);
    assert_problems(IMAGE, "", &["1:1: an image needs `bootstrap`, `vm` or `container`"]);
}

#[test]
fn faults_of_file_names() {
    assert_problems("roles/web.yml", "", &["1:1: `roles/web.yaml` defines the role `web` too; remove one"]);
    assert_problems("recipes/db.yaml", "", &["1:1: a recipe is a folder; move this to `recipes/db/recipe.yaml`"]);
    assert_problems(
        "roles/a@b.yaml",
        "",
        &["1:1: `a@b` is not a name; use up to 64 letters, digits, `.`, `_` and `-`, and no `-` first"],
    );
    assert_problems("roles/README.md", "", &[]);
    assert_problems("role/a.yaml", "", &["1:1: this isn't read; move it to `roles`"]);
    assert_problems("image/logo.png", "", &[]);
    for file in ["roles/a.yaml.txt", "jobs/a.yalm"] {
        assert_problems(file, "", &["1:1: this isn't read; end its name in `.yaml`"]);
    }
}

#[test]
fn an_unquoted_template_names_the_mend() {
    for line in ["run: {{ a }}", "run: {{ a }}/bin/x"] {
        let found = problems(&catalog(&[(RECIPE, &format!("steps:\n- {line}\n"))]));
        assert!(found[0].ends_with("a value that starts with `{{` needs quotes around it"), "{found:?}");
    }
}

#[test]
fn a_cycle_is_one_problem() {
    let catalog = catalog(&[
        (RECIPE, "needs: b"),
        ("recipes/b/recipe.yaml", "needs: app"),
        ("roles/other.yaml", "image: debian\nrecipes: b\ninclude: other"),
    ]);
    assert_eq!(
        problems(&catalog),
        [
            "recipes/app/recipe.yaml:1:8: recipes form a cycle: app -> b -> app; remove one of these links",
            "roles/other.yaml:3:10: roles form a cycle: other -> other; remove one of these links",
        ]
    );
}

#[test]
fn sources_are_real_files_of_bounded_size() {
    let steps = ["indx.html", "link", "big"].map(|name| format!("\n- file: /a\n  source: {name}"));
    let dir = folder(&[(RECIPE, &format!("steps:{}", steps.concat())), ("recipes/app/files/index.html", "")]);
    let files = dir.path().join("recipes/app/files");
    std::os::unix::fs::symlink("index.html", files.join("link")).unwrap();
    std::fs::File::create(files.join("big")).unwrap().set_len(65 << 20).unwrap();
    let catalog = Catalog::from_dir(dir.path()).unwrap();
    assert_eq!(
        Vec::from_iter(catalog.problems().iter().map(|problem| &problem.message)),
        [
            "there is no `recipes/app/files/indx.html`; did you mean `index.html`?",
            "`recipes/app/files/link` is a symbolic link; put the file itself there",
            "`recipes/app/files/big` is larger than 64MiB; download large files in a `run` step",
        ]
    );
}

#[test]
fn a_syntax_error_is_placed_inside_its_template() {
    let catalog = catalog(&[
        (RECIPE, "steps: [{ template: /a, source: a.j2 }]"),
        ("recipes/app/templates/a.j2", "one\né {{ .Name }}\n"),
    ]);
    assert_eq!(
        problems(&catalog),
        ["recipes/app/templates/a.j2:2:6: syntax error: unexpected `.`; \
          put literal braces between `{% raw %}` and `{% endraw %}`"]
    );
}

#[test]
fn a_dry_run_finds_what_is_undefined() {
    assert_problems(
        RECIPE,
        "attributes: { db: { port: 1 } }\nsteps:\n- run: |\n    one\n    two {{ db.prot }}\n\
         - run: a {{ facts.hostnme }}\n- run: a {{ secrets.KEY }}\n- { run: a, when: debug }\n\
         - run: a {{ name | quote }}\n  when: facts.os == 'debian'",
        &[
            "5:12: in the role `web`, `db.prot` is undefined; did you mean `port`?",
            "6:13: unknown fact `hostnme`; did you mean `hostname`?",
            "7:13: the secret `KEY` is not declared; only a step with `secrets: [KEY]` sees it",
            "8:19: in the role `web`, `debug` is undefined; set it under `attributes`",
            "9:20: in the role `web`, `name` is undefined; set it under `attributes`",
        ],
    );
}

#[test]
fn a_dry_run_raises_no_false_alarms() {
    let recipe = "attributes: { names: { fedora: httpd } }\nsteps:\n\
        - { run: 'a {{ extra }}', when: extra is defined }\n\
        - { run: 'a {{ extra }}', when: facts.os != 'fedora' }\n\
        - { run: 'a {{ secrets.KEY }}', secrets: KEY }\n\
        - run: a {{ names[facts.os] }} {{ extra | default(1) }}\n\
        - run: a {% if facts.os == 'debian' %}{{ extra }}{% endif %}";
    let catalog = catalog(&[(RECIPE, recipe), (IMAGE, "container: fedora:40")]);
    assert_eq!(problems(&catalog), [""; 0]);
}

#[test]
fn a_misspelt_key_causes_no_further_alarms() {
    assert_problems(
        RECIPE,
        "atributes: { a: 1 }\nsteps:\n- run: a {{ a }}",
        &["1:1: unknown key `atributes`; did you mean `attributes`?"],
    );
}

#[test]
fn endless_expressions_leave_the_stack_alone() {
    for (start, link, end) in [
        ("{{ a", "+a", " }}"),
        ("{{ a", ".a", " }}"),
        ("{{ a", "|e", " }}"),
        ("{{ ", "-", "a }}"),
        ("{{ ", "(", " }}"),
        ("{% if a %}", "{% elif a %}", "{% endif %}"),
    ] {
        for (count, refused) in [(99, false), (50_000, true)] {
            let source = format!("{start}{}{end}", link.repeat(count));
            let found = problems(&catalog(&[
                (RECIPE, "steps: [{ template: /a, source: a }]"),
                ("recipes/app/templates/a", &source),
            ]));
            assert_eq!(found[0].contains("over 100 operators"), refused, "{found:?}");
        }
    }
}

#[test]
fn a_name_is_guessed_for_every_role_that_lacks_it_but_only_so_many_names_are() {
    let guessed = |missing: fn(usize) -> String| {
        let role = |role| (format!("roles/r{role}.yaml"), format!("image: debian\nrecipes: [{}]", missing(role)));
        let files: Vec<_> =
            (0..300).map(role).chain([("recipes/database-server/recipe.yaml".into(), String::new())]).collect();
        let found =
            problems(&catalog(&Vec::from_iter(files.iter().map(|(path, text)| (path.as_str(), text.as_str())))));
        assert_eq!(found.len(), 300);
        found.iter().filter(|problem| problem.contains("did you mean `database-server`?")).count()
    };
    assert_eq!(guessed(|_| "database-servr".into()), 300);
    assert_eq!(guessed(|role| format!("database-server{role}")), 200);
}

#[test]
fn a_small_file_cannot_take_much_time_or_memory() {
    let numbered = |count, each: fn(usize) -> String| (0..count).map(each).collect::<String>();
    let (services, command) = (numbered(2000, |n| format!("s{n}, ")), "a".repeat(500_000));
    assert_problems(
        RECIPE,
        &format!("steps:\n- restart: [{services}]\n  only_if: {command}"),
        &["2:12: the step takes the lab's files beyond 512MiB; restart fewer services in it"],
    );

    let names = numbered(20_000, |n| format!("k{n}: web, "));
    for (key, cause) in [
        ("role: web\nmatrix", "3:9: `matrix` takes at most 256 names; remove some"),
        ("role: web\nparameters", "3:13: `parameters` takes at most 256 names; remove some"),
        ("benches", "2:10: `benches` takes 1 to 64 entries of `NAME: ROLE`"),
    ] {
        assert_problems("jobs/j.yaml", &format!("steps: [run: a]\n{key}: {{ {names} }}"), &[cause]);
    }

    let unknown_facts = format!("steps: [run: 'a {}']", "{{facts.x}}".repeat(20_000));
    for recipe in [format!("steps: [{{ run: a, {names} }}]"), unknown_facts] {
        assert_eq!(catalog(&[(RECIPE, &recipe)]).problems().len(), 101);
    }
}
