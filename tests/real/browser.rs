//! A real Chromium, through its WebDriver.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::http::Client;
use crate::support::{Running, source, until};

pub const ENTER: &str = "\u{e007}";
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
const WIDE: (u32, u32) = (1280, 900);

pub struct Browser {
    session: String,
    /// Where paths start.
    pub home: String,
    _driver: Running,
    dir: tempfile::TempDir,
}

fn call(method: &str, url: &str, body: Value) -> Result<Value, String> {
    let value = Client::new(url).send(method, "", (method == "POST").then_some(body)).json()["value"].take();
    if value["error"].is_string() { Err(format!("{:.400}", value["message"].to_string())) } else { Ok(value) }
}

impl Browser {
    pub fn start(home: &str) -> Browser {
        let dir = tempfile::tempdir().unwrap();
        let mut driver =
            Running::start(Command::new("chromedriver").arg("--port=0").env("HOME", dir.path()).stdin(Stdio::null()));
        let started =
            std::iter::repeat_with(|| driver.line()).find(|line| line.contains("started successfully")).unwrap();
        let url = format!("http://127.0.0.1:{}/session", started.rsplit(' ').next().unwrap().trim_end_matches('.'));
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-dev-shm-usage",
        ];
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let prefs = json!({  "credentials_enable_service": false, "profile.password_manager_leak_detection": false });
        let wanted = json!({
            "acceptInsecureCerts": true,
            "timeouts": { "script": 300_000 },
            "goog:chromeOptions": { "args": flags, "prefs": prefs },
            "goog:loggingPrefs": { "browser": "WARNING" },
        });
        let session = call("POST", &url, json!({ "capabilities": { "alwaysMatch": wanted } })).unwrap();
        let session = format!("{url}/{}", session["sessionId"].as_str().unwrap());
        let browser = Browser { session, home: home.into(), _driver: driver, dir };
        browser.resize(WIDE);
        browser.devtools(
            "Browser.setDownloadBehavior",
            json!({ "behavior": "allow", "downloadPath": browser.dir.path() }),
        );
        browser
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        call("POST", &format!("{}/{path}", self.session), body)
    }

    fn get(&self, path: &str) -> Value {
        call("GET", &format!("{}/{path}", self.session), Value::Null).unwrap()
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post("goog/cdp/execute", json!({ "cmd": command, "params": parameters })).unwrap()
    }

    pub fn resize(&self, (width, height): (u32, u32)) {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false }),
        );
    }

    /// A path below `home`, or a whole URL.
    pub fn open(&self, place: &str) {
        let url = if place.starts_with("http") { place.into() } else { format!("{}/{place}", self.home) };
        self.post("url", json!({ "url": url })).unwrap();
    }

    pub fn url(&self) -> String {
        self.get("url").as_str().unwrap().into()
    }

    /// The value of an expression, once it is no promise any more.
    pub fn value(&self, expression: &str) -> Value {
        self.try_value(expression).unwrap()
    }

    fn try_value(&self, expression: &str) -> Result<Value, String> {
        self.post("execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Waits until what `selector` names shows `text`, and returns all that it shows.
    #[track_caller]
    pub fn sees(&self, selector: &str, text: &str) -> String {
        let shown = format!(
            "[...document.querySelectorAll({selector:?})].map(part => part.innerText).join('\\n').replaceAll('\\u00a0', ' ')"
        );
        let look = || {
            (
                self.try_value(&shown).ok().and_then(|text| text.as_str().map(String::from)),
                self.try_value("document.body.innerText.slice(0, 3000)"),
            )
        };
        until(&format!("`{text}` in {selector}"), look, |(shown, _)| {
            shown.as_ref().is_some_and(|shown| shown.contains(text))
        })
        .0
        .unwrap()
    }

    #[track_caller]
    pub fn finds(&self, condition: &str) {
        until(condition, || self.try_value(condition), |holds| *holds == Ok(json!(true))).unwrap();
    }

    /// Repeated, because a live page may replace an element at any time.
    #[track_caller]
    fn act(&self, by: &str, selector: &str, actions: &[(&str, Value)]) {
        let attempt = || {
            let element = self.post("element", json!({ "using": by, "value": selector }))?;
            let element = element[ELEMENT].as_str().unwrap();
            actions.iter().try_for_each(|(action, body)| {
                self.post(&format!("element/{element}/{action}"), body.clone()).map(drop)
            })
        };
        until(selector, attempt, Result::is_ok).unwrap();
    }

    /// The button, link or choice that shows this text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        self.click_in("*[self::main or self::header]", text);
    }

    #[track_caller]
    pub fn click_in(&self, part: &str, text: &str) {
        let path = format!(
            "//{part}//*[self::button or self::a or self::strong or self::option][normalize-space() = '{text}'][not(ancestor::*[@hidden])]"
        );
        self.act("xpath", &path, &[("click", json!({}))]);
    }

    #[track_caller]
    pub fn confirm(&self, text: &str) {
        self.click(text);
        self.click_in("dialog[@open]", text);
    }

    /// Into the field with this label.
    #[track_caller]
    pub fn fill(&self, label: &str, text: &str) {
        let path = format!("//*[@id = //label[normalize-space() = \"{label}\"]/@for]");
        self.act("xpath", &path, &[("clear", json!({})), ("value", json!({ "text": text }))]);
    }

    #[track_caller]
    pub fn press(&self, selector: &str, keys: &str) {
        self.act("css selector", selector, &[("value", json!({ "text": keys }))]);
    }

    /// Goes to the tab that a click has opened, and closes it afterwards.
    pub fn in_new_tab(&self, look: impl FnOnce()) {
        let own = self.get("window");
        let tabs = until("a new tab", || self.get("window/handles"), |tabs| tabs[1].is_string());
        let other = tabs.as_array().unwrap().iter().find(|tab| **tab != own).unwrap();
        self.post("window", json!({ "handle": other })).unwrap();
        look();
        call("DELETE", &format!("{}/window", self.session), Value::Null).unwrap();
        self.post("window", json!({ "handle": own })).unwrap();
    }

    pub fn forget_cookies(&self) {
        self.devtools("Network.clearBrowserCookies", json!({}));
    }

    pub fn downloaded(&self, name: &str) -> Vec<u8> {
        until("the download", || fs::read(self.dir.path().join(name)), Result::is_ok).unwrap()
    }

    /// Fails for anything on the console since the last look, but for what holds one of `expected`.
    #[track_caller]
    pub fn console_has_only(&self, expected: &[&str]) {
        let log = self.post("se/log", json!({ "type": "browser" })).unwrap();
        let messages = log.as_array().unwrap().iter().map(|entry| entry["message"].as_str().unwrap());
        let others: Vec<_> = messages.filter(|message| !expected.iter().any(|part| message.contains(part))).collect();
        assert!(others.is_empty(), "{others:#?}");
    }

    /// Checks the page's console, and its accessibility when light and wide, and when dark and narrow.
    /// With `BENCHYARD_SCREENSHOTS` set to a folder, saves both views there.
    #[track_caller]
    pub fn examine(&self, name: &str) {
        self.value(&format!(
            "void (0, eval)({})",
            json!(fs::read_to_string(source("node_modules/axe-core/axe.min.js")).unwrap())
        ));
        for (theme, size) in [("dark", (390, 800)), ("light", WIDE)] {
            self.devtools(
                "Emulation.setEmulatedMedia",
                json!({ "features": [{ "name": "prefers-color-scheme", "value": theme }] }),
            );
            self.resize(size);
            let findings = self.value(
                "axe.run({ preload: false, resultTypes: ['violations'] }).then(found => found.violations
                    .filter(rule => ['serious', 'critical'].includes(rule.impact))
                    .flatMap(rule => rule.nodes.map(node => `${rule.id}: ${node.html} ${node.failureSummary}`)))",
            );
            if let Some(folder) = std::env::var_os("BENCHYARD_SCREENSHOTS") {
                let whole = json!({ "x": 0, "y": 0, "width": size.0, "height": self.value("document.documentElement.scrollHeight"), "scale": 1 });
                let picture =
                    self.devtools("Page.captureScreenshot", json!({ "captureBeyondViewport": true, "clip": whole }));
                let picture = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
                fs::write(PathBuf::from(folder).join(format!("{name}-{theme}.png")), picture).unwrap();
            }
            assert_eq!(findings, json!([]), "{name}, {theme}: {findings:#}");
            assert_eq!(
                self.value("document.documentElement.scrollWidth <= innerWidth"),
                true,
                "{name} is wider than {size:?}"
            );
        }
        self.console_has_only(&[]);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        _ = Client::new(&self.session).try_send("DELETE", "", None);
    }
}
