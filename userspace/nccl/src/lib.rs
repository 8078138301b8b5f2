//! `libnccl-net-braid.so`: braid as a network plugin for NCCL and RCCL, in ABI versions 8 to 12.
//!
//! A process has an endpoint for each device, and each of NCCL's one-way *comms* is a channel on the one connection to its peer. This
//! crate owns NCCL's calling conventions, and uses only the public API of the crates below it.
//!
//! Calls come in through `exports` (what differs between versions) and `calls` (what does not). `meeting` turns a
//! listener and a connector into the two ends of a `wire`, and `comm` keeps the requests on one.

mod abi;
mod calls;
mod comm;
mod device;
mod engine;
mod error;
mod exports;
mod handle;
mod lines;
mod listener;
mod log;
mod meeting;
mod memory;
mod process;
mod settings;
mod wire;
