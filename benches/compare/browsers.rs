//! A new WebDriver session, against starting a container with the driver in it.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{BENCHYARD, Row, Sample, Server, commit, output, seconds, sh};

const ROUNDS: usize = 7;
const ROLE: &str = "image: debian-12\nrecipes: [chromium]\npool: { warm: 1 }
attributes: { chromium: { capabilities: { 'goog:chromeOptions': { args: [--lang=fr] } } } }";
const SETTINGS: &str = "providers: { here: { kind: podman, capacity: { cpus: 8 } } }
images: { debian_sources: ['deb [trusted=yes] http://198.51.100.2/debian {suite} main'] }";

/// Until the browser has answered a first command. Returns the session's URL.
async fn open(http: &reqwest::Client, driver: &str, arguments: &[&str]) -> Result<String> {
    let wish = json!({ "capabilities": { "alwaysMatch": { "browserName": "chrome", "goog:chromeOptions": { "args": arguments } } } });
    let answer: Value = http.post(format!("{driver}/session")).json(&wish).send().await?.json().await?;
    let session =
        format!("{driver}/session/{}", answer["value"]["sessionId"].as_str().with_context(|| answer.to_string())?);
    http.get(format!("{session}/title")).send().await?.error_for_status()?;
    Ok(session)
}

pub fn measure() -> Result<Vec<Row>> {
    output(Command::new(&*BENCHYARD).args(["init", "."]))?;
    sh("rm lab/roles/* lab/jobs/*")?;
    fs::write("lab/roles/chrome.yaml", ROLE)?;
    fs::write("benchyard.yaml", SETTINGS)?;
    commit()?;
    let (server, runtime, http) = (Server::start()?, tokio::runtime::Runtime::new()?, reqwest::Client::new());
    server.at_rest(1)?;
    let endpoint = format!("http://token:{}@127.0.0.1:7070/webdriver", fs::read_to_string("data/admin.token")?.trim());
    let ours = |arguments| {
        Sample::of(ROUNDS, |_| {
            server.at_rest(1)?;
            let mut session = String::new();
            let took = seconds(|| runtime.block_on(open(&http, &endpoint, arguments)).map(|opened| session = opened))?;
            runtime.block_on(http.delete(session).send())?;
            Ok(took)
        })
    };
    let (usual, own) = (ours(&["--lang=fr"])?, ours(&["--lang=de"])?);
    server.at_rest(1)?;

    let image = sh("podman images --format '{{.Repository}}:{{.Tag}}' | grep :s- | head -n 1")?;
    let limits = "--ulimit nofile=16384:16384 --ulimit nproc=16384:16384";
    let start =
        format!("podman run -d --name plain --network host {limits} --entrypoint chromedriver {image} --port=4445");
    let theirs = Sample::of(ROUNDS, |_| {
        let took = seconds(|| {
            sh(&start)?;
            runtime.block_on(async {
                while http.get("http://127.0.0.1:4445/status").send().await.is_err() {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                open(&http, "http://127.0.0.1:4445", &[]).await
            })
        })?;
        sh("podman rm -f -t 0 plain").map(|_| took)
    })?;
    let baseline = "`podman run`, then a session";
    Ok(vec![
        ("A new session, with options that the role has", usual, baseline, theirs.clone(), "s", 2).into(),
        ("A new session, with other options", own, baseline, theirs, "s", 2).into(),
    ])
}
