//! A real PostgreSQL server.

use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{HOST, Ran, Running, run, source, until};

pub struct Postgres {
    server: Option<Running>,
    dir: tempfile::TempDir,
}

impl Postgres {
    pub fn start() -> Postgres {
        let mut postgres = Postgres { server: None, dir: tempfile::tempdir().unwrap() };
        postgres.restart();
        postgres
    }

    /// Makes an empty database, and returns the value for `database`.
    pub fn create(&self, name: &str) -> String {
        self.sql("postgres", &format!("CREATE DATABASE {name}")).exits(0);
        self.url(name)
    }

    pub fn url(&self, name: &str) -> String {
        format!("postgres:///{name}?host={}&user=benchyard", self.dir.path().display())
    }

    pub fn sql(&self, database: &str, sql: &str) -> Ran {
        let psql = format!("{}/postgres/bin/psql", std::env::var("BENCHYARD_PROGRAMS").unwrap());
        run(Command::new(psql).args(["-XAt", "-c", sql, &self.url(database)]))
    }

    /// Also listens on the network, with TLS and a password. Returns the URL there, without the password.
    pub fn expose(&mut self, database: &str, password: &str) -> String {
        let make = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout server.key -out server.crt -subj /CN=db \
             -addext subjectAltName=IP:{HOST} -addext basicConstraints=critical,CA:FALSE"
        );
        let data = self.dir.path().join("data");
        run(Command::new("openssl").args(make.split(' ')).current_dir(&data)).exits(0);
        std::fs::write(data.join("pg_hba.conf"), "local all all trust\nhostssl all yard all scram-sha-256").unwrap();
        for sql in [
            &format!("CREATE USER yard PASSWORD '{password}'"),
            &format!("CREATE DATABASE {database} OWNER yard"),
            &format!("ALTER SYSTEM SET listen_addresses = '{HOST}'"),
            "ALTER SYSTEM SET ssl = on",
        ] {
            self.sql("postgres", sql).exits(0);
        }
        self.kill();
        self.restart();
        format!("postgres://yard@{HOST}/{database}?sslmode=verify-full&sslrootcert={}/server.crt", data.display())
    }

    /// SIGKILL for each of its processes.
    pub fn kill(&mut self) {
        let Some(server) = self.server.take() else { return };
        server.signal(Signal::STOP);
        let children = run(Command::new("pgrep").args(["--parent", &server.child.id().to_string()])).out;
        for child in children.lines() {
            _ = kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), Signal::KILL);
        }
    }

    pub fn restart(&mut self) {
        let start = || {
            // It refuses to start until the last of the killed processes is gone.
            if self.server.as_mut().is_none_or(|server| server.child.try_wait().unwrap().is_some()) {
                let mut script = Command::new(source("scripts/postgres"));
                self.server = Some(Running::start(script.arg("serve").arg(self.dir.path()).stdin(Stdio::null())));
            }
            self.server.as_ref().unwrap().said()
        };
        until("PostgreSQL's start", start, |said| said.contains("ready to accept connections"));
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.kill();
    }
}
