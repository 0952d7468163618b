//! A job's `monitor`: the rules that each of its cells must keep.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::read::destination;
use crate::lab::fields::{Field, Fields};
use crate::units::Span;

pub const KEYS: &[&str] = &["rules", "healthy_for", "severity", "owner", "guide", "notify"];
pub const RULE_KEYS: &[&str] =
    &["heartbeat", "failures", "pass_rate", "duration", "over", "severity", "owner", "guide", "notify"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Monitor {
    pub rules: Vec<Rule>,
    /// How long a rule must be kept for its incident to resolve.
    pub healthy_for: Span,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    pub check: Check,
    pub severity: Severity,
    pub owner: Option<String>,
    /// A URL.
    pub guide: Option<String>,
    pub notify: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Heartbeat(Span),
    Failures(u32),
    PassRate { percent: f64, over: Span },
    Duration { median: Span, over: Span },
}

/// PagerDuty's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Info,
    Warning,
    Error,
    Critical,
}

const SEVERITIES: [(&str, Severity); 4] = [
    ("info", Severity::Info),
    ("warning", Severity::Warning),
    ("error", Severity::Error),
    ("critical", Severity::Critical),
];

impl Check {
    pub fn word(self) -> &'static str {
        match self {
            Check::Heartbeat(_) => "heartbeat",
            Check::Failures(_) => "failures",
            Check::PassRate { .. } => "pass_rate",
            Check::Duration { .. } => "duration",
        }
    }
}

impl Rule {
    /// Tells it from its monitor's others, and stays when its limit is edited.
    pub fn key(&self) -> String {
        format!("{} {}", self.check.word(), SEVERITIES[self.severity as usize].0)
    }
}

fn percent(field: Field<'_>) -> Option<f64> {
    let number = field.text()?.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    number.filter(|&number| number > 0.0 && number <= 100.0).or_else(|| field.refuse("write `pass_rate` like `95%`"))
}

fn check(rule: Fields<'_>) -> Option<Check> {
    let [field] = RULE_KEYS[..4].iter().filter_map(|key| rule.get(key)).collect::<Vec<_>>()[..] else {
        return rule.lacks("a rule has just one of `heartbeat`, `failures`, `pass_rate` and `duration`");
    };
    let span = |field: Field<'_>| field.at_least(Span(Duration::from_secs(1)));
    let over =
        || span(rule.get("over").or_else(|| rule.lacks("say over which time it is measured, as in `over: 1h`"))?);
    match (field.key, rule.get("over")) {
        ("pass_rate", _) => Some(Check::PassRate { percent: percent(field)?, over: over()? }),
        ("duration", _) => Some(Check::Duration { median: Span(field.duration()?), over: over()? }),
        (_, Some(over)) => over.refuse("`over` goes with `pass_rate` and `duration`"),
        ("failures", _) => field.number(1..=1000).map(Check::Failures),
        _ => span(field).map(Check::Heartbeat),
    }
}

/// What `fields` says of who attends to a rule, over what `usual` has.
fn attended(fields: Fields<'_>, usual: &Rule) -> Rule {
    let is_line = |text: &str| (1..=100).contains(&text.len()) && !text.contains(char::is_control);
    let is_url = |text: &str| reqwest::Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    let text =
        |key, test: fn(&str) -> bool, what| fields.read(key, |field| field.text_that(test, what)).map(str::to_owned);
    Rule {
        check: usual.check,
        severity: fields.read("severity", |field| field.one_of("severity", &SEVERITIES)).unwrap_or(usual.severity),
        owner: text("owner", is_line, "one line of up to 100 bytes").or(usual.owner.clone()),
        guide: text("guide", is_url, "an http or https URL").or(usual.guide.clone()),
        notify: if fields.has("notify") { fields.list("notify", destination) } else { usual.notify.clone() },
    }
}

pub fn read(field: Field<'_>) -> Option<Monitor> {
    let fields = field.map(KEYS)?;
    let none =
        Rule { check: Check::Failures(1), severity: Severity::Error, owner: None, guide: None, notify: Vec::new() };
    let (usual, mut rules) = (attended(fields, &none), Vec::<Rule>::new());
    let written = fields.get("rules").filter(|rules| rules.items().next().is_some());
    for field in written.or_else(|| fields.lacks("a monitor needs `rules`, such as `- heartbeat: 15m`"))?.items() {
        let read = |own| Some(Rule { check: check(own)?, ..attended(own, &usual) });
        match field.map(RULE_KEYS).and_then(read) {
            Some(rule) if rules.iter().any(|other| other.key() == rule.key()) => {
                field.complain(format!("two `{}` rules must differ in `severity`", rule.check.word()));
            }
            rule => rules.extend(rule),
        }
    }
    let healthy_for = Span(fields.read("healthy_for", Field::duration).unwrap_or(Duration::from_mins(10)));
    Some(Monitor { rules, healthy_for })
}
