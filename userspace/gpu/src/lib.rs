//! Device memory for braid: messages and collectives on a CUDA GPU's memory, through a bounded pool of pinned buffers.
//! Where an RDMA NIC can reach that memory, large messages bypass the pool.
//!
//! This crate owns every call to the CUDA driver, which it loads at run time. It uses only the public APIs of `braid`
//! and `braid-collective`. Collectives run one small kernel of its own. It never synchronises the device while data moves,
//! and puts no copy on a caller's stream. Whatever reports that it is done has finished its copies, so any stream may use the memory at once.
//!
//! ```no_run
//! use braid::{Config, Group, Membership, Rank};
//! use braid_collective::{Communicator, DataType, ReduceOp};
//! use braid_gpu::{Gpu, Pump, collective};
//!
//! let group = Group::join(&Membership::from_env()?, &Config::from_env()?)?;
//! let gradients = Gpu::open(0)?.allocate(64 << 20)?;
//! collective::all_reduce(&mut Communicator::new(group.clone()), &gradients, DataType::F32, ReduceOp::Sum)?;
//!
//! let pump = Pump::start(group.clone())?;
//! let pipe = pump.pipe(group.connection(Rank(1 - group.rank().0))?.channel(0));
//! let request = if group.rank() == Rank(0) { pipe.send(7, gradients) } else { pipe.recv(7, gradients) };
//! assert_eq!(request.wait()?.len, 64 << 20);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod collective;
mod copy;
mod cuda;
mod device;
mod direct;
mod error;
mod gpu;
mod limits;
mod pipe;
mod pool;
mod queue;
mod region;
mod stream;
#[cfg(test)]
mod tests;

pub use cuda::launch::Launch;
pub use error::{Error, Result};
pub use gpu::Gpu;
pub use pipe::{Buffer, Done, Pipe, Pump, Request};
pub use region::DeviceRegion;
pub use stream::Stream;
