//! Builds the agent as a static program, for the server to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    for path in
        ["agent", "Cargo.toml", "Cargo.lock", "migrations", "images", "jobs", "recipes", "roles", "static", "templates"]
    {
        println!("cargo::rerun-if-changed={path}");
    }
    let var = |name| env::var(name).expect("cargo sets this variable");
    let target = var("TARGET");
    // A folder of its own, because the outer cargo holds the lock on the usual one.
    // It is the profile's, so that clippy and the tests share one build.
    let dir =
        PathBuf::from(var("OUT_DIR")).ancestors().nth(4).expect("OUT_DIR is inside a profile's folder").join("agent");
    let status = Command::new(var("CARGO"))
        .args(["build", "--locked", "--package=benchyard-agent", "--examples"])
        // Naming the target keeps +crt-static away from procedural macros.
        .args(["--profile=agent", "--target", &target])
        .env("CARGO_TARGET_DIR", &dir)
        .env("CARGO_BUILD_BUILD_DIR", &dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot start cargo to build the agent");
    assert!(status.success(), "cannot build the agent; it needs the static C library (libc6-dev)");
    println!("cargo::rustc-env=BENCHYARD_GUEST_PROGRAMS={}", dir.join(target).join("agent/examples").display());
}
