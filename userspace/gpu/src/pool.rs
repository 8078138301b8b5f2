//! A fixed stretch of pinned memory, lent out as regions that come back when they are dropped.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use braid::Region;
use braid_fork::lock;

/// Loans start at multiples of this, which suits any element and any copy engine.
const GRAIN: usize = 256;

pub(crate) struct Pool {
    base: NonNull<u8>,
    len: usize,
    /// The start and end of each free stretch. No two touch.
    free: Mutex<BTreeMap<usize, usize>>,
}

// SAFETY: the pool only does arithmetic on `base`; the bytes are reached through regions that never overlap.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

struct Loan {
    pool: Arc<Pool>,
    range: Range<usize>,
}

impl Pool {
    pub fn new(memory: &'static mut [u8]) -> Arc<Self> {
        let len = memory.len();
        Arc::new(Self { base: NonNull::from(memory).cast(), len, free: Mutex::new(BTreeMap::from([(0, len)])) })
    }

    /// The lowest free stretch that fits, so that loans made in a row tend to be adjacent and the cache stays warm.
    pub fn take(self: &Arc<Self>, len: usize) -> Option<Region> {
        if len == 0 {
            return Some(Region::default());
        }
        let size = len.checked_next_multiple_of(GRAIN)?;
        let mut free = lock(&self.free);
        let (&start, &end) = free.iter().find(|&(start, end)| end - start >= size)?;
        free.remove(&start);
        if start + size < end {
            free.insert(start + size, end);
        }
        let loan = Arc::new(Loan { pool: self.clone(), range: start..start + size });
        // SAFETY: the range was free and is within memory that is initialised and lives for ever. It is free again only
        // when the loan is dropped.
        Some(unsafe { Region::from_raw_parts(self.base.add(start), len, loan) })
    }

    /// If these bytes are the pool's, a pointer to them that may run on into the next loan.
    pub fn find(&self, start: NonNull<u8>, len: usize) -> Option<NonNull<u8>> {
        let offset = start.addr().get().checked_sub(self.base.addr().get())?;
        (offset.checked_add(len)? <= self.len).then(|| self.base.with_addr(start.addr()))
    }

    #[cfg(test)]
    pub fn is_lent(&self, addresses: &Range<usize>) -> bool {
        let base = self.base.addr().get();
        let is_apart = |(start, end): (&usize, &usize)| addresses.end <= base + start || base + end <= addresses.start;
        base <= addresses.start && addresses.end <= base + self.len && lock(&self.free).iter().all(is_apart)
    }

    #[cfg(test)]
    pub fn lent(&self) -> usize {
        self.len - lock(&self.free).iter().map(|(start, end)| end - start).sum::<usize>()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut free = lock(&self.pool.free);
        let end = free.remove(&self.range.end).unwrap_or(self.range.end);
        let before = free.range(..self.range.start).next_back().filter(|&(_, &end)| end == self.range.start);
        let start = before.map_or(self.range.start, |(&start, _)| start);
        free.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loans_never_overlap_and_all_come_back_as_one_stretch() {
        let len = 64 * GRAIN;
        let pool = Pool::new(vec![0; len].leak());
        let mut random = fastrand::Rng::with_seed(1);
        let mut loans: Vec<(u8, Region)> = Vec::new();
        for _ in 0..5000 {
            if let Some(mut region) = pool.take(random.usize(..9 * GRAIN)) {
                let mark = random.u8(..);
                region.fill(mark);
                loans.push((mark, region));
            } else {
                let (mark, region) = loans.swap_remove(random.usize(..loans.len()));
                assert!(region.iter().all(|&byte| byte == mark));
            }
        }
        loans.clear();
        assert!(pool.take(len + 1).is_none() && pool.take(usize::MAX).is_none());
        assert!(pool.take(len).is_some());
    }

    #[test]
    fn a_loan_lasts_until_its_last_part_is_dropped() {
        let pool = Pool::new(vec![0; GRAIN].leak());
        let tail = pool.take(GRAIN).unwrap().split_off(1);
        assert!(pool.take(1).is_none());
        drop(tail);
        assert_eq!(pool.lent(), 0);
    }
}
