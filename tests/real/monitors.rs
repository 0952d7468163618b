//! Monitors, with a real Alertmanager.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use benchyard::moment::Moment;
use serde_json::{Value, json};

use crate::http::Client;
use crate::notifications::Receiver;
use crate::pages::tester;
use crate::smtp::Smtp;
use crate::support::{Running, program, run, until};
use crate::yard::{Flavour, Yard, tiny};

struct Alertmanager {
    address: String,
    _server: Running,
    _dir: tempfile::TempDir,
}

impl Alertmanager {
    fn start(address: &str) -> Alertmanager {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("settings"), "{ route: { receiver: none }, receivers: [name: none] }").unwrap();
        let mut command = Command::new("unshare");
        // Debian's build needs its templates where the package would put them.
        let start = r#"mount --bind "$0/share" /usr/share; exec "$0/bin/prometheus-alertmanager" "$@""#;
        command.args(["--mount", "sh", "-ec", start]).arg(program("prometheus"));
        command.args([
            "--config.file=settings",
            "--storage.path=.",
            "--cluster.listen-address=",
            "--web.listen-address",
            address,
        ]);
        Alertmanager { address: address.into(), _server: Running::start(command.current_dir(&dir)), _dir: dir }
    }

    /// Waits until it has so many alerts firing.
    #[track_caller]
    fn has(&self, count: usize) -> Value {
        let alerts = || Client::new(&format!("http://{}", self.address)).try_send("GET", "/api/v2/alerts", None);
        let look = || alerts().map(|answer| answer.json()).unwrap_or_default();
        until("the alerts", look, |alerts| alerts.as_array().is_some_and(|all| all.len() == count))
    }
}

fn moment(value: &Value) -> Moment {
    value.as_str().unwrap().parse().unwrap()
}

#[test]
fn a_stalled_runner_opens_one_incident_that_resolves_itself() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let (manager, smtp, pager) = (Alertmanager::start(&address), Smtp::start(), Receiver::new());
    let settings = json!({
        "public_url": "https://benchyard.example.com",
        "check_every": "2s",
        "smtp": smtp.settings(),
        "notify": {
            "alerts": { "kind": "alertmanager", "url": format!("http://{address}") },
            "pager": { "kind": "pagerduty", "url": pager.url(), "routing_key": { "env": "SERVER_SECRET" } },
            "qa": { "kind": "mail", "to": ["qa@example.com"] },
        },
    });
    let job = |regions: &str, step: &str| {
        format!(
            "role: r\non: {{ schedule: '*/2 * * * * *' }}\nmatrix: {{ region: [{regions}] }}\nsteps: [run: '{step}']
monitor: {{ owner: web team, guide: 'https://wiki.example.com/eu', notify: [alerts, pager, qa], healthy_for: 2s,
  rules: [{{ heartbeat: 10s, severity: critical }}] }}"
        )
    };
    let yard = Yard::with(Flavour::Podman, settings, &[("roles/r.yaml", &tiny("pool: { warm: 2 }"))]);
    yard.warm("r", 2);
    yard.push(&[("jobs/shop.yaml", &job("eu", "echo stuck; GATE"))]);
    let _stalled = yard.gate.hold();
    let deadline = moment(&until("a deadline", || yard.get("monitors")[0]["deadline"].clone(), Value::is_string));

    let event = pager.next().accept();
    let incident = yard.get("incidents")[0].clone();
    let (id, opened_at) = (incident["id"].as_str().unwrap(), moment(&incident["opened_at"]));
    eprintln!("the incident opened {:?} after its deadline", opened_at.since(deadline));
    assert!(opened_at >= deadline && yard.get("runs").as_array().unwrap().len() == 1, "{incident}");
    assert_eq!([&event["event_action"], &event["dedup_key"], &event["routing_key"]], ["trigger", id, "hunter2-secret"]);
    assert_eq!(event["payload"]["severity"], "critical");
    smtp.mail("Critical: shop (region=eu)").says("Owner: web team").says("/archive");
    let alert = manager.has(1)[0].clone();
    assert_eq!(
        [&alert["labels"]["matrix_region"], &alert["annotations"]["runbook_url"]],
        ["eu", "https://wiki.example.com/eu"]
    );
    drop(manager);
    let manager = Alertmanager::start(&address);
    manager.has(1);

    yard.by(&format!("acknowledge {id}")).exits(0);
    assert_eq!(pager.next().accept()["event_action"], "acknowledge");
    let archive = yard.by(&format!("download {} --archive", incident["run"].as_str().unwrap())).text();
    assert!(run(Command::new("tar").arg("xzOf").arg(yard.path(&archive))).text().contains("\nstuck"));
    yard.push(&[("jobs/shop.yaml", &job("eu", "true"))]);
    yard.by("runner restart shop region=eu").exits(0);
    let event = pager.next().accept();
    assert_eq!([&event["event_action"], &event["dedup_key"]], ["resolve", id]);
    manager.has(0);
    smtp.mail("Resolved: shop (region=eu)").says("healthy for 2s");

    yard.push(&[("jobs/shop.yaml", "a mistake")]);
    assert_eq!(pager.next().accept()["event_action"], "trigger", "a broken job is silent too");
}

