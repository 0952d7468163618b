//! OpenPGP signatures, checked by `gpgv` as apt does it.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use tokio::process::Command;

const PATIENCE: Duration = Duration::from_secs(30);
const MESSAGE: &str = "-----BEGIN PGP SIGNED MESSAGE-----";

/// The text of a clear-signed file, unchecked. One that isn't signed is all text.
pub fn clear_text(file: &[u8]) -> Result<Vec<u8>> {
    if !file.starts_with(MESSAGE.as_bytes()) {
        return Ok(file.into());
    }
    let (file, mut text) = (String::from_utf8_lossy(file), String::new());
    for line in file.lines().skip_while(|line| !line.trim().is_empty()).skip(1) {
        if line.trim_end() == "-----BEGIN PGP SIGNATURE-----" {
            return Ok(text.into());
        }
        text.extend([line.strip_prefix("- ").unwrap_or(line), "\n"]);
    }
    bail!("it ends before its signature")
}

/// gpgv reads only binary keys, and most are published armoured.
fn keyring(key: &Path) -> Result<Vec<u8>> {
    let file = std::fs::read(key)?;
    let text = String::from_utf8_lossy(&file);
    let decode = |block: &str| {
        let lines = block.lines().map(str::trim).take_while(|line| !line.starts_with(['=', '-']));
        base64::engine::general_purpose::STANDARD.decode(lines.filter(|line| !line.contains(':')).collect::<String>())
    };
    let blocks: Vec<_> =
        text.split("-----BEGIN PGP PUBLIC KEY BLOCK-----").skip(1).map(decode).collect::<Result<_, _>>()?;
    Ok(if blocks.is_empty() { file } else { blocks.concat() })
}

/// Returns the text that one of the keys has signed. Without `detached`, the file is clear-signed.
pub async fn verify(key: &Path, file: &[u8], detached: Option<&[u8]>) -> Result<Vec<u8>> {
    let keyring = keyring(key).with_context(|| format!("cannot read the key {}", key.display()))?;
    let home = tempfile::tempdir()?;
    for (name, content) in [("keys.gpg", &keyring[..]), ("file", file), ("signature", detached.unwrap_or_default())] {
        std::fs::write(home.path().join(name), content)?;
    }
    let mut gpgv = Command::new("gpgv");
    gpgv.args(["--homedir=.", "--keyring=./keys.gpg", "--status-fd=1"]);
    match detached {
        Some(_) => gpgv.args(["signature", "file"]),
        None => {
            // Any other form of message may be compressed, and unpack to any size.
            ensure!(file.starts_with(MESSAGE.as_bytes()), "it is not signed");
            gpgv.args(["--output=text", "file"])
        }
    };
    let ran = gpgv.current_dir(&home).stdin(Stdio::null()).kill_on_drop(true).output();
    let ran = tokio::time::timeout(PATIENCE, ran).await.context("gpgv did not finish")?;
    let status =
        String::from_utf8_lossy(&ran.context("cannot start gpgv; install it on the server")?.stdout).into_owned();
    let said = |word: &str| status.lines().find_map(|line| line.strip_prefix("[GNUPG:] ")?.strip_prefix(word));

    // Not the exit status: an archive may sign with several keys, of which one known is enough.
    ensure!(said("BADSIG ").is_none(), "its signature does not match its content");
    ensure!(said("ERROR proc_pkt.plaintext").is_none(), "it holds more than one message");
    if said("GOODSIG ").and(said("VALIDSIG ")).is_none() {
        let key = key.display();
        ensure!(said("EXPKEYSIG ").or(said("EXPSIG ")).is_none(), "its signature, or the key in {key}, has expired");
        ensure!(said("REVKEYSIG ").is_none(), "the key in {key} has been revoked");
        let signer = said("NO_PUBKEY ").context("it has no signature that gpgv can read")?;
        bail!("it is signed by the key {signer}, which is not in {key}");
    }
    // What gpgv has checked, so that nothing around it counts.
    Ok(if detached.is_some() { file.into() } else { std::fs::read(home.path().join("text"))? })
}
