//! A channel that runs a command, a shell or SFTP. Its process lasts only as long as the channel.
//!
//! Neither side is read faster than the other takes it, so a transfer holds one SSH window here
//! and one spool on the bench.

use anyhow::{Context, Result, bail, ensure};
use benchyard_agent::frame::Kind;
use benchyard_agent::protocol::{Io, Spec, Window};
use futures_util::FutureExt;
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, Sig};

use crate::guest::{self, Attachment, Event, Guest};
use crate::ids::ProcessId;
use crate::job::check_command;

pub const SFTP: &str = "sftp";
/// SSH's number for the stream.
const STDERR: u32 = 1;
/// What ssh exits with when it is not the command that failed.
const FAILED: u8 = 255;
const MAX_ENV_BYTES: usize = 256 << 10;
/// Each piece of input costs a round trip to the agent, so what has arrived goes together.
const INPUT_BATCH: usize = 1 << 20;

pub async fn serve(channel: Channel<Msg>, guest: Guest, user: String) {
    let (mut from, to) = channel.split();
    let run = async {
        let (id, spec) = (ProcessId::random().to_string(), read_spec(&mut from, user).await?);
        let process = guest.hold(&id, spec).await?;
        tokio::select! {
            status = pass_output(process, &to) => status,
            Err(error) = pass_input(from, &guest, &id) => Err(error),
        }
    };
    let outcome = run.await;
    let finish = async {
        let status = match outcome {
            Ok(status) => status,
            // The connection says why it ends.
            Err(_) if guest.is_closed() => return Ok(()),
            Err(error) => to.extended_data_bytes(STDERR, format!("benchyard: {error:#}\n")).await.map(|()| FAILED)?,
        };
        to.exit_status(status.into()).await?;
        to.eof().await?;
        to.close().await
    };
    // This fails only once the client has left.
    _ = finish.await;
}

/// Takes requests up to the one that starts something.
async fn read_spec(from: &mut ChannelReadHalf, user: String) -> Result<Spec> {
    let mut spec = Spec { user: Some(user).filter(|user| user != "root"), io: Io::Pipes, ..Spec::default() };
    let mut env_bytes = 0;
    // Only the bench knows the account's shell.
    let through_shell =
        |arguments: &str| vec!["/bin/sh".into(), "-c".into(), format!("exec \"${{SHELL:-sh}}\" {arguments}")];
    spec.argv = loop {
        match from.wait().await.context("the client has left")? {
            ChannelMsg::SetEnv { variable_name, variable_value, .. } => {
                env_bytes += variable_name.len() + variable_value.len();
                ensure!(env_bytes <= MAX_ENV_BYTES, "the variables are over {MAX_ENV_BYTES} bytes; send fewer");
                spec.env.insert(variable_name, variable_value);
            }
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                spec.io = Io::Terminal(window(row_height, col_width));
                spec.env.extend((!term.is_empty()).then(|| ("TERM".into(), term)));
            }
            ChannelMsg::WindowChange { col_width, row_height, .. } if matches!(spec.io, Io::Terminal(_)) => {
                spec.io = Io::Terminal(window(row_height, col_width));
            }
            ChannelMsg::RequestShell { .. } => break through_shell("-l"),
            ChannelMsg::Exec { command, .. } => {
                let command =
                    String::from_utf8(command).ok().context("the command is not UTF-8; put it in a script")?;
                break [through_shell("-c \"$1\""), vec!["sh".into(), command]].concat();
            }
            ChannelMsg::RequestSubsystem { name, .. } if name == SFTP => {
                spec.io = Io::Pipes;
                // The agent itself, wherever its provider has put it.
                break vec!["/proc/self/exe".into(), SFTP.into()];
            }
            ChannelMsg::Data { .. } | ChannelMsg::Eof => bail!("input came before the command; send the command first"),
            _ => {}
        }
    };
    check_command(&spec.argv, &spec.env)?;
    Ok(spec)
}

fn window(rows: u32, columns: u32) -> Window {
    let fit = |size: u32| size.try_into().unwrap_or(u16::MAX);
    Window { rows: fit(rows), columns: fit(columns) }
}

/// Returns the exit status.
async fn pass_output(mut process: Attachment, to: &ChannelWriteHalf<Msg>) -> Result<u8> {
    loop {
        match process.next().await? {
            Event::Output(frame) if frame.kind == Kind::Stdout => to.data_bytes(frame.payload).await?,
            Event::Output(frame) => to.extended_data_bytes(STDERR, frame.payload).await?,
            Event::Exit(exit) => return Ok(exit.status),
        }
        process.acknowledge(process.offset()).await?;
    }
}

/// Input, sizes and signals, in the order in which they came.
async fn pass_input(mut from: ChannelReadHalf, guest: &Guest, id: &str) -> Result<()> {
    let (mut batch, mut offset) = (Vec::new(), 0);
    while let Some(first) = from.wait().await {
        let mut next = Some(first);
        while let Some(ChannelMsg::Data { data }) = &next {
            batch.extend_from_slice(data);
            next = if batch.len() < INPUT_BATCH { from.wait().now_or_never().flatten() } else { None };
        }
        let end = matches!(next, Some(ChannelMsg::Eof));
        if end || !batch.is_empty() {
            unless_refused(guest.input(id, offset, end, &batch[..]).await)?;
            offset += batch.len() as u64;
            batch.clear();
        }
        unless_refused(match next {
            Some(ChannelMsg::WindowChange { col_width, row_height, .. }) => {
                guest.resize(id, window(row_height, col_width)).await
            }
            Some(ChannelMsg::Signal { signal: Sig::Custom(name) }) => guest.signal(id, &name).await,
            // The library names its variants as SSH does, and shows the name in no other way.
            Some(ChannelMsg::Signal { signal }) => guest.signal(id, &format!("{signal:?}")).await,
            _ => Ok(()),
        })?;
    }
    Ok(())
}

/// A process that has ended refuses everything, but its output is still due.
fn unless_refused(outcome: guest::Result<()>) -> guest::Result<()> {
    match outcome {
        Err(guest::Error::Refused(_)) => Ok(()),
        other => other,
    }
}
