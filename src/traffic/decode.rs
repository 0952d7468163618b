//! An exchange's bytes become a case.

use std::io::Read;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::http::HeaderMap;
use jiff::Timestamp;
use reqwest::Url;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::case::{Body, Case, Request, Response, read_form};
use super::proto::Protos;

pub const MAX_BODY: usize = 8 << 20;
const MAX_DEPTH: usize = 100;
pub const TOO_LARGE: &str = "its body is over 8MiB";

/// They describe the connection or the client, or would be wrong in a replay.
const NOISE: &str = "accept-encoding connection content-encoding content-length expect forwarded grpc-accept-encoding \
    grpc-encoding grpc-timeout host keep-alive origin priority referer te traceparent tracestate transfer-encoding \
    upgrade upgrade-insecure-requests user-agent via x-real-ip x-request-id";

#[derive(Default)]
pub struct Message {
    /// With its trailers.
    pub headers: HeaderMap,
    /// No longer in chunks.
    pub body: Vec<u8>,
}

pub struct Raw {
    pub at: Timestamp,
    pub method: String,
    pub url: Url,
    pub request: Message,
    pub status: u16,
    pub response: Message,
}

/// A request's target as it stands in its first line. `//a/b` is a path too.
pub fn url_of(host: Option<&str>, target: &str) -> Result<Url> {
    let mut url = match target.starts_with('/') {
        true => Url::parse(&format!("http://localhost{target}")),
        false => return Url::parse(target).context("its URL can't be read"),
    }?;
    _ = url.set_host(host.and_then(|host| Url::parse(&format!("http://{host}")).ok()).as_ref().and_then(Url::host_str));
    Ok(url)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn unpack(encoding: &str, packed: &[u8]) -> Result<Vec<u8>> {
    let reader: Box<dyn Read + '_> = match encoding {
        "gzip" | "x-gzip" => Box::new(flate2::read::MultiGzDecoder::new(packed)),
        "deflate" => Box::new(flate2::read::ZlibDecoder::new(packed)),
        "br" => Box::new(brotli_decompressor::Decompressor::new(packed, 4096)),
        "zstd" => Box::new(zstd::Decoder::new(packed)?),
        "" | "identity" => Box::new(packed),
        other => bail!("its encoding `{other:.40}` is unknown"),
    };
    let mut plain = Vec::new();
    reader.take(MAX_BODY as u64 + 1).read_to_end(&mut plain).with_context(|| format!("its {encoding} is damaged"))?;
    ensure!(plain.len() <= MAX_BODY, TOO_LARGE);
    Ok(plain)
}

impl Message {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    fn media_type(&self) -> String {
        self.header("content-type")
            .and_then(|all| all.split(';').next())
            .unwrap_or_default()
            .trim()
            .to_ascii_lowercase()
    }

    fn parameter(&self, wanted: &str) -> Option<&str> {
        let mut all = self.header("content-type")?.split(';').filter_map(|parameter| parameter.split_once('='));
        all.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted)).map(|(_, value)| value.trim().trim_matches('"'))
    }

    pub fn charset(&self) -> &'static encoding_rs::Encoding {
        let named = self.parameter("charset").and_then(|label| encoding_rs::Encoding::for_label(label.as_bytes()));
        named.unwrap_or(encoding_rs::UTF_8)
    }

    fn grpc_message(&self) -> Result<Vec<u8>> {
        let ([packed, length @ ..], message) = self.body.split_first_chunk::<5>().context("its gRPC frame is cut")?;
        ensure!(
            u32::from_be_bytes(*length) as usize == message.len(),
            "it is not one gRPC message; only unary calls are taken"
        );
        unpack(self.header("grpc-encoding").filter(|_| *packed == 1).unwrap_or_default(), message)
    }

    /// `message` names its protobuf type, unless it does so itself.
    fn decode(&self, protos: &Protos, message: Option<&str>) -> Result<Option<Body>> {
        let media = self.media_type();
        let protobuf =
            |bytes: &[u8]| protos.decode(self.parameter("messagetype").or(self.parameter("proto")).or(message), bytes);
        if self.body.is_empty() {
            return Ok(None);
        } else if is_grpc(&media) {
            return protobuf(&self.grpc_message()?).map(Some);
        }
        let bytes =
            unpack(&self.header("content-encoding").unwrap_or_default().trim().to_ascii_lowercase(), &self.body)?;
        if media.ends_with("protobuf") || media == "application/proto" {
            return protobuf(&bytes).map(Some);
        }
        let (text, _, malformed) = self.charset().decode(&bytes);
        if malformed || text.contains('\0') {
            let is_text =
                media.starts_with("text/") || ["json", "xml", "urlencoded"].iter().any(|end| media.ends_with(end));
            ensure!(!is_text, "its body is not the text that its type {media} says");
            return Ok(Some(Body::Sha256(hex::encode(Sha256::digest(&bytes)))));
        }
        // Clients and servers often give JSON another type.
        let may_be_json = media.ends_with("json") || text.trim_start().starts_with(['{', '[']);
        Ok(Some(match may_be_json.then(|| serde_json::from_str(&text)) {
            // The case's file could not be read again.
            Some(Ok(json)) if depth(&json) > MAX_DEPTH => bail!("its JSON is over {MAX_DEPTH} levels deep"),
            Some(Ok(json)) => Body::Json(json),
            None if media == "application/x-www-form-urlencoded" && text.contains('=') => {
                Body::Form(read_form(&bytes)?)
            }
            _ => Body::Text(text.into()),
        }))
    }

    pub fn into_response(self, status: u16, protos: &Protos, message: Option<&str>) -> Result<Response> {
        let grpc_status = self.header("grpc-status").and_then(|status| status.parse().ok());
        // An HTTP archive has no trailers.
        let grpc_status = grpc_status.or(is_grpc(&self.media_type()).then_some(0));
        Ok(Response { status, grpc_status, body: self.decode(protos, message).context("cannot read its response")? })
    }
}

pub fn is_grpc(content_type: &str) -> bool {
    matches!(content_type.split(';').next(), Some("application/grpc" | "application/grpc+proto"))
}

impl Raw {
    pub fn decode(self, protos: &Protos) -> Result<Case> {
        let Raw { at, method, url, request, status, response } = self;
        ensure!(status != 101, "it switched to another protocol");
        let (input, output) = protos.messages_at(url.path())?.unzip();
        let body = request.decode(protos, input.as_deref()).context("cannot read its request")?;
        if matches!(body, Some(Body::Sha256(_))) {
            return Err(anyhow!("its request is binary, and might hold credentials"));
        }
        let is_noise = |name: &str| {
            NOISE.split(' ').any(|noise| noise == name)
                || ["sec-", "proxy-", "x-forwarded-"].iter().any(|start| name.starts_with(start))
        };
        let names = request.headers.keys().map(|name| name.as_str()).filter(|name| !is_noise(name));
        let joined = |name| {
            request.headers.get_all(name).iter().filter_map(|value| value.to_str().ok()).collect::<Vec<_>>().join(", ")
        };
        let headers = names.map(|name| (name.into(), joined(name))).collect();
        let query = read_form(url.query().unwrap_or_default().as_bytes())?;
        Ok(Case {
            count: 1,
            first_seen: at,
            request: Request { method, path: url.path().into(), query, headers, body },
            response: response.into_response(status, protos, output.as_deref())?,
            varies: Default::default(),
        })
    }
}
