//! Commit events, on a git host that plays GitHub or GitLab as their documents describe them.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use aws_lc_rs::hmac;
use serde_json::{Value, json};

use crate::git_host::GitHost;
use crate::http::Client;
use crate::jobs::{finished, runs_of};
use crate::support::{run, until};
use crate::yard::{Flavour, Yard, tiny};

/// What every yard's server has in `SERVER_SECRET`.
pub const SECRET: &str = "hunter2-secret";
/// Prints what a run was given. A file `hold` stops it at the gate, and `fail` fails it.
pub const STEPS: &str = "role: r
secrets: [KEY]
steps:
  - run: |
      echo \"$BENCHYARD_COMMIT $(cat word) ${KEY:+with a secret}\"
      if test -e hold; then GATE; fi
      if test -e script; then ./script; fi
      test ! -e fail
";

/// A working copy.
pub struct Work(pub PathBuf);

impl Work {
    pub fn new(dir: PathBuf) -> Work {
        fs::create_dir_all(&dir).unwrap();
        let work = Work(dir);
        work.sh("git init -q -b main; git config user.name Test; git config user.email test@example.com");
        work
    }

    pub fn sh(&self, script: &str) -> String {
        run(Command::new("sh").args(["-ec", script]).current_dir(&self.0)).text()
    }

    /// Commits what the script leaves, on no branch, and moves the ref there.
    fn commit(&self, parent: &str, reference: &str, script: &str) -> String {
        self.sh(&format!(
            "git checkout -q --detach {parent}; {script}; git add --ignore-removal .; git commit -qm change
            git update-ref {reference} HEAD; git rev-parse HEAD; git checkout -qf main"
        ))
    }

    pub fn on(host: &GitHost, path: &str) -> Work {
        let work = Work::new(host.root.path().join(path));
        work.sh(&format!("echo {path} > word; git add .; git commit -qm first"));
        work
    }

    /// A script that makes `path` a submodule at this repository's `main`.
    fn as_submodule(&self, path: &str, url: &str) -> String {
        format!(
            "git config -f .gitmodules submodule.{path}.path {path}; git config -f .gitmodules submodule.{path}.url {url}
            mkdir -p {path}; git update-index --add --cacheinfo 160000,{},{path}",
            self.sh("git rev-parse main")
        )
    }
}

pub fn watching(yard: &Yard, jobs: &[&str]) {
    let all = |log: &String| jobs.iter().all(|job| log.contains(&format!("job {job} now watches")));
    until("the first looks", || yard.server_log(), all);
}

fn runs(yard: &Yard) -> Vec<Value> {
    yard.get("runs").as_array().unwrap().clone()
}

/// Waits for a commit's run to be in a state, and returns its id.
#[track_caller]
pub fn run_of(yard: &Yard, commit: &str, state: &str) -> String {
    let look = || runs(yard).into_iter().find(|run| run["cause"]["commit"]["id"] == commit).unwrap_or_default();
    let run = until("the commit's run", look, |run| run["state"] == state || run["finished_at"].is_string());
    let id = run["id"].as_str().unwrap().to_owned();
    assert_eq!(run["state"], state, "{run}\n{}", yard.by(&format!("logs {id}")).out);
    id
}

#[track_caller]
pub fn output_of(yard: &Yard, commit: &str) -> String {
    yard.by(&format!("logs {}", run_of(yard, commit, "passed"))).text()
}

fn post(yard: &Yard, forge: &str, headers: [&str; 2], body: &str) -> String {
    let client = Client::new(&yard.url).with(headers[0]).with(headers[1]);
    let answer = client.try_send("POST", &format!("/hooks/{forge}"), Some(body.into())).unwrap();
    format!("{}{}", answer.body, answer.status)
}

fn github(yard: &Yard, event: &str, key: &str, body: &str) -> String {
    let tag = hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), body.as_bytes()));
    post(yard, "hub", [&format!("X-GitHub-Event: {event}"), &format!("X-Hub-Signature-256: sha256={tag}")], body)
}

