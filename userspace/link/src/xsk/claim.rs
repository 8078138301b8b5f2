//! Finding a free queue.
//!
//! The kernel decides who has one: it binds one socket to each. But it frees a closed socket's queue some time later,
//! and does not say whether a busy queue is about to be free. So a queue's holder also keeps a *claim*, an abstract Unix
//! socket that goes the moment it does. Claims decide only how long to wait.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use braid_ebpf_maps::LAYOUT;

use super::Handle;
use crate::interface::Device;
use braid_fork::Descriptor;

/// Short beside the RCU grace period that is being waited for.
const PAUSE: Duration = Duration::from_millis(5);
/// For what is known to be going. That takes tens of milliseconds on an idle host.
const WHILE_CHANGING: Duration = Duration::from_secs(3);
/// For what looks alive, in case its process was just killed. `auto` has UDP to turn to, so it waits less.
const WHEN_REQUIRED: Duration = Duration::from_secs(1);
const WHEN_OPTIONAL: Duration = Duration::from_millis(250);

/// How long to keep trying. It counts only its pauses, so a loaded host gets as many tries as an idle one.
#[derive(Clone, Copy)]
pub(crate) struct Retries {
    limit: Duration,
    waited: Duration,
}

impl Retries {
    pub(crate) fn new(required: bool) -> Self {
        Self { limit: if required { WHEN_REQUIRED } else { WHEN_OPTIONAL }, waited: Duration::ZERO }
    }

    /// Sleeps a little, or returns false if it is time to give up.
    pub(super) fn pause(&mut self, changing: bool) -> bool {
        self.waited += PAUSE;
        let goes_on = self.waited <= if changing { WHILE_CHANGING } else { self.limit };
        if goes_on {
            std::thread::sleep(PAUSE);
        }
        goes_on
    }

    /// Repeats `attempt` until it has a queue, or fails with `EBUSY`.
    pub(crate) fn until<T>(
        mut self,
        device: &Device,
        mut attempt: impl FnMut() -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        loop {
            if let Some(found) = attempt()? {
                return Ok(found);
            }
            if !self.pause(!all_claimed(device)) {
                return Err(io::Error::from_raw_os_error(libc::EBUSY));
            }
        }
    }
}

pub(crate) struct Claim {
    pub(crate) queue: u32,
    /// `None` if something else has the name.
    pub(crate) marker: Option<Descriptor>,
}

impl Claim {
    /// Binds the socket to the first queue that has none.
    pub(crate) fn first_free(handle: &Handle, device: &Device) -> io::Result<Option<Self>> {
        for queue in device.given_queues() {
            match handle.bind(device.index, queue) {
                Err(error) if error.raw_os_error() == Some(libc::EBUSY) => continue,
                result => result?,
            }
            let marker = Descriptor::new(|| UnixDatagram::bind_addr(&name(device.index, queue)?).map(Into::into));
            return Ok(Some(Self { queue, marker: marker.ok() }));
        }
        Ok(None)
    }
}

pub(crate) fn is_claimed(ifindex: u32, queue: u32) -> bool {
    UnixDatagram::unbound().and_then(|probe| probe.connect_addr(&name(ifindex, queue)?)).is_ok()
}

pub(crate) fn all_claimed(device: &Device) -> bool {
    device.given_queues().all(|queue| is_claimed(device.index, queue))
}

/// Abstract names belong to a network namespace, as interfaces do.
fn name(ifindex: u32, queue: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("braid/v{LAYOUT}/interface/{ifindex}/queue/{queue}"))
}
