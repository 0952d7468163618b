//! Loads libvirt when a provider first needs it. Linked the usual way, its 50 libraries would take
//! most of each command's time, and be needed on hosts without VMs.
//!
//! Each function that `virt` calls is defined here as a jump to the real one, so the linker finds no
//! use for the library. One that is missing here still works, but brings the library back.

use std::ffi::{CStr, CString, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use anyhow::{Result, anyhow, ensure};
use parking_lot::Mutex;

macro_rules! forward {
    ($($name:ident)+) => {
        $(
            #[expect(non_snake_case)]
            mod $name {
                pub static REAL: super::AtomicPtr<super::c_void> = super::AtomicPtr::new(std::ptr::null_mut());

                // A jump leaves the arguments and the return address as they are, whatever the signature.
                #[unsafe(no_mangle)]
                #[unsafe(naked)]
                unsafe extern "C" fn $name() {
                    std::arch::naked_asm!("jmp qword ptr [rip + {}]", sym REAL)
                }
            }
        )+
        static FUNCTIONS: &[(&str, &AtomicPtr<c_void>)] = &[$((stringify!($name), &$name::REAL)),+];
    };
}

forward! {
    virConnectClose virConnectGetCapabilities virConnectGetLibVersion virConnectGetVersion virConnectIsAlive
    virConnectListAllDomains virConnectOpen virConnectRef virConnectSetKeepAlive virDomainCreateXML virDomainDestroy
    virDomainFree virDomainGetName virDomainGetState virDomainLookupByName virDomainOpenChannel
    virDomainQemuMonitorCommand virDomainResume virDomainSuspend virEventRegisterDefaultImpl virEventRunDefaultImpl virGetLastError
    virNodeGetInfo virSetErrorFunc virStoragePoolCreateXML virStoragePoolDefineXML virStoragePoolDelete
    virStoragePoolDestroy virStoragePoolFree virStoragePoolGetXMLDesc virStoragePoolListAllVolumes
    virStoragePoolLookupByName virStoragePoolRefresh virStoragePoolUndefine virStorageVolCreateXML
    virStorageVolCreateXMLFrom virStorageVolGetXMLDesc
    virStorageVolDelete virStorageVolDownload virStorageVolFree virStorageVolGetInfo virStorageVolGetName
    virStorageVolLookupByName virStorageVolUpload virStreamAbort virStreamEventAddCallback
    virStreamEventRemoveCallback virStreamEventUpdateCallback virStreamFinish virStreamFree virStreamNew
    virStreamRecv virStreamRef virStreamSend
}

/// Must have succeeded before any call to libvirt.
pub fn load() -> Result<()> {
    static LOADED: Mutex<bool> = Mutex::new(false);
    let mut loaded = LOADED.lock();
    if *loaded {
        return Ok(());
    }
    // SAFETY: the name is a C string. This library brings libvirt itself, and is never closed.
    let library = unsafe { libc::dlopen(c"libvirt-qemu.so.0".as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL) };
    if library.is_null() {
        // SAFETY: after a failure, `dlerror` gives a C string.
        let cause = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
        return Err(anyhow!("cannot load libvirt: {cause}; install it (libvirt0 on Debian)"));
    }
    for (name, real) in FUNCTIONS {
        let symbol = CString::new(*name)?;
        // SAFETY: the library is open, and the name is a C string.
        let found = unsafe { libc::dlsym(library, symbol.as_ptr()) };
        ensure!(!found.is_null(), "this libvirt lacks {name}; install a newer one");
        real.store(found, Ordering::Release);
    }
    *loaded = true;
    Ok(())
}
