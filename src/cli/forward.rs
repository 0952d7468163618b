//! `forward`.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use benchyard_agent::frame::CHUNK;
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::{ReaderStream, StreamReader};

use super::client::Client;
use super::screen::{print, say, word};
use crate::store::LeaseState;
use crate::web::LOCAL_HOST;
use crate::web::leases::LeaseView;

#[derive(clap::Args)]
pub struct Forward {
    /// A leased bench's id or name
    bench: String,
    /// The bench's port, or LOCAL:REMOTE; a local port of 0 takes any that is free
    #[arg(required = true, value_name = "[LOCAL:]REMOTE", value_parser = ports)]
    ports: Vec<(u16, u16)>,
}

fn ports(text: &str) -> Result<(u16, u16), std::num::ParseIntError> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    Ok((local.parse()?, remote.parse()?))
}

impl Forward {
    /// Runs until it is interrupted or the lease ends.
    pub async fn execute(self, client: &Client) -> Result<()> {
        let mut lease: LeaseView = client.get(&["leases", &self.bench]).await?;
        for (local, remote) in self.ports.into_iter().filter(|_| lease.state == LeaseState::Active) {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await;
            let listener = listener
                .with_context(|| format!("cannot listen on port {local} here; name another, as in 0:{remote}"))?;
            print(format_args!("{} -> {}:{remote}", listener.local_addr()?, self.bench))?;
            tokio::spawn(accept(client.clone(), self.bench.clone(), listener, remote));
        }
        while lease.state == LeaseState::Active {
            tokio::time::sleep(Duration::from_secs(2)).await;
            lease = client.get(&["leases", &lease.id.to_string()]).await?;
        }
        anyhow::bail!("lease {} is {}", lease.id, word(lease.state))
    }
}

pub async fn accept(client: Client, bench: String, listener: TcpListener, remote: u16) {
    loop {
        let local = match listener.accept().await {
            Ok((local, _)) => local,
            Err(error) => {
                say(format_args!("cannot take a connection for port {remote}: {error}"));
                // Out of descriptors, it would fail again at once.
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        let (client, bench) = (client.clone(), bench.clone());
        tokio::spawn(async move {
            if let Err(error) = join(&client, &bench, remote, local).await {
                say(format_args!("{error:#}"));
            }
        });
    }
}

async fn join(client: &Client, bench: &str, remote: u16, mut local: TcpStream) -> Result<()> {
    let mut tunnel = client.upgrade(&["benches", bench, "ports", &remote.to_string()], "tcp").await?;
    local.set_nodelay(true)?;
    let (from, to) = local.split();
    let mut screen = Screen::default();
    let screened = ReaderStream::with_capacity(from, CHUNK).map(|piece| screen.pass(piece?));
    // A reset is how many programs end a connection.
    _ = tokio::io::copy_bidirectional(&mut tokio::io::join(StreamReader::new(screened), to), &mut tunnel).await;
    Ok(())
}

/// A bench's page could send the browser to our pages' host name at the forwarded port, and would get
/// the session's cookie. So a connection ends if its second line, where browsers put it, names that host.
#[derive(Default)]
struct Screen {
    lines: u8,
    second: Vec<u8>,
}

impl Screen {
    fn pass(&mut self, piece: Bytes) -> io::Result<Bytes> {
        let forbidden = format!("Host: {LOCAL_HOST}");
        for &byte in &piece {
            match self.lines {
                0 => self.lines += u8::from(byte == b'\n'),
                1 if self.second.len() < forbidden.len() => self.second.push(byte),
                _ => break,
            }
        }
        if self.second == forbidden.as_bytes() { Err(io::ErrorKind::PermissionDenied.into()) } else { Ok(piece) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_for_our_pages_host_is_stopped_before_its_cookies() {
        for (host, passes) in [("benchyard.localhost", false), ("localhost", true)] {
            let request = format!("GET /a HTTP/1.1\r\nHost: {host}:8080\r\nCookie: secret\r\n\r\n");
            for size in 1..=request.len() {
                let (mut screen, pieces) = (Screen::default(), request.as_bytes().chunks(size));
                let passed: Vec<_> =
                    pieces.map_while(|piece| screen.pass(piece.to_vec().into()).ok()).flatten().collect();
                assert_eq!(
                    (passed == request.as_bytes(), passed.windows(6).any(|part| part == b"Cookie")),
                    (passes, passes)
                );
            }
        }
    }
}
