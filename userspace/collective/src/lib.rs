//! Collective operations, and tagged messages between ranks, over a [`braid::Group`].
//!
//! This crate owns who sends what to whom (`schedule`, pure data), which schedule to use (`model`, fed by `survey`), the
//! order of calls and the loop that carries each out (`run`) and the arithmetic (`reduce`). It uses only `braid`'s public API, and
//! knows nothing of packets or links.
//!
//! ```no_run
//! use braid::{Config, Group, Membership};
//! use braid_collective::{Communicator, DataType, ReduceOp};
//!
//! let mut communicator = Communicator::new(Group::join(&Membership::from_env()?, &Config::from_env()?)?);
//! let mut gradients = [1.0f32; 1024];
//! communicator.all_reduce_in_place(bytemuck::cast_slice_mut(&mut gradients), DataType::F32, ReduceOp::Sum)?;
//! assert_eq!(gradients[0], communicator.group().world() as f32);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![allow(clippy::result_large_err, reason = "a failure hands back the regions that a success would")]

pub mod accelerator;
mod algorithm;
mod call;
mod communicator;
mod element;
mod error;
mod members;
mod messenger;
mod model;
mod operation;
mod planner;
mod reduce;
mod run;
mod schedule;
mod signature;
mod survey;
mod tuning;
mod work;

pub use algorithm::Algorithm;
pub use communicator::Communicator;
pub use element::{DataType, Factor, ReduceOp, TypeName};
pub use error::{Error, Failure};
pub use members::AbortHandle;
pub use messenger::{Delivery, Messenger, Request};
pub use operation::{Collective, Operation};
pub use work::{Progress, Work};
