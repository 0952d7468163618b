//! Recipes from real repositories, on disk and on loopback.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use super::*;
use crate::lab::address::NoHosts;
use crate::lab::{Action, Content, Mirror, OwnHosts, Remote};

const THEIRS: &str = "\u{feff}attributes: { port: 1, name: n }\r\nsteps:\r\n- { template: /a, source: a.j2 }\r\n";

fn git(dir: &Path, arguments: &str) -> String {
    let mut git = Command::new("git");
    git.args(["-c", "user.name=t", "-c", "user.email=t@example.com"]).args(arguments.split(' '));
    let output = git.current_dir(dir).env("GIT_CONFIG_GLOBAL", "/dev/null").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

fn commit(dir: &Path, files: &[(&str, &str)]) -> String {
    for (path, text) in files {
        std::fs::create_dir_all(dir.join(path).parent().unwrap()).unwrap();
        std::fs::write(dir.join(path), text).unwrap();
    }
    git(dir, "init -q -b main");
    git(dir, "add -A");
    git(dir, "commit -q --allow-empty -m change");
    git(dir, "rev-parse HEAD")
}

/// Another repository with a recipe in `app/`, and a cache.
struct Other {
    dir: TempDir,
    cache: TempDir,
    url: String,
    first: String,
}

impl Other {
    fn new() -> Other {
        let dir = TempDir::new().unwrap();
        let first = commit(dir.path(), &[("app/recipe.yml", THEIRS), ("app/templates/a.j2", "{{ port }}")]);
        Other { url: dir.path().display().to_string(), dir, cache: TempDir::new().unwrap(), first }
    }

    fn recipe(&self, commit: &str, path: &str) -> String {
        format!("from: {{ git: '{}', commit: {commit}, path: {path} }}\n", self.url)
    }

    fn catalog(&self, files: &[(&str, &str)]) -> Catalog {
        Catalog::from_dir_with(folder(files).path(), self.cache.path(), OwnHosts).unwrap()
    }

    fn listen(&mut self) -> TcpListener {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        self.url = format!("git://{}/.git", listener.local_addr().unwrap());
        listener
    }

    fn serve(&self, listener: TcpListener) {
        let base = format!("--base-path={}", self.dir.path().display());
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let socket = OwnedFd::from(stream.unwrap());
                let mut daemon = Command::new("git");
                daemon.args(["daemon", "--inetd", "--export-all", &base]);
                daemon.stdin(socket.try_clone().unwrap()).stdout(socket).status().unwrap();
            }
        });
    }

    /// A server's copy of `lab`, which names no hosts.
    fn mirror(&self, lab: &Path) -> Mirror {
        let remote = Remote { url: lab.display().to_string(), branch: "main".into(), ..Remote::default() };
        Mirror::open(self.cache.path(), remote).unwrap()
    }
}

#[track_caller]
fn assert_problem(catalog: &Catalog, part: &str) {
    let found = problems(catalog);
    assert!(found.len() == 1 && found[0].contains(part), "no `{part}` in {found:#?}");
}

#[test]
fn the_pinned_content_makes_the_version_and_is_fetched_once() {
    let other = Other::new();
    let same = commit(other.dir.path(), &[("README", "")]);
    let changed = commit(other.dir.path(), &[("app/templates/a.j2", "{{ port }}!")]);
    let version = |commit: &str| {
        other.catalog(&[(RECIPE, &other.recipe(commit, "./app/"))]).role("web").unwrap().unwrap().version.clone()
    };
    let base = version(&other.first.to_uppercase());
    assert_eq!(base, web(&[(RECIPE, THEIRS), ("recipes/app/templates/a.j2", "{{ port }}")]).version);
    assert_eq!(version(&same), base);
    assert_ne!(version(&changed), base);
    std::fs::remove_dir_all(other.dir.path().join(".git")).unwrap();
    assert_eq!(version(&other.first), base);
}

#[test]
fn the_labs_own_keys_and_files_go_over_the_repositorys() {
    let other = Other::new();
    let recipe = other.recipe(&other.first, "app") + "attributes: { port: 2 }\nsteps: [run: own]";
    let catalog = other.catalog(&[(RECIPE, &recipe), ("recipes/app/templates/a.j2", "mine")]);
    let role = catalog.role("web").unwrap().unwrap();
    let [theirs, own] = &role.recipes[0].steps[..] else { panic!("{role:?}") };
    assert!(matches!(&theirs.action, Action::File { content: Content::Rendered(text), .. } if text.source == "mine"));
    assert_eq!(own.place.to_string(), "recipes/app/recipe.yaml:3:9");
    let port = &catalog.explain("web").unwrap().unwrap().attributes[1];
    assert_eq!((&port.set.value, &port.overrides[0].value), (&2.into(), &1.into()));
    assert_eq!(port.overrides[0].at.to_string(), format!("{}@{:.12}/app/recipe.yml:1", other.url, other.first));
}

#[test]
fn only_a_whole_commit_id_pins() {
    let other = Other::new();
    for (commit, cause) in [
        ("main", "`main` is not a commit's id. A branch or tag can move"),
        (&other.first[..12], "is a short id"),
        ("12e4567", "`12e4567` is a short id"),
        (&format!("{}, branch: main", other.first), "a branch can move"),
        (&"1".repeat(40), "no branch or tag has this commit"),
    ] {
        assert_problem(&other.catalog(&[(RECIPE, &other.recipe(commit, "app"))]), cause);
    }
}

