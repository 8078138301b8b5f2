//! The public API, between endpoints on loopback.

mod classes;
mod groups;
mod reconnecting;
mod shards;
mod ways;

use std::net::UdpSocket;
use std::thread;
use std::time::Duration;

use braid::policy::{Feedback, Lane, PathId, Paths, Permit, Policy};
use braid::{Address, Channel, Config, Endpoint, Error, PeerFailure, Region, Transfer};

/// Far longer than anything here takes, so that a hang fails instead.
const PATIENCE: Duration = Duration::from_secs(60);

fn config() -> Config {
    let mut config = Config::default();
    config.ifname = Some("lo".into());
    config.paths = 8;
    config.shm = Some(false);
    config
}

fn endpoint() -> Endpoint {
    Endpoint::listen(&config()).unwrap()
}

fn channels(left: &Endpoint, right: &Endpoint) -> (Channel, Channel) {
    let channel = |from: &Endpoint, to: &Endpoint| from.connect(&to.address()).unwrap().channel(0);
    (channel(left, right), channel(right, left))
}

fn pattern(len: usize, seed: u64) -> Region {
    let mut region = Region::zeroed(len).unwrap();
    fastrand::Rng::with_seed(seed).fill(&mut region);
    region
}

fn succeeds(transfer: Transfer) -> Vec<u8> {
    assert!(transfer.wait_for(PATIENCE));
    let done = transfer.wait().unwrap();
    done.region[..done.len].to_vec()
}

fn fails(transfer: Transfer) -> Error {
    assert!(transfer.wait_for(PATIENCE));
    transfer.wait().unwrap_err().error
}

#[test]
fn posts_made_together_leave_at_the_end_even_of_a_panic() {
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    let mut sends = Vec::new();
    let post = || {
        sends.extend((0..3).map(|tag| out.send(tag, pattern(100, tag.into()))));
        std::panic::resume_unwind(Box::new(()))
    };
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| left.together::<()>(post))).is_err());
    sends.push(out.send(3, pattern(100, 3)));
    // Nobody waits on the sender meanwhile.
    for tag in 0..4 {
        assert!(succeeds(back.recv(tag, Region::zeroed(100).unwrap())) == *pattern(100, tag.into()));
    }
    sends.into_iter().for_each(|send| drop(succeeds(send)));
}

#[test]
fn messages_of_every_size_arrive_whole_in_larger_receives() {
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    for len in [0, 1, 127, 1024, 9000, 65_536, 65_537, (8 << 20) + 3] {
        let sending = out.send(1, pattern(len, 5));
        assert!(succeeds(back.recv(1, Region::zeroed(len + 9).unwrap())) == *pattern(len, 5), "{len} bytes");
        succeeds(sending);
    }
}

#[test]
fn a_listener_accepts_a_peer_that_has_only_its_address_as_text() {
    let (server, client) = (endpoint(), endpoint());
    assert!(matches!(server.accept(Duration::from_millis(10)), Err(Error::AcceptTimedOut(_))));
    let address: Address = server.address().to_string().parse().unwrap();
    let sending = client.connect(&address).unwrap().channel(3).send(0, pattern(100, 1));
    let connection = server.accept(PATIENCE).unwrap();
    assert_eq!(connection.peer(), client.address());
    assert_eq!(succeeds(connection.channel(3).recv(0, Region::zeroed(100).unwrap())), *pattern(100, 1));
    succeeds(sending);
}

#[test]
fn transfers_finish_while_nobody_waits() {
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    // A wait first, so that the background threads have to take over again.
    drop(out.send(0, Region::default()));
    succeeds(back.recv(0, Region::default()));
    let transfers = [back.recv(1, Region::zeroed(4 << 20).unwrap()), out.send(1, pattern(4 << 20, 2))];
    let finished = (0..PATIENCE.as_millis()).any(|_| {
        thread::sleep(Duration::from_millis(1));
        transfers.iter().all(Transfer::is_done)
    });
    assert!(finished);
}

#[test]
fn combine_sees_each_byte_once_whether_the_message_came_early_or_late() {
    fn add(destination: &mut [u8], arrived: &[u8]) {
        destination.iter_mut().zip(arrived).for_each(|(sum, byte)| *sum = sum.wrapping_add(*byte));
    }
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    for (len, early) in [(60_000, true), (60_000, false), (1 << 20, false)] {
        let sending = out.send(0, pattern(len, 1));
        assert!(!early || sending.wait_for(PATIENCE));
        let mut expected = pattern(len, 2);
        add(&mut expected, &pattern(len, 1));
        assert!(succeeds(back.recv_with(0, pattern(len, 2), add)) == *expected);
    }
}

