//! A real PostgreSQL server.

use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Ran, Running, run, source, until};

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
