//! End-to-end tests of the `braid` command.

mod absence;
mod bad_networks;
mod classes;
mod coexistence;
mod failures;
mod idleness;
mod links;
mod noisy_hosts;
mod policies;
mod shards;
mod small_buffers;
mod tcp;

const OPS: [&str; 5] = ["pingpong", "stream", "incast", "allreduce", "alltoall"];
const MIB: u64 = 1 << 20;
