//! The commands that need no server.

use std::fs;
use std::path::Path;
use std::process::Command;

/// The status, stdout and stderr.
fn benchyard(dir: &Path, line: &str) -> (i32, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_benchyard")).args(line.split(' ')).current_dir(dir).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn init_writes_a_committed_lab_that_check_accepts() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(benchyard(dir.path(), "init yard").0, 0);
    assert_eq!(
        benchyard(dir.path(), "check yard"),
        (0, String::new(), "benchyard: no problems; 6 of 6 roles and 6 of 6 jobs are valid\n".into())
    );
    let git = |line: &str| Command::new("sh").args(["-ec", line]).current_dir(dir.path()).output().unwrap();
    assert_eq!(git("git -C yard/lab status --porcelain --branch").stdout, b"## main\n");
    assert!(benchyard(dir.path(), "init yard").2.contains("is there already"));

    // An admin can push to it from a clone.
    let pushed = git(
        "git clone yard/lab mine; cd mine; echo 'imgae: debian-12' > roles/base.yaml; git -c user.name=A -c user.email=a@example.com commit -am typo; git push",
    );
    assert!(pushed.status.success(), "{pushed:?}");
    let (status, problems, _) = benchyard(dir.path(), "check yard/lab");
    assert!(
        status == 1 && problems.contains("roles/base.yaml:1:1: ") && problems.contains("did you mean `image`?"),
        "{problems}"
    );
}

#[test]
fn explain_reads_a_lab_with_no_server() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(benchyard(dir.path(), "init yard").0, 0);
    fs::write(
        dir.path().join("yard/lab/roles/mine.yml"),
        "image: debian-12\nrecipes: nginx\nattributes: { nginx: { port: 81 } }",
    )
    .unwrap();
    let (status, text, _) = benchyard(&dir.path().join("yard/lab"), "explain mine");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(status == 0 && words.contains("nginx: listed by role mine roles/mine.yml:2"), "{text}");
    assert!(words.contains("nginx.port = 81 roles/mine.yml:3 overrides 80 recipes/nginx/recipe.yaml:"), "{text}");
    let json: serde_json::Value =
        serde_json::from_str(&benchyard(dir.path(), "explain mine --lab yard --json").1).unwrap();
    assert!(text.contains(json["version"].as_str().unwrap()));
    let (status, _, said) = benchyard(dir.path(), "explain wbe --lab yard/lab");
    assert!(status == 1 && said.contains("did you mean `web`?"), "{said}");
}

#[test]
fn report_exits_by_what_the_files_hold() {
    let dir = tempfile::tempdir().unwrap();
    for (name, content) in [
        ("good", "1..2\nok\nok # SKIP\n"),
        ("bad", "1..1\nnot ok - sums\n"),
        ("none", "<testsuites/>"),
        ("cut", "<testsuite><testcase"),
        ("bail", "1..2\nok\nBail out!\n"),
    ] {
        fs::write(dir.path().join(name), content).unwrap();
    }
    for (files, status) in [("good", 0), ("good bad", 1), ("none", 1), ("bail", 1), ("good cut", 125), ("missing", 125)]
    {
        assert_eq!(benchyard(dir.path(), &format!("report {files}")).0, status, "{files}");
    }
    let counts: serde_json::Value = serde_json::from_str(&benchyard(dir.path(), "report --json good bad").1).unwrap();
    assert_eq!(counts, serde_json::json!({ "total": 3, "passed": 1, "failed": 1, "errored": 0, "skipped": 1 }));
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(benchyard(".".as_ref(), &format!("completions {shell}")).1.contains("keep-on-failure"), "{shell}");
    }
}

#[test]
fn a_folder_of_other_files_is_not_taken_for_the_data_folder() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("benchyard.yaml"), "data: .").unwrap();
    let (status, _, said) = benchyard(dir.path(), "serve");
    assert!(status == 1 && said.contains("it holds other files"), "{said}");
}

#[test]
fn a_first_request_is_repeated_if_the_server_asks_for_it() {
    use std::io::{BufRead, BufReader, Write};

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (status, body) in
            [("503 Unavailable", r#"{"error":"the connection to the bench was lost"}"#), ("200 OK", "[]")]
        {
            let (mut client, _) = listener.accept().unwrap();
            BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(client, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}").unwrap();
        }
    });
    let mut command = Command::new(env!("CARGO_BIN_EXE_benchyard"));
    let output =
        command.args(["pools", "--json"]).env("BENCHYARD_URL", url).env("BENCHYARD_TOKEN", "t").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "[]", "{output:?}");
}

#[test]
fn no_command_waits_for_libvirt_to_load() {
    let linked = Command::new("ldd").arg(env!("CARGO_BIN_EXE_benchyard")).output().unwrap().stdout;
    let linked = String::from_utf8(linked).unwrap();
    assert!(
        linked.contains("libc.so") && !linked.contains("libvirt"),
        "add what `nm -D` lists of it to libvirt/library.rs:\n{linked}"
    );
}
