//! Benchyard's server and command line. `docs/architecture.md` is the map.

mod bounded;
pub mod cli;
#[cfg(test)]
#[path = "../tests/shared/fuzz.rs"]
mod fuzz;
pub mod guest;
pub mod ids;
pub mod job;
pub mod lab;
pub mod moment;
pub mod people;
pub mod pool;
pub mod progress;
pub mod provider;
pub mod recipe;
pub mod results;
pub mod settings;
pub mod store;
pub mod term;
pub mod units;
pub mod web;
pub mod yaml;
