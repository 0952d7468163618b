//! JSON Schemas of the lab's files, for completion in editors. `check` is stricter than they are.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::job::job_schema;
use super::step;
use crate::units::{ByteSize, Span};

/// Each schema's name and text.
pub fn schemas() -> Vec<(&'static str, String)> {
    let document = |(name, mut schema): (&'static str, Schema)| {
        schema.insert("$schema".into(), json!("http://json-schema.org/draft-07/schema#"));
        schema.insert("title".into(), json!(format!("Benchyard {name}")));
        (name, format!("{:#}\n", schema.as_value()))
    };
    [("image", image()), ("recipe", recipe()), ("role", role()), ("job", job_schema())].map(document).into()
}

pub(super) fn object(properties: Value, required: &[&str]) -> Schema {
    json_schema!({
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": false,
    })
}

pub(super) fn text(about: &str) -> Value {
    json!({ "type": ["string", "number", "boolean"], "description": about })
}

pub(super) fn texts(about: &str) -> Value {
    let scalar = json!({ "type": ["string", "number"] });
    json!({ "anyOf": [scalar, { "type": "array", "items": scalar }], "description": about })
}

pub(super) fn flag(about: &str) -> Value {
    json!({ "type": "boolean", "description": about })
}

pub(super) fn count(least: u32, about: &str) -> Value {
    json!({ "type": "integer", "minimum": least, "description": about })
}

pub(super) fn unit<T: JsonSchema>(about: &str) -> Schema {
    let mut schema = T::json_schema(&mut SchemaGenerator::default());
    schema.insert("description".into(), about.into());
    schema
}

fn attributes(about: &str) -> Value {
    let names = json!({ "not": { "enum": ["facts", "secrets"] } });
    json!({ "type": "object", "propertyNames": names, "description": about })
}

fn image() -> Schema {
    let sha256 = json!({ "type": "string", "pattern": "^[0-9a-fA-F]{64}$" });
    let location = text("An absolute path on the server, or a URL with `sha256`.");
    let download = json!({ "url": location, "path": location, "sha256": sha256 });
    let boot_file = json!({ "anyOf": [location, object(download, &[])] });
    let bootstrap = json!({
        "debian": text("The suite, such as bookworm."),
        "packages": texts("Packages to add."),
    });
    let vm = json!({
        "disk": location,
        "sha256": sha256,
        "kernel": boot_file,
        "initrd": boot_file,
        "cmdline": text("The command line of `kernel`."),
    });
    let rootfs = object(json!({ "rootfs": location, "sha256": sha256 }), &["rootfs"]);
    let properties = json!({
        "description": text("What the image is for."),
        "bootstrap": object(bootstrap, &["debian"]),
        "vm": object(vm, &["disk"]),
        "container": { "anyOf": [text("A container image's reference."), rootfs] },
    });
    object(properties, &[])
}

fn recipe() -> Schema {
    let from = json!({
        "git": text("The repository's URL."),
        "commit": { "type": "string", "pattern": "^[0-9a-fA-F]{40}$", "description": "A commit's whole id." },
        "path": text("The recipe's folder in the repository; its top by default."),
    });
    let properties = json!({
        "description": text("What the recipe sets up."),
        "from": object(from, &["git", "commit"]),
        "needs": texts("Recipes that run first."),
        "attributes": attributes("Defaults, which roles override."),
        "steps": { "type": "array", "items": step() },
    });
    object(properties, &[])
}

