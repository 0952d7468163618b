//! Finds the lab's images, recipes, roles and jobs, and reads each one once.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::fields::{Field, Report};
use super::job::{self, JobFile};
use super::node::{self, Name};
use super::recipe::{self, RecipeFile};
use super::repositories::Lookup;
use super::role::{self, RoleFile};
use super::source::{Files, Kind, Source};
use super::{Image, Place, Problem, image};
use crate::yaml;

const MAX_ENTRIES: usize = 10_000;
/// Each "did you mean" compares a name with all of its shelf.
const MAX_GUESSES: usize = 200;

/// As much as could be read of one thing. Without problems it is whole.
pub struct Entry<T> {
    pub value: Option<T>,
    pub problems: Vec<Problem>,
}

/// All things of one kind.
pub struct Shelf<T> {
    pub kind: &'static str,
    pub entries: BTreeMap<String, Entry<T>>,
    /// By missing name, because every role may lack the same recipe.
    guesses: Mutex<HashMap<String, String>>,
}

impl<T> Shelf<T> {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    fn guess(&self, missing: &str) -> String {
        let mut guesses = self.guesses.lock();
        if guesses.len() < MAX_GUESSES && !guesses.contains_key(missing) {
            guesses.insert(missing.into(), yaml::did_you_mean(missing, self.names()));
        }
        guesses.get(missing).cloned().unwrap_or_default()
    }

    pub fn find(&self, name: &Name) -> Result<&Entry<T>, Problem> {
        let (kind, text) = (self.kind, &name.text);
        self.entries.get(text).ok_or_else(|| {
            let mut mend = self.guess(yaml_stem(text).unwrap_or(text));
            if let Some(stem) = yaml_stem(text).filter(|stem| self.entries.contains_key(*stem)) {
                mend = format!("; did you mean `{stem}`?");
            } else if mend.is_empty() {
                let file = if kind == "recipe" { "/recipe" } else { "" };
                mend = format!("; add `{kind}s/{text}{file}.yaml`");
            }
            name.place.problem(format!("there is no {kind} `{text}`{mend}"))
        })
    }
}

pub struct Library {
    pub images: Shelf<Arc<Image>>,
    pub recipes: Shelf<RecipeFile>,
    pub roles: Shelf<RoleFile>,
    pub jobs: Shelf<JobFile>,
    /// Problems of files that define nothing, and so break no role.
    pub strays: Vec<Problem>,
}

impl Library {
    pub fn load(source: &dyn Source, lookup: &Lookup<'_>) -> Result<Self> {
        let files = Files::new(source);
        let mut loader = Loader { files: &files, strays: Vec::new() };
        let images = loader.shelf("image", |name, root| image::read(name, root).map(Arc::new))?;
        let recipes = loader.shelf("recipe", |name, root| recipe::read(name, root, &files, lookup))?;
        let roles = loader.shelf("role", |_, root| role::read(root))?;
        let jobs = loader.shelf("job", |name, root| job::read(name, root, &roles, &images))?;
        Ok(Self { images, recipes, roles, jobs, strays: loader.strays })
    }
}

