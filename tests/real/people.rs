//! Who may do what.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::http::{Answer, Client};
use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

impl Client {
    fn on_our_page(&self) -> Client {
        self.with(&format!("Origin: {}", self.url))
    }

    pub fn sign_in(&self, wish: Value) -> Answer {
        self.send("POST", "/api/v1/session", Some(wish))
    }
}

pub fn link_in(text: &str) -> Value {
    json!({ "link": text.split_once('#').unwrap().1 })
}

/// With a cookie, and no `Origin`.
fn person(yard: &Yard, arguments: &str) -> Client {
    let stranger = Client::new(&yard.url);
    stranger.keeping(&stranger.sign_in(link_in(&yard.by(&format!("user add {arguments}")).text())))
}

/// Each route that is not a tester's, apart from reading: that is a viewer's unless it reaches into a bench.
const OPEN: &str = "POST /session, GET /sign-in, GET /sign-in/oidc, GET /sign-in/oidc/back";
const PERSONAL: &str = "DELETE /session, PUT /session/email, PUT /session/password, GET /account";
const ANY_VIEWER: &str = "POST /tokens, DELETE /tokens/{name}";
const ADMINS: &str = "GET /people, GET /audit, GET /accounts, POST /accounts, PUT /accounts/{name}, POST /accounts/{name}/links, \
    PUT /quotas, POST /pools/{role}/rebuild, PUT /providers/{provider}/drain, DELETE /providers/{provider}/drain, DELETE /providers/{provider}/strays, POST /runs/{run}/approve, \
    GET /outbox, GET /outbox/{message}, POST /outbox/{message}/retry, POST /destinations/{name}/test";

#[test]
fn every_route_is_walked_as_each_kind_of_user() {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny(""))]);
    let owner = yard.by("token create owner").text();
    yard.background_with(&owner, "lease r --name theirs").finish().exits(0);
    yard.background_with(&owner, "run --lease theirs -- true").finish().exits(0);
    let their_run = yard.get("runs")[0]["id"].as_str().unwrap().to_owned();

    let stranger = Client::new(&yard.url);
    let document: Value = stranger.send("GET", "/api/v1/openapi.json", None).value();
    let mut routes = BTreeSet::new();
    for (path, operations) in document["paths"].as_object().unwrap() {
        routes.extend(operations.as_object().unwrap().keys().map(|method| (method.to_uppercase(), path.clone())));
    }
    routes.extend(
        document["x-pages"].as_array().unwrap().iter().map(|page| ("GET".into(), page[0].as_str().unwrap().into())),
    );
    routes.insert(("GET".into(), "/metrics".into()));
    assert!(routes.len() > 80);
    // Last, as it ends the sessions.
    let sign_out = routes.take(&("DELETE".into(), "/api/v1/session".into()));

    let levels = ["viewer", "tester", "admin"];
    let people = levels.map(|access| person(&yard, &format!("a-{access} --access {access}")));
    let tokens =
        levels.map(|access| yard.caller(&yard.by(&format!("token create ci-{access} --access {access}")).text()));
    for (method, path) in routes.into_iter().chain(sign_out) {
        let route = format!("{method} {}", path.trim_start_matches("/api/v1"));
        let is_in = |list: &str| list.split(", ").any(|listed| listed == route);
        if is_in(OPEN) {
            continue;
        }
        let reaches_in = route.contains("/benches/{bench}/");
        let least = match () {
            _ if is_in(ADMINS) => 2,
            _ if is_in(PERSONAL) || is_in(ANY_VIEWER) || method == "GET" && !reaches_in && path != "/new" => 0,
            _ => 1,
        };
        let fill = |lease: &str, run: &str| {
            let names = [
                ("{bench}", lease),
                ("{lease}", lease),
                ("{run}", run),
                ("{process}", "p-000000000001"),
                ("{port}", "80"),
            ];
            names
                .iter()
                .fold(format!("{path}?port=80&path=x"), |path, (name, value)| path.replace(name, value))
                .replace(['{', '}'], "")
        };
        let nothing = fill("none", "r-000000000000");
        let status = |client: &Client| client.send(&method, &nothing, Some(json!([[]]))).status;

        let unknown = if path.starts_with("/api") || path == "/metrics" { 401 } else { 303 };
        for client in [&stranger, &yard.caller("by_wrong"), &stranger.on_our_page().with("Cookie: benchyard=00")] {
            assert_eq!(status(client), unknown, "{route}");
        }
        if method != "GET" {
            assert_eq!(status(&people[2]), 403, "{route} with no origin");
            assert_eq!(status(&people[2].with("Origin: http://127.0.0.1:1")), 403, "{route} from elsewhere");
        }
        for level in 0..3 {
            let by_token = (&tokens[level], level >= least && !is_in(PERSONAL) && !path.ends_with("/site"));
            for (client, allowed) in [by_token, (&people[level].on_our_page(), level >= least)] {
                let status = status(client);
                assert!(
                    status < 500 && status != 401 && (status != 403) == allowed,
                    "{route} as {:?}: {status}",
                    client.headers
                );
            }
        }

        // Another tester's lease and run.
        if least == 1
            && ["{bench}", "{lease}", "{run}"].iter().any(|name| path.contains(name))
            && !path.ends_with("/fresh")
        {
            let body = [("/changes", json!({ "change": "stop" })), ("/shares", json!({ "user": "a-tester" }))];
            let body = body.into_iter().find(|(end, _)| path.ends_with(end)).map_or(json!({}), |(_, body)| body);
            assert_eq!(
                people[1].on_our_page().send(&method, &fill("theirs", &their_run), Some(body)).status,
                403,
                "{route} of another's"
            );
        }
        if path.ends_with("/socket") {
            let upgrade =
                people[2].with("Upgrade: websocket").with("Connection: upgrade").with("Origin: http://127.0.0.1:1");
            assert_eq!(upgrade.send("GET", &fill("theirs", ""), None).status, 403, "a socket from elsewhere");
        }
    }
    assert_eq!(people[2].send("GET", "/api/v1/pools", None).status, 401, "after signing out");
    assert_eq!(yard.get("leases/theirs")["state"], "active");
}

