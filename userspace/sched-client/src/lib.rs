//! An endpoint's side of `braid sched serve`, and the messages between them.
//!
//! An endpoint that names a scheduler has one more thread, the [`Client`]'s. It measures the traffic, traces the routes,
//! reports both and applies the orders that come back, all through [`Scheduled`]. No transfer ever waits for it.

mod client;
mod iteration;
pub mod message;
mod orders;
mod probing;
mod routes;
mod shares;
mod tuning;

use std::time::Duration;

use braid_config::Keyring;
use braid_control::Error;
use braid_link::Tracer;
use braid_proto::{Address, Class, Traffic};

pub use self::client::Client;

/// The endpoint that a scheduler measures and steers.
pub trait Scheduled: Send + Sync {
    fn address(&self) -> Address;
    fn traffic(&self) -> Traffic;
    fn tracer(&self) -> Option<&Tracer>;

    /// Sets the class of every connection, present and future. In a job that `is_ranked`, the normal class gives way too.
    fn set_class(&self, class: Class, is_ranked: bool);

    /// Sprays to `peer` only from these source ports, while any of them is healthy; with `None`, from all. False if there
    /// is no connection to it yet.
    fn restrict_paths(&self, peer: &Address, ports: Option<&[u16]>) -> bool;
}

/// What is wrong and how to fix it, for a client that had `keyring`. It reads on from "the scheduler at ADDRESS".
pub fn explain(error: &Error, keyring: &Keyring) -> String {
    match error {
        Error::Closed(_) => {
            format!("{error}; check that `braid sched serve` runs there, and that the firewall passes TCP")
        }
        Error::Foreign => "is not `braid sched serve`; check the address".into(),
        Error::Version { .. } => error.to_string(),
        Error::WrongKey | Error::KeyRequired => format!("{error}; {}", keyring.advice("the scheduler")),
        Error::Unkeyed => format!("{error}; start it without BRAID_OPEN, or set that here too"),
    }
}

/// How often an endpoint reports. Each report is answered, so this is also the heartbeat of both ends.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// After this long without an answer, an endpoint calls again from a new port, which may take another route.
const REDIAL_AFTER: Duration = Duration::from_secs(4);
/// After this long it goes back to its own class and all its paths. A scheduler can restart sooner, unnoticed.
const ORDERS_LAST: Duration = Duration::from_secs(10);
/// After this long without a report, the scheduler forgets an endpoint: by then that has given up its orders.
pub const FORGET_AFTER: Duration = Duration::from_secs(15);
