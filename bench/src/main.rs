//! The peers that braid is measured against, with the flags and the output of `braid bench`.
//!
//! A peer never uses braid's protocol or engine, so no change to them can move a baseline. `protocol` is no peer, but a
//! limit like `memcpy`.

mod memcpy;
mod protocol;
mod raw_xdp;

use std::process::ExitCode;

use braid_tcp_peer::{self as tcp, options};
use clap::Parser;

/// Runs braid's benchmarks over other transports.
#[derive(Parser)]
#[command(version)]
enum Peer {
    /// One copy in memory for each message, on rank 0, and no network: stream only
    Memcpy(options::Options),
    /// braid's protocol on one core, with no I/O
    Protocol(protocol::Args),
    /// Kernel TCP
    Tcp(tcp::Args),
    /// AF_XDP with no protocol, between two ranks: pingpong and stream only
    RawXdp(raw_xdp::Args),
}

fn main() -> ExitCode {
    let result = match Peer::parse() {
        Peer::Memcpy(options) => memcpy::run(&options),
        Peer::Protocol(args) => protocol::run(&args),
        Peer::Tcp(args) => tcp::run(&args),
        Peer::RawXdp(args) => raw_xdp::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
