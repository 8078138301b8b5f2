//! What the layers above tell the flight recorder, and how they ask for it to be written.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use braid_fork::{Owner, lock};
use braid_proto::{Address, Rank};
use tokio::sync::mpsc::UnboundedSender;

use crate::journal::{Journal, Members};
use crate::record::Outcome;
use crate::redact;
use crate::server::Message;
use crate::tuning::recorder::WRITE_LIMIT;

/// An endpoint's flight recorder.
#[derive(Clone)]
pub struct Recorder(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    origin: Instant,
    process: Owner,
    journal: Mutex<Journal>,
    inbox: Mutex<Inbox>,
    attended: Condvar,
    watcher: UnboundedSender<Message>,
}

/// What the watcher's thread is told. Only that thread touches the engine or the disk, so no caller can hang on them.
#[derive(Default)]
pub(crate) struct Inbox {
    pub rank: Option<usize>,
    pub world: Option<usize>,
    pub job: Option<String>,
    pub origin: Option<String>,
    pub is_elastic: bool,
    pub ranks: Arc<HashMap<Address, usize>>,
    pub failure: Option<String>,
    pub never_joined: Vec<usize>,
    pub unsaved_failure: bool,
    pub finishing: bool,
    /// Calls for the watcher, and how many of them it has dealt with.
    pub calls: u64,
    pub answered: u64,
}

impl Inbox {
    fn enter(&mut self, rank: Rank, members: &[(Rank, Address)]) {
        let mut members = members.to_vec();
        members.sort_by_key(|&(rank, _)| rank);
        self.job = Some(redact::fingerprint(members.iter().map(|(_, address)| address)));
        Arc::make_mut(&mut self.ranks).extend(members.iter().map(|&(rank, address)| (address, rank.0)));
        (self.rank, self.world) = (Some(rank.0), members.last().map(|(last, _)| last.0.saturating_add(1)));
    }
}

impl Shared {
    pub fn journal(&self) -> MutexGuard<'_, Journal> {
        lock(&self.journal)
    }

    pub fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.inbox)
    }

    pub fn uptime(&self) -> Duration {
        self.origin.elapsed()
    }

    pub fn now_ns(&self) -> u64 {
        self.uptime().as_nanos() as u64
    }

    /// A forked child has no watcher, and its locks may be held for good.
    fn is_forked(&self) -> bool {
        !self.process.is_this_process()
    }

    pub fn answer(&self, calls: u64) {
        self.inbox().answered = calls;
        self.attended.notify_all();
    }

    /// Returns whether the watcher answered in time.
    fn call(&self, mut inbox: MutexGuard<'_, Inbox>) -> bool {
        inbox.calls += 1;
        let call = inbox.calls;
        // It fails only once the watcher has ended, and that has answered every call.
        let _ = self.watcher.send(Message::Wake);
        let waited = self.attended.wait_timeout_while(inbox, WRITE_LIMIT, |inbox| inbox.answered < call);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Has the last record written, if one is due. Returns whether the watcher has ended.
    pub fn finish(&self) -> bool {
        if self.is_forked() {
            return false;
        }
        let mut inbox = self.inbox();
        inbox.finishing = true;
        // A second wait, for a host so busy that the first was too short.
        self.call(inbox) || self.call(self.inbox())
    }
}

impl Recorder {
    pub(crate) fn new(watcher: UnboundedSender<Message>) -> Self {
        let (journal, inbox, attended) = Default::default();
        Self(Arc::new(Shared {
            origin: Instant::now(),
            process: Owner::this_process(),
            journal,
            inbox,
            attended,
            watcher,
        }))
    }

    /// The log of the group that uses `channel` among `members`, which are ranks of the whole job.
    pub fn group(&self, channel: u32, members: &[Rank]) -> GroupLog {
        let members = self.0.journal().group(channel, members.iter().map(|rank| rank.0).collect());
        GroupLog { recorder: self.clone(), members }
    }

    /// Says that this process's successive endpoints serve one run, as when it makes its group again after a failure.
    pub fn continue_run(&self) {
        static FIRST: LazyLock<SystemTime> = LazyLock::new(SystemTime::now);
        self.0.inbox().origin = Some(redact::fingerprint([format!("{} {:?}", std::process::id(), *FIRST)]));
    }

    /// Says which rank this is, before the others are known.
    pub fn joining(&self, rank: Rank, world: usize) {
        let mut inbox = self.0.inbox();
        (inbox.rank, inbox.world) = (Some(rank.0), Some(world));
    }

    /// Says that this rank is one of `members`. The largest such group is the job.
    pub fn joined(&self, rank: Rank, members: &[(Rank, Address)]) {
        let mut inbox = self.0.inbox();
        if members.len() > inbox.ranks.len() && !inbox.is_elastic {
            let known = inbox.world;
            inbox.enter(rank, members);
            inbox.world = inbox.world.max(known);
        }
    }

    /// Says that the job goes on as `members`, having lost or gained ranks. One that has left keeps its last number.
    pub fn rejoined(&self, rank: Rank, members: &[(Rank, Address)]) {
        let mut inbox = self.0.inbox();
        inbox.enter(rank, members);
        inbox.is_elastic = true;
    }

    /// Writes the record of a job that `ranks` never joined.
    pub fn never_joined(&self, ranks: &[Rank], cause: &str) {
        self.0.inbox().never_joined = ranks.iter().map(|rank| rank.0).collect();
        self.on_failure(cause);
    }

    /// Writes the record. The first failure waits for that, since the process may end at once; the record keeps its
    /// cause, and later failures only bring the rest up to date.
    pub fn on_failure(&self, cause: &str) {
        if self.0.is_forked() {
            return;
        }
        let mut inbox = self.0.inbox();
        inbox.unsaved_failure = true;
        if inbox.failure.is_none() {
            inbox.failure = Some(redact::without_secrets(cause));
            self.0.call(inbox);
        }
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Recorder")
    }
}

/// Records one group's operations. Beginning or ending one reads the clock and takes a lock, and allocates nothing.
#[derive(Clone)]
pub struct GroupLog {
    recorder: Recorder,
    members: Arc<Members>,
}

/// An operation that has begun.
#[derive(Clone, Copy, Debug)]
#[must_use = "an operation that is never ended looks hung"]
pub struct Ticket(u64);

impl GroupLog {
    /// The group's next collective. Every member must begin the same ones, in the same order.
    pub fn begin(&self, name: &'static str, bytes: u64) -> Ticket {
        self.note(name, None, bytes)
    }

    /// An operation with one peer, which is a rank of the whole job.
    pub fn begin_with(&self, name: &'static str, peer: Rank, bytes: u64) -> Ticket {
        self.note(name, Some(peer.0), bytes)
    }

    fn note(&self, name: &'static str, peer: Option<usize>, bytes: u64) -> Ticket {
        let now = self.recorder.0.now_ns();
        Ticket(self.recorder.0.journal().begin(&self.members, name, peer, bytes, now))
    }

    /// The operation succeeded.
    pub fn end(&self, ticket: Ticket) {
        self.close(ticket, Outcome::Done);
    }

    /// The operation failed, which has the record written, as [`Recorder::on_failure`] does.
    pub fn fail(&self, ticket: Ticket, error: &dyn Display) {
        self.close(ticket, Outcome::Failed);
        self.recorder.on_failure(&error.to_string());
    }

    fn close(&self, ticket: Ticket, outcome: Outcome) {
        let now = self.recorder.0.now_ns();
        self.recorder.0.journal().end(ticket.0, outcome, now);
    }
}

impl fmt::Debug for GroupLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GroupLog")
    }
}