#[test]
fn many_threads_share_one_endpoint() {
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    thread::scope(|scope| {
        for tag in 0..6 {
            let (out, back) = (&out, &back);
            let len = move |round: u64| [0, 64, 70_000][(round as usize + tag as usize) % 3];
            scope.spawn(move || {
                for round in 0..200 {
                    succeeds(out.send(tag, pattern(len(round), round)));
                    assert!(succeeds(out.recv(tag, Region::zeroed(70_000).unwrap())) == *pattern(len(round), round));
                }
            });
            scope.spawn(move || {
                for _ in 0..200 {
                    let echo = succeeds(back.recv(tag, Region::zeroed(70_000).unwrap()));
                    succeeds(back.send(tag, Region::copy_of(&echo).unwrap()));
                }
            });
        }
    });
}

#[test]
fn wait_any_finds_the_finished_transfer_even_on_another_endpoint() {
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    let (never, soon) = (out.recv(9, Region::default()), back.recv(1, Region::default()));
    drop(out.send(1, Region::default()));
    assert_eq!(braid::wait_any(&[&never, &soon]), Some(1));
    assert_eq!(braid::wait_any(&[]), None);
}

#[test]
fn a_message_too_long_for_its_receive_fails_it_untouched_and_the_channel_goes_on() {
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    let receiving = back.recv(0, pattern(10, 3));
    let sending = out.send(0, pattern(4 << 20, 4));
    let failed = receiving.wait().unwrap_err();
    assert!(matches!(failed.error, Error::TooLong { message: 0x40_0000, capacity: 10, .. }), "{failed}");
    assert_eq!(*failed.region, *pattern(10, 3));
    assert!(sending.wait_for(PATIENCE));

    drop(out.send(0, pattern(10, 5)));
    assert_eq!(succeeds(back.recv(0, failed.region)), *pattern(10, 5));
}

#[test]
fn dropping_an_endpoint_delivers_its_sends_and_fails_the_rest_on_both_ends() {
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    let (delivered, unanswered) = (back.recv(0, Region::zeroed(1 << 20).unwrap()), back.recv(1, Region::default()));
    let own = out.recv(0, Region::default());
    drop(out.send(0, pattern(1 << 20, 6)));
    drop(left);
    assert!(succeeds(delivered) == *pattern(1 << 20, 6));
    assert!(matches!(fails(unanswered), Error::Peer { failure: PeerFailure::Closed, .. }));
    assert!(matches!(fails(own), Error::Closed));
    assert!(matches!(fails(out.send(0, Region::default())), Error::Closed));
}

#[test]
fn the_first_cause_survives_a_long_chain_of_aborts() {
    let endpoints: Vec<_> = (0..12).map(|_| endpoint()).collect();
    let links: Vec<_> = endpoints.windows(2).map(|pair| channels(&pair[0], &pair[1])).collect();
    for (out, _) in &links {
        succeeds(out.send(0, Region::default()));
    }
    let mut cause = String::from("rank 0 ran out of memory");
    for (endpoint, (_, back)) in endpoints.iter().zip(&links) {
        endpoint.abort(&cause);
        cause = fails(back.recv(1, Region::default())).to_string();
    }
    assert!(cause.ends_with("gave up: rank 0 ran out of memory") && cause.matches("gave up").count() == 1, "{cause}");
}

#[test]
fn a_peer_that_never_answers_is_named_with_its_address_and_others_go_on() {
    let mut impatient = config();
    impatient.peer_timeout = Duration::from_secs(2);
    let (left, right) = (Endpoint::listen(&impatient).unwrap(), endpoint());
    let deaf = UdpSocket::bind("127.0.0.1:0").unwrap();
    let at = deaf.local_addr().unwrap();
    let address = format!("braid4/{at}/{}/0/{:016x}/{:032x}/0", at.port(), 1, 2).parse().unwrap();
    let error = fails(left.connect_named(&address, "rank 5").unwrap().channel(0).send(0, Region::default()));
    assert!(matches!(error, Error::Peer { failure: PeerFailure::Unreachable(_), .. }));
    assert!(error.to_string().starts_with(&format!("rank 5 ({at})")), "{error}");
    succeeds(channels(&left, &right).0.send(0, Region::default()));
}

#[test]
fn another_key_and_ones_own_address_are_refused_at_once() {
    let mut keyed = config();
    keyed.key = Some("secret".into());
    let (plain, first, second) = (endpoint(), Endpoint::listen(&keyed).unwrap(), Endpoint::listen(&keyed).unwrap());
    for error in [plain.connect(&first.address()), first.connect(&plain.address())].map(Result::unwrap_err) {
        assert!(error.to_string().contains("BRAID_KEY"), "{error}");
    }
    assert!(matches!(plain.connect(&plain.address()), Err(Error::Refused(_))));
    succeeds(channels(&first, &second).0.send(0, Region::default()));
}

