//! `exec` and `shell`.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use benchyard_agent::frame::{Frame, Kind};
use benchyard_agent::protocol::Exit;
use reqwest::Method;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use super::client::Client;
use super::screen::Output;
use super::{interruption, variable};
use crate::ids::ProcessId;
use crate::units::Span;
use crate::web::benches::{ProcessWish, Terminal};

#[derive(clap::Args)]
pub struct Shell {
    /// A leased bench's id or name
    bench: String,
    /// Instead of root
    #[arg(long)]
    user: Option<String>,
    /// Instead of /work, or the user's home
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable; NAME alone passes on its value here
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
}

#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    on: Shell,
    /// Give the command a terminal
    #[arg(long, short)]
    tty: bool,
    /// Leave standard input unread
    #[arg(long, short, conflicts_with = "tty")]
    no_stdin: bool,
    /// End the command after this long, with status 124
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// The program and its arguments, passed as they are
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

/// Puts the terminal's mode back when dropped.
pub struct Mode(Termios);

impl Mode {
    pub fn change(change: impl FnOnce(&mut Termios)) -> Result<Mode> {
        let before = termios::tcgetattr(std::io::stdin())?;
        let mut mode = before.clone();
        change(&mut mode);
        termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &mode)?;
        Ok(Mode(before))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        // A terminal that is gone needs no restoring.
        _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &self.0);
    }
}

fn terminal_size() -> Result<Terminal> {
    let size = termios::tcgetwinsize(std::io::stdin())?;
    Ok(Terminal { rows: size.ws_row, columns: size.ws_col })
}

impl Shell {
    pub async fn execute(self, client: &Client) -> Result<u8> {
        let command = ["sh", "-c", "exec \"$SHELL\" -l"].map(String::from).into();
        Exec { on: self, tty: std::io::stdin().is_terminal(), no_stdin: false, timeout: None, command }
            .execute(client)
            .await
    }
}

impl Exec {
    pub async fn execute(self, client: &Client) -> Result<u8> {
        let at_terminal = std::io::stdin().is_terminal();
        ensure!(at_terminal || !self.tty, "--tty needs a terminal on standard input");
        let terminal = self.tty.then(terminal_size).transpose()?;
        let term = std::env::var("TERM").ok().filter(|_| self.tty).map(|term| ("TERM".into(), term));
        // Reading a terminal would stop a command that runs in the background.
        let input = self.tty || !(at_terminal || self.no_stdin);
        let wish = ProcessWish {
            command: self.command,
            env: term.into_iter().chain(self.on.env).collect(),
            cwd: self.on.cwd,
            user: self.on.user,
            timeout: self.timeout,
            input,
            terminal,
        };
        let id = ProcessId::random().to_string();
        let process = ["benches", &self.on.bench, "processes", &id];
        let at = |last| [&process[..], &[last]].concat();

        let (interrupted, mut exit) = (interruption()?, None);
        let attend = async {
            client.insist(|| Ok(client.request(Method::PUT, &process).json(&wish))).await?;
            let _raw = self.tty.then(|| Mode::change(Termios::make_raw)).transpose()?;
            let mut output = Output::new(false);
            let pass = async |frame: Frame| {
                match frame.kind {
                    Kind::Exit => exit = Some(frame.json::<Exit>()?),
                    _ => output.pass(&frame).await?,
                }
                Ok(())
            };
            let (output_path, input_path, terminal_path) = (at("output"), at("input"), at("terminal"));
            tokio::select! {
                ended = client.frames(&output_path, true, pass) => ended,
                Err(error) = send_input(client, &input_path), if input => Err(error),
                Err(error) = follow_size(client, &terminal_path), if self.tty => Err(error),
            }
        };
        let outcome = tokio::select! {
            ended = attend => ended.map(|()| None),
            status = interrupted => Ok(Some(status)),
        };
        // Ends it if it still runs, and frees its output. A bench that can't be reached has neither.
        _ = client.once(client.request(Method::DELETE, &process).timeout(Duration::from_secs(10))).await;
        if exit.is_some_and(|exit| exit.timed_out) {
            super::screen::say("the command timed out");
        }
        outcome?
            .or(exit.map(|exit| if exit.timed_out { 124 } else { exit.status }))
            .context("the command's output ended without its status")
    }
}

async fn send_input(client: &Client, path: &[&str]) -> Result<()> {
    let (mut stdin, mut offset) = (tokio::io::stdin(), 0);
    loop {
        let mut piece = Vec::with_capacity(1 << 20);
        let end = stdin.read_buf(&mut piece).await.context("cannot read standard input")? == 0;
        let piece = bytes::Bytes::from(piece);
        client
            .insist(|| {
                Ok(client
                    .request(Method::POST, path)
                    .query(&[("offset", offset)])
                    .query(&[("end", end)])
                    .body(piece.clone()))
            })
            .await?;
        if end {
            return Ok(());
        }
        offset += piece.len();
    }
}

async fn follow_size(client: &Client, path: &[&str]) -> Result<()> {
    let mut resized = signal(SignalKind::window_change())?;
    while resized.recv().await.is_some() {
        client.insist(|| Ok(client.request(Method::PUT, path).json(&terminal_size()?))).await?;
    }
    Ok(())
}
