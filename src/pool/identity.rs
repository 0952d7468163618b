//! What makes each bench itself. Keys are made here: a guest takes too long over it.

use anyhow::Result;
use benchyard_agent::protocol::{HostKey, Identity, KernelIdentity};
use ssh_key::getrandom::SysRng;
use ssh_key::rand_core::UnwrapErr;
use ssh_key::{Algorithm, EcdsaCurve, LineEnding, PrivateKey};

use crate::ids::{BenchId, random};
use crate::provider::MachineKind;

/// The role's name as far as a host name allows it, then the bench's id.
pub fn hostname(role: &str, bench: BenchId) -> String {
    let role: String =
        role.chars().take(40).map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' }).collect();
    format!("{}-{}", role.trim_start_matches('-'), bench.to_string().trim_start_matches("b-"))
        .trim_start_matches('-')
        .into()
}

pub fn fresh(hostname: &str, kind: MachineKind) -> Result<Identity> {
    let key = |(kind, algorithm): (&str, Algorithm)| {
        let key = PrivateKey::random(&mut UnwrapErr(SysRng), algorithm)?;
        Ok(HostKey {
            kind: kind.into(),
            private: key.to_openssh(LineEnding::LF)?.to_string(),
            public: key.public_key().to_openssh()?,
        })
    };
    let algorithms = [("ed25519", Algorithm::Ed25519), ("ecdsa", Algorithm::Ecdsa { curve: EcdsaCurve::NistP256 })];
    // Unoptimised, making keys would take most of a simulation's time.
    #[cfg(test)]
    let algorithms = algorithms.into_iter().filter(|_| !crate::seeded::is_on());
    Ok(Identity {
        hostname: hostname.into(),
        machine_id: hex::encode(random::<16>()),
        host_keys: algorithms.into_iter().map(key).collect::<Result<_>>()?,
        kernel: match kind {
            MachineKind::Vm => {
                Some(KernelIdentity { since_epoch: std::time::UNIX_EPOCH.elapsed()?, entropy: random() })
            }
            MachineKind::Container => None,
        },
    })
}