#[test]
fn failures_show_on_the_board_and_flapping_pages_once() {
    let (hook, watchdog) = (Receiver::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let settings = json!({
        "heartbeat": { "url": format!("http://{}/ping", watchdog.local_addr().unwrap()), "every": "1h" },
        "notify": { "hook": { "kind": "webhook", "url": hook.url(), "secret": { "env": "SERVER_SECRET" } } },
    });
    // A GIF of one pixel.
    let job = "role: r\nmatrix: { region: [eu, us] }\nparameters: { broken: eu }\nartifacts: [shot.gif]
steps: [run: 'echo R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7 | base64 -d > shot.gif; test $BENCHYARD_MATRIX_REGION != $BENCHYARD_PARAM_BROKEN']
monitor: { notify: hook, rules: [failures: 1] }";
    let yard =
        Yard::with(Flavour::Podman, settings, &[("roles/r.yaml", &tiny("pool: { warm: 1 }")), ("jobs/shop.yaml", job)]);
    watchdog.set_nonblocking(true).unwrap();
    until("the outgoing heartbeat", || watchdog.accept(), Result::is_ok).unwrap();
    let await_incident = |what, holds: fn(&Value) -> bool| until(what, || yard.get("incidents")[0].clone(), holds);

    yard.by("runner silence shop region=eu --for 1h").exits(0);
    yard.by("start shop --follow").exits(1);
    let incident = await_incident("a silent incident", |incident| incident["state"] == "silenced");
    assert_eq!(yard.get("outbox"), json!([]));
    yard.by("runner unsilence shop").exits(0);
    assert_eq!(hook.next().accept()["data"]["state"], "open");
    yard.by("start shop --param broken=none --follow").exits(0);
    await_incident("its health", |incident| incident["healthy_since"].is_string());
    yard.by("runner restart shop region=eu").exits(0);
    assert_eq!(await_incident("its relapse", |incident| incident["healthy_since"].is_null())["id"], incident["id"]);
    assert_eq!(yard.get("outbox").as_array().unwrap().len(), 1);
    let archive = yard.by(&format!("download {} --archive", incident["run"].as_str().unwrap())).text();
    let names = run(Command::new("tar").arg("tf").arg(yard.path(&archive))).text();
    assert!(
        ["/log.txt", "/junit.xml", "/run.json", "/files/shot.gif"].iter().all(|name| names.contains(name)),
        "{names}"
    );

    let browser = tester(&yard, "ann");
    browser.click("Monitors");
    browser
        .finds("document.querySelector('#runner-1 img').naturalWidth == 1 && !document.querySelector('#runner-2 img')");
    browser.examine("monitors");
    browser.click_in("*[@id='runner-1']", "Its last run did not pass");
    browser.click("Acknowledge");
    assert_eq!(hook.next().accept()["data"]["acknowledged_by"], "ann");
    browser.examine("incident");
    browser.click("Monitors");
    browser.click_in("*[@id='runner-1']", "Pause");
    assert_eq!(hook.next().accept()["data"]["resolution"], "ann paused its runner");
    yard.by("runner restart shop region=eu").exits(1).says("is paused");
    yard.by("runner pause shop region=asia").exits(1).says("like `region=eu`");
}
