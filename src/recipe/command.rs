//! Shell commands on a guest, in a step's surroundings.

use std::time::Duration;

use anyhow::{Result, ensure};
use benchyard_agent::frame::Kind;
use benchyard_agent::protocol::{Exit, Spec};

use super::Outcome;
use crate::guest::Guest;
use crate::progress::{Progress, Tail};
use crate::units::Span;

const MAX_CAPTURED: usize = 4 << 20;

/// How our own scripts end when they found nothing to do. No program that they call uses it.
const UNCHANGED_STATUS: u8 = 117;

#[derive(Clone)]
pub struct Shell<'a> {
    pub guest: &'a Guest,
    /// All but the command.
    pub spec: Spec,
    pub log: Progress,
}

pub struct Ran {
    exit: Exit,
    timeout: Option<Duration>,
    tail: Tail,
    pub stdout: Vec<u8>,
}

impl Ran {
    pub fn passed(&self) -> bool {
        self.exit == Exit { status: 0, timed_out: false }
    }

    pub fn failure(&self) -> String {
        match self.timeout.filter(|_| self.exit.timed_out) {
            Some(timeout) => format!("it did not end within {}{}", Span(timeout), self.tail),
            None => format!("exit status {}{}", self.exit.status, self.tail),
        }
    }
}

impl<'a> Shell<'a> {
    pub fn plain(guest: &'a Guest, timeout: Option<Duration>) -> Shell<'a> {
        Shell { guest, spec: Spec { timeout, ..Spec::default() }, log: Progress::default() }
    }

    /// For what only root can do, whoever the step's `user` is.
    pub fn as_root(&self) -> Shell<'a> {
        Shell { spec: Spec { user: None, cwd: None, ..self.spec.clone() }, ..self.clone() }
    }

    /// Values go in as arguments, never into the script's text.
    pub fn spec_for(&self, script: &str, arguments: &[&str]) -> Spec {
        let argv = ["sh", "-ec", script, "sh"].iter().chain(arguments).map(|word| word.to_string()).collect();
        Spec { argv, ..self.spec.clone() }
    }

    pub async fn run(&self, script: &str, arguments: &[&str]) -> Result<Ran> {
        let (mut tail, mut stdout) = (Tail::default(), Vec::new());
        let collect = |frame: &benchyard_agent::frame::Frame| {
            tail.push(&frame.payload);
            if frame.kind == Kind::Stdout && stdout.len() < MAX_CAPTURED {
                stdout.extend_from_slice(&frame.payload);
            }
            self.log.output(&frame.payload);
        };
        let exit = self.guest.execute(self.spec_for(script, arguments), collect).await;
        self.log.end_output();
        Ok(Ran { exit: exit?, timeout: self.spec.timeout, tail, stdout })
    }

    pub async fn succeed(&self, script: &str, arguments: &[&str]) -> Result<Ran> {
        let ran = self.run(script, arguments).await?;
        ensure!(ran.passed(), ran.failure());
        Ok(ran)
    }

    /// For a guard: failing is an answer, but hanging is not.
    pub async fn holds(&self, script: &str) -> Result<bool> {
        let ran = self.run(script, &[]).await?;
        ensure!(!ran.exit.timed_out, "its guard `{script}`: {}", ran.failure());
        Ok(ran.passed())
    }

    /// For a script that looks first and calls `unchanged` if all is as it should be.
    pub async fn converge(&self, script: &str, arguments: &[&str]) -> Result<Outcome> {
        let script = format!("unchanged() {{ exit {UNCHANGED_STATUS}; }}\n{script}");
        let ran = self.run(&script, arguments).await?;
        if ran.exit == (Exit { status: UNCHANGED_STATUS, timed_out: false }) {
            return Ok(Outcome::Unchanged);
        }
        ensure!(ran.passed(), ran.failure());
        Ok(Outcome::Changed)
    }
}
