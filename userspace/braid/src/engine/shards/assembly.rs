//! Cutting an operation into ranges, and joining them again when the last has ended.

use std::sync::{Arc, Mutex, PoisonError};

use braid_fork::lock;
use braid_proto::{Division, Stream};

use super::{Bonding, Order, Shard};
use crate::completion::Slot;
use crate::engine::memory::{Gather, Operation, Owner};
use crate::{Error, Region, Result};

/// Each range holds it, and it finishes the transfer when it is dropped.
pub(crate) struct Assembly {
    slot: Arc<Slot>,
    len: usize,
    shard: Shard,
    claim: Option<Box<dyn Send + Sync>>,
    ended: Mutex<Ended>,
}

struct Ended {
    regions: Vec<Region>,
    /// Of the message, in ranges that succeeded.
    bytes: usize,
    first_error: Option<Error>,
}

impl Assembly {
    /// Leaves `whole` with the first range, and hands the others to their shards.
    pub fn divide(whole: &mut Operation, channel: u32, division: Division, bonding: &Arc<Bonding>, shard: &Shard) {
        let Owner::Transfer(slot) = &whole.owner else { unreachable!("a range is not divided again") };
        let len = division.len as usize;
        let ended = Ended { regions: vec![whole.region.split_off(len)], bytes: 0, first_error: None };
        let (slot, claim) = (slot.clone(), whole.claim.take());
        let assembly = Arc::new(Self { slot, len, shard: shard.clone(), claim, ended: Mutex::new(ended) });
        whole.owner = Owner::Range(assembly.clone());
        let mut rest = whole.region.split_off(division.first_len() as usize);
        for (index, range) in division.further() {
            let after = rest.split_off((range.end - range.start) as usize);
            let range =
                Operation::new(std::mem::replace(&mut rest, after), whole.action, Owner::Range(assembly.clone()));
            shard.send(index, Order::Range(bonding.clone(), Stream { channel, tag: division.ticket }, range));
        }
    }
}

impl Gather for Assembly {
    fn finish(&self, region: Region, result: Result<usize>) {
        let mut ended = lock(&self.ended);
        ended.regions.push(region);
        match result {
            Ok(len) => ended.bytes += len,
            Err(error) => _ = ended.first_error.get_or_insert(error),
        }
    }
}

impl Drop for Assembly {
    fn drop(&mut self) {
        self.claim = None;
        let Ended { regions, bytes, first_error } = self.ended.get_mut().unwrap_or_else(PoisonError::into_inner);
        regions.sort_unstable_by_key(|region| (region.as_ptr(), region.len()));
        let mut whole = Region::default();
        let is_whole = regions.drain(..).all(|region| whole.unsplit(region).is_ok()) && *bytes == self.len;
        let short =
            || Error::Engine("a range of a divided message is missing; run the same release on every host".into());
        self.slot.finish(whole, first_error.take().or((!is_whole).then(short)).map_or(Ok(self.len), Err));
        self.shard.wake(0);
    }
}
