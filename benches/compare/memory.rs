//! What benches cost in memory.

use std::fs;

use anyhow::Result;

use crate::Row;
use crate::vms::REST;

pub fn mebibytes(pid: &str, field: &str) -> Result<f64> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let lines = rollup.lines().filter(|line| line.starts_with(field));
    Ok(lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok()).sum::<f64>() / 1024.0)
}

/// The most that a process has had resident, since its start or the last `reset`.
pub fn peak_mebibytes(pid: &str, reset: bool) -> Result<f64> {
    if reset {
        fs::write(format!("/proc/{pid}/clear_refs"), "5")?;
    }
    Ok(crate::sh(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{pid}/status"))?.parse::<f64>()? / 1024.0)
}

/// The memory that a VM's QEMU shares with no other process.
pub fn private_mebibytes(domain: &str) -> Result<f64> {
    mebibytes(fs::read_to_string(format!("/run/libvirt/qemu/{domain}.pid"))?.trim(), "Private_")
}

/// What each further warm bench adds to all processes of the sandbox: the server, the daemons, helpers and guests.
pub fn cost_of_a_bench(kind: &str, set_warm: impl Fn(usize) -> Result<()>) -> Result<Row> {
    let total = |warm| {
        set_warm(warm)?;
        std::thread::sleep(REST);
        let names = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let pids = names.filter(|name| name.parse::<u32>().is_ok());
        // One may end meanwhile.
        anyhow::Ok(pids.filter_map(|pid| mebibytes(&pid, "Pss:").ok()).sum::<f64>())
    };
    let (few, many) = (total(2)?, total(8)?);
    Ok(Row::report(&format!("Memory of each warm {kind}, helpers included"), format!("{:.1} MiB", (many - few) / 6.0)))
}
