//! Reads `images/NAME.yaml`.

use std::collections::BTreeSet;

use super::fields::{Field, Fields};
use super::{Bootstrap, ContainerImage, Download, Image, ImageSource, VmImage};

pub const KEYS: &[&str] = &["description", "bootstrap", "vm", "container"];
pub const BOOTSTRAP_KEYS: &[&str] = &["debian", "packages"];
pub const VM_KEYS: &[&str] = &["disk", "sha256", "kernel", "initrd", "cmdline"];

pub fn read(name: &str, root: Field<'_>) -> Option<Image> {
    let fields = root.map(KEYS)?;
    fields.read("description", Field::text);
    let ready_made = fields.get("vm").or(fields.get("container"));
    let source = match (fields.get("bootstrap"), ready_made) {
        (Some(field), None) => ImageSource::Bootstrap(bootstrap(field)?),
        (None, Some(_)) => {
            ImageSource::ReadyMade { vm: fields.read("vm", vm), container: fields.read("container", container) }
        }
        (Some(_), Some(other)) => {
            return other
                .refuse(format!("`bootstrap` already builds for VMs and containers; remove it or `{}`", other.key));
        }
        (None, None) => return fields.lacks("an image needs `bootstrap`, `vm` or `container`"),
    };
    Some(Image { name: name.to_owned(), source })
}

/// These words reach command lines, where a leading `-` would make them options.
fn is_word(text: &str, also: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || also.contains(c))
}

pub fn is_package(text: &str) -> bool {
    is_word(text, ".+-_:=~^*/@")
}

pub const PACKAGE: &str = "a package; write `name` or `name=version`, and several as `[a, b]`";

fn bootstrap(field: Field<'_>) -> Option<Bootstrap> {
    let fields = field.map(BOOTSTRAP_KEYS)?;
    let packages = fields.list("packages", |item| item.text_that(is_package, PACKAGE));
    let Some(suite) = fields.get("debian") else {
        return fields.lacks("`bootstrap` needs a suite; add `debian: bookworm`");
    };
    let suite = suite.text_that(|text| is_word(text, "-."), "a suite, such as `bookworm`")?;
    Some(Bootstrap {
        debian: suite.to_owned(),
        packages: BTreeSet::from_iter(packages).into_iter().map(str::to_owned).collect(),
    })
}

fn vm(field: Field<'_>) -> Option<VmImage> {
    let fields = field.map(VM_KEYS)?;
    let kernel = fields.read("kernel", boot_file);
    let initrd = fields.read("initrd", boot_file);
    let cmdline = fields.read("cmdline", Field::text).map(str::to_owned);
    for key in ["initrd", "cmdline"] {
        if let Some(field) = fields.get(key).filter(|_| !fields.has("kernel")) {
            field.complain(format!("`{key}` has no effect without `kernel`; add one"));
        }
    }
    let disk = located(fields, "disk")?;
    Some(VmImage { disk, kernel, initrd, cmdline })
}

fn boot_file(field: Field<'_>) -> Option<Download> {
    if !field.is_map() {
        return download(field, None, "write `{ url: ..., sha256: ... }`");
    }
    let fields = field.map(&["url", "path", "sha256"])?;
    match (fields.has("url"), fields.has("path")) {
        (true, true) => field.refuse("give either `url` or `path`, not both"),
        (false, true) => located(fields, "path"),
        (_, false) => located(fields, "url"),
    }
}

fn container(field: Field<'_>) -> Option<ContainerImage> {
    if field.is_map() {
        return located(field.map(&["rootfs", "sha256"])?, "rootfs").map(ContainerImage::Rootfs);
    }
    let reference = field.text_that(
        |text| is_word(text, "._-/:@") && !text.contains("://"),
        "a reference like `docker.io/library/debian:12`; for an archive write `{ rootfs: ... }`",
    )?;
    Some(ContainerImage::Reference(reference.to_owned()))
}

/// The file at `key`, with the `sha256` beside it.
fn located(fields: Fields<'_>, key: &str) -> Option<Download> {
    match fields.get(key) {
        Some(location) => download(location, fields.get("sha256"), "add `sha256` beside it"),
        None => fields.lacks(&format!("`{}` needs `{key}`", fields.whole.key)),
    }
}

fn download(location: Field<'_>, sha256: Option<Field<'_>>, mend: &str) -> Option<Download> {
    let is_url = |text: &str| {
        let rest = text.strip_prefix("https://").or(text.strip_prefix("http://"));
        rest.is_some_and(|rest| !rest.is_empty() && !rest.contains(char::is_whitespace))
    };
    let is_sum = |text: &str| text.len() == 64 && text.bytes().all(|b| b.is_ascii_hexdigit());
    let sum = sha256.and_then(|sum| sum.text_that(is_sum, "64 hex digits, as `sha256sum` prints"));
    let text = location.text_that(
        |text| is_url(text) || (text.starts_with('/') && !text.contains(char::is_control)),
        "an http(s) URL or an absolute path on the server",
    )?;
    if is_url(text) && sha256.is_none() {
        return location.refuse(format!("a URL needs a checksum; {mend}"));
    }
    Some(Download { location: text.to_owned(), sha256: sum.map(str::to_ascii_lowercase) })
}
