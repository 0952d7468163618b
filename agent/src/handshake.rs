//! Finds the start of a connection on a serial channel, which may hold the rest of an earlier one.
//!
//! The server repeats `Hello` until the agent answers it, then sends `Start`. Marks are found by
//! scanning, and a nonce ties them to this connection.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::protocol::VERSION;

/// Its first byte is no yamux version, so a mark also ends a connection that is still believed open.
const MAGIC: &[u8; 10] = b"\xffbenchyard";
const REPEAT: Duration = Duration::from_millis(250);
const PAD_AFTER: u32 = 8;
/// More than one yamux frame, to complete the one that an earlier connection left unfinished.
const PADDING: usize = 66 << 10;

const HELLO: u8 = 1;
const WELCOME: u8 = 2;
const START: u8 = 3;
const OUTRANKED: u8 = 4;
const RESTARTED: u8 = 5;

struct Mark {
    kind: u8,
    nonce: u64,
    value: u64,
}

async fn write(to: &mut (impl AsyncWrite + Unpin), kind: u8, nonce: u64, value: u64) -> io::Result<()> {
    to.write_all(&[&MAGIC[..], &[kind], &nonce.to_be_bytes(), &value.to_be_bytes()].concat()).await?;
    to.flush().await
}

async fn scan(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Mark> {
    let mut matched = 0;
    while matched < MAGIC.len() {
        let byte = from.read_u8().await?;
        matched = if byte == MAGIC[matched] { matched + 1 } else { usize::from(byte == MAGIC[0]) };
    }
    Ok(Mark { kind: from.read_u8().await?, nonce: from.read_u64().await?, value: from.read_u64().await? })
}

/// The server's side. `epoch` is its claim on the provider; the agent refuses an older claim.
pub async fn greet(
    from: &mut (impl AsyncBufRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    nonce: u64,
    epoch: u64,
) -> io::Result<()> {
    let answer = async {
        loop {
            let mark = scan(from).await?;
            if mark.nonce == nonce {
                return io::Result::Ok(mark);
            }
        }
    };
    let mut answer = std::pin::pin!(answer);
    write(to, HELLO, nonce, epoch).await?;
    let mut repeats = 0;
    let answer = loop {
        if let Ok(answer) = tokio::time::timeout(REPEAT, &mut answer).await {
            break answer?;
        }
        repeats += 1;
        if repeats == PAD_AFTER {
            to.write_all(&vec![0xff; PADDING]).await?;
        }
        write(to, HELLO, nonce, epoch).await?;
    };
    match answer.kind {
        WELCOME if answer.value == u64::from(VERSION) => write(to, START, nonce, 0).await,
        WELCOME => Err(io::Error::other(format!("the agent speaks protocol {}, not {VERSION}", answer.value))),
        _ => Err(io::Error::other("a newer server has taken over this bench")),
    }
}

/// The agent's side. `epoch` is the newest claim that it has seen. Returns this server's.
pub async fn welcome(
    from: &mut (impl AsyncBufRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    epoch: &std::sync::atomic::AtomicU64,
) -> io::Result<u64> {
    let (mut answered, mut claim) = (None, 0);
    loop {
        let Mark { kind, nonce, value } = scan(from).await?;
        match kind {
            HELLO if epoch.fetch_max(value, std::sync::atomic::Ordering::Relaxed) > value => {
                write(to, OUTRANKED, nonce, 0).await?;
            }
            HELLO if answered != Some(nonce) => {
                write(to, WELCOME, nonce, VERSION.into()).await?;
                (answered, claim) = (Some(nonce), value);
            }
            START if answered == Some(nonce) => return Ok(claim),
            _ => {}
        }
    }
}

/// Ends the connection that the server may still hold to this port's previous agent.
pub(crate) async fn announce(to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    write(to, RESTARTED, 0, 0).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{BufReader, duplex};

    async fn meet(known: u64, offered: u64) -> io::Result<u8> {
        let (mut to_agent, from_server) = duplex(1024);
        let (mut to_server, from_agent) = duplex(1024);
        to_agent.write_all(b"old\xffbench\xff").await?;
        write(&mut to_server, WELCOME, 1, 1).await?;
        let agent = tokio::spawn(async move {
            let mut from = BufReader::new(from_server);
            welcome(&mut from, &mut to_server, &known.into()).await?;
            from.read_u8().await
        });
        greet(&mut BufReader::new(from_agent), &mut to_agent, 7, offered).await?;
        to_agent.write_u8(42).await?;
        agent.await?
    }

    #[tokio::test]
    async fn leftovers_of_an_earlier_connection_are_skipped() {
        assert_eq!(meet(1, 2).await.unwrap(), 42);
    }

    #[tokio::test]
    async fn an_older_epoch_is_refused() {
        assert!(meet(3, 2).await.unwrap_err().to_string().contains("newer server"));
    }

    #[test]
    fn fuzz_handshake() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let mut sample = b"old\xffbench".to_vec();
        for (kind, value) in [(HELLO, 1), (START, 0), (WELCOME, VERSION.into())] {
            runtime.block_on(write(&mut sample, kind, if kind == WELCOME { 8 } else { 7 }, value)).unwrap();
        }
        let holds = |bytes: &[u8], kind: u8| bytes.windows(11).any(|mark| mark[..10] == *MAGIC && mark[10] == kind);
        crate::fuzz::check(&[sample], |bytes| {
            let greeted = runtime.block_on(greet(&mut &*bytes, &mut Vec::new(), 8, 1)).is_ok();
            let welcomed = runtime.block_on(welcome(&mut &*bytes, &mut Vec::new(), &1.into())).is_ok();
            assert!((!greeted || holds(bytes, WELCOME)) && (!welcomed || holds(bytes, START)));
            greeted && welcomed
        });
    }
}
