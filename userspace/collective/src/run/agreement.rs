//! The exchange that every collective includes, whatever its algorithm: recursive doubling of signatures, in rank order.
//!
//! The pattern depends only on the world's size, so ranks that disagree on everything else still meet in it. A rank
//! passes a round only if its partner's signature equals its own, so the last round proves that all are equal. A small
//! all-reduce travels in the same messages, and needs no others.
//!
//! A word for the calling thread goes with the signature. It may differ, and then every rank learns that it did.

use braid::EAGER_MAX;
use braid::{Rank, Transfer};

use super::pool::Pool;
use crate::error::{Error, SAME_CALLS};
use crate::members::{Members, tag};
use crate::reduce::{Counts, Kernel};
use crate::signature::{Origin, SIGNATURE_LEN, Signature};

pub(crate) const CARGO_LIMIT: usize = EAGER_MAX - HEAD_LEN;
const HEAD_LEN: usize = SIGNATURE_LEN + size_of::<u64>();
/// Stands for the thread once two ranks have named different ones.
const SEVERAL_THREADS: u64 = u64::MAX;

/// What follows the signature.
pub(crate) enum Payload<'a> {
    None,
    /// All-reduced on the way.
    Reduced(&'a mut [u8], Kernel),
    /// The length of each rank's block, which must be the same list everywhere.
    BlockLens(&'a [usize]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hop {
    Send(Rank),
    Combine(Rank, Counts),
    Adopt(Rank),
}

/// Ranks past the last power of two work through a partner.
pub(super) fn hops(Rank(rank): Rank, world: usize) -> Vec<Hop> {
    let core = 1 << world.ilog2();
    if rank >= core {
        return vec![Hop::Send(Rank(rank - core)), Hop::Adopt(Rank(rank - core))];
    }
    let extra = Some(Rank(rank + core)).filter(|extra| extra.0 < world);
    let rounds = (0..world.ilog2()).map(|bit| 1 << bit).flat_map(|distance: usize| {
        // Each side has heard from an aligned run of `distance` ranks, and from those that work through them.
        let heard =
            |rank: usize| (distance + (world - core).saturating_sub(rank & !(distance - 1)).min(distance)) as u32;
        let partner = rank ^ distance;
        [Hop::Send(Rank(partner)), Hop::Combine(Rank(partner), [heard(rank), heard(partner)])]
    });
    extra.map(|extra| Hop::Combine(extra, [1, 1])).into_iter().chain(rounds).chain(extra.map(Hop::Send)).collect()
}

pub(super) struct Agreement<'a> {
    signature: Signature,
    thread: u64,
    payload: Payload<'a>,
    call: u64,
    tag: u32,
    hops_done: usize,
    awaited: Option<Transfer>,
}

impl Payload<'_> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::None => &[],
            Self::Reduced(bytes, _) => bytes,
            // The signature's digest covers the lengths that do not fit.
            Self::BlockLens(lens) => bytemuck::cast_slice(&lens[..lens.len().min(CARGO_LIMIT / size_of::<usize>())]),
        }
    }
}

impl<'a> Agreement<'a> {
    pub fn new(signature: Signature, origin: Origin, payload: Payload<'a>, call: u64, lane: u32) -> Self {
        let signature = signature.made_by(origin.callback);
        Self {
            signature,
            thread: origin.thread,
            payload,
            call,
            tag: tag::AGREEMENT + lane,
            hops_done: 0,
            awaited: None,
        }
    }

    /// The same on every rank, at the end.
    pub fn threads_differ(&self) -> bool {
        self.thread == SEVERAL_THREADS
    }

    pub fn can_advance(&self) -> bool {
        self.awaited.as_ref().is_some_and(Transfer::is_done)
    }

