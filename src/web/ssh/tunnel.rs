//! A channel to a port on the bench's loopback: `ssh -L` and `-W`.

use anyhow::{Context, Result, ensure};
use benchyard_agent::frame::CHUNK;
use russh::server::{ChannelOpenHandle, Msg};
use russh::{Channel, ChannelMsg, ChannelOpenFailure};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::oneshot;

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
    let (input_ended, no_more_input) = oneshot::channel::<()>();
    // Reads on after the input's end, to see the client close the channel.
    let inward = async {
        let mut open = Some(input_ended);
        while let Some(message) = from_client.wait().await {
            match message {
                ChannelMsg::Data { data } if open.is_some() => {
                    // A bench that has stopped reading may still have sent something.
                    let written = to_bench.write_all(&data).await;
                    open.take_if(|_| written.is_err());
                }
                ChannelMsg::Eof => {
                    _ = to_bench.shutdown().await;
                    open = None;
                }
                _ => {}
            }
        }
    };
    let outward = async {
        let mut writer = std::pin::pin!(to_client.make_writer());
        // A reset is how many programs end a connection.
        _ = tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK, from_bench), &mut writer).await;
        to_client.eof().await?;
        _ = no_more_input.await;
        to_client.close().await
    };
    tokio::select! {
        () = inward => {}
        // This fails only once the client has left.
        _ = outward => {}
    }
}

async fn connect(guest: &Guest, host: &str, port: u32) -> Result<Stream> {
    ensure!(
        matches!(host, "localhost" | "127.0.0.1" | "::1"),
        "cannot forward to {host}: only the bench's own ports can be reached; name it `localhost`"
    );
    Ok(guest.connect(port.try_into().ok().with_context(|| format!("there is no port {port}"))?).await?)
}
