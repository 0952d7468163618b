//! Processes by id. They belong to the agent, not to the connection that started them.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::frame::{CHUNK, Kind};
use crate::mask::Mask;
use crate::protocol::{APPEND, Exit, Io, Spec, Status, Window};
use crate::spool::Spool;
use crate::{Tried, accounts, watched};

/// Finished processes stay this many deep, so that starting an id again attaches to it.
const REMEMBERED: usize = 64;
/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(3);
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Process {
    id: String,
    pub spool: Spool,
    /// Standard input while it is open, and how much of it has been taken.
    input: tokio::sync::Mutex<(Option<AsyncFd<OwnedFd>>, u64)>,
    terminal: Option<OwnedFd>,
    /// Absent if it never started, or is supervised.
    group: Option<Pid>,
    up_since: watch::Sender<Option<Instant>>,
    stop: CancellationToken,
    ended: CancellationToken,
}

#[derive(Default)]
pub struct Processes(Mutex<VecDeque<Arc<Process>>>);

impl Processes {
    fn table(&self) -> MutexGuard<'_, VecDeque<Arc<Process>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, id: &str) -> io::Result<Arc<Process>> {
        let found = self.table().iter().find(|process| process.id == id).cloned();
        found.ok_or_else(|| io::Error::other("the process is gone: the bench rebooted, or its agent was restarted"))
    }

    pub fn start(&self, id: &str, spec: Spec) -> io::Result<Arc<Process>> {
        if let Ok(process) = self.get(id) {
            return Ok(process);
        }
        let process = Process::start(id, spec)?;
        let mut table = self.table();
        let mut surplus = table.iter().filter(|old| !old.running()).count().saturating_sub(REMEMBERED);
        table.retain(|old| {
            let forget = surplus > 0 && !old.running();
            surplus -= usize::from(forget);
            !forget
        });
        table.push_back(process.clone());
        Ok(process)
    }

    pub async fn stop(&self, id: &str) {
        if let Ok(process) = self.get(id) {
            process.stop.cancel();
            process.ended.cancelled().await;
            self.table().retain(|other| !Arc::ptr_eq(other, &process));
        }
    }
}

