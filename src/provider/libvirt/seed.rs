//! The disk that brings the agent into a VM. It is a NoCloud seed, so stock cloud images run it.

use std::io::{Cursor, Write};

use anyhow::Result;

use crate::guest::AGENT;

const START: &str =
    "mkdir -p /run/benchyard-seed; mount -t vfat -o ro /dev/vdb /run/benchyard-seed; sh /run/benchyard-seed/start";

pub fn files() -> [(&'static str, Vec<u8>); 4] {
    // cloud-init must not put the snapshot's name back when a clone reboots.
    let user_data = format!("#cloud-config\npreserve_hostname: true\nmanage_etc_hosts: false\nbootcmd:\n  - {START}\n");
    [
        ("agent", AGENT.into()),
        ("start", include_bytes!("start.sh").into()),
        ("meta-data", b"instance-id: benchyard\n".into()),
        ("user-data", user_data.into()),
    ]
}

/// Has systemd run the seed in an image that boots a given kernel and has no cloud-init.
pub fn kernel_arguments() -> String {
    format!(
        "systemd.run=\"/bin/sh -c '{START}'\" systemd.run_success_action=none systemd.run_failure_action=none \
         systemd.unit=multi-user.target systemd.wants=kernel-command-line.service"
    )
}

pub fn disk() -> Result<Vec<u8>> {
    let mut disk = Cursor::new(vec![0; (AGENT.len() + (1 << 20)).next_multiple_of(1 << 20)]);
    fatfs::format_volume(&mut disk, fatfs::FormatVolumeOptions::new().volume_label(*b"CIDATA     "))?;
    disk.set_position(0);
    let volume = fatfs::FileSystem::new(&mut disk, fatfs::FsOptions::new())?;
    for (name, content) in files() {
        volume.root_dir().create_file(name)?.write_all(&content)?;
    }
    volume.unmount()?;
    Ok(disk.into_inner())
}
