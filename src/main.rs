fn main() {
    // Not a return: that would wait for a thread that is still reading standard input.
    std::process::exit(benchyard::cli::main().into())
}