pub fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && !text.starts_with(['-', '.'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

pub fn yaml_stem(file: &str) -> Option<&str> {
    let (stem, extension) = file.rsplit_once('.')?;
    matches!(extension.to_ascii_lowercase().as_str(), "yaml" | "yml").then_some(stem)
}

/// Not `.yaml.off` and the like, which people write on purpose.
fn is_misnamed(file: &str) -> bool {
    let file = file.to_ascii_lowercase();
    let Some((stem, extension)) = file.rsplit_once('.') else { return false };
    (extension == "txt" && yaml_stem(stem).is_some()) || ["yalm", "yam", "ymal", "yamll", "ylm"].contains(&extension)
}

/// The files that claim one name.
type Claims = Vec<(String, Kind)>;

struct Loader<'a> {
    files: &'a Files<'a>,
    strays: Vec<Problem>,
}

impl Loader<'_> {
    fn shelf<T>(&mut self, kind: &'static str, read: impl Fn(&str, Field<'_>) -> Option<T>) -> Result<Shelf<T>> {
        let mut entries = BTreeMap::new();
        for (name, claims) in self.claims(kind)? {
            let report = Report::default();
            let value = match self.parse(kind, &name, &claims) {
                Ok(root) => read(&name, report.root(kind, &root)),
                Err(problem) => {
                    report.add(problem);
                    None
                }
            };
            entries.insert(name, Entry { value, problems: report.into_problems() });
        }
        Ok(Shelf { kind, entries, guesses: Mutex::default() })
    }

    fn claims(&mut self, kind: &str) -> Result<BTreeMap<String, Claims>> {
        let folder = format!("{kind}s");
        let mut all = BTreeMap::<String, Claims>::new();
        if self.files.list("")?.get(kind) == Some(&Kind::Folder) {
            let listing = self.files.list(kind)?;
            let defining = listing.keys().filter(|file| yaml_stem(file).is_some());
            let message = format!("this isn't read; move it to `{folder}`");
            self.strays.extend(defining.map(|file| Place::start_of(&format!("{kind}/{file}")).problem(&message)));
        }
        // Reading a linked `roles` as an empty one would delete every role.
        match self.files.list("")?.get(&folder) {
            Some(found) => ensure!(*found == Kind::Folder, "`{folder}` {}", found.instead_of("folder")),
            None => return Ok(all),
        }
        let listing = self.files.list(&folder)?;
        ensure!(listing.len() <= MAX_ENTRIES, "`{folder}` has over {MAX_ENTRIES} entries; remove some");
        for (file, found) in listing.iter().filter(|(file, _)| !file.starts_with('.')) {
            let path = format!("{folder}/{file}");
            let mut stray = |message: String| self.strays.push(Place::start_of(&path).problem(message));
            let (name, claims) = match (kind == "recipe", found, yaml_stem(file)) {
                (true, Kind::Folder, _) => {
                    let inside = self.files.list(&path)?;
                    let claims = inside.iter().filter(|(file, _)| yaml_stem(file) == Some("recipe"));
                    let claims = claims.map(|(file, found)| (format!("{path}/{file}"), *found));
                    (file.as_str(), claims.collect())
                }
                (true, Kind::File, Some(stem)) => {
                    stray(format!("a recipe is a folder; move this to `recipes/{stem}/recipe.yaml`"));
                    continue;
                }
                (true, Kind::Link | Kind::Other, _) => (file.as_str(), vec![(path.clone(), *found)]),
                (false, _, Some(stem)) => (stem, vec![(path.clone(), *found)]),
                (false, Kind::Folder, None) => {
                    stray(format!("folders in `{folder}` aren't read; write `{folder}/NAME.yaml`"));
                    continue;
                }
                (false, _, None) if is_misnamed(file) => {
                    stray("this isn't read; end its name in `.yaml`".into());
                    continue;
                }
                (_, _, None) => continue,
            };
            if is_name(name) {
                all.entry(name.to_owned()).or_default().extend(claims);
            } else {
                stray(format!(
                    "`{name}` is not a name; use up to 64 letters, digits, `.`, `_` and `-`, and no `-` first"
                ));
            }
        }
        Ok(all)
    }

    fn parse(&self, kind: &str, name: &str, claims: &Claims) -> Result<node::Node, Problem> {
        let refuse = |path: &str, message: String| Place::start_of(path).problem(message);
        match claims.as_slice() {
            [(path, Kind::File)] => {
                let bytes = self.files.read(path, yaml::MAX_BYTES as u64);
                self.files.parse(path, &bytes.map_err(|why| refuse(path, format!("the file {why}")))?)
            }
            [(path, found)] => Err(refuse(path, format!("this {}", found.instead_of(kind)))),
            [(first, _), (second, _), ..] => {
                Err(refuse(second, format!("`{first}` defines the {kind} `{name}` too; remove one")))
            }
            [] => {
                let path = format!("recipes/{name}/recipe.yaml");
                Err(refuse(&path, "the file is missing; add it, or remove the folder".into()))
            }
        }
    }
}
