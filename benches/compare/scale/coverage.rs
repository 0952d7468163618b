//! Makes sure that the script leaves out no command, endpoint or page.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::script::{Purpose, Section};
use crate::{BENCHYARD, output};

/// Each command below `words`, as `--help` lists them.
fn commands(words: &str) -> Result<Vec<String>> {
    let help = output(Command::new(&*BENCHYARD).args(words.split_whitespace()).arg("--help"))?;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let mut all = Vec::new();
    for name in names.filter(|name| !["", "help"].contains(name)) {
        let command = format!("{words} {name}").trim().to_owned();
        all.extend(commands(&command)?);
        all.push(command);
    }
    Ok(all)
}

/// A method and a path, without the query and the variables' names.
fn route(call: &str) -> String {
    let parts = call.split('?').take(1).flat_map(|path| path.split('/'));
    parts.map(|part| if part.contains('{') { "{}" } else { part }).collect::<Vec<_>>().join("/")
}

fn routes(document: &Value) -> Result<Vec<String>> {
    let mut routes = Vec::new();
    for (path, methods) in document["paths"].as_object().context("the document has no paths")? {
        let path = path.trim_start_matches("/api/v1/");
        routes.extend(
            methods.as_object().into_iter().flatten().map(|(method, _)| format!("{} {path}", method.to_uppercase())),
        );
    }
    let pages = document["x-pages"].as_array().context("the document has no pages")?;
    routes.extend(pages.iter().filter_map(|page| Some(format!("GET {}", page[0].as_str()?))));
    Ok(routes)
}

pub fn check(sections: &[Section], document: &Value) -> Result<()> {
    let lines = sections.iter().flat_map(|section| &section.lines);
    let lines = lines.filter(|line| matches!(line.purpose, Purpose::Timed(_) | Purpose::Untimed));
    let calls: Vec<_> = lines.map(|line| line.label().trim_start_matches("! ")).collect();
    let (mut routes, mut commands) = (routes(document)?, commands("")?);
    ensure!(!commands.is_empty(), "`--help` lists no commands");
    routes.retain(|known| !calls.iter().any(|call| route(call) == route(known)));
    commands.retain(|known| !calls.iter().any(|call| format!("{call} ").starts_with(&format!("{known} "))));
    let missing = [routes, commands].concat();
    ensure!(missing.is_empty(), "time these in scale/script.txt, or list them as `untimed`: {}", missing.join(", "));
    Ok(())
}
