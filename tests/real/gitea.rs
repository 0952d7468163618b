//! A real Gitea: its git server, its webhooks, its forks and its statuses.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::commits::{SECRET, STEPS, Work, output_of, run_of, watching};
use crate::http::Client;
use crate::support::{Running, run, until};
use crate::yard::{Flavour, Yard, tiny};

pub const PASSWORD: &str = "a-long-password";

pub struct Gitea {
    pub address: String,
    _server: Running,
    pub dir: tempfile::TempDir,
}

impl Gitea {
    pub fn start() -> Gitea {
        let dir = tempfile::tempdir().unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let settings = format!(
            "[server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {}\nROOT_URL = http://{address}/\nDISABLE_SSH = true\nOFFLINE_MODE = true
            [database]\nDB_TYPE = sqlite3\nSQLITE_JOURNAL_MODE = WAL\nSQLITE_TIMEOUT = 20000
            [security]\nINSTALL_LOCK = true\nPASSWORD_HASH_ALGO = pbkdf2_v1
            [webhook]\nALLOWED_HOST_LIST = loopback\n[cron.update_checker]\nENABLED = false
            [oauth2]\nJWT_SIGNING_ALGORITHM = RS256\n[actions]\nENABLED = false\n[indexer]\nISSUE_INDEXER_TYPE = db
            [queue]\nTYPE = channel\n[log]\nLEVEL = Warn\n[log.console]\nSTDERR = true",
            address.port()
        );
        fs::write(dir.path().join("app.ini"), settings).unwrap();
        // It won't run as root, and the sandbox's user can't enter root's home.
        let prepare = r#"cp "$BENCHYARD_PROGRAMS/gitea/bin/gitea" .; chown -R benchyard-test ."#;
        run(Command::new("sh").args(["-ec", prepare]).current_dir(&dir)).exits(0);
        let gitea = |arguments: &str| {
            let mut command = Flavour::Rootless.command(dir.path().join("gitea"));
            command.arg("--config").arg(dir.path().join("app.ini")).args(arguments.split(' ')).stdin(Stdio::null());
            command
        };
        let (server, client) = (Running::start(&mut gitea("web")), Client::new(&format!("http://{address}")));
        until("Gitea's start", || (client.serves("/api/healthz"), server.said()), |(serves, _)| *serves);
        for user in ["qa", "visitor"] {
            let login = format!("--username {user} --password {PASSWORD} --email {user}@example.com");
            run(&mut gitea(&format!("admin user create {login} --must-change-password=false"))).exits(0);
        }
        Gitea { address: address.to_string(), _server: server, dir }
    }

    pub fn url(&self, user: &str, path: &str) -> String {
        format!("http://{user}:{PASSWORD}@{}/{path}", self.address)
    }

    /// A GET if there is no body.
    pub fn call(&self, user: &str, path: &str, body: Option<Value>) -> Value {
        Client::new(&self.url(user, "api/v1/")).send(if body.is_some() { "POST" } else { "GET" }, path, body).value()
    }

    #[track_caller]
    fn status(&self, commit: &str, state: &str) -> Value {
        let look = || self.call("qa", &format!("repos/qa/shop/commits/{commit}/status"), None)["statuses"][0].clone();
        until("the status", look, |status| status["status"] == state)
    }
}

#[test]
fn a_push_and_a_forks_request_lead_to_runs_and_statuses() {
    let gitea = Gitea::start();
    let (url, work) = (format!("http://{}", gitea.address), Work::new(gitea.dir.path().join("work")));
    gitea.call("qa", "user/repos", Some(json!({ "name": "shop", "default_branch": "main" })));
    let token = gitea.call("qa", "users/qa/tokens", Some(json!({ "name": "ci", "scopes": ["write:repository"] })));
    let key = gitea.dir.path().join("token");
    fs::write(&key, token["sha1"].as_str().unwrap()).unwrap();
    let settings = json!({
        "forges": { "corp": { "kind": "gitea", "url": url, "token": { "file": key }, "webhook_secret": { "env": "SERVER_SECRET" } } },
        "git": { &url: { "username": "qa", "password": { "file": key } } },
        "secrets": { "KEY": { "env": "SERVER_SECRET", "jobs": ["shop"] } },
    });
    let job = format!(
        "{STEPS}on: {{ push: {{ repo: '{url}/qa/shop.git', branches: [main], pull_requests: true, poll: 7d }} }}"
    );
    let yard = Yard::with(
        Flavour::Podman,
        settings,
        &[("roles/r.yaml", &tiny("pool: { warm: 1 }")), ("jobs/shop.yaml", &job)],
    );
    watching(&yard, &["shop"]);
    let config = json!({ "url": format!("{}/hooks/corp", yard.url), "content_type": "json", "secret": SECRET });
    let hook = json!({ "type": "gitea", "active": true, "events": ["push", "pull_request"], "config": config });
    gitea.call("qa", "repos/qa/shop/hooks", Some(hook));
    let push = |user: &str, branch: &str, word: &str| {
        let remote = gitea.url(user, &format!("{user}/shop.git"));
        work.sh(&format!(
            "echo {word} > word; git add .; git commit -qm {word}; git push -q {remote} HEAD:refs/heads/{branch}; git rev-parse HEAD"
        ))
    };

    let pushed = push("qa", "main", "pushed");
    assert!(output_of(&yard, &pushed).contains(&format!("{pushed} pushed with a secret")));
    assert_eq!(gitea.status(&pushed, "success")["context"], "benchyard/shop");

    gitea.call("visitor", "repos/qa/shop/forks", Some(json!({})));
    let proposed = push("visitor", "idea", "proposed");
    gitea.call(
        "visitor",
        "repos/qa/shop/pulls",
        Some(json!({ "title": "Idea", "head": "visitor:idea", "base": "main" })),
    );
    let run = run_of(&yard, &proposed, "queued");
    assert_eq!(
        gitea.status(&proposed, "pending")["description"],
        format!("Waits for an admin: benchyard approve {run}")
    );
    let tester = yard.by("token create tester").text();
    assert_eq!(yard.request("POST", &format!("/api/v1/runs/{run}/approve"), &tester, None).0, 403);
    assert!(yard.get("leases").as_array().unwrap().is_empty());
    yard.by(&format!("approve {run}")).exits(0);
    let output = output_of(&yard, &proposed);
    assert!(output.contains(&format!("{proposed} proposed")) && !output.contains("proposed with"), "{output}");
    assert_eq!(gitea.status(&proposed, "success")["context"], "benchyard/shop/request");

    // Approval was for one commit, and a request from the repository's own branch needs none.
    let amended = push("visitor", "idea", "amended");
    assert_eq!(yard.get(&format!("runs/{}", run_of(&yard, &amended, "queued")))["held"], true);
    let own = push("qa", "own", "own");
    gitea.call("qa", "repos/qa/shop/pulls", Some(json!({ "title": "Own", "head": "own", "base": "main" })));
    assert!(output_of(&yard, &own).contains("own with a secret"));
    assert_eq!(yard.get("runs").as_array().unwrap().len(), 4);
}
