//! Renders in a process of its own those templates that could overflow the stack.
//!
//! Fuel bounds a template's time and memory, but not how deep its values nest, and a namespace can
//! even hold itself. The engine prints, compares and frees values by recursion.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use minijinja::value::Serde;
use minijinja::{Error, ErrorKind, Value};

use super::{reads, render};

/// The hidden command that calls [`serve`].
pub const COMMAND: &str = "render-template";
/// Without a namespace or recursion, each level of a value takes an operator.
const MAX_OPERATORS: usize = 500;
/// Half of a server thread's, so that what fits there fits here.
const STACK: usize = 1 << 20;

static ENABLED: AtomicBool = AtomicBool::new(false);

/// For a program that has [`COMMAND`].
pub fn enable() {
    ENABLED.store(true, Ordering::Relaxed);
}

fn may_nest_deeply(source: &str) -> bool {
    let scan = reads::scan_template(source);
    let is_unbounded = |word| matches!(word, "namespace" | "macro" | "call" | "recursive" | "block");
    scan.operators > MAX_OPERATORS || scan.reads.iter().any(|read| is_unbounded(read.path))
}

/// `None` if it is safe to render here, as is a template that has failed there in good order.
pub(super) fn render(source: &str, context: &Value) -> Result<Option<String>, Error> {
    if !ENABLED.load(Ordering::Relaxed) || !may_nest_deeply(source) {
        return Ok(None);
    }
    let ask = || {
        let mut command = Command::new("/proc/self/exe");
        let mut child =
            command.arg(COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let sent = child.stdin.take().map(|mut to| to.write_all(&serde_json::to_vec(&(source, context))?));
        let answer = child.wait_with_output()?;
        sent.transpose().map(|_| answer)
    };
    let refuse = |detail: String| Error::new(ErrorKind::EvalBlock, detail);
    let answer =
        ask().map_err(|error: io::Error| refuse(format!("cannot start a process for the template: {error}")))?;
    serde_json::from_slice(&answer.stdout)
        .map_err(|_| refuse("the template's values nest too deeply, or a namespace holds itself; flatten them".into()))
}

/// The other process's side.
pub fn serve() -> anyhow::Result<()> {
    // Its end may be a crash, and it holds secrets.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    let (source, context): (String, serde_json::Value) = serde_json::from_reader(io::stdin().lock())?;
    let render = move || render::render(&source, Serde(context).into()).map_err(|error| error.to_string()).ok();
    let text = std::thread::Builder::new().stack_size(STACK).spawn(render)?.join();
    let text = text.map_err(|_| anyhow::anyhow!("the engine failed"))?;
    Ok(io::stdout().write_all(&[serde_json::to_vec(&text)?, b"\n".into()].concat())?)
}
