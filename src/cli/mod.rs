//! The command line. Data goes to stdout and progress to stderr.

mod access;
mod backup;
mod client;
mod copy;
mod doctor;
mod exec;
mod explain;
mod forward;
mod jobs;
mod lab;
mod lease;
mod monitors;
mod outbox;
mod pools;
mod power;
mod providers;
mod reliability;
mod report;
mod run;
mod runs;
mod screen;
mod serve;
mod ssh;
mod traffic;
mod upload;
mod versions;

use anyhow::Result;
use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::ids::RunId;
use crate::job::ERRORED;
use crate::pool::Change;
use client::Client;

/// Clean, configured machines for CI jobs and testers.
///
/// Commands that talk to a server read BENCHYARD_URL and BENCHYARD_TOKEN, or what `login` stored.
#[derive(Parser)]
#[command(name = "benchyard", version)]
struct Arguments {
    /// Print lists, leases, runs, problems and counts as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a starter lab, committed to git, and the server's settings
    Init(lab::Init),
    /// Validate a lab, with no server
    Check(lab::Check),
    /// Show a role's recipes in order, and where each attribute was set
    Explain(explain::Explain),
    /// List a role's versions, or show what changed in one
    Versions(versions::Versions),
    /// Run the server
    Serve(serve::Serve),
    /// Try the lab, the database, the storage and each provider, and say what to mend
    Doctor(serve::Config),
    /// Remove a stopped server's machines and snapshots; runs and settings stay
    Purge(serve::Purge),
    /// Write the database, logs and artifacts to a file, while the server runs
    Backup(backup::Backup),
    /// Bring back a backup, while no server runs
    Restore(backup::Restore),
    /// Move a stopped server's SQLite database to the `database` in its settings
    MoveToPostgres(serve::Config),
    /// Store a server's address and token
    Login(client::Login),
    /// Lease a bench, upload, run a command, collect its results, recycle the bench
    Run(Box<run::Run>),
    /// Lease one bench of each role, all or none
    Lease(lease::Lease),
    /// Run a command on a leased bench
    Exec(exec::Exec),
    /// Open a terminal on a leased bench
    Shell(exec::Shell),
    /// Copy a file or a tree to or from a leased bench
    Cp(copy::Copy),
    /// Make ports of a leased bench reachable on this machine's loopback
    Forward(forward::Forward),
    /// Reboot a leased bench, and wait until it is ready again
    Reboot(power::Bench),
    /// Shut a leased bench down; it keeps its files, and frees its CPUs and memory
    Stop(power::Bench),
    /// Start a stopped bench
    #[command(subcommand)]
    Power(power::Power),
    /// Replace a leased bench with a clean one, under the same name and lease
    Reset(power::Bench),
    /// Print the end of a leased VM's serial console
    Console(power::Bench),
    /// Print the ssh_config with which ssh, scp, rsync and Ansible reach leased benches
    SshConfig,
    #[command(hide = true)]
    SshProxy(ssh::Proxy),
    #[command(hide = true, name = crate::lab::apart::COMMAND)]
    RenderTemplate,
    /// Make a lease last longer
    Extend(lease::Extend),
    /// Let a colleague use a lease's benches
    Share(lease::Share),
    /// Give a lease back; its benches are destroyed
    Release {
        /// Its id or name, or one of its benches'
        lease: String,
    },
    /// Show each role's pool
    Pools,
    /// List all benches
    Benches,
    /// List the waiting and active leases
    Leases,
    /// Show each provider's health and use
    Providers,
    /// List the servers that share the database
    Servers,
    /// List the lab's jobs, with their problems
    Jobs,
    /// Start a job, and print the id of each cell's run
    Start(jobs::Start),
    /// Repeat a job's run, with the same commit, package and role version
    Rerun(jobs::Rerun),
    /// Repeat a job's run on fresh benches, and measure how often it fails
    Repeat(reliability::Repeat),
    /// Show a test's outcomes across runs
    History(reliability::History),
    /// Show how reliable runs are, each level's figures, and the flakiest tests
    Reliability(crate::web::reliability::ReliabilityWish),
    /// List, set, lift and export the tests whose failures don't count
    #[command(subcommand)]
    Quarantine(reliability::Quarantines),
    /// Show every monitor's runners
    Monitors,
    /// Restart, pause or silence a monitor's runners
    Runner(monitors::Runner),
    /// List the open incidents
    Incidents(crate::web::monitors::IncidentFilter),
    /// Say that you attend to an incident
    Acknowledge { incident: crate::ids::IncidentId },
    /// Stop a job from starting runs, or let it again
    Pause(jobs::Pause),
    /// List runs, newest first
    Runs(runs::Runs),
    /// Print a run's output, or the log of a role's latest build
    Logs(runs::Logs),
    /// Fetch a run's result files and artifacts
    Download(runs::Download),
    /// Cancel a run
    Cancel { run: RunId },
    /// Let a fork's request run, at this run's commit only and without secrets
    Approve { run: RunId },
    /// Build a role anew, while its present snapshot keeps serving
    Rebuild { role: String },
    /// Empty a provider for maintenance; no lease ends for it
    Drain(providers::Drain),
    /// Destroy a provider's machines that a restored database doesn't know; somebody may be using them
    Sweep { provider: String },
    /// Make, list and change accounts
    #[command(subcommand)]
    User(access::Users),
    /// Show who did what, newest first
    Audit(crate::web::accounts::AuditFilter),
    /// Make, list and revoke tokens
    #[command(subcommand)]
    Token(access::Tokens),
    /// Show the quotas, or set how many benches a user or a token may have at a time
    Quota(access::Quota),
    /// Print a finished run's tests as one JUnit file
    Junit { run: RunId },
    /// List the messages to the outside, send a test message, or try one again
    Outbox(outbox::Outbox),
    /// Summarise JUnit, TRX and TAP files, with no server
    Report(report::Report),
    /// Make API tests from recorded traffic, and replay them
    #[command(subcommand)]
    Traffic(Box<traffic::Traffic>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// The commands that need libvirt, git or a database.
const NOT_IN_CLIENT: [&str; 9] =
    ["init", "check", "explain", "serve", "doctor", "purge", "backup", "restore", "move-to-postgres"];

/// Returns the exit status.
pub fn main() -> u8 {
    crate::lab::apart::enable();
    start(Arguments::command(), dispatch_all)
}

/// Nothing that this reaches calls libvirt or libgit2, so the linker leaves them out.
pub fn client_main() -> u8 {
    let hide = |usage: clap::Command, name| usage.mut_subcommand(name, |command| command.hide(true));
    start(NOT_IN_CLIENT.into_iter().fold(Arguments::command(), hide), dispatch)
}

fn start(usage: clap::Command, dispatch: impl AsyncFnOnce(Arguments) -> Result<u8>) -> u8 {
    // These pass on a command's status, so their own failures need one that stands apart.
    let passes_status = std::env::args_os().skip(1).find(|word| word != "--json").is_some_and(|word| {
        ["run", "exec", "shell", "report", "start", "rerun", "repeat", "traffic"].iter().any(|name| word == *name)
    });
    let arguments = match usage.try_get_matches().and_then(|matches| Arguments::from_arg_matches(&matches)) {
        Ok(arguments) => arguments,
        Err(usage) if passes_status && usage.use_stderr() => {
            _ = usage.print();
            let stray = usage.get(ContextKind::InvalidArg).is_some_and(|word| !word.to_string().starts_with('-'));
            let takes_command = !std::env::args_os().take(3).any(|word| {
                ["start", "rerun", "repeat", "traffic", "shell", "report"].iter().any(|name| word == *name)
            });
            let lacks_dashes =
                usage.kind() == ErrorKind::MissingRequiredArgument && !std::env::args_os().any(|word| word == "--");
            if takes_command && (lacks_dashes || usage.kind() == ErrorKind::UnknownArgument && stray) {
                screen::say("a command goes after `--`, and a glob goes in quotes");
            }
            return ERRORED;
        }
        Err(usage) => usage.exit(),
    };
    let mut runtime = match arguments.command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = runtime.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(arguments));
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        // As for any program whose reader has left.
        if error.is::<screen::ReaderLeft>() {
            return 141;
        }
        screen::say(format_args!("error: {}", screen::causes(&error)));
        if passes_status { ERRORED } else { 1 }
    })
}

