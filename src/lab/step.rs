//! Reads one step of a recipe.

use std::collections::BTreeMap;
use std::time::Duration;

use super::fields::{Field, Fields};
use super::folder::Folder;
use super::{Access, Action, Content, Step, Template, image, playbook, render};

const FILE_KEYS: &[&str] = &["source", "content", "owner", "group", "mode"];

/// Each action and its own keys. The last two also modify other actions, so they yield to them.
pub const ACTIONS: [(&str, &[&str]); 10] = [
    ("package", &[]),
    ("directory", &["owner", "group", "mode"]),
    ("file", FILE_KEYS),
    ("template", FILE_KEYS),
    ("service", &["command", "restart_on_clone"]),
    ("run", &[]),
    ("reboot", &[]),
    ("ansible", &["vars", "groups"]),
    ("user", &["home", "shell", "groups"]),
    ("restart", &[]),
];

const COMMON_KEYS: &[&str] = &[
    "when",
    "creates",
    "only_if",
    "unless",
    "user",
    "cwd",
    "env",
    "timeout",
    "retries",
    "restart",
    "each_bench",
    "secrets",
];

pub fn keys() -> Vec<&'static str> {
    let mut keys: Vec<_> = ACTIONS.iter().map(|(action, _)| *action).collect();
    for key in ACTIONS.iter().flat_map(|(_, own)| *own).chain(COMMON_KEYS) {
        if !keys.contains(key) {
            keys.push(key);
        }
    }
    keys
}

/// One step, except that `restart: [a, b]` becomes one for each service.
pub fn read(item: Field<'_>, folder: &mut Folder<'_>) -> Option<Vec<Step>> {
    if !item.is_map() {
        return item.refuse("a step is a map; for a command write `- run: COMMAND`");
    }
    let fields = item.map(&keys())?;
    let main = action_key(fields)?;
    let actions = actions(main, fields, folder);
    let template = |key| fields.read(key, Field::template);
    let mut secrets = fields.list("secrets", |item| item.text_that(is_variable, VARIABLE).map(str::to_owned));
    secrets.sort();
    secrets.dedup();
    let common = Step {
        place: item.node.place.clone(),
        key: ACTIONS.iter().map(|(key, _)| *key).find(|key| *key == main.key)?,
        action: Action::Package(Vec::new()),
        when: fields.read("when", Field::condition),
        creates: template("creates"),
        only_if: template("only_if"),
        unless: template("unless"),
        user: template("user").filter(|_| main.key != "user"),
        cwd: template("cwd"),
        env: fields.read("env", env).unwrap_or_default(),
        timeout: fields.read("timeout", Field::duration).unwrap_or(Duration::from_mins(10)),
        retries: fields.read("retries", |field| field.number(0..=100)).unwrap_or(0),
        restart: match main.key {
            "restart" => Vec::new(),
            _ => fields.list("restart", Field::template),
        },
        each_bench: fields.read("each_bench", Field::boolean).unwrap_or(false),
        secrets,
    };
    // Without its condition the step would be tried for roles that it isn't meant for.
    if fields.has("when") && common.when.is_none() {
        return None;
    }
    let actions = actions?;
    // Each further service has its own copy of the step's other keys.
    let copies = actions.len().saturating_sub(1) as u64 * (item.node.weight() - main.node.weight());
    folder.spend(copies).map_err(|why| main.complain(format!("the step {why}; restart fewer services in it"))).ok()?;
    Some(actions.into_iter().map(|action| Step { action, ..common.clone() }).collect())
}

