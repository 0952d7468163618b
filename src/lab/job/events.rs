//! Reads a job's `on` and `checkout`.

use std::time::Duration;

use super::{After, Checkout, Events, PackageRepository, PackageWatch, Patterns, Push, Schedule};
use crate::lab::Address;
use crate::lab::fields::{Field, Fields};
use crate::lab::node::Name;
use crate::units::Span;

pub const KEYS: &[&str] = &["push", "package", "schedule", "after"];
pub const PUSH_KEYS: &[&str] = &["repo", "branches", "tags", "pull_requests", "paths", "poll", "supersede"];
pub const PACKAGE_KEYS: &[&str] = &["apt", "rpm", "suite", "component", "name", "arch", "poll"];
pub const AFTER_KEYS: &[&str] = &["job", "pull_requests"];
pub const CHECKOUT_KEYS: &[&str] = &["repo", "ref", "submodules"];

const MAX_EVENTS: usize = 20;

/// Other systems take an event's name alone, as they have just one repository to watch.
fn bare<T>(field: Field<'_>, event: &str) -> Option<T> {
    let example = match event {
        "push" => "{ repo: URL }",
        "package" => "{ apt: URL, name: NAME }",
        "schedule" => "\"0 3 * * *\"",
        "after" => "JOB",
        _ => return field.refuse(crate::yaml::unknown("event", event, KEYS)),
    };
    field.refuse(format!("`{event}` needs to know what to wait for; write `on: {{ {event}: {example} }}`"))
}

/// Also returns where each `after` is written.
pub fn read(field: Field<'_>) -> Option<(Events, Vec<Name>)> {
    if let Some((item, event)) = field.items().find_map(|item| Some((item, item.scalar()?))) {
        return bare(item, event);
    }
    let fields = field.map(KEYS)?;
    if let Some(empty) = KEYS.iter().filter_map(|key| fields.get(key)).find(|event| event.items().next().is_none()) {
        return bare(empty, empty.key);
    }
    if let Some((_, many)) = fields.iter().find(|(_, field)| field.items().count() > MAX_EVENTS) {
        return many.refuse(format!("`{}` takes at most {MAX_EVENTS} entries; split the job", many.key));
    }
    let (after, names) = fields.list("after", after).into_iter().unzip();
    let events = Events {
        push: fields.list("push", push),
        package: fields.list("package", package),
        schedule: fields.list("schedule", Schedule::read),
        after,
    };
    Some((events, names))
}

fn poll(fields: Fields<'_>, minutes: u64) -> Span {
    let written = fields.read("poll", |field| field.at_least(Span(Duration::from_millis(100))));
    written.unwrap_or(Span(Duration::from_mins(minutes)))
}

fn repo(fields: Fields<'_>) -> Option<Address> {
    fields.get("repo").or_else(|| fields.lacks("name the repository with `repo: URL`"))?.address()
}

fn push(field: Field<'_>) -> Option<Push> {
    let fields = field.map(PUSH_KEYS)?;
    let patterns = |key| {
        let read = |field: Field<'_>| match () {
            () if field.is_word("true") => Some(Patterns::all()),
            () if field.is_word("false") => None,
            () => Patterns::read(field).and_then(|patterns| {
                match patterns.0.iter().find(|glob| glob.trim_start_matches('!').starts_with("refs/")) {
                    Some(glob) => {
                        field.refuse(format!("`{glob}` would match nothing; leave out `refs/heads/` or `refs/tags/`"))
                    }
                    None => Some(patterns),
                }
            }),
        };
        fields.read(key, read).unwrap_or_default()
    };
    let chosen = ["branches", "tags", "pull_requests"].into_iter().any(|key| fields.has(key));
    Some(Push {
        branches: if chosen { patterns("branches") } else { Patterns::all() },
        tags: patterns("tags"),
        pull_requests: patterns("pull_requests"),
        paths: fields.read("paths", Patterns::read).unwrap_or_default(),
        poll: poll(fields, 1),
        supersede: fields.read("supersede", Field::boolean).unwrap_or(true),
        repo: repo(fields)?,
    })
}

/// Nothing that a shell, a URL or a sources.list would read as more than a word.
pub fn is_word(text: &str, marks: &str) -> bool {
    text.len() <= 200
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !text.contains("..")
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c) || marks.contains(c))
}

