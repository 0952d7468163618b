//! The lab: git objects become a validated, immutable [`Catalog`].
//!
//! A `source` yields files, `library` reads each one once, and `assemble` joins them into roles.

mod assemble;
mod attributes;
mod catalog;
mod dry_run;
mod fields;
mod graph;
mod image;
mod init;
mod libgit;
mod library;
mod mirror;
mod model;
mod node;
mod reads;
mod recipe;
mod remote;
mod render;
mod role;
mod schema;
mod source;
mod step;
#[cfg(test)]
mod tests;
mod variant;
mod version;

pub use catalog::Catalog;
pub use init::init;
pub use mirror::{Mirror, Resolved};
pub use model::*;
pub use remote::Remote;
pub use render::Scope;
pub use schema::schemas;
pub use variant::Variant;
