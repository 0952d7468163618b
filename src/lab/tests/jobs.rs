//! Jobs, and what `check` says of their mistakes.

use super::{catalog, problems};
use crate::lab::{JobAction, NotifyOn, PackageRepository, cell_label};

const JOB: &str = "jobs/tests.yaml";
const PLAIN: &str = "role: web\nsteps: [run: make]\n";

#[test]
fn a_job_is_read_with_its_defaults() {
    let text = "\u{feff}role: web\r
on:\r
  push: { repo: https://git.example.com/shop.git, branches: ['release/*', main], poll: 1m }\r
  package: [{ apt: https://apt.example.com/, suite: stable, name: shop }, { apt: https://example.com/flat, name: [a, b] }]\r
  schedule: { cron: '*/10 * * * *', zone: Europe/Berlin }\r
matrix: { region: [eu, no], python: [3.10, 3.9] }\r
steps:\r
  - install: [shop, 'tools=1:2.0~rc1']\r
  - run: docker ps --format '{{.ID}}'\r
results: [./reports/*.xml]\r
keep: { on: failure, for: 2h }\r
notify: [qa-mail, { to: chat, on: always }]\r
";
    let catalog = catalog(&[("jobs/tests.yml", text)]);
    let job = catalog.jobs()["tests"].clone().unwrap();
    let cells: Vec<_> = job.cells().iter().map(cell_label).collect();
    assert_eq!(
        cells,
        ["python=3.10, region=eu", "python=3.9, region=eu", "python=3.10, region=no", "python=3.9, region=no"]
    );
    assert_eq!(job.checkout.as_ref().unwrap().reference.as_deref(), Some("main"));
    let apt = PackageRepository::Apt {
        url: "https://apt.example.com".into(),
        suite: "stable".into(),
        component: "main".into(),
    };
    let flat = PackageRepository::Flat { url: "https://example.com/flat".into(), folder: "./".into() };
    assert_eq!([&job.on.package[0].repository, &job.on.package[1].repository], [&apt, &flat]);
    assert!(matches!(&job.steps[1].action, JobAction::Run(script) if script.ends_with("'{{.ID}}'")));
    assert_eq!(job.results, ["reports/*.xml"]);
    assert_eq!(job.notify[0].on, [NotifyOn::Failure, NotifyOn::Recovery]);
    assert_eq!(job.notify[1].on, [NotifyOn::Always]);
}

#[test]
fn each_mistake_has_one_message_at_its_place() {
    let more = [
        ("artifact: [a]", "3:1", "did you mean `artifacts`?"),
        ("quarantine: true", "3:13", "name their files in `results`"),
        ("results: r\nquarantine: { statuses: 139 }", "4:25", "from 1 to 123"),
        ("results: r\nquarantine: { bugs: true }", "4:21", "checks nothing out"),
        ("results: r\nlevels: { L0: 'a[' }", "4:15", "is not a glob"),
        ("monitor: { owner: qa }", "3:10", "needs `rules`"),
        ("monitor: { rules: [{ pass_rate: 0.9, over: 1h }] }", "3:33", "like `95%`"),
        ("monitor: { rules: [{ duration: 1m }] }", "3:20", "as in `over: 1h`"),
        ("monitor: { rules: [{ failures: 1 }, { failures: 2 }] }", "3:37", "must differ in `severity`"),
        ("monitor: { guide: 'javascript:a', rules: [failures: 1] }", "3:19", "http or https URL"),
        ("on: push", "3:5", "write `on: { push: { repo: URL } }`"),
        ("on: [psuh, schedule]", "3:6", "did you mean `push`?"),
        ("on: { package: [] }", "3:16", "write `on: { package: { apt: URL, name: NAME } }`"),
        ("on: { push: { repo: 'https://u:p@example.com/a' } }", "3:21", "holds a login"),
        ("on: { push: { repo: 'https://example.com/a', tags: ['v['] } }", "3:53", "is not a glob"),
        ("on: { push: { repo: 'https://example.com/a', tags: refs/tags/v1 } }", "3:52", "would match nothing"),
        ("on: { package: { apt: 'ftp://example.com', name: a } }", "3:23", "http or https URL"),
        ("on: { package: { rpm: 'http://example.com', name: a, suite: b } }", "3:61", "only with `apt`"),
        ("on: { package: { apt: 'http://example.com', name: 'a;b' } }", "3:51", "not a package's name"),
        ("on: { schedule: { cron: '0 3 * * *', zone: Europe/Berlim } }", "3:44", "did you mean `Europe/Berlin`?"),
        ("on: { schedule: '61 * * * *' }", "3:17", "not a cron expression"),
        ("on: { schedule: '0 0 30 2 *' }", "3:17", "never due"),
        ("on: { after: goood }", "3:14", "did you mean `good`?"),
        ("on: { after: tests }", "3:14", "would never end"),
        ("matrix: { image: [debain] }", "3:19", "did you mean `debian`?"),
        ("matrix: { a: [] }", "3:14", "nothing would run"),
        ("matrix: { a: [1, 1] }", "3:18", "here twice"),
        ("matrix: { a-b: [1], A_B: [2] }", "3:21", "can't be told from `a-b`"),
        ("matrix: { a: &x [1, 2, 3, 4, 5, 6, 7], b: *x, c: *x }", "3:9", "343 cells"),
        ("parameters: { a: { default: x, choices: [y] } }", "3:29", "not among the `choices`"),
        ("parameters: { a: {} }\non: { after: good }", "3:18", "add a `default`"),
        ("results: [../r.xml]", "3:11", "leaves the working folder"),
        ("env: { A=B: c }", "3:8", "not a variable's name"),
        ("notify: { to: qa, on: failures }", "3:23", "did you mean `failure`?"),
    ];
    let whole = [
        ("role: wep\nsteps: [run: make]", "1:7", "did you mean `web`?"),
        ("steps: [run: make]", "1:1", "needs `role: NAME`"),
        ("role: web", "1:1", "needs `steps`"),
        ("role: web\nsteps: [make test]", "2:9", "write `run: make test`"),
        ("role: web\nsteps: [{ run: a, reboot: true }]", "2:27", "two steps"),
        ("role: web\nsteps: [install: --force]", "2:18", "not a package's"),
        ("benches: { server: web }\nsteps: [{ run: a, on: sever }]", "2:23", "did you mean `server`?"),
    ];
    let more = more.map(|(text, place, cause)| (format!("{PLAIN}{text}"), place, cause));
    for (text, place, cause) in more.into_iter().chain(whole.map(|(text, place, cause)| (text.into(), place, cause))) {
        let catalog = catalog(&[(JOB, &text), ("jobs/good.yaml", PLAIN)]);
        let found = problems(&catalog);
        assert!(
            matches!(&found[..], [one] if one.starts_with(&format!("{JOB}:{place}: ")) && one.contains(cause)),
            "{text}: {found:#?}"
        );
        assert!(
            catalog.jobs()["tests"].is_err() && catalog.jobs()["good"].is_ok() && catalog.role("web").unwrap().is_ok()
        );
    }
}

#[test]
fn a_broken_job_does_not_break_its_follower() {
    let catalog = catalog(&[(JOB, "role: ["), ("jobs/next.yaml", &format!("{PLAIN}on: {{ after: tests }}"))]);
    assert!(catalog.jobs()["tests"].is_err() && catalog.jobs()["next"].is_ok());
}

#[test]
fn only_the_jobs_in_a_circle_are_broken_by_it() {
    let links = [("first", ""), ("a", "first, c"), ("b", "a, a"), ("c", "b"), ("last", "c, first"), ("apart", "first")];
    let files = links.map(|(job, after)| {
        let on = if after.is_empty() { String::new() } else { format!("on: {{ after: [{after}] }}") };
        (format!("jobs/{job}.yaml"), format!("role: web\nsteps: [run: 'true']\n{on}"))
    });
    let lab = catalog(&files.each_ref().map(|(path, text)| (path.as_str(), text.as_str())));
    let broken: Vec<_> = lab.jobs().iter().filter(|(_, job)| job.is_err()).map(|(name, _)| name).collect();
    assert_eq!(broken, ["a", "b", "c"], "{:#?}", problems(&lab));
}
