//! The cases' files, one for each endpoint.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::case::Case;

const MAX_FILE: usize = 512 << 20;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CaseFile {
    /// Such as `GET /books/{id}`.
    pub endpoint: String,
    /// Places in its responses that are not compared at all.
    #[serde(default)]
    pub ignore: Vec<String>,
    pub cases: Vec<Case>,
    /// Of the rest as it was recorded, which tells whether somebody has edited it.
    #[serde(default)]
    checksum: String,
}

fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}

impl CaseFile {
    /// Through the text that is written, in which a number or a time may be shorter.
    pub fn new(endpoint: &str, cases: Vec<Case>) -> Result<CaseFile> {
        let cases = serde_json::from_str(&serde_json::to_string(&cases)?)?;
        let file = CaseFile { endpoint: endpoint.into(), ignore: Vec::new(), cases, checksum: String::new() };
        Ok(CaseFile { checksum: file.sum(), ..file })
    }

    /// The same after an editor or git has changed only its layout.
    fn sum(&self) -> String {
        digest(&serde_json::json!([self.endpoint, self.ignore, self.cases]).to_string())
    }

    pub fn is_as_recorded(&self) -> bool {
        self.checksum == self.sum()
    }

    pub fn read(path: &Path) -> Result<CaseFile> {
        let read =
            || anyhow::Ok(serde_json::from_str(&encoding_rs::UTF_8.decode(&crate::bounded::file(path, MAX_FILE)?).0)?);
        read().with_context(|| format!("cannot read the cases in {}", path.display()))
    }

    /// The hash keeps apart what differs only in signs or letter case.
    pub fn name(&self) -> String {
        let words: Vec<_> =
            self.endpoint.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        format!("{:.100}-{:.6}.json", words.join("-"), digest(&self.endpoint))
    }

    /// It appears whole or not at all.
    pub fn write(&self, path: &Path) -> Result<()> {
        use std::os::unix::fs::PermissionsExt;
        let write = || {
            let folder = path.parent().context("it is in no folder")?;
            let mut file =
                tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
            file.write_all((serde_json::to_string_pretty(self)? + "\n").as_bytes())?;
            anyhow::Ok(file.persist(path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read the folder {}", folder.display()))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")));
    files.sort();
    Ok(files)
}
