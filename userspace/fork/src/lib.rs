//! What a forked child must not keep or use.
//!
//! A data loader's workers are forked and never call `exec`. They have none of their parent's threads, and its locks may
//! be held for ever, so code checks an [`Owner`] before it touches either. With their copies of its descriptors they would
//! keep a killed parent's ports, queues and file locks, so those are each a [`Descriptor`] or a [`Mapping`].

mod resources;

pub use resources::{Descriptor, Mapping, Owner};
