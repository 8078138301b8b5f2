//! Sends and receives.

use std::time::Duration;

use braid::{Rank, Region};
use braid_collective::{DataType, Error, Request};

use crate::{PATIENCE, among, block, in_groups, on_ranks};

fn message(from: usize, tag: u32, len: usize) -> Region {
    Region::copy_of(&block(from, tag as usize % 7, len).collect::<Vec<_>>()).unwrap()
}

fn room(len: usize) -> Region {
    Region::zeroed(len).unwrap()
}

#[test]
fn a_batch_of_any_sizes_completes_in_any_order_of_posting() {
    let kinds = [(0, 0), (1, 5), (9, 70_000), (i32::MAX as u32, 2_000_000)];
    on_ranks(3, |rank, communicator| {
        let messenger = communicator.messenger();
        let mut batch: Vec<_> =
            (0..3).flat_map(|peer| kinds.map(|kind| [(true, peer, kind), (false, peer, kind)])).flatten().collect();
        fastrand::Rng::with_seed(rank as u64).shuffle(&mut batch);
        let post = |&(sends, peer, (tag, len))| match sends {
            true => messenger.send(Rank(peer), tag, message(rank, tag, len)),
            false => messenger.recv(Some(Rank(peer)), tag, room(len)),
        };
        let requests = batch.iter().map(post).collect();
        communicator.barrier().unwrap();
        for ((sends, peer, (tag, len)), delivery) in batch.iter().zip(Request::wait_all(requests, PATIENCE).unwrap()) {
            assert!(
                delivery.peer.0 == *peer && *delivery.region == *message(if *sends { rank } else { *peer }, *tag, *len)
            );
        }
        communicator.barrier().unwrap();
    });
}

#[test]
fn a_receive_from_any_rank_goes_on_while_its_thread_is_in_a_collective() {
    on_ranks(4, |rank, communicator| {
        let messenger = communicator.messenger();
        if rank > 0 {
            messenger.send(Rank(0), 3, message(rank, 3, 200_000)).wait(PATIENCE).unwrap();
            return communicator.barrier().unwrap();
        }
        let requests = (1..4).map(|_| messenger.recv(None, 3, room(200_000))).collect();
        communicator.barrier().unwrap();
        let deliveries = Request::wait_all(requests, PATIENCE).unwrap();
        assert!(deliveries.iter().all(|it| *it.region == *message(it.peer.0, 3, 200_000)));
        assert_eq!(deliveries.iter().map(|it| 1 << it.peer.0).sum::<u32>(), 0b1110);
    });
}

#[test]
fn one_senders_backlog_does_not_keep_another_from_a_receive_from_any_rank() {
    const BACKLOG: usize = 20;
    on_ranks(3, |rank, communicator| {
        let messenger = communicator.messenger();
        if rank > 0 {
            Request::wait_all((0..BACKLOG).map(|_| messenger.send(Rank(0), 0, room(1))).collect(), PATIENCE).unwrap();
        }
        communicator.barrier().unwrap();
        let next_sender = |_| messenger.recv(None, 0, room(1)).wait(PATIENCE).unwrap().peer.0;
        let senders: Vec<_> = (0..2 * BACKLOG).filter(|_| rank == 0).map(next_sender).collect();
        communicator.barrier().unwrap();
        assert!(rank > 0 || [1, 2].iter().all(|sender| senders[..BACKLOG].contains(sender)), "{senders:?}");
    });
}

#[test]
fn messages_meet_named_and_unnamed_receives_in_the_order_of_posting() {
    on_ranks(3, |rank, communicator| {
        let messenger = communicator.messenger();
        let receive = |index: usize| messenger.recv((!index.is_multiple_of(3)).then_some(Rank(2)), 0, room(1));
        let early: Vec<_> = (0..100).filter(|_| rank == 0).map(receive).collect();
        communicator.barrier().unwrap();
        if rank == 2 {
            (0..200).for_each(|index| drop(messenger.send(Rank(0), 0, Region::copy_of(&[index]).unwrap())));
        } else if rank == 0 {
            let deliveries = Request::wait_all(early.into_iter().chain((100..200).map(receive)).collect(), PATIENCE);
            assert!(deliveries.unwrap().iter().map(|it| it.region[0]).eq(0..200));
        }
    });
}

#[test]
fn a_receiver_may_leave_the_moment_it_has_its_message() {
    in_groups(2, |rank, group| {
        for (channel, len) in (1..).zip([8, 100_000].repeat(20)) {
            let messenger = among(&group, 0..2, channel).messenger();
            let request = match rank {
                0 => messenger.send(Rank(1), 0, message(0, 0, len)),
                _ => messenger.recv(Some(Rank(0)), 0, room(len)),
            };
            assert!(*request.wait(PATIENCE).unwrap().region == *message(0, 0, len));
        }
    });
}

#[test]
fn a_wrong_length_fails_both_ends_showing_both() {
    in_groups(2, |rank, group| {
        for (channel, (sent, expected)) in (1..).zip([(12, 34), (34, 12), (123_456, 654_321), (654_321, 123_456)]) {
            let mut communicator = among(&group, 0..2, channel);
            let request = match rank {
                0 => communicator.messenger().send(Rank(1), 0, room(sent)),
                _ => communicator.messenger().recv(None, 0, room(expected)),
            };
            let error = request.wait(PATIENCE).and_then(|_| communicator.barrier()).unwrap_err().to_string();
            assert!(error.contains(&format!("{sent} bytes")) && error.contains(&format!(" {expected} ")), "{error}");
        }
    });
}

#[test]
fn a_receive_that_nobody_answers_ends_with_the_reason() {
    in_groups(3, |rank, group| {
        let [mut bystander, named, unnamed, deserted] = [1, 2, 3, 4].map(|channel| among(&group, [2, 1, 0], channel));
        // A close reaches only the ranks that are connected.
        bystander.gather(&[], &mut [&mut [][..], &mut [], &mut []], DataType::U8, Rank(2)).unwrap();
        let deserted = Some(deserted).filter(|_| rank == 0);
        if let Some(deserted) = deserted {
            let soon = Some(Duration::from_millis(50));
            let missing = |outcome| match outcome {
                Err(Error::TimedOut { missing, .. }) => missing,
                other => panic!("{other:?}"),
            };
            assert_eq!(missing(named.messenger().recv(Some(Rank(0)), 0, room(1)).wait(soon)), [Rank(2)]);
            assert_eq!(missing(unnamed.messenger().recv(None, 0, room(1)).wait(soon)), [Rank(1), Rank(2)]);
            let error = deserted.messenger().recv(None, 0, room(1)).wait(PATIENCE).unwrap_err();
            assert!(matches!(error, Error::Transport(_)), "{error}");
        }
        bystander.barrier().unwrap();
    });
}

#[test]
fn a_bad_peer_or_tag_is_refused() {
    in_groups(1, |_, group| {
        for (channel, (peer, tag, cause)) in (1..).zip([(1, 0, "ranks are 0 to 0"), (0, 1 << 31, "too large")]) {
            let request = among(&group, [0], channel).messenger().send(Rank(peer), tag, room(1));
            assert!(request.is_done() && request.wait(None).unwrap_err().to_string().contains(cause));
        }
    });
}
