//! Roles from other commits of the lab.

use serde_json::json;

use crate::yard::{Flavour, Yard, tiny, tiny_image};

fn saying(word: &str) -> String {
    format!("steps: [run: echo {word} > /word]")
}

#[test]
fn a_ref_gives_another_version_and_leaves_the_pool_alone() {
    const RECIPE: &str = "recipes/word/recipe.yaml";
    let secrets = json!({ "secrets": { "KEY": { "env": "SERVER_SECRET", "roles": ["r"] } } });
    let lab = [("roles/r.yaml", &*tiny("recipes: word\npool: { warm: 1 }")), (RECIPE, &saying("old"))];
    let mut yard = Yard::with(Flavour::Podman, secrets, &lab);
    let old = yard.git("rev-parse HEAD");
    yard.push(&[(RECIPE, &saying("new"))]);
    yard.by("run r --require-current -- true").exits(0);
    let (pool, benches) = (yard.warm("r", 1), yard.get("benches"));
    let warm =
        benches.as_array().unwrap().iter().find(|bench| bench["state"] == "warm").unwrap()["id"].as_str().unwrap();

    // From a clone of the lab, as an author works.
    let branch = |name: &str, files: &[(&str, &str)]| {
        yard.git(&format!("worktree add -q -b {name} ../{name}"));
        files.iter().for_each(|(file, text)| std::fs::write(yard.path(name).join(file), text).unwrap());
        yard.git(&format!("-C ../{name} add -A"));
        yard.git(&format!("-C ../{name} commit -qm try"));
    };
    branch(
        "idea",
        &[(RECIPE, &saying("idea")), ("images/tiny.yaml", "container: localhost/none"), ("roles/new.yaml", &tiny(""))],
    );
    branch("image", &[("images/own.yaml", &tiny_image()), ("roles/r.yaml", "image: own")]);
    branch("leak", &[(RECIPE, "steps: [{ run: echo $KEY | wc -c > /word, secrets: [KEY] }]")]);

    yard.by("lease r --ref idea --name idea").exits(0);
    assert_eq!(yard.by(&format!("run r --ref {} -- cat /word", &old[..8])).text(), "old");
    yard.by("run new --ref idea -- true").exits(0);
    yard.by("lease r --ref ieda").exits(1).says("did you mean `idea`?");
    yard.by("lease new --ref leak").exits(1).says("has no role `new`");
    yard.by("lease r --ref image").exits(1).says("`own`");

    let author = yard.by("token create author").text();
    let by_author = |line: &str| yard.background_with(&author, line).finish();
    by_author("lease r --ref leak").exits(1).says("withheld from unmerged changes");
    // Merging its branch doesn't vouch for a commit that was taken back.
    yard.git("merge -q --no-ff --strategy ours leak -m merge");
    by_author("lease r --ref leak").exits(1).says("withheld from unmerged changes");
    by_author("lease r --ref leak --with-secrets").exits(1).says("only an admin");
    by_author(&format!("lease r~{:.12}", yard.git("rev-parse leak"))).exits(1).says("is not a name in the lab");
    assert_eq!(yard.by("run r --ref leak --with-secrets -- cat /word").text(), "15");

    assert_eq!(yard.pool("r"), pool);
    assert!(yard.benches().contains(warm));
    yard.kill();
    yard.serve();
    yard.by("reset idea").exits(0);
    assert_eq!(yard.sh("idea", "cat /word").text(), "idea");
}
