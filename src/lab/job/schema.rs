//! The JSON Schema of a job's file.

use schemars::Schema;
use serde_json::{Value, json};

use super::steps::ACTIONS;
use crate::lab::schema::{count, flag, object, text, texts, unit};
use crate::units::Span;

fn one_or_more(item: impl serde::Serialize) -> Value {
    json!({ "anyOf": [item, { "type": "array", "items": item }] })
}

fn map_of(value: Value, about: &str) -> Value {
    json!({ "type": "object", "additionalProperties": value, "description": about })
}

fn events() -> Schema {
    let refs = |about| json!({ "anyOf": [texts(about), flag("All, or none.")] });
    let push = json!({
        "repo": text("The repository's URL."),
        "branches": refs("Globs of branches; a leading ! excludes."),
        "tags": refs("Globs of tags."),
        "pull_requests": refs("Globs of the branches that requests aim at."),
        "paths": texts("Globs of files, one of which must have changed."),
        "poll": unit::<Span>("How often to look; 1m by default."),
        "supersede": flag("Whether a newer commit cancels its ref's unfinished runs; true by default."),
    });
    let package = json!({
        "apt": text("An APT repository's URL."),
        "rpm": text("An RPM repository's URL."),
        "suite": text("The APT suite. Without it, or ending in /, the repository is flat."),
        "component": text("main by default."),
        "name": texts("The packages to watch."),
        "arch": text("The architecture."),
        "poll": unit::<Span>("How often to look; 5m by default."),
    });
    let cron = text("Minute, hour, day, month and weekday.");
    let schedule = object(json!({ "cron": cron, "zone": text("Such as Europe/Berlin; UTC by default.") }), &["cron"]);
    let job = text("The job whose pass starts this one.");
    let after = object(json!({ "job": job, "pull_requests": flag("Whether requests' runs count.") }), &["job"]);
    let properties = json!({
        "push": one_or_more(object(push, &["repo"])),
        "package": one_or_more(object(package, &["name"])),
        "schedule": one_or_more(json!({ "anyOf": [schedule, cron] })),
        "after": one_or_more(json!({ "anyOf": [after, job] })),
    });
    object(properties, &[])
}

fn step() -> Schema {
    let properties = json!({
        "run": text("Runs this under sh -e, in /work."),
        "install": texts("Installs packages, from the watched repository at the version that started the run."),
        "reboot": { "const": true },
        "name": text("What the log calls the step."),
        "on": text("One of the job's benches; the last by default."),
        "timeout": unit::<Span>("How long the step may take."),
        "env": map_of(text("A variable's value."), "Over the job's."),
        "always": flag("Runs after a failure or a time-out too."),
    });
    let mut schema = object(properties, &[]);
    schema.insert("oneOf".into(), json!(ACTIONS.map(|action| json!({ "required": [action] }))));
    schema
}

fn monitor() -> Schema {
    let attended = |mut own: Value| {
        own["severity"] = json!({ "enum": ["info", "warning", "error", "critical"] });
        own["owner"] = text("Who attends to an incident.");
        own["guide"] = text("The URL of what to do then.");
        own["notify"] = texts("Names under `notify` in the server's settings.");
        own
    };
    let rule = attended(json!({
        "heartbeat": unit::<Span>("A run must pass or fail this often."),
        "failures": count(1, "So many runs in a row must not fail."),
        "pass_rate": text("The least share of runs that pass, such as 95%."),
        "duration": unit::<Span>("The most that the median run may take."),
        "over": unit::<Span>("The window of `pass_rate` or `duration`."),
    }));
    let healthy_for = unit::<Span>("How long a rule must be kept for its incident to resolve; 10m by default.");
    object(attended(json!({ "rules": one_or_more(object(rule, &[])), "healthy_for": healthy_for })), &["rules"])
}

