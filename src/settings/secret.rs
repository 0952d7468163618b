//! Secrets: where they are, and which roles and jobs get those under `secrets`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::Settings;

const MAX_SECRET: usize = 1 << 20;

/// Where a secret is; its value never stands in a settings file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "`{ env: NAME }` or `{ file: PATH }`")]
pub struct Secret {
    env: Option<String>,
    pub(super) file: Option<PathBuf>,
}

impl Secret {
    pub fn reveal(&self) -> Result<String> {
        match (&self.env, &self.file) {
            (Some(name), None) => {
                std::env::var(name).with_context(|| format!("cannot read the server's variable {name}"))
            }
            (None, Some(path)) => {
                let bytes = crate::bounded::file(path, MAX_SECRET)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
                // A secret that is read amiss only shows as somebody else's refusal.
                ensure!(!malformed && !text.contains('\0'), "{} is not UTF-8 text; save it as UTF-8", path.display());
                // Blank lines at the end are the editor's, but a space may belong to the secret.
                let (secret, blank) = text.split_at(text.trim_end().len());
                Ok([secret, blank.split(['\r', '\n']).next().unwrap_or_default()].concat())
            }
            _ => bail!("a secret is written `{{ env: NAME }}` or `{{ file: PATH }}`, one of the two"),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RoleSecret {
    env: Option<String>,
    pub(super) file: Option<PathBuf>,
    #[serde(default)]
    roles: Vec<String>,
    #[serde(default)]
    jobs: Vec<String>,
}

impl RoleSecret {
    pub fn reveal(&self) -> Result<String> {
        Secret { env: self.env.clone(), file: self.file.clone() }.reveal()
    }
}

impl Settings {
    /// The value of a secret that a step of `role` names.
    pub fn secret_for(&self, role: &str, name: &str) -> Result<String> {
        self.granted(name, "role", role, |secret| &secret.roles)
    }

    pub fn secret_for_job(&self, job: &str, name: &str) -> Result<String> {
        self.granted(name, "job", job, |secret| &secret.jobs)
    }

    fn granted(&self, name: &str, kind: &str, to: &str, allowed: fn(&RoleSecret) -> &Vec<String>) -> Result<String> {
        let secret = self.secrets.get(name).with_context(|| {
            format!("the server has no secret {name}; add `{name}: {{ env: {name}, {kind}s: [{to}] }}` under `secrets` in its settings")
        })?;
        ensure!(
            allowed(secret).iter().any(|allowed| allowed == to),
            "secret {name} is not for {kind} {to}; add the {kind} to its `{kind}s` in the server's settings"
        );
        secret.reveal().with_context(|| format!("cannot get secret {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::load;

    #[test]
    fn a_secret_goes_only_to_its_roles() {
        let (dir, settings) = load("secrets: { KEY: { file: key, roles: [web] } }");
        std::fs::write(dir.path().join("key"), "\u{feff}hunter2\r\n").unwrap();
        let settings = settings.unwrap();
        assert_eq!(settings.secret_for("web", "KEY").unwrap(), "hunter2");
        assert!(settings.secret_for("db", "KEY").unwrap_err().to_string().contains("not for role db"));
    }

    #[test]
    fn a_bare_password_is_told_how_to_be_written_and_is_not_shown() {
        for text in ["secrets: { KEY: hunter2 }", "lab: { password: hunter2 }"] {
            let error = format!("{:#}", load(text).1.unwrap_err());
            assert!(error.contains("`{ env: NAME }`") && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_secret_file_is_read_exactly_or_not_at_all() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let reveal = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            Secret { env: None, file: Some(file.path().into()) }.reveal().map_err(|error| format!("{error:#}"))
        };
        assert_eq!(reveal(b"\xff\xfea\0\xe9\0\r\0\n\0").unwrap(), "aé");
        assert_eq!(reveal(b"a\nb \n  \n").unwrap(), "a\nb ");
        for (bytes, cause) in
            [(&b"a\xe9"[..], "not UTF-8"), (b"a\0b\0", "not UTF-8"), (&[b'a'; MAX_SECRET + 1], "than 1MiB")]
        {
            assert!(reveal(bytes).unwrap_err().contains(cause));
        }
    }
}