#[test]
fn junk_at_the_port_is_counted_and_changes_nothing() {
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    let junk = UdpSocket::bind("127.0.0.1:0").unwrap();
    // The empty one is not junk: it checks a neighbour.
    for len in 0..=20 {
        junk.send_to(&pattern(len * 7, len as u64), right.address().socket_addr()).unwrap();
    }
    drop(out.send(0, pattern(5000, 1)));
    assert_eq!(succeeds(back.recv(0, Region::zeroed(5000).unwrap())), *pattern(5000, 1));
    assert_eq!(right.stats().packets_corrupt, 20);
}

#[test]
fn a_panic_in_combine_fails_the_endpoint_and_returns_every_region() {
    let (left, right) = (endpoint(), endpoint());
    let (out, back) = channels(&left, &right);
    let bystander = back.recv(1, pattern(8, 1));
    let receiving = back.recv_with(0, Region::zeroed(8).unwrap(), |_, _| panic!("bad kernel"));
    drop(out.send(0, pattern(8, 2)));
    assert!(fails(receiving).to_string().contains("bad kernel"));
    assert_eq!(*bystander.wait().unwrap_err().region, *pattern(8, 1));
    assert!(matches!(fails(back.send(0, Region::default())), Error::Engine(_)));
}

#[test]
fn a_wild_policy_cannot_break_a_message() {
    struct Wild(u64);
    impl Policy for Wild {
        fn chunk_size(&mut self, lane: &Lane) -> Permit {
            self.0 += 1;
            match self.0 % 3 {
                _ if lane.in_flight > 1 << 20 => Permit::Blocked,
                0 => Permit::Send(0),
                1 => Permit::Send(u64::MAX),
                _ => Permit::At(braid::policy::Instant::default()),
            }
        }
        fn choose_path(&mut self, _: &mut Paths) -> PathId {
            PathId(self.0 as u8)
        }
        fn on_ack(&mut self, _: &Lane, _: &Feedback) {}
    }
    let (left, right) = (Endpoint::listen_with(&config(), || Wild(0)).unwrap(), endpoint());
    let (out, back) = channels(&left, &right);
    drop(out.send(0, pattern(6 << 20, 7)));
    assert!(succeeds(back.recv(0, Region::zeroed(6 << 20).unwrap())) == *pattern(6 << 20, 7));
}

#[test]
fn a_closed_channel_gives_its_regions_back_at_once_and_tells_the_peer_why() {
    let (left, right) = (endpoint(), endpoint());
    let connection = left.connect(&right.address()).unwrap();
    let (doomed, far) = (connection.channel(1), right.connect_named(&left.address(), "rank 0").unwrap().channel(1));
    let pending = [doomed.send(0, pattern(1 << 20, 1)), doomed.recv(1, pattern(10, 1))];
    let waiting = far.recv(2, pattern(10, 1));
    doomed.close("out of memory");
    for transfer in pending {
        assert!(transfer.is_done());
        assert!(matches!(fails(transfer), Error::ChannelClosed(cause) if cause == "out of memory"));
    }
    let told = fails(waiting).to_string();
    assert!(told.starts_with("rank 0 (") && told.ends_with("gave up: out of memory"), "{told}");

    let (out, back) = channels(&left, &right);
    let sending = out.send(0, pattern(100, 2));
    assert_eq!(succeeds(back.recv(0, Region::zeroed(100).unwrap())), succeeds(sending));
}

#[test]
fn an_endpoints_ports_and_id_without_its_secret_let_nobody_in() {
    let mut impatient = config();
    impatient.peer_timeout = Duration::from_millis(500);
    let (stranger, own) = (Endpoint::listen(&impatient).unwrap(), endpoint());
    let text = own.address().to_string();
    let overheard = text.replace(text.split('/').nth(5).unwrap(), &"0".repeat(32)).parse().unwrap();
    let error = fails(stranger.connect(&overheard).unwrap().channel(0).send(0, Region::default()));
    assert!(matches!(error, Error::Peer { failure: PeerFailure::Unreachable(_), .. }), "{error}");
    assert!(own.peers().is_empty() && own.stats().packets_stray > 0);
}

#[test]
fn a_channels_cause_arrives_though_its_endpoint_is_dropped_at_once() {
    let (left, right) = (endpoint(), endpoint());
    left.connect(&right.address()).unwrap().channel(0).close("rank 7 is gone");
    drop(left);
    let error = fails(right.accept(PATIENCE).unwrap().channel(0).recv(0, Region::default()));
    assert!(error.to_string().ends_with("gave up: rank 7 is gone"), "{error}");
}
