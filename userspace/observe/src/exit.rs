//! The last record of a process that exits without dropping its endpoint, as Python and C programs do.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, Once, Weak};

use braid_fork::lock;

use crate::recorder::Shared;

static OPEN: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

pub(crate) fn finish_at_exit(shared: &Arc<Shared>) {
    static REGISTERED: Once = Once::new();
    // SAFETY: `finish_all` takes nothing and does not unwind. If this code is in a library that is unloaded, the C
    // library calls it then, and not at exit.
    REGISTERED.call_once(|| _ = unsafe { nix::libc::atexit(finish_all) });
    let mut open = lock(&OPEN);
    open.retain(|shared| shared.strong_count() > 0);
    open.push(Arc::downgrade(shared));
}

extern "C" fn finish_all() {
    // In a forked child the lock may be held by a thread that is not there.
    if let Ok(open) = OPEN.try_lock() {
        // One that is stuck has used up the time that an exit may be kept waiting.
        open.iter().rev().filter_map(Weak::upgrade).all(|shared| shared.finish());
    }
}
