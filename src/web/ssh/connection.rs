//! One SSH connection. Each channel has a task, which ends with the connection. The handler only
//! answers requests: while it waits, so does every channel.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session};
use russh::{Channel, ChannelId, Disconnect, Error, Pty, SshId, cipher};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::{AbortHandle, JoinSet};

use super::{command, tunnel};
use crate::guest::Guest;
use crate::people::Permit;

/// How long a client gets to hear why its connection ends.
const FAREWELL: Duration = Duration::from_secs(2);
const CUT_OFF: &str = "the lease is over, or the bench stopped or rebooted; `benchyard leases` shows which";

pub async fn serve(
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    guest: Guest,
    permit: Permit,
) -> Result<(), Error> {
    let handler = Connection { guest: guest.clone(), user: String::new(), tasks: JoinSet::new(), commands: [].into() };
    let mut cut_off = pin!(async {
        tokio::select! {
            () = guest.closed() => CUT_OFF.to_owned(),
            why = permit.withdrawn() => why.to_string(),
        }
    });
    let (handle, session) = tokio::select! {
        started = russh::server::start_stream(config().into(), client, handler) => started?,
        _ = &mut cut_off => return Ok(()),
    };
    let mut session = pin!(session);
    let why = tokio::select! {
        ended = &mut session => return ended,
        why = cut_off => why,
    };
    let farewell = handle.disconnect(Disconnect::ByApplication, format!("benchyard: {why}"), String::new());
    // A client that doesn't listen is cut off all the same.
    _ = tokio::time::timeout(FAREWELL, async { tokio::join!(farewell, session) }).await;
    Ok(())
}

fn config() -> Config {
    let mut config = Config::default();
    config.server_id = SshId::Standard("SSH-2.0-Benchyard".into());
    // The API's connection has already shown who the server is, so the key need not last.
    config.keys = vec![Ed25519Keypair::from_seed(&crate::ids::random()).into()];
    config.preferred.cipher = (&[cipher::CHACHA20_POLY1305, cipher::AES_256_GCM, cipher::AES_128_GCM]).into();
    // Keeps proxies from cutting a quiet connection, and finds a client that has vanished.
    (config.keepalive_interval, config.keepalive_max) = (Some(Duration::from_secs(30)), 10);
    // Each may buffer one window of input.
    config.max_channels = 256;
    // Window adjustments queue up behind input that a command isn't reading yet, and a full queue
    // stalls the connection. This is room for gigabytes of output.
    config.channel_buffer_size = 1 << 16;
    config
}

struct Connection {
    guest: Guest,
    user: String,
    tasks: JoinSet<()>,
    commands: HashMap<ChannelId, AbortHandle>,
}

impl Connection {
    fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        while self.tasks.try_join_next().is_some() {}
        self.commands.retain(|_, task| !task.is_finished());
        self.tasks.spawn(task)
    }
}

impl Handler for Connection {
    type Error = Error;

    async fn auth_none(&mut self, user: &str) -> Result<Auth, Error> {
        self.user = user.into();
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        reply.accept().await;
        let id = channel.id();
        let task = self.spawn(command::serve(channel, self.guest.clone(), self.user.clone()));
        self.commands.insert(id, task);
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        self.spawn(tunnel::serve(channel, reply, self.guest.clone(), host.into(), port));
        Ok(())
    }

    // From here, because the task may be stuck on input that its command doesn't read.
    async fn channel_close(&mut self, channel: ChannelId, _: &mut Session) -> Result<(), Error> {
        self.commands.remove(&channel).inspect(|task| task.abort());
        Ok(())
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn env_request(&mut self, channel: ChannelId, _: &str, _: &str, session: &mut Session) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn shell_request(&mut self, channel: ChannelId, session: &mut Session) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn exec_request(&mut self, channel: ChannelId, _: &[u8], session: &mut Session) -> Result<(), Error> {
        session.channel_success(channel)
    }

    async fn subsystem_request(&mut self, channel: ChannelId, name: &str, session: &mut Session) -> Result<(), Error> {
        if name == command::SFTP { session.channel_success(channel) } else { session.channel_failure(channel) }
    }

    async fn x11_request(
        &mut self,
        channel: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_failure(channel)
    }
}
