//! The cache of memory registrations.
//!
//! A registration names physical pages, so one that outlived its memory would silently move the wrong bytes. Entries are
//! therefore found by the memory's owner, never by address alone: memory that is freed and allocated again has another.

use std::ops::Range;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use crate::RdmaError;
use crate::verbs::MemoryRegion;

/// Memory is registered in spans of up to about this much around what is needed: few calls for a pipeline's segments,
/// and none that holds the engine up for more than a few milliseconds.
const SPAN: u64 = 8 << 20;

/// Keys to some memory, good for as long as this and the memory both live.
#[derive(Clone)]
pub struct Registration(pub(crate) Arc<MemoryRegion>);

impl Registration {
    /// What lets a peer write there.
    pub fn remote_key(&self) -> u32 {
        self.0.rkey
    }
}

struct Entry<T> {
    range: Range<u64>,
    writable: bool,
    keys: Arc<T>,
}

/// The weak reference keeps another owner from getting the same address.
type Owned<T> = (Weak<dyn Send + Sync>, Vec<Entry<T>>);

/// `T` is what registering gives.
pub(crate) struct Registry<T> {
    by_owner: FxHashMap<usize, Owned<T>>,
}

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self { by_owner: FxHashMap::default() }
    }
}

impl<T> Registry<T> {
    /// Keys to `part` of the memory `whole`, which stays allocated for as long as `owner` lives.
    pub fn get(
        &mut self,
        owner: &Arc<dyn Send + Sync>,
        whole: Range<u64>,
        part: Range<u64>,
        writable: bool,
        mut register: impl FnMut(&Range<u64>) -> Result<T, RdmaError>,
    ) -> Result<Arc<T>, RdmaError> {
        let id = Arc::as_ptr(owner).addr();
        let serves = |entry: &&Entry<T>| {
            entry.range.start <= part.start && part.end <= entry.range.end && entry.writable >= writable
        };
        if let Some(entry) = self.by_owner.get(&id).and_then(|(_, entries)| entries.iter().find(serves)) {
            return Ok(entry.keys.clone());
        }
        self.sweep();
        let start = part.start - (part.start - whole.start) % SPAN;
        let span = start..whole.end.min(start + (part.end - start).next_multiple_of(SPAN));
        let (range, keys) = match register(&span) {
            Ok(keys) => (span, keys),
            Err(_) => {
                // Locked memory may be short, so keep only what is in use and ask for only what is needed.
                self.by_owner
                    .values_mut()
                    .for_each(|(_, entries)| entries.retain(|entry| Arc::strong_count(&entry.keys) > 1));
                (part.clone(), register(&part)?)
            }
        };
        let keys = Arc::new(keys);
        let (_, entries) = self.by_owner.entry(id).or_insert_with(|| (Arc::downgrade(owner), Vec::new()));
        entries.push(Entry { range, writable, keys: keys.clone() });
        Ok(keys)
    }

    /// Unpins memory that has been freed.
    pub fn sweep(&mut self) {
        self.by_owner.retain(|_, (owner, _)| owner.strong_count() > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: Range<u64> = 1000..1000 + 3 * SPAN;

    fn owner() -> Arc<dyn Send + Sync> {
        Arc::new(())
    }

    fn get(
        registry: &mut Registry<Range<u64>>,
        owner: &Arc<dyn Send + Sync>,
        part: Range<u64>,
        writable: bool,
    ) -> Arc<Range<u64>> {
        registry.get(owner, WHOLE, part, writable, |range| Ok(range.clone())).unwrap()
    }

    #[test]
    fn neighbouring_parts_share_a_registration_that_stays_within_the_whole() {
        let (mut registry, owner) = (Registry::default(), owner());
        let first = get(&mut registry, &owner, 2000..3000, true);
        assert_eq!(*first, 1000..1000 + SPAN);
        assert!(Arc::ptr_eq(&first, &get(&mut registry, &owner, 5000..6000, false)));
        assert_eq!(*get(&mut registry, &owner, 2 * SPAN..WHOLE.end, false), 1000 + SPAN..WHOLE.end);
    }

    #[test]
    fn keys_for_reading_are_not_given_out_for_writing() {
        let (mut registry, owner) = (Registry::default(), owner());
        let reading = get(&mut registry, &owner, 2000..3000, false);
        assert!(!Arc::ptr_eq(&reading, &get(&mut registry, &owner, 2000..3000, true)));
    }

    #[test]
    fn memory_that_is_freed_and_allocated_at_the_same_address_is_registered_anew() {
        let mut registry = Registry::default();
        let stale = Arc::downgrade(&get(&mut registry, &owner(), 2000..3000, true));
        assert_eq!(stale.strong_count(), 1);
        get(&mut registry, &owner(), 2000..3000, true);
        assert_eq!(stale.strong_count(), 0);
    }

    #[test]
    fn when_locked_memory_is_short_idle_registrations_make_way() {
        let (mut registry, owners) = (Registry::default(), [owner(), owner(), owner()]);
        let idle = Arc::downgrade(&get(&mut registry, &owners[0], 2000..3000, true));
        let busy = get(&mut registry, &owners[1], 2000..3000, true);
        let tight =
            |range: &Range<u64>| if idle.strong_count() == 0 { Ok(range.clone()) } else { Err(RdmaError::NoDevice) };
        assert_eq!(*registry.get(&owners[2], WHOLE, 2000..3000, true, tight).unwrap(), 2000..3000);
        assert!(Arc::ptr_eq(&busy, &get(&mut registry, &owners[1], 2000..3000, true)));
    }
}
