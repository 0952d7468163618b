//! `init` and `check`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};

use super::screen::{print, print_json, say};
use crate::lab::{self, Catalog, Problem};
use crate::settings::ProviderKind;

static STARTER: [(&str, Dir); 4] = [
    ("images", include_dir!("$CARGO_MANIFEST_DIR/images")),
    ("jobs", include_dir!("$CARGO_MANIFEST_DIR/jobs")),
    ("recipes", include_dir!("$CARGO_MANIFEST_DIR/recipes")),
    ("roles", include_dir!("$CARGO_MANIFEST_DIR/roles")),
];

#[derive(clap::Args)]
pub struct Init {
    /// Gets `benchyard.yaml` and the git repository `lab`
    dir: PathBuf,
    /// Where benches will run
    #[arg(long, value_enum, default_value = "podman")]
    provider: ProviderKind,
}

fn files_below(folder: &'static Dir) -> Vec<&'static include_dir::File<'static>> {
    folder.files().chain(folder.dirs().flat_map(files_below)).collect()
}

impl Init {
    pub fn execute(self) -> Result<()> {
        let (dir, settings) = (self.dir.display(), self.dir.join("benchyard.yaml"));
        ensure!(!settings.exists(), "{} is there already; choose another folder", settings.display());
        let files: Vec<_> = STARTER
            .iter()
            .flat_map(|(top, folder)| {
                files_below(folder)
                    .into_iter()
                    .map(move |file| (format!("{top}/{}", file.path().display()), file.contents()))
            })
            .collect();
        lab::init(
            &self.dir.join("lab"),
            &files.iter().map(|(path, content)| (path.as_str(), *content)).collect::<Vec<_>>(),
        )?;
        std::fs::write(&settings, include_str!("benchyard.yaml").replace("KIND", self.provider.word()))
            .with_context(|| format!("cannot write {}", settings.display()))?;
        say(format_args!(
            "wrote {dir}/benchyard.yaml and the lab {dir}/lab. Next, in {dir}:
  benchyard serve
which logs a link to its pages, and in another terminal:
  benchyard login < data/admin.token
  benchyard run web -- curl -s localhost/health"
        ));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Check {
    /// The lab, or the folder that `init` wrote
    #[arg(default_value = ".")]
    dir: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

#[derive(clap::Args)]
pub struct Reading {
    /// Fetch recipes from other repositories as a server with these settings would
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl Reading {
    pub fn catalog(&self, dir: &Path) -> Result<Catalog> {
        match &self.config {
            Some(file) => Catalog::from_dir_as_server(dir, crate::settings::Settings::load(file)?.git),
            None => Catalog::from_dir(dir),
        }
    }
}

/// `dir`, or its lab if `init` wrote it.
pub fn lab_in(dir: &Path) -> PathBuf {
    let inner = dir.join("lab");
    if !dir.join("roles").exists() && inner.is_dir() { inner } else { dir.to_owned() }
}

impl Check {
    pub fn execute(self, json: bool) -> Result<u8> {
        let dir = lab_in(&self.dir);
        let catalog = self.reading.catalog(&dir)?;
        let as_json = |Problem { place, message }: &Problem| serde_json::json!({ "file": place.file, "line": place.line, "column": place.column, "message": message });
        match json {
            true => print_json(&catalog.problems().iter().map(as_json).collect::<Vec<_>>())?,
            false => catalog.problems().iter().try_for_each(print)?,
        }
        let roles = catalog.role_names().count();
        let valid = catalog.role_names().filter(|name| matches!(catalog.role(name), Some(Ok(_)))).count();
        let jobs = match catalog.jobs().len() {
            0 => String::new(),
            all => format!(" and {} of {all} jobs", catalog.jobs().values().flatten().count()),
        };
        let problems = match catalog.problems().len() {
            0 => "no problems".into(),
            1 => "1 problem".into(),
            count => format!("{count} problems"),
        };
        say(format_args!("{problems}; {valid} of {roles} roles{jobs} are valid"));
        Ok(u8::from(!catalog.problems().is_empty()))
    }
}