impl Process {
    fn start(id: &str, spec: Spec) -> io::Result<Arc<Process>> {
        let mut command = command(&spec)?;
        let (mut input, mut terminal, mut outputs) = (None, None, Vec::new());
        match &spec.io {
            Io::Supervised { log } => {
                Path::new(log).parent().map(fs::create_dir_all).transpose()?;
                let log = fs::File::options().create(true).append(true).open(log).tried(|| format!("open {log}"))?;
                command.stdout(log.try_clone()?).stderr(log);
            }
            Io::Terminal(size) => {
                let (pty, pts) = pty_process::blocking::open().map_err(io::Error::other)?;
                let (pty, pts) = (OwnedFd::from(pty), pts.as_fd());
                resize(&pty, *size)?;
                command
                    .stdin(pts.try_clone_to_owned()?)
                    .stdout(pts.try_clone_to_owned()?)
                    .stderr(pts.try_clone_to_owned()?);
                input = Some(watched(pty.try_clone()?)?);
                outputs.push(Output::new(Kind::Stdout, pty.try_clone()?, &spec)?);
                terminal = Some(pty);
            }
            Io::Output | Io::Pipes => {
                let ((out, out_end), (err, err_end)) = (io::pipe()?, io::pipe()?);
                command.stdout(out_end).stderr(err_end);
                outputs.push(Output::new(Kind::Stdout, out.into(), &spec)?);
                outputs.push(Output::new(Kind::Stderr, err.into(), &spec)?);
                if matches!(spec.io, Io::Pipes) {
                    let (read_end, write_end) = io::pipe()?;
                    command.stdin(read_end);
                    input = Some(watched(write_end.into())?);
                }
            }
        }
        let spawned = command.spawn();
        let child = spawned.as_ref().ok().filter(|_| !matches!(spec.io, Io::Supervised { .. }));
        let process = Arc::new(Process {
            id: id.into(),
            spool: Spool::default(),
            input: (input, 0).into(),
            terminal,
            group: child.and_then(|child| Pid::from_raw(child.id()? as i32)),
            up_since: watch::Sender::new(Some(Instant::now())),
            stop: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        match spec.io {
            Io::Supervised { .. } => tokio::spawn(process.clone().supervise(command, spawned?)),
            _ => tokio::spawn(process.clone().watch(spawned, outputs, spec)),
        };
        Ok(process)
    }

    pub fn status(&self) -> Option<Status> {
        self.running().then(|| Status { up_for: self.up_since.borrow().map(|since| since.elapsed()) })
    }

    fn running(&self) -> bool {
        !self.ended.is_cancelled()
    }

    async fn supervise(self: Arc<Self>, mut command: Command, mut child: Child) {
        loop {
            self.up_since.send_replace(Some(Instant::now()));
            self.wait(&mut child, None).await;
            self.up_since.send_replace(None);
            let pause = tokio::time::sleep(Duration::from_secs(1));
            match self.stop.run_until_cancelled(pause).await.map(|()| command.spawn()) {
                Some(Ok(next)) => child = next,
                _ => break,
            }
        }
        self.ended.cancel();
    }

    async fn watch(self: Arc<Self>, spawned: io::Result<Child>, mut outputs: Vec<Output>, spec: Spec) {
        let exit = match spawned {
            Ok(mut child) => {
                let copies = futures_util::future::join_all(outputs.iter_mut().map(|output| output.copy(&self.spool)));
                let copies = async {
                    copies.await;
                    std::future::pending().await
                };
                tokio::select! {
                    exit = self.wait(&mut child, spec.timeout) => exit,
                    never = copies => never,
                }
            }
            // As a shell would: the command failed, not the bench.
            Err(error) => {
                let missing = error.kind() == io::ErrorKind::NotFound;
                let hint = if spec.argv[0].contains(' ') {
                    "; no shell reads the command, so use `sh -c` for one"
                } else {
                    ""
                };
                let cause = if missing { format!("command not found{hint}") } else { error.to_string() };
                self.spool
                    .push(Kind::Stderr, Mask::text(&spec.mask, &format!("{}: {cause}\n", spec.argv[0])).as_bytes());
                Exit { status: if missing { 127 } else { 126 }, timed_out: false }
            }
        };
        for output in outputs {
            output.finish(&self.spool);
        }
        self.spool.push(Kind::Exit, &serde_json::to_vec(&exit).unwrap_or_default());
        self.ended.cancel();
        self.input.lock().await.0 = None;
    }

    async fn wait(&self, child: &mut Child, timeout: Option<Duration>) -> Exit {
        let group = child.id().and_then(|pid| Pid::from_raw(pid as i32));
        // A group that is already gone needs no signal.
        let signal = |signal| _ = group.map(|group| kill_process_group(group, signal));
        let exit = |status: io::Result<std::process::ExitStatus>, timed_out| {
            let status = status.ok().and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
            Exit { status: status.unwrap_or(255) as u8, timed_out }
        };
        let timed_out = tokio::select! {
            status = child.wait() => return exit(status, false),
            () = tokio::time::sleep(timeout.unwrap_or(Duration::MAX)) => true,
            () = self.stop.cancelled() => false,
        };
        signal(if self.terminal.is_some() { Signal::HUP } else { Signal::TERM });
        _ = tokio::time::timeout(GRACE, child.wait()).await;
        signal(Signal::KILL);
        exit(child.wait().await, timed_out)
    }

    pub async fn write_input(&self, offset: u64, bytes: &[u8], end: bool) -> io::Result<()> {
        let (pipe, taken) = &mut *self.input.lock().await;
        let Some(open) = pipe else { return Ok(()) };
        let offset = if offset == APPEND { *taken } else { offset };
        let repeated =
            taken.checked_sub(offset).ok_or_else(|| io::Error::other(format!("input continues at offset {taken}")))?;
        let mut rest = bytes.get(repeated as usize..).unwrap_or_default();
        while !rest.is_empty() {
            let write = open.async_io(tokio::io::Interest::WRITABLE, |fd| Ok(rustix::io::write(fd, rest)?));
            // A process may stop reading whenever it likes.
            let Some(Ok(written)) = self.ended.run_until_cancelled(write).await else { break };
            *taken += written as u64;
            rest = &rest[written..];
        }
        if end || !rest.is_empty() {
            *pipe = None;
        }
        Ok(())
    }

    /// Knows the names that SSH does.
    pub fn signal(&self, name: &str) -> io::Result<()> {
        let signal = match name {
            "ABRT" => Signal::ABORT,
            "ALRM" => Signal::ALARM,
            "FPE" => Signal::FPE,
            "HUP" => Signal::HUP,
            "ILL" => Signal::ILL,
            "INT" => Signal::INT,
            "KILL" => Signal::KILL,
            "PIPE" => Signal::PIPE,
            "QUIT" => Signal::QUIT,
            "SEGV" => Signal::SEGV,
            "TERM" => Signal::TERM,
            "USR1" => Signal::USR1,
            "USR2" => Signal::USR2,
            _ => return Err(io::Error::other(format!("there is no signal `{name}`"))),
        };
        let group = self.group.filter(|_| self.running()).ok_or_else(|| io::Error::other("the process has ended"))?;
        kill_process_group(group, signal).tried(|| format!("send the signal {name}"))
    }

    pub fn resize(&self, size: Window) -> io::Result<()> {
        resize(self.terminal.as_ref().ok_or_else(|| io::Error::other("the process has no terminal"))?, size)
    }
}

fn resize(terminal: &OwnedFd, size: Window) -> io::Result<()> {
    let size = rustix::termios::Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

fn command(spec: &Spec) -> io::Result<Command> {
    let (program, arguments) = spec.argv.split_first().ok_or_else(|| io::Error::other("the command is empty"))?;
    let account = accounts::user(spec.user.as_deref().unwrap_or("root"))?;
    let home = if Path::new(&account.home).is_dir() { &account.home } else { "/" };
    let cwd = Path::new(home).join(spec.cwd.as_deref().unwrap_or_default());
    rustix::fs::open(&cwd, rustix::fs::OFlags::DIRECTORY | rustix::fs::OFlags::CLOEXEC, rustix::fs::Mode::empty())
        .tried(|| format!("enter the folder {}", cwd.display()))?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(cwd).stdin(Stdio::null());
    // A container image's own variables are the agent's, and are passed on.
    for (name, default) in [("PATH", PATH), ("LANG", "C.UTF-8")] {
        command.env(name, std::env::var_os(name).unwrap_or(default.into()));
    }
    command.env("HOME", &account.home).env("USER", &account.name).env("LOGNAME", &account.name);
    command.env("SHELL", &account.shell).envs(&spec.env);

    let on_terminal = matches!(spec.io, Io::Terminal(_));
    if !on_terminal && spec.user.is_none() {
        // Without a hook the C library spawns with vfork, which copies no page tables.
        command.process_group(0);
        return Ok(command);
    }
    let (uid, gid, groups) = (account.uid, account.gid, accounts::groups_of(&account));
    let become_user = move || {
        // SAFETY: plain system calls on values that live through them.
        let failed = unsafe {
            libc::setsid() < 0
                || on_terminal && libc::ioctl(0, libc::TIOCSCTTY, 0) < 0
                || uid != 0
                    && (libc::setgroups(groups.len(), groups.as_ptr()) < 0
                        || libc::setgid(gid) < 0
                        || libc::setuid(uid) < 0)
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    // SAFETY: the hook neither allocates nor takes a lock.
    unsafe { command.pre_exec(become_user) };
    Ok(command)
}

/// One of a process's outputs, on its way to the spool.
struct Output {
    kind: Kind,
    fd: AsyncFd<OwnedFd>,
    mask: Mask,
    buffer: Vec<u8>,
}

impl Output {
    fn new(kind: Kind, fd: OwnedFd, spec: &Spec) -> io::Result<Output> {
        Ok(Output { kind, fd: watched(fd)?, mask: Mask::new(&spec.mask), buffer: Vec::with_capacity(CHUNK) })
    }

    fn read_now(fd: &OwnedFd, buffer: &mut Vec<u8>) -> io::Result<usize> {
        buffer.clear();
        Ok(rustix::io::read(fd, rustix::buffer::spare_capacity(buffer))?)
    }

    /// False at the end, which a terminal reports as an error.
    async fn read(&mut self) -> bool {
        let read = self.fd.async_io(tokio::io::Interest::READABLE, |fd| Self::read_now(fd, &mut self.buffer));
        matches!(read.await, Ok(1..))
    }

    async fn copy(&mut self, spool: &Spool) {
        while self.read().await {
            spool.push(self.kind, &self.mask.push(&self.buffer, false));
            spool.room().await;
        }
    }

    /// Takes what the process wrote before it ended. A daemon that it left may hold the pipe for
    /// ever: that is not waited for, but is read on, so that it gets no SIGPIPE.
    fn finish(mut self, spool: &Spool) {
        const LARGEST_PIPE: usize = 1 << 20;
        let mut taken = 0;
        while taken <= LARGEST_PIPE
            && let Ok(read @ 1..) = Self::read_now(self.fd.get_ref(), &mut self.buffer)
        {
            spool.push(self.kind, &self.mask.push(&self.buffer, false));
            taken += read;
        }
        spool.push(self.kind, &self.mask.push(b"", true));
        tokio::spawn(async move { while self.read().await {} });
    }
}
