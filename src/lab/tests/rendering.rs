use super::*;
use crate::lab::{Condition, Place, Scope, Template, dry_run};

fn scope(attributes: &str) -> Scope {
    let role = web(&[(ROLE, &format!("image: debian # é\nattributes: {attributes}"))]);
    Scope::new(&role, &dry_run::samples(true)[0])
}

fn template(source: &str) -> Template {
    Template { source: source.to_owned(), place: Place::start_of("t.html") }
}

fn render(scope: &Scope, source: &str) -> String {
    scope.render(&template(source)).unwrap_or_else(|problem| problem.message)
}

#[test]
fn values_print_as_they_were_written() {
    let values = "1.10 0644 1.5 1.0 80 -1 +1 0x1F 1e3 12e4567 1_000 .inf true false no 12:30 \
                  123456789012345678901234567890123456789012345";
    let scope = scope(&format!("{{ all: [{}] }}", values.replace(' ', ", ")));
    let printed = render(&scope, "{% for v in all %}{{ v }} {% endfor %}\n");
    assert_eq!(printed, format!("{values} \n"));
    assert_eq!(render(&scope, "{{ all[4] + 1 }} {{ facts.os }}"), "81 debian");
}

#[test]
fn anchors_and_merge_keys_keep_the_text() {
    let scope = scope("{ a: &a { v: &v 1.10, 80: x }, b: { <<: *a, w: *v }, t: !!float 2.50 }");
    assert_eq!(render(&scope, "{{ b.v }} {{ b.w }} {{ b['80'] }} {{ t }}"), "1.10 1.10 x 2.50");
}

#[test]
fn shell_text_survives() {
    let scope = scope("{ a: \"it's <$b>\", list: [a, b c, true] }");
    for (source, expected) in [
        ("${#x} {{ 1 }} ${#y[@]} {# note #}", "${#x} 1 ${#y[@]} "),
        ("{% raw %}${#x} {{.Id}}{% endraw %}", "${#x} {{.Id}}"),
        ("{{ a }}", "it's <$b>"),
        ("{{ list | quote }} {{ '' | quote }}", "a 'b c' true ''"),
    ] {
        assert_eq!(render(&scope, source), expected);
    }
    assert_eq!(shlex::split(&render(&scope, "{{ a | quote }}")).unwrap(), ["it's <$b>"]);
}

#[test]
fn secrets_are_seen_only_where_given() {
    let bare = scope("{}");
    let with = bare.with_secrets(&[("KEY".into(), "k".into())].into());
    assert_eq!(render(&with, "{{ secrets.KEY }}"), "k");
    assert_eq!(render(&bare, "{{ secrets.KEY }}"), "`secrets.KEY` is undefined");
}

#[test]
fn rendering_is_strict_and_bounded() {
    let scope = scope("{ unset: ~ }");
    for (source, expected) in [
        ("{{ unset }}", "invalid operation: the value is null; set the attribute, or write \"\" for empty text"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "the template takes too long; shorten its loops",
        ),
        ("{% for a in range(999) %}{{ 'x' * 99999 }}{% endfor %}", "the result is larger than 16MiB; shorten it"),
    ] {
        assert_eq!(render(&scope, source), expected);
    }
}

#[test]
fn conditions() {
    let scope = scope("{ tls: false, gzip: no }");
    let holds = |source| scope.holds(&Condition(template(source))).map_err(|problem| problem.message);
    assert_eq!(holds("tls"), Ok(false));
    assert_eq!(holds("not tls and facts.cpus == 1"), Ok(true));
    assert_eq!(holds("other").unwrap_err(), "`other` is undefined");
    assert_eq!(
        holds("gzip").unwrap_err(),
        "invalid operation: the text `no` would count as true; write a bare `false`"
    );
}
