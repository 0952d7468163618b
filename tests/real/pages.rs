//! The pages, as people use them: in a real browser, on real benches.

use std::fs;

use serde_json::json;

use crate::browser::{Browser, ENTER};
use crate::support::{run, until};
use crate::yard::{Flavour, Yard, tiny};

const PASSWORD: &str = "correct horse battery";
const SCREEN: &str = ".xterm-rows";

/// Signed in as a new tester, by the link that an admin makes.
pub fn tester(yard: &Yard, name: &str) -> Browser {
    let link = yard.by(&format!("user add {name}")).text();
    let browser = Browser::start(link.split_once("/sign-in").unwrap().0);
    browser.open(&link);
    browser.click("Continue");
    browser.sees("main", "Choose a password");
    browser
}

/// Types a line, and waits for `answer`.
#[track_caller]
fn shell(browser: &Browser, line: &str, answer: &str) -> String {
    browser.sees(".terminal [role=status]", "Connected");
    browser.sees(SCREEN, "#");
    browser.press(".xterm-helper-textarea", &format!("{line}{ENTER}"));
    browser.sees(SCREEN, answer)
}

on!(a_tester_gets_a_bench_from_the_form_and_works_on_it: Podman; also Libvirt);
fn a_tester_gets_a_bench_from_the_form_and_works_on_it(flavour: Flavour) {
    let recipe = "steps:\n  - run: echo preparing-$((6 * 7)); GATE\n";
    let role = tiny("description: A shop to <i>test</i>\nrecipes: [slow]");
    let mut yard = Yard::start(flavour, &[("recipes/slow/recipe.yaml", recipe), ("roles/shop.yaml", &role)]);
    yard.by("user add bob").exits(0);
    yard.by("user add vic --access viewer").exits(0);
    let browser = tester(&yard, "ann");
    browser.fill("New password", PASSWORD);
    browser.click("Set password");
    browser.sees("main", "Current password");
    browser.click("Sign out");
    browser.sees("h1", "Sign in");

    // A page that needs a session leads to signing in, and back.
    browser.open(&format!("{}/new", yard.url));
    browser.sees("h1", "Sign in");
    browser.examine("sign-in");
    browser.fill("Name", "Ann");
    browser.fill("Password", &format!("wrong{ENTER}"));
    browser.sees(".mistake", "The name or the password is wrong.");
    browser.console_has_only(&["status of 401"]);
    browser.fill("Password", &format!("{PASSWORD}{ENTER}"));
    browser.sees(".choices", "A shop to <i>test</i>");

    browser.click("shop");
    browser.fill("Name", "my bench");
    browser.fill("Lifetime", "soon");
    browser.click("Create bench");
    browser.sees(".mistake", "Lifetime: soon");
    browser.fill("Lifetime", "30m");
    browser.click("Create bench");
    browser.sees(".mistake", "Name: a name has");
    let typed = "[document.activeElement.name, ...new FormData(document.forms.new).values()].join()";
    assert_eq!(browser.value(typed), "name,true,2h,shop,,my bench,30m");
    browser.console_has_only(&["status of 422"]);
    browser.examine("new");
    browser.fill("Name", &format!("mine{ENTER}"));

    let held = yard.gate.hold();
    browser.sees("#waiting", "Number 1 in the queue");
    browser.sees("#waiting .output", "preparing-42");
    browser.examine("waiting");
    held.pass();

    shell(&browser, "kept=$((6 * 7)); echo on-$PWD", "on-/work");
    browser.resize((700, 900));
    browser.finds("document.querySelector('.xterm-screen').clientWidth < 700");
    shell(
        &browser,
        "until test $(stty size | cut -d' ' -f2) -lt 90; do sleep 0.1; done; echo narrow-$kept",
        "narrow-42",
    );
    shell(&browser, "vi note", "~");
    browser.press(".xterm-helper-textarea", "ifrom vi");
    browser.sees(SCREEN, "from vi");

    // The program and its screen outlive the page, and the server.
    browser.open(&browser.url());
    browser.sees(SCREEN, "from vi");
    browser.console_has_only(&[]);
    yard.kill();
    browser.sees(".terminal [role=status]", "Reconnecting");
    yard.serve();
    browser.sees(".terminal [role=status]", "Connected");
    browser.press(".xterm-helper-textarea", "\u{e00c}");
    browser.sees(SCREEN, "- note");
    browser.press(".xterm-helper-textarea", &format!(":wq{ENTER}"));
    shell(&browser, "echo $(cat note) $kept", "from vi 42");
    browser.console_has_only(&["net::ERR_", "WebSocket connection"]);

    let (name, content): (_, Vec<u8>) =
        (format!("ä {}.bin", "long".repeat(30)), (0..=255).cycle().take(100_001).collect());
    fs::write(yard.path(&name), &content).unwrap();
    browser.press("#upload-files", yard.path(&name).to_str().unwrap());
    browser.click("Upload");
    let arrived = until("the file", || yard.sh("mine", &format!("cat '/work/{name}'")), |ran| ran.status == 0);
    assert_eq!(arrived.bytes, content);
    browser.click("Download");
    browser.sees(".mistake", "is a folder");
    browser.console_has_only(&["status of 422"]);
    browser.fill("File or folder on the bench", &format!("{name}{ENTER}"));
    assert_eq!(browser.downloaded(&name), content);

    // The bench's own page gets none of our cookies, and can't act as the tester.
    let site = r#"mkdir -p www/cgi-bin; echo '<link rel=icon href=data:,><h1>Shop</h1>' > www/index.html
        printf '#!/bin/sh\necho\necho "cookies: $HTTP_COOKIE."' > www/cgi-bin/heard; chmod +x www/cgi-bin/heard; httpd -h www"#;
    yard.sh("mine", site).exits(0);
    browser.click("Open");
    browser.in_new_tab(|| {
        browser.sees("h1", "Shop");
        assert!(browser.url().starts_with(&format!("http://80-{}.localhost:", yard.bench_of("mine"))));
        assert_eq!(browser.value("(document.cookie = 'cart=1', fetch('cgi-bin/heard').then(heard => heard.text()))"), "cookies: cart=1.\n");
        browser.value(&format!("fetch('{}/api/v1/pools/shop/rebuild', {{ method: 'POST', mode: 'no-cors', credentials: 'include' }}).then(() => 0, () => 0)", browser.home));
        assert_eq!(browser.value("fetch('/api/v1/leases').then(answer => answer.status)"), 404);
    });
    assert!(!yard.get("audit?user=ann").to_string().contains("rebuild"));
    browser.console_has_only(&["status of 40", "ERR_BLOCKED_BY_ORB"]);

    browser.click("8h");
    browser.click("Extend");
    browser.finds("/Ends in (8h|7h 5)/.test(document.querySelector('#time').innerText)");
    browser.fill("Colleague's name", &format!("vic{ENTER}"));
    browser.sees(".mistake", "vic has no tester's access");
    browser.console_has_only(&["status of 422"]);
    browser.press("[data-do=skip]", ENTER);
    assert_eq!(browser.value("document.activeElement.id"), "extend-ttl");
    browser.fill("Colleague's name", &format!("Bob{ENTER}"));
    browser.sees(".chips", "bob");
    browser.examine("bench");

    browser.click("Stop");
    browser.sees("h1", "stopped");
    browser.click("Start");
    browser.sees("h1", "running");
    shell(&browser, "echo still $(cat note)", "still from vi");
    let first = yard.bench_of("mine");
    browser.confirm("Reset");
    browser.finds(&format!(
        "document.querySelector('[data-widget=terminal]')?.dataset.bench.includes('{first}') === false"
    ));
    shell(&browser, "echo files: $(ls | wc -l)", "files: 0");
    // The terminal tries to attach until the page learns that its bench has stopped.
    browser.console_has_only(&["WebSocket connection", "/processes/"]);

    for (page, text) in [("Overview", "Your benches"), ("Benches", "mine")] {
        browser.click(page);
        browser.sees("h1", page);
        browser.sees("main", text);
        browser.examine(&page.to_lowercase());
    }
    browser.click("mine");
    browser.confirm("Delete");
    browser.sees("main", "You have no bench");
    assert_eq!(yard.get("leases/mine")["state"], "released");
    yard.assert_no_leak(0);
}

