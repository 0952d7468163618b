//! A suite that only sleeps, on eight shards and on one bench.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::containers::{self, ROLE};
use crate::{Row, Sample, seconds};

const SHARDS: usize = 8;
const FILES: u32 = 48;

/// Runs the files that it is given, or all, and reports them as pytest does.
const RUNNER: &str = r#"
test $# -gt 0 || set -- tests/*
{
    echo '<testsuite name="pytest">'
    for file; do
        read -r time < "$file"
        sleep "$time"
        name=${file#tests/}
        echo "<testcase classname='tests.${name%.py}' name='test_it' time='$time'/>"
    done
    echo '</testsuite>'
} > report.xml
"#;

pub fn measure() -> Result<Vec<Row>> {
    let server = containers::serve()?;
    server.set_warm(ROLE, SHARDS)?;
    fs::create_dir_all("suite/tests")?;
    fs::write("suite/run-tests", RUNNER)?;
    for number in 0..FILES {
        // Many short files and a few long ones, from 0.2 to 7.6 seconds, in no order.
        let time = 0.2 * 1.0805f64.powf((number * 29 % FILES).into());
        fs::write(format!("suite/tests/test_{number:02}.py"), format!("{time:.2}\n"))?;
    }
    let time = |options: &str| {
        server.at_rest(SHARDS)?;
        seconds(|| {
            let line = format!("run plain --json --upload suite --results report.xml{options} -- sh run-tests");
            let run: Value = serde_json::from_str(&server.by(&line)?)?;
            ensure!(run["tests"]["passed"] == FILES, "not each file ran once: {run:#}");
            Ok(())
        })
    };
    let option = format!(" --shards {SHARDS}");
    let first = Sample::of(1, |_| time(&option))?;
    let (later, alone) = (Sample::of(3, |_| time(&option))?, Sample::of(1, |_| time(""))?);
    Ok(vec![
        ("A sleep-bound suite of uneven files on 8 shards", later, "one bench", alone, "s", 7).into(),
        Row::report("The same before any duration is recorded", first.show("s")),
    ])
}
