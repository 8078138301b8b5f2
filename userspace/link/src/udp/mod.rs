//! Datagrams through the kernel, with no privileges: the whole UDP link, and the XDP link's second way.

mod calls;
mod listener;
mod paths;
mod receiver;
mod sender;

mod trace;

pub(crate) use crate::socket::address;
pub(crate) use listener::Listener;
pub use listener::Selector;
pub(crate) use paths::Paths;
pub(crate) use receiver::Receiver;
pub(crate) use sender::{Sender, Target};
pub use trace::{Echo, Probe, Tracer, label_flow};
