//! Files in, cases out.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use super::folder::{CaseFile, files_in};
use super::*;

fn import(dir: &Path, overwrite: bool, bytes: &[u8]) -> anyhow::Result<Totals> {
    fs::write(dir.join("input"), bytes)?;
    let mut recording =
        Recording::open(&dir.join("cases"), overwrite, Vec::new(), Protos::default(), Redactor::default(), drop)?;
    recording.import(&[dir.join("input")])?;
    recording.save()
}

fn files(dir: &Path) -> Vec<CaseFile> {
    files_in(&dir.join("cases")).unwrap().iter().map(|path| CaseFile::read(path).unwrap()).collect()
}

fn entry(url: &str, answer: Value) -> Value {
    json!({
        "startedDateTime": "2026-01-02T03:04:05.678901+01:00",
        "request": { "method": "GET", "url": format!("https://shop.example.com{url}"), "headers": [{ "name": ":path", "value": url }] },
        "response": { "status": 200, "content": { "mimeType": "application/json", "text": answer.to_string() } },
    })
}

fn har(entries: impl IntoIterator<Item = Value>) -> Vec<u8> {
    format!("\u{feff}{:#}", json!({ "log": { "entries": Vec::from_iter(entries), "version": "1.2" } }))
        .replace('\n', "\r\n")
        .into()
}

