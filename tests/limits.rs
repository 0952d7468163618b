//! Input beyond a limit is refused by the real binary, under a cap on memory and CPU time.
//! `--nocapture` shows what each case took.

use std::fs;
use std::process::Command;

const MEBIBYTE: usize = 1 << 20;
const TEMPLATE: &str = "recipes/a/templates/t";

/// Runs `line` in a small lab with `files` written over it, and expects `words` in what it says.
#[allow(clippy::zombie_processes, reason = "wait4 reaps it, and tells what it used")]
#[track_caller]
fn capped(mebibytes: usize, line: &str, files: &[(String, String)], words: &str) {
    let dir = tempfile::tempdir().unwrap();
    let lab = [
        file("images/d.yaml", "bootstrap: { debian: bookworm }"),
        file("roles/r.yaml", "image: d\nrecipes: [a]"),
        file("recipes/a/recipe.yaml", "attributes: { a: [1, 2.5] }\nsteps: [{ template: /a, source: t }]"),
        file(TEMPLATE, ""),
    ];
    for (path, text) in lab.iter().chain(files) {
        fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
        fs::write(dir.path().join(path), text).unwrap();
    }
    let log = fs::File::create(dir.path().join("said")).unwrap();
    let mut command = Command::new("prlimit");
    command.args([
        &format!("--data={}", mebibytes * MEBIBYTE),
        "--cpu=30",
        "--core=0",
        env!("CARGO_BIN_EXE_benchyard"),
    ]);
    let pid = command
        .args(line.split(' '))
        .current_dir(&dir)
        .stdout(log.try_clone().unwrap())
        .stderr(log)
        .spawn()
        .unwrap()
        .id();
    let mut status = 0;
    // SAFETY: zeros are a valid `rusage`, and both pointers are to locals.
    let used = unsafe {
        let mut used = std::mem::zeroed();
        libc::wait4(pid as i32, &mut status, 0, &mut used);
        used
    };
    let said = fs::read_to_string(dir.path().join("said")).unwrap();
    let seconds: f64 =
        [used.ru_utime, used.ru_stime].iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum();
    println!("{seconds:.2} s, {} MiB: {words}", used.ru_maxrss >> 10);
    assert!(libc::WIFEXITED(status) && said.contains(words) && said.len() < MEBIBYTE, "status {status}: {said:.1000}");
}

fn file(path: &str, text: impl Into<String>) -> (String, String) {
    (path.into(), text.into())
}

fn numbered(count: usize, each: impl Fn(usize) -> String) -> String {
    (0..count).map(each).collect()
}

#[test]
fn templates() {
    let looped = |start: &str, step: &str, times: u32| {
        format!(
            "{{% set n = namespace(s={start}) %}}{{% for i in range({times}) %}}{{% set n.s = {step} %}}{{% endfor %}}{{{{ n.s }}}}"
        )
    };
    for (template, words) in [
        (looped("'x'", "n.s ~ n.s", 60), "takes too long"),
        (looped("0", "range(90000) | sum", 90_000), "takes too long"),
        (looped("[]", "[n.s]", 90_000), "nest too deeply"),
        (looped("0", "n", 1), "a namespace holds itself"),
        (format!("{{% set b = 0 %}}{}{{{{ b }}}}", "{%set b=[[[[[[[[b]]]]]]]]%}".repeat(10_000)), "nest too deeply"),
        ("{{ 'a\nb' | indent(99999999999) }}".into(), "takes too long"),
        ("{{ range(99999999999) }}".into(), "too many elements"),
        ("{% for a in range(999) %}{{ 'x' * 99999 }}{% endfor %}".into(), "larger than 16MiB"),
        ("a".repeat(MEBIBYTE + 1), "larger than 1MiB"),
        // Those that are rendered apart see the same values, and their faults have a place.
        (
            looped("0", "n.s + a[i]", 2) + "{% if n.s != 3.5 or facts.os != 'debian' %}{{ no }}{% endif %}",
            "no problems",
        ),
        (looped("0", "b", 1).replace("{{", "\n{{ c }}{{"), "templates/t:"),
    ] {
        capped(256, "check", &[file(TEMPLATE, template)], words);
    }
}

#[test]
fn lab_files() {
    let long = "k".repeat(100_000);
    for (role, words) in [
        (" ".repeat(MEBIBYTE), "larger than 1MiB"),
        (format!("attributes:\n  a: {}", "[".repeat(100_000)), "roles/r.yaml:3:"),
        (
            format!("a0: &a0 [x, x]\n{}", numbered(60, |n| format!("a{0}: &a{0} [*a{n}, *a{n}]\n", n + 1))),
            "too many values or aliases",
        ),
        (format!("attributes:\n  a: &a {long}\n  b: [{}]", "*a,".repeat(900)), "too many values or aliases"),
        (
            format!("attributes:\n  ? {long}\n  : {{{}}}", numbered(10_000, |n| format!("k{n}: 1,"))),
            "expands to over 64MiB",
        ),
        (format!("attributes:\n  ? {long}\n  : 1\nready: '{{{{ {long}x }}}}'"), "1 problem"),
        (numbered(10_000, |n| format!("k{n}: 1\n")), "further problems are left out"),
    ] {
        capped(256, "check", &[file("roles/r.yaml", format!("image: d\n{role}"))], words);
    }
    capped(256, "serve --config /dev/zero", &[], "larger than 1MiB");
}

#[test]
fn whole_labs() {
    let roles = |count, text| (0..count).map(move |n| file(&format!("roles/r{n}.yaml"), text));
    capped(256, "check", &Vec::from_iter(roles(10_000, "")), "over 10000 entries");
    let shared = file("roles/r.yaml", format!("image: d\nattributes: {{ a: {} }}", "a".repeat(1_000_000)));
    capped(
        768,
        "check",
        &Vec::from_iter(roles(2000, "image: d\ninclude: r").chain([shared])),
        "roles expand to over 512MiB",
    );
}

#[test]
#[ignore = "scripts/test --all"]
fn slow_labs() {
    let recipe = file("recipes/a/recipe.yaml", format!("steps:\n{}", "- { template: /a, source: t }\n".repeat(1000)));
    let template = file(TEMPLATE, "{% for i in range(90000) %}{{ i }}{% endfor %}");
    capped(256, "check", &[recipe, template], "no problems");
    let aliases = format!("image: d\nattributes:\n  a: &a {}\n  b: [{}]", "a".repeat(4000), "*a,".repeat(900));
    let roles = (0..1000).map(|n| file(&format!("roles/r{n}.yaml"), &aliases));
    capped(1280, "check", &Vec::from_iter(roles), "lab's files beyond 512MiB");
}

#[test]
fn result_files() {
    let entities = numbered(30, |n| format!("<!ENTITY a{} '&a{n};&a{n};'>", n + 1));
    for (text, words) in [
        (format!("<!DOCTYPE a [<!ENTITY a0 'a'>{entities}]><testsuite name='&a30;'/>"), "entit"),
        ("<testsuite>".repeat(100_000), "128"),
        (format!("<testsuite {}/>", numbered(100_000, |n| format!("a{n}='' "))), "256"),
        ("1..99999999999\nok\n".into(), "planned 99999999999 tests but ran 1"),
        ("ok\n".repeat(1_000_001), "more than 1000000 tests"),
    ] {
        capped(512, "report f", &[file("f", text)], words);
    }
    capped(768, "report /dev/zero", &[], "over 256 MiB");
}
