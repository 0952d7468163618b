use super::*;
use crate::lab::{Place, Scope, Template, dry_run, render};

/// No sample has `from`, so nothing is fetched.
fn fuzz(path: &str, samples: &[&str]) {
    let lab = folder(&[(path, ""), ("recipes/app/templates/t", "{{ a.b }}")]);
    crate::fuzz::check(samples, |bytes| {
        std::fs::write(lab.path().join(path), bytes).unwrap();
        let catalog = Catalog::from_dir(lab.path()).unwrap();
        assert!(catalog.explain("web").unwrap().is_ok() || !catalog.problems().is_empty());
        catalog.problems().is_empty()
    });
}

#[test]
fn fuzz_images() {
    let sum = "a".repeat(64);
    let ready = format!(
        "vm: {{ disk: 'https://example.com/d', sha256: {sum}, kernel: /k, cmdline: quiet }}\ncontainer: example.com/a:1\n"
    );
    fuzz(IMAGE, &["bootstrap:\n  debian: bookworm\n  packages: [python3]\n", &ready]);
}

#[test]
fn fuzz_recipes() {
    let sample = "attributes: { a: &a { b: 1.10, l: [x, 'y'] }, c: { <<: *a } }\nsteps:\n  - package: [a=1]\n  - user: shop\n\
        \x20 - { template: /é, source: t, mode: '0644', restart: s }\n  - { service: s, command: 'a {{ c.b | quote }}' }\n\
        \x20 - run: |\n      echo ${#x} {{ secrets.K }}\n    secrets: [K]\n    each_bench: true\n    when: facts.cpus > 1\n    timeout: 2m\n    retries: 2\n";
    fuzz(RECIPE, &[sample]);
}

#[test]
fn fuzz_roles() {
    let sample = "image: debian\nrecipes: [app]\nattributes:\n  a: { b: [1, ~, true] }\nruns_on: [vm]\nnetwork: none\n\
        size: { cpus: 2, memory: 1.5GiB, disk: 10G }\nready: a {{ a.b[0] }}\npool: { warm: 2, max: 8 }\nrebuild_every: 24h\n";
    fuzz(ROLE, &[sample]);
}

#[test]
fn fuzz_jobs() {
    let sample = "role: web\non:\n  push: { repo: 'https://git.example.com/a.git', branches: [main, 'v*'], poll: 1m }\n\
        \x20 package: { apt: 'https://apt.example.com', suite: stable, component: main, name: shop }\n\
        \x20 schedule: { cron: '*/10 3-5 * * MON', zone: Europe/Berlin }\nmatrix: { region: [eu, us] }\nsteps:\n  - install: [shop]\n\
        \x20 - run: make test\nresults: [reports/*.xml]\nartifacts: ['{a,b}/**']\nkeep: { on: failure, for: 2h }\n";
    fuzz("jobs/j.yaml", &[sample, include_str!("../../../jobs/shop-check.yaml")]);
}

#[test]
fn fuzz_templates() {
    let scope =
        Scope::new(&web(&[(ROLE, "image: debian\nattributes: { a: { b: [1, é] } }")]), &dry_run::samples(true)[0]);
    let samples = [
        "{% for v in a.b %}{{ loop.index * 2 }} {{ v | quote }}{% endfor %} ${#x} {# é #}{% raw %}{{{% endraw %}",
        "{%- set x = a.b[1:] | join('é') ~ \"\\\"\" %}{% if facts.cpus > 1 %}{% elif x %}{{ '%5s' | format(x) | indent(2) }}{{ range(3) | batch(2) | tojson }}{% endif %}",
    ];
    crate::fuzz::check(&samples, |bytes| {
        let template = Template { source: String::from_utf8_lossy(bytes).into(), place: Place::start_of("t") };
        render::check_template(&template).and_then(|()| scope.render(&template)).is_ok()
    });
}
