//! One streaming pass over a document: checks its form and feeds a format's reader.

use std::borrow::Cow;

use quick_xml::Reader;
use quick_xml::errors::{Error, SyntaxError};
use quick_xml::escape::resolve_xml_entity;
use quick_xml::events::{BytesStart, Event};

use super::error::{Cause, ParseError};
use super::limits::{MAX_ATTRIBUTES, MAX_DEPTH};
use super::model::Report;
use super::text;

/// The reader of one format. Every `open` gets its `close` before `finish`.
pub(super) trait Format {
    fn open(&mut self, element: &Element<'_>) -> Result<(), Cause>;
    /// One element's text may come in several pieces.
    fn text(&mut self, piece: &str);
    fn close(&mut self);
    fn finish(self: Box<Self>) -> Result<Report, Cause>;
}

type Choose = fn(root: &str) -> Result<Box<dyn Format>, Cause>;

pub(super) struct Element<'a> {
    /// Without its namespace prefix.
    pub name: &'a str,
    attributes: Vec<(&'a str, Cow<'a, str>)>,
}

impl<'a> Element<'a> {
    fn new(start: &'a BytesStart<'_>) -> Result<Self, Cause> {
        let mut attributes = Vec::<(&str, _)>::with_capacity(8);
        // quick-xml's own check for repeats would keep a second list.
        for attribute in start.attributes().with_checks(false) {
            let attribute = attribute.map_err(ill_formed)?;
            let key = attribute.key.into_inner();
            if attributes.len() == MAX_ATTRIBUTES {
                return Err(Cause::TooManyAttributes);
            }
            if attributes.iter().any(|(known, _)| *known == key) {
                return Err(ill_formed(format_args!("duplicated attribute `{key}`")));
            }
            let is_plain = text::all_bytes(&attribute.value, |byte| (byte != b'<') & (byte != b'&'));
            attributes.push((key, if is_plain { attribute.value } else { unescape(attribute.value)? }));
        }
        let name = start.local_name().into_inner();
        Ok(Self { name, attributes })
    }

    /// The attribute's value; empty if it is missing.
    pub fn get(&self, key: &str) -> &str {
        let found = self.attributes.iter().find(|(name, _)| *name == key);
        found.map_or("", |(_, value)| value)
    }
}

/// Reads `document` in the format that `choose` picks for its root element.
pub(super) fn read(document: &str, choose: Choose) -> Result<Report, ParseError> {
    let mut offset = 0;
    walk(document, choose, &mut offset).map_err(|cause| {
        let before = document.bytes().take(offset as usize);
        cause.on_line(1 + before.filter(|&byte| byte == b'\n').count())
    })
}

/// Leaves `offset` at the place to blame.
fn walk(document: &str, choose: Choose, offset: &mut u64) -> Result<Report, Cause> {
    let mut reader = Reader::from_str(document);
    let mut format: Option<Box<dyn Format>> = None;
    let mut depth = 0;
    loop {
        *offset = reader.buffer_position();
        let event = reader.read_event().map_err(|error| match error {
            Error::Syntax(SyntaxError::InvalidBangMarkup) => ill_formed(error),
            Error::Syntax(unclosed) => Cause::Truncated(format!(" ({unclosed})")),
            other => ill_formed(other),
        })?;
        let has_root = format.is_some();
        match (event, format.as_mut().filter(|_| depth > 0)) {
            (Event::Start(_) | Event::Empty(_), Some(_)) if depth == MAX_DEPTH => return Err(Cause::TooDeep),
            (Event::Start(start), Some(format)) => {
                format.open(&Element::new(&start)?)?;
                depth += 1;
            }
            (Event::Empty(start), Some(format)) => {
                format.open(&Element::new(&start)?)?;
                format.close();
            }
            (Event::End(_), Some(format)) => {
                format.close();
                depth -= 1;
            }
            (Event::Text(piece), Some(format)) => format.text(&piece),
            (Event::CData(piece), Some(format)) => format.text(&piece),
            (Event::GeneralRef(name), Some(format)) => {
                format.text(resolve(&name, &mut [0; 4])?);
            }
            (Event::Eof, Some(_)) => {
                return Err(Cause::Truncated(" (its root element is never closed)".into()));
            }
            (Event::Start(_) | Event::Empty(_), None) if has_root => return Err(Cause::OutsideRoot),
            (Event::Start(start), None) => (format, depth) = (Some(open_root(&start, choose)?), 1),
            (Event::Empty(start), None) => format.insert(open_root(&start, choose)?).close(),
            (Event::Eof, None) => {
                let missing = || Cause::Truncated(" (it has no root element)".into());
                *offset = 0;
                return format.ok_or_else(missing)?.finish();
            }
            (Event::DocType(doctype), _) if doctype.contains("<!ENTITY") => {
                return Err(Cause::Entities);
            }
            (Event::Comment(_) | Event::Decl(_) | Event::PI(_) | Event::DocType(_), _) => {}
            (Event::Text(piece), None) if piece.trim().is_empty() => {}
            _ => return Err(Cause::OutsideRoot),
        }
    }
}

fn open_root(start: &BytesStart<'_>, choose: Choose) -> Result<Box<dyn Format>, Cause> {
    let root = Element::new(start)?;
    let mut format = choose(root.name)?;
    format.open(&root).map(|()| format)
}

/// Unlike quick-xml's own, keeps a message's line breaks and takes any character reference.
fn unescape(raw: Cow<'_, str>) -> Result<Cow<'_, str>, Cause> {
    // A lost quote would otherwise swallow the elements after it, failures included.
    if raw.contains('<') {
        return Err(ill_formed("`<` in an attribute's value"));
    }
    let Some((head, rest)) = raw.split_once('&') else {
        return Ok(raw);
    };
    let mut value = String::with_capacity(raw.len());
    value.push_str(head);
    for piece in rest.split('&') {
        let bare = || ill_formed("a bare `&` in an attribute's value");
        let (name, tail) = piece.split_once(';').ok_or_else(bare)?;
        value.push_str(resolve(name, &mut [0; 4])?);
        value.push_str(tail);
    }
    Ok(Cow::Owned(value))
}

/// Reporters write references that XML forbids, to control characters and to surrogates.
fn resolve<'a>(name: &str, buffer: &'a mut [u8; 4]) -> Result<&'a str, Cause> {
    let unknown = || ill_formed(format_args!("unknown reference `&{name};`"));
    let Some(number) = name.strip_prefix('#') else {
        return resolve_xml_entity(name).ok_or_else(unknown);
    };
    let code = match number.strip_prefix('x') {
        Some(hex) => u32::from_str_radix(hex, 16),
        None => number.parse(),
    };
    let character = char::from_u32(code.map_err(|_| unknown())?);
    Ok(character.unwrap_or(char::REPLACEMENT_CHARACTER).encode_utf8(buffer))
}

fn ill_formed(why: impl ToString) -> Cause {
    let why = why.to_string();
    Cause::IllFormed(text::brief(why.trim_start_matches("ill-formed document: ")))
}
