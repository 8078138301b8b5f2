//! Leaves the CPU to the job, as the background class leaves it the network.
#![allow(unsafe_code)]

use std::{fs, io, process};

/// About a tenth of a contested core. `SCHED_IDLE` would leave too little to finish a copy beside a busy job.
const NICE: libc::c_int = 10;

/// Applies to every thread of this process, and to those that they start.
pub fn lower() {
    if let Err(cause) = lower_every_thread() {
        tracing::warn!("cannot lower this process's priority ({cause}), so it will compete with jobs for the CPU");
    }
}

/// Linux keeps a priority for each thread.
fn lower_every_thread() -> io::Result<()> {
    lower_thread(0)?;
    // The ids in another PID namespace's /proc would name strangers here.
    if fs::read_link("/proc/self")?.to_str() != Some(&process::id().to_string()) {
        return Err(io::Error::other("/proc belongs to another PID namespace"));
    }
    for thread in fs::read_dir("/proc/self/task")? {
        let id = thread?.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
        match lower_thread(id) {
            Err(ended) if ended.raw_os_error() == Some(libc::ESRCH) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

/// 0 is the calling thread. A batch thread does not preempt others when it wakes.
fn lower_thread(id: libc::pid_t) -> io::Result<()> {
    let who = id as libc::id_t;
    // SAFETY: `sched_param` is plain data, for which zeros are valid. The calls read it, and touch no other memory.
    let failed = unsafe {
        let parameters: libc::sched_param = std::mem::zeroed();
        (libc::getpriority(libc::PRIO_PROCESS, who) < NICE && libc::setpriority(libc::PRIO_PROCESS, who, NICE) < 0)
            || (libc::sched_getscheduler(id) == libc::SCHED_OTHER
                && libc::sched_setscheduler(id, libc::SCHED_BATCH, &parameters) < 0)
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
