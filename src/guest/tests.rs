//! Agents that flood, lie or fall silent.

use benchyard_agent::frame::{Kind, encode};
use benchyard_agent::protocol::{MAX_BODY, MAX_LISTED, Spec, VERSION};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::*;

/// What an agent sends in answer to a request, after which it neither reads nor hangs up.
pub type Answer = Box<dyn Iterator<Item = Bytes> + Send>;

pub fn ok(value: impl serde::Serialize) -> Bytes {
    encode(Kind::Message, &serde_json::to_vec(&Reply::Ok(value)).unwrap())
}

pub fn just<const N: usize>(frames: [Bytes; N]) -> Answer {
    Box::new(frames.into_iter())
}

/// Agrees, and then sends this frame for ever.
pub fn endless(frame: Bytes) -> Answer {
    Box::new([ok(())].into_iter().chain(std::iter::repeat(frame)))
}

pub fn entry(path: &str) -> Entry {
    Entry { path: path.into(), globs: vec![0], size: 1, stamp: String::new(), leads_out: false }
}

fn channel() -> (Channel, DuplexStream) {
    let (ours, theirs) = tokio::io::duplex(frame::CHUNK);
    let (from, to) = tokio::io::split(ours);
    (Channel { from: Box::new(from), to: Box::new(to) }, theirs)
}

/// A guest, and the agent's end of the connection just after the handshake.
async fn greeted() -> (Guest, DuplexStream) {
    let (channel, mut wire) = channel();
    let welcome = async {
        const KIND: usize = 10;
        let mut mark = [0; 27];
        wire.read_exact(&mut mark).await.unwrap();
        wire.write_all(&[&mark[..KIND], &[2], &mark[11..19], &u64::from(VERSION).to_be_bytes()].concat())
            .await
            .unwrap();
        while mark[KIND] != 3 {
            wire.read_exact(&mut mark).await.unwrap();
        }
    };
    let (guest, ()) = tokio::join!(Guest::greet(channel, 0), welcome);
    (guest.unwrap(), wire)
}

pub async fn liar(answer: impl Fn(Request) -> Answer + Send + Sync + 'static) -> Guest {
    let ((guest, wire), answer) = (greeted().await, Arc::new(answer));
    let mut connection = yamux::Connection::new(wire.compat(), mux_config(), yamux::Mode::Server);
    tokio::spawn(async move {
        while let Some(Ok(stream)) = std::future::poll_fn(|cx| connection.poll_next_inbound(cx)).await {
            let (mut stream, answer) = (stream.compat(), answer.clone());
            tokio::spawn(async move {
                let request = frame::receive(&mut stream).await?;
                for bytes in answer(request) {
                    stream.write_all(&bytes).await?;
                    tokio::task::coop::consume_budget().await;
                }
                std::future::pending::<io::Result<()>>().await
            });
        }
    });
    guest
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.err().expect("it was believed").to_string();
    assert!(error.contains(cause) && error.len() < 10_000 && !error.contains('\x1b'), "{error:.300}");
}

fn announced(kind: Kind, length: usize) -> Bytes {
    [&[kind as u8][..], &(length as u32).to_be_bytes()].concat().into()
}

#[tokio::test]
async fn huge_frames_are_refused_unread() {
    let guest = liar(|request| match request {
        Request::Facts => just([announced(Kind::Message, MAX_REPLY + 1)]),
        Request::List { .. } => just([announced(Kind::Message, frame::MAX_PAYLOAD + 1)]),
        Request::Read { .. } => just([ok(()), announced(Kind::Data, frame::MAX_PIECE + 1)]),
        _ => just([ok(()), announced(Kind::Stdout, frame::MAX_PIECE + 1)]),
    })
    .await;
    assert_fails(guest.facts().await, "over the limit");
    assert_fails(guest.list("/", &["*".into()]).await, "over the limit");
    assert_fails(guest.read_text("/a").await, "over the limit");
    assert_fails(guest.execute(Spec::default(), |_| {}).await, "over the limit");
}

