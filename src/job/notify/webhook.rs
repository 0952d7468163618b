//! Posts JSON to a destination, signed as Standard Webhooks specifies if it has a secret.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Url};
use serde_json::Value;

use crate::ids::MessageId;
use crate::job::outbox::{Answer, Undelivered};
use crate::settings::{Destination, Heartbeat, http_client};

fn signature(secret: &str, id: &str, timestamp: i64, body: &str) -> Result<String> {
    let key = match secret.strip_prefix("whsec_") {
        Some(encoded) => BASE64_STANDARD.decode(encoded).ok().context("what follows `whsec_` in it is not base64")?,
        None => secret.into(),
    };
    ensure!(!key.is_empty(), "it is empty");
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), format!("{id}.{timestamp}.{body}").as_bytes());
    Ok(format!("v1,{}", BASE64_STANDARD.encode(tag)))
}

fn client(ca: Option<&Path>, proxy: Option<&str>) -> Result<Client> {
    // A redirect would turn the POST into a GET, and its 200 would pass for a delivery.
    let client = http_client(ca, proxy)?
        .redirect(reqwest::redirect::Policy::none())
        .timeout(Duration::from_secs(30))
        .user_agent(concat!("benchyard/", env!("CARGO_PKG_VERSION")));
    Ok(client.build()?)
}

/// Error pages like to repeat the path, which holds a chat's key.
fn without_key(answer: &str, url: &Url) -> String {
    let pieces = url.path().split('/').chain(url.query().unwrap_or_default().split(['&', '=']));
    pieces.filter(|piece| piece.len() >= 8).fold(answer.into(), |answer, piece| answer.replace(piece, "***"))
}

async fn send(request: reqwest::RequestBuilder, url: &Url) -> Result<(), Undelivered> {
    let answer = Answer::to(request).await?;
    Answer { body: without_key(&answer.body, url), ..answer }.judge()
}

pub async fn call(heartbeat: &Heartbeat) -> Result<(), Undelivered> {
    let url = heartbeat.url.reveal()?;
    send(client(heartbeat.ca.as_deref(), heartbeat.proxy.as_deref())?.get(url.clone()), &url).await
}

pub async fn post(destination: &Destination, id: MessageId, body: &Value) -> Result<(), Undelivered> {
    let (url, body) = (destination.url()?, body.to_string());
    let mut request = client(destination.ca.as_deref(), destination.proxy.as_deref())?
        .post(url.clone())
        .header(CONTENT_TYPE, "application/json");
    if let Some(secret) = &destination.secret {
        let (id, now) = (id.to_string(), jiff::Timestamp::now().as_second());
        let signature = secret.reveal().and_then(|secret| signature(&secret, &id, now, &body));
        request = request
            .header("webhook-signature", signature.context("cannot use its `secret`")?)
            .header("webhook-id", id)
            .header("webhook-timestamp", now);
    }
    send(request.body(body), &url).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_is_that_of_the_standards_own_libraries() {
        let (secret, id) = ("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "msg_p5jXN8AQM9LWM0D4loKWxJek");
        let signed = signature(secret, id, 1614265330, r#"{"test": 2432232314}"#).unwrap();
        assert_eq!(signed, "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
        assert!(signature("", id, 0, "").is_err());
    }
}
