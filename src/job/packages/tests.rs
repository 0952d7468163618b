//! Bad input. `tests/real/packages.rs` has the repositories that the real tools make.

use std::io::BufRead;

use super::listed::Package;
use super::*;

const SUM: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

fn shop(format: Format, text: &str) -> Result<Vec<Package>, String> {
    let (mut packages, text) = (Vec::new(), text.replace("SUM", SUM));
    let parse = if format == Format::Apt { apt::packages } else { rpm::packages };
    let text: &mut dyn BufRead = &mut text.as_bytes();
    let parsed = parse(text, &|name| name == "shop", &mut |package| {
        packages.push(package);
        Ok(())
    });
    parsed.map(|()| packages).map_err(|error| format!("{error:#}"))
}

const STANZA: &str = "Package: shop\nVersion: 1:2-3\nDescription: a\n Version: 9\n .\nArchitecture: all\nFilename: ./a.deb\nSize: 0\nSHA256: SUM\n";

#[test]
fn an_apt_index_is_read_as_people_write_it() {
    let text =
        format!("\u{feff}# comment\nPackage: other\n\n\n{}", STANZA.replace("Version: 1", "version:1").trim_end());
    let found = shop(Format::Apt, &text.replace('\n', "\r\n")).unwrap();
    assert_eq!((found.len(), &*found[0].version, &*found[0].file.path), (1, "1:2-3", "./a.deb"));
    assert_eq!(shop(Format::Apt, ""), Ok(Vec::new()));
}

#[test]
fn a_malformed_apt_index_names_its_line() {
    for (text, cause) in [
        ("<html>Sign in: here</html>".into(), "line 1 is not `Field: value`"),
        (format!("{STANZA}{STANZA}"), "line 10 repeats `Package`"),
        (format!("{STANZA}\nVersion: 1\n"), "the entry at line 11: it has no `Package`"),
        (STANZA.replace("SHA256", "MD5sum"), "it has no `SHA256`"),
        (STANZA.replace("SUM", "e3b0"), "not a sha256 checksum"),
        (STANZA.replace("1:2-3", "1 $(id)"), "is not a version"),
        (format!("Package: {}", "a".repeat(1 << 20)), "over the limit of 1MiB"),
    ] {
        let error = shop(Format::Apt, &text).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

const PRIMARY: &str = r#"<metadata xmlns:rpm="r"><package type="rpm"><name>shop</name><arch>noarch</arch>
<version epoch="1" ver="2" rel="3"/><checksum type="sha256">SUM</checksum><location href="a&amp;b.rpm"/>
<format><name>other</name></format></package></metadata>"#;

#[test]
fn an_rpm_index_must_be_whole() {
    let found = shop(Format::Rpm, PRIMARY).unwrap();
    assert_eq!((found.len(), &*found[0].version, &*found[0].file.path), (1, "1:2-3", "a&b.rpm"));
    for cut in 0..PRIMARY.len() {
        assert!(shop(Format::Rpm, &PRIMARY[..cut]).is_err(), "{cut}");
    }
    for (text, cause) in [
        ("<html></html>".into(), "root element is not <metadata>"),
        (PRIMARY.replace("sha256", "md5"), "publish with SHA-256"),
        (PRIMARY.replace("other", &"<a>".repeat(20)), "nest deeper"),
        (PRIMARY.replace("other", &"a".repeat(2 << 20)), "over the limit of 1MiB"),
    ] {
        let error = shop(Format::Rpm, &text).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_release_names_the_places_of_its_indexes() {
    let places = |more: &str, component| {
        let files = ["amd64/Packages", "amd64/Packages.xz", "all/Packages.gz"]
            .map(|end| format!(" {SUM} 0 main/binary-{end}\n"));
        let release = apt::Release::parse(format!("{more}SHA256:\n{}", files.concat()).as_bytes())?;
        let paths = release.indexes("d/", Some(component), "amd64")?.concat().into_iter().map(|(_, file)| file.path);
        anyhow::Ok(paths.collect::<Vec<_>>().join(" ").replace("d/main/binary-", "").replace(SUM, "SUM"))
    };
    assert_eq!(places("", "main").unwrap(), "amd64/Packages.xz amd64/Packages all/Packages.gz");
    assert_eq!(
        places("Acquire-By-Hash: yes\nNo-Support-for-Architecture-all: Packages\n", "main").unwrap(),
        "amd64/by-hash/SHA256/SUM amd64/Packages.xz amd64/by-hash/SHA256/SUM amd64/Packages"
    );
    assert!(places("", "mian").unwrap_err().to_string().contains("check the job's `component`"));
    assert!(places("Valid-Until: soon\n", "main").is_err());
}

#[test]
fn no_listed_path_leaves_the_repository() {
    let host = Host::new("https://example.com/apt".parse().unwrap(), Default::default()).unwrap();
    assert_eq!(
        host.url("./pool/g++_1%3a2?.deb").unwrap().as_str(),
        "https://example.com/apt/pool/g%2B%2B_1%253a2%3F.deb"
    );
    assert!(host.url("%2e%2e/a").unwrap().path().starts_with("/apt/"));
    for path in ["../a", "a/../../b", "/a", "//example.org/a", "https://example.org/a"] {
        assert!(host.url(path).is_err(), "{path}");
    }
}

#[test]
fn kept_packages_expire_unless_they_are_spared() {
    let (dir, day) = (tempfile::tempdir().unwrap(), std::time::Duration::from_secs(86_400));
    let packages = Packages::open(Settings { data: dir.path().into(), ..Settings::default() }.into()).unwrap();
    for age in [1, 8, 20] {
        let file = fs::File::create(packages.files.join(age.to_string())).unwrap();
        file.set_modified(std::time::SystemTime::now() - day * age).unwrap();
    }
    for (spared, left) in [(10, [true, true, false]), (0, [true, false, false])] {
        packages.sweep(day * spared).unwrap();
        assert_eq!(["1", "8", "20"].map(|name| packages.files.join(name).exists()), left);
    }
}

#[test]
fn fuzz_indexes() {
    let release = "Valid-Until: Sat, 01 Jan 2028 00:00:00 UTC\nAcquire-By-Hash: yes\nSHA256:\n SUM 0 main/binary-all/Packages.xz\n";
    let repomd = r#"<repomd><data type="primary"><checksum type="sha256">SUM</checksum><location href="p.xml.gz"/><size>1</size></data></repomd>"#;
    crate::fuzz::check(&[STANZA, PRIMARY, release, repomd].map(|text| text.replace("SUM", SUM)), |bytes| {
        let packages =
            [apt::packages, rpm::packages].map(|parse| parse(&mut &*bytes, &|_| true, &mut |_| Ok(())).is_ok());
        let release = apt::Release::parse(bytes).and_then(|release| release.indexes("d/", Some("main"), "amd64"));
        packages.contains(&true) | release.is_ok() | rpm::primary(bytes).is_ok()
    });
}

#[test]
fn fuzz_versions() {
    crate::fuzz::check(&["1:2.0~rc1-3 1:2.0-3+b1 2.0^git1-1.el9", "1.0a0 1.00a 1.0.1"], |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let [a, b, c, ..] = text.split(' ').collect::<Vec<_>>()[..] else { return false };
        // Sorting may panic on an order that is not total.
        for format in [Format::Apt, Format::Rpm] {
            assert_eq!(format.compare(a, b), format.compare(b, a).reverse(), "{format:?}");
            assert!(
                format.compare(a, b) != format.compare(b, c) || format.compare(a, c) == format.compare(a, b),
                "{format:?}"
            );
        }
        true
    });
}
