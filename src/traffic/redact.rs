//! Removes credentials and cookies, by the names that they stand under and by their looks.

use std::sync::LazyLock;

use axum::http::HeaderMap;
use regex::{Captures, Regex};
use serde_json::Value;

use super::case::{Body, Case};

pub const REMOVED: &str = "<removed>";

/// Anywhere in a name, and as one of its words.
const PARTS: &str = "password passwd passphrase passcode secret token apikey accesskey privatekey subscriptionkey \
    sshkey encryptionkey signingkey masterkey licensekey authoriz authentic cookie credential signature sessionid sessionkey sessid csrf xsrf codeverifier assertion saml";
const WORDS: &str = "auth jwt otp totp pass pin pw pwd sid sig cvv cvc";
/// Whole names, and those that are credentials only in a query or a form, and if their values are long.
const NAMES: &str = "session xsession";
const AMBIGUOUS: [&str; 2] = ["key", "code"];
const LONG: usize = 16;
/// A shorter credential would be found in other words.
pub const ECHO: usize = 8;

static WORD: LazyLock<Regex> = LazyLock::new(|| pattern("[A-Z]?[a-z]+|[A-Z]+"));
/// Each has what stays before the credential in its first group.
static LOOKS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"(?-u)()\beyJ[\w-]{4,}\.[\w-]{4,}\.[\w-]*|((?i:bearer) +)[\w.~+/=-]{8,}|(://)[\w.%~+!$&*=:;,()^-]+@",
        r"|()-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=:,-]*",
    ))
});
/// A name and its value in a multipart form, an HTML field, an XML element, or after `=` or `:`.
static NAMED: LazyLock<[Regex; 8]> = LazyLock::new(|| {
    [
        r#"name="(?<name>[^"\r\n]+)"[^\r\n]*(?:\r\n[^\r\n]+)*\r\n\r\n(?<value>[^\r\n]+)"#,
        r#"name=["'](?<name>[^"']+)["'][^<>]*?(?:value|content)=["'](?<value>[^"']+)"#,
        r#"(?:value|content)=["'](?<value>[^"']+)["'][^<>]*?name=["'](?<name>[^"']+)"#,
        r"<(?<name>[A-Za-z0-9_:.-]+)[^<>]*><!\[CDATA\[(?<value>[^\]]+)",
        r"<(?<name>[A-Za-z0-9_:.-]+)[^<>]*>(?<value>[^<]+)",
        r#"(?<name>[A-Za-z0-9_.-]+)["']? *[:=] *["'](?<value>[^"']+)"#,
        r"(?m)^[ \t]*(?<name>[A-Za-z0-9_.-]+)(?: *: +| += *)(?<value>[^\r\n]+)",
        r#"(?<name>[A-Za-z0-9_.%\[\]-]+)"?(?: *= *|: *(?i:basic +)?)(?<value>[^\s&;,"'<>?=:]+=*)"#,
    ]
    .map(pattern)
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is tested")
}

fn plain(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

#[derive(Clone, Default, clap::Args)]
pub struct Redactor {
    /// Also remove the header, parameter or field of this name
    #[arg(long, value_name = "NAME")]
    pub remove: Vec<String>,
    /// Keep one that looks like a credential, and is none
    #[arg(long, value_name = "NAME")]
    pub keep: Vec<String>,
}

impl Redactor {
    fn is_kept(&self, name: &str) -> bool {
        self.keep.iter().any(|kept| kept.eq_ignore_ascii_case(name))
    }

    fn is_secret(&self, name: &str) -> bool {
        let plain = plain(name);
        let is_word = |word: &str| {
            plain.contains(word) && WORD.find_iter(name).any(|own| own.as_str().eq_ignore_ascii_case(word))
        };
        let usual = PARTS.split(' ').any(|part| plain.contains(part))
            || WORDS.split(' ').any(is_word)
            || NAMES.split(' ').any(|whole| whole == plain);
        self.remove.iter().any(|own| own.eq_ignore_ascii_case(name)) || usual && !self.is_kept(name)
    }

    /// The credentials in these headers, which a body may repeat under any name.
    pub fn in_headers(&self, headers: &HeaderMap) -> Vec<String> {
        let secret = headers.iter().filter(|(name, _)| self.is_secret_header(name.as_str()));
        let values = secret.filter_map(|(name, value)| match name.as_str() {
            // The rest are its attributes.
            "set-cookie" => value.to_str().ok()?.split(';').next(),
            "www-authenticate" | "proxy-authenticate" => None,
            _ => value.to_str().ok(),
        });
        let pieces = values.flat_map(|value| value.split([' ', ';', ',', '"']));
        let bare = pieces
            .map(|piece| piece.trim_end_matches('='))
            .map(|piece| piece.split_once('=').map_or(piece, |pair| pair.1));
        // Not a plain word, such as the tab that a cookie remembers.
        bare.filter(|piece| piece.len() >= LONG || piece.len() >= ECHO && piece.contains(|c: char| c.is_ascii_digit()))
            .map(String::from)
            .collect()
    }

    pub fn is_secret_header(&self, name: &str) -> bool {
        !name.starts_with("access-control-") && (self.is_secret(name) || name.ends_with("-key") && !self.is_kept(name))
    }

    fn text(&self, text: &mut String, known: &[String]) {
        for secret in known {
            if text.contains(secret) {
                *text = text.replace(secret, REMOVED);
            }
        }
        if LOOKS.is_match(text) {
            let hide = |found: &Captures<'_>| {
                let before = found.iter().skip(1).flatten().next().map_or("", |before| before.as_str());
                format!("{before}{REMOVED}{}", if before == "://" { "@" } else { "" })
            };
            *text = LOOKS.replace_all(text, hide).into();
        }
        if !text.contains(['=', ':', '<']) {
            return;
        }
        for pattern in &*NAMED {
            let (mut clean, mut done, mut from) = (String::new(), 0, 0);
            while let Some((name, value)) =
                pattern.captures_at(text, from).and_then(|found| found.name("name").zip(found.name("value")))
            {
                // Another name may stand in a harmless one's value.
                from = value.start().max(name.end());
                if self.is_secret(name.as_str()) || self.is_long_key(name.as_str(), value.as_str()) {
                    clean.extend([&text[done..value.start()], REMOVED]);
                    (done, from) = (value.end(), from.max(value.end()));
                }
            }
            if done > 0 {
                *text = clean + &text[done..];
            }
        }
    }

    fn is_long_key(&self, name: &str, value: &str) -> bool {
        AMBIGUOUS.contains(&name)
            && value.len() >= LONG
            && value.contains(|c: char| c.is_ascii_digit())
            && !self.is_kept(name)
    }

    /// What it removes is added to `known`.
    fn field(&self, name: &str, value: &mut Value, in_secret: bool, known: &mut Vec<String>) {
        let is_secret = in_secret && !self.is_kept(name) || self.is_secret(name);
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.field(name, item, is_secret, known)),
            Value::Object(fields) => {
                // As in `{"name": "password", "value": "..."}`.
                let is_label = |key: &str| ["name", "key"].iter().any(|label| label.eq_ignore_ascii_case(key));
                let names_one = fields
                    .iter()
                    .any(|(key, name)| is_label(key) && name.as_str().is_some_and(|name| self.is_secret(name)));
                for (key, value) in fields {
                    let is_key = key == "key"
                        && value.as_str().is_some_and(|text| text.len() >= 24 && self.is_long_key(key, text));
                    self.field(
                        key,
                        value,
                        is_secret || is_key || names_one && key.eq_ignore_ascii_case("value"),
                        known,
                    );
                }
            }
            Value::String(text) if is_secret && !text.is_empty() => {
                let secret = std::mem::replace(text, REMOVED.into());
                known.extend(Some(secret).filter(|secret| secret.len() >= ECHO && known.len() < 100));
            }
            Value::Number(_) if is_secret => *value = REMOVED.into(),
            Value::String(text) if !self.is_kept(name) => self.text(text, known),
            _ => {}
        }
    }

    fn form(&self, form: &mut super::case::Form, known: &mut Vec<String>) {
        for (name, value) in form {
            self.field(name, value, value.as_str().is_some_and(|text| self.is_long_key(name, text)), known);
        }
    }

    pub fn body(&self, body: &mut Option<Body>, known: &mut Vec<String>) {
        let before = known.len();
        match body {
            Some(Body::Json(fields) | Body::Protobuf { fields, .. }) => {
                self.field("", fields, false, known);
                // It may also stand earlier, under another name.
                if known.len() > before {
                    self.field("", fields, false, &mut known.clone());
                }
            }
            Some(Body::Form(form)) => self.form(form, known),
            Some(Body::Text(text)) => self.text(text, known),
            Some(Body::Sha256(_)) | None => {}
        }
    }

    /// `known` has the credentials in its headers.
    pub fn case(&self, Case { request, response, .. }: &mut Case, mut known: Vec<String>) {
        request.headers.retain(|name, _| !self.is_secret_header(name));
        self.form(&mut request.query, &mut known);
        self.body(&mut request.body, &mut known);
        let before = known.len();
        self.body(&mut response.body, &mut known);
        if known.len() > before {
            self.form(&mut request.query, &mut known);
            self.body(&mut request.body, &mut known);
        }
        request.headers.values_mut().chain([&mut request.path]).for_each(|text| self.text(text, &known));
    }
}
