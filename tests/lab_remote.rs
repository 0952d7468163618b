//! Fetches labs from real git servers on loopback. Needs git, openssl, python3 and OpenSSH.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use benchyard::lab::{self, Catalog, Mirror, Remote};
use tempfile::TempDir;

/// A folder with a lab in `lab/`.
struct Yard(TempDir);

impl Yard {
    fn new() -> Self {
        let yard = Self(TempDir::new().unwrap());
        let files: [(&str, &[u8]); 4] = [
            ("images/os.yaml", b"container: debian:12"),
            ("recipes/app/recipe.yaml", b"steps: [{ file: /a, source: a }]"),
            ("recipes/app/files/a", b"\xff\x00"),
            ("roles/web.yaml", b"image: os\nrecipes: app\n"),
        ];
        lab::init(&yard.path("lab"), &files).unwrap();
        yard
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(self.0.path())
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    fn head(&self) -> String {
        self.sh("git -C lab rev-parse HEAD")
    }

    fn commit(&self, options: &str) -> String {
        self.sh(&format!(
            "cd lab; echo '#' >> roles/web.yaml
             git -c user.name=t -c user.email=t@example.com commit -qam change {options}"
        ));
        self.head()
    }

    fn local(&self, name: &str) -> Remote {
        remote(self.path(name).to_str().unwrap())
    }

    fn mirror(&self, remote: Remote) -> Mirror {
        Mirror::open(&self.path("mirror"), remote).unwrap()
    }

    fn failure(&self, remote: Remote) -> String {
        format!("{:#}", self.mirror(remote).fetch().unwrap_err())
    }

    /// Fetches from scratch, then a new commit, then a force-push.
    fn assert_follows(&self, remote: Remote) {
        let mirror = self.mirror(remote);
        assert_eq!(mirror.fetch().unwrap(), self.head());
        for options in ["", "--amend"] {
            let head = self.commit(options);
            assert_eq!(mirror.fetch().unwrap(), head);
            assert_eq!(mirror.catalog(&head).unwrap().problems(), []);
        }
    }
}

fn remote(url: &str) -> Remote {
    Remote { url: url.to_owned(), branch: "main".to_owned(), ..Remote::default() }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no `{part}` in: {text}");
}

#[test]
fn init_commits_everything_and_overwrites_nothing() {
    let yard = Yard::new();
    assert_eq!(yard.sh("git -C lab status --porcelain --branch"), "## main");
    assert_eq!(
        yard.sh("git -C lab ls-files schemas"),
        "schemas/image.json\nschemas/job.json\nschemas/recipe.json\nschemas/role.json"
    );
    let error = lab::init(&yard.path("lab"), &[]).unwrap_err();
    assert_has(&format!("{error:#}"), "the folder is not empty");
}

#[test]
fn a_commit_reads_like_its_folder() {
    let yard = Yard::new();
    let mirror = yard.mirror(yard.local("lab"));
    assert_eq!(mirror.last_fetched(), None);
    let from_git = mirror.catalog(&mirror.fetch().unwrap()).unwrap();
    let from_dir = Catalog::from_dir(&yard.path("lab")).unwrap();
    let version = |catalog: &Catalog| catalog.role("web").unwrap().unwrap().version.clone();
    assert_eq!(version(&from_git), version(&from_dir));
    assert_eq!((from_git.commit, &*from_dir.commit), (yard.head(), ""));
    assert_eq!(yard.mirror(yard.local("lab")).last_fetched(), Some(yard.head()));
}

#[test]
fn an_unchanged_branch_downloads_nothing() {
    let yard = Yard::new();
    yard.assert_follows(yard.local("lab"));
    let files = || yard.sh("find mirror/objects mirror/refs -printf '%p %T@\\n'");
    let before = files();
    yard.mirror(yard.local("lab")).fetch().unwrap();
    assert_eq!(files(), before);
}

#[test]
fn survives_a_crash_a_force_push_and_a_move() {
    let yard = Yard::new();
    let first = yard.mirror(yard.local("lab")).fetch().unwrap();
    yard.sh("cd mirror; touch config.lock HEAD.lock $(echo refs/fetched/*).lock");
    let second = yard.commit("--amend");
    let mirror = yard.mirror(yard.local("lab"));
    assert_eq!(mirror.fetch().unwrap(), second);
    yard.sh("git -C mirror gc -q --prune=now");
    assert_eq!(mirror.catalog(&first).unwrap().commit, first);

    let third = yard.commit("");
    yard.sh("git clone -q --bare lab moved.git");
    let moved = yard.mirror(yard.local("moved.git"));
    assert_eq!(moved.last_fetched(), None);
    assert_eq!(moved.fetch().unwrap(), third);
}

#[test]
fn local_failures_say_what_to_do() {
    let yard = Yard::new();
    yard.sh("git -C lab branch -m trunk; git -C lab branch next; git init -q --bare empty");
    assert_eq!(
        yard.failure(yard.local("lab")),
        format!(
            "can't fetch branch `main` of {}: \
             there is no such branch, only: next, trunk; set `branch` to one of them",
            yard.path("lab").display()
        )
    );
    assert_has(&yard.failure(yard.local("empty")), "no branches yet");
    assert_has(&yard.failure(yard.local("missing")), "check that the path is a git repository");
}

const HTTPS_SERVER: &str = r#"
import base64, http.server, os, ssl, subprocess

class Git(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        size = int(self.rfile.readline(), 16)
        chunk = self.rfile.read(size + 2)[:size]
        return chunk + self.body() if size else b""

    def do_GET(self):
        request = self.body()
        status, head, body = b"401 No", b'WWW-Authenticate: Basic realm="git"', b""
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"ci:sesame").decode():
            path, _, query = self.path.partition("?")
            env = dict(os.environ, GIT_PROJECT_ROOT=os.getcwd(), GIT_HTTP_EXPORT_ALL="1",
                       PATH_INFO=path, QUERY_STRING=query, REQUEST_METHOD=self.command,
                       CONTENT_TYPE=self.headers["Content-Type"] or "")
            git = subprocess.run(["git", "http-backend"], input=request, env=env, capture_output=True)
            status, (head, body) = b"200 OK", git.stdout.split(b"\r\n\r\n", 1)
        self.wfile.write(b"HTTP/1.1 %s\r\n%s\r\nContent-Length: %d\r\n\r\n%s" % (status, head, len(body), body))

