//! Classes and sets of paths, as an endpoint's owner and its scheduler set them.

use std::sync::mpsc::{Sender, channel};

use braid::Class;
use braid::policy::Builtin;

use super::*;

/// Tells the class of each chunk.
struct Witness(Builtin, Sender<Class>);

impl Policy for Witness {
    fn chunk_size(&mut self, lane: &Lane) -> Permit {
        let _ = self.1.send(lane.class);
        self.0.chunk_size(lane)
    }

    fn choose_path(&mut self, paths: &mut Paths) -> PathId {
        self.0.choose_path(paths)
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        self.0.on_ack(lane, feedback);
    }
}

fn pass(from: &Channel, to: &Channel) {
    let (receiving, sending) = (to.recv(0, Region::zeroed(300_000).unwrap()), from.send(0, pattern(300_000, 1)));
    assert_eq!(succeeds(receiving), succeeds(sending));
}

#[test]
fn the_class_comes_from_the_settings_then_the_connection_then_the_endpoint() {
    let (witness, seen) = channel();
    let mut config = config();
    config.class = Class::Low;
    let left = Endpoint::listen_with(&config, move || Witness(Builtin::default(), witness.clone())).unwrap();
    let right = endpoint();
    let (there, back) = channels(&left, &right);
    let last_class = || {
        pass(&there, &back);
        seen.try_iter().last()
    };
    assert_eq!((last_class(), left.class()), (Some(Class::Low), Class::Low));
    left.connect(&right.address()).unwrap().set_class(Class::High);
    assert_eq!((last_class(), left.class()), (Some(Class::High), Class::Low));
    left.set_class(Class::Background);
    assert_eq!((last_class(), left.class()), (Some(Class::Background), Class::Background));
}