const HOSTILE: &str = "<img src=x onerror=alert(1)>";
/// Eight pixels square.
const PICTURE: &str = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAIAQMAAAD+wSzIAAAABlBMVEX///+/v7+jQ3Y5AAAADklEQVQI12P4AIX8EAgALgAD/aNpbtEAAAAASUVORK5CYII=";

fn failing_job() -> String {
    let script = format!(
        r#"printf '\033[31m{HOSTILE}\033[0m\n'
echo evidence-$((6 * 7)) > evidence
echo {PICTURE} | base64 -d > 'cart #1.png'
echo '<script>document.title = "ran"</script>' > report.html
also=; test $BENCHYARD_PARAM_ROUND = first || {{ GATE; seq 100000 | sed 's/$/ is one of the many lines that a long test run prints/'; also='<failure message="total is 3"/><system-out>[[ATTACHMENT|cart #1.png]]</system-out>'; }}
echo "<testsuite name='shop'><testcase name='login'/><testcase name='&lt;b>old&lt;/b>'><failure/></testcase><testcase name='checkout'>$also</testcase></testsuite>" > tests.xml
exit 1"#
    );
    let parameters = json!({ "round": { "description": "Which time it is" } });
    json!({ "role": "r", "parameters": parameters, "steps": [{ "name": "Test the shop", "run": script }], "results": ["tests.xml"], "artifacts": ["*.png", "*.html"], "keep": { "on": "failure", "for": "1h" } }).to_string()
}

