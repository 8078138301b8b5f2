//! A clean end for a simulation that outgrows the memory that there is.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use std::io;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Holds this process to the available memory, and returns how much that is. From now on an allocation that fails ends
/// it with an error that gives the limit and `fix`. Otherwise it would abort, or Linux would kill it or a neighbour.
pub fn limit_simulation(fix: &str) -> Result<u64> {
    let available = braid_process::available_memory();
    let mib = available >> 20;
    EXHAUSTED
        .get_or_init(|| format!("error: the simulation needs more than the {mib} MiB of memory available; {fix}\n"));
    let (_, most) = getrlimit(Resource::RLIMIT_DATA)?;
    setrlimit(Resource::RLIMIT_DATA, available, most).context("cannot limit the simulation's memory")?;
    Ok(available)
}

/// Made beforehand, since nothing can be allocated by the time that it is needed.
static EXHAUSTED: OnceLock<String> = OnceLock::new();

/// The system's allocator. Stable Rust has no other hook for its failures.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn checked(block: *mut u8) -> *mut u8 {
    if block.is_null()
        && let Some(message) = EXHAUSTED.get()
    {
        let _ = nix::unistd::write(io::stderr(), message.as_bytes());
        signal_hook::low_level::exit(1);
    }
    block
}

// SAFETY: each call goes to `System` unchanged, and its result comes back unchanged. Nothing here allocates or unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is `System`'s.
        checked(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is `System`'s.
        checked(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract is `System`'s, from which `block` came.
        checked(unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is `System`'s, from which `block` came.
        unsafe { System.dealloc(block, layout) }
    }
}
