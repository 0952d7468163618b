//! Renders a role's templates without a bench, to find what is undefined.
//!
//! A problem breaks its role, so a false alarm is worse than a miss: whatever depends on facts
//! counts only if it fails for two benches that have nothing in common but what the image fixes.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::time::{Duration, Instant};

use minijinja::{Error, ErrorKind};

use super::attributes::{self, Attributes};
use super::fields::Report;
use super::reads::{self, Read};
use super::recipe::RecipeFile;
use super::render::{self, Scope};
use super::{Facts, Image, ImageSource, Problem, Step, Template, version};
use crate::yaml;

/// For all of a lab. What is left out then shows on a bench, and no push holds up the next for long.
const PATIENCE: Duration = Duration::from_secs(10);

pub const FACTS: &[&str] = &["arch", "cpus", "hostname", "init", "kernel", "machine", "memory", "os", "os_version"];

/// Unknown facts and undeclared secrets are wrong in any role and under any condition. `secrets` are sorted.
pub fn check_reserved(template: &Template, found: &[Read<'_>], secrets: &[String], report: &Report) {
    // Finding a read's place takes as long as the template is.
    for read in found.iter().take_while(|_| !report.is_full()) {
        let mut parts = read.path.split('.');
        let message = match (parts.next(), parts.next()) {
            (Some("facts"), Some(fact)) if !FACTS.contains(&fact) => yaml::unknown("fact", fact, FACTS),
            (Some("secrets"), Some(name)) if secrets.binary_search_by_key(&name, String::as_str).is_err() => {
                format!("the secret `{name}` is not declared; only a step with `secrets: [{name}]` sees it")
            }
            _ => continue,
        };
        report.add(render::place_in(template, read.offset).problem(message));
    }
}

/// Remembers which recipe passed with which values, as most roles share both.
#[derive(Default)]
pub struct DryRun {
    passed: HashSet<(String, version::Hash, bool)>,
    spent: Duration,
}

impl DryRun {
    pub fn check(&mut self, role: &Subject<'_>, recipes: &[&RecipeFile], ready: Option<&Template>) -> Vec<Problem> {
        let mut problems = Vec::new();
        for file in recipes {
            let values = version::of_attributes(role.attributes, file.reads.iter().map(String::as_str));
            let key = (file.recipe.name.clone(), values, role.debian);
            if self.passed.contains(&key) {
                continue;
            }
            let before = problems.len();
            problems.extend(file.recipe.steps.iter().flat_map(|step| self.in_time(|| role.step(step))));
            if problems.len() == before {
                self.passed.insert(key);
            }
        }
        if let Some(ready) = ready {
            problems.extend(self.in_time(|| role.template(ready, role.scopes())));
        }
        problems
    }

    fn in_time<T: Default>(&mut self, check: impl FnOnce() -> T) -> T {
        if self.spent > PATIENCE {
            return T::default();
        }
        let (started, found) = (Instant::now(), check());
        self.spent += started.elapsed();
        found
    }
}

/// The role under test.
pub struct Subject<'a> {
    name: &'a str,
    attributes: &'a Attributes,
    /// Only a bootstrapped image tells us its operating system.
    debian: bool,
    scopes: OnceCell<[Scope; 2]>,
}

impl<'a> Subject<'a> {
    pub fn new(name: &'a str, attributes: &'a Attributes, image: Option<&Image>) -> Self {
        let debian = image.is_some_and(|image| matches!(image.source, ImageSource::Bootstrap(_)));
        Self { name, attributes, debian, scopes: OnceCell::new() }
    }

    fn scopes(&self) -> &[Scope; 2] {
        self.scopes.get_or_init(|| samples(self.debian).map(|facts| Scope::of(self.attributes, &facts)))
    }

    fn step(&self, step: &Step) -> Vec<Problem> {
        let secrets = step.secrets.iter().map(|name| (name.clone(), "1".to_owned())).collect();
        let scopes = self.scopes().each_ref().map(|scope| match step.secrets.as_slice() {
            [] => scope.clone(),
            _ => scope.with_secrets(&secrets),
        });
        if let Some(when) = &step.when {
            let varies = varies(&reads::of_expression(&when.0.source));
            match scopes.each_ref().map(|scope| scope.try_holds(when)) {
                [Ok(true), Ok(true)] if self.debian || !varies => {}
                [Err(error), Err(_)] => {
                    return Vec::from_iter(self.problem(&when.0, &error, varies));
                }
                _ => return Vec::new(),
            }
        }
        let templates = step.templates().into_iter();
        templates.filter_map(|template| self.template(template, &scopes)).collect()
    }

    fn template(&self, template: &Template, [one, other]: &[Scope; 2]) -> Option<Problem> {
        let error = one.try_render(template).err()?;
        other.try_render(template).err().filter(|again| again.range() == error.range())?;
        self.problem(template, &error, varies(&reads::of_template(&template.source)))
    }

    fn problem(&self, template: &Template, error: &Error, varies: bool) -> Option<Problem> {
        let mut problem = render::problem(template, error);
        let undefined = error.kind() == ErrorKind::UndefinedError;
        let path = problem.message.split('`').nth(1).unwrap_or_default();
        // `names[facts.os]` or `facts.kernel | int` may fail for the samples alone.
        let by_value = match error.kind() {
            ErrorKind::UndefinedError => path.is_empty() || path.contains(['[', '(']),
            kind => kind == ErrorKind::InvalidOperation,
        };
        // `check_reserved` has said it better.
        let reserved = undefined && (path.starts_with("facts.") || path.starts_with("secrets."));
        if (varies && by_value) || reserved {
            return None;
        }
        let mend = if undefined { self.mend(path) } else { String::new() };
        problem.message = format!("in the role `{}`, {}{mend}", self.name, problem.message);
        Some(problem)
    }

    fn mend(&self, path: &str) -> String {
        let (depth, reached) = attributes::follow(self.attributes, path);
        let siblings = reached.map_or(Some(self.attributes), |value| value.as_object());
        let siblings = siblings.into_iter().flat_map(|map| map.keys().map(String::as_str));
        let missing = path.split('.').nth(depth).unwrap_or_default();
        match yaml::did_you_mean(missing, siblings) {
            mend if mend.is_empty() => "; set it under `attributes`".to_owned(),
            mend => mend,
        }
    }
}

/// Whether the outcome may differ from bench to bench.
fn varies(found: &[Read<'_>]) -> bool {
    found.iter().any(|read| matches!(read.path.split('.').next(), Some("facts" | "secrets")))
}

pub fn samples(debian: bool) -> [Facts; 2] {
    [
        Facts {
            os: "debian".into(),
            os_version: "12".into(),
            arch: "x86_64".into(),
            kernel: "6.1.0-18-amd64".into(),
            hostname: "bench-1".into(),
            cpus: 1,
            memory: 256 << 20,
            machine: "vm".into(),
            init: "systemd".into(),
        },
        Facts {
            os: if debian { "debian" } else { "linux" }.into(),
            os_version: "13".into(),
            arch: "aarch64".into(),
            kernel: "7.0.1".into(),
            hostname: "other-2".into(),
            cpus: 64,
            memory: 256 << 30,
            machine: "container".into(),
            init: "none".into(),
        },
    ]
}
