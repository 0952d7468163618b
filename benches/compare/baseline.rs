//! The usual way: a plain libvirt VM on the same disk and hardware, reached by ssh.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::memory::private_mebibytes;
use crate::vms::REST;
use crate::{Sample, output, seconds, sh};

pub const SSH: &str =
    "-p 2222 -i key -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=known_hosts root@127.0.0.1";

pub struct Baseline {
    pub kvm: bool,
}

impl Baseline {
    /// Copies the only snapshot's disk, which has the key and no agent, into a ready-made image.
    pub fn from_snapshot(kvm: bool) -> Result<Baseline> {
        sh("qemu-img convert -U -O qcow2 /var/lib/libvirt/images/benchyard-*/s-*.qcow2 ready.qcow2")?;
        let (kind, cpu) = match kvm {
            true => ("kvm", "<cpu mode='host-passthrough'/>"),
            false => ("qemu", "<cpu mode='custom' check='none'><model>Nehalem</model></cpu>"),
        };
        let xml = format!(
            "<domain type='{kind}' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
              <name>baseline</name><memory unit='MiB'>512</memory>{cpu}
              <os><type machine='pc'>hvm</type></os><features><acpi/><apic/></features>
              <devices>
                <disk type='file'><driver type='qcow2' cache='unsafe'/><source file='{}/disk.qcow2'/><target dev='vda' bus='virtio'/></disk>
                <controller type='usb' model='none'/><serial type='null'/><memballoon model='none'/>
                <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
              </devices>
              <qemu:commandline>
                <qemu:arg value='-netdev'/><qemu:arg value='user,id=net,ipv6=off,hostfwd=tcp:127.0.0.1:2222-:22'/>
                <qemu:arg value='-device'/><qemu:arg value='virtio-net-pci,netdev=net,addr=0x10,romfile='/>
              </qemu:commandline>
            </domain>",
            std::env::current_dir()?.display()
        );
        fs::write("baseline.xml", xml)?;
        Ok(Baseline { kvm })
    }

    pub fn ssh_true(&self) -> Result<String> {
        output(Command::new("ssh").args(SSH.split(' ')).arg("true"))
    }

    /// Leaves the VM running.
    pub fn boot(&self) -> Result<f64> {
        sh("virsh destroy baseline 2>/dev/null || true")?;
        seconds(|| {
            sh("qemu-img create -q -f qcow2 -F qcow2 -b ready.qcow2 disk.qcow2; virsh create baseline.xml")?;
            // Short attempts, so that TCP's growing pauses don't add to the boot. With a second, a slow
            // host's sshd would never catch up with those that were given up.
            sh(&format!(
                "for try in $(seq 3000); do ssh -o ConnectTimeout=3 {SSH} true && exit; sleep 0.1; done; false"
            ))
        })
    }

    /// Of the running VM, to an internal snapshot of it.
    pub fn reverts(&self) -> Result<Sample> {
        sh("virsh snapshot-create-as baseline clean")?;
        let revert = || sh("virsh snapshot-revert baseline clean").and_then(|_| self.ssh_true());
        let sample = Sample::of(7, |_| seconds(revert))?;
        sh("virsh snapshot-delete baseline clean").map(|_| sample)
    }

    /// Returns the seconds for each job, and leaves the VM running.
    pub fn in_a_row(&self, jobs: u32) -> Result<f64> {
        sh("virsh save baseline saved; qemu-img convert -O qcow2 -B ready.qcow2 -F qcow2 disk.qcow2 clean.qcow2")?;
        let restore = "cp clean.qcow2 disk.qcow2; virsh restore saved";
        let job = format!("{restore}; ssh {SSH} mkdir /used; virsh destroy baseline");
        let all = seconds(|| (0..jobs).try_for_each(|_| sh(&job).map(drop)))?;
        sh(restore).map(|_| all / f64::from(jobs))
    }

    pub fn restored_memory(&self) -> Result<f64> {
        // A second QEMU runs meanwhile, so that the program's own pages count as shared, as they do for clones.
        sh("virsh save baseline saved; virsh restore saved
            sed '/<disk/d; /qemu:arg/d; s/>baseline</>bystander</' baseline.xml | virsh create /dev/stdin")?;
        std::thread::sleep(REST);
        let memory = private_mebibytes("baseline");
        sh("virsh destroy bystander")?;
        memory
    }

    pub fn playbook(&self) -> Result<f64> {
        seconds(|| {
            let recap = sh("LC_ALL=C.UTF-8 ansible-playbook -i 127.0.0.1, playbook.yaml")?;
            ensure!(recap.contains("changed=30"), "not 30 changes:\n{recap}");
            Ok(())
        })
    }
}
