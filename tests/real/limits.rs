//! What clients and benches send beyond a limit, to a server under a cap on memory.

use std::process::Command;
use std::time::Instant;

use serde_json::json;

use crate::support::{run, until};
use crate::yard::{Flavour, Yard, tiny};

/// Each flood is larger than this.
const MAX_GROWTH_MIB: u64 = 100;

fn peak_mebibytes(yard: &Yard) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", yard.server_process())).unwrap();
    status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
}

/// Gives `work` a server with small limits and a leased bench `a`.
fn capped(work: impl FnOnce(&Yard)) {
    let settings = json!({
        "runs": { "max_upload": "8MiB", "max_log": "128MiB", "max_artifacts": "128MiB" },
        "forges": { "f": { "kind": "gitea", "url": "https://git.example.com", "webhook_secret": { "env": "SERVER_SECRET" } } },
    });
    let yard = Yard::with(Flavour::Podman, settings, &[("roles/r.yaml", &tiny("network: none"))]);
    yard.by("lease r --name a").exits(0);
    // Only now, and after the bench's start: Podman inherits it.
    run(Command::new("prlimit").arg(format!("--pid={}", yard.server_process())).arg("--data=1073741824:")).exits(0);
    let (before, started) = (peak_mebibytes(&yard), Instant::now());
    work(&yard);
    let after = peak_mebibytes(&yard);
    println!("{:.1?}; the server's peak went from {before} to {after} MiB", started.elapsed());
    assert!(after < before + MAX_GROWTH_MIB);
}

#[test]
fn endless_bodies_are_refused() {
    capped(|yard| {
        let wish = json!({ "role": "r", "command": ["true"], "upload": true }).to_string();
        let created = yard.request("POST", "/api/v1/runs", &yard.token(), Some(&wish)).1;
        let upload = format!(
            "api/v1/runs/{}/upload",
            serde_json::from_str::<serde_json::Value>(&created).unwrap()["id"].as_str().unwrap()
        );
        for (method, path, words) in [
            ("POST", "api/v1/session", "over the limit of 2MiB"),
            ("POST", "api/v1/runs", "over the limit of 2MiB"),
            ("POST", "api/v1/benches/a/processes/p-000000000001/input", "over the limit of 2MiB"),
            ("POST", "hooks/f", "at most 25 MiB"),
            ("PUT", &upload, "limit of 8MiB"),
            ("PUT", "api/v1/benches/a/file?path=a", "Content-Length"),
        ] {
            let send = || {
                let mut curl = Command::new("curl");
                curl.args([
                    "-sS",
                    "--max-time",
                    "60",
                    "-X",
                    method,
                    "-T",
                    "/dev/zero",
                    "-H",
                    "Transfer-Encoding: chunked",
                ]);
                curl.args(["-H", "Content-Type: application/json", "--oauth2-bearer", &yard.token()]);
                run(curl.arg(format!("{}/{path}", yard.url)))
            };
            // curl may find the connection closed before it reads the answer.
            let answer = until("an answer", send, |ran| ![55, 56].contains(&ran.status));
            assert!(answer.out.contains(words), "{path}: {answer:?}");
        }
    });
}

#[test]
fn a_bench_that_floods_hurts_no_other() {
    capped(|yard| {
        // Into the relay's output, which the server reads. Zeros are valid frames, and the rest is not.
        let flood = "until test -e /enough; do for source in zero urandom; do for process in /proc/[0-9]*; do
            tr '\\0' '\\n' <$process/cmdline | grep -qx relay || continue
            head -c 200000000 /dev/$source >$process/fd/1
            echo >>/flooded
            done; sleep 1; done; done";
        yard.sh("a", &format!("cat >/flood <<'END'\n{flood}\nEND")).exits(0);
        yard.sh("a", "yes $(printf %01000d 0) | head -c 150000000 >/proc/1/fd/1").exits(0);
        let inside =
            |command: &str| yard.flavour.sh(&command.replace("BENCH", &yard.machine_name(&yard.bench_of("a"))));
        inside("podman exec --detach BENCH sh /flood").exits(0);
        let output = yard.background("run r -- sh -c 'exec cat /dev/zero >&2'");
        let files = yard.background("run r --artifacts 'many/*' --results big -- sh -c 'truncate -s 100G big; mkdir many; cd many; seq 50001 | xargs touch'");

        assert_eq!(yard.by("run r -- echo calm").text(), "calm");
        let output = output.finish();
        assert!(output.status == 125 && output.err.contains("`runs.max_log`"), "{}", output.err.replace('\0', ""));
        files.finish().exits(125).says("`runs.max_artifacts`").says("matches over 50000 files");
        let console = yard.by("console a").exits(0).bytes.len();
        assert!((..=2 << 20).contains(&console), "{console}");

        let end = || inside("podman exec BENCH sh -c 'test $(wc -l </flooded) -ge 2 && touch /enough'");
        until("both floods of the socket", end, |ran| ran.status == 0);
        until("the bench answer again", || yard.sh("a", "true"), |ran| ran.status == 0);
    });
}
