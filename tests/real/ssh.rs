//! The real ssh, scp, sftp, rsync and Ansible, set up by nothing but `benchyard ssh-config`.

use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use crate::support::{PERSON, Ran, Running, run, until};
use crate::yard::{Flavour, Yard, benchyard, tiny};

/// With the lease `b`, and `config` for the clients.
fn leased(flavour: Flavour, files: &[(&str, &str)]) -> Yard {
    let yard = Yard::start(flavour, files);
    yard.by("lease r --name b").exits(0);
    fs::write(yard.path("config"), yard.by("ssh-config").exits(0).out).unwrap();
    yard
}

fn busybox(flavour: Flavour) -> Yard {
    leased(flavour, &[("roles/r.yaml", &tiny(""))])
}

/// A command on the user's machine.
fn at_desk(yard: &Yard, program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("BENCHYARD_URL", &yard.url).env("BENCHYARD_TOKEN", yard.token()).current_dir(yard.path(""));
    command.stdin(Stdio::null());
    command
}

fn sh(yard: &Yard, script: &str) -> Ran {
    run(at_desk(yard, "timeout").args(["120", "sh", "-ec", script]))
}

fn ssh(yard: &Yard, arguments: &[&str]) -> Command {
    let mut command = at_desk(yard, "ssh");
    command.args(["-F", "config"]).args(arguments);
    command
}

on!(a_bench_needs_no_sshd: Podman; also Libvirt);
fn a_bench_needs_no_sshd(flavour: Flavour) {
    let yard = busybox(flavour);
    let ran = run(&mut ssh(&yard, &["b", "echo $USER $PWD; echo no >&2; exit 9"])).exits(9);
    assert_eq!((&*ran.out, &*ran.err), ("root /root\n", "no\n"));
    assert!(sh(&yard, "ssh -F config -tt b tty").text().starts_with("/dev/pts/"));
    sh(&yard, "head -c 3000000 /dev/urandom > a; scp -F config a b:/tmp/; scp -F config b:/tmp/a back; cmp a back")
        .exits(0);
    assert_eq!(
        sh(&yard, "echo hi > hi; scp -F config hi 1234@b:/tmp/; ssh -F config b stat -c %u /tmp/hi").text(),
        "1234"
    );
    yard.sh("b", "httpd -p 127.0.0.1:8080 -h /tmp").exits(0);
    sh(&yard, r"printf 'GET /a HTTP/1.0\r\n\r\n' | ssh -F config -W localhost:8080 b | tail -c 3000000 | cmp - a")
        .exits(0);
}

#[test]
fn revoking_a_token_cuts_off_what_it_has_opened() {
    let yard = Yard::start(Flavour::Podman, &[("roles/r.yaml", &tiny(""))]);
    let token = yard.by("token create ci").text();
    yard.background_with(&token, "lease r --name b").finish().exits(0);
    fs::write(yard.path("config"), yard.by("ssh-config").exits(0).out).unwrap();
    yard.sh("b", "setsid nc -ll -p 81 -e cat >/dev/null 2>&1 & until nc localhost 81 </dev/null; do sleep 0.1; done")
        .exits(0);
    let mut remote = Running::start(ssh(&yard, &["b.benchyard", "echo in; sleep 600"]).env("BENCHYARD_TOKEN", &token));
    let mut exec = yard.background_with(&token, "exec b -- sh -c 'echo in; sleep 600'");
    let mut forward = yard.background_with(&token, "forward b 0:81");
    let mut socket = std::net::TcpStream::connect(forward.line().split(' ').next().unwrap()).unwrap();
    socket.write_all(b"in").unwrap();
    socket.read_exact(&mut [0; 2]).unwrap();
    assert_eq!([remote.line(), exec.line()], ["in", "in"]);

    yard.by("token revoke ci").exits(0);
    remote.finish().exits(255);
    exec.finish().exits(125).says("token");
    assert_eq!(socket.read(&mut [0]).unwrap_or(0), 0);
    assert_eq!(yard.get("leases/b")["state"], "active");
}

