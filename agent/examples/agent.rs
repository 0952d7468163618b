fn main() -> std::process::ExitCode {
    benchyard_agent::main()
}
