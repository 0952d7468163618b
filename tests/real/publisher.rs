//! A host with package repositories, on the server's loopback and so out of every bench's reach.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Running, run, until};

pub struct Publisher {
    pub url: String,
    host: Running,
    dir: tempfile::TempDir,
}

const KEYS: &str = "
    mkdir -m 700 gnupg
    for key in ours theirs; do gpg --batch --passphrase '' --quick-generate-key $key ed25519 sign never; done
    gpg --armor --export ours >key.asc
    gpg --export ours >key.gpg
    new() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name -keyout $name.key -out $name.pem \"$@\"; }
    new ca
    new host -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";

impl Publisher {
    pub fn public() -> Publisher {
        Publisher::serve(tempfile::tempdir().unwrap(), "http", &[])
    }

    /// With a CA of its own, a login, and the signing keys `ours` and `theirs`.
    pub fn private() -> Publisher {
        let dir = tempfile::tempdir().unwrap();
        run(Command::new("sh").args(["-ec", KEYS]).env("GNUPGHOME", dir.path().join("gnupg")).current_dir(&dir))
            .exits(0);
        Publisher::serve(dir, "https", &["host.pem", "host.key"])
    }

    fn serve(dir: tempfile::TempDir, scheme: &str, tls: &[&str]) -> Publisher {
        let mut python = Command::new("/usr/bin/python3");
        let mut host =
            Running::start(python.args(["-Ic", include_str!("publisher.py"), "www"]).args(tls).current_dir(&dir));
        Publisher { url: format!("{scheme}://127.0.0.1:{}", host.line()), host, dir }
    }

    /// An entry under `repositories`, which trusts the key in this file.
    pub fn access(&self, key: Option<&str>) -> Value {
        let (ca, key) = (self.dir.path().join("ca.pem"), key.map(|key| self.dir.path().join(key)));
        json!({ "username": "ci", "password": { "env": "SERVER_SECRET" }, "ca": ca, "key": key })
    }

    pub fn settings(&self) -> Value {
        json!({ "repositories": { &self.url: self.access(Some("key.asc")) } })
    }

    /// Runs a script, with the functions of `publisher.sh`, in a repository's folder.
    #[track_caller]
    pub fn sh(&self, repository: &str, script: &str) {
        let folder = self.dir.path().join("www").join(repository);
        std::fs::create_dir_all(&folder).unwrap();
        let script = format!("{}\n{script}", include_str!("publisher.sh"));
        run(Command::new("sh")
            .args(["-ec", &script])
            .env("GNUPGHOME", self.dir.path().join("gnupg"))
            .current_dir(folder))
        .exits(0);
    }

    pub fn requests(&self, path: &str) -> usize {
        self.host.said().matches(&format!("GET /{path} ")).count()
    }

    /// Waits until a look that began after this call is over.
    pub fn looked_at(&self, top_file: &str) {
        let before = self.requests(top_file);
        until("two more looks", || self.requests(top_file), |now| *now >= before + 2);
    }
}
