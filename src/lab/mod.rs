//! The lab: git objects become a validated, immutable [`Catalog`].
//!
//! A `source` yields files, `library` reads each one once, and `assemble` joins them into roles.

mod address;
pub mod apart;
mod assemble;
mod attributes;
mod bare;
mod catalog;
mod dry_run;
mod explain;
mod fields;
mod folder;
mod from;
mod graph;
mod history;
mod image;
mod init;
mod job;
mod libgit;
mod library;
mod mirror;
mod model;
mod node;
mod playbook;
mod prefix;
mod reads;
mod recipe;
mod remote;
mod render;
mod repositories;
mod role;
mod schema;
mod source;
mod step;
#[cfg(test)]
mod tests;
mod tree;
mod variant;
mod version;

pub use address::{Address, Hosts, OwnHosts, real_path};
pub use bare::{Bare, Ref};
pub use catalog::Catalog;
pub use explain::*;
pub use history::{Change, FileDifference, NewVersion};
pub use init::init;
pub use job::*;
pub use mirror::{Mirror, Resolved};
pub use model::*;
pub use playbook::{Playbook, Variable};
pub use prefix::{Prefix, service_name};
pub use remote::Remote;
pub use render::{Scope, is_plain};
pub use schema::schemas;
pub use tree::Tree;
pub use variant::Variant;
