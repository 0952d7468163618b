//! Reads a job's steps. Their text is no template: values reach a command as variables, so they stay text.

use std::collections::BTreeMap;

use super::events::is_word;
use super::{JobAction, JobBench, JobStep};
use crate::lab::fields::Field;
use crate::lab::step;
use crate::units::Span;
use crate::yaml;

pub const ACTIONS: [&str; 3] = ["run", "install", "reboot"];
pub const KEYS: &[&str] = &["run", "install", "reboot", "name", "on", "timeout", "env", "always"];

/// Below the kernel's limit for one argument or variable.
const MAX_TEXT: usize = 100 << 10;

pub fn is_variable(text: &str) -> bool {
    text.len() <= 64 && step::is_variable(text)
}

/// Text that a process can be given.
pub fn value(field: Field<'_>) -> Option<String> {
    let text = Some(field.text()?).filter(|text| text.len() <= MAX_TEXT && !text.contains('\0'));
    text.map(str::to_owned).or_else(|| field.refuse(format!("`{}` is over 100KiB or holds a NUL character", field.key)))
}

pub fn env(field: Field<'_>) -> Option<BTreeMap<String, String>> {
    let mut env = BTreeMap::new();
    for (place, field) in field.open_map()?.iter() {
        if !is_variable(field.key) {
            let why = format!("`{}` is not a variable's name; use letters, digits and `_`", field.key);
            field.report.add(place.problem(why));
        }
        env.extend(value(field).map(|value| (field.key.to_owned(), value)));
    }
    Some(env)
}

fn action(field: Field<'_>) -> Option<JobAction> {
    let package = |item: Field<'_>| {
        item.text_that(|text| is_word(text, "=:~^"), "a package's `name` or `name=version`").map(str::to_owned)
    };
    match field.key {
        "run" if field.text()?.trim().is_empty() => field.refuse("`run` is empty; give it a command"),
        "run" => value(field).map(JobAction::Run),
        "install" if field.items().next().is_none() => field.refuse("`install` is empty; name a package"),
        "install" => Some(JobAction::Install(field.items().filter_map(package).collect())),
        _ if field.boolean()? => Some(JobAction::Reboot),
        _ => field.refuse("`reboot: false` does nothing; remove the step"),
    }
}

fn bench(field: Field<'_>, benches: &[JobBench]) -> Option<usize> {
    let name = field.text()?;
    let names: Vec<_> = benches.iter().map(|bench| bench.name.as_str()).filter(|name| !name.is_empty()).collect();
    names.iter().position(|known| *known == name).or_else(|| match names.is_empty() {
        true => field.refuse("`on` names one of the job's `benches`, but it has none; remove this"),
        false => field.refuse(yaml::unknown("bench", name, &names)),
    })
}

pub fn read(field: Field<'_>, benches: &[JobBench]) -> Option<JobStep> {
    if let Some(command) = field.scalar() {
        return field.refuse(format!("a step says what it does; write `run: {command:.40}`"));
    }
    let fields = field.map(KEYS)?;
    let actions: Vec<_> = ACTIONS.iter().filter_map(|key| fields.get(key)).collect();
    Some(JobStep {
        name: fields.read("name", Field::text).map(str::to_owned),
        bench: fields.read("on", |field| bench(field, benches)).unwrap_or(benches.len().saturating_sub(1)),
        timeout: fields.read("timeout", Field::duration).map(Span),
        env: fields.read("env", env).unwrap_or_default(),
        always: fields.read("always", Field::boolean).unwrap_or(false),
        action: match actions[..] {
            [one] => action(one)?,
            [] => fields.lacks("a step needs one of `run`, `install` and `reboot`")?,
            [first, second, ..] => second
                .refuse(format!("a step does one thing; put `{}` and `{}` in two steps", first.key, second.key))?,
        },
    })
}
