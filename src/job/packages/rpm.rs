//! RPM's `repomd.xml` and primary index.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::{BytesStart, Event};

use super::limits::{PIECE, XML_DEPTH};
use super::listed::{Checksum, Listed, Package};

/// A child of the root. Its children's texts are under their names, attributes under `ELEMENT@NAME`.
#[derive(Default)]
struct Record(HashMap<String, String>);

const ELEMENTS: [&str; 7] = ["data", "name", "arch", "version", "checksum", "location", "size"];
const ATTRIBUTES: [&str; 7] = ["type", "epoch", "ver", "rel", "href", "xml:base", "package"];

impl Record {
    fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", |value| value.trim())
    }

    /// Returns the element's name, if it is one that matters.
    fn open(&mut self, element: &BytesStart) -> Result<Option<&'static str>> {
        let Some(name) = ELEMENTS.into_iter().find(|name| *name == element.local_name().into_inner()) else {
            return Ok(None);
        };
        for attribute in element.attributes().with_checks(false) {
            let attribute = attribute?;
            let key = attribute.key.into_inner();
            if ATTRIBUTES.contains(&key) {
                self.0.insert(format!("{name}@{key}"), unescape(&attribute.value)?.into());
            }
        }
        Ok(Some(name))
    }

    fn file(&self, size: &str) -> Result<Listed> {
        let (base, href) = (self.get("location@xml:base"), self.get("location@href"));
        Ok(Listed {
            path: if base.is_empty() { href.into() } else { format!("{}/{href}", base.trim_end_matches('/')) },
            checksum: Checksum::parse(self.get("checksum@type"), self.get("checksum"))?,
            size: self.get(size).parse().ok(),
        })
    }
}

fn records(text: &mut dyn BufRead, root: &str, mut each: impl FnMut(&Record) -> Result<()>) -> Result<()> {
    let (mut reader, mut buffer) = (Reader::from_reader(Read::take(text, 0)), Vec::new());
    reader.config_mut().expand_empty_elements = true;
    let (mut depth, mut record, mut inside) = (0, Record::default(), None);
    loop {
        buffer.clear();
        // The reader would gather a piece of any length.
        reader.get_mut().set_limit(PIECE.0);
        let (at, event) = (reader.buffer_position(), reader.read_event_into(&mut buffer));
        ensure!(reader.get_ref().limit() > 0, "the tag or text at byte {at} is over the limit of {PIECE}");
        match event.with_context(|| format!("at byte {at}"))? {
            Event::Start(element) => {
                depth += 1;
                ensure!(depth <= XML_DEPTH, "its elements nest deeper than {XML_DEPTH}");
                ensure!(depth > 1 || element.local_name().into_inner() == root, "its root element is not <{root}>");
                inside = if matches!(depth, 2 | 3) { record.open(&element)?.filter(|_| depth == 3) } else { None };
            }
            Event::Text(piece) => {
                if let Some(name) = inside {
                    record.0.insert(name.into(), piece.to_string());
                }
            }
            Event::End(_) => {
                (depth, inside) = (depth - 1, None);
                match depth {
                    0 => return Ok(()),
                    1 => each(&std::mem::take(&mut record)).with_context(|| format!("the entry before byte {at}"))?,
                    _ => {}
                }
            }
            Event::Eof => bail!("it ends before </{root}>"),
            _ => {}
        }
    }
}

/// Where `repomd.xml` says that the primary index is.
pub fn primary(mut repomd: &[u8]) -> Result<Listed> {
    let mut primary = None;
    records(&mut repomd, "repomd", |record| {
        if record.get("data@type") == "primary" {
            primary = Some(record.file("size")?);
        }
        Ok(())
    })?;
    primary.context("it lists no primary index")
}

/// A `repomd.xml` for a repository with only this primary index.
pub fn repomd(path: &str, Checksum { kind, hex, .. }: &Checksum) -> String {
    format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<repomd xmlns="http://linux.duke.edu/metadata/repo">
<data type="primary"><checksum type="{kind}">{hex}</checksum><location href="{path}"/></data>
</repomd>
"#
    )
}

pub fn packages(
    text: &mut dyn BufRead,
    wanted: &dyn Fn(&str) -> bool,
    found: &mut dyn FnMut(Package) -> Result<()>,
) -> Result<()> {
    records(text, "metadata", |record| {
        let name = record.get("name");
        ensure!(!name.is_empty(), "it has no <name>");
        if !wanted(name) {
            return Ok(());
        }
        let [epoch, version, release] = ["version@epoch", "version@ver", "version@rel"].map(|key| record.get(key));
        ensure!(!version.is_empty() && !release.is_empty(), "it has no <version> with `ver` and `rel`");
        let epoch = if matches!(epoch, "" | "0") { String::new() } else { format!("{epoch}:") };
        let (version, file) = (format!("{epoch}{version}-{release}"), record.file("size@package")?);
        found(Package { name: name.into(), version, arch: record.get("arch").into(), file }.checked()?)
    })
}
