//! What `cargo xtask` shares with the end-to-end tests and the harness: the lab, child processes and cargo builds.
//!
//! This crate depends on no system library and on none of the transport, so that it builds on a fresh machine and can then
//! install what the others need.

pub mod bench_flags;
pub mod cargo;
pub mod guest;
pub mod lab;
pub mod process;
