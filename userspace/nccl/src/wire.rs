//! One end of a comm's channel: bare, or under the pipeline that copies to and from a GPU.

use std::time::{Duration, Instant};

use braid::{Channel, Endpoint, LinkKind, Transfer};
pub use braid_gpu::Buffer;
use braid_gpu::{DeviceRegion, Pipe};

use crate::abi::Status;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::lines;

#[derive(Clone)]
enum Carrier {
    Bare(Channel),
    Staged(Pipe, Channel, Instant),
}

#[derive(Clone)]
pub struct Wire {
    pub engine: Engine,
    carrier: Carrier,
}

const ONLY_HOST: &str = "a process that registers device memory has only staged comms";

impl Wire {
    /// Both ends must agree on `staged`.
    pub fn new(engine: Engine, channel: Channel, staged: bool) -> Self {
        Self {
            engine,
            carrier: if staged {
                Carrier::Staged(Pipe::new(channel.clone()), channel, Instant::now())
            } else {
                Carrier::Bare(channel)
            },
        }
    }

    /// Device memory must not be used before the NIC moves it, unless that has not begun within `limit`.
    pub fn is_ready(&self, limit: Duration) -> bool {
        let Carrier::Staged(_, channel, made) = &self.carrier else { return true };
        if braid::direct::is_placing(channel) || !self.engine.with(Endpoint::link).is_ok_and(|it| it == LinkKind::Rdma)
        {
            return true;
        }
        let is_overdue = made.elapsed() >= limit;
        if is_overdue {
            tracing::warn!(
                "RDMA does not reach a peer, so device memory is copied, which can stall; set BRAID_NCCL_CUDA=0"
            );
        }
        is_overdue
    }

    /// Lets the NIC reach `region`.
    pub fn register(&self, region: &DeviceRegion) -> Result<()> {
        let has_nic = self.engine.with(Endpoint::link)? == LinkKind::Rdma;
        match &self.carrier {
            Carrier::Staged(pipe, ..) if has_nic && !region.is_empty() && !pipe.register(region) => {
                Err(Error::new(Status::SystemError, "the NIC cannot reach a buffer on the GPU; set BRAID_NCCL_CUDA=0"))
            }
            _ => Ok(()),
        }
    }

    pub fn send(&self, tag: u32, buffer: Buffer) -> Message {
        match (&self.carrier, buffer) {
            (Carrier::Bare(channel), Buffer::Host(region)) => Message::Bare(channel.send(tag, region)),
            (Carrier::Bare(_), _) => unreachable!("{ONLY_HOST}"),
            (Carrier::Staged(pipe, ..), buffer) => Message::Staged(pipe.send(tag, buffer)),
        }
    }

    /// A buffer `may_be_watched` by the GPU while it is being filled.
    pub fn recv(&self, tag: u32, buffer: Buffer, may_be_watched: bool) -> Message {
        match (&self.carrier, buffer) {
            (Carrier::Bare(channel), Buffer::Host(region)) if !may_be_watched => {
                Message::Bare(channel.recv(tag, region))
            }
            (Carrier::Staged(pipe, ..), buffer) if !may_be_watched => Message::Staged(pipe.recv(tag, buffer)),
            (Carrier::Bare(channel), Buffer::Host(region)) => {
                Message::Bare(channel.recv_with(tag, region, lines::place))
            }
            (Carrier::Bare(_), _) => unreachable!("{ONLY_HOST}"),
            (Carrier::Staged(pipe, ..), buffer) => Message::Staged(pipe.recv_watched(tag, buffer, lines::place)),
        }
    }

    pub fn poll(&self) -> Result<()> {
        self.engine.with(Endpoint::poll)
    }

    /// Returns once no buffer will be touched again. The other end's errors repeat `cause`.
    pub fn close(&self, cause: &str) {
        match &self.carrier {
            Carrier::Bare(channel) => channel.close(cause),
            Carrier::Staged(pipe, ..) => pipe.close(cause),
        }
    }
}

/// A send or a receive in progress.
pub enum Message {
    Bare(Transfer),
    Staged(braid_gpu::Request),
}

impl Message {
    /// Whether it is done, after starting whatever copies can start.
    pub fn test(&self) -> bool {
        match self {
            Self::Bare(transfer) => transfer.is_done(),
            Self::Staged(request) => request.is_done() || request.test(),
        }
    }

    /// The length of one that is done.
    pub fn finish(self) -> Result<usize> {
        Ok(match self {
            Self::Bare(transfer) => transfer.wait().map_err(braid::Error::from)?.len,
            Self::Staged(request) => request.wait()?.len,
        })
    }
}
