//! Commands, conditions and gates.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const HOST: &str = "198.51.100.1";
pub const OUTSIDE: &str = "198.51.100.2";
pub const LINK_LOCAL: &str = "169.254.7.7";

pub fn fixture(path: &str) -> String {
    let ready = ["BENCHYARD_SANDBOX", "BENCHYARD_KUBECONFIG"].iter().any(|name| std::env::var_os(name).is_some());
    assert!(ready, "these tests need the sandbox; run scripts/test");
    format!("{}/{path}", std::env::var("BENCHYARD_FIXTURES").unwrap())
}

/// One that `scripts/install` got from conda-forge.
pub fn program(path: &str) -> std::path::PathBuf {
    std::path::Path::new(&std::env::var_os("BENCHYARD_PROGRAMS").expect("run scripts/test")).join(path)
}

/// A file of the checkout.
pub fn source(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Waits for a condition, and reports what it last saw if that never comes.
#[track_caller]
pub fn until<T: std::fmt::Debug>(what: &str, mut look: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    let started = Instant::now();
    let patience = std::env::var("BENCHYARD_PATIENCE").map_or(300, |seconds| seconds.parse().unwrap());
    loop {
        let seen = look();
        if holds(&seen) {
            return seen;
        }
        assert!(started.elapsed() < Duration::from_secs(patience), "never saw {what}; the last look gave {seen:#?}");
        // Looking costs the guests CPU time, so a long wait looks less often.
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(300)));
    }
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub bytes: Vec<u8>,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Ran {
        assert_eq!(self.status, status, "stdout:\n{:.3000}\nstderr:\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Ran {
        assert!(self.err.contains(text), "`{text}` is not in stderr:\n{}", self.err);
        self
    }

    #[track_caller]
    pub fn text(self) -> String {
        self.exits(0).out.trim().into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {}\n{}", self.out, self.err))
    }
}

pub fn run(command: &mut Command) -> Ran {
    Running::start(command.stdin(Stdio::null())).finish()
}

/// A command in the background, which is killed if the test ends first.
pub struct Running {
    pub child: Child,
    out: BufReader<ChildStdout>,
    err: tempfile::NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Running {
        let err = tempfile::NamedTempFile::new().unwrap();
        let mut child = command.stdout(Stdio::piped()).stderr(err.reopen().unwrap()).spawn().unwrap();
        Running { out: BufReader::new(child.stdout.take().unwrap()), child, err }
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.out.read_line(&mut line).unwrap() > 0, "it ended early: {}", self.said());
        line.trim_end().into()
    }

    pub fn said(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.err).unwrap()).into()
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn finish(mut self) -> Ran {
        let mut bytes = Vec::new();
        self.out.read_to_end(&mut bytes).unwrap();
        let status = self.child.wait().unwrap().code().unwrap_or(-1);
        Ran { status, out: String::from_utf8_lossy(&bytes).into(), bytes, err: self.said() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// A port on the host that benches may reach. It holds a command until the test lets it through.
pub struct Gate(TcpListener);

pub struct Held(TcpStream);

impl Gate {
    pub fn new() -> Gate {
        let listener = TcpListener::bind((HOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Gate(listener)
    }

    pub fn address(&self) -> String {
        self.0.local_addr().unwrap().to_string()
    }

    pub fn command(&self) -> String {
        format!("wget -q -O /dev/null http://{}/", self.address())
    }

    /// Waits until a command has reached the gate.
    pub fn hold(&self) -> Held {
        let (stream, _) = until("a bench at the gate", || self.0.accept(), Result::is_ok).unwrap();
        BufReader::new(&stream).lines().take_while(|line| !line.as_ref().unwrap().is_empty()).for_each(drop);
        Held(stream)
    }
}

impl Held {
    pub fn pass(mut self) {
        self.0.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n").unwrap();
    }
}

/// Python that uses a shell at a terminal as a person would, and exits with 5. Arguments: a word to
/// echo, what that must show, and the command that opens the shell.
pub const PERSON: &str = r#"
import fcntl, os, pty, struct, sys, termios
echoed, shown, *shell = map(os.fsencode, sys.argv[1:])
pid, fd = pty.fork()
if pid == 0:
    os.execvp(shell[0], shell)
def say(keys, answer):
    os.write(fd, keys)
    seen = b""
    while answer not in seen:
        seen += os.read(fd, 4096)
say(b"", b" # ")
fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("HHHH", 31, 97, 0, 0))
say(b"until test \"$(stty size)\" = '31 97'; do sleep 0.05; done; sh -c 'echo %s; exec sleep 600'\n" % echoed, shown)
say(b"\x03", b" # ")
os.write(fd, b"exit 5\n")
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"#;
