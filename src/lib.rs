//! Benchyard's server and command line. `docs/architecture.md` is the map.

mod bounded;
pub mod cli;
#[cfg(test)]
#[path = "../tests/shared/fuzz.rs"]
mod fuzz;
pub mod guest;
pub mod ids;
pub mod installation;
pub mod job;
pub mod lab;
pub mod moment;
pub mod peers;
pub mod people;
pub mod pool;
pub mod progress;
pub mod provider;
pub mod recipe;
pub mod results;
#[cfg(test)]
mod seeded;
pub mod settings;
pub mod storage;
pub mod store;
pub mod term;
pub mod traffic;
pub mod units;
pub mod web;
pub mod yaml;
