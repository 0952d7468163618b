//! Starts a new lab.

use std::fs;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use git2::{Repository, RepositoryInitOptions, Signature};

use super::{libgit, schemas};

/// Writes `files` and the schemas into a new git repository, and commits them on `main`.
pub fn init(dir: &Path, files: &[(&str, &[u8])]) -> Result<()> {
    create(dir, files).with_context(|| format!("can't start a lab in {}", dir.display()))
}

fn create(dir: &Path, files: &[(&str, &[u8])]) -> Result<()> {
    for (path, _) in files {
        let inside = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside, "`{path}` is not a path inside the lab");
    }
    fs::create_dir_all(dir)?;
    ensure!(dir.read_dir()?.next().is_none(), "the folder is not empty; name a new or empty one");

    let _git = libgit::enter();
    let repository = Repository::init_opts(dir, RepositoryInitOptions::new().initial_head("main")?)?;
    // Lets admins push to it, although its branch is checked out.
    repository.config()?.set_str("receive.denyCurrentBranch", "updateInstead")?;
    let mut index = repository.index()?;
    let mut add = |path: &str, bytes: &[u8]| -> Result<()> {
        let file = dir.join(path);
        fs::create_dir_all(file.parent().unwrap_or(dir))?;
        fs::write(&file, bytes).with_context(|| format!("can't write {path}"))?;
        Ok(index.add_path(Path::new(path))?)
    };
    for (path, bytes) in files {
        add(path, bytes)?;
    }
    for (name, schema) in schemas() {
        add(&format!("schemas/{name}.json"), schema.as_bytes())?;
    }
    index.write()?;
    let tree = repository.find_tree(index.write_tree()?)?;
    let author = repository.signature().or_else(|_| Signature::now("Benchyard", "benchyard@localhost"))?;
    repository.commit(Some("HEAD"), &author, &author, "Start the lab\n", &tree, &[])?;
    Ok(())
}