fn gor(records: &[(&str, &[u8])]) -> Vec<u8> {
    let record = |(head, wire): &(&str, &[u8])| [format!("{head} 1700000000000000000 5\n").as_bytes(), wire].concat();
    records.iter().map(record).collect::<Vec<_>>().join("\n🐵🙈🙉\n".as_bytes())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

#[test]
fn the_cases_converge_and_keep_each_rare_shape() {
    let dir = tempfile::tempdir().unwrap();
    let exchange = |number: u64| {
        let word: String = format!("{:o}", number * 7919).bytes().map(|digit| char::from(digit + 49)).collect();
        let mut book =
            json!({ "id": number, "title": word, "price": number as f64 / 7.0, "shelf": { "row": number % 9 } });
        match number {
            901 => book["withdrawn"] = true.into(),
            903 => book["shelf"]["locked"] = true.into(),
            _ => {}
        }
        entry(&if number.is_multiple_of(2) { format!("/authors/{word}") } else { format!("/books/{number}") }, book)
    };
    let totals = import(dir.path(), false, &har((0..1000).map(exchange))).unwrap();
    let files = files(dir.path());
    assert_eq!(
        files.iter().map(|file| &*file.endpoint).collect::<Vec<_>>(),
        ["GET /authors/{name}", "GET /books/{id}"]
    );
    for file in &files {
        assert!(file.is_as_recorded() && file.cases.is_sorted_by_key(|case| std::cmp::Reverse(case.count)));
        assert_eq!(file.cases.iter().map(|case| case.count).sum::<u64>(), 500);
    }
    let text = serde_json::to_string(&files[1]).unwrap();
    assert!(totals.cases < 25 && text.contains("withdrawn") && text.contains("locked"), "{text}");
    let more = import(dir.path(), false, &har((1000..3000).map(exchange))).unwrap();
    assert!(more.cases <= totals.cases + 2 && more.endpoints == 2 && more.edited.is_empty());
}

#[test]
fn an_edited_file_stays_unless_overwriting_is_asked_for() {
    let (dir, input) = (tempfile::tempdir().unwrap(), har([entry("/a", json!({ "price": 0.1 + 0.2 }))]));
    import(dir.path(), false, &input).unwrap();
    let path = files_in(&dir.path().join("cases")).unwrap().remove(0);
    let edit = |from, to| fs::write(&path, fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
    edit("\n", "\r\n");
    assert!(import(dir.path(), false, &input).unwrap().edited.is_empty());
    assert_eq!(files(dir.path())[0].cases[0].count, 2);
    edit("price", "cost");
    assert_eq!(import(dir.path(), false, &input).unwrap().edited, std::slice::from_ref(&path));
    assert!(fs::read_to_string(&path).unwrap().contains("cost") && path.with_added_extension("new").exists());
    import(dir.path(), true, &input).unwrap();
    assert!(fs::read_to_string(&path).unwrap().contains("price") && !path.with_added_extension("new").exists());
}

#[test]
fn goreplays_records_are_paired_unchunked_and_unpacked() {
    let (dir, packed) = (tempfile::tempdir().unwrap(), gzip(br#"{"ok": true}"#));
    let head = format!(
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\nContent-Encoding: gzip\r\n\r\n{:x}\r\n",
        packed.len()
    );
    let records = gor(&[
        ("2 b", &[head.as_bytes(), &packed, b"\r\n0\r\n\r\n"].concat()),
        ("1 a", b"GET /lost HTTP/1.1\r\n\r\n"),
        ("1 b", b"POST /pay HTTP/1.1\r\nContent-Type: application/x-www-form-urlencoded\r\nContent-Length: 7\r\n\r\na=1&a=2"),
        ("3 b", b"HTTP/1.1 500 Replayed\r\n\r\n"),
        ("1 c", b"GET /cut HTTP/1.1\r\n\r\n"),
        ("2 c", b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nhalf"),
    ]);
    let totals = import(dir.path(), false, &gzip(&records)).unwrap();
    assert_eq!((totals.exchanges, totals.skipped.len(), totals.cases), (3, 2, 1), "{:?}", totals.skipped);
    let case = json!(files(dir.path())[0].cases[0]);
    assert_eq!(case["request"]["body"], json!({ "form": { "a": ["1", "2"] } }));
    assert_eq!(case["response"], json!({ "status": 201, "body": { "json": { "ok": true } } }));
}

#[test]
fn what_cannot_be_read_is_counted_with_its_reason() {
    let dir = tempfile::tempdir().unwrap();
    let with = |pointer: &str, value: Value| {
        let mut entry = entry("/a", json!(1));
        *entry.pointer_mut(pointer).unwrap() = value;
        entry
    };
    let entries = [
        with("/response/status", json!(0)),
        with("/response/content", json!({ "mimeType": "text/html", "text": "H4sIAAAAAAAA", "encoding": "base64" })),
        with("/response/content", json!({ "size": 7 })),
        with(
            "/response/content",
            json!({ "mimeType": "application/x-protobuf", "text": "CAE=", "encoding": "base64" }),
        ),
        json!("no entry"),
        with("/response/content/text", json!("[".repeat(120) + &"]".repeat(120))),
        entry("/a", json!(1)),
    ];
    let totals = import(dir.path(), false, &har(entries)).unwrap();
    assert_eq!((totals.exchanges, totals.skipped.len(), totals.cases), (7, 6, 1), "{:?}", totals.skipped);
    let whole = har([entry("/b", json!(1))]);
    for (bytes, cause) in
        [(&whole[..whole.len() - 9], "EOF"), (b"{\"a\": 1}", "`log` is missing"), (b"\xff\xfe{\0\"\0", "UTF-16")]
    {
        let error = format!("{:#}", import(dir.path(), false, bytes).err().unwrap());
        assert!(error.contains(cause) && files(dir.path()).len() == 1, "{error}");
    }
}

#[test]
fn no_credential_reaches_a_file() {
    let dir = tempfile::tempdir().unwrap();
    for (number, (target, headers, body)) in [
        ("/?access_token=hunter2&Api-Key=hunter2&key=hunter2hunter2hunter2", "X-Api-Key: hunter2", ""),
        (
            "/?next=/a%3Ftoken%3Dhunter2",
            "Cookie: a=b; s=hunter2hunter2\r\nX-Own: is hunter2hunter2",
            "Hello hunter2hunter2",
        ),
        ("/reset/hunter2hunter2", "Authorization: Basic hunter2hunter2==", ""),
        ("/", "A: b", r#"{"echo": "hunter2hunter2", "user": {"newPassword": "hunter2hunter2", "PIN": 424242}}"#),
        ("/", "A: b", r#"{"credentials": {"a": ["hunter2"]}, "all": [{"name": "secret", "value": "hunter2"}]}"#),
        ("/", "A: b", r#"{"a": "eyJhbGciOi.hunter2.c", "b": "postgres://u:hunter2@h", "c": "{\"pwd\": \"hunter2\"}"}"#),
        ("/", "Content-Type: application/x-www-form-urlencoded", "user=a&user%5Bpassword%5D=hunter2"),
        (
            "/",
            "A: b",
            r#"<a><w:Password t="1">hunter2</w:Password><input name="csrf" value="hunter2"> Bearer hunter2hunter2</a>"#,
        ),
        ("/", "A: b", "--x\r\nContent-Disposition: form-data; name=\"password\"\r\n\r\nhunter2\r\n--x--"),
        ("/", "A: b", "Authorization: Basic hunter2\nCookie: a=b; c=hunter2\npassword: a hunter2\npin = hunter2"),
        ("/", "A: b", r#"{"ssh_key": "hunter2", "key": "sk_hunter2hunter2hunter2hunter2", "a": {"Name": "pw", "Value": "hunter2"}}"#),
        ("/", "A: b", r#"<i value="hunter2" name="csrf"><pwd><![CDATA[hunter2]]></pwd> redis://:hunter2@h https://hunter2@h"#),
        ("/", "A: b", r#"{"cut": 1, "password": "hunter2"#),
    ]
    .into_iter()
    .enumerate()
    {
        let request = format!("POST {target} HTTP/1.1\r\nX-Author: kept\r\n{headers}\r\n\r\n{body}");
        let response = format!("HTTP/1.1 {} OK\r\n\r\n{body}", 210 + number);
        let totals =
            import(dir.path(), false, &gor(&[("1 a", request.as_bytes()), ("2 a", response.as_bytes())])).unwrap();
        let text = serde_json::to_string(&files(dir.path())).unwrap();
        assert!(totals.cases == number + 1 && text.matches("kept").count() == number + 1, "{text}");
        assert!(!text.contains("hunter2") && !text.contains("424242"), "{text}");
    }
}

#[test]
fn fuzz_traffic() {
    let records = gor(&[
        ("1 a", b"POST /a/1?b=c HTTP/1.1\r\nHost: h\r\n\r\n{\"a\":[1]}"),
        ("2 a", b"HTTP/1.1 200 OK\r\n\r\npin=1"),
    ]);
    let samples = [records, har([entry("/a", json!({ "a": "b" }))])].map(|bytes| String::from_utf8(bytes).unwrap());
    crate::fuzz::check(&[&samples[0], &samples[1]], |bytes| {
        import(tempfile::tempdir().unwrap().path(), false, bytes).is_ok_and(|totals| totals.cases == 1)
    });
}
