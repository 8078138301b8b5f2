//! Tagged messages between two ranks, which never block and go on with no further call.
//!
//! Each tag is one stream of the communicator's channel. On it an empty *envelope* goes before each message, so that a
//! receive from any rank can see who has sent before it commits its buffer to one of them.

mod matcher;
mod request;

use std::fmt;
use std::sync::{Arc, Mutex};

use braid::{Rank, Region};
use braid_fork::lock;

use self::matcher::{Matcher, Wanted};
pub use self::request::{Delivery, Request};
use self::request::{Kind, Progress};
use crate::error::Error;
use crate::members::{Members, tag};

/// Sends and receives among a communicator's ranks, from any thread and beside its collectives.
///
/// Messages from one rank with one tag meet receives in the order in which both were posted, and hold up no others. So
/// a batch can be posted in any order, and then waited for. A failure here is the communicator's, and the reverse.
#[derive(Clone)]
pub struct Messenger(Arc<Shared>);

struct Shared {
    matcher: Mutex<Matcher>,
    members: Arc<Members>,
}

impl Messenger {
    pub(crate) fn new(members: Arc<Members>) -> Self {
        Self(Arc::new(Shared { matcher: Mutex::default(), members }))
    }

    /// Sends all of `region`, which is only read. `tag` must be below 2³¹, and `to` may be this rank.
    pub fn send(&self, to: Rank, tag: u32, region: Region) -> Request {
        let members = &*self.0.members;
        let request = Request::new(self.0.clone(), Kind::Send, Some(to), tag, region.len());
        let post = |stream| {
            let mut matcher = lock(&self.0.matcher);
            if to == members.group.rank() {
                matcher.send_to_self(stream, Region::copy_of(&region)?);
                request.slot().set(Progress::Delivered(Delivery { region, peer: to }));
                return matcher.settle(&self.0);
            }
            let channel = members.channel(to)?;
            drop(channel.send(stream, Region::default()));
            request.slot().set(Progress::Posted(to, channel.send(stream, region)));
            Ok(())
        };
        self.attempt(Some(to), tag, post);
        request
    }

    /// Receives a message of exactly `region`'s length from a rank, or from any rank if `from` is `None`.
    pub fn recv(&self, from: Option<Rank>, tag: u32, region: Region) -> Request {
        let request = Request::new(self.0.clone(), Kind::Receive, from, tag, region.len());
        self.attempt(from, tag, |stream| {
            let mut matcher = lock(&self.0.matcher);
            matcher.want(stream, Wanted { from, region, slot: request.slot().clone() });
            matcher.settle(&self.0)
        });
        request
    }

    /// A request that cannot be posted fails the communicator, which is what its wait then reports.
    fn attempt(&self, peer: Option<Rank>, tag: u32, post: impl FnOnce(u32) -> Result<(), Error>) {
        let members = &self.0.members;
        let checked = || {
            members.ensure_open()?;
            peer.into_iter().try_for_each(|peer| members.ensure_member(peer, "peer"))?;
            let too_large = || Error::Invalid(format!("tag {tag} is too large; use one below {}", tag::FIRST_MESSAGE));
            post(tag.checked_add(tag::FIRST_MESSAGE).ok_or_else(too_large)?)
        };
        if let Err(error) = checked() {
            members.fail(error);
        }
    }
}

impl fmt::Debug for Messenger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messenger").field("group", &self.0.members.group).finish_non_exhaustive()
    }
}
