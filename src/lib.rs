//! Benchyard's server and command line. `docs/architecture.md` is the map.

pub mod lab;
pub mod results;
pub mod units;
pub mod yaml;
