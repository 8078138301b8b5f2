//! A batch in progress, as its initiator's program sees it and as an agent moves it.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use braid::{Channel, Transfer};
use braid_fork::lock;
use braid_gpu::{Buffer, Pipe, Request};

use crate::Result;
use crate::memory::View;
use crate::wire::DATA;

type Hook = Box<dyn FnOnce(&Result<()>) + Send>;

/// Reads or writes that go on with no further call. If this is dropped, they run on.
#[derive(Clone, Default)]
#[must_use = "only waiting tells whether the batch succeeded"]
pub struct Batch(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    outcome: Option<Result<()>>,
    hooks: Vec<Hook>,
}

impl Batch {
    /// `None` if it has not ended by then. It goes on either way.
    pub fn wait_for(&self, timeout: Duration) -> Option<Result<()>> {
        let waited = self.0.1.wait_timeout_while(lock(&self.0.0), timeout, |state| state.outcome.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.outcome.clone()
    }

    /// Once a write has succeeded, its bytes are in the peer's memory. A dead peer ends the wait within the peer time-out.
    pub fn wait(&self) -> Result<()> {
        self.wait_for(Duration::MAX).expect("it has ended")
    }

    /// Calls `hook` when it has ended, or now. That may be on the agent's thread, so it must not block.
    pub fn on_done(&self, hook: impl FnOnce(&Result<()>) + Send + 'static) {
        let mut state = lock(&self.0.0);
        let Some(outcome) = state.outcome.clone() else { return state.hooks.push(Box::new(hook)) };
        drop(state);
        hook(&outcome);
    }

    pub(crate) fn finish(&self, outcome: Result<()>) {
        let hooks =
            std::mem::replace(&mut *lock(&self.0.0), State { outcome: Some(outcome.clone()), hooks: Vec::new() }).hooks;
        self.0.1.notify_all();
        hooks.into_iter().for_each(|hook| hook(&outcome));
    }
}

/// The channel that one batch at a time has, and for device memory a pipe on the next.
#[derive(Clone)]
pub(crate) struct Lane {
    pub number: u32,
    pub channel: Channel,
    pub pipe: Option<Pipe>,
}

impl Lane {
    pub fn close(&self, cause: &str) {
        self.channel.close(cause);
        self.pipe.iter().for_each(|pipe| pipe.close(cause));
    }
}

enum Message {
    Bare(Transfer),
    Piped(Request),
}

/// Messages that end in about the order in which they were posted.
#[derive(Default)]
pub(crate) struct Messages(VecDeque<Message>);

impl Messages {
    pub fn push(&mut self, transfer: Transfer) {
        self.0.push_back(Message::Bare(transfer));
    }

    pub fn post(&mut self, lane: &Lane, sends: bool, view: &View) {
        self.0.push_back(match (view.lend(), &lane.pipe) {
            (buffer, Some(pipe)) => {
                Message::Piped(if sends { pipe.send(DATA, buffer) } else { pipe.recv(DATA, buffer) })
            }
            (Buffer::Host(region), _) if sends => Message::Bare(lane.channel.send(DATA, region)),
            (Buffer::Host(region), _) => Message::Bare(lane.channel.recv(DATA, region)),
            (Buffer::Device(_), _) => unreachable!("a lane for device memory has a pipe"),
        });
    }

    pub fn has_news(&self) -> bool {
        self.0.front().is_none_or(|oldest| matches!(oldest, Message::Bare(transfer) if transfer.is_done()))
    }

    /// Whether all have ended. It does not wait.
    pub fn reap(&mut self) -> Result<bool> {
        let is_done = |message: &mut Message| match message {
            Message::Bare(transfer) => transfer.is_done(),
            Message::Piped(request) => request.is_done() || request.test(),
        };
        while let Some(message) = self.0.pop_front_if(is_done) {
            match message {
                Message::Bare(transfer) => drop(transfer.wait().map_err(braid::Error::from)?),
                Message::Piped(request) => drop(request.wait()?),
            }
        }
        Ok(self.0.is_empty())
    }
}
