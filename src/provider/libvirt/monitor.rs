//! QEMU's monitor, through libvirt.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use virt::domain::Domain;
use virt::sys;

use super::connection::plainly;

type WithFiles = unsafe extern "C" fn(
    sys::virDomainPtr,
    *const c_char,
    c_uint,
    *mut c_int,
    *mut c_uint,
    *mut *mut c_int,
    *mut *mut c_char,
    c_uint,
) -> c_int;

pub fn execute(domain: &Domain, command: &str, arguments: Value) -> Result<Value> {
    let request = json!({ "execute": command, "arguments": arguments }).to_string();
    answer(command, &domain.qemu_monitor_command(&request, 0).map_err(plainly)?)
}

/// The names below a path in QEMU's tree of objects.
pub fn children(domain: &Domain, path: &str) -> Result<Vec<String>> {
    let listed = execute(domain, "qom-list", json!({ "path": path }))?;
    Ok(listed.as_array().into_iter().flatten().filter_map(|child| Some(child["name"].as_str()?.into())).collect())
}

/// Hands QEMU an open file under a name, so that it needs no right to the file's path.
pub fn pass(domain: &Domain, name: &str, file: impl AsFd) -> Result<()> {
    let request = CString::new(json!({ "execute": "getfd", "arguments": { "fdname": name } }).to_string())?;
    // Looked up now, so that all else still works with a libvirt older than 8.2.
    // SAFETY: the name is a C string.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"virDomainQemuMonitorCommandWithFiles".as_ptr()) };
    ensure!(!symbol.is_null(), "passing a file to QEMU needs libvirt 8.2 or later");
    let (mut fd, mut reply) = (file.as_fd().as_raw_fd(), null_mut());
    // SAFETY: the symbol has this type, every pointer is valid for the call, and libvirt duplicates the descriptor.
    let status = unsafe {
        let with_files = std::mem::transmute::<*mut c_void, WithFiles>(symbol);
        with_files(domain.as_ptr(), request.as_ptr(), 1, &mut fd, null_mut(), null_mut(), &mut reply, 0)
    };
    ensure!(status == 0, "cannot pass a file to QEMU: {}", virt::error::Error::last_error().message());
    // SAFETY: on success `reply` is a C string that is ours to free.
    let reply = unsafe {
        let text = std::ffi::CStr::from_ptr(reply).to_string_lossy().into_owned();
        libc::free(reply.cast());
        text
    };
    answer("getfd", &reply).map(drop)
}

fn answer(command: &str, reply: &str) -> Result<Value> {
    let mut reply: Value = serde_json::from_str(reply)?;
    if let Some(error) = reply["error"]["desc"].as_str() {
        bail!("QEMU refused {command}: {error}");
    }
    Ok(reply["return"].take())
}
