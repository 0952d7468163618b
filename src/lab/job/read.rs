//! Reads `jobs/NAME.yaml`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::patterns::globs;
use super::steps::{self, is_variable};
use super::{
    Job, JobBench, JobFile, Keep, MAX_SHARDS, Notify, NotifyOn, Parameter, events, monitor, reliability, tidy_glob,
    tidy_test_glob,
};
use crate::lab::Image;
use crate::lab::fields::{Field, Fields};
use crate::lab::library::{Shelf, is_name};
use crate::lab::role::RoleFile;
use crate::store::Priority;
use crate::units::Span;

pub const KEYS: &[&str] = &[
    "description",
    "role",
    "benches",
    "on",
    "checkout",
    "parameters",
    "matrix",
    "env",
    "secrets",
    "client",
    "steps",
    "timeout",
    "wait",
    "retries",
    "results",
    "artifacts",
    "shards",
    "test_files",
    "keep",
    "priority",
    "concurrency",
    "notify",
    "level",
    "levels",
    "rolling",
    "quarantine",
    "monitor",
];
pub const PARAMETER_KEYS: &[&str] = &["description", "default", "choices"];
pub const KEEP_KEYS: &[&str] = &["on", "for"];
pub const NOTIFY_KEYS: &[&str] = &["to", "on"];

const MAX_CELLS: usize = 256;
const MAX_STEPS: usize = 100;
const MAX_BENCHES: usize = 64;
/// Of `parameters`, and of a matrix's axes.
const MAX_NAMES: usize = 256;

pub fn read(name: &str, root: Field<'_>, roles: &Shelf<RoleFile>, images: &Shelf<Arc<Image>>) -> Option<JobFile> {
    let fields = root.map(KEYS)?;
    let (on, after) = fields.read("on", events::read).unwrap_or_default();
    let matrix = fields.read("matrix", |field| matrix(field, roles, images)).unwrap_or_default();
    let benches = benches(fields, roles, matrix.iter().any(|(axis, _)| axis == "role"));
    match fields.get("steps").map_or(0, |steps| steps.items().count()) {
        0 => fields.lacks("a job needs `steps`, such as `- run: make test`"),
        1..=MAX_STEPS => Some(()),
        _ => fields.get("steps")?.refuse(format!("a job has at most {MAX_STEPS} steps; put some into a script")),
    };
    if let Some(files) = fields.get("test_files").filter(|_| !fields.has("shards")) {
        files.complain("`test_files` names what is split over shards; add `shards: 8`, or remove it");
    }
    let span = |key, hours| Span(fields.read(key, Field::duration).unwrap_or(Duration::from_hours(hours)));
    let files = |key| fields.read(key, |field| globs(field, tidy_glob)).unwrap_or_default();
    let priorities = [("low", Priority::Low), ("normal", Priority::Normal), ("high", Priority::High)];
    let starts_itself = !(on.push.is_empty() && on.package.is_empty() && on.schedule.is_empty() && on.after.is_empty());
    for key in ["level", "levels", "quarantine"].into_iter().filter(|_| !fields.has("results")) {
        let needless = fields.get(key).filter(|field| !field.is_word("false"));
        needless.inspect(|field| field.complain(format!("`{key}` is about tests; name their files in `results`")));
    }
    let checkout = events::checkout(fields.get("checkout"), &on);
    let job = Job {
        name: name.to_owned(),
        description: fields.read("description", Field::text).unwrap_or_default().to_owned(),
        parameters: fields.read("parameters", |field| parameters(field, starts_itself)).unwrap_or_default(),
        env: fields.read("env", steps::env).unwrap_or_default(),
        secrets: fields.list("secrets", |field| field.text_that(is_variable, "a secret's name").map(str::to_owned)),
        client: fields.read("client", Field::boolean).unwrap_or(false),
        steps: fields.list("steps", |field| steps::read(field, &benches)),
        timeout: span("timeout", 1),
        wait: span("wait", 12),
        retries: fields.read("retries", |field| field.number(0..=10)).unwrap_or(2),
        results: files("results"),
        artifacts: files("artifacts"),
        shards: fields.read("shards", |field| field.number(1..=MAX_SHARDS)),
        test_files: fields.read("test_files", |field| globs(field, tidy_test_glob)).unwrap_or_default(),
        keep: fields.read("keep", keep),
        priority: fields.read("priority", |field| field.one_of("priority", &priorities)).unwrap_or_default(),
        concurrency: fields.read("concurrency", |field| field.number(1..=100_000)),
        notify: fields.list("notify", notify),
        levels: reliability::levels(fields),
        rolling: fields.read("rolling", reliability::rolling),
        quarantine: fields.read("quarantine", |field| reliability::quarantine(field, checkout.as_ref())),
        monitor: fields.read("monitor", monitor::read),
        checkout,
        benches,
        on,
        matrix,
    };
    Some(JobFile { job: Arc::new(job), after })
}

/// The name of something on a shelf.
fn named<T>(field: Field<'_>, shelf: &Shelf<T>) -> Option<String> {
    let name = field.name()?;
    shelf.find(&name).map_err(|problem| field.report.add(problem)).ok()?;
    Some(name.text)
}