#[test]
fn a_benchs_web_port_is_for_its_own_pages_and_passes_upgrades() {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny(""))]);
    yard.by("lease r --name shop").exits(0);
    let echo = r"printf 'HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n'; exec cat";
    std::fs::write(yard.path("echo"), format!("while read -r line && test ${{#line}} -gt 1; do :; done; {echo}"))
        .unwrap();
    yard.by("cp echo shop:").exits(0);
    yard.sh("shop", "echo shop > index.html; httpd; setsid nc -ll -p 81 -e sh echo >/dev/null 2>&1 & until nc localhost 81 </dev/null; do sleep 0.1; done").exits(0);
    let (admin, host) =
        (person(&yard, "ops --access admin"), |port| format!("Host: {port}-{}.localhost", yard.bench_of("shop")));
    let site = Client::new(&yard.url).with(&host(80));
    assert_eq!(["/", "/.benchyard/enter?00", "/healthz"].map(|path| site.send("GET", path, None).status), [403; 3]);

    let opened = admin.send("GET", "/benches/shop/site?port=80", None).head;
    let entry = opened[opened.find("/.benchyard").unwrap()..].lines().next().unwrap();
    let inside = site.keeping(&site.send("GET", entry, None));
    assert_eq!(inside.send("GET", "/", None).body, "shop\n");
    assert_eq!(site.send("GET", entry, None).status, 403, "an entry works once");
    for origin in ["null", "http://80-b-000000000000.localhost"] {
        assert_eq!(inside.with(&format!("Origin: {origin}")).send("POST", "/", None).status, 403, "{origin}");
    }

    let mut socket = TcpStream::connect(yard.url.trim_start_matches("http://")).unwrap();
    let (cookie, mut lines) = (
        inside.headers["cookie"].to_str().unwrap(),
        BufReader::new(socket.try_clone().unwrap()).lines().map(Result::unwrap),
    );
    write!(
        socket,
        "GET / HTTP/1.1\r\n{}\r\nCookie: {cookie}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        host(81)
    )
    .unwrap();
    let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
    assert!(head[0].contains("101"), "{head:?}");
    writeln!(socket, "there and back").unwrap();
    assert_eq!(lines.next().unwrap(), "there and back");

    admin.on_our_page().send("DELETE", "/api/v1/session", None);
    assert_eq!(inside.send("GET", "/", None).status, 403, "after signing out");
}

