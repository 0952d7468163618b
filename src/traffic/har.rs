//! HTTP archives, read an entry at a time.

use std::fmt;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderName, HeaderValue, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::decode::{Message, Raw, url_of};
use super::recording::Sink;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    started_date_time: String,
    request: Side,
    response: Side,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Side {
    method: String,
    url: String,
    status: i64,
    headers: Vec<Pair>,
    #[serde(alias = "postData")]
    content: Option<Content>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Content {
    size: i64,
    mime_type: String,
    text: Option<String>,
    encoding: Option<String>,
    params: Vec<Pair>,
}

#[derive(Deserialize)]
struct Pair {
    name: String,
    #[serde(default)]
    value: String,
}

impl Side {
    fn into_message(self) -> Result<Message> {
        let (mut message, content) = (Message::default(), self.content.unwrap_or_default());
        // Pseudo-headers such as `:path` are no names.
        let headers = self
            .headers
            .into_iter()
            .map(|Pair { name, value }| (HeaderName::try_from(name), HeaderValue::try_from(value)));
        message.headers.extend(headers.filter_map(|(name, value)| name.ok().zip(value.ok())));
        // The text is unpacked already, whatever the headers say.
        message.headers.remove(header::CONTENT_ENCODING);
        let mut media = message.header("content-type").unwrap_or(&content.mime_type).to_owned();
        message.body = match (content.text, content.encoding.as_deref()) {
            (Some(text), Some("base64")) => BASE64_STANDARD.decode(text).context("its base64 is damaged")?,
            (Some(text), _) if !text.is_empty() => {
                media = media
                    .split(';')
                    .filter(|part| !part.to_ascii_lowercase().contains("charset="))
                    .collect::<Vec<_>>()
                    .join(";");
                text.into()
            }
            _ if content.params.is_empty() => {
                ensure!(
                    content.size <= 0 || self.status == 304,
                    "its body was not saved; export the archive with content"
                );
                Vec::new()
            }
            _ => {
                ensure!(!media.starts_with("multipart/"), "its parts were not saved");
                let pairs = content.params.iter().map(|pair| (&pair.name, &pair.value));
                form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish().into()
            }
        };
        if !media.is_empty() {
            message.headers.insert(header::CONTENT_TYPE, media.try_into()?);
        }
        Ok(message)
    }
}

fn exchange(entry: &RawValue) -> Result<Raw> {
    let Entry { started_date_time, request, response } = serde_json::from_str(entry.get())?;
    let status = u16::try_from(response.status).ok().filter(|&status| status >= 100).context("it got no response")?;
    Ok(Raw {
        at: started_date_time.parse().context("its `startedDateTime` is no time")?,
        method: request.method.clone(),
        url: url_of(None, &request.url)?,
        request: request.into_message()?,
        status,
        response: response.into_message()?,
    })
}

/// Goes down these keys to the list of entries.
struct Below<'a, 's>(&'a [&'a str], &'a mut Sink<'s>);

impl<'de> DeserializeSeed<'de> for Below<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        if self.0.is_empty() { from.deserialize_seq(self) } else { from.deserialize_map(self) }
    }
}

impl<'de> Visitor<'de> for Below<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an HTTP archive")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut found = false;
        while let Some(key) = map.next_key::<String>()? {
            match key == self.0[0] {
                true => map.next_value_seed(Below(&self.0[1..], self.1)).map(|()| found = true)?,
                false => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        found
            .then_some(())
            .ok_or_else(|| A::Error::custom(format!("it is no HTTP archive: `{}` is missing", self.0[0])))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut numbers = 1..;
        while let Some((entry, number)) = entries.next_element::<Box<RawValue>>()?.zip(numbers.next()) {
            (self.1)(&format_args!("entry {number}"), exchange(&entry));
        }
        Ok(())
    }
}

pub fn read(from: impl Read, sink: &mut Sink<'_>) -> Result<()> {
    let mut json = serde_json::Deserializer::from_reader(from);
    Below(&["log", "entries"], sink).deserialize(&mut json)?;
    Ok(json.end()?)
}
