//! Files and output, against ssh to a VM of the same disk and hardware.

use std::fs;

use anyhow::{Result, ensure};

use crate::baseline::SSH;
use crate::memory::peak_mebibytes;
use crate::{BENCHYARD, Row, Sample, seconds, sh, vms};

const FILES: usize = 20_000;
const GB: &str = "1000000000";
/// An emulated CPU has no AES in hardware.
const CIPHER: &str = "-c chacha20-poly1305@openssh.com";

/// Text of 100 bytes to 8 KB, in 400 folders two deep.
fn write_tree() -> Result<()> {
    let words = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/LICENSE"))?;
    for file in 0..FILES {
        let folder = format!("tree/part{}/module{}", file % 20, file % 400);
        fs::create_dir_all(&folder)?;
        fs::write(format!("{folder}/file{file}.txt"), &words[file % 999..][..100 + (file * 7919 % 90).pow(2)])?;
    }
    Ok(())
}

/// The script's seconds, if `then` prints what is expected.
fn timed(script: &str, then: &str, expected: &str) -> Result<f64> {
    let time = seconds(|| sh(script))?;
    let found = sh(then)?;
    ensure!(found == expected, "after `{script}`, `{then}` gave {found}");
    Ok(time)
}

struct Side {
    upload: Sample,
    download: Sample,
    print: Sample,
}

/// `on` runs a shell command in the guest, and the others are whole commands here.
fn side(on: &str, upload: &str, download: &str, print: &str, rounds: usize) -> Result<Side> {
    let upload = Sample::of(3, |round| {
        sh(&format!("{on} 'mkdir -p /work/{round}; sync'"))?;
        let count = format!("{on} 'find /work/{round} -type f | wc -l'");
        timed(&upload.replace("ROUND", &round.to_string()), &count, &FILES.to_string())
    })?;
    // Repeated noise: quick to make, and no use to a compressor with a window under 16 MB.
    let noise = "head -c 16000000 /dev/urandom > /work/noise; for n in $(seq 63); do cat /work/noise; done";
    sh(&format!("{on} '({noise}) | head -c {GB} > /work/big; sync'"))?;
    let download = Sample::of(rounds, |_| timed(download, "stat -c %s big; rm big", GB))?;
    let print = Sample::of(rounds, |_| timed(&format!("{print} | wc -c > printed"), "cat printed", GB))?;
    Ok(Side { upload, download, print })
}

pub fn measure() -> Result<Vec<Row>> {
    let (server, baseline) = vms::set_up()?;
    write_tree()?;
    let by = format!("BENCHYARD_URL=http://127.0.0.1:7070 BENCHYARD_TOKEN=$(cat data/admin.token) {}", *BENCHYARD);
    let print = format!("head -c {GB} /dev/zero");

    eprintln!("measuring Benchyard");
    server.by("lease plain --name it")?;
    let (on, pid) = (format!("{by} exec it -- sh -c"), server.0.id().to_string());
    let before = peak_mebibytes(&pid, true)?;
    let (upload, download) = (format!("{by} cp tree it:ROUND"), format!("{by} cp it:big ."));
    let ours = side(&on, &upload, &download, &format!("{by} run --lease it -- {print}"), 3)?;
    let growth = peak_mebibytes(&pid, false)? - before;
    sh(&format!("tar cf tree.tar tree; {by} cp tree.tar it:"))?;
    let alone = |command: &str| Sample::of(1, |_| seconds(|| sh(&format!("{on} '{command}'"))));
    let floors = [
        ("`tar x` of those files", alone("mkdir floor; tar xf tree.tar -C floor")?),
        ("reading that file", alone("cat big > /dev/null")?),
        ("that output into a pipe", alone(&format!("{print} | cat > /dev/null"))?),
    ];
    server.by("release it")?;
    server.at_rest(0)?;

    eprintln!("measuring ssh");
    baseline.boot()?;
    let ssh = format!("ssh {CIPHER} {SSH}");
    let upload = format!("tar c tree | {ssh} tar x -C /work/ROUND");
    let theirs = side(&ssh, &upload, &format!("{ssh} tar c -C /work big | tar x"), &format!("{ssh} {print}"), 1)?;

    let compared = [
        ("Upload 20,000 small files", ours.upload, "`tar` over ssh", theirs.upload, "s", 3),
        ("Download 1 GB", ours.download, "`tar` over ssh", theirs.download, "s", 5),
        ("Print 1 GB, stored and streamed", ours.print, "ssh", theirs.print, "s", 5),
    ];
    let memory = Row::report("The server's memory meanwhile, at most", format!("{growth:.1} MiB more"));
    let floors = floors.map(|(what, time)| Row::report(&format!("The guest alone: {what}"), time.show("s")));
    Ok(compared.into_iter().map(Row::from).chain([memory]).chain(floors).collect())
}