#[test]
fn commands_and_forwards_behave_as_with_sshd() {
    let yard = busybox(Flavour::Podman);
    // More than the spool and both windows, so input and output must flow at once.
    sh(&yard, "head -c 24M /dev/urandom > a; ssh -F config b cat < a | cmp - a").exits(0);
    // Input waits while output flows.
    let late = "ssh -F config b 'head -c 40000000 /dev/zero; cat' < a | tail -c 24M | cmp - a";
    sh(&yard, late).exits(0);
    assert_eq!(sh(&yard, "ssh -F config b head -c 5 < a | wc -c").text(), "5");
    assert_eq!(sh(&yard, r#"ssh -F config -o 'SetEnv A="$x  y"' 1234@b 'echo "$A" $(id -u)'"#).text(), "$x  y 1234");
    assert_eq!(sh(&yard, "echo 'echo $((6 * 7))' | ssh -F config b").text(), "42");
    sh(&yard, "ssh -F config -c aes128-gcm@openssh.com b true").exits(0);
    sh(&yard, "ssh -F config b 'kill -9 $$'").exits(137);
    sh(&yard, "ssh -F config nobody-here@b true").exits(255).says("no user `nobody-here`");
    sh(&yard, "ssh -F config -s b netconf").exits(255).says("subsystem request failed");

    // A daemon outlives the connection that started it.
    sh(&yard, "ssh -F config b 'echo hello > /tmp/index.html; httpd -f -p 127.0.0.1:8080 -h /tmp &'").exits(0);
    let local = format!("{}:localhost:8080", yard.path("web").display());
    let _forward = Running::start(&mut ssh(&yard, &["-N", "-L", &local, "b"]));
    let fetch = || sh(&yard, "curl -sS --unix-socket web http://localhost/ http://localhost/");
    assert_eq!(until("the forward", fetch, |ran| ran.status == 0).out, "hello\nhello\n");
    sh(&yard, "ssh -F config -v -W localhost:1 b").exits(255).says("cannot connect to port 1 on the bench");
    sh(&yard, "ssh -F config -v -W elsewhere.invalid:80 b").exits(255).says("only the bench's own ports");
    sh(&yard, "ssh -F config -o ExitOnForwardFailure=yes -R 8081:localhost:1 b true")
        .exits(255)
        .says("forwarding failed");
}

#[test]
fn a_terminal_follows_its_window() {
    let yard = busybox(Flavour::Podman);
    run(at_desk(&yard, "timeout")
        .args(["120", "python3", "-c", PERSON, "$TERM", "vt220", "ssh", "-F", "config", "b"])
        .env("TERM", "vt220"))
    .exits(5);
}

/// OpenSSH's client sends no signals, so a library does.
#[tokio::test]
async fn a_signal_reaches_the_command() {
    struct Trusting;
    impl russh::client::Handler for Trusting {
        type Error = russh::Error;
        async fn check_server_key(&mut self, _: &russh::keys::PublicKeyOrCertificate) -> Result<bool, russh::Error> {
            Ok(true)
        }
    }
    let yard = busybox(Flavour::Podman);
    let mut proxy = tokio::process::Command::from(yard.client(&["ssh-proxy", "b"]));
    let mut proxy = proxy.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let stream = tokio::io::join(proxy.stdout.take().unwrap(), proxy.stdin.take().unwrap());
    let mut client = russh::client::connect_stream(Default::default(), stream, Trusting).await.unwrap();
    assert!(client.authenticate_none("root").await.unwrap().success());
    for (signal, status) in [(russh::Sig::TERM, 143), (russh::Sig::Custom("USR2".into()), 140)] {
        let mut channel = client.channel_open_session().await.unwrap();
        channel.exec(true, "sleep 60").await.unwrap();
        channel.signal(signal).await.unwrap();
        loop {
            if let russh::ChannelMsg::ExitStatus { exit_status } = channel.wait().await.unwrap() {
                break assert_eq!(exit_status, status);
            }
        }
    }
}

#[test]
fn sftp_keeps_trees_modes_times_and_rights() {
    let yard = busybox(Flavour::Podman);
    let script = r#"
        mkdir -p 'tree/an empty one' tree/many
        (cd tree/many; seq 250 | xargs touch)
        echo hello > 'tree/grüß $me'; chmod 570 tree/gr*; touch -d 2001-02-03 tree/gr*
        scp -F config -rp tree b:new
        scp -F config -rp b:new back
        diff -r tree back
        stat -c '%a %.10y' back/gr*
        seq 1000 > long; echo short > short
        scp -F config long b:file; scp -F config short 'b:~/file'
        printf '%s\n' 'mkdir d' 'rename file d/f' 'ln -s d/f soft' 'ln d/f hard' 'chmod 600 hard' 'chown 7 hard' \
            'put long other' 'rename other new/many/1' 'mkdir gone' 'rmdir gone' 'rm new/many/2' |
            sftp -F config -b - b > /dev/null
        ssh -F config b 'cat soft; readlink soft; stat -c "%a %u %h" d/f; wc -l < new/many/1; ls new/many | wc -l; ls'
    "#;
    assert_eq!(sh(&yard, script).text(), "570 2001-02-03\nshort\nd/f\n600 7 2\n1000\n249\nd\nhard\nnew\nsoft");
    sh(&yard, "scp -F config b:/nothing .").exits(1).says("No such file");
    sh(&yard, "scp -F config short 1234@b:/etc/passwd").exits(1).says("Permission denied");
    sh(&yard, "scp -F config long b:/dev/full").exits(1).says("write remote");
    sh(&yard, r#"name=$(printf 'caf\351'); touch "$name"; scp -F config "$name" b:"#).exits(1).says("dest open");
}

#[test]
fn a_stalled_client_holds_little_and_a_gone_one_nothing() {
    let mut yard = busybox(Flavour::Podman);
    let number = |yard: &Yard, script: &str| yard.sh("b", script).out.trim().parse::<u64>().unwrap_or(0);
    let agent_kib = "awk '/RssAnon/ { print $2 }' /proc/$PPID/status";
    let await_no = |yard: &Yard, program: &str| {
        until("the command's end", || yard.sh("b", &format!("pidof {program}")), |ran| ran.status == 1);
    };

    // Nobody reads this client's output. Each round fills a spool of 16 MiB.
    for _ in 0..6 {
        let stalled = Running::start(&mut ssh(&yard, &["b", "exec dd if=/dev/zero bs=64k"]));
        let written = || number(&yard, "awk '/wchar/ { print $2 }' /proc/$(pidof dd)/io");
        let (_, held) = until("a stall", || (written(), written()), |&(first, then)| first > 15 << 20 && first == then);
        assert!(held < 32 << 20, "{held} bytes are buffered");
        drop(stalled);
        await_no(&yard, "dd");
    }
    until("the spools freed", || number(&yard, agent_kib), |kib| (1..64 << 10).contains(kib));

    // Nobody reads this one's input.
    fs::File::create(yard.path("big")).unwrap().set_len(1 << 30).unwrap();
    let mut input = fs::File::open(yard.path("big")).unwrap();
    let mut flooding = Running::start(ssh(&yard, &["b", "echo up; exec sleep 600"]).stdin(input.try_clone().unwrap()));
    assert_eq!(flooding.line(), "up");
    let mut taken = || (yard.sh("b", "true"), std::io::Seek::stream_position(&mut input).unwrap()).1;
    let (_, held) = until("a stall", || (taken(), taken()), |&(first, then)| first > 1 << 20 && first == then);
    assert!(held < 16 << 20, "{held} bytes are buffered");
    drop(flooding);
    await_no(&yard, "sleep");

    // Nor does a server that dies leave anything.
    let mut orphan = Running::start(&mut ssh(&yard, &["b", "echo up; exec sleep 600"]));
    assert_eq!(orphan.line(), "up");
    yard.kill();
    orphan.finish().exits(255);
    yard.serve();
    await_no(&yard, "sleep");
}

#[test]
fn only_a_lease_and_a_token_reach_a_bench() {
    let yard = busybox(Flavour::Podman);
    sh(&yard, "BENCHYARD_TOKEN=by_wrong ssh -F config b true").exits(255).says("the token is missing or wrong");
    sh(&yard, "ssh -F config other.benchyard true").exits(255).says("no lease has the id, name or bench `other`");
    assert_eq!(yard.request("GET", "/api/v1/benches/b/ssh", &yard.token(), None).0, 426);

    let mut open = Running::start(ssh(&yard, &["b", "cat"]).stdin(Stdio::piped()));
    writeln!(open.child.stdin.as_ref().unwrap(), "up").unwrap();
    assert_eq!(open.line(), "up");
    let id = yard.get("leases/b")["benches"][0]["id"].as_str().unwrap().to_owned();
    yard.by("release b").exits(0);
    open.finish().exits(255).says("the lease is over");
    // Ansible's options, with which ssh discards what its proxy says.
    let shared = "-o ControlMaster=auto -o ControlPersist=1 -o ControlPath=control";
    sh(&yard, &format!("ssh -F config {shared} {id}.benchyard true")).exits(255).says("was released");
}

#[test]
fn the_config_holds_no_token_and_serves_later_leases() {
    let yard = busybox(Flavour::Podman);
    let program = yard.path(r#"it's 100%h "odd" #$HOME\"#).join("benchyard");
    fs::create_dir(program.parent().unwrap()).unwrap();
    run(Command::new("cp").arg("-l").args([benchyard(), &program])).exits(0);
    yard.by("lease r --name git.example.com").exits(0);
    let config = run(at_desk(&yard, program.to_str().unwrap()).arg("ssh-config")).text();
    assert!(config.contains("\nHost *.benchyard b\n") && !config.contains(&yard.token()), "{config}");
    fs::write(yard.path("config"), config).unwrap();

    yard.by("lease r --name Later").exits(0);
    for (host, bench) in [("b", "b"), ("Later.benchyard", "Later"), ("git.example.com.benchyard", "git.example.com")] {
        let ran = run(&mut ssh(&yard, &[host, "hostname"])).exits(0);
        assert_eq!((ran.out, ran.err), (yard.sh(bench, "hostname").out, String::new()));
    }
}

const PLAYBOOK: &str = r#"
- hosts: all
  tasks:
    - copy: { content: "{{ ansible_distribution }}", dest: /tmp/os }
    - shell: id -un > /tmp/who
      become: true
      become_method: su
      become_user: tester
      vars: { ansible_pipelining: true }
    - fetch: { src: /tmp/who, dest: who, flat: true }
"#;

#[test]
fn rsync_legacy_scp_and_ansible_work() {
    let recipe = "steps: [package: [python3-minimal, libpython3-stdlib, rsync, openssh-client], user: tester]";
    let lab =
        [("roles/r.yaml", "image: debian-12\nrecipes: tools\nsnapshot: false"), ("recipes/tools/recipe.yaml", recipe)];
    let yard = leased(Flavour::Podman, &lab);
    let script = r#"
        mkdir tree; head -c 8M /dev/urandom > 'tree/a b'; ln -s 'a b' tree/link
        export RSYNC_RSH='ssh -F config'
        rsync -a tree/ tester@b:copy/
        echo more >> 'tree/a b'
        rsync -a --stats tree/ tester@b:copy/ | grep -q 'Matched data: 8,'
        rsync -a b:/home/tester/copy/ back/
        diff -r --no-dereference tree back
        scp -F config -O 'tree/a b' b:/tmp/old
        scp -F config -O b:/tmp/old old
        cmp old 'tree/a b'
    "#;
    sh(&yard, script).exits(0);

    fs::write(yard.path("site.yaml"), PLAYBOOK).unwrap();
    let play = "HOME=$PWD ANSIBLE_HOME=$PWD/.ansible LC_ALL=C.UTF-8 ansible-playbook -i b.benchyard, --ssh-common-args \"-F $PWD/config\" site.yaml";
    let ran = sh(&yard, play).exits(0);
    // Ansible warns when SFTP fails and it falls back on something else.
    assert!(ran.out.contains("ok=4") && !ran.err.contains("transfer mechanism"), "{ran:?}");
    assert_eq!(yard.sh("b", "cat /tmp/os").text(), "Debian");
    assert_eq!(fs::read_to_string(yard.path("who")).unwrap(), "tester\n");
}
