//! An endpoint's counters. It depends on nothing else of braid's, so any part can count.
//!
//! To add one, give it a line in the list below, and add to it where the thing happens. [`Stats`], the metrics, the JSON
//! of `braid top` and of flight records, and the reference page all follow from the list.

use serde::{Deserialize, Serialize};

/// One field of [`Stats`].
pub struct Counter {
    pub name: &'static str,
    pub help: &'static str,
    /// Its name in Prometheus, after `braid_`.
    pub metric: &'static str,
    /// The label that tells it from others of the same metric.
    pub via: Option<&'static str>,
    pub get: fn(&Stats) -> u64,
}

macro_rules! counters {
    ($(#[doc = $help:literal] $name:ident => $metric:literal $(via $via:literal)?,)+) => {
        /// Totals since the endpoint opened.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Stats {
            $(#[doc = $help] pub $name: u64,)+
        }

        impl std::ops::AddAssign for Stats {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)+
            }
        }

        pub const COUNTERS: &[Counter] = &[$(Counter {
            name: stringify!($name),
            help: $help.trim_ascii(),
            metric: $metric,
            via: [$(Some($via),)? None][0],
            get: |stats| stats.$name,
        },)+];
    };
}

counters! {
    /// Bytes of messages sent, repeats included.
    bytes_sent => "sent_bytes_total",
    /// Bytes of messages sent again: retransmissions, tail probes and redundant copies.
    bytes_retransmitted => "retransmitted_bytes_total",
    /// Packets sent, of every kind.
    packets_sent => "sent_packets_total",
    /// Packets that passed their checksum.
    packets_received => "received_packets_total",
    /// Datagrams that failed their checksum, or under encryption could not be opened.
    packets_corrupt => "corrupt_packets_total",
    /// Packets that passed their checksum and were dropped: malformed, duplicated, or of no live connection.
    packets_stray => "stray_packets_total",
    /// UDP payload sent by AF_XDP.
    xdp_bytes_sent => "link_sent_bytes_total" via "xdp",
    /// UDP payload sent through the kernel.
    kernel_bytes_sent => "link_sent_bytes_total" via "kernel",
    /// UDP payload received by AF_XDP.
    xdp_bytes_received => "link_received_bytes_total" via "xdp",
    /// UDP payload received through the kernel.
    kernel_bytes_received => "link_received_bytes_total" via "kernel",
    /// Packets' bytes sent by TCP.
    tcp_bytes_sent => "link_sent_bytes_total" via "tcp",
    /// Packets' bytes received by TCP.
    tcp_bytes_received => "link_received_bytes_total" via "tcp",
    /// Datagrams' bytes sent through shared memory.
    shm_bytes_sent => "link_sent_bytes_total" via "shm",
    /// Datagrams' bytes received through shared memory.
    shm_bytes_received => "link_received_bytes_total" via "shm",
    /// Bytes sent by RDMA.
    rdma_bytes_sent => "link_sent_bytes_total" via "rdma",
    /// Bytes received by RDMA.
    rdma_bytes_received => "link_received_bytes_total" via "rdma",
    /// Bytes that the NIC wrote to a receive, or to the buffer from which a receive is combined.
    rdma_bytes_placed => "rdma_placed_bytes_total",
    /// Times that host memory had to be registered with the NIC, since the cache lacked it.
    rdma_registrations => "rdma_registrations_total",
    /// Packets that the XDP program steered to the AF_XDP socket.
    xdp_redirected => "xdp_redirected_packets_total",
    /// braid's packets that the XDP program left to the kernel, because they landed on another queue.
    xdp_other_queue => "xdp_other_queue_packets_total",
    /// Other traffic, which the XDP program passed on braid's queues; 0 on a queue from the agent.
    xdp_passed => "xdp_passed_packets_total",
}