#[test]
fn a_tester_watches_a_run_fail_and_enters_its_bench() {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("")), ("jobs/shop.yaml", &failing_job())]);
    let browser = tester(&yard, "ann");
    browser.click("Jobs");
    browser.click("shop");
    browser.sees("#runs", "This job has no runs yet");
    browser.fill("round", &format!("first{ENTER}"));
    browser.sees("#failures", "No earlier run");

    browser.open("jobs/shop");
    browser.fill("round", &format!("second{ENTER}"));
    let held = yard.gate.hold();
    browser.sees("h1", "running");
    assert_eq!(browser.sees(".log .fg1", "<img"), HOSTILE);
    browser.value("window.sameLoad = true");
    held.pass();
    browser.sees("h1", "failed");
    browser.sees(".log", "\n100000 is");
    assert_eq!(browser.value("window.sameLoad && document.querySelector('.log').textContent.length < 1e6"), true);
    let failures = browser.sees("#failures summary", "known").split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(failures, "new checkout shop 0ms known <b>old</b> shop 0ms");
    browser.click("Start");
    browser.sees(".log", HOSTILE);
    browser.finds(
        "(log => (log.scrollTop = 1e9, log.textContent.includes('prints\\n8000 is')))(document.querySelector('.log'))",
    );

    browser.value("document.querySelector('#failures img').scrollIntoView()");
    browser.finds("document.querySelector('#failures img').naturalWidth === 8");
    browser.examine("run");
    browser.press("#failures a.picture", ENTER);
    browser
        .in_new_tab(|| browser.finds("document.contentType === 'image/png' && document.images[0].naturalWidth === 8"));
    browser.click("report.html");
    assert!(browser.downloaded("report.html").starts_with(b"<script>"));

    let run = browser.url();
    browser.click("Open a terminal on its bench");
    shell(&browser, "cat evidence", "evidence-42");

    // The lab moves on, and the fresh bench is still like the run's.
    let version = yard.get("runs")[0]["bench"]["role_version"].as_str().unwrap().to_owned();
    yard.push(&[("roles/r.yaml", &tiny("recipes: [more]")), ("recipes/more/recipe.yaml", "steps: [run: touch /more]")]);
    browser.open(&run);
    browser.click("Get a fresh bench like it");
    shell(&browser, "echo found $(ls /more evidence 2>/dev/null | wc -l)", "found 0");
    browser.sees(".head", &version);

    browser.open(&run);
    browser.click("Re-run");
    let _held = yard.gate.hold();
    browser.click("Cancel run");
    browser.sees("h1", "cancelled");
    browser.click("Runs");
    browser.sees("tbody", "cancelled");
    browser.examine("runs");
    browser.click("failed");
    browser.click("Filter");
    browser.finds("location.search.includes('failed') && document.querySelectorAll('tbody tr').length === 2");
    browser.open("jobs/shop");
    browser.click("Pause");
    browser.sees("main", "Paused by ann");
    browser.click("Resume");
    browser.sees("main", "Start a run");
    browser.examine("job");
}

