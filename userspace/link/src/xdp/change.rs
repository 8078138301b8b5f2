//! Attaching or detaching the program on a thread of its own. The kernel takes some 15 ms over either, and packets flow
//! meanwhile.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use super::Program;
use crate::LinkError;
use crate::error::During;

/// How long a link that closes waits for its change, so that it leaves no program behind.
const PATIENCE: Duration = Duration::from_secs(1);

/// With the program, if it was attached.
type Outcome = Result<Option<Program>, LinkError>;

/// The lock only lets a link be shared.
pub(super) struct Change(Mutex<Receiver<Outcome>>);

impl Change {
    /// The thread has the caller's privileges and network namespace. It first undoes what `earlier` attached.
    pub fn start(earlier: Option<Self>, make: impl FnOnce() -> Outcome + Send + 'static) -> Result<Self, LinkError> {
        let (sender, receiver) = mpsc::channel();
        let run = move || {
            drop(earlier);
            let _ = sender.send(make());
        };
        thread::Builder::new().name("braid-xdp".into()).spawn(run).during("start a thread")?;
        Ok(Self(receiver.into()))
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.0.lock().ok()?.try_recv().ok()
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        let _ = self.0.get_mut().map(|receiver| receiver.recv_timeout(PATIENCE));
    }
}
