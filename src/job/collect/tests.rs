//! Collecting from an agent that lies.

use benchyard_agent::frame::{Kind, encode};
use benchyard_agent::protocol::{Entry, Request};
use serde_json::json;

use super::*;
use crate::guest::tests::{Answer, endless, entry, just, liar, ok};

/// What came of it, and the bytes that are then in and beside the run's folder.
async fn collect(paths: &[&str], read: impl Fn() -> Answer + Send + Sync + 'static) -> (Results, Vec<String>, u64) {
    collect_listed(paths.iter().map(|path| entry(path)).collect(), read).await
}

async fn collect_listed(
    entries: Vec<Entry>,
    read: impl Fn() -> Answer + Send + Sync + 'static,
) -> (Results, Vec<String>, u64) {
    let listing = ok(entries);
    let guest = liar(move |request| match request {
        Request::List { globs, .. } if globs == ["**"] => just([listing.clone()]),
        Request::List { .. } => just([ok([(); 0])]),
        _ => read(),
    })
    .await;
    let order = json!({ "command": [], "owns_lease": true, "upload": false, "results": ["**"], "artifacts": [],
        "timeout": "1m", "heartbeat": false, "cell": {}, "like": [] });
    let (order, dir) = (serde_json::from_value::<Order>(order).unwrap(), tempfile::tempdir().unwrap());
    let mut collector = Collector::new(dir.path().join("run/files"), ByteSize(4 << 20), Vec::new());
    collector.collect(&guest, None, &order.results, &order.artifacts, &Stamps::new()).await.unwrap();
    let (results, notes) = collector.finish(&order);
    let all =
        ignore::WalkBuilder::new(&dir).standard_filters(false).build().map(|found| found.unwrap().metadata().unwrap());
    (results, notes, all.filter(|found| found.is_file()).map(|file| file.len()).sum())
}

fn file(text: &str) -> Answer {
    let pieces: Vec<_> = text.as_bytes().chunks(60_000).map(|piece| encode(Kind::Data, piece)).collect();
    Box::new([ok(())].into_iter().chain(pieces).chain([encode(Kind::End, b"")]))
}

#[tokio::test]
async fn no_path_leaves_the_runs_folder() {
    let (results, notes, stored) = collect(&["../a", "a/../../b", "../../c", ".", "a\0"], || file("1..1\nok")).await;
    let refusals: Vec<_> = results.problem.into_iter().chain(notes).collect();
    assert_eq!(
        (refusals.iter().filter(|why| why.contains("leaves the working folder")).count(), stored),
        (5, 0),
        "{refusals:?}"
    );
}

#[tokio::test]
async fn a_size_is_only_the_guests_word() {
    let (results, _, stored) = collect(&["a", "b"], || endless(encode(Kind::Data, &[0; 60_000]))).await;
    assert!(results.problem.unwrap().contains("limit of 4MiB") && stored == 0);
}

#[tokio::test]
async fn files_that_are_too_large_together_leave_those_that_fit() {
    let text = format!("1..1\nok\n#{}", "a".repeat(3 << 20));
    let size = text.len() as u64;
    let entries = ["a", "b", "c"].map(|path| Entry { size, ..entry(path) });
    let (results, _, stored) = collect_listed(entries.into(), move || file(&text)).await;
    assert_eq!((results.report.tests.len(), stored), (1, size));
    assert!(results.problem.unwrap().starts_with("b was not collected"));
}

#[tokio::test]
async fn a_file_counts_once_however_often_it_is_listed() {
    let (results, ..) = collect(&["a"; 100], || file("1..1\nok")).await;
    assert_eq!((results.report.tests.len(), results.problem), (1, None));
}

#[tokio::test]
async fn attachments_without_number_are_cut() {
    let test = format!(
        "<testcase><system-out>{}</system-out></testcase>",
        (0..250).map(|name| format!("[[ATTACHMENT|{name}]]\n")).collect::<String>()
    );
    let (results, notes, _) =
        collect(&["a"], move || file(&format!("<testsuite>{}</testsuite>", test.repeat(201)))).await;
    assert!(
        results.report.tests.len() == 201
            && notes[0].contains("over 50000 attachments")
            && notes.len() <= MAX_NOTES + 1,
        "{notes:?}"
    );
}

#[tokio::test]
async fn an_attachment_overwrites_no_artifact() {
    let guest = liar(|request| match request {
        Request::List { globs, .. } => just([ok(globs.iter().map(|path| entry(path)).collect::<Vec<_>>())]),
        Request::Read { path, .. } if path.ends_with("r.xml") => {
            file("<testsuite><testcase><system-out>[[ATTACHMENT|x]]</system-out></testcase></testsuite>")
        }
        Request::Read { path, .. } => file(&path),
        _ => unreachable!(),
    })
    .await;
    let dir = tempfile::tempdir().unwrap();
    let mut collector = Collector::new(dir.path().into(), ByteSize(4 << 20), Vec::new());
    collector.collect(&guest, None, &["r.xml".into()], &["attachments/x".into()], &Stamps::new()).await.unwrap();
    let read = |path: &str| std::fs::read_to_string(dir.path().join(path)).unwrap();
    assert_eq!(read("attachments/x"), "/work/attachments/x");
    assert_eq!(read(&collector.report.tests[0].attachments[0]), "/work/x");
}
