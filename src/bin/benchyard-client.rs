//! `benchyard` without the commands that need libvirt or git, for CI runners.

fn main() {
    std::process::exit(benchyard::cli::client_main().into())
}
