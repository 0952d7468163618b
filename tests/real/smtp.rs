//! A real mail server, aiosmtpd, with a CA of its own and a login.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Running, run, until};

pub const PASSWORD: &str = "mail-password";

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Mail {
    /// The envelope's.
    pub to: Vec<String>,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub subject: String,
    pub body: String,
}

impl Mail {
    #[track_caller]
    pub fn says(&self, text: &str) -> &Mail {
        assert!(self.body.contains(text), "`{text}` is not in the mail:\n{}", self.body);
        self
    }
}

pub struct Smtp {
    mode: &'static str,
    port: u16,
    _server: Running,
    dir: tempfile::TempDir,
}

impl Smtp {
    pub fn start() -> Smtp {
        Smtp::with("starttls")
    }

    /// `starttls`, `implicit`, or `plain`, which would take a login in the clear.
    pub fn with(mode: &'static str) -> Smtp {
        let dir = tempfile::tempdir().unwrap();
        let certify = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
            $new -subj /CN=ca -keyout ca.key -out ca.pem
            $new -subj /CN=mail -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
            chmod 755 .";
        run(Command::new("sh").args(["-ec", certify]).current_dir(&dir)).exits(0);
        fs::write(dir.path().join("password"), PASSWORD).unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real/smtp_server.py");
        let mut server = Running::start(Command::new("/usr/bin/python3").args([script, mode]).arg(dir.path()));
        Smtp { mode, port: server.line().parse().unwrap(), _server: server, dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// The value of `smtp` in a server's settings.
    pub fn settings(&self) -> Value {
        json!({
            "host": "127.0.0.1",
            "port": self.port,
            "tls": if self.mode == "implicit" { "implicit" } else { "starttls" },
            "from": "Benchyard <benchyard@example.com>",
            "username": "benchyard",
            "password": { "file": self.path("password") },
            "ca": self.path("ca.pem"),
        })
    }

    /// All so far, oldest first.
    pub fn mails(&self) -> Vec<Mail> {
        let kept = fs::read_to_string(self.path("mails")).unwrap_or_default();
        let whole = kept.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits for the first mail with these words in its subject.
    #[track_caller]
    pub fn mail(&self, words: &str) -> Mail {
        let matches = |mail: &Mail| mail.subject.contains(words);
        let mails = until(&format!("a mail about `{words}`"), || self.mails(), |mails| mails.iter().any(matches));
        mails.into_iter().find(matches).unwrap()
    }
}
