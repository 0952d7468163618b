//! Recording a small service at two sizes, and replaying what is kept.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::memory::peak_mebibytes;
use crate::{BENCHYARD, Row, Server, seconds, sh};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const RARE: [&str; 5] = ["withdrawn", "locked", "there is no book", "\"books\": []", "too long"];

fn library(port: &str, program: &str) -> Result<Server> {
    let mut python = Command::new("/usr/bin/python3");
    python.args([&format!("{ROOT}/recipes/examples/files/library.py"), port]).env("PROGRAM", program);
    let mut service = Server(python.stdout(Stdio::piped()).spawn()?);
    BufReader::new(service.0.stdout.as_mut().context("no output")?).read_line(&mut String::new())?;
    Ok(service)
}

fn record(count: u32) -> Result<Row> {
    let visit = |port| seconds(|| sh(&format!("/usr/bin/python3 {ROOT}/examples/visitors.py {port} {count}")));
    let (direct, line) = (visit(8000)?, format!("traffic record --target http://127.0.0.1:8000 --out {count} --json"));
    let mut proxy =
        Command::new(&*BENCHYARD).args(line.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    BufReader::new(proxy.stderr.as_mut().context("no output")?).read_line(&mut String::new())?;
    let (proxied, memory) = (visit(8080)?, peak_mebibytes(&proxy.id().to_string(), false)?);
    sh(&format!("kill -INT {}", proxy.id()))?;
    let (totals, kept): (Value, _) =
        (serde_json::from_slice(&proxy.wait_with_output()?.stdout)?, sh(&format!("cat {count}/*"))?);
    ensure!(
        totals["exchanges"] == count && RARE.iter().all(|shape| kept.contains(shape)),
        "a rare shape is missing: {totals}"
    );
    Ok(Row {
        path: format!("Record {count} exchanges"),
        ours: format!("{proxied:.1} s, {memory:.0} MiB at most"),
        baseline: format!("with no proxy: {direct:.1} s"),
        target: format!("{} cases with all {} rare shapes, against 200", totals["cases"], RARE.len()),
        met: totals["cases"].as_u64() <= Some(200),
    })
}

pub fn measure() -> Result<Vec<Row>> {
    let _services = (library("8000", "right")?, library("8001", "right")?, library("8002", "faulty")?);
    let mut rows = vec![record(10_000)?, record(100_000)?];
    for (port, which) in [(8001, "a fresh service"), (8002, "one with a changed field")] {
        let (replay, mut said) =
            (format!("{} traffic replay 100000 --target http://127.0.0.1:{port}", *BENCHYARD), String::new());
        let took = seconds(|| sh(&format!("{replay} | tail -n 1")).map(|last| said = last))?;
        rows.push(Row::report(&format!("Replay against {which}"), format!("{took:.1} s; {said}")));
    }
    Ok(rows)
}
