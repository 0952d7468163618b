//! Reads `script.txt`, whose top says how it is written.

use std::fs;

use anyhow::{Context, Result, bail};

pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/scale");

#[derive(Clone, Copy, PartialEq)]
pub enum Growth {
    Constant,
    Linear,
}

impl Growth {
    pub fn word(self) -> &'static str {
        match self {
            Growth::Constant => "constant",
            Growth::Linear => "linear",
        }
    }

    /// How much longer ten times the size may take.
    pub fn limit(self) -> f64 {
        match self {
            Growth::Constant => 2.0,
            Growth::Linear => 15.0,
        }
    }
}

pub enum Purpose {
    Timed(Growth),
    Step,
    Each(usize),
    Until,
    Untimed,
}

pub struct Line {
    pub number: usize,
    pub purpose: Purpose,
    pub call: String,
}

impl Line {
    /// Without the body, and without what is kept of the answer.
    pub fn label(&self) -> &str {
        [" <- ", " -> "].iter().fold(&self.call, |call, mark| call.split(mark).next().unwrap_or(call))
    }
}

pub struct Section {
    pub rounds: usize,
    pub lines: Vec<Line>,
}

fn add(sections: &mut Vec<Section>, number: usize, text: &str) -> Result<()> {
    let (word, rest) = text.split_once(' ').context("it has no call")?;
    let rest = rest.trim();
    let (purpose, call) = match word {
        "rounds" => {
            sections.push(Section { rounds: rest.parse()?, lines: Vec::new() });
            return Ok(());
        }
        "constant" => (Purpose::Timed(Growth::Constant), rest),
        "linear" => (Purpose::Timed(Growth::Linear), rest),
        "step" => (Purpose::Step, rest),
        "until" => (Purpose::Until, rest),
        "each" => {
            let (count, call) = rest.split_once(' ').context("it has no count")?;
            (Purpose::Each(count.parse()?), call)
        }
        "untimed" => (Purpose::Untimed, rest.split_once(": ").context("it gives no reason")?.0),
        _ => bail!("`{word}` starts no kind of line"),
    };
    sections.last_mut().context("`rounds` comes first")?.lines.push(Line { number, purpose, call: call.into() });
    Ok(())
}

pub fn read() -> Result<Vec<Section>> {
    let (script, mut sections) = (fs::read_to_string(format!("{FOLDER}/script.txt"))?, Vec::new());
    for (number, text) in (1..).zip(script.lines()).filter(|(_, text)| !text.is_empty() && !text.starts_with('#')) {
        add(&mut sections, number, text).with_context(|| format!("line {number} of the script"))?;
    }
    Ok(sections)
}
