//! Messages whose either end may be in device memory.

mod inbox;
mod message;
mod outbox;
mod pump;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use braid::{Channel, Region};
use braid_fork::lock;

use self::inbox::Inbox;
use self::message::{Message, Outcome, TAGS};
use self::outbox::Outbox;
pub use self::pump::Pump;
use self::pump::Pumped;
use crate::{DeviceRegion, Error, Result};

type Place = fn(&mut [u8], &[u8]);

/// One end of a message.
#[derive(Debug)]
pub enum Buffer {
    /// Host memory, which the network reaches with no copy between.
    Host(Region),
    /// Device memory.
    Device(DeviceRegion),
}

impl From<Region> for Buffer {
    fn from(region: Region) -> Self {
        Self::Host(region)
    }
}

impl From<DeviceRegion> for Buffer {
    fn from(region: DeviceRegion) -> Self {
        Self::Device(region)
    }
}

/// A finished request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Done {
    /// The buffer that was posted, at its full size.
    pub buffer: Buffer,
    /// The message's length.
    pub len: usize,
}

/// Where a lane's segments go.
#[derive(Clone, Copy)]
struct Wire<'a> {
    channel: &'a Channel,
    tag: u32,
}

/// The messages of one tag in one direction.
trait Lane: Default {
    /// Does all that can be done without waiting.
    fn advance(&mut self, wire: Wire);
    fn unfinished(&self) -> usize;
    /// Whether the network has given something back.
    fn has_news(&self) -> bool;
    /// Whether it must be polled, since the device tells nobody when it is done.
    fn waits_for_device(&self) -> bool;
    /// Call it once the channel is closed.
    fn cancel(&mut self, error: &dyn Fn() -> Error);
}

/// A tag's count of messages must outlast them, but only the busy tags are looked at.
#[derive(Default)]
struct Lanes<L> {
    busy: BTreeMap<u32, L>,
    idle: HashMap<u32, L>,
}

impl<L: Lane> Lanes<L> {
    fn of(&mut self, tag: u32) -> &mut L {
        self.busy.entry(tag).or_insert_with(|| self.idle.remove(&tag).unwrap_or_default())
    }

