//! Package events and the `install` step, on repositories that the real tools make.

use serde_json::{Value, json};

use crate::jobs::finished;
use crate::publisher::Publisher;
use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

#[track_caller]
fn server_says(yard: &Yard, text: &str) {
    until(text, || yard.server_log(), |log| log.contains(text));
}

#[track_caller]
fn log_of_passed(yard: &Yard, run: &Value) -> String {
    let (_, log) =
        yard.request("GET", &format!("/api/v1/runs/{}/log", run["id"].as_str().unwrap()), &yard.token(), None);
    assert_eq!(run["state"], "passed", "{run:#}\n{log}");
    log
}

/// The versions that a job's runs were for.
#[track_caller]
fn versions(yard: &Yard, job: &str, count: usize) -> Vec<String> {
    let version = |log: String| log.lines().find_map(|line| line.strip_prefix("for ")).unwrap().into();
    finished(yard, job, count).iter().map(|run| version(log_of_passed(yard, run))).collect()
}

fn watching(watches: &[String]) -> String {
    let watches: String = watches.iter().map(|watch| format!("\n    - {{ {watch}, name: shop }}")).collect();
    format!("role: r\nsteps: [run: echo for $BENCHYARD_PACKAGE_VERSION]\non:\n  package:{watches}")
}

/// Publishes a .deb, and returns the run of job `deb` that installs it on a Debian role. `more`
/// follows the job's last step, so it may hold further steps or keys.
pub fn a_new_deb_is_installed(yard: &Yard, role: &str, more: &str) -> Value {
    let host = Publisher::public();
    // One dependency comes from the watched repository, and one from the bench's own sources.
    let publish = |version: &str| {
        let build = format!("deb shop-lib {version}; deb shop {version} 'shop-lib (= {version}), tree'");
        host.sh("apt", &format!("{build}; index; release dists/stable >new; mv new dists/stable/Release"));
    };
    publish("1.9-1");
    let job = format!(
        "role: {role}
on: {{ package: {{ apt: '{}/apt', suite: stable, name: shop, poll: 300ms }} }}
steps:
  - run: rm -rf /var/lib/apt/lists/*
  - install: shop
  - run: shop; shop-lib; tree --version
{more}",
        host.url
    );
    yard.push(&[("jobs/deb.yaml", &job)]);
    server_says(yard, &format!("shop is at 1.9-1 in {}", host.url));
    publish("1.10+git1-1");
    let [run] = finished(yard, "deb", 1).try_into().unwrap();
    let log = log_of_passed(yard, &run);
    assert!(log.contains("shop 1.10+git1-1 is installed"), "{log}");
    assert!(log.contains("this is shop 1.10+git1-1\nthis is shop-lib 1.10+git1-1\ntree v"), "{log}");
    run
}

/// `with_dnf` has `probe` 1 installed, and `probe` 2 in a repository of its own.
pub fn apt_and_dnf_install_what_was_published(yard: &Yard, private: &Publisher, with_apt: &str, with_dnf: &str) {
    let build = |version: &str| {
        format!("rpm_package shop-lib {version}; rpm_package shop {version} 'shop-lib = {version}-1, probe >= 2'")
    };
    private.sh("rpm", &format!("{}; repodata ours", build("9")));
    let job = format!(
        "role: {with_dnf}
on: {{ package: {{ rpm: '{}/rpm', name: shop, poll: 300ms }} }}
steps:
  - run: GATE
  - install: shop
  - run: shop; shop-lib; rpm -q probe
  - install: shop=9-1
  - run: shop; shop-lib; ! grep -rs 'hunter2-secre[t]' /etc /var/tmp /var/log /proc/*/environ",
        private.url
    );
    yard.push(&[(
        "jobs/rpm.yaml",
        &job.replace("GATE", "python3 -c 'import sys, urllib.request as u; u.urlopen(sys.argv[-1])' GATE"),
    )]);
    server_says(yard, "shop is at 9-1");
    private.sh("rpm", &format!("{}; repodata ours", build("1:2.0~rc1")));
    // By the time the run installs, the repository has dropped its version.
    let held = yard.gate.hold();
    private.sh("rpm", "rm noarch/shop-2*; repodata ours");
    held.pass();

    yard.push(&[("jobs/unwatched.yaml", &format!("role: {with_apt}\nsteps: [install: hello, run: hello]"))]);
    yard.by("start unwatched").exits(0);
    let run = a_new_deb_is_installed(yard, with_apt, "  - install: shop=1.9-1\n  - run: shop; shop-lib");
    let log = log_of_passed(yard, &run);
    assert!(log.contains("this is shop 1.9-1\nthis is shop-lib 1.9-1\n"), "{log}");

    assert!(log_of_passed(yard, &finished(yard, "unwatched", 1)[0]).contains("Hello, world!"));
    let [run] = finished(yard, "rpm", 1).try_into().unwrap();
    let log = log_of_passed(yard, &run);
    assert!(log.contains("this is shop 1:2.0~rc1\nthis is shop-lib 1:2.0~rc1\nprobe-2-1.noarch\n"), "{log}");
    assert!(log.contains("this is shop 9\nthis is shop-lib 9\n"), "{log}");
}