    /// Goes as far as it can without waiting, and returns whether that was to the end.
    pub fn advance(&mut self, hops: &[Hop], members: &Members, pool: &mut Pool) -> Result<bool, Error> {
        while let Some(&hop) = hops.get(self.hops_done) {
            match hop {
                Hop::Send(peer) => {
                    let parts = [bytemuck::bytes_of(&self.signature), &self.thread.to_ne_bytes(), self.payload.bytes()];
                    pool.send(members, peer, self.tag, &parts)?;
                }
                Hop::Combine(peer, _) | Hop::Adopt(peer) => {
                    if self.awaited.is_none() {
                        self.awaited = Some(members.channel(peer)?.recv(self.tag, pool.take(EAGER_MAX)?));
                    }
                    let Some(transfer) = self.awaited.take_if(|transfer| transfer.is_done()) else { return Ok(false) };
                    let message = transfer.wait().map_err(braid::Error::from)?;
                    let (thread, theirs) = self.check(&message.region[..message.len], members, peer)?;
                    if thread != self.thread {
                        self.thread = SEVERAL_THREADS;
                    }
                    match (&mut self.payload, hop) {
                        (Payload::Reduced(own, kernel), Hop::Combine(_, counts)) => kernel.apply(own, theirs, counts),
                        (Payload::Reduced(own, _), _) => own.copy_from_slice(theirs),
                        (Payload::None | Payload::BlockLens(_), _) => {}
                    }
                    pool.give_back(message.region);
                }
            }
            self.hops_done += 1;
        }
        Ok(true)
    }

    /// Returns the message's thread and payload, if `peer` is making the same call.
    fn check<'m>(&self, message: &'m [u8], members: &Members, peer: Rank) -> Result<(u64, &'m [u8]), Error> {
        let (own, own_cargo) = (&self.signature, self.payload.bytes());
        let parsed = Signature::parse(message).and_then(|(theirs, rest)| Some((theirs, rest.split_first_chunk()?)));
        let (here, there, advice) = match parsed {
            Some((theirs, (&thread, payload))) => {
                match self.differing_block(payload).filter(|_| own.is_same_call(&theirs)) {
                    Some((block, own_len, their_len)) => {
                        let owner = members.job_rank(block);
                        let describe = |len| format!("{} with {len} bytes in rank {owner}'s block", own.call());
                        (describe(own_len), describe(their_len), SAME_CALLS)
                    }
                    None if theirs == *own && payload.len() == own_cargo.len() => {
                        return Ok((u64::from_ne_bytes(thread), payload));
                    }
                    None => own.contrast(&theirs),
                }
            }
            None => (own.call(), "something unreadable".into(), "run the same release of braid on every rank"),
        };
        let mut sides = [(members.job_rank(members.group.rank()), here), (members.job_rank(peer), there)];
        sides.sort();
        let ([(first, one), (second, other)], call, group) = (sides, self.call, members.of_group());
        Err(Error::Mismatch(format!(
            "rank {first} called {one}, but rank {second} called {other} (call {call}{group}); {advice}"
        )))
    }

    fn differing_block(&self, theirs: &[u8]) -> Option<(Rank, usize, usize)> {
        let Payload::BlockLens(own) = self.payload else { return None };
        let theirs = theirs.as_chunks().0.iter().map(|len| usize::from_ne_bytes(*len));
        own.iter()
            .zip(theirs)
            .enumerate()
            .find(|(_, (own, theirs))| *own != theirs)
            .map(|(at, (a, b))| (Rank(at), *a, b))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn every_rank_hears_of_every_other_exactly_once_in_any_world() {
        for world in 1..=64 {
            let mut ranks: Vec<_> = (0..world).map(|rank| (hops(Rank(rank), world), 0, 1u64 << rank)).collect();
            let mut wire = HashMap::new();
            for rank in (0..world).cycle().take(20 * world) {
                let (hops, done, heard) = &mut ranks[rank];
                match hops.get(*done) {
                    Some(&Hop::Send(to)) => assert!(wire.insert((rank, to.0), *heard).is_none()),
                    Some(&hop @ (Hop::Combine(from, _) | Hop::Adopt(from))) => {
                        let Some(theirs) = wire.remove(&(from.0, rank)) else { continue };
                        if let Hop::Combine(_, counts) = hop {
                            assert_eq!([*heard, theirs].map(u64::count_ones), counts);
                        }
                        *heard = if hop == Hop::Adopt(from) { theirs } else { *heard ^ theirs };
                    }
                    None => continue,
                }
                *done += 1;
            }
            assert!(ranks.iter().all(|(hops, done, heard)| (*done, *heard) == (hops.len(), u64::MAX >> (64 - world))));
            assert!(wire.is_empty());
        }
    }
}
