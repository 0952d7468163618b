//! Reads a result file, then hides the secrets in it and in what was read. In the other order, a
//! secret such as `failure` would change the verdict.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use benchyard_agent::mask::Mask;
use tokio::sync::Semaphore;

use crate::results::{self, Report};

/// Reading a file takes several times its size in memory.
static PARSERS: Semaphore = Semaphore::const_new(2);

/// What XML writers make of the characters that they don't agree on.
const ESCAPES: [(char, &[&str]); 3] =
    [('>', &[">", "&gt;"]), ('"', &["\"", "&quot;", "&#34;", "&#x22;"]), ('\'', &["'", "&apos;", "&#39;", "&#x27;"])];

pub async fn parse(file: PathBuf, secrets: Vec<String>) -> Result<Report> {
    let turn = PARSERS.acquire().await?;
    tokio::task::spawn_blocking(move || {
        let (_turn, report) = (turn, results::read(&file));
        if secrets.is_empty() {
            return report;
        }
        let mut mask = Mask::new(&secrets.iter().flat_map(|secret| spellings(secret)).collect::<Vec<_>>());
        let masked = mask_file(&file, &mut mask).inspect_err(|_| _ = fs::remove_file(&file))?;
        report.map(|report| mask_report(report, masked, &mut mask))
    })
    .await?
}

fn spellings(secret: &str) -> BTreeSet<String> {
    let mut all = BTreeSet::from([secret.replace('&', "&amp;").replace('<', "&lt;")]);
    for (character, escapes) in ESCAPES {
        all = all.iter().flat_map(|text| escapes.iter().map(move |escape| text.replace(character, escape))).collect();
    }
    all.insert(secret.into());
    all
}

/// Returns the file's new content if it held a secret. One that is too large to be read is removed.
fn mask_file(file: &Path, mask: &mut Mask) -> Result<Option<Vec<u8>>> {
    if file.metadata()?.len() > results::MAX_FILE_BYTES {
        fs::remove_file(file)?;
        return Ok(None);
    }
    let content = fs::read(file)?;
    let masked = results::edit_text(&content, |text| mask.push(text, true).into_owned());
    if masked == content {
        return Ok(None);
    }
    fs::write(file, &masked)?;
    Ok(Some(masked))
}

fn texts(report: &mut Report) -> impl Iterator<Item = &mut String> {
    let tests = report.tests.iter_mut();
    let of_tests = tests.flat_map(|test| [&mut test.suite, &mut test.name, &mut test.message, &mut test.details]);
    of_tests.chain(&mut report.aborted)
}

fn mask_report(mut report: Report, masked_file: Option<Vec<u8>>, mask: &mut Mask) -> Report {
    // A long text may have been cut within a secret, whose rest no mask would know.
    let is_cut = |text: &String| text.contains(results::CUT);
    if let Some(file) = masked_file
        && texts(&mut report).any(|text| is_cut(text))
        && let Ok(mut masked) = results::parse(&file)
        && masked.counts() == report.counts()
    {
        for (text, masked) in texts(&mut report).zip(texts(&mut masked)).filter(|(text, _)| is_cut(text)) {
            *text = std::mem::take(masked);
        }
    }
    for text in texts(&mut report) {
        *text = String::from_utf8_lossy(&mask.push(text.as_bytes(), true)).into();
    }
    report
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(message: &str) -> String {
        format!("<testsuite><testcase><failure message=\"{message}\"/></testcase></testsuite>")
    }

    /// The failure's message, and what is left in the file.
    async fn masked(content: impl AsRef<[u8]>, secret: &str) -> (String, Vec<u8>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        let report = parse(file.path().into(), vec![secret.into()]).await.unwrap();
        assert_eq!(report.counts().failed, 1);
        (report.tests[0].message.clone(), fs::read(&file).unwrap())
    }

    #[tokio::test]
    async fn a_secret_is_hidden_however_it_is_escaped() {
        for written in ["a&amp;&gt;&quot;&apos;", "a&amp;&gt;&quot;'", "a&amp;&gt;&#34;&#39;", "a&amp;>&quot;'"] {
            assert_eq!(masked(failure(written), "a&>\"'").await, ("***".into(), failure("***").into()), "{written}");
        }
    }

    #[tokio::test]
    async fn a_secret_is_hidden_in_any_encoding() {
        let encodings: [fn(String) -> Vec<u8>; 3] = [
            |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            |text| format!("<?xml version='1.0' encoding='ISO-8859-1'?>{text}").chars().map(|c| c as u8).collect(),
        ];
        for encode in encodings {
            assert_eq!(masked(encode(failure("é clé")), "clé").await, ("é ***".into(), encode(failure("é ***"))));
        }
    }

    #[tokio::test]
    async fn a_text_that_is_cut_keeps_no_part_of_a_secret() {
        let (start, secret) = ("a".repeat(2030), "0123456789".repeat(4));
        assert_eq!(masked(failure(&format!("{start}{secret}")), &secret).await.0, format!("{start}***"));
    }

    #[tokio::test]
    async fn a_secret_changes_no_outcome() {
        assert!(masked(failure(&"a".repeat(3000)), "failure").await.0.starts_with("aaa"));
    }
}