fn action_key(fields: Fields<'_>) -> Option<Field<'_>> {
    let mut present = ACTIONS.iter().filter_map(|(key, own)| Some((fields.get(key)?, *own)));
    let Some((main, own)) = present.next() else {
        let all = ACTIONS.map(|(key, _)| key).join(", ");
        return fields.lacks(&format!("a step needs an action, one of: {all}"));
    };
    let action = main.key;
    if let Some((other, _)) = present.find(|(other, _)| !COMMON_KEYS.contains(&other.key)) {
        return fields.whole.refuse(format!(
            "a step has one action, but here are `{action}` and `{}`; start each with `- `",
            other.key
        ));
    }
    let guarded = ["creates", "only_if", "unless"].iter().any(|key| fields.has(key));
    for (place, Field { key, report, .. }) in fields.iter() {
        let owners = ACTIONS.iter().filter(|(_, keys)| keys.contains(&key));
        let owners: Vec<_> = owners.map(|(owner, _)| *owner).collect();
        if !owners.is_empty() && !own.contains(&key) {
            report.add(
                place.problem(format!(
                    "`{key}` has no meaning in a `{action}` step; it belongs to: {}",
                    owners.join(", ")
                )),
            );
        }
        if key == "user" && own.contains(&"owner") && !guarded {
            let message = "`user` says who runs commands, and here are none; did you mean `owner`?";
            report.add(place.problem(message));
        }
    }
    Some(main)
}

fn actions(main: Field<'_>, fields: Fields<'_>, folder: &mut Folder<'_>) -> Option<Vec<Action>> {
    let template = |key| fields.read(key, Field::template);
    let access = || Access { owner: template("owner"), group: template("group"), mode: fields.read("mode", mode) };
    if matches!(main.key, "package" | "restart") && main.items().next().is_none() {
        return main.refuse(format!("`{}` is empty; name at least one", main.key));
    }
    let action = match main.key {
        "package" => Action::Package(fields.list("package", package)),
        "restart" => {
            return Some(fields.list("restart", |item| item.template().map(Action::Restart)));
        }
        "user" => Action::User {
            home: template("home"),
            shell: template("shell"),
            groups: fields.list("groups", Field::template),
            name: main.template()?,
        },
        "directory" => Action::Directory { access: access(), path: path(main)? },
        "file" | "template" => {
            let (access, path) = (access(), path(main));
            Action::File { content: content(main.key, fields, folder)?, path: path?, access }
        }
        "service" => Action::Service {
            command: template("command"),
            restart_on_clone: fields.read("restart_on_clone", Field::boolean).unwrap_or(false),
            name: main.template()?,
        },
        "reboot" if !main.boolean()? => return main.refuse("write `reboot: true`, and `when` to leave it out"),
        "reboot" if fields.has("each_bench") => {
            return main.refuse("a reboot is part of the snapshot's build; remove `each_bench`");
        }
        "reboot" => Action::Reboot,
        "ansible" => Action::Ansible(playbook::read(main, fields, folder)?),
        _ => Action::Run(main.template()?),
    };
    Some(vec![action])
}

fn package(item: Field<'_>) -> Option<Template> {
    // A path installs a package file that an earlier step has put there.
    let valid = |text: &str| !render::is_plain(text) || image::is_package(text.trim_start_matches(['.', '/']));
    item.text_that(valid, image::PACKAGE)?;
    item.template()
}

fn path(field: Field<'_>) -> Option<Template> {
    field.text_that(|text| text.starts_with(['/', '{']), "an absolute path; start it with `/`")?;
    field.template()
}

fn content(action: &str, fields: Fields<'_>, folder: &mut Folder<'_>) -> Option<Content> {
    match (fields.get("source"), fields.get("content")) {
        (Some(source), None) if action == "file" => folder.file(source),
        (Some(source), None) => folder.template(source),
        (None, Some(content)) => content.content().map(Content::Rendered),
        (Some(_), Some(content)) => content.refuse("give either `source` or `content`, not both"),
        (None, None) => {
            fields.lacks(&format!("`{action}` needs `source` or `content`; for an empty file write `content: \"\"`"))
        }
    }
}

fn mode(field: Field<'_>) -> Option<u32> {
    let text = field.text()?;
    let digits = text.strip_prefix("0o").unwrap_or(text);
    match u32::from_str_radix(digits, 8) {
        Ok(mode) if mode <= 0o7777 && digits.len() >= 3 && !digits.starts_with('+') => Some(mode),
        _ => field.refuse(format!("`{text}` is not a mode; write octal digits, such as `0644`")),
    }
}

pub const VARIABLE: &str = "a variable's name; use letters, digits and `_`, and no digit first";

pub fn is_variable(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn env(field: Field<'_>) -> Option<BTreeMap<String, Template>> {
    let entries = field.open_map()?.iter().filter_map(|(place, value)| {
        if !is_variable(value.key) {
            value.report.add(place.problem(format!("`{}` is not {VARIABLE}", value.key)));
        }
        Some((value.key.to_owned(), value.content()?))
    });
    Some(entries.collect())
}
