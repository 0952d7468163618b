//! GoReplay's files: requests and responses as they were on the wire, paired by their ids.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::http::{HeaderName, HeaderValue};
use httparse::Status::Complete;
use jiff::Timestamp;

use super::decode::{MAX_BODY, Message, Raw, TOO_LARGE, url_of};
use super::recording::Sink;

const SEPARATOR: &[u8] = "🐵🙈🙉\n".as_bytes();
const MAX_RECORD: usize = MAX_BODY + (1 << 20);
/// Of the records that wait for their other half.
const MAX_WAITING: usize = 64 << 20;
const OVERHEAD: usize = 256;
const CUT: &str = "it is cut short";

struct Record {
    id: String,
    is_request: bool,
    at: Timestamp,
    wire: Vec<u8>,
}

/// Output is split into files, so a pair may be too.
#[derive(Default)]
pub struct Pairs {
    /// By their turns.
    waiting: BTreeMap<u64, Record>,
    turns: HashMap<String, u64>,
    size: usize,
    next_turn: u64,
}

fn unchunk(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let Ok(Complete((start, size))) = httparse::parse_chunk_size(rest) else { return None };
        if size == 0 {
            return Some(body);
        }
        let (chunk, after) = rest[start..].split_at_checked(size.try_into().ok()?)?;
        body.extend_from_slice(chunk);
        rest = after.strip_prefix(b"\r\n")?;
    }
}

fn message(headers: &[httparse::Header<'_>], rest: &[u8], has_body: bool) -> Result<Message> {
    let mut message = Message::default();
    for header in headers {
        message.headers.append(HeaderName::try_from(header.name)?, HeaderValue::try_from(header.value)?);
    }
    message.body = match message.header("content-length").and_then(|length| length.trim().parse().ok()) {
        _ if !has_body => Vec::new(),
        _ if message.header("transfer-encoding").is_some_and(|how| how.eq_ignore_ascii_case("chunked")) => {
            unchunk(rest).context(CUT)?
        }
        length => rest.get(..length.unwrap_or(rest.len())).context(CUT)?.into(),
    };
    Ok(message)
}

fn exchange(asked: &Record, mut answered: &[u8]) -> Result<Raw> {
    let mut headers = [httparse::EMPTY_HEADER; 200];
    let mut head = httparse::Request::new(&mut headers);
    let Complete(length) = head.parse(&asked.wire).context("its request is not HTTP")? else { bail!(CUT) };
    let (method, request) = (head.method.unwrap_or_default(), message(head.headers, &asked.wire[length..], true)?);
    let url = url_of(request.header("host"), head.path.unwrap_or_default())?;
    loop {
        let mut headers = [httparse::EMPTY_HEADER; 200];
        let mut head = httparse::Response::new(&mut headers);
        let Complete(length) = head.parse(answered).context("its response is not HTTP")? else { bail!(CUT) };
        answered = &answered[length..];
        let status = head.code.unwrap_or_default();
        if !matches!(status, 100 | 102 | 103) {
            let response = message(head.headers, answered, method != "HEAD" && !matches!(status, 204 | 304))?;
            return Ok(Raw { at: asked.at, method: method.into(), url, request, status, response });
        }
    }
}

/// `None` for a response that GoReplay's own replay got.
fn record(bytes: &[u8]) -> Result<Option<Record>> {
    ensure!(bytes.len() <= MAX_RECORD, TOO_LARGE);
    let end = bytes.iter().position(|&byte| byte == b'\n').context(CUT)?;
    let words: Vec<_> = str::from_utf8(&bytes[..end]).unwrap_or_default().split(' ').collect();
    let [kind @ ("1" | "2" | "3"), id, nanos, ..] = words[..] else {
        bail!("it doesn't start with a type, an id and a time")
    };
    let at = Timestamp::from_nanosecond(nanos.parse::<i64>().context("its time is no number")?.into())?;
    Ok((kind != "3").then(|| Record {
        id: format!("{id:.100}"),
        is_request: kind == "1",
        at,
        wire: bytes[end + 1..].into(),
    }))
}

impl Pairs {
    fn take(&mut self, turn: u64) -> Option<Record> {
        let record = self.waiting.remove(&turn)?;
        self.turns.remove(&record.id);
        self.size -= record.wire.len() + OVERHEAD;
        Some(record)
    }

    /// Reports the oldest, until the rest take no more than this.
    pub fn give_up(&mut self, room: usize, sink: &mut Sink<'_>) {
        while self.size > room
            && let Some(record) = self.waiting.keys().next().copied().and_then(|turn| self.take(turn))
        {
            lone(&record, sink);
        }
    }

    fn add(&mut self, new: Record, sink: &mut Sink<'_>) {
        match self.turns.get(&new.id).copied().and_then(|turn| self.take(turn)) {
            Some(other) if other.is_request != new.is_request => {
                let (request, response) = if new.is_request { (new, other) } else { (other, new) };
                return sink(&format_args!("id {}", request.id), exchange(&request, &response.wire));
            }
            same_side => same_side.iter().for_each(|other| lone(other, sink)),
        }
        (self.next_turn, self.size) = (self.next_turn + 1, self.size + new.wire.len() + OVERHEAD);
        self.turns.insert(new.id.clone(), self.next_turn);
        self.waiting.insert(self.next_turn, new);
        self.give_up(MAX_WAITING, sink);
    }

    pub fn read(&mut self, mut from: impl BufRead, sink: &mut Sink<'_>) -> Result<()> {
        let (mut bytes, mut line, mut number) = (Vec::new(), Vec::new(), 0);
        loop {
            line.clear();
            let is_end = from.by_ref().take(MAX_RECORD as u64).read_until(b'\n', &mut line)? == 0;
            if !is_end && line != SEPARATOR {
                if bytes.len() <= MAX_RECORD {
                    bytes.extend_from_slice(&line);
                }
                continue;
            }
            // The separator starts with a line break of its own.
            bytes.pop_if(|last| !is_end && *last == b'\n');
            number += 1;
            match Some(&bytes).filter(|bytes| !bytes.trim_ascii().is_empty()).map_or(Ok(None), |bytes| record(bytes)) {
                Ok(record) => record.into_iter().for_each(|record| self.add(record, sink)),
                Err(error) => sink(&format_args!("record {number}"), Err(error)),
            }
            bytes.clear();
            if is_end {
                return Ok(());
            }
        }
    }
}

fn lone(record: &Record, sink: &mut Sink<'_>) {
    let why = match record.is_request {
        true => "it has no response; GoReplay saves those with --input-raw-track-response",
        false => "it is a response with no request",
    };
    sink(&format_args!("id {}", record.id), Err(anyhow!(why)));
}