fn start(host: &GitHost, kind: &str, files: &[(&str, &str)]) -> Yard {
    let secret = json!({ "env": "SERVER_SECRET" });
    let settings = json!({
        "public_url": "https://benchyard.example.com",
        "forges": { "hub": { "kind": kind, "url": host.url, "token": secret, "webhook_secret": secret } },
        "git": { &host.url: { "username": "ci", "password": { "file": "git.key" } } },
        "secrets": { "KEY": { "env": "SERVER_SECRET", "jobs": ["shop"] } },
    });
    let role = tiny("pool: { warm: 1 }");
    let mut yard = Yard::stopped(Flavour::Podman, settings, &[&[("roles/r.yaml", role.as_str())], files].concat());
    fs::write(yard.path("git.key"), "git-secret\n").unwrap();
    yard.serve();
    watching(&yard, &["shop"]);
    yard
}

#[track_caller]
fn status(host: &GitHost, commit: &str, state: &str) -> crate::git_host::Call {
    let last = || host.calls(&format!("/statuses/{commit}")).pop();
    until("the status", last, |call| call.as_ref().is_some_and(|call| call.body["state"] == state)).unwrap()
}

#[test]
fn each_push_that_github_tells_of_starts_one_run() {
    let host = GitHost::start();
    let [shop, library, inner] =
        ["qa/private-shop", "qa/private-library", "qa/inner"].map(|path| Work::on(&host, path));
    library.commit("main", "refs/heads/main", &inner.as_submodule("inner", &format!("{}/qa/inner", host.url)));
    let on = format!(
        "on: {{ push: {{ repo: '{}/qa/private-shop', branches: [main, 'fix/*'], tags: ['v*'], paths: ['!docs/**'], poll: 1h }} }}",
        host.url
    );
    let mut yard = start(&host, "github", &[("jobs/shop.yaml", &format!("{STEPS}{on}"))]);
    let payload = |reference: &str, commit: &str| {
        let repository = json!({ "full_name": "QA/private-shop", "clone_url": format!("{}/never", host.url) });
        json!({ "ref": reference, "after": commit, "repository": repository }).to_string()
    };
    let tell = |yard: &Yard, reference: &str, commit: &str| {
        assert!(github(yard, "push", SECRET, &payload(reference, commit)).ends_with("202"));
    };

    let script = "printf '#!/bin/sh\\necho $(cat lib/word lib/inner/word link) $(find . -name .git; env | grep git-secret).\\n' \
        > script; chmod +x script; ln -s word link; echo one > word";
    let library = library.as_submodule("lib", "../private-library");
    let first = shop.commit("main", "refs/heads/main", &format!("{script}; {library}"));
    let (body, listings) = (payload("refs/heads/main", &first), host.calls("info/refs").len());
    for (answer, status, said) in [
        (github(&yard, "push", "guess", &body), "403", "X-Hub-Signature-256 doesn't match"),
        (post(&yard, "hub", ["X-GitHub-Event: push", "A: b"], &body), "403", "give the webhook a secret"),
        (post(&yard, "other", ["X-GitHub-Event: push", "A: b"], &body), "404", "no forge of this name"),
        (post(&yard, "hub", ["X-GitHub-Event: push", "A: b"], &" ".repeat((25 << 20) + 1)), "413", "at most 25 MiB"),
        (github(&yard, "push", SECRET, &body[1..]), "422", "cannot read the webhook's payload"),
        (github(&yard, "ping", SECRET, "{}"), "200", "ignored"),
        (github(&yard, "push", SECRET, &body.replace("QA/", "other/")), "200", "no job watches other/private-shop"),
    ] {
        assert!(answer.ends_with(status) && answer.contains(said), "{answer}");
    }
    assert_eq!((runs(&yard).len(), host.calls("info/refs").len()), (0, listings));

    host.record.lock().answers.push(("/statuses/", 502, "later".into()));
    (0..3).for_each(|_| tell(&yard, "refs/heads/main", &first));
    let output = output_of(&yard, &first);
    assert!(output.contains(&format!("{first} one with a secret\nqa/private-library qa/inner one .")), "{output}");
    let call = status(&host, &first, "success");
    assert_eq!(call.path, format!("/api/v3/repos/qa/private-shop/statuses/{first}"));
    assert_eq!(call.headers["authorization"], format!("Bearer {SECRET}"));
    assert_eq!(call.body["context"], "benchyard/shop");
    assert!(call.body["target_url"].as_str().unwrap().contains(&run_of(&yard, &first, "passed")));

    // Neither another branch, nor a new one that changes only docs, starts a run.
    shop.commit("main", "refs/heads/other", "echo other > word");
    shop.commit("main", "refs/heads/fix/docs", "mkdir docs; echo a > docs/a");
    // The webhook comes before the ref moves.
    let held = shop.commit("main", "refs/hidden", "touch hold");
    let listings = host.calls("git-upload-pack").len();
    tell(&yard, "refs/heads/main", &held);
    until("a look", || host.calls("git-upload-pack").len(), |count| *count > listings);
    shop.sh(&format!("git reset -q --hard {held}"));
    let _at_the_gate = yard.gate.hold();
    status(&host, &held, "pending");
    // A force-push, told of by a delivery that is long out of date.
    let failing = shop.commit(&first, "refs/heads/main", "touch fail");
    tell(&yard, "refs/heads/main", &first);
    run_of(&yard, &held, "cancelled");
    run_of(&yard, &failing, "failed");
    status(&host, &held, "error");
    status(&host, &failing, "failure");

    // No webhook tells of these.
    yard.kill();
    shop.commit("main", "refs/heads/main", "mkdir docs; echo b > docs/b");
    let tagged = shop.commit(&first, "refs/hidden", "echo tagged > word");
    shop.sh(&format!("git tag -am one v1 {tagged}; git tag nightly {tagged}; git tag v-file main:word"));
    yard.serve();
    assert!(output_of(&yard, &tagged).contains("tagged with a secret"));
    assert_eq!(status(&host, &tagged, "success").body["context"], "benchyard/shop/tag");
    assert_eq!((runs(&yard).len(), host.calls("never").len()), (4, 0));
}

