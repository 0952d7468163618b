//! `explain`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::client::Client;
use super::lab::{Reading, lab_in};
use super::screen::{print, print_json, say};
use crate::lab::{Assignment, Catalog, ExplainedStep, Explanation, RecipeReference, Variant};
use crate::yaml::did_you_mean;

#[derive(clap::Args)]
pub struct Explain {
    role: String,
    /// Read this lab, with no server [default: the current folder, if it is a lab]
    #[arg(long, value_name = "DIR")]
    lab: Option<PathBuf>,
    /// Ask the server, even inside a lab
    #[arg(long, conflicts_with_all = ["lab", "config"])]
    server: bool,
    #[command(flatten)]
    reading: Reading,
}

/// Ansible projects have `roles/` too.
fn is_lab(dir: &Path) -> bool {
    dir.join("roles").is_dir() && dir.join("images").is_dir()
}

impl Explain {
    pub async fn execute(self, json: bool) -> Result<()> {
        let (client, here) = (Client::new(), Path::new("."));
        // The folder that `init` wrote stands for its lab until there is a server to ask.
        let local = self.reading.config.is_some() || is_lab(here) || (client.is_err() && is_lab(&lab_in(here)));
        let explanation = match self.lab.as_deref().or((local && !self.server).then_some(here)) {
            Some(dir) => {
                if self.lab.is_none() {
                    say("reading the lab in this folder; --server asks the server");
                }
                let catalog = self.reading.catalog(&lab_in(dir))?;
                catalog.explain(&self.role).with_context(|| unknown(&catalog, &self.role))??
            }
            None => client?.get(&["roles", &self.role]).await?,
        };
        if json { print_json(&explanation) } else { print(lines(&explanation).join("\n")) }
    }
}

fn unknown(catalog: &Catalog, name: &str) -> String {
    let (kind, name, known): (_, _, Vec<_>) = match Variant::of(name) {
        Variant { commit: Some(_), .. } => {
            return format!("`{name}` names a commit; check that out, and name the role");
        }
        Variant { role, image: Some(image), .. } if catalog.role(role).is_some() => {
            ("image", image, catalog.image_names().collect())
        }
        Variant { role, .. } => ("role", role, catalog.role_names().collect()),
    };
    let mut mend = did_you_mean(name, known.iter().copied());
    if mend.is_empty() && !known.is_empty() {
        mend = format!("; it has: {}", known[..known.len().min(12)].join(", "));
    }
    format!("the lab has no {kind} `{name}`{mend}")
}

fn lines(explanation: &Explanation) -> Vec<String> {
    let Explanation { role, version, description, image, commit, recipes, attributes } = explanation;
    let commit = commit.as_ref().map(|commit| format!(", lab commit {commit:.12}")).unwrap_or_default();
    let mut lines = vec![format!("Role {role}: version {version}, image {image}{commit}")];
    lines.extend(description.lines().map(str::to_owned));
    lines.push(if recipes.is_empty() { "\nNo recipes" } else { "\nRecipes, in the order in which they run" }.into());
    for (index, recipe) in recipes.iter().enumerate() {
        let mut start = format!("{:>3}. {}:", index + 1, recipe.name);
        for by in &recipe.wanted_by {
            lines.push(row(format!("{start} {}", reason(by)), &by.at));
            start = " ".repeat(start.len());
        }
        lines.extend(recipe.from.iter().map(|from| format!("     from {}@{}/{}", from.git, from.commit, from.path)));
        lines.extend(recipe.steps.iter().flat_map(step));
    }
    lines.push(if attributes.is_empty() { "\nNo attributes" } else { "\nAttributes" }.into());
    for attribute in attributes {
        let Assignment { name, value, at } = &attribute.set;
        lines.push(row(format!("  {name} = {value}"), at));
        for Assignment { name: whole, value, at } in &attribute.overrides {
            let whole = if whole == name { String::new() } else { format!("{whole} = ") };
            lines.push(row(format!("    overrides {whole}{value}"), at));
        }
    }
    lines
}

fn row(text: String, place: &impl std::fmt::Display) -> String {
    format!("{text:<64}  {place}")
}

fn reason(by: &RecipeReference) -> String {
    format!("{} by {} {}", if by.kind == "role" { "listed" } else { "needed" }, by.kind, by.name)
}

fn step(step: &ExplainedStep) -> Vec<String> {
    let mut subject = step.subject.lines();
    let mut lines = vec![row(format!("       {} {}", step.action, subject.next().unwrap_or_default()), &step.at)];
    lines.extend(subject.map(|line| format!("           {line}")));
    let list = |words: &[String]| (!words.is_empty()).then(|| words.join(", "));
    let notes = [
        ("when", &step.when),
        ("creates", &step.creates),
        ("only_if", &step.only_if),
        ("unless", &step.unless),
        ("restart", &list(&step.restart)),
        ("secrets", &list(&step.secrets)),
        ("each_bench", &step.each_bench.then(|| "true".to_owned())),
    ];
    for (key, value) in notes {
        lines.extend(
            value.iter().map(|value| format!("         {key}: {}", value.trim().replace('\n', "\n           "))),
        );
    }
    lines
}