async fn dispatch_all(Arguments { json, command }: Arguments) -> Result<u8> {
    match command {
        Command::Check(check) => return check.execute(json),
        Command::Doctor(config) => return doctor::examine(&config.load()?).await,
        Command::RenderTemplate => crate::lab::apart::serve(),
        Command::Init(init) => init.execute(),
        Command::Explain(explain) => explain.execute(json).await,
        Command::Serve(serve) => serve.execute(json).await,
        Command::Purge(purge) => purge.execute().await,
        Command::Backup(backup) => backup.execute().await,
        Command::Restore(restore) => restore.execute().await,
        Command::MoveToPostgres(config) => backup::move_to_postgres(config).await,
        command => return dispatch(Arguments { json, command }).await,
    }?;
    Ok(0)
}

async fn dispatch(Arguments { json, command }: Arguments) -> Result<u8> {
    let client = Client::new;
    match command {
        Command::Run(run) => return run.execute(&client()?, json).await,
        Command::Lease(lease) => return lease.execute(&client()?, json).await,
        Command::Exec(exec) => return exec.execute(&client()?).await,
        Command::Shell(shell) => return shell.execute(&client()?).await,
        Command::Report(report) => return report.execute(json),
        Command::Traffic(traffic) => return traffic.execute(json).await,
        Command::SshProxy(proxy) => return proxy.execute().await,
        Command::Start(start) => return start.execute(&client()?, json).await,
        Command::Rerun(rerun) => return rerun.execute(&client()?, json).await,
        Command::Jobs => jobs::list(&client()?, json).await,
        Command::Repeat(repeat) => return repeat.execute(&client()?, json).await,
        Command::History(history) => history.execute(&client()?, json).await,
        Command::Reliability(wish) => reliability::report(&client()?, wish, json).await,
        Command::Quarantine(quarantines) => quarantines.execute(&client()?, json).await,
        Command::Monitors => monitors::board(&client()?, json).await,
        Command::Runner(runner) => runner.execute(&client()?, json).await,
        Command::Incidents(filter) => monitors::incidents(&client()?, filter, json).await,
        Command::Acknowledge { incident } => monitors::acknowledge(&client()?, incident, json).await,
        Command::Pause(pause) => pause.execute(&client()?).await,
        Command::Init(_)
        | Command::Check(_)
        | Command::Explain(_)
        | Command::RenderTemplate
        | Command::Serve(_)
        | Command::Doctor(_)
        | Command::Purge(_)
        | Command::Backup(_)
        | Command::Restore(_)
        | Command::MoveToPostgres(_) => {
            anyhow::bail!("this is the client-only build; {} need the whole `benchyard`", NOT_IN_CLIENT.join(", "))
        }
        Command::Login(login) => login.execute().await,
        Command::Cp(copy) => copy.execute(&client()?).await,
        Command::Forward(forward) => forward.execute(&client()?).await,
        Command::Reboot(bench) => bench.change(&client()?, Change::Reboot, json).await,
        Command::Stop(bench) | Command::Power(power::Power::Off(bench)) => {
            bench.change(&client()?, Change::Stop, json).await
        }
        Command::Power(power::Power::On(bench)) => bench.change(&client()?, Change::PowerOn, json).await,
        Command::Reset(bench) => bench.change(&client()?, Change::Reset, json).await,
        Command::Console(bench) => bench.console(&client()?).await,
        Command::Providers => providers::list(&client()?, json).await,
        Command::Servers => providers::servers(&client()?, json).await,
        Command::Sweep { provider } => providers::sweep(&client()?, &provider).await,
        Command::Drain(drain) => drain.execute(&client()?).await,
        Command::User(users) => users.execute(&client()?, json).await,
        Command::Audit(filter) => access::audit(&client()?, filter, json).await,
        Command::Token(tokens) => tokens.execute(&client()?, json).await,
        Command::Quota(quota) => quota.execute(&client()?, json).await,
        Command::Junit { run } => runs::junit(&client()?, run).await,
        Command::Outbox(outbox) => outbox.execute(&client()?, json).await,
        Command::SshConfig => ssh::config(&client()?).await,
        Command::Extend(extend) => extend.execute(&client()?, json).await,
        Command::Share(share) => share.execute(&client()?, json).await,
        Command::Versions(versions) => versions.execute(&client()?, json).await,
        Command::Release { lease } => lease::release(&client()?, &lease, json).await,
        Command::Pools => pools::list(&client()?, json).await,
        Command::Benches => pools::benches(&client()?, json).await,
        Command::Leases => pools::leases(&client()?, json).await,
        Command::Runs(runs) => runs.execute(&client()?, json).await,
        Command::Logs(logs) => logs.execute(&client()?).await,
        Command::Download(download) => download.execute(&client()?).await,
        Command::Cancel { run } => runs::cancel(&client()?, run, json).await,
        Command::Approve { run } => runs::approve(&client()?, run, json).await,
        Command::Rebuild { role } => pools::rebuild(&client()?, &role).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "benchyard", &mut script);
            screen::print(String::from_utf8_lossy(&script).trim_end())
        }
    }?;
    Ok(0)
}

/// Resolves to the shell's status for the signal that asks us to stop.
fn interruption() -> Result<impl Future<Output = u8>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => 130,
            _ = terminate.recv() => 143,
        }
    })
}

/// `NAME=VALUE`, or `NAME` for this process's own value.
fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => std::env::var(text)
            .map(|value| (text.into(), value))
            .map_err(|_| format!("{text} is not set here; set it, or write {text}=VALUE")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Arguments::command().debug_assert();
    }
}