#[test]
fn a_forks_request_on_gitlab_gets_nothing_private() {
    let host = GitHost::start();
    let [shop, private, public] = ["qa/sub/shop", "qa/private", "qa/public"].map(|path| Work::on(&host, path));
    let on = format!("on: {{ push: {{ repo: '{}/qa/sub/shop', pull_requests: [main], poll: 1h }} }}", host.url);
    let yard = start(&host, "gitlab", &[("jobs/shop.yaml", &format!("{STEPS}{on}"))]);
    let request = |number: u32, from: u32, target: &str, commit: &str| {
        json!({ "iid": number, "state": "opened", "last_commit": { "id": commit }, "source_branch": "a",
            "target_branch": target, "source_project_id": from, "target_project_id": 1 })
    };
    let tell = |attributes: Value| {
        let body = json!({ "project": { "path_with_namespace": "qa/sub/shop" }, "object_attributes": attributes });
        let headers = ["X-Gitlab-Event: Merge Request Hook", &format!("X-Gitlab-Token: {SECRET}")];
        assert!(post(&yard, "hub", headers, &body.to_string()).ends_with("202"));
    };
    let propose = |number: u32, from: u32, script: &str| {
        let commit = shop.commit("main", &format!("refs/merge-requests/{number}/head"), script);
        tell(request(number, from, "main", &commit));
        commit
    };
    let approve = |commit: &str| yard.by(&format!("approve {}", run_of(&yard, commit, "queued"))).exits(0);

    // The webhooks of these two are lost. The API knows the first, which aims elsewhere.
    let elsewhere = shop.commit("main", "refs/merge-requests/8/head", "echo elsewhere > word");
    host.record.lock().answers.push(("/merge_requests/8", 200, request(8, 1, "old", &elsewhere).to_string()));
    let unknown = shop.commit("main", "refs/merge-requests/9/head", "echo unknown > word");
    let with_private = private.as_submodule("lib", "../../private");
    let own = propose(1, 1, &with_private);
    assert!(output_of(&yard, &own).contains("with a secret"));
    let call = status(&host, &own, "success");
    assert_eq!(call.path, format!("/api/v4/projects/qa%2Fsub%2Fshop/statuses/{own}"));
    assert_eq!(call.headers["private-token"], SECRET);
    assert!(status(&host, &unknown, "pending").body["description"].as_str().unwrap().contains("benchyard approve"));

    // The server has the private commit by now, and a login for it.
    let other_host = GitHost::start();
    for (script, why) in [
        (format!("echo fork > word; {with_private}"), "without a login"),
        (private.as_submodule("lib", private.0.to_str().unwrap()), "use an HTTPS URL"),
        (public.as_submodule("lib", &format!("{}/a", other_host.url)), "on another host"),
    ] {
        let commit = propose(2, 2, &script);
        approve(&commit);
        let run = yard.get(&format!("runs/{}", run_of(&yard, &commit, "errored")));
        assert!(run["reason"].as_str().unwrap().contains(why), "{run}");
        assert_eq!(status(&host, &commit, "failed").body["ref"], "refs/merge-requests/2/head");
    }
    assert!(other_host.calls("").is_empty());

    let replaced = propose(2, 2, "echo replaced > word");
    let stale = run_of(&yard, &replaced, "queued");
    let script = "printf '#!/bin/sh\\ncat lib/word\\n' > script; chmod +x script";
    let fair = propose(2, 2, &format!("{script}; {}", public.as_submodule("lib", "../../public")));
    status(&host, &replaced, "canceled");
    yard.by(&format!("approve {stale}")).exits(1).says("is over");
    approve(&fair);
    assert!(output_of(&yard, &fair).contains(&format!("{fair} qa/sub/shop \nqa/public")));
    assert_eq!(yard.get(&format!("runs/{}", run_of(&yard, &unknown, "queued")))["held"], true);
    assert_eq!(runs(&yard).len(), 7);
    let mut closed = request(9, 2, "main", &unknown);
    closed["state"] = "closed".into();
    tell(closed);
    let ended = yard.get(&format!("runs/{}", run_of(&yard, &unknown, "cancelled")));
    assert_eq!(ended["reason"], "its request was closed");

    // Nor does a fork's commit get past approval as a job's `checkout`.
    let job = format!("{STEPS}checkout: {{ repo: '{}/qa/sub/shop', ref: '{unknown}' }}", host.url);
    yard.push(&[("jobs/shop.yaml", &job)]);
    yard.by("start shop");
    until(
        "the refusal",
        || runs(&yard).remove(0),
        |run| run["reason"].as_str().is_some_and(|why| why.contains("no commit of one")),
    );
}

