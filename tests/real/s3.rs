//! A real S3 server, SeaweedFS, with one bucket.

use std::fs;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::{Value, json};

use crate::support::{Ran, Running, run, until};

const ACCESS_KEY: &str = "tester";
const SECRET_KEY: &str = "a-long-secret-key";

pub struct S3 {
    /// The first of its ports, which is the one for S3.
    port: u16,
    server: Option<Running>,
    dir: tempfile::TempDir,
}

impl S3 {
    pub fn start() -> S3 {
        // Below those that the kernel hands out, so that they are still free at a restart.
        static PORTS: AtomicU16 = AtomicU16::new(21_000);
        let dir = tempfile::tempdir().unwrap();
        let keys = json!([{ "accessKey": ACCESS_KEY, "secretKey": SECRET_KEY }]);
        let users = json!({ "identities": [{ "name": "tester", "credentials": keys, "actions": ["Admin"] }] });
        for (name, content) in [("s3.json", &*users.to_string()), ("access", ACCESS_KEY), ("secret", SECRET_KEY)] {
            fs::write(dir.path().join(name), content).unwrap();
        }
        let mut s3 = S3 { port: PORTS.fetch_add(10, Ordering::Relaxed), server: None, dir };
        s3.restart();
        s3
    }

    /// The value for `storage`.
    pub fn settings(&self) -> Value {
        json!({
            "url": "s3://bench/yard",
            "endpoint": format!("http://127.0.0.1:{}", self.port),
            "access_key": { "file": self.dir.path().join("access") },
            "secret_key": { "file": self.dir.path().join("secret") },
        })
    }

    /// With SIGKILL.
    pub fn kill(&mut self) {
        self.server = None;
    }

    /// Starts it on what it has stored, and waits until it takes an object.
    pub fn restart(&mut self) {
        self.kill();
        let mut weed = Command::new(format!("{}/storage/bin/weed", std::env::var("BENCHYARD_PROGRAMS").unwrap()));
        weed.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]);
        weed.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024"]);
        weed.args(["-volume.max=32", "-volume.minFreeSpace=0"]);
        let ports = ["s3", "master", "volume", "filer"].into_iter().zip((self.port..).step_by(2));
        weed.args(ports.flat_map(|(part, at)| [format!("-{part}.port={at}"), format!("-{part}.port.grpc={}", at + 1)]));
        let server = Running::start(weed.current_dir(&self.dir).stdin(Stdio::null()));
        let put = || {
            self.call(&["-X", "PUT"], "");
            (self.put("foreign").status, server.said())
        };
        until("SeaweedFS's start", put, |(status, _)| *status == 0);
        self.server = Some(server);
    }

    fn call(&self, arguments: &[&str], path: &str) -> Ran {
        let mut curl = Command::new("curl");
        curl.args([
            "-fsS",
            "-m",
            "5",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            &format!("{ACCESS_KEY}:{SECRET_KEY}"),
        ]);
        curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]).args(arguments);
        run(curl.arg(format!("http://127.0.0.1:{}/bench{path}", self.port)))
    }

    /// Behind the server's back.
    pub fn put(&self, key: &str) -> Ran {
        self.call(&["-X", "PUT", "-d", "text"], &format!("/{key}"))
    }

    /// The first 1,000, by the server's own account. `foreign` is there from the start.
    pub fn keys(&self) -> Vec<String> {
        let listing = self.call(&[], "?list-type=2").text();
        listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().into()).collect()
    }
}
