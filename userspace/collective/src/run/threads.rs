//! Tells threads that race on a communicator from ranks that merely use it on different threads.
//!
//! One rank may well call from a helper thread where another calls from its main one. But if each of the two also has a
//! busy thread with the other's name, both run both threads, and their calls have crossed.

use std::collections::HashMap;

use braid::Rank;

/// A rank shows its caller's name, and those of up to 63 other threads. The caller's fills the rest.
pub(super) type Names = [u64; 64];

pub(super) fn names(caller: u64, others: impl Iterator<Item = u64>) -> Names {
    let (mut names, mut count) = ([caller; 64], 1);
    for other in others {
        if count < names.len() && !names[..count].contains(&other) {
            (names[count], count) = (other, count + 1);
        }
    }
    names
}

pub(super) fn crossed(by_rank: &[Names]) -> Option<[Rank; 2]> {
    let mut seen = HashMap::new();
    for (rank, [caller, others @ ..]) in by_rank.iter().enumerate() {
        for other in others.iter().filter(|&other| other != caller) {
            if let Some(&first) = seen.get(&(other, caller)) {
                return Some([first, Rank(rank)]);
            }
            seen.entry((caller, other)).or_insert(Rank(rank));
        }
    }
    None
}