#[test]
fn polling_needs_no_forge_and_waits_for_no_dead_host() {
    let (host, silent) = (GitHost::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let [shop, local] = ["shop.git", "local"].map(|path| Work::on(&host, path));
    let (dead, job) = (silent.local_addr().unwrap(), "role: r\nsteps: [run: cat word]");
    let watch = |repo: &str, poll: &str| format!("{job}\non: {{ push: {{ repo: '{repo}', poll: {poll} }} }}");
    let mut files = vec![
        ("roles/r.yaml".to_owned(), tiny("")),
        ("jobs/a.yaml".into(), watch(&format!("{}/shop.git", host.url), "100ms")),
        // So rarely that only the other job's polls can start it.
        ("jobs/b.yaml".into(), watch(&format!("{}/shop", host.url), "1h")),
        ("jobs/local.yaml".into(), watch(local.0.to_str().unwrap(), "100ms")),
        ("jobs/missing.yaml".into(), watch(&format!("{}/missing", host.url), "1h")),
        ("jobs/manual.yaml".into(), format!("{job}\ncheckout: {{ repo: '{}/shop.git' }}", host.url)),
    ];
    let urls = (0..8).flat_map(|n| [format!("http://{dead}/{n}"), format!("ssh://git@{dead}/{n}")]);
    files.extend(urls.enumerate().map(|(n, url)| (format!("jobs/0-dead-{n}.yaml"), watch(&url, "100ms"))));
    let files: Vec<_> = files.iter().map(|(path, text)| (path.as_str(), text.as_str())).collect();
    let git = json!({ local.0.to_str().unwrap(): {}, format!("ssh://{dead}"): { "known_hosts": "/dev/null" } });
    let yard = Yard::with(Flavour::Podman, json!({ "git": git }), &files);
    watching(&yard, &["a", "b", "local"]);
    until("some polls", || host.calls("shop.git/info/refs").len(), |count| *count > 3);
    assert!(host.calls("git-upload-pack").is_empty() && host.calls("shop/").is_empty() && runs(&yard).is_empty());

    let pushed = shop.commit("main", "refs/heads/main", "echo pushed > word");
    until("both jobs' runs", || runs(&yard).len(), |count| *count == 2);
    assert!(!yard.server_log().contains(&format!("cannot watch http://{dead}")), "the dead host was waited for");
    let new = local.commit("main", "refs/heads/new", "echo new > word");
    assert!(output_of(&yard, &new).contains("new"));
    assert!(yard.by("jobs").text().contains("the host answers 404"));
    yard.by("start manual");
    let all = until("all verdicts", || runs(&yard), |all| all.iter().all(|run| run["finished_at"].is_string()));
    let on_pushed = all.iter().filter(|run| run["cause"]["commit"]["id"] == pushed && run["state"] == "passed");
    assert_eq!((on_pushed.count(), all.len()), (3, 4), "{all:#?}");
}

#[test]
fn a_ref_that_a_job_does_not_watch_gets_secrets_only_from_an_admin() {
    let host = GitHost::start();
    let shop = Work::on(&host, "shop");
    let [watched, other] = ["fix/a", "other"]
        .map(|name| shop.commit("main", &format!("refs/heads/{name}"), &format!("echo {name} > word")));
    let on = |branches| format!("{STEPS}on: {{ push: {{ repo: '{}/shop', branches: [{branches}] }} }}", host.url);
    let next = "role: r\non: { after: shop }\nsteps: [run: 'true']";
    let files = [("jobs/shop.yaml", &*on("'fix/*'")), ("jobs/typo.yaml", &on("mian")), ("jobs/next.yaml", next)];
    let yard = start(&host, "github", &files);
    watching(&yard, &["typo"]);
    let listed = yard.by("jobs").text();
    assert!(listed.contains("no branch matches `branches: [mian]`; did you mean `main`?"), "{listed}");
    assert_eq!(listed.matches("no branch matches").count(), 1, "{listed}");

    let token = yard.by("token create tester").text();
    let as_tester =
        |reference| yard.background_with(&token, &format!("start shop --follow --ref {reference}")).finish();
    as_tester("nothing").exits(125).says("cannot find `nothing`");
    assert_eq!(as_tester("other").says("so it ran without KEY").text(), format!("{other} other"));
    assert_eq!(
        yard.by(&format!("start shop --follow --ref {other:.10}")).text(),
        format!("{other} other with a secret")
    );
    assert!(runs_of(&yard, "next").is_empty());
    assert_eq!(as_tester("fix/a").text(), format!("{watched} fix/a with a secret"));
    finished(&yard, "next", 1);
}

#[test]
fn a_paused_job_starts_nothing_and_then_only_the_newest_change() {
    let host = GitHost::start();
    let shop = Work::on(&host, "shop");
    let push = format!("push: {{ repo: '{}/shop', branches: [main, deleted], poll: 100ms }}", host.url);
    let job = |on: &str| format!("role: r\nsteps: [run: 'true']\non: {{ {on} }}");
    let files = [("jobs/shop.yaml", &*job(&push)), ("jobs/next.yaml", &job("after: shop"))];
    let mut yard = start(&host, "github", &files);
    let looked = || {
        let listings = host.calls("info/refs").len();
        // A look may list twice.
        until("a whole look", || host.calls("info/refs").len(), |count| *count >= listings + 4);
    };
    yard.by("pause shpo").exits(1).says("did you mean `shop`?");
    ["shop", "shop", "next"].iter().for_each(|job| drop(yard.by(&format!("pause {job}")).exits(0)));
    yard.by("start shop").exits(125).says("was paused by admin; `benchyard pause shop --undo`");
    yard.push(&[("jobs/shop.yaml", &job(&format!("{push}, schedule: '* * * * * *'")))]);
    let scheduled = jiff::Timestamp::now().as_second();
    shop.commit("main", "refs/heads/main", "echo older > word");
    shop.commit("main", "refs/heads/deleted", "echo deleted > word");
    looked();
    let newest = shop.commit("main", "refs/heads/main", "echo newest > word");
    shop.sh("git branch -qD deleted");
    looked();
    until("a due time", || jiff::Timestamp::now().as_second(), |now| *now >= scheduled + 2);
    yard.push(&[("jobs/shop.yaml", &job(&push))]);
    yard.kill();
    yard.serve();
    assert_eq!((&yard.get("jobs")[1]["paused_by"], runs(&yard).len()), (&json!("admin"), 0));

    (0..2).for_each(|_| drop(yard.by("pause shop --undo").exits(0)));
    assert_eq!(finished(&yard, "shop", 1)[0]["cause"]["commit"]["id"], newest);
    let fetch = host.calls("git-upload-pack").pop().unwrap();
    assert!(fetch.headers["user-agent"].to_str().unwrap().contains("benchyard"), "libgit2 had to fetch a small push");
    let again = yard.by("start shop --follow --json").exits(0).json();
    assert!(runs_of(&yard, "next").is_empty());
    yard.by("pause next --undo").exits(0);
    let follows = runs_of(&yard, "next").iter().map(|run| run["cause"]["after"]["runs"].clone()).collect::<Vec<_>>();
    assert_eq!(follows, [json!([again[0]["id"]])]);
}
