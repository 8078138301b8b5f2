//! A send or a receive in progress.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::completion::{Completion, Slot, TransferError};

use crate::engine::Driver;

/// How often transfers of other endpoints are looked at, while [`wait_any`] waits on the first one's.
const OTHER_ENDPOINTS_INTERVAL: Duration = Duration::from_micros(200);

/// A send or a receive that the engine has, along with its region.
///
/// If it is dropped, the operation runs on and the engine frees the region afterwards.
#[must_use = "only waiting tells whether the transfer succeeded"]
pub struct Transfer {
    slot: Arc<Slot>,
    driver: Arc<Driver>,
}

impl Transfer {
    pub(crate) fn new(slot: Arc<Slot>, driver: Arc<Driver>) -> Self {
        Self { slot, driver }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.slot.is_done()
    }

    /// Waits at most `timeout`, and returns [`is_done`](Self::is_done).
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.driver.wait(&|| self.is_done(), Instant::now().checked_add(timeout))
    }

    /// Waits for the end and gives the region back.
    ///
    /// A dead peer ends the wait within the peer time-out. A live one is waited for however long it takes to post its
    /// side. The calling thread runs the engine meanwhile: it spins briefly, then sleeps.
    #[allow(clippy::result_large_err, reason = "a failure hands back the region that a success would")]
    pub fn wait(self) -> Result<Completion, TransferError> {
        self.driver.wait(&|| self.is_done(), None);
        let outcome = self.slot.take();
        self.driver.spare_slots.keep(self.slot);
        outcome.expect("a slot is filled before it is marked done, and emptied only here")
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("done", &self.is_done()).finish()
    }
}

/// Waits until one of `transfers` is done, and returns the first such index; `None` if there are none.
pub fn wait_any(transfers: &[&Transfer]) -> Option<usize> {
    let driver = &transfers.first()?.driver;
    let finished = || transfers.iter().position(|transfer| transfer.is_done());
    let one_endpoint = transfers.iter().all(|transfer| Arc::ptr_eq(&transfer.driver, driver));
    while !driver.wait(&|| finished().is_some(), (!one_endpoint).then(|| Instant::now() + OTHER_ENDPOINTS_INTERVAL)) {}
    finished()
}
