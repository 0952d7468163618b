use std::fs;

use benchyard_agent::frame::{Kind, encode};
use futures_util::{FutureExt, TryStreamExt};

use crate::ids::{InstallationId, RunId};
use crate::job::RunFolders;
use crate::storage::Storage;
use crate::store::{Blob, Run};
use crate::term::Term;

/// Servers that share a folder as their storage.
struct Servers(tempfile::TempDir, InstallationId);

impl Servers {
    fn new() -> Servers {
        Servers(tempfile::tempdir().unwrap(), InstallationId::random())
    }

    /// Without an epoch, it has no `storage`.
    fn start(&self, data: &str, epoch: Option<u64>, unfinished: &[Run]) -> RunFolders {
        let settings = serde_json::from_value(serde_json::json!({ "url": self.0.path().join("shared") })).unwrap();
        let open = |epoch| Storage::open(&settings, self.1, Term::new(epoch, std::time::Duration::MAX)).unwrap();
        RunFolders::open(&self.0.path().join(data), epoch.map(open), unfinished).unwrap()
    }

    /// The log as a server with an empty data folder has it.
    async fn log(&self, id: RunId) -> Vec<u8> {
        fs::read(self.start("reader", Some(0), &[]).readable_log(id, false).await.unwrap().path).unwrap()
    }
}

async fn write(server: &RunFolders, id: RunId, text: &str) {
    server.open_log(id, 0).await.unwrap().append(Kind::Stdout, text.as_bytes()).unwrap();
}

async fn ship(server: &RunFolders, id: RunId, text: &str) {
    write(server, id, text).await;
    server.ship_log(id).await.unwrap();
}

fn frames(texts: &[&str]) -> Vec<u8> {
    texts.iter().flat_map(|text| encode(Kind::Stdout, text.as_bytes())).collect()
}

async fn publish(server: &RunFolders, id: RunId, files: &[(&str, &[u8])]) {
    let folder = server.begin_files(id).unwrap();
    for (name, content) in files {
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), content).unwrap();
    }
    server.publish_files(id).await.unwrap();
}

async fn file(server: &RunFolders, id: RunId, name: &str) -> Vec<u8> {
    server.file(id, name).await.unwrap().try_collect::<Vec<_>>().await.unwrap().concat()
}

#[tokio::test]
async fn what_a_deposed_server_writes_late_changes_nothing() {
    let (servers, id) = (Servers::new(), RunId::random());
    let old = servers.start("a", Some(9), &[]);
    ship(&old, id, "first").await;
    write(&old, id, "far longer than what replaces it").await;
    assert_eq!(old.open_log(id, 0).await.unwrap().safe().await.unwrap(), frames(&["first"]).len() as u64);

    let new = servers.start("b", Some(16), &[]);
    ship(&new, id, "second").await;
    publish(&new, id, &[("f", b"new")]).await;
    old.ship_log(id).await.unwrap();
    ship(&old, id, "later still").await;
    publish(&old, id, &[("f", b"old")]).await;
    assert_eq!(servers.log(id).await, frames(&["first", "second"]));
    assert_eq!(file(&new, id, "f").await, b"new");

    // It leads again, with its own log still on its disk, and a restored database's lower epoch.
    ship(&servers.start("a", Some(1), &[]), id, "third").await;
    assert_eq!(servers.log(id).await, frames(&["first", "second", "third"]));
}

#[tokio::test]
async fn a_server_whose_term_has_lapsed_neither_writes_nor_removes() {
    let (servers, id) = (Servers::new(), RunId::random());
    let server = servers.start("a", Some(1), &[]);
    ship(&server, id, "kept").await;
    let storage = &server.stored.as_ref().unwrap().storage;
    let keys = storage.list(&format!("logs/{id}")).await.unwrap().into_iter().map(|object| object.key).collect();
    storage.term.last_until(Default::default());
    // Outside a runtime, a folder's operations are done at the first poll.
    let tried = || [storage.put("x/y", &b"z"[..], 1).now_or_never(), storage.remove(keys).now_or_never()];
    assert!(std::thread::scope(|scope| scope.spawn(tried).join().unwrap()).iter().all(Option::is_none));
    assert_eq!(servers.log(id).await, frames(&["kept"]));
}

