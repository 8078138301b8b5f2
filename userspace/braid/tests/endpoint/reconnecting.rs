//! Talking again after a time-out.

use std::sync::{Arc, Mutex};

use braid::{Group, PeerState, Rank};

use super::*;

/// While a test holds this, an engine that combines a message hears nothing.
static STALL: Mutex<()> = Mutex::new(());

/// Makes `left` give `right` up, once `right` holds an unreceived message with tag 5.
fn time_out(left: &Endpoint, right: &Endpoint) {
    let (out, back) = channels(left, right);
    succeeds(out.send(5, Region::copy_of(b"old").unwrap()));
    let stall = STALL.lock().unwrap();
    let _stalling = back.recv_with(1, Region::zeroed(1).unwrap(), |_, _| drop(STALL.lock()));
    let error = fails(out.send(1, Region::zeroed(1).unwrap()));
    drop(stall);
    assert!(matches!(error, Error::Peer { failure: PeerFailure::Silent(_), .. }), "{error}");
    let deadline = std::time::Instant::now() + PATIENCE;
    while right.peers()[0].state != PeerState::Ended {
        assert!(std::time::Instant::now() < deadline, "the peer was never told");
        thread::sleep(Duration::from_millis(5));
    }
    fails(out.send(0, Region::default()));
}

fn impatient_pair(shm: bool, encrypt: bool) -> [Arc<Endpoint>; 2] {
    let mut config = config();
    config.engines = 2;
    (config.peer_timeout, config.shm, config.encrypt) = (Duration::from_secs(1), Some(shm), encrypt);
    [(); 2].map(|()| Arc::new(Endpoint::listen(&config).unwrap()))
}

#[test]
fn a_new_group_works_after_a_time_out_on_every_link_and_gets_nothing_of_the_old() {
    for (shm, encrypt) in [(false, false), (false, true), (true, false)] {
        let ends = impatient_pair(shm, encrypt);
        let members = [0, 1].map(|rank| (Rank(rank), ends[rank].address()));
        let old = ends.clone().map(|end| Group::over(end, &members).unwrap());
        let channel = |group: &Group| group.connection(Rank(1 - group.rank().0)).unwrap().channel(0);
        let stale = old.each_ref().map(channel);
        time_out(&ends[0], &ends[1]);

        let [out, back] = old.each_ref().map(|group| channel(&group.subgroup(&[Rank(0), Rank(1)]).unwrap()));
        let sending = out.send(5, pattern(300_000, 1));
        assert_eq!(succeeds(back.recv(5, Region::zeroed(300_000).unwrap())), pattern(300_000, 1)[..]);
        succeeds(sending);
        assert!(fails(stale[1].recv(6, Region::default())).to_string().contains("no answer"));
    }
}

#[test]
fn further_engines_start_afresh_with_the_connection() {
    let [left, right] = impatient_pair(false, false);
    let trade = || (0..3).for_each(|_| crate::ways::trade(&left, &right));
    trade();
    left.connect(&right.address()).unwrap().channel(1).close("only on the old connection");
    time_out(&left, &right);
    fails(right.connect(&left.address()).unwrap().channel(0).recv(6, Region::default()));
    trade();
    let (out, back) = (left.connect(&right.address()).unwrap(), right.connect(&left.address()).unwrap());
    let sending = out.channel(1).send(0, pattern(4 << 20, 3));
    assert!(succeeds(back.channel(1).recv(0, Region::zeroed(4 << 20).unwrap())) == *pattern(4 << 20, 3));
    succeeds(sending);
}

#[test]
fn a_caller_that_connects_for_each_message_skips_none() {
    let [left, right] = impatient_pair(false, false);
    time_out(&left, &right);
    succeeds(left.connect(&right.address()).unwrap().channel(0).send(5, Region::copy_of(b"new").unwrap()));
    for expected in [b"old", b"new"] {
        let channel = right.connect(&left.address()).unwrap().channel(0);
        assert_eq!(succeeds(channel.recv(5, Region::zeroed(3).unwrap())), expected);
    }
}
