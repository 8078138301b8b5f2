//! The planner's levels and braid's classes, in both directions.

use braid_sched_client::message::Priority;

/// The class that serves each level, the first served first.
pub const CLASSES: [Priority; 3] = [Priority::High, Priority::Normal, Priority::Low];

/// `level` is of a plan with a level for each of [`CLASSES`].
pub fn class_of(level: usize) -> Priority {
    CLASSES[level.min(CLASSES.len() - 1)]
}

pub fn level_of(class: Priority) -> usize {
    CLASSES.iter().position(|&known| known == class).expect("every class has a level")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_planners_default_has_a_level_for_each_class() {
        assert_eq!(braid_sched::Options::default().levels, CLASSES.len());
        assert_eq!([Priority::High, Priority::Normal, Priority::Low].map(level_of), [0, 1, 2]);
    }
}
