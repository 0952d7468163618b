//! A run that goes on through a fault, and must come out of it whole.

use serde_json::Value;

use crate::support::{Running, until};
use crate::yard::Yard;

/// It fails on a bench that has been used, or if it is started twice. It waits for the file `/go`.
pub const SCRIPT: &str = "mkdir /used; seq 20000; until test -e /go; do sleep 0.2; done; seq 20001 40000; echo 1..1 > r.tap; echo ok >> r.tap";

pub struct Witness {
    client: Running,
    run: String,
}

impl Witness {
    pub fn start(yard: &Yard, role: &str) -> Witness {
        Witness::follow(yard, &format!("run {role} --results r.tap -- sh -ec 'echo $BENCHYARD_RUN; {SCRIPT}'"))
    }

    /// The line starts a run that prints its id, and then runs the script.
    pub fn follow(yard: &Yard, line: &str) -> Witness {
        let mut client = yard.background(line);
        let run = client.line();
        (1..=20_000).for_each(|number| assert_eq!(client.line(), number.to_string()));
        Witness { client, run }
    }

    pub fn view(&self, yard: &Yard) -> Value {
        yard.get(&format!("runs/{}", self.run))
    }

    pub fn bench(&self, yard: &Yard) -> String {
        self.view(yard)["bench"]["id"].as_str().unwrap_or_default().into()
    }

    /// Returns what it printed since it began to wait.
    #[track_caller]
    pub fn release(self, yard: &Yard) -> String {
        // The bench may be gone before it has answered.
        let go = || (yard.sh(&self.bench(yard), "touch /go").status, self.view(yard));
        until("the witness let go", go, |(status, run)| *status == 0 || run["finished_at"].is_string());
        self.client.finish().exits(0).says("1 passed").out
    }

    #[track_caller]
    pub fn finish(self, yard: &Yard) {
        let (run, lines) =
            (self.run.clone(), |from: u32| (from..=40_000).map(|number| format!("{number}\n")).collect::<String>());
        assert!(self.release(yard) == lines(20_001), "the output has gaps or repeats");
        assert!(
            yard.by(&format!("logs {run}")).exits(0).out == format!("{run}\n{}", lines(1)),
            "the log has gaps or repeats"
        );
    }
}
