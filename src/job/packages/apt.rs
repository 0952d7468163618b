//! APT's `Release` and `Packages` files.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};

use super::limits::PIECE;
use super::listed::{Checksum, Listed, Package, brief};
use super::unpack::SUFFIXES;
use crate::moment::Moment;

/// The kinds of checksum that count, the preferred first.
const HASHES: [&str; 2] = ["SHA256", "SHA512"];

/// Passes on each stanza's values of `fields`, empty for those that it lacks.
fn stanzas<const N: usize>(
    text: &mut dyn BufRead,
    fields: [&str; N],
    mut each: impl FnMut(&[String; N]) -> Result<()>,
) -> Result<()> {
    let (mut values, mut line) = ([const { String::new() }; N], Vec::new());
    // The stanza's first line, and the place of the field that is being read.
    let (mut start, mut field) = (None, None::<usize>);
    for number in 1_u64.. {
        line.clear();
        let length = Read::take(&mut *text, PIECE.0).read_until(b'\n', &mut line)?;
        ensure!((length as u64) < PIECE.0, "line {number} is over the limit of {PIECE}");
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii_end();
        match line {
            [] => {
                if let Some(start) = start.take() {
                    each(&values).with_context(|| format!("the entry at line {start}"))?;
                    values.iter_mut().for_each(String::clear);
                }
                if length == 0 {
                    break;
                }
            }
            [b'#', ..] => {}
            [b' ' | b'\t', more @ ..] if start.is_some() => {
                if let Some(value) = field.map(|field| &mut values[field]) {
                    value.extend(["\n", &String::from_utf8_lossy(more)]);
                    ensure!(value.len() as u64 <= super::limits::TOP_FILE.0, "the field at line {number} is too long");
                }
            }
            _ => {
                let colon = line.iter().position(|byte| !byte.is_ascii_graphic() || *byte == b':');
                let Some((name, [b':', value @ ..])) = colon.map(|colon| line.split_at(colon)) else {
                    bail!("line {number} is not `Field: value`: {:?}", brief(&String::from_utf8_lossy(line)));
                };
                start.get_or_insert(number);
                field = fields.iter().position(|field| field.as_bytes().eq_ignore_ascii_case(name));
                if let Some(field) = field {
                    ensure!(values[field].is_empty(), "line {number} repeats `{}` within one entry", fields[field]);
                    values[field].push_str(&String::from_utf8_lossy(value.trim_ascii_start()));
                }
            }
        }
    }
    Ok(())
}

pub fn packages(
    text: &mut dyn BufRead,
    wanted: &dyn Fn(&str) -> bool,
    found: &mut dyn FnMut(Package) -> Result<()>,
) -> Result<()> {
    let fields = ["Package", "Version", "Architecture", "Filename", "Size", HASHES[0], HASHES[1]];
    stanzas(text, fields, |[name, version, arch, path, size, sums @ ..]| {
        ensure!(!name.is_empty(), "it has no `Package`");
        if !wanted(name) {
            return Ok(());
        }
        let (kind, hex) = HASHES.iter().zip(sums).find(|(_, hex)| !hex.is_empty()).context("it has no `SHA256`")?;
        let size = size.parse().ok().context("it has no `Size`")?;
        let file = Listed { path: path.clone(), checksum: Checksum::parse(kind, hex)?, size: Some(size) };
        found(Package { name: name.clone(), version: version.clone(), arch: arch.clone(), file }.checked()?)
    })
}

pub struct Release {
    pub valid_until: Option<Moment>,
    by_hash: bool,
    /// Whether the index of each architecture also lists the packages for all.
    all_is_merged: bool,
    hash: &'static str,
    /// Their paths start at the `Release` file's folder.
    files: Vec<Listed>,
}

impl Release {
    pub fn parse(mut text: &[u8]) -> Result<Release> {
        let mut release = None;
        let fields = ["Valid-Until", "Acquire-By-Hash", "No-Support-for-Architecture-all", HASHES[0], HASHES[1]];
        stanzas(&mut text, fields, |[valid_until, by_hash, merged, sums @ ..]| {
            let Some((hash, lines)) = HASHES.into_iter().zip(sums).find(|(_, lines)| !lines.is_empty()) else {
                return Ok(());
            };
            let file = |line: &str| {
                let [hex, size, path] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                    bail!("{:?} is not a checksum, a size and a path", brief(line));
                };
                let size = size.parse().ok().with_context(|| format!("{:?} is not a size", brief(size)))?;
                Ok(Listed { path: path.into(), checksum: Checksum::parse(hash, hex)?, size: Some(size) })
            };
            release = Some(Release {
                valid_until: (!valid_until.is_empty()).then(|| date(valid_until)).transpose()?,
                by_hash: by_hash == "yes",
                all_is_merged: merged == "Packages",
                hash,
                files: lines.trim().lines().map(file).collect::<Result<_>>()?,
            });
            Ok(())
        })?;
        release.context("it lists no files under `SHA256` or `SHA512`")
    }

    /// For each index, the places where it may be, the best first. A flat repository has no component.
    pub fn indexes(&self, folder: &str, component: Option<&str>, arch: &str) -> Result<Vec<Vec<(String, Listed)>>> {
        let places = |below: &str| -> Vec<_> {
            let listed = |suffix| self.files.iter().find(|file| file.path == format!("{below}Packages{suffix}"));
            let places = |file: &Listed| {
                let named = format!("{folder}{}", file.path);
                let hashed = format!("{folder}{below}by-hash/{}/{}", self.hash, file.checksum.hex);
                let paths = self.by_hash.then_some(hashed).into_iter().chain([named.clone()]);
                paths.map(|path| (named.clone(), Listed { path, ..file.clone() })).collect::<Vec<_>>()
            };
            SUFFIXES.into_iter().filter_map(listed).flat_map(places).collect()
        };
        let below = |arch| component.map(|component| format!("{component}/binary-{arch}/")).unwrap_or_default();
        let mut indexes = vec![places(&below(arch))];
        if component.is_some() && (!self.all_is_merged || indexes[0].is_empty()) {
            indexes.push(places(&below("all")));
        }
        indexes.retain(|places| !places.is_empty());
        ensure!(!indexes.is_empty(), "it lists no {:?}; check the job's `component`", below(arch) + "Packages");
        Ok(indexes)
    }
}

fn date(text: &str) -> Result<Moment> {
    // RFC 2822 has no `UTC`, which is what APT's tools write.
    let rfc = text.strip_suffix("UTC").or(text.strip_suffix('Z')).map_or(text.into(), |rest| format!("{rest}+0000"));
    let parsed = jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true).parse_timestamp(rfc);
    Ok(Moment::from_micros(parsed.ok().with_context(|| format!("{:?} is not a date", brief(text)))?.as_microsecond()))
}
