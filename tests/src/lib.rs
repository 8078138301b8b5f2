//! The harness of the end-to-end tests, which run the real `braid` command in the lab, as a user would.
//!
//! It calls no braid crate: it shows a test only exit statuses, output, and what the kernel reports. Tests check
//! results and never speed, so every time limit here is far above what a working run needs.

mod job;
mod ranks;
mod testbed;

use std::time::{Duration, Instant};

pub use job::Job;
pub use ranks::{Rank, Ranks, Row};
pub use testbed::Testbed;

/// The longest that a test waits for anything.
pub const PATIENCE: Duration = Duration::from_secs(45);

/// Waits until `is_so`, or fails the test.
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_so() {
        assert!(Instant::now() < deadline, "waited {PATIENCE:?} in vain until {what}");
        std::thread::sleep(xtask::process::POLL_INTERVAL);
    }
}

/// Makes two tests, `NAME::xdp` and `NAME::udp`, of each `fn NAME(link: &str)`.
#[macro_export]
macro_rules! on_both_links {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
#[ignore = "needs root"]
            fn xdp() {
                super::$name("xdp")
            }

            #[test]
#[ignore = "needs root"]
            fn udp() {
                super::$name("udp")
            }
        }
    )+};
}

/// Like [`on_both_links`], and `NAME::tcp` too.
#[macro_export]
macro_rules! on_every_link {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            $crate::on_every_link!(@ $name: xdp udp tcp);
        }
    )+};
    (@ $name:ident: $($link:ident)+) => {$(
        #[test]
#[ignore = "needs root"]
        fn $link() {
            super::$name(stringify!($link))
        }
    )+};
}