/// The entries of a map whose keys become parts of variables' or hosts' names.
fn named_entries<'a>(field: Field<'a>) -> Vec<Field<'a>> {
    let Some(map) = field.open_map() else { return Vec::new() };
    if map.iter().count() > MAX_NAMES {
        field.complain(format!("`{}` takes at most {MAX_NAMES} names; remove some", field.key));
        return Vec::new();
    }
    let mut entries = Vec::<Field>::new();
    let spelling = |field: &Field| field.key.to_ascii_uppercase().replace('-', "_");
    for (place, entry) in map.iter() {
        let why = match entries.iter().find(|other| spelling(other) == spelling(&entry)) {
            _ if !is_name(entry.key) || !is_variable(&spelling(&entry)) => {
                "is not a name; use up to 64 letters, digits, `_` and `-`, and a letter first".into()
            }
            Some(other) => format!("can't be told from `{}`; rename one", other.key),
            None => {
                entries.push(entry);
                continue;
            }
        };
        field.report.add(place.problem(format!("`{}` {why}", entry.key)));
    }
    entries
}

fn benches(fields: Fields<'_>, roles: &Shelf<RoleFile>, in_matrix: bool) -> Vec<JobBench> {
    let bench = |name: &str, role: Option<Field<'_>>| JobBench {
        name: name.to_owned(),
        role: role.and_then(|role| named(role, roles)).unwrap_or_default(),
    };
    let Some(several) = fields.get("benches") else {
        if !fields.has("role") && !in_matrix {
            fields.lacks::<()>("a job needs `role: NAME`, or `benches: { NAME: ROLE }` for several");
        }
        return vec![bench("", fields.get("role"))];
    };
    fields.get("role").inspect(|role| role.complain("write `role` or `benches`, not both"));
    if several.open_map().is_some_and(|map| !(1..=MAX_BENCHES).contains(&map.iter().count())) {
        several.complain(format!("`benches` takes 1 to {MAX_BENCHES} entries of `NAME: ROLE`"));
        return Vec::new();
    }
    named_entries(several).into_iter().map(|entry| bench(entry.key, Some(entry))).collect()
}

fn matrix(field: Field<'_>, roles: &Shelf<RoleFile>, images: &Shelf<Arc<Image>>) -> Option<Vec<(String, Vec<String>)>> {
    let axes = named_entries(field);
    let cells = axes.iter().fold(1usize, |cells, axis| cells.saturating_mul(axis.items().count().max(1)));
    if cells > MAX_CELLS {
        return field.refuse(format!("the matrix has {cells} cells, and the most is {MAX_CELLS}; split the job"));
    }
    let axis = |axis: Field<'_>| {
        if axis.items().next().is_none() {
            axis.complain(format!("`{}` has no values, so nothing would run; add one", axis.key));
        }
        let mut values = Vec::new();
        for item in axis.items() {
            let is_line = |text: &str| text.len() <= 100 && !text.contains(char::is_control);
            let value = match axis.key {
                "role" => named(item, roles),
                "image" => named(item, images),
                _ => item.text_that(is_line, "one line of up to 100 bytes").map(str::to_owned),
            };
            match value {
                Some(value) if values.contains(&value) => item.complain(format!("`{value}` is here twice; remove one")),
                value => values.extend(value),
            }
        }
        (axis.key.to_owned(), values)
    };
    Some(axes.into_iter().map(axis).collect())
}

fn parameters(field: Field<'_>, starts_itself: bool) -> Option<BTreeMap<String, Parameter>> {
    let parameter = |field: Field<'_>| {
        if !field.is_map() {
            return Some(Parameter { default: Some(steps::value(field)?), ..Parameter::default() });
        }
        let fields = field.map(PARAMETER_KEYS)?;
        let (default, choices) = (fields.read("default", steps::value), fields.list("choices", steps::value));
        if default.as_ref().is_some_and(|default| !choices.is_empty() && !choices.contains(default)) {
            return fields.get("default")?.refuse("the default is not among the `choices`; add it there");
        }
        if starts_itself && !fields.has("default") {
            return fields.lacks(&format!("events start this job, and give `{}` no value; add a `default`", field.key));
        }
        let description = fields.read("description", Field::text).unwrap_or_default().to_owned();
        Some(Parameter { description, default, choices })
    };
    Some(named_entries(field).into_iter().filter_map(|field| Some((field.key.to_owned(), parameter(field)?))).collect())
}

fn keep(field: Field<'_>) -> Option<Keep> {
    let fields = field.map(KEEP_KEYS)?;
    let always = fields.read("on", |field| field.one_of("occasion", &[("failure", false), ("always", true)]));
    let span = fields.get("for").or_else(|| fields.lacks("say how long to keep the benches, as in `for: 2h`"))?;
    Some(Keep { always: always.unwrap_or(false), span: Span(span.duration()?) })
}

fn notify(field: Field<'_>) -> Option<Notify> {
    let occasions = [("failure", NotifyOn::Failure), ("recovery", NotifyOn::Recovery), ("always", NotifyOn::Always)];
    let (to, mut on) = match field.is_map() {
        true => {
            let fields = field.map(NOTIFY_KEYS)?;
            let on = fields.list("on", |field| field.one_of("occasion", &occasions));
            (fields.get("to").or_else(|| fields.lacks("say whom to tell with `to: NAME`"))?, on)
        }
        false => (field, Vec::new()),
    };
    if on.is_empty() {
        on = vec![NotifyOn::Failure, NotifyOn::Recovery];
    }
    Some(Notify { to: destination(to)?, on })
}

pub fn destination(field: Field<'_>) -> Option<String> {
    field.text_that(is_name, "a name under `notify` in the server's settings").map(str::to_owned)
}
