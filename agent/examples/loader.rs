//! A pod's first program. A ConfigMap holds a mebibyte, which the agent exceeds, and an image need
//! not have even a shell. So this joins the agent's pieces, and becomes it.
//!
//! Arguments: the file to write, then its pieces.

// The standard library's start-up and panics would take it over that mebibyte too.
#![no_main]

use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};

#[unsafe(no_mangle)]
unsafe extern "C" fn main(count: c_int, arguments: *const *const c_char) -> c_int {
    // SAFETY: the C runtime passes `count` strings, and every other pointer is null or a literal.
    unsafe {
        let [_, agent, pieces @ ..] = std::slice::from_raw_parts(arguments, count as usize) else { return 2 };
        let whole = libc::open(*agent, libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL, 0o755);
        // A descriptor that failed to open makes the copy fail.
        let append = |piece: &*const c_char| {
            let from = libc::open(*piece, libc::O_RDONLY | libc::O_CLOEXEC);
            let mut sent = std::iter::repeat_with(|| libc::sendfile(whole, from, null_mut(), 1 << 20));
            sent.find(|&bytes| bytes <= 0) == Some(0)
        };
        if pieces.iter().all(append) && libc::close(whole) == 0 {
            libc::execv(*agent, [*agent, c"init".as_ptr(), null()].as_ptr());
        }
        libc::perror(c"cannot start the agent".as_ptr());
        1
    }
}