#[tokio::test]
async fn many_small_segments_become_one() {
    let (servers, id) = (Servers::new(), RunId::random());
    let (server, lines) = (servers.start("a", Some(1), &[]), ["a", "bc", "def"].repeat(7));
    for line in &lines {
        ship(&server, id, line).await;
    }
    server.put_packages(id, 0, "list").await.unwrap();
    assert_eq!(servers.log(id).await, frames(&lines));
    server.pin(id).unwrap().log.join().await.unwrap();
    assert_eq!(server.stored.as_ref().unwrap().storage.list(&format!("logs/{id}")).await.unwrap().len(), 2);
    assert_eq!(servers.log(id).await, frames(&lines));
    assert_eq!(server.packages(id, 0).await.unwrap().unwrap(), "list");
}

#[tokio::test]
async fn any_name_and_any_size_come_back() {
    let (servers, id) = (Servers::new(), RunId::random());
    let (long, large) = (vec!["é".repeat(120); 8].join("/"), b"0123456".repeat(1_300_000));
    let files: [(&str, &[u8]); 5] =
        [("%2F ?*\\\"\n\x01", b"odd"), ("a#1", b""), ("a.b/...", &large), ("z", b"last"), (&long, b"long")];
    publish(&servers.start("a", Some(1), &[]), id, &files).await;
    let other = servers.start("b", Some(2), &[]);
    let listed = other.list(id).await.unwrap();
    assert!(
        listed.iter().map(|file| (&*file.path, file.size)).eq(files.map(|(name, bytes)| (name, bytes.len() as u64)))
    );
    let all = other.readable_files(id).await.unwrap();
    for (name, content) in files {
        assert!(file(&other, id, name).await == content && fs::read(all.path.join(name)).unwrap() == content, "{name}");
    }
    assert!(other.file(id, "a.b").await.is_err());
    other.clear_files(id).await.unwrap();
    assert!(other.list(id).await.unwrap().is_empty());
}

#[tokio::test]
async fn runs_from_before_the_storage_stay_readable_and_move_there() {
    let (servers, done, running) = (Servers::new(), RunId::random(), [Run::new(0, String::new())]);
    let (before, id) = (servers.start("a", None, &[]), running[0].id);
    write(&before, done, "done").await;
    before.put_packages(done, 1, "list").await.unwrap();
    publish(&before, done, &[("f", b"file")]).await;
    before
        .put_spec(id, &benchyard_agent::protocol::Spec { mask: vec!["word".into()], ..Default::default() })
        .await
        .unwrap();
    // As a crash leaves it.
    write(&before, id, "begun").await;
    fs::write(before.log(id), &frames(&["begun", "half written"])[..20]).unwrap();

    let after = servers.start("a", Some(0), &running);
    after.take_up(id).await.unwrap();
    ship(&after, id, "on").await;
    let move_in = || after.stored.as_ref().unwrap().move_in(&after, done, &[Blob::Log, Blob::Files]);
    let reading = after.readable_log(done, false).await.unwrap();
    move_in().await.unwrap();
    assert_eq!((fs::read(&reading.path).unwrap(), file(&after, done, "f").await), (frames(&["done"]), b"file".into()));
    drop(reading);
    move_in().await.unwrap();
    assert!(!after.runs.join(done.to_string()).exists());

    let other = servers.start("b", Some(1), &running);
    other.take_up(id).await.unwrap();
    assert!(other.spec(id).unwrap().is_some() && other.mask(id).unwrap() == ["word"]);
    assert_eq!([servers.log(done).await, servers.log(id).await], [frames(&["done"]), frames(&["begun", "on"])]);
    assert_eq!(file(&other, done, "f").await, b"file");
    assert_eq!(other.packages(done, 1).await.unwrap().unwrap(), "list");
}
