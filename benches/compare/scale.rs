//! Every command, endpoint and page, on an installation of a usual size and on one of ten times that.
//! `scale/script.txt` says what is called.

mod coverage;
mod lab;
mod script;
mod yard;

use std::time::Instant;

use anyhow::{Context, Result};

use crate::Row;
use script::{Growth, Line, Purpose};
use yard::Yard;

/// How many of each growth's rows go into the summary, beside those that miss.
const WORST: usize = 3;
/// Where the servers' test messages go.
const RECEIVER: &str = "127.0.0.1:7079";

struct Timing {
    label: String,
    growth: Growth,
    /// The fastest round's milliseconds, at the usual size and at ten times that.
    best: [f64; 2],
}

impl Timing {
    fn ratio(&self) -> f64 {
        self.best[1] / self.best[0]
    }

    fn is_met(&self) -> bool {
        self.ratio() <= self.growth.limit()
    }

    fn row(&self) -> Row {
        Row {
            path: format!("`{}` ({})", self.label, self.growth.word()),
            ours: format!("ten times: {:.1} ms", self.best[1]),
            baseline: format!("usual: {:.1} ms", self.best[0]),
            target: format!("{:.1}x, against {}x", self.ratio(), self.growth.limit()),
            met: self.is_met(),
        }
    }
}

/// Gives each yard its turn at a line, and returns their milliseconds.
async fn play(line: &Line, yards: &mut [Yard; 2]) -> Result<[f64; 2]> {
    let mut took = [0.0; 2];
    for side in 0..2 {
        match &line.purpose {
            Purpose::Timed(_) => {
                // What the line before has set going would be counted otherwise.
                yard::until_idle(yards).await?;
                let started = Instant::now();
                yards[side].call(&line.call).await?;
                took[side] = started.elapsed().as_secs_f64() * 1000.0;
            }
            Purpose::Step => yards[side].call(&line.call).await?,
            Purpose::Each(count) => yards[side].call_for_each(*count, &line.call).await?,
            Purpose::Until => yards[side].call_until_it_works(&line.call).await?,
            Purpose::Untimed => {}
        }
    }
    Ok(took)
}

fn summary(timings: &mut [Timing]) -> Vec<Row> {
    timings.sort_by(|one, other| other.ratio().total_cmp(&one.ratio()));
    let mut rows = Vec::new();
    for growth in [Growth::Constant, Growth::Linear] {
        let all: Vec<_> = timings.iter().filter(|timing| timing.growth == growth).collect();
        let Some(median) = all.get(all.len() / 2).map(|timing| timing.ratio()) else { continue };
        let missed = all.iter().filter(|timing| !timing.is_met()).count();
        let path = format!("{} calls that should be {}", all.len(), growth.word());
        rows.push(Row::report(&path, format!("median {median:.1}x; {missed} over {}x", growth.limit())));
        rows.extend(all.iter().take(missed.max(WORST)).map(|timing| timing.row()));
    }
    rows
}

#[tokio::main(flavor = "current_thread")]
pub async fn measure() -> Result<Vec<Row>> {
    let sections = script::read()?;
    let receiver =
        axum::serve(tokio::net::TcpListener::bind(RECEIVER).await?, axum::Router::new().fallback(async || ()));
    tokio::spawn(receiver.into_future());
    let (mut yards, mut timings) = ([Yard::new(1, 7071)?, Yard::new(10, 7072)?], Vec::new());
    println!("\n{:>9} {:>9} {:>6}  Should be", "Usual, ms", "Ten times", "Ratio");
    for (index, section) in sections.iter().enumerate() {
        let mut best = vec![[f64::MAX; 2]; section.lines.len()];
        for _ in 0..section.rounds {
            for (line, best) in section.lines.iter().zip(&mut best) {
                let took =
                    play(line, &mut yards).await.with_context(|| format!("line {} of the script", line.number))?;
                *best = [0, 1].map(|side| best[side].min(took[side]));
            }
        }
        for (line, best) in section.lines.iter().zip(best) {
            let Purpose::Timed(growth) = line.purpose else { continue };
            let timing = Timing { label: line.label().into(), growth, best };
            let mark = if timing.is_met() { ' ' } else { '!' };
            println!(
                "{:9.1} {:9.1} {:6.1}{mark} {:9} {}",
                best[0],
                best[1],
                timing.ratio(),
                growth.word(),
                timing.label
            );
            timings.push(timing);
        }
        // The first section starts the servers.
        if index == 0 {
            coverage::check(&sections, &yards[0].document().await?)?;
        }
    }
    Ok(summary(&mut timings))
}