pub fn schema() -> Schema {
    let checkout = json!({
        "repo": text("The repository's URL; that of the first push by default."),
        "ref": text("A branch, a tag or a commit."),
        "submodules": flag("true by default."),
    });
    let parameter = json!({
        "description": text("What it is for."),
        "default": text("Without one, a start must give a value."),
        "choices": texts("The values that it takes."),
    });
    let rolling = json!({
        "times": count(1, "How often each run that passed is repeated; 1000 by default."),
        "pause": unit::<Span>("Between two repeats."),
    });
    let quarantine = json!({
        "max": count(1, "The most tests in quarantine at a time; 20 by default."),
        "bugs": text("The repository in which bugs are filed, or false; the job's own by default."),
        "poll": unit::<Span>("How often to see whether a bug is closed; 5m by default."),
        "statuses": one_or_more(count(1, "What the command exits with when only tests have failed; 1 by default.")),
    });
    let keep = json!({ "on": { "enum": ["failure", "always"] }, "for": unit::<Span>("How long the benches stay.") });
    let to = text("A name under `notify` in the server's settings.");
    let notify = json!({ "to": to, "on": one_or_more(json!({ "enum": ["failure", "recovery", "always"] })) });
    let properties = json!({
        "description": text("What the job is for."),
        "role": text("A name in roles/."),
        "benches": map_of(text("A name in roles/."), "Several benches, which reach each other by these names."),
        "on": events(),
        "checkout": { "anyOf": [object(checkout, &[]), { "const": false }] },
        "parameters": map_of(json!({ "anyOf": [object(parameter, &[]), text("The default.")] }), "For manual starts."),
        "matrix": map_of(texts("The axis's values."), "One run for each combination. `role` and `image` choose the bench."),
        "env": map_of(text("A variable's value."), "For all steps."),
        "secrets": texts("Names under `secrets` in the server's settings."),
        "client": flag("Puts the command line on the benches, for `benchyard traffic replay`."),
        "steps": { "type": "array", "items": step() },
        "timeout": unit::<Span>("For all steps together; 1h by default."),
        "wait": unit::<Span>("How long to wait for benches; 12h by default."),
        "retries": count(0, "Further attempts after a fault of Benchyard or the bench; 2 by default."),
        "results": texts("Globs of JUnit, TRX or TAP files."),
        "artifacts": texts("Globs of other files to keep."),
        "shards": count(1, "Splits the test files over this many benches. A step gets its files as \"$@\"."),
        "test_files": texts("Globs of the files that are split; a leading ! excludes."),
        "keep": object(keep, &["for"]),
        "priority": { "enum": ["low", "normal", "high"] },
        "concurrency": count(1, "The most runs of this job at a time."),
        "notify": one_or_more(json!({ "anyOf": [object(notify, &["to"]), to] })),
        "level": text("The level of the tests that `levels` doesn't name, such as L1."),
        "levels": map_of(texts("Globs for suite::name."), "Each level's tests."),
        "rolling": { "anyOf": [object(rolling, &[]), flag("Repeats the latest run that passed, on spare capacity.")] },
        "quarantine": { "anyOf": [object(quarantine, &[]), flag("Flaky tests stop failing runs.")] },
        "monitor": monitor(),
    });
    object(properties, &["steps"])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::job::{events, monitor, read, reliability, schedule, steps};
    use crate::lab::schema::tests::assert_keys;

    #[test]
    fn the_schema_has_the_keys_that_the_reader_takes() {
        for (at, keys) in [
            ("", read::KEYS),
            ("/properties/on", events::KEYS),
            ("/properties/on/properties/push/anyOf/0", events::PUSH_KEYS),
            ("/properties/on/properties/package/anyOf/0", events::PACKAGE_KEYS),
            ("/properties/on/properties/schedule/anyOf/0/anyOf/0", schedule::KEYS),
            ("/properties/on/properties/after/anyOf/0/anyOf/0", events::AFTER_KEYS),
            ("/properties/checkout/anyOf/0", events::CHECKOUT_KEYS),
            ("/properties/parameters/additionalProperties/anyOf/0", read::PARAMETER_KEYS),
            ("/properties/steps/items", steps::KEYS),
            ("/properties/keep", read::KEEP_KEYS),
            ("/properties/rolling/anyOf/0", reliability::ROLLING_KEYS),
            ("/properties/quarantine/anyOf/0", reliability::QUARANTINE_KEYS),
            ("/properties/monitor", monitor::KEYS),
            ("/properties/monitor/properties/rules/anyOf/0", monitor::RULE_KEYS),
            ("/properties/notify/anyOf/0/anyOf/0", read::NOTIFY_KEYS),
        ] {
            assert_keys(&schema().as_value().pointer(at).unwrap()["properties"], keys);
        }
    }
}
