//! Labs of any size. A hash picks what each file names, so that no two roles are alike.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use anyhow::Result;

const TEMPLATE: &str =
    "listen {{ APP.port }}\n{% for peer in APP.peers %}peer {{ peer }} {{ facts.hostname }}\n{% endfor %}";

fn pick(what: impl Hash, below: usize) -> usize {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    hasher.finish() as usize % below
}

fn recipe(number: usize) -> String {
    let needs = if number < 5 { "base".into() } else { format!("recipe-{}", pick(("needs", number), number / 2)) };
    let app = format!("app{number}");
    let files =
        (0..pick(("files", number), 8)).map(|file| format!("  - {{ file: /srv/{app}/{file}, content: '{file}' }}\n"));
    format!(
        "needs: [{needs}]
attributes: {{ {app}: {{ port: {number}, peers: [a, b, c] }} }}
steps:
  - directory: /srv/{app}
  - {{ template: /etc/{app}.conf, source: app.j2 }}
  - run: echo {{{{ {app}.port | quote }}}}
{}",
        files.collect::<String>()
    )
}

/// Every fifth has warm benches.
fn role(number: usize, recipes: usize) -> String {
    let [first, second, third] = [0, 1, 2].map(|place| pick((place, number), recipes));
    let include = if number % 3 == 2 { format!("role-{}", pick(("include", number), number)) } else { String::new() };
    format!(
        "description: The role of team {number}
image: tiny
runs_on: [many]
include: [{include}]
recipes: [recipe-{first}, recipe-{second}, recipe-{third}]
attributes: {{ app{first}: {{ port: {} }} }}
pool: {{ warm: {} }}
",
        1024 + number,
        if number.is_multiple_of(5) { 5 } else { 0 }
    )
}

/// They form one chain, each after the one before.
fn job(number: usize, roles: usize) -> String {
    let start = number.checked_sub(1).map_or("schedule: '0 3 29 2 *'".into(), |before| format!("after: job-{before}"));
    format!("role: role-{}\non: {{ {start} }}\nsteps: [run: make, run: make test]\n", pick(("job", number), roles))
}

/// As many jobs as roles, and half as many recipes.
pub fn write(lab: &Path, roles: usize) -> Result<()> {
    let put = |path: String, text: String| {
        let file = lab.join(path);
        file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&file, text))
    };
    put("images/tiny.yaml".into(), "container: { rootfs: /run/fixtures/tiny/rootfs.tar }".into())?;
    put("recipes/base/recipe.yaml".into(), "steps: [directory: /srv]\n".into())?;
    for number in 0..roles / 2 {
        put(format!("recipes/recipe-{number}/recipe.yaml"), recipe(number))?;
        put(format!("recipes/recipe-{number}/templates/app.j2"), TEMPLATE.replace("APP", &format!("app{number}")))?;
    }
    for number in 0..roles {
        put(format!("roles/role-{number}.yaml"), role(number, roles / 2))?;
        put(format!("jobs/job-{number}.yaml"), job(number, roles))?;
    }
    Ok(())
}
