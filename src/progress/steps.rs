//! The steps of a build or of a bench's start, each with its time and the end of its output. A
//! build's are stored as they end, as one line of JSON each.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const MAX_OUTPUT: usize = 16 << 10;
/// Beyond this much for all steps together, only one that fails keeps its output.
const MAX_TOTAL: usize = 1 << 20;
const CUT: &str = "[the start is left out; the build's log has it]\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepOutcome {
    Running,
    Changed,
    Unchanged,
    Skipped,
    Failed,
}

impl StepOutcome {
    pub fn word(self) -> &'static str {
        match self {
            StepOutcome::Running => "running",
            StepOutcome::Changed => "changed",
            StepOutcome::Unchanged => "unchanged",
            StepOutcome::Skipped => "skipped",
            StepOutcome::Failed => "failed",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct BuildStep {
    pub title: String,
    /// `file:line` in the lab; null for a stage that no recipe has, such as booting.
    pub place: Option<String>,
    /// `running`, `changed`, `unchanged`, `skipped` or `failed`.
    pub outcome: String,
    /// Null while it runs.
    #[serde(with = "as_span")]
    #[schema(value_type = Option<String>)]
    pub took: Option<Duration>,
    /// The last 16 KiB.
    pub output: String,
}

mod as_span {
    use super::*;
    use crate::units::Span;

    pub fn serialize<S: serde::Serializer>(took: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
        took.map(Span).serialize(to)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
        Ok(Option::<Span>::deserialize(from)?.map(|span| span.0))
    }
}

/// Empty if there is no such file. A line that a crash has torn is left out.
pub fn stored_steps(path: &Path) -> io::Result<Vec<BuildStep>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        read => Ok(read?.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect()),
    }
}

struct Running {
    title: String,
    place: Option<String>,
    began: Instant,
    /// One byte more than is shown, which tells that there was more.
    output: Vec<u8>,
}

impl Running {
    fn show(&self, outcome: StepOutcome, most: usize) -> BuildStep {
        let cut = self.output.len().saturating_sub(most);
        BuildStep {
            title: self.title.clone(),
            place: self.place.clone(),
            outcome: outcome.word().into(),
            took: (outcome != StepOutcome::Running).then(|| self.began.elapsed()),
            output: format!("{}{}", if cut > 0 { CUT } else { "" }, String::from_utf8_lossy(&self.output[cut..])),
        }
    }
}

#[derive(Default)]
pub struct Steps {
    ended: Vec<BuildStep>,
    running: Option<Running>,
    file: Option<File>,
}

impl Steps {
    pub fn stored_in(path: &Path) -> io::Result<Steps> {
        let mut file = File::options().create(true).append(true).open(path)?;
        // Or a line that a crash has torn would take the next one with it.
        if file.metadata()?.len() > 0 {
            file.write_all(b"\n")?;
        }
        Ok(Steps { ended: stored_steps(path)?, running: None, file: Some(file) })
    }

    pub fn begin(&mut self, title: String, place: Option<String>) {
        self.end(StepOutcome::Changed);
        self.running = Some(Running { title, place, began: Instant::now(), output: Vec::new() });
    }

    pub fn output(&mut self, bytes: &[u8]) {
        if let Some(Running { output, .. }) = &mut self.running {
            output.extend_from_slice(bytes);
            output.drain(..output.len().saturating_sub(MAX_OUTPUT + 1));
        }
    }

    pub fn end(&mut self, outcome: StepOutcome) {
        let Some(running) = self.running.take() else { return };
        let left = MAX_TOTAL.saturating_sub(self.ended.iter().map(|step| step.output.len()).sum());
        let step =
            running.show(outcome, if outcome == StepOutcome::Failed { MAX_OUTPUT } else { left.min(MAX_OUTPUT) });
        if let Some(file) = &mut self.file
            && let Err(error) = file.write_all(format!("{}\n", serde_json::json!(step)).as_bytes())
        {
            tracing::warn!(%error, "cannot store a build's step");
        }
        self.ended.push(step);
    }

    pub fn fail(&mut self, why: &str) {
        if self.running.is_none() && self.ended.last().is_none_or(|last| last.outcome != StepOutcome::Failed.word()) {
            self.begin("setting up".into(), None);
        }
        self.output(format!("{why}\n").as_bytes());
        self.end(StepOutcome::Failed);
    }

    pub fn all(&self) -> Vec<BuildStep> {
        let running = self.running.iter().map(|running| running.show(StepOutcome::Running, MAX_OUTPUT));
        self.ended.iter().cloned().chain(running).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_line_loses_only_itself() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "{\"title\":").unwrap();
        Steps::stored_in(file.path()).unwrap().fail("no room");
        assert_eq!(stored_steps(file.path()).unwrap().len(), 1);
    }

    #[test]
    fn output_is_bounded_but_a_failure_keeps_its_own() {
        let dir = tempfile::tempdir().unwrap();
        let mut steps = Steps::stored_in(&dir.path().join("steps")).unwrap();
        for number in 0..100 {
            steps.begin(number.to_string(), None);
            steps.output(&[b'x'; 2 * MAX_OUTPUT]);
        }
        steps.fail("no such table");
        steps.fail("the same, as its caller tells it");
        let stored = stored_steps(&dir.path().join("steps")).unwrap();
        assert_eq!((stored.len(), stored[0].output.len(), &*stored[98].output), (100, CUT.len() + MAX_OUTPUT, CUT));
        assert!(stored[99].outcome == "failed" && stored[99].output.ends_with("xno such table\n"));
    }
}