#[test]
fn each_new_version_starts_one_run_and_nothing_else_does() {
    const TOP: &str = "apt/dists/stable/InRelease";
    const INDEX: &str = "dists/stable/main/binary-amd64/Packages.xz";
    let host = Publisher::private();
    host.sh("apt", "deb shop 1.8; deb shop 1.9; deb other 1; index; sign ours dists/stable");
    let job = watching(&[format!("apt: '{}/apt', suite: stable, poll: 100ms", host.url)]);
    let lab = [("roles/r.yaml", &*tiny("")), ("jobs/a.yaml", &job), ("jobs/b.yaml", &job)];
    let mut yard = Yard::with(Flavour::Podman, host.settings(), &lab);
    server_says(&yard, "shop is at 1.9");
    host.sh("apt", "sign ours dists/stable");
    host.looked_at(TOP);
    assert_eq!(host.requests(&format!("apt/{INDEX}")), 1, "for two jobs and several looks");

    let refused = |script: &str, message: &str| {
        host.sh("apt", script);
        server_says(&yard, message);
        assert_eq!(yard.get("runs"), json!([]));
    };
    let publish = "index; sign ours dists/stable";
    refused("deb shop 1.10; index; sign theirs dists/stable", "which is not in");
    refused(
        "release dists/stable | gpg -u ours --clearsign | sed s/^Date/Dato/ >new; mv new dists/stable/InRelease",
        "its signature does not match its content",
    );
    refused(
        "rm dists/stable/InRelease; release dists/stable >new; mv new dists/stable/Release",
        "there is no dists/stable/Release.gpg",
    );
    refused(
        &format!("rm dists/stable/Release; echo '<html>' | xz >{INDEX}; sign ours dists/stable"),
        "is malformed: line 1",
    );
    // The top file is uploaded before the index, and then the index before the package.
    refused(
        &format!(
            "cp -r dists/stable next; apt-ftparchive packages pool | xz >next/{}; sign ours next; mv next/InRelease dists/stable",
            &INDEX[13..]
        ),
        "Packages.xz: it does not have the size and checksum",
    );
    refused("mv pool/shop_1.10_all.deb .; cp -r next/main dists/stable", "shop_1.10_all.deb is listed, but not there");
    refused(
        "head -c 100 shop_1.10_all.deb >pool/shop_1.10_all.deb",
        "shop_1.10_all.deb: it does not have the size and checksum",
    );
    host.sh("apt", "mv shop_1.10_all.deb pool");
    assert_eq!([versions(&yard, "a", 1), versions(&yard, "b", 1)], [["1.10"], ["1.10"]]);
    assert!(!yard.server_log().contains("hunter2"));

    // Neither a version that vanishes and returns, nor an older one, starts anything.
    yard.git("rm -q jobs/b.yaml");
    yard.push(&[]);
    for change in ["mv pool/shop_1.10_all.deb .", "mv shop_1.10_all.deb pool", "deb shop 1.10~rc1; deb other 2"] {
        host.sh("apt", &format!("{change}; {publish}"));
        host.looked_at(TOP);
    }
    yard.kill();
    host.sh("apt", &format!("deb shop 1.11; deb shop 1:0.1; {publish}"));
    yard.serve();
    server_says(&yard, "shop is at 1:0.1");
    host.looked_at(TOP);
    assert_eq!(versions(&yard, "a", 3), ["1.10", "1.11", "1:0.1"]);

    // A job that comes back begins with a first look.
    yard.push(&[("jobs/b.yaml", &job)]);
    until("its look", || yard.server_log(), |log| log.contains(r#""job":"b""#));
    finished(&yard, "b", 1);

    // A start by hand takes the newest.
    yard.push(&[("jobs/typo.yaml", &job.replace("steps: [", "steps: [install: shpo, "))]);
    for job in ["a", "typo"] {
        yard.by(&format!("start {job}"));
    }
    assert_eq!(versions(&yard, "a", 4)[3], "1:0.1");
    let reason = finished(&yard, "typo", 1)[0]["reason"].to_string();
    assert!(reason.contains("has no package shpo for"), "{reason}");
}

#[test]
fn every_usual_form_of_repository_is_read() {
    let host = Publisher::private();
    let flat = |name: &str, pack: &str| {
        format!("mkdir {name}; apt-ftparchive packages . | {pack} >{name}/Packages.{name}; sign ours {name};")
    };
    let packers =
        [("gz", "gzip"), ("xz", "xz -1"), ("bz2", "bzip2"), ("lzma", "lzma -1"), ("zst", "zstd"), ("lz4", "lz4")];
    host.sh("flat", &format!("deb shop 1; {}", packers.map(|(name, pack)| flat(name, pack)).concat()));
    let proxy = Publisher::public();
    for (host, name) in [(&host, "bare"), (&host, "bearer"), (&proxy, "")] {
        host.sh(name, "deb shop 1; apt-ftparchive packages . >Packages");
    }
    host.sh("detached", "deb shop 1; apt-ftparchive packages . >Packages; release . >new; mv new Release; gpg -u ours -abo Release.gpg Release");
    host.sh(
        "hashed",
        "deb shop 1; index; release dists/stable -o APT::FTPArchive::DoByHash=true -o APT::FTPArchive::Release::Acquire-By-Hash=yes \
         | gpg -u theirs -u ours --clearsign >dists/stable/InRelease; rm dists/stable/main/binary-amd64/Packages.xz",
    );
    host.sh(
        "stale",
        "deb shop 1; index; (echo 'Valid-Until: Sat, 10 Jun 2023 00:00:00 UTC'; release dists/stable) | gpg -u ours --clearsign >dists/stable/InRelease",
    );
    host.sh(
        "rpm",
        "rpm_package shop 1
        for form in gz-sha256 xz-sha512 bz2-sha384; do
            (mkdir $form; cd $form; cp ../noarch/* .; repodata ours --general-compress-type ${form%-*} --checksum ${form#*-})
        done
        cp -r gz-sha256 zst; (cd zst/repodata; primary_as_zstd ours)
        cp -r gz-sha256 forged; echo >>forged/repodata/repomd.xml",
    );
    let url = &host.url;
    let mut good: Vec<_> = packers.iter().map(|(name, _)| format!("apt: '{url}/flat', suite: {name}/")).collect();
    good.extend(["bare'", "bearer'", "detached'", "hashed', suite: stable"].map(|rest| format!("apt: '{url}/{rest}")));
    good.extend(["gz-sha256", "xz-sha512", "bz2-sha384", "zst"].map(|name| format!("rpm: '{url}/rpm/{name}'")));
    good.push("apt: 'http://proxied.invalid'".into());
    let bad = [
        (format!("apt: '{url}/stale', suite: stable"), "valid only until 2023-06-10"),
        (format!("rpm: '{url}/rpm/forged'"), "repomd.xml: its signature does not match"),
        (format!("rpm: '{url}/nothing'"), "has no repodata/repomd.xml"),
        (format!("apt: '{url}/no-login'"), "401 Unauthorized; check its login"),
        (format!("apt: '{url}/no-ca'"), "`ca` under `repositories`"),
    ];
    let mut settings = host.settings();
    for (name, access) in [
        ("bare", host.access(None)),
        ("detached", host.access(Some("key.gpg"))),
        ("no-login", json!({ "ca": host.access(None)["ca"] })),
        ("bearer", json!({ "token": { "env": "SERVER_SECRET" }, "ca": host.access(None)["ca"] })),
        ("no-token", json!({ "token": { "env": "UNSET" } })),
        ("no-ca", json!({})),
    ] {
        settings["repositories"][format!("{url}/{name}")] = access;
    }
    settings["repositories"]["http://proxied.invalid"] = json!({ "proxy": proxy.url });
    let jobs = [watching(&good), watching(&bad.clone().map(|(watch, _)| watch))];
    let lab = [("roles/r.yaml", &*tiny("")), ("jobs/good.yaml", &jobs[0]), ("jobs/bad.yaml", &jobs[1])];
    let yard = Yard::with(Flavour::Podman, settings, &lab);
    bad.iter().for_each(|(_, message)| server_says(&yard, message));
    let looks = |log: &String| log.lines().filter(|line| line.contains(r#""job":"good""#)).count();
    let log = until("each first look", || yard.server_log(), |log| looks(log) >= good.len());
    assert_eq!(log.matches("shop is at 1").count(), good.len(), "{log}");
    assert_eq!(yard.get("runs"), json!([]));

    // No further try mends the settings.
    for (name, why) in [("no-token", "cannot read the server's variable UNSET"), ("no-login", "check its login")] {
        let job = watching(&[format!("apt: '{url}/{name}'")]).replace("steps: [", "steps: [install: shop, ");
        yard.push(&[("jobs/bad.yaml", &job)]);
        assert_eq!(yard.by("start bad --follow --json").exits(125).says(why).json()[0]["notes"], json!([]));
    }
}
