//! What a communicator's handles share: the channel to each rank, and the first failure, which closes them all.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use braid::{Channel, Endpoint, Group, PeerStats, Rank, Transfer};
use braid::{GroupLog, Ticket};
use braid_fork::{Owner, lock};

use crate::error::Error;

/// How often a wait looks up from its transfers: soon enough for Ctrl-C to feel prompt. Each look wakes two threads, so on a VM
/// twenty a second would take 1% of a core.
pub(crate) const TICK: Duration = Duration::from_millis(200);
/// How long a close waits for sends that nobody waited for; the same as an endpoint's.
const LINGER: Duration = Duration::from_secs(2);

/// Calls that can run at once. Each has the tags of the lane that its number gives it.
pub(crate) const LANES: u32 = 64;

/// The uses of a communicator's channel. Tags from `FIRST_MESSAGE` up are the messenger's.
pub(crate) mod tag {

    pub const ROLL_CALL: u32 = 2;
    pub const PROBE: u32 = 3;
    /// This and the next two are the first of a tag for each lane.
    pub const AGREEMENT: u32 = super::LANES;
    pub const DATA: u32 = 2 * super::LANES;
    pub const CODED: u32 = 3 * super::LANES;
    pub const FIRST_MESSAGE: u32 = 1 << 31;
}

/// What a failure ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Endpoint,
    Channel,
}

type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;
type BusyThreads = Arc<dyn Fn() -> Vec<String> + Send + Sync>;

pub(crate) struct Members {
    channels: Box<[OnceLock<Channel>]>,
    number: u32,
    scope: Scope,
    failure: OnceLock<Error>,
    /// The process that made this. A forked child shares its sockets but has no engine.
    process: Owner,
    pub name: Mutex<String>,
    pub interrupt: Mutex<Option<Interrupt>>,
    pub busy_threads: Mutex<Option<BusyThreads>>,
    pub abandoned_sends: Mutex<Vec<Transfer>>,
    /// The communicators that fail when this one does.
    pub followers: Mutex<Vec<Weak<Members>>>,
    pub log: GroupLog,
    pub group: Group,
}

impl Members {
    pub fn new(group: Group, number: u32, scope: Scope) -> Self {
        let job_ranks: Vec<_> = (0..group.world()).filter_map(|rank| group.job_rank(Rank(rank))).collect();
        Self {
            channels: job_ranks.iter().map(|_| OnceLock::new()).collect(),
            number,
            scope,
            failure: OnceLock::new(),
            process: Owner::this_process(),
            name: Mutex::default(),
            interrupt: Mutex::default(),
            busy_threads: Mutex::default(),
            abandoned_sends: Mutex::default(),
            followers: Mutex::default(),
            log: group.endpoint().recorder().group(number, &job_ranks),
            group,
        }
    }

    pub fn endpoint(&self) -> &Endpoint {
        self.group.endpoint()
    }

    pub fn job_rank(&self, rank: Rank) -> Rank {
        self.group.job_rank(rank).unwrap_or(rank)
    }

    /// The job's numbers for `ranks`, in order, and each once.
    pub fn job_ranks(&self, ranks: impl IntoIterator<Item = Rank>) -> Vec<Rank> {
        Vec::from_iter(ranks.into_iter().map(|rank| self.job_rank(rank)).collect::<BTreeSet<_>>())
    }

    pub fn others(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        let own = self.group.rank();
        (0..self.group.world()).map(Rank).filter(move |&rank| rank != own)
    }

    /// The ranks that the endpoint has or had a connection to, whichever end began it.
    pub fn connected(&self) -> Vec<Rank> {
        self.peers_where(|_| true)
    }

    fn peers_where(&self, is_wanted: impl Fn(&PeerStats) -> bool) -> Vec<Rank> {
        let addresses: HashSet<_> =
            self.endpoint().peers().into_iter().filter(is_wanted).map(|it| it.address).collect();
        self.others().filter(|&rank| self.group.address(rank).is_some_and(|at| addresses.contains(&at))).collect()
    }