fn package_url(field: Field<'_>) -> Option<String> {
    match reqwest::Url::parse(field.text()?) {
        Ok(url) if !url.username().is_empty() || url.password().is_some() => {
            field.refuse("the URL holds a login; put that under `repositories` in the server's settings")
        }
        Ok(url) if matches!(url.scheme(), "http" | "https") && url.query().or(url.fragment()).is_none() => {
            Some(url.as_str().trim_end_matches('/').to_owned())
        }
        _ => field.refuse(format!("`{}` takes an http or https URL, without `?` or `#`", field.key)),
    }
}

fn package_repository(fields: Fields<'_>) -> Option<PackageRepository> {
    let path = |key, what| {
        let is_path = |text: &str| text == "./" || text == "/" || is_word(text.trim_start_matches("./"), "/");
        fields.read(key, |field| field.text_that(is_path, what)).map(str::to_owned)
    };
    let (suite, component) = (path("suite", "a suite, such as `stable`"), path("component", "a component"));
    match (fields.get("apt"), fields.get("rpm")) {
        (Some(_), Some(rpm)) => rpm.refuse("write `apt` or `rpm`; a list under `package` watches both"),
        (None, None) => fields.lacks("name the repository with `apt: URL` or `rpm: URL`"),
        (None, Some(rpm)) => match fields.get("suite").or(fields.get("component")) {
            Some(odd) => odd.refuse(format!("`{}` has a meaning only with `apt`", odd.key)),
            None => Some(PackageRepository::Rpm { url: package_url(rpm)? }),
        },
        (Some(apt), None) => match (suite.unwrap_or("./".into()), fields.get("component")) {
            (suite, _) if !suite.ends_with('/') => Some(PackageRepository::Apt {
                url: package_url(apt)?,
                suite,
                component: component.unwrap_or("main".into()),
            }),
            (_, Some(odd)) => odd.refuse("a flat repository has no components; add `suite: NAME`, or remove this"),
            (folder, None) => Some(PackageRepository::Flat { url: package_url(apt)?, folder }),
        },
    }
}

fn package(field: Field<'_>) -> Option<PackageWatch> {
    let fields = field.map(PACKAGE_KEYS)?;
    let word = |field: Field<'_>, what| field.text_that(|text| is_word(text, ""), what).map(str::to_owned);
    if fields.get("name").is_none_or(|names| names.items().next().is_none()) {
        fields.lacks::<()>("say which package to watch with `name: NAME`");
    }
    Some(PackageWatch {
        names: fields.list("name", |field| word(field, "a package's name")),
        arch: fields.read("arch", |field| word(field, "an architecture, such as `amd64`")),
        poll: poll(fields, 5),
        repository: package_repository(fields)?,
    })
}

fn after(field: Field<'_>) -> Option<(After, Name)> {
    let (name, pull_requests) = match field.is_map() {
        true => {
            let fields = field.map(AFTER_KEYS)?;
            let job = fields.get("job").or_else(|| fields.lacks("name the job to follow with `job: NAME`"))?;
            (job.name()?, fields.read("pull_requests", Field::boolean).unwrap_or(false))
        }
        false => (field.name()?, false),
    };
    Some((After { job: name.text.clone(), pull_requests }, name))
}

pub fn checkout(field: Option<Field<'_>>, events: &Events) -> Option<Checkout> {
    let pushed = events.push.first().map(|push| Checkout {
        repo: push.repo.clone(),
        reference: push.branches.first_literal().cloned(),
        submodules: true,
    });
    let Some(field) = field else { return pushed };
    let fields = Some(field).filter(|field| !field.is_word("false"))?.map(CHECKOUT_KEYS)?;
    let is_ref = |text: &str| !text.contains('\0') && git2::Reference::is_valid_name(&format!("refs/heads/{text}"));
    let reference = fields.read("ref", |field| field.text_that(is_ref, "a branch, a tag or a commit"));
    let submodules = fields.read("submodules", Field::boolean).unwrap_or(true);
    let (repo, usual) = match pushed.filter(|_| !fields.has("repo")) {
        Some(pushed) => (pushed.repo, pushed.reference),
        None => (repo(fields)?, None),
    };
    Some(Checkout { repo, reference: reference.map(str::to_owned).or(usual), submodules })
}