    do_POST = do_GET

tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.pem", "server.key")
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Git)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
"#;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn https_with_a_private_ca_and_a_password() {
    let yard = Yard::new();
    yard.sh("new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
         $new -subj /CN=ca -keyout ca.key -out ca.pem
         $new -subj /CN=127.0.0.1 -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1");
    let mut python = Command::new("python3");
    python.args(["-c", HTTPS_SERVER]).current_dir(yard.path("")).stdout(Stdio::piped());
    let mut server = Server(python.spawn().unwrap());
    let port = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let good = Remote {
        username: Some("ci".into()),
        password: Some("sesame".into()),
        ca: Some(yard.path("ca.pem")),
        ..remote(&format!("https://127.0.0.1:{port}/lab"))
    };

    assert_has(&yard.failure(Remote { ca: None, ..good.clone() }), "set `ca`");
    let no_password = Remote { password: None, ..good.clone() };
    assert_has(&yard.failure(no_password), "set `username` and `password`");
    let wrong = yard.failure(Remote {
        url: format!("https://ci:hunter1@127.0.0.1:{port}/lab"),
        password: Some("hunter2".into()),
        ..good.clone()
    });
    assert_has(&wrong, "set `username` and `password`");
    assert!(!wrong.contains("hunter"), "{wrong}");
    yard.assert_follows(good.clone());

    // Even on the lab's own host, a recipe's repository gets only the login that `git` gives it.
    let (url, commit) = (&good.url, yard.head());
    yard.sh(&format!(
        "echo 'from: {{ git: \"{url}\", commit: {commit}, path: recipes/app }}' > lab/recipes/app/recipe.yaml
         echo sesame > key
         echo 'git: {{ \"{url}\": {{ username: ci, password: {{ file: key }}, ca: ca.pem }} }}' > benchyard.yaml"
    ));
    let (head, mirror) = (yard.commit(""), yard.mirror(good.clone()));
    mirror.fetch().unwrap();
    assert_has(&mirror.catalog(&head).unwrap().problems()[0].message, "set `username` and `password`");
    let hosts = benchyard::settings::Settings::load(&yard.path("benchyard.yaml")).unwrap().git;
    assert_eq!(mirror.with_hosts(hosts).catalog(&head).unwrap().problems(), []);

    drop(server);
    assert_has(&yard.failure(good.clone()), "that the host is reachable");
    assert_eq!(yard.mirror(good).last_fetched(), Some(yard.head()));
}

/// Starts an sshd for each connection, as inetd does, so that there is no port to race for.
fn serve_ssh(config: &Path) -> u16 {
    // sshd insists on this folder only if it runs as root, and then we can make it.
    let _ = fs::create_dir_all("/run/sshd");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, config) = (listener.local_addr().unwrap().port(), config.to_owned());
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let socket = OwnedFd::from(stream.unwrap());
            let mut sshd = Command::new("/usr/sbin/sshd");
            sshd.args(["-i", "-e", "-f"]).arg(&config);
            sshd.stdin(socket.try_clone().unwrap()).stdout(socket).status().unwrap();
        }
    });
    port
}

#[test]
fn ssh_with_a_key_and_a_verified_host() {
    let yard = Yard::new();
    yard.sh(r#"for key in host client stranger; do ssh-keygen -q -t ed25519 -N '' -f $key; done
        ssh-keygen -q -t ecdsa -N '' -f unlisted
        printf '%s\n' "HostKey $PWD/unlisted" "HostKey $PWD/host" "AuthorizedKeysFile $PWD/client.pub" \
            'StrictModes no' 'PasswordAuthentication no' 'LogLevel ERROR' > sshd_config"#);
    let port = serve_ssh(&yard.path("sshd_config"));
    yard.sh(&format!(
        r#"for key in host stranger; do echo "[127.0.0.1]:{port} $(cat $key.pub)" > $key.known; done
           ssh-keygen -q -H -f host.known"#
    ));
    let good = Remote {
        username: Some(yard.sh("id -un")),
        ssh_key: Some(yard.path("client")),
        known_hosts: Some(yard.path("host.known")),
        ..remote(&format!("ssh://127.0.0.1:{port}{}", yard.path("lab").display()))
    };

    yard.assert_follows(good.clone());
    for known_hosts in [None, Some(yard.path("stranger.known"))] {
        assert_has(&yard.failure(Remote { known_hosts, ..good.clone() }), "verify the key");
    }
    let ssh_key = Some(yard.path("stranger"));
    assert_has(&yard.failure(Remote { ssh_key, ..good }), "set `ssh_key`");
}