#[test]
fn tokens_are_scoped_expire_and_follow_their_account() {
    let job = "role: r\nsteps: [run: 'true']";
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny("")), ("jobs/a.yaml", job), ("jobs/b.yaml", job)]);
    let by = |secret: &str, line: &str| yard.background_with(secret, line).finish();
    yard.by("token create typo --role pyton").exits(1).says("did you mean `python`");
    let scoped = yard.by("token create scoped --role r --job a").text();
    by(&scoped, "lease base").exits(1).says("only for role r, job a");
    by(&scoped, "run r base -- true").exits(125).says("only for role r, job a");
    by(&scoped, "pause b").exits(1).says("only for");
    by(&scoped, "start b").exits(125).says("only for");
    by(&scoped, "start a").exits(0);
    by(&scoped, "run r -- true").exits(0);

    let brief = yard.by("token create brief --lifetime 1ms").text();
    until("the expiry", || by(&brief, "pools"), |ran| ran.err.contains("token brief expired"));

    let ann = person(&yard, "ann").on_our_page();
    let make = |client: &Client, wish: Value| client.send("POST", "/api/v1/tokens", Some(wish));
    assert_eq!(make(&ann, json!({ "name": "ci" })).status, 403);
    assert_eq!(make(&ann, json!({ "name": "own", "personal": true, "access": "admin" })).status, 403);
    let made: Value = make(&ann, json!({ "name": "own", "personal": true })).value();
    let own = made["secret"].as_str().unwrap();
    assert_eq!(make(&yard.caller(own), json!({ "name": "child", "personal": true })).status, 403);
    assert_eq!(ann.send("DELETE", "/api/v1/tokens/scoped", None).status, 404);
    by(own, "pause a").exits(0);
    yard.by("user set ann --access viewer").exits(0);
    by(own, "pause a --undo").exits(1).says("a tester's access");
    yard.by("user set ann --disabled true").exits(0);
    by(own, "pools").exits(1).says("disabled");
    assert_eq!(ann.send("GET", "/api/v1/pools", None).status, 401);

    let audit = yard.by("audit --user ann --limit 2 --json").json();
    let told = |entry: &Value| {
        format!("{} {} {} {}", entry["token"], entry["action"], entry["subject"], entry["status"]).replace('"', "")
    };
    assert_eq!([told(&audit[0]), told(&audit[1])], ["ann:own resume job a 403", "ann:own pause job a 204"]);
    let stored = Flavour::Podman.sh(&format!("cat {}*", yard.path("data/benchyard.db").display())).out;
    assert!(stored.contains("ann:own") && !stored.contains(own) && !stored.contains(&scoped));
}

#[test]
fn passwords_are_hashed_and_guessing_is_limited() {
    let yard = Yard::start(Flavour::Podman, &[]);
    let (stranger, ann) = (Client::new(&yard.url), person(&yard, "ann").on_our_page());
    let set = |client: &Client, wish: Value| client.send("PUT", "/api/v1/session/password", Some(wish));
    assert_eq!(set(&ann, json!({ "password": "short" })).status, 422);
    let renewed = stranger.on_our_page().keeping(&set(&ann, json!({ "password": "long enough ü" })));
    assert_eq!(ann.send("GET", "/api/v1/pools", None).status, 401, "other sessions end");
    assert!(set(&renewed, json!({ "password": "taken over now" })).body.contains(r#""field":"current""#));
    let stored = Flavour::Podman.sh(&format!("cat {}*", yard.path("data/benchyard.db").display())).out;
    assert!(stored.contains("$argon2id$") && !stored.contains("long enough"));

    let guess = |from: &str, password: &str| {
        stranger
            .with(&format!("X-Forwarded-For: {from}"))
            .sign_in(json!({ "name": "ann", "password": password }))
            .status
    };
    // What a client puts before the proxy's own entry counts for nothing.
    assert!((0..10).all(|number| guess(&format!("192.0.2.{number}, 203.0.113.1"), "wrong") == 401));
    assert_eq!(guess("203.0.113.1", "long enough ü"), 429);
    assert_eq!(guess("203.0.113.2", "long enough ü"), 204);
    assert_eq!(yard.get("audit")[0]["address"], "203.0.113.2");

    let policy = renewed.send("GET", "/", None).head;
    assert!(policy.contains("default-src 'none'; script-src 'self';") && !policy.contains("unsafe"), "{policy}");
    yard.by("user link ann --reset").exits(0);
    assert_eq!([guess("203.0.113.2", "long enough ü"), renewed.send("GET", "/api/v1/pools", None).status], [401; 2]);
}
