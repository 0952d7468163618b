//! Tests of whole labs, written to a folder and read back.

mod explaining;
mod external;
mod fuzzing;
mod jobs;
mod loading;
mod playbooks;
mod prefixes;
mod problems;
mod rendering;
mod versions;

use std::sync::Arc;

use tempfile::TempDir;

use super::{Catalog, Role};

const ROLE: &str = "roles/web.yaml";
const RECIPE: &str = "recipes/app/recipe.yaml";
const IMAGE: &str = "images/debian.yaml";

/// A valid lab of one image, one recipe and one role, with `files` written over it.
fn folder(files: &[(&str, &str)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    let base = [(IMAGE, "bootstrap: { debian: bookworm }"), (RECIPE, ""), (ROLE, "image: debian\nrecipes: [app]")];
    for (path, text) in base.iter().chain(files) {
        let path = dir.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    dir
}

fn catalog(files: &[(&str, &str)]) -> Catalog {
    Catalog::from_dir(folder(files).path()).unwrap()
}

fn web(files: &[(&str, &str)]) -> Arc<Role> {
    catalog(files).role("web").unwrap().unwrap()
}

fn problems(catalog: &Catalog) -> Vec<String> {
    catalog.problems().iter().map(ToString::to_string).collect()
}
