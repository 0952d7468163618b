//! libgit2's process-wide settings. It doesn't synchronise them, so every use of libgit2 holds
//! the guard from [`enter`], and a change waits until none does.

use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

const CONNECT_TIMEOUT_MS: c_int = 15_000;
const SILENCE_TIMEOUT_MS: c_int = 60_000;

static SETTINGS: LazyLock<RwLock<()>> = LazyLock::new(|| {
    // SAFETY: nobody is inside libgit2 before this lock exists.
    let set = unsafe {
        // Objects are hashed when they arrive. Like git, we don't hash them again at each read.
        git2::opts::strict_hash_verification(false);
        git2::opts::set_server_connect_timeout_in_milliseconds(CONNECT_TIMEOUT_MS)
            .and(git2::opts::set_server_timeout_in_milliseconds(SILENCE_TIMEOUT_MS))
    };
    set.expect("libgit2 refuses only negative time-outs");
    RwLock::new(())
});

static TRUSTED: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

pub fn enter() -> RwLockReadGuard<'static, ()> {
    SETTINGS.read()
}

/// Adds a CA to those that every later fetch of this process trusts.
pub fn trust(ca: &Path) -> Result<()> {
    let context = || format!("can't use {} as `ca`; it must hold PEM certificates", ca.display());
    let certificates = std::fs::read(ca).with_context(context)?;
    // Otherwise each poll of the lab would wait for every other fetch to end.
    if TRUSTED.lock().contains(&certificates) {
        return Ok(());
    }
    let _alone = SETTINGS.write();
    // SAFETY: the write lock keeps everyone else out of libgit2.
    unsafe { git2::opts::set_ssl_cert_file(ca) }.with_context(context)?;
    TRUSTED.lock().push(certificates);
    Ok(())
}

/// Like [`enter`], but alone, and with another folder as the home in which libgit2 looks for
/// `.ssh/known_hosts`. A check in a callback can't replace that: libgit2 also picks the type of
/// host key to ask for from this file, and tells a callback no port.
pub struct OtherHome {
    _alone: RwLockWriteGuard<'static, ()>,
}

/// git2 has no wrapper for this option. The numbers are part of libgit2's ABI.
const GIT_OPT_SET_HOMEDIR: c_int = 38;

unsafe extern "C" {
    fn git_libgit2_opts(option: c_int, ...) -> c_int;
}

impl OtherHome {
    pub fn enter(home: &Path) -> Result<Self> {
        let path = CString::new(home.as_os_str().as_bytes())?;
        let guard = Self { _alone: SETTINGS.write() };
        // SAFETY: the option takes one C string and copies it, and we hold the write lock.
        let status = unsafe { git_libgit2_opts(GIT_OPT_SET_HOMEDIR, path.as_ptr()) };
        ensure!(status == 0, "libgit2 refuses {} as its home", home.display());
        Ok(guard)
    }
}

impl Drop for OtherHome {
    fn drop(&mut self) {
        // SAFETY: null restores the default, and the write lock is released only after this.
        unsafe { git_libgit2_opts(GIT_OPT_SET_HOMEDIR, std::ptr::null::<c_char>()) };
    }
}
