//! API tests from traffic: recorded exchanges are sieved down to cases, which are replayed against a target.
//!
//! `record`, `har` and `gor` give `Raw` exchanges. `decode` and `redact` make each a `Case`, the
//! `sieve` keeps those that differ, and `folder` has the files.

mod case;
mod decode;
mod difference;
mod distance;
mod endpoint;
mod folder;
mod gor;
mod har;
mod proto;
mod record;
mod recording;
mod redact;
mod replay;
mod sieve;
mod target;
#[cfg(test)]
mod tests;

pub use proto::{MessageTypes, Protos};
pub use record::record;
pub use recording::{Recording, Totals};
pub use redact::Redactor;
pub use replay::Replay;
pub use target::Target;
