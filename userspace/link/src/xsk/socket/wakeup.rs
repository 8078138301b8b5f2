//! When to wake a zero-copy driver. Some, such as ENA, ask for that whenever they are idle, so a caller that always obeyed
//! would make a system call in every spin.

/// Where a ring stood when the driver was last woken for it.
#[derive(Default)]
pub(super) struct Wakeup<P>(Option<P>);

impl<P: Copy + PartialEq> Wakeup<P> {
    /// Only if the driver asks, and the ring has moved since.
    #[inline]
    pub(super) fn is_due(&mut self, is_asked: bool, position: P) -> bool {
        is_asked && self.0.replace(position) != Some(position)
    }

    /// The last one may have come to nothing.
    #[inline]
    pub(super) fn forget(&mut self) {
        self.0 = None;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_driver_is_woken_once_for_each_piece_of_news_even_if_it_asks_late() {
        let mut wakeup = super::Wakeup::default();
        let spins = [(true, 0), (true, 0), (false, 32), (true, 32), (true, 32), (true, 64)];
        assert_eq!(spins.map(|(asks, at)| wakeup.is_due(asks, at)), [true, false, false, true, false, true]);
        wakeup.forget();
        assert!(wakeup.is_due(true, 64));
    }
}
