//! The protocol on a virtual clock: real transports and payloads, joined by a seeded network that misbehaves.

mod bulk;
mod carrier;
mod channels;
mod closing;
mod delivery;
mod failure;
mod forged;
mod handshake;
mod host;
mod latency;
mod matching;
mod net;
mod reopening;
mod routes;
mod shards;
mod sharing;
mod sockets;
