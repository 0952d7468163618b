//! A channel to a port on the bench's loopback: `ssh -L` and `-W`.

use std::io;

use anyhow::{Context, Result, ensure};
use benchyard_agent::frame::CHUNK;
use russh::server::{ChannelOpenHandle, Msg};
use russh::{Channel, ChannelMsg, ChannelOpenFailure};
use tokio::io::{AsyncWriteExt, BufReader};

use crate::guest::{Guest, Stream};

pub async fn serve(channel: Channel<Msg>, reply: ChannelOpenHandle, guest: Guest, host: String, port: u32) {
    let inside = match connect(&guest, &host, port).await {
        Ok(inside) => inside,
        Err(error) => {
            let code = ChannelOpenFailure::ConnectFailed.code();
            return reply.reject(ChannelOpenFailure::Other { code, reason: format!("{error:#}") }).await;
        }
    };
    reply.accept().await;
    let ((mut from_client, to_client), (from_bench, mut to_bench)) = (channel.split(), tokio::io::split(inside));
    // Lasts until the client closes the channel, which it does once both directions have ended.
    let inward = async {
        while let Some(message) = from_client.wait().await {
            match message {
                ChannelMsg::Data { data } => to_bench.write_all(&data).await?,
                ChannelMsg::Eof => to_bench.shutdown().await?,
                _ => {}
            }
        }
        io::Result::Ok(())
    };
    let outward = async {
        let mut writer = std::pin::pin!(to_client.make_writer());
        // A reset is how many programs end a connection.
        _ = tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK, from_bench), &mut writer).await;
        _ = to_client.eof().await;
    };
    let (mut inward, mut outward) = (std::pin::pin!(inward), std::pin::pin!(outward));
    tokio::select! {
        ended = &mut inward => match ended {
            Ok(()) => return,
            // The bench has stopped reading, but what it sent before that is still due.
            Err(_) => outward.await,
        },
        () = &mut outward => drop(inward.await),
    }
    _ = to_client.close().await;
}

async fn connect(guest: &Guest, host: &str, port: u32) -> Result<Stream> {
    ensure!(
        matches!(host, "localhost" | "127.0.0.1" | "::1"),
        "cannot forward to {host}: only the bench's own ports can be reached; name it `localhost`"
    );
    Ok(guest.connect(port.try_into().ok().with_context(|| format!("there is no port {port}"))?).await?)
}
