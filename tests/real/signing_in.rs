//! Signing in over TLS, behind a real proxy, and through a real identity provider.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::browser::{Browser, ENTER};
use crate::gitea::{Gitea, PASSWORD};
use crate::http::Client;
use crate::people::link_in;
use crate::support::{Running, run, until};
use crate::yard::{Flavour, Yard, tiny};

pub fn certify(folder: &Path) {
    let make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=yard -addext subjectAltName=IP:127.0.0.1";
    run(Command::new("openssl").args(make.split(' ')).current_dir(folder)).exits(0);
}

#[test]
fn the_server_speaks_tls_and_takes_up_a_renewed_certificate() {
    let mut yard = Yard::stopped(
        Flavour::Podman,
        json!({ "web": { "tls": { "certificate": "cert.pem", "key": "key.pem" } } }),
        &[],
    );
    run(yard.local().arg("serve")).exits(1).says("`web.tls.certificate`");
    certify(&yard.path(""));
    yard.serve();
    // Trusts only the certificate that is in the file by then.
    let verify = || {
        let mut curl = Command::new("curl");
        run(curl.args(["-f", &format!("{}/healthz", yard.url), "--cacert"]).arg(yard.path("cert.pem"))).exits(0);
    };
    verify();
    let client = Client::new(&yard.url);
    let log = yard.server_log();
    let answer =
        client.sign_in(link_in(log.split_once("sign in once at https://").unwrap().1.split('"').next().unwrap()));
    assert!(
        answer.head.contains("set-cookie: __Host-benchyard=") && answer.head.contains("HttpOnly; SameSite=Lax; Secure"),
        "{}",
        answer.head
    );
    certify(&yard.path(""));
    verify();
    assert_eq!(client.keeping(&answer).send("GET", "/account", None).status, 200);
}

#[test]
fn gitea_signs_people_in_behind_nginx_and_its_teams_give_access() {
    let (gitea, dir) = (Gitea::start(), tempfile::tempdir().unwrap());
    let reserved = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = reserved.local_addr().unwrap().port();
    let home = format!("https://127.0.0.1:{port}/yard");
    let wish = json!({ "name": "Benchyard", "confidential_client": true, "redirect_uris": [format!("{home}/sign-in/oidc/back")] });
    let application = gitea.call("qa", "user/applications/oauth2", Some(wish));
    gitea.call("qa", "orgs", Some(json!({ "username": "shop" })));
    let secret = dir.path().join("secret");
    fs::write(&secret, application["client_secret"].as_str().unwrap()).unwrap();
    let oidc = json!({
        "name": "Gitea", "issuer": format!("http://{}", gitea.address), "client_id": application["client_id"],
        "client_secret": { "file": secret }, "scopes": ["groups"], "testers": ["shop"],
    });
    let yard = Yard::with(
        Flavour::Podman,
        json!({ "public_url": home, "web": { "oidc": oidc } }),
        &[("roles/r.yaml", &tiny("pool: { warm: 1 }"))],
    );

    // The manual's own lines, below a path.
    let manual = include_str!("../../docs/people.md").split_once("```nginx\n").unwrap().1.split_once("```").unwrap().0;
    let location = manual.replace("location / ", "location /yard/ ").replace("http://127.0.0.1:7070", &yard.url);
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};")).concat();
    let server =
        format!("listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem; {location}");
    let settings = format!(
        "daemon off; master_process off; user root; pid pid; error_log stderr; events {{}} http {{ access_log off; {folders} server {{ {server} }} }}"
    );
    fs::write(dir.path().join("nginx.conf"), settings).unwrap();
    certify(dir.path());
    drop(reserved);
    let mut nginx = Command::new(format!("{}/browser/sbin/nginx", std::env::var("BENCHYARD_PROGRAMS").unwrap()));
    let nginx =
        Running::start(nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(dir.path()).stdin(Stdio::null()));
    until("nginx's start", || (Client::new(&home).serves("/healthz"), nginx.said()), |(serves, _)| *serves);

    let browser = Browser::start(&home);
    let sign_in = |user: &str| {
        browser.open("new?role=r");
        browser.click("Sign in with Gitea");
        browser.press("#user_name", user);
        browser.press("#password", &format!("{PASSWORD}{ENTER}"));
        browser.press("#authorize-app", ENTER);
    };
    sign_in("visitor");
    browser.sees("main", "you have no access here");

    browser.forget_cookies();
    browser.open("sign-in/oidc/back?code=a&state=b");
    browser.sees("main", "began in another browser");

    sign_in("qa");
    browser.click("Create bench");
    browser.sees(".xterm-rows", "#");
    browser.press(".xterm-helper-textarea", &format!("echo through-$((6 * 7)){ENTER}"));
    browser.sees(".xterm-rows", "through-42");
    assert!(browser.url().starts_with(&format!("{home}/benches/l-")));
    let accounts = yard.get("accounts");
    assert_eq!(accounts.as_array().unwrap().len(), 2);
    assert_eq!(
        ["name", "email", "access"].map(|key| accounts[1][key].as_str().unwrap()),
        ["qa", "qa@example.com", "tester"]
    );

    yard.by("user set qa --disabled true").exits(0);
    browser.sees("h1", "Sign in");
}
