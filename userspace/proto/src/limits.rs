//! Sizes that both ends rely on, and the limits that bound memory.

/// Messages up to this size may go before their receive is posted. Larger ones need credit beyond the hello's.
pub const EAGER_MAX: u64 = 64 * 1024;

/// What an eager message costs in credit beyond its bytes, so that empty messages are bounded too.
pub const EAGER_OVERHEAD: u64 = 256;

/// The largest message: NCCL's own ceiling for one transfer.
pub const MESSAGE_MAX: u64 = 1 << 40;

/// Packets are cut at multiples of this, which is the line that NCCL's LL128 protocol reads as one.
pub const CUT: u64 = 128;

/// Distinct (channel, tag) pairs on a connection, each way. Each keeps a counter until its channel is closed.
/// The same limit holds for closed channels, each of which is remembered.
pub const STREAMS_MAX: usize = 1 << 20;

/// Connections of one endpoint, ended ones included.
pub const CONNECTIONS_MAX: usize = 1 << 16;

/// Source ports that one lane sprays over.
pub const PATHS_MAX: usize = 256;

/// The datagram that every path must carry; QUIC relies on the same size.
pub const DATAGRAM_MIN: usize = 1200;

/// Bytes of text that a closing endpoint may give as its cause.
pub const CAUSE_MAX: usize = 400;

/// NICs of one endpoint.
pub const RAILS_MAX: usize = 8;

/// Shards of one endpoint: the most queues that a cloud NIC has.
pub const SHARDS_MAX: usize = 32;

/// Sockets by which a connection sends chunks. So many miss one of four spines 4 times in 1,000.
pub const SOCKETS_MAX: usize = 24;

/// A shorter message always goes in datagrams, which cost it less than TCP's way through the kernel.
pub const BULK_MIN: u64 = 16 * 1024;

/// The payload of a chunk on a socket. It is checked and reduced while it is still in a core's own cache.
pub const CHUNK_MAX: u64 = 256 * 1024;

/// The protocol version that this build speaks.
pub const VERSION: u8 = 4;

/// What an idle sender may send before it hears from the receiver: a few packets, so that a small message does not wait.
pub(crate) const UNSCHEDULED: u64 = 16 * 1024;