    pub fn channel(&self, rank: Rank) -> braid::Result<&Channel> {
        let slot = &self.channels[rank.0];
        if let Some(channel) = slot.get() {
            return Ok(channel);
        }
        let channel = self.group.connection(rank)?.channel(self.number);
        Ok(slot.get_or_init(|| channel))
    }

    pub fn ensure_member(&self, rank: Rank, role: &str) -> Result<(), Error> {
        let world = self.group.world();
        let stranger = || Error::Invalid(format!("the {role} is {rank}, but the group's ranks are 0 to {}", world - 1));
        (rank.0 < world).then_some(()).ok_or_else(stranger)
    }

    /// " of group ...", if it has a name.
    pub fn of_group(&self) -> String {
        let name = lock(&self.name);
        if name.is_empty() { String::new() } else { format!(" of group {name:?}") }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn ensure_open(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// What every wait does once a [`TICK`].
    pub fn ensure_uninterrupted(&self) -> Result<(), Error> {
        self.ensure_open()?;
        let interrupt = lock(&self.interrupt).clone();
        if interrupt.is_some_and(|interrupt| interrupt()) { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub fn heed_interrupt(&self) {
        let _ = self.ensure_uninterrupted().map_err(|error| self.fail(error));
    }

    /// Ends the communicator on every rank, and returns its first failure, which this one may only be an echo of.
    pub fn fail(&self, error: Error) -> Error {
        let mut is_first = false;
        let first = self.failure.get_or_init(|| {
            is_first = true;
            error
        });
        if is_first {
            let cause = first.cause_for_peers(self.job_rank(self.group.rank()));
            match self.scope {
                Scope::Endpoint => self.endpoint().abort(&cause),
                // Any rank may be about to wait for this one, even one that it has never talked to.
                Scope::Channel => self.close(self.others(), &cause),
            }
            self.endpoint().wake();
            let followers = lock(&self.followers).clone();
            followers.iter().filter_map(Weak::upgrade).for_each(|follower| drop(follower.fail(first.clone())));
        }
        first.clone()
    }

    fn close(&self, ranks: impl IntoIterator<Item = Rank>, cause: &str) {
        ranks.into_iter().filter_map(|rank| self.channel(rank).ok()).for_each(|channel| channel.close(cause));
    }

    pub fn record<T>(&self, ticket: Ticket, outcome: &Result<T, impl fmt::Display>) {
        match outcome {
            Ok(_) => self.log.end(ticket),
            Err(error) => self.log.fail(ticket, error),
        }
    }

    pub fn is_forked(&self) -> bool {
        !self.process.is_this_process()
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        if self.is_forked() || self.has_failed() {
            return;
        }
        let sends = std::mem::take(&mut *lock(&self.abandoned_sends));
        self.endpoint().wait_until(|| sends.iter().all(Transfer::is_done), Some(Instant::now() + LINGER));
        if self.scope == Scope::Channel {
            // A connection that has ended is not made again only to say this.
            self.close(self.peers_where(|peer| peer.failure.is_none()), "");
        }
    }
}

/// Fails a communicator from any thread. It does not keep the communicator alive.
#[derive(Clone)]
pub struct AbortHandle(pub(crate) Weak<Members>);

impl AbortHandle {
    /// Fails the communicator's calls, now and later, on every rank, with `cause`.
    pub fn abort(&self, cause: &str) {
        let cause = if cause.is_empty() { "the communicator was aborted" } else { cause };
        if let Some(members) = self.0.upgrade() {
            members.fail(Error::Aborted(cause.into()));
        }
    }

    /// Fails the communicator if its [interrupt](crate::Communicator::set_interrupt) says so, for a wait outside its calls.
    pub fn heed_interrupt(&self) {
        self.0.upgrade().into_iter().for_each(|members| members.heed_interrupt());
    }

    /// The first failure that this rank has met, if any.
    pub fn failure(&self) -> Option<Error> {
        self.0.upgrade()?.ensure_open().err()
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle").finish_non_exhaustive()
    }
}
