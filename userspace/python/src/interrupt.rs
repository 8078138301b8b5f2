//! Ends a wait on Ctrl-C.
//!
//! Python runs signal handlers only on its main thread, and only between bytecodes. A wait on that thread runs them
//! itself. But DDP's main thread waits inside torch for a future that another thread completes, so a wait on any other
//! thread looks at a count of SIGINTs.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::time::Duration;
use std::{mem, ptr, thread};

use pyo3::prelude::*;

static SIGINTS: AtomicU32 = AtomicU32::new(0);
/// Those that came before the newest call, which the program has evidently survived.
static EARLIER_SIGINTS: AtomicU32 = AtomicU32::new(0);
/// The address of Python's own C handler; 0 until `on_sigint` is put in front of it.
static PYTHON_HANDLER: AtomicUsize = AtomicUsize::new(0);

thread_local! {

    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

extern "C" fn on_sigint(signal: libc::c_int) {
    SIGINTS.fetch_add(1, Ordering::Relaxed);
    // SAFETY: a handler of this type was stored before this one was installed.
    let python = unsafe { mem::transmute::<usize, extern "C" fn(libc::c_int)>(PYTHON_HANDLER.load(Ordering::Acquire)) };
    python(signal);
}

/// Call it only while SIGINT raises `KeyboardInterrupt`. A handler that the program installs later replaces the watch.
#[pyfunction]
pub fn watch_for_ctrl_c() {
    // SAFETY: zeros are a valid `sigaction`, and a null action only reads the present one.
    let mut action = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGINT, ptr::null(), &mut action);
        action
    };
    let present = action.sa_sigaction;
    let is_function = ![libc::SIG_DFL, libc::SIG_IGN].contains(&present) && action.sa_flags & libc::SA_SIGINFO == 0;
    // Any other than the first handler is this one, or may call it.
    if is_function && [0, present].contains(&PYTHON_HANDLER.load(Ordering::Acquire)) {
        PYTHON_HANDLER.store(present, Ordering::Release);
        action.sa_sigaction = on_sigint as extern "C" fn(libc::c_int) as usize;
        // SAFETY: `on_sigint` touches only atomics before it calls the handler that it replaces.
        unsafe { libc::sigaction(libc::SIGINT, &action, ptr::null_mut()) };
    }
}

/// The hook that a waiting collective polls.
pub fn is_interrupted() -> bool {
    // SAFETY: neither call has arguments or can fail.
    let is_main_thread = unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) };
    if !is_main_thread {
        return SIGINTS.load(Ordering::Relaxed) != EARLIER_SIGINTS.load(Ordering::Relaxed);
    }
    let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) else { return false };
    RAISED.set(Some(raised));
    true
}

pub fn forget_earlier() {
    EARLIER_SIGINTS.store(SIGINTS.load(Ordering::Relaxed), Ordering::Relaxed);
}

/// Calls `list` on a new thread, since on the main one a signal handler could run inside a collective.
pub fn call_without_handlers(list: &Py<PyAny>) -> Vec<String> {
    let call = || Python::try_attach(|py| list.call0(py).ok()?.extract(py).ok())?;
    let names = thread::scope(|scope| thread::Builder::new().spawn_scoped(scope, call).ok()?.join().ok()?);
    names.unwrap_or_default()
}

/// Runs `wait` without the GIL. What a signal handler raised meanwhile takes the place of its outcome.
pub fn released<T: Send>(py: Python<'_>, wait: impl FnOnce() -> PyResult<T> + Send) -> PyResult<T> {
    forget_earlier();
    let outcome = py.detach(wait);
    RAISED.take().map_or(outcome, Err)
}

pub fn seconds(timeout: Option<f64>) -> Option<Duration> {
    Duration::try_from_secs_f64(timeout?).ok()
}