fn step() -> Schema {
    let properties = json!({
        "package": texts("Installs packages, each `name` or `name=version`."),
        "user": text("Alone, creates this user. Beside another action, says who runs it."),
        "directory": text("Creates this folder."),
        "file": text("Writes this file, from `source` in files/ or from `content`."),
        "template": text("Writes this file, from `source` in templates/ or from `content`."),
        "service": text("Starts this service."),
        "run": text("Runs this under sh -e."),
        "reboot": flag("Reboots the machine, and goes on."),
        "ansible": text("Applies this playbook of the recipe's folder, on the bench."),
        "vars": { "type": "object", "description": "The playbook's extra variables, over the attributes." },
        "restart": texts("Alone, restarts now. Else at the recipe's end, after a change."),
        "source": text("A path in the recipe's files/ or templates/."),
        "content": text("The file's text, as a template."),
        "owner": text("The owning user."),
        "group": text("The owning group."),
        "mode": text("Octal digits, such as 0644."),
        "home": text("The user's home folder."),
        "shell": text("The user's shell."),
        "groups": texts("The user's further groups, or the bench's groups in a playbook's inventory."),
        "command": text("A command that the agent supervises as the service."),
        "restart_on_clone": flag("Restarts the service on every clone."),
        "when": text("A Jinja expression; skips the step if false."),
        "creates": text("Skips the step if this path exists."),
        "only_if": text("Skips the step if this command fails."),
        "unless": text("Skips the step if this command passes."),
        "cwd": text("The working folder."),
        "env": { "type": "object", "additionalProperties": text("A variable's value.") },
        "timeout": unit::<Span>("How long the step may take; 10m by default."),
        "retries": count(0, "Further tries after a failure."),
        "each_bench": flag("Runs on every clone, after the snapshot."),
        "secrets": texts("Secrets that this step sees."),
    });
    let mut schema = object(properties, &[]);
    let actions = step::ACTIONS.map(|(action, _)| json!({ "required": [action] }));
    schema.insert("anyOf".into(), json!(actions));
    schema
}

fn role() -> Schema {
    let size = json!({
        "cpus": count(1, "1 by default."),
        "memory": unit::<ByteSize>("1GiB by default."),
        "disk": unit::<ByteSize>("10GiB by default."),
    });
    let pool = json!({
        "warm": { "anyOf": [count(0, "Benches kept ready."), { "const": "auto" }] },
        "remember": unit::<Span>("How long `warm: auto` remembers demand; 15m by default."),
        "max": count(1, "The most benches at once."),
    });
    let properties = json!({
        "description": text("What the role is for."),
        "image": text("A name in images/."),
        "include": texts("Roles whose recipes and attributes come first."),
        "recipes": texts("Names in recipes/."),
        "attributes": attributes("Override those of recipes and included roles."),
        "runs_on": texts("vm, container or provider names."),
        "size": object(size, &[]),
        "network": { "enum": ["outbound", "none"] },
        "ready": text("A command that must pass before a bench is warm."),
        "ready_timeout": unit::<Span>("How long `ready` may take to pass; 2m by default."),
        "boot_timeout": unit::<Span>("How long booting may take; 5m by default."),
        "pool": object(pool, &[]),
        "snapshot": flag("Whether benches are cloned from a snapshot; true by default."),
        "layers": flag("Whether a build keeps and reuses the results of its first recipes; true by default."),
        "rebuild_every": unit::<Span>("Rebuilds the snapshot at this age."),
    });
    object(properties, &["image"])
}

#[cfg(test)]
pub(super) mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::lab::{dry_run, from, image, recipe, role};

    pub fn assert_keys(map: &Value, keys: &[&str]) {
        let found = map.as_object().unwrap().keys().map(String::as_str);
        assert_eq!(BTreeSet::from_iter(found), keys.iter().copied().collect());
    }

    #[test]
    fn schemas_have_the_keys_that_the_readers_take() {
        for (schema, at, keys) in [
            (image(), "", image::KEYS),
            (image(), "/properties/bootstrap", image::BOOTSTRAP_KEYS),
            (image(), "/properties/vm", image::VM_KEYS),
            (recipe(), "", recipe::KEYS),
            (recipe(), "/properties/from", from::KEYS),
            (step(), "", &step::keys()),
            (role(), "", role::KEYS),
            (role(), "/properties/size", role::SIZE_KEYS),
            (role(), "/properties/pool", role::POOL_KEYS),
        ] {
            assert_keys(&schema.as_value().pointer(at).unwrap()["properties"], keys);
        }
    }

    #[test]
    fn check_knows_every_fact() {
        assert_keys(&json!(dry_run::samples(true)[0]), dry_run::FACTS);
    }
}