    fn advance(&mut self, channel: &Channel) -> Activity {
        self.idle.extend(self.busy.extract_if(.., |&tag, lane| {
            lane.advance(Wire { channel, tag });
            lane.unfinished() == 0
        }));
        Activity {
            unfinished: self.busy.values().map(L::unfinished).sum(),
            waits_for_device: self.busy.values().any(L::waits_for_device),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Activity {
    unfinished: usize,
    waits_for_device: bool,
}

#[derive(Default)]
struct State {
    sends: Lanes<Outbox>,
    receives: Lanes<Inbox>,
    activity: Activity,
}

struct Shared {
    channel: Channel,
    state: Mutex<State>,
    pump: Weak<Pumped>,
}

/// A [`Channel`] for host and device memory. Copies overlap the network, one segment of 256 KiB at a time.
/// With GPUDirect, the NIC moves them itself, and a send of any size waits for its receive.
///
/// Both ends must use one pipe for the channel, and nothing else; an end that has only host memory needs no GPU. Tags
/// are below 2³⁰ and match as a channel's do. A failure closes the channel, so that the peer is not left waiting.
#[derive(Clone)]
pub struct Pipe(Arc<Shared>);

impl Pipe {
    /// A pipe that moves only while its own requests are posted, tested or waited for. See [`Pump`] for the other kind.
    pub fn new(channel: Channel) -> Self {
        Self::pumped_by(channel, Weak::new())
    }

    fn pumped_by(channel: Channel, pump: Weak<Pumped>) -> Self {
        Self(Arc::new(Shared { channel, state: Mutex::default(), pump }))
    }

    /// Sends all of `buffer`.
    pub fn send(&self, tag: u32, buffer: impl Into<Buffer>) -> Request {
        self.post(tag, buffer.into(), |state, message| state.sends.of(tag).push(message))
    }

    /// Receives the tag's next message into the start of `buffer`, which may be larger. A message that is too long fails
    /// the receive, but its first 256 KiB may have landed.
    pub fn recv(&self, tag: u32, buffer: impl Into<Buffer>) -> Request {
        self.post(tag, buffer.into(), |state, message| state.receives.of(tag).push(message, None))
    }

    /// Like [`recv`](Self::recv), for a buffer that is read meanwhile, as by NCCL's LL and LL128 protocols.
    ///
    /// In device memory, the last 8 bytes of each 128 are stored after the rest, at the cost of a second copy; or an
    /// RDMA NIC writes whole lines, as in NCCL's own transport. Host memory is written by `place`, as in
    /// [`Channel::recv_with`].
    pub fn recv_watched(&self, tag: u32, buffer: impl Into<Buffer>, place: fn(&mut [u8], &[u8])) -> Request {
        self.post(tag, buffer.into(), |state, message| state.receives.of(tag).push(message, Some(place)))
    }

    /// Registers `region` with the endpoint's RDMA NIC, and returns whether the NIC can reach it. Its first transfer
    /// would do that too, but it may wait for the GPU, so do it before starting a kernel that waits for the network.
    pub fn register(&self, region: &DeviceRegion) -> bool {
        !region.is_empty() && region.whole().keys(&self.0.channel, region.address()).is_some()
    }

    fn post(&self, tag: u32, buffer: Buffer, push: impl FnOnce(&mut State, Message)) -> Request {
        let outcome = Outcome::default();
        let mut message = Message::new(buffer, outcome.clone());
        if tag < TAGS {
            self.change(|state| push(state, message));
        } else {
            message.note(Error::Refused(format!("tag {tag} is too large; use one below {TAGS}")));
            message.finish(0);
        }
        Request { pipe: self.clone(), outcome }
    }

    /// Closes the channel, as [`Channel::close`] does, and fails the unfinished requests. It waits for the copies that
    /// have started, so that afterwards nothing touches their buffers.
    pub fn close(&self, cause: &str) {
        let error = || braid::Error::ChannelClosed(cause.into()).into();
        self.change(|state| {
            self.0.channel.close(cause);
            state.sends.busy.values_mut().for_each(|lane| lane.cancel(&error));
            state.receives.busy.values_mut().for_each(|lane| lane.cancel(&error));
        });
        self.advance_until(|activity| activity.unfinished == 0);
    }

    fn advance(&self) -> Activity {
        self.change(|_| ())
    }

    fn advance_until(&self, is_done: impl Fn(Activity) -> bool) {
        // The condition has no error to give.
        let _ = crate::device::wait_until(|| Ok(is_done(self.advance())));
    }

    fn change(&self, change: impl FnOnce(&mut State)) -> Activity {
        let mut state = lock(&self.0.state);
        change(&mut state);
        let (sends, receives) = (state.sends.advance(&self.0.channel), state.receives.advance(&self.0.channel));
        let activity = Activity {
            unfinished: sends.unfinished + receives.unfinished,
            waits_for_device: sends.waits_for_device || receives.waits_for_device,
        };
        let before = std::mem::replace(&mut state.activity, activity);
        drop(state);
        if let Some(pump) = self.0.pump.upgrade().filter(|_| activity != before) {
            pump.notice(self, before.unfinished == 0 && activity.unfinished > 0);
        }
        activity
    }

    /// Whether the pump should look at it. `polling` says that it will soon in any case.
    ///
    /// This runs inside the endpoint's wait, which whoever has the pipe may need, so it does not queue for the pipe.
    fn needs_turn(&self, polling: bool) -> bool {
        let Ok(state) = self.0.state.try_lock() else { return true };
        state.activity.unfinished == 0
            || (state.activity.waits_for_device && !polling)
            || state.sends.busy.values().any(Lane::has_news)
            || state.receives.busy.values().any(Lane::has_news)
    }

    fn is_idle(&self) -> bool {
        self.0.state.try_lock().is_ok_and(|state| state.activity.unfinished == 0)
    }
}

impl fmt::Debug for Pipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pipe").field(&self.0.channel).finish()
    }
}

/// A send or a receive on a [`Pipe`]. If it is dropped, the operation runs on as long as the pipe does.
#[must_use = "only waiting tells whether the transfer succeeded"]
pub struct Request {
    pipe: Pipe,
    outcome: Outcome,
}

impl Request {
    /// Whether [`wait`](Self::wait) would return at once. It advances nothing, so it suits [`braid::Endpoint::wait_until`].
    pub fn is_done(&self) -> bool {
        lock(&self.outcome).is_some()
    }

    /// Advances the whole pipe without blocking, and returns [`is_done`](Self::is_done).
    pub fn test(&self) -> bool {
        self.pipe.advance();
        self.is_done()
    }

    /// Waits for the end. On failure too, neither the network nor the device has the buffer any more.
    pub fn wait(self) -> Result<Done> {
        match self.pipe.0.pump.upgrade() {
            _ if self.is_done() => {}
            Some(pump) => pump.serve(&|| self.is_done()),
            None => self.pipe.advance_until(|_| self.is_done()),
        }
        lock(&self.outcome).take().expect("only this takes the outcome")
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("done", &self.is_done()).finish()
    }
}