#[test]
fn faults_in_the_other_repository_have_their_place() {
    let other = Other::new();
    std::os::unix::fs::symlink("/etc", other.dir.path().join("link")).unwrap();
    let files = [("bad/recipe.yaml", "steps:\n- pakage: a"), ("nested/recipe.yaml", "from: {}"), ("play/site.yml", "")];
    let id = commit(other.dir.path(), &files);
    for (path, cause) in [
        ("bad", &*format!("{}@{id:.12}/bad/recipe.yaml:2:3: unknown key `pakage`", other.url)),
        ("nested", "nested/recipe.yaml:1:7: a recipe from another repository can't have `from`"),
        ("ap", "/ap`; did you mean `app`?"),
        ("play", "/play` has no `recipe.yaml`"),
        ("link", "is a symbolic link"),
        ("../app", "`path` is outside the repository"),
    ] {
        assert_problem(&other.catalog(&[(RECIPE, &other.recipe(&id, path))]), cause);
    }
}

#[test]
fn a_server_reads_its_own_disk_only_where_it_is_named() {
    let other = Other::new();
    let recipe = other.recipe(&other.first, "app");
    assert_eq!(other.catalog(&[(RECIPE, &recipe)]).problems(), []);
    for recipe in [recipe.replace("'/", "'file:///"), recipe] {
        let catalog = Catalog::from_dir_with(folder(&[(RECIPE, &recipe)]).path(), other.cache.path(), NoHosts).unwrap();
        assert_problem(&catalog, "is on the server's own disk; name it under `git`");
    }
}

#[test]
fn a_host_that_hangs_or_fails_breaks_only_its_roles_until_it_answers() {
    let mut other = Other::new();
    git(other.dir.path(), "tag -a v1 -m release");
    commit(other.dir.path(), &[]);
    let listener = other.listen();
    let lab = folder(&[(RECIPE, &other.recipe(&other.first, "app")), ("roles/db.yaml", "image: debian")]);
    let (head, mirror) = (commit(lab.path(), &[]), other.mirror(lab.path()));
    mirror.fetch().unwrap();
    let read = || mirror.catalog_within(&head, Duration::ZERO).unwrap();
    let next = |catalog: &Catalog| {
        let started = Instant::now();
        while !mirror.retry(catalog) {
            assert!(started.elapsed() < Duration::from_secs(60), "no news of {catalog:?}");
            std::thread::yield_now();
        }
        read()
    };

    let hanging = read();
    assert_problem(&hanging, "is still being fetched");
    assert!(hanging.role("db").unwrap().is_ok() && !hanging.is_complete());
    drop(listener.accept().unwrap());
    let failed = next(&hanging);
    assert_problem(&failed, "recipes/app/recipe.yaml:1:7: can't fetch");
    other.serve(listener);
    assert_eq!(next(&failed).problems(), []);
}

#[test]
fn an_unmerged_commit_brings_in_no_new_repository() {
    let (mut known, mut new) = (Other::new(), Other::new());
    let (to_known, to_new) = (known.listen(), new.listen());
    known.serve(to_known);
    let lab = folder(&[(RECIPE, &known.recipe(&known.first, "app"))]);
    commit(lab.path(), &[]);
    let mirror = known.mirror(lab.path());
    let main = mirror.catalog(&mirror.fetch().unwrap()).unwrap();
    git(lab.path(), "switch -qc try");
    let unmerged = |recipe: String| {
        commit(lab.path(), &[(RECIPE, &recipe)]);
        mirror.unmerged_catalog(&mirror.resolve("try").unwrap().commit, &main).unwrap()
    };

    assert_eq!(unmerged(known.recipe(&commit(known.dir.path(), &[]), "app")).problems(), []);
    let refused = unmerged(new.recipe(&new.first, "app"));
    assert_problem(&refused, "an unmerged change can't bring in the new repository");
    assert!(!mirror.retry(&refused));
    to_new.set_nonblocking(true).unwrap();
    assert!(to_new.accept().is_err(), "the new repository was contacted");

    to_new.set_nonblocking(false).unwrap();
    new.serve(to_new);
    let naming = mirror.clone().with_hosts(OwnHosts);
    assert_eq!(naming.unmerged_catalog(&refused.commit, &main).unwrap().problems(), []);
}

#[test]
fn a_difference_holds_its_own_files_among_those_of_like_names() {
    let (lab, other) = (TempDir::new().unwrap(), Other::new());
    let own =
        ["recipes/a-b/recipe.yaml", "recipes/a/files/deep/x", "recipes/a/recipe.yaml", "roles/a-b.yaml", "roles/a.YmL"];
    let others = [
        "recipes/a-c/recipe.yaml",
        "recipes/a.b/recipe.yaml",
        "recipes/ab/recipe.yaml",
        "roles/a-c.yaml",
        "roles/ab.yml",
    ];
    let write = |text| commit(lab.path(), &Vec::from_iter(own.iter().chain(&others).map(|path| (*path, text))));
    let (first, second) = (write("one\n"), write("two\n"));
    let mirror = other.mirror(lab.path());
    mirror.fetch().unwrap();
    let sources = ["roles/a", "roles/a-b", "recipes/a", "recipes/a-b", "images/none"].map(String::from);
    for from in [None, Some(first.as_str())] {
        let files = mirror.difference(from, &second, &sources).unwrap();
        assert_eq!(Vec::from_iter(files.iter().map(|file| &file.path)), own);
        assert!(files.iter().all(|file| file.patch.contains("+two") && file.patch.contains("-one") == from.is_some()));
    }
}
