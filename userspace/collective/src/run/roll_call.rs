//! Finds out, after a time-out, which ranks never arrived, or arrived and then stopped.
//!
//! No rank leaves a collective before all have entered it, so those that did arrive are still waiting and can answer.
//! The caller tells every rank where it is, and a rank that is told replies in kind. A waiting rank listens only to
//! the ranks that are connected to it, which a caller always is, so a long wait opens no connections.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use braid::{Rank, Region, Transfer};
use braid_fork::lock;

use super::timer::WaitTimer;
use crate::error::{Error, filled, is_orderly_close};
use crate::members::{Members, tag};

/// How often a waiting rank looks for new connections. Listing a thousand of them takes about a millisecond.
const LISTEN_INTERVAL: Duration = Duration::from_millis(200);
/// How long a caller waits for answers: a handshake, a listen interval, and room for a host that is short of CPU.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

/// The number of a rank's newest call, and since when it has been waiting.
type Position = (u64, Instant);
/// On the wire, with the microseconds that it has waited.
type CallPosition = [u64; 2];

struct Peer {
    /// Always posted, until the peer is gone: after its one message, this is what fails when it gives up.
    listening: Option<Transfer>,
    /// Its position.
    heard: Option<(u64, Option<Instant>)>,
}

#[derive(Default)]
pub(super) struct RollCall(Mutex<Roll>);

#[derive(Default)]
struct Roll {
    peers: HashMap<Rank, Peer>,
    told: HashMap<Rank, Transfer>,
    listed: Option<Instant>,
    is_calling: bool,
}

impl RollCall {
    /// Replies to any roll call. Fails if a rank has died or given up.
    pub fn answer(&self, members: &Members, own @ (_, since): Position) -> Result<(), Error> {
        let mut roll = lock(&self.0);
        let is_due = roll.listed.map_or(since, |listed| listed.max(since)).elapsed() >= LISTEN_INTERVAL;
        if is_due && roll.peers.len() + 1 < members.group.world() {
            roll.listed = Some(Instant::now());
            members.connected().into_iter().try_for_each(|rank| roll.listen(members, rank))?;
        }
        roll.collect(members)?.into_iter().try_for_each(|rank| roll.tell(members, rank, own))
    }

    /// The job ranks that have not made `call`, in order.
    pub async fn take(&self, members: &Members, own: Position, call: u64) -> Result<Vec<Rank>, Error> {
        let (began, mut patience) = (Instant::now(), WaitTimer::new(Some(ANSWER_LIMIT)));
        lock(&self.0).is_calling = true;
        for rank in members.others() {
            lock(&self.0).listen(members, rank)?;
            lock(&self.0).tell(members, rank, own)?;
        }
        let is_awaited = |peer: &Peer| peer.listening.is_some() && peer.heard.is_none();
        while patience.expired().is_none() && lock(&self.0).peers.values().any(is_awaited) {
            patience.until(members, || false).await;
            members.ensure_open()?;
            lock(&self.0).collect(members)?;
        }
        let peers = &lock(&self.0).peers;
        let arrival = |rank: &Rank| peers[rank].heard.filter(|&(theirs, _)| theirs >= call).map(|(_, since)| since);
        let mut missing: Vec<_> = members.others().filter(|rank| arrival(rank).is_none()).collect();
        if missing.is_empty() {
            // Everyone has answered, so those to blame arrived during the roll call.
            missing.extend(members.others().filter(|rank| arrival(rank).flatten().is_some_and(|since| since > began)));
        }
        Ok(members.job_ranks(missing))
    }

    /// The job ranks that do not even acknowledge a message, in order. One that has finished the call still does.
    pub async fn silent(&self, members: &Members, own: Position) -> Result<Vec<Rank>, Error> {
        let mut patience = WaitTimer::new(Some(ANSWER_LIMIT));
        members.others().try_for_each(|rank| lock(&self.0).tell(members, rank, own))?;
        let silent =
            || members.job_ranks(lock(&self.0).told.iter().filter(|(_, it)| !it.is_done()).map(|(&rank, _)| rank));
        while patience.expired().is_none() && !silent().is_empty() {
            patience.until(members, || false).await;
            members.ensure_open()?;
        }
        Ok(silent())
    }
}

impl Roll {
    fn listen(&mut self, members: &Members, rank: Rank) -> Result<(), Error> {
        if let Entry::Vacant(entry) = self.peers.entry(rank) {
            entry.insert(Peer { listening: Some(receive(members, rank)?), heard: None });
        }
        Ok(())
    }

    /// Once is enough: a roll call always ends in the communicator's failure.
    fn tell(&mut self, members: &Members, rank: Rank, (call, since): Position) -> Result<(), Error> {
        if let Entry::Vacant(entry) = self.told.entry(rank) {
            let own: CallPosition = [call, since.elapsed().as_micros() as u64];
            entry.insert(members.channel(rank)?.send(tag::ROLL_CALL, Region::copy_of(bytemuck::bytes_of(&own))?));
        }
        Ok(())
    }

    /// Returns the ranks that have just been heard from. A caller finishes its own roll call, so that it has the list,
    /// even if a rank that has answered ends another first.
    fn collect(&mut self, members: &Members) -> Result<Vec<Rank>, Error> {
        let mut heard = Vec::new();
        for (&rank, peer) in &mut self.peers {
            let Some(transfer) = peer.listening.take_if(|transfer| transfer.is_done()) else { continue };
            match filled(transfer, rank) {
                Ok(message) => {
                    let [call, waited]: CallPosition = bytemuck::pod_read_unaligned(&message);
                    let since = Instant::now().checked_sub(Duration::from_micros(waited));
                    *peer = Peer { listening: Some(receive(members, rank)?), heard: Some((call, since)) };
                    heard.push(rank);
                }
                Err(Error::Transport(error)) if is_orderly_close(&error) => {}
                Err(_) if self.is_calling && peer.heard.is_some() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(heard)
    }
}

fn receive(members: &Members, from: Rank) -> braid::Result<Transfer> {
    Ok(members.channel(from)?.recv(tag::ROLL_CALL, Region::zeroed(size_of::<CallPosition>())?))
}
