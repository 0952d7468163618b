//! The lab: git objects become a validated, immutable [`Catalog`].

mod model;

pub use model::*;