#[test]
fn an_admin_follows_a_role_and_manages_people() {
    let recipe = |word| format!("steps:\n  - run: echo {word}-$((6 * 7))\n");
    let (role, first) = (tiny("recipes: [greet]\npool: { warm: 1 }"), recipe("hello"));
    let yard = Yard::start(Flavour::Podman, &[("recipes/greet/recipe.yaml", &first), ("roles/r.yaml", &role)]);
    let log = yard.server_log();
    let link = log.split_once("sign in once at ").unwrap().1.split('"').next().unwrap();
    let browser = Browser::start(link.split_once("/sign-in").unwrap().0);
    browser.open(link);
    browser.click("Continue");
    browser.sees("main", "You are signed in as admin");
    browser.fill("Name", "laptop");
    browser.click("Make a personal token");
    let secret = browser.sees(".shown code", "by_");
    browser.sees("#tokens table", "admin:laptop");
    browser.examine("account");
    run(yard.client(&["pools"]).env("BENCHYARD_URL", &browser.home).env("BENCHYARD_TOKEN", &secret)).exits(0);
    browser.confirm("Revoke");
    browser.sees("#tokens", "There are no tokens");
    yard.background_with(&secret, "pools").finish().exits(1);

    yard.warm("r", 1);
    browser.open("roles/r");
    yard.push(&[("recipes/greet/recipe.yaml", &recipe("goodbye"))]);
    browser.sees(".diff .added", "goodbye");
    browser.sees("#versions tbody tr:first-child", "here: serving");
    browser.sees("#versions", "Test");
    browser.finds("[...document.querySelectorAll('.steps details')].some(step => /recipe.yaml:2[^]*goodbye-42/.test(step.textContent))");
    browser.examine("role");
    browser.click("Roles");
    yard.push(&[("roles/typo.yaml", "image: tiny\nrecipe: [greet]")]);
    browser.sees(".problems", "roles/typo.yaml:2:1");
    browser.examine("roles");
    browser.click("Jobs");
    browser.sees("main", "The lab has no jobs");
    browser.examine("jobs");

    browser.click("People");
    browser.fill("Mail address", "carol");
    browser.press("#add-name", &format!("carol{ENTER}"));
    browser.sees(".mistake", "Mail address:");
    browser.console_has_only(&["status of 422"]);
    browser.fill("Mail address", &format!("carol@example.com{ENTER}"));
    browser.sees("#add .shown code", "/sign-in#");
    browser.click("Disable");
    until("her disabled", || yard.get("accounts"), |accounts| accounts[1]["disabled"] == true);
    browser.sees("#accounts", "disabled");
    browser.examine("people");
    browser.click("Audit");
    browser.sees("tbody", "carol as tester");
    browser.examine("audit");

    browser.open("runs/r-000000000000");
    browser.sees("main", "There is no run r-000000000000");
    browser.console_has_only(&["status of 404"]);
    browser.examine("trouble");
    browser.open(link);
    browser.click("Continue");
    browser.sees(".mistake", "used already");
}

#[test]
fn the_pages_of_a_list_show_each_run_once() {
    let job = json!({ "role": "r", "matrix": { "n": (0..60).map(|n| format!("n{n}")).collect::<Vec<_>>() }, "steps": [{ "run": "true" }] });
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("")), ("jobs/wide.yaml", &job.to_string())]);
    yard.by("drain here").exits(0);
    yard.by("start wide").exits(0);
    let (mut next, mut seen) = (Some("runs?job=wide&state=".to_owned()), Vec::new());
    while let Some(path) = next {
        let page = yard.request("GET", &format!("/{path}"), &yard.token(), None).1;
        seen.push(page.split("<tr id=\"").skip(1).map(|row| row[..14].to_owned()).collect::<Vec<_>>());
        next =
            page.split_once("\">Older").map(|(before, _)| before.rsplit_once("\"./").unwrap().1.replace("&#38;", "&"));
    }
    assert_eq!(seen.iter().map(Vec::len).collect::<Vec<_>>(), [25, 25, 10]);
    assert_eq!(seen.concat().iter().collect::<std::collections::BTreeSet<_>>().len(), 60);
    assert_eq!(yard.by("runs --state queued --limit 99 --json").json().as_array().unwrap().len(), 60);
    assert_eq!(yard.request("POST", "/api/v1/jobs/wide/cancel", &yard.token(), None).0, 204);
    assert_eq!(yard.by("runs --state cancelled --limit 99 --json").json().as_array().unwrap().len(), 60);
}
