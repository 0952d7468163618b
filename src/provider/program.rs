//! The host's programs that providers call.

use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

use crate::progress::Tail;

/// In a process group of its own, so that Ctrl-C on the server reaches no bench's helper.
pub fn spawn(command: &mut Command) -> Result<Child> {
    let name = command.as_std().get_program().display().to_string();
    command
        .process_group(0)
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("cannot start `{name}`; is it installed?"))
}

/// Runs a program to its end and returns what it printed.
pub async fn output(command: &mut Command, input: &[u8]) -> Result<String> {
    let mut child = spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    if let Some(mut stdin) = child.stdin.take() {
        // A program that won't read says why in its own output.
        _ = stdin.write_all(input).await;
    }
    let output = child.wait_with_output().await?;
    if !output.status.success() {
        let command = command.as_std();
        let verb = command.get_args().next().unwrap_or_default();
        bail!(
            "`{} {}` failed ({}){}",
            command.get_program().display(),
            verb.display(),
            output.status,
            Tail::of(&output.stderr)
        );
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
