use std::thread;
use std::time::Duration;

use braid::Region;

use super::*;
use crate::Error;
use crate::limits::WINDOW;

#[test]
fn a_message_that_is_too_long_fails_with_both_lengths_and_stays_inside_the_buffer() {
    for (len, capacity) in [(9, 8), (SEGMENT, 8), (3 * SEGMENT, 8), (3 * SEGMENT, SEGMENT), (WINDOW + 9, WINDOW)] {
        let (test, (left, right, _groups)) = (roomy(1), pipes());
        let message = noise(0, len);
        let (send, recv) =
            (left.send(0, test.holding(&message)), right.recv(0, test.expecting(capacity, &message[..capacity])));
        settle([&send, &recv]);
        let lengths = format!("a message of {len} bytes met a receive of {capacity} bytes");
        let error = recv.wait().unwrap_err();
        assert!(matches!(error, Error::TooLong { .. }) && error.to_string().contains(&lengths), "{error}");
        // A send of one segment is done if all of it is acknowledged before the receiver's refusal comes.
        match send.wait() {
            Ok(_) => assert!(len <= SEGMENT, "{len}"),
            Err(error) => assert!(error.to_string().contains(&lengths), "{error}"),
        }
        test.assert_clean();
    }
}

#[test]
fn a_fault_of_either_device_reaches_the_receiver_and_gives_every_buffer_back() {
    let groups = groups(2);
    let message = noise(0, WINDOW + 2 * SEGMENT);
    for seed in 0..16 {
        let [left, right] = [0, 1].map(|rank| Pipe::new(channel(&groups[rank], seed as u32)));
        let tests = [0, 1].map(|_| TestGpu::new(seed, (seed as usize & 4) * 8 * SEGMENT, 2 * BOUNCE));
        let mut faulty = tests[seed as usize & 1].state();
        *(if seed & 2 == 0 { &mut faulty.refuses } else { &mut faulty.fails }) = Some(seed as usize >> 3);
        drop(faulty);
        // Were the channel left open, the second message's segments would fill the first one's receive.
        let sends = [&message, &noise(1, message.len())].map(|bytes| left.send(0, tests[0].holding(bytes)));
        let recv = right.recv(0, tests[1].expecting(message.len(), &message));
        settle(sends.iter().chain([&recv]));
        let error = recv.wait().unwrap_err();
        assert!(error.to_string().contains("an injected fault"), "{error}");
        let [_, second] = sends;
        assert!(second.wait().unwrap_err().to_string().contains("an injected fault"));
        tests.iter().for_each(TestGpu::assert_clean);
    }
}

#[test]
fn closing_waits_for_started_copies_and_fails_everything_on_both_ends() {
    let (test, (left, right, _groups)) = (roomy(2), pipes());
    let message = noise(0, 2 * WINDOW);
    test.state().paused = true;
    let mut requests = vec![
        left.recv(0, test.expecting(message.len(), &message)),
        left.send(1, test.holding(&message)),
        left.send(2, test.after(test.holding(&message), 1)),
        left.recv(3, test.expecting(8, b"")),
        left.recv(4, host(b"unmatched")),
    ];
    let remote = right.send(0, host(&message));
    until(|| {
        !remote.test()
            && !requests[0].test()
            && test.state().copies.iter().any(|&(way, _)| way == crate::device::Direction::Up)
    });
    thread::scope(|scope| {
        let closing = scope.spawn(|| left.close("enough"));
        settle([&remote]);
        assert!(!closing.is_finished());
        test.state().paused = false;
    });
    assert!(requests.iter().all(|request| request.is_done()));
    test.assert_clean();
    requests.extend([remote, left.send(5, test.holding(&message)), left.recv(5, test.expecting(8, b""))]);
    for request in requests {
        let error = request.wait().unwrap_err();
        assert!(error.to_string().contains("enough"), "{error}");
    }
    test.assert_clean();
}

#[test]
fn a_message_that_has_arrived_outlives_its_sender() {
    let (test, (left, right, mut groups)) = (roomy(3), pipes());
    let message = noise(0, 3 * SEGMENT);
    test.state().paused = true;
    let [arrived, never] = [0, 1].map(|_| right.recv(0, test.expecting(message.len(), &message)));
    let send = left.send(0, host(&message));
    until(|| !arrived.test() && send.test());
    drop(groups.remove(0));
    assert!(matches!(never.wait(), Err(Error::Transport(braid::Error::Peer { .. }))));
    test.state().paused = false;
    assert!(contents(&test, &arrived.wait().unwrap()) == message);
    test.assert_clean();
}

#[test]
fn dropping_a_pipe_waits_for_its_copies() {
    let (test, (left, _right, groups)) = (roomy(4), pipes());
    drop((left.send(0, test.holding(&noise(0, WINDOW))), left));
    drop(groups);
    assert!(!test.state().copies.is_empty());
    test.assert_clean();
}

#[test]
fn a_copy_that_never_ends_is_an_error_and_no_buffer_is_copied_again() {
    let test = roomy(5);
    let region = test.holding(b"data");
    let mut state = test.state();
    (state.paused, state.patience) = (true, Some(Duration::ZERO));
    drop(state);
    assert!(matches!(region.read(), Err(Error::Stuck)));
    assert!(matches!(region.write(b"more"), Err(Error::Stuck)));
    assert_eq!(test.state().copies.len(), 1);
}

#[test]
fn a_tag_that_is_too_large_is_refused_and_the_pipe_goes_on() {
    let (left, right, _groups) = pipes();
    assert!(left.send(HEADERS, host(b"a")).wait().unwrap_err().to_string().starts_with("tag 1073741824 is too large"));
    let _send = left.send(HEADERS - 1, host(b"b"));
    assert_eq!(right.recv(HEADERS - 1, host(b"..")).wait().unwrap().len, 1);
}

#[test]
fn mutated_headers_and_segments_never_panic_hang_or_overrun() {
    let (test, groups) = (roomy(6), groups(2));
    let message = noise(0, 3 * SEGMENT);
    let mut refused = 0;
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed.into());
        let (forger, pipe) = (channel(&groups[0], seed), Pipe::new(channel(&groups[1], seed)));
        let mut header = [0u64.to_le_bytes(), (2 * SEGMENT as u64).to_le_bytes()].concat();
        let mut lengths = [SEGMENT; 2];
        match random.u32(..4) {
            0 => header[random.usize(..16)] ^= 1 << random.u32(..8),
            1 => header.resize(random.usize(..20), 0),
            _ => lengths[random.usize(..2)] = SEGMENT - 2 + random.usize(..5),
        }
        let recv = pipe.recv(0, test.expecting(2 * SEGMENT, &message[..2 * SEGMENT]));
        let parts = [(HEADERS, &header[..]), (0, &message[..lengths[0]]), (BODIES, &message[SEGMENT..][..lengths[1]])];
        let [header, head, _] = parts.map(|(tag, bytes)| forger.send(tag, Region::copy_of(bytes).unwrap()));
        // A forger may also just stop, which looks like a late peer until it closes.
        until(|| (recv.test() || head.is_done()) && header.is_done());
        (0..20).for_each(|_| thread::sleep(Duration::from_micros(if recv.test() { 0 } else { 100 })));
        forger.close("");
        settle([&recv]);
        refused += usize::from(matches!(recv.wait(), Err(Error::Refused(_) | Error::TooLong { .. })));
        test.assert_clean();
    }
    assert!(refused > 10, "only {refused} were refused");
}