#[tokio::test]
async fn endless_and_odd_answers_end_in_short_errors() {
    let guest = liar(|request| match request {
        Request::Read { .. } => endless(encode(Kind::Data, &[0; 60_000])),
        Request::Facts => just([encode(Kind::Message, &[&br#"{"Ok":{"a":"#[..], &[b'['; 500_000]].concat())]),
        Request::Ping => {
            just([encode(Kind::Message, json!({ "Err": "\x1b[2J".repeat(50_000) }).to_string().as_bytes())])
        }
        Request::Sync => just([ok("a".repeat(500_000))]),
        _ => endless(encode(Kind::Data, b"a")),
    })
    .await;
    assert_fails(guest.read_text("/a").await, "is over");
    assert_fails(guest.facts().await, "broke the protocol");
    assert_fails(guest.ping().await, "[2J");
    assert_fails(guest.sync().await, "broke the protocol");
    assert_fails(guest.execute(Spec::default(), |_| {}).await, "a Data frame");
}

#[tokio::test]
async fn a_listing_is_bounded_and_names_each_file_once() {
    let list = async |entries: Vec<Entry>| {
        let answer = ok(entries);
        liar(move |_| just([answer.clone()])).await.list("/", &["**".into()]).await
    };
    assert_fails(list(vec![entry("a"); MAX_LISTED + 1]).await, "over 50000 files");
    assert_fails(list(vec![Entry { globs: vec![1], ..entry("a") }]).await, "malformed");
    assert_fails(list(vec![Entry { stamp: "a".repeat(1000), ..entry("a") }]).await, "malformed");
    assert_fails(list(vec![entry(&"a/".repeat(1000))]).await, "64 levels");
    let scattered = (0..2000).map(|top| entry(&format!("{top}{}", "/a".repeat(60))));
    assert_fails(list(scattered.collect()).await, "over 100000 folders");
    assert_eq!(list(["a/b", "a/b", "./a//b", "a/./b"].map(entry).into()).await.unwrap(), [entry("a/b")]);
}

#[tokio::test]
async fn an_agent_that_only_answers_pings_holds_nobody_for_ever() {
    let guest = liar(|request| match request {
        Request::Ping => just([ok(())]),
        Request::Read { .. } => endless(encode(Kind::Data, b"")),
        _ => just([]),
    })
    .await;
    let hasty = Guest { patience: Duration::from_millis(50), ..guest.clone() };
    assert_fails(hasty.facts().await, "did not answer");
    assert_fails(hasty.connect(1).await, "did not answer");
    assert_fails(hasty.read_text("/a").await, "did not answer");
    assert_fails(hasty.put_file("/a", &vec![0; 4 << 20], Access::default()).await, "did not answer");
    guest.ping().await.unwrap();
}

#[tokio::test]
async fn an_agent_that_never_reads_holds_nobody_for_ever() {
    let (guest, _wire) = greeted().await;
    let guest = Guest { patience: Duration::from_millis(50), ..guest };
    let path = "a".repeat(1 << 20);
    assert_fails(guest.exists(&path).await, "did not answer");
    let (waiting, ()) = tokio::join!(guest.unpack("/", None, tokio::io::repeat(0)), async { guest.close() });
    assert_fails(waiting, "was lost");
}

#[tokio::test]
async fn a_stream_of_its_own_or_nonsense_ends_the_connection() {
    let opens = [0, 1, 0, 1, 0, 0, 0, 2, 0, 0, 0, 0];
    let four_gibibytes = [0, 0, 0, 0, 0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff];
    for header in [opens, four_gibibytes, [7; 12]] {
        let (guest, mut wire) = greeted().await;
        wire.write_all(&header).await.unwrap();
        guest.closed().await;
        assert_fails(guest.ping().await, "was lost");
    }
}

/// The test has one thread, which a flood could keep to itself.
#[tokio::test]
async fn a_flood_leaves_time_for_other_benches() {
    let (flooded, mut wire) = greeted().await;
    // Zeros are valid frames for no stream.
    tokio::spawn(async move { tokio::io::copy(&mut tokio::io::repeat(0), &mut wire).await });
    let (unmet, mut wire) = channel();
    tokio::spawn(async move { tokio::io::copy(&mut tokio::io::repeat(0xff), &mut wire).await });
    tokio::spawn(Guest::greet(unmet, 0));
    liar(|_| just([ok(())])).await.ping().await.unwrap();
    assert!(!flooded.is_closed());
}

#[tokio::test]
async fn the_real_agent_holds_no_endless_body() {
    let (channel, wire) = channel();
    let (from, to) = tokio::io::split(wire);
    tokio::spawn(Arc::new(benchyard_agent::Agent::default()).serve(from, to));
    let guest = Guest::greet(channel, 0).await.unwrap();
    assert_fails(
        guest.input("none", 0, false, tokio::io::repeat(0).take(2 * MAX_BODY as u64)).await,
        "limit of 64 MiB",
    );
    guest.ping().await.unwrap();
}

#[tokio::test]
async fn the_real_agent_drops_a_server_once_a_later_one_has_come() {
    let agent = Arc::new(benchyard_agent::Agent::default());
    let connect = async |epoch| {
        let (channel, far) = channel();
        let (from, to) = tokio::io::split(far);
        tokio::spawn(agent.clone().serve(from, to));
        let guest = Guest::greet(channel, epoch).await.unwrap();
        guest.ping().await.map(|()| guest).unwrap()
    };
    let (former, _same) = (connect(1).await, connect(1).await);
    former.ping().await.unwrap();
    let _later = connect(2).await;
    assert!(matches!(former.ping().await, Err(Error::Lost)));
}

#[test]
fn fuzz_connections() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let on_first_stream = |flags: u8, bytes: &[u8]| {
        [&[0, 0, 0, flags, 0, 0, 0, 1][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
    };
    let (ping, credit) = ([0, 2, 0, 1, 0, 0, 0, 0, 0, 0, 0, 9], [0, 1, 0, 0, 0, 0, 0, 1, 0, 0, 1, 0]);
    let listing = ok([entry("a/b")]);
    let sample = [&ping[..], &on_first_stream(2, &listing[..3]), &credit, &on_first_stream(4, &listing[3..])].concat();
    crate::fuzz::check(&[sample], |bytes| {
        runtime.block_on(async {
            let ((guest, mut wire), globs) = (greeted().await, ["*".into()]);
            let answer = async {
                // The request follows the connection's first ping.
                wire.read_exact(&mut [0; 24]).await?;
                wire.write_all(bytes).await?;
                wire.shutdown().await
            };
            let (listed, _) = tokio::join!(guest.list("/", &globs), answer);
            // A task that has panicked would never say so.
            tokio::time::timeout(Duration::from_secs(30), guest.closed()).await.unwrap();
            listed.is_ok()
        })
    });
}
