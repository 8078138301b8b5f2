use braid_observe::record::{Outcome, Reason, Record};
use braid_observe::status::{Path, PathState, Peer, PeerState};

use super::finding::Cause;
use super::fixture::{call, job, lose, meet, pause, spray};
use super::*;

const ALL: &[usize] = &[0, 1, 2, 3];

fn findings(records: Vec<Record>) -> Vec<Finding> {
    examine(&run::separate(records)[0], &mut Vec::new())
}

fn causes(records: Vec<Record>) -> Vec<(Cause, Vec<usize>)> {
    findings(records).into_iter().map(|finding| (finding.cause, finding.ranks)).collect()
}

#[test]
fn ranks_that_take_turns_to_be_late_are_healthy() {
    let (mut records, mut rng) = (job(4), fastrand::Rng::with_seed(1));
    (0..200).for_each(|_| meet(&mut records, ALL, |_| rng.u64(1..100)));
    assert_eq!(causes(records), []);
}

#[test]
fn a_slow_half_of_the_ranks_is_named() {
    let mut records = job(4);
    (0..50).for_each(|_| meet(&mut records, ALL, |rank| if rank < 2 { 40 } else { 80 }));
    assert_eq!(causes(records), [(Cause::SlowRank, vec![2]), (Cause::SlowRank, vec![3])]);
}

#[test]
fn a_rank_that_only_passes_a_delay_on_is_not_blamed() {
    let mut records = job(4);
    for _ in 0..50 {
        [[0, 1], [2, 3]].iter().for_each(|pair| meet(&mut records, pair, |rank| if rank == 2 { 90 } else { 10 }));
        [[0, 2], [1, 3]].iter().for_each(|pair| meet(&mut records, pair, |_| 1));
    }
    assert_eq!(causes(records), [(Cause::SlowRank, vec![2])]);
}

#[test]
fn a_pause_is_a_fault_only_if_the_others_had_none() {
    for (others_us, expected) in [(0, vec![(Cause::SlowRank, vec![1])]), (4_000_000, vec![])] {
        let mut records = job(4);
        (0..4).for_each(|rank| pause(&mut records[rank], if rank == 1 { 5_000_000 } else { others_us }));
        assert_eq!(causes(records), expected);
    }
}

#[test]
fn the_rank_at_the_end_of_a_chain_of_waits_is_the_missing_one() {
    let mut records = job(4);
    call(&mut records[0], &[0, 1], 0, 9000, Outcome::Running);
    call(&mut records[1], &[1, 3], 0, 9000, Outcome::Running);
    assert_eq!(causes(records), [(Cause::MissingRank, vec![3])]);
}

#[test]
fn a_collective_that_has_only_just_begun_is_not_stuck() {
    let mut records = job(4);
    call(&mut records[0], ALL, 0, 20, Outcome::Running);
    assert_eq!(causes(records), []);
}

#[test]
fn groups_called_in_opposite_orders_are_a_mismatch() {
    let mut records = job(2);
    call(&mut records[0], &[0, 1], 0, 9000, Outcome::Running);
    call(&mut records[1], &[1, 0], 0, 9000, Outcome::Running);
    assert_eq!(causes(records), [(Cause::Mismatch, vec![0, 1])]);
}

#[test]
fn one_hosts_records_of_a_large_hung_job_blame_nobody() {
    let mut records = job(4);
    call(&mut records[0], ALL, 0, 9000, Outcome::Running);
    records.truncate(1);
    assert_eq!(causes(records), [(Cause::Hang, vec![])]);
}

#[test]
fn a_rank_that_left_early_is_missing() {
    let mut records = job(2);
    call(&mut records[0], &[0, 1], 0, 1, Outcome::Failed);
    lose(&mut records[0], 1, PeerState::Closed);
    records[1].reason = Reason::Exit;
    assert_eq!(causes(records), [(Cause::MissingRank, vec![1])]);
}

#[test]
fn ranks_that_lose_each_other_blame_the_network_unless_one_was_suspended() {
    let mut records = job(2);
    (0..2).for_each(|rank| lose(&mut records[rank], 1 - rank, PeerState::Silent));
    assert_eq!(causes(records.clone()), [(Cause::Unreachable, vec![])]);
    pause(&mut records[1], 9_000_000);
    assert_eq!(causes(records), [(Cause::MissingRank, vec![1])]);
}

#[test]
fn a_rank_whose_end_is_known_only_from_a_peer_is_missing() {
    let told = |news: &str, more_peers: &[Peer]| {
        let mut records = job(4).split_off(3);
        call(&mut records[0], ALL, 0, 1, Outcome::Failed);
        records[0].failure = Some(format!("rank 2 (10.0.0.2:7) gave up: rank 0 (10.0.0.0:7) {news}"));
        records[0].status.peers.extend_from_slice(more_peers);
        causes(records)
    };
    let gone = "is gone: its process exited or was killed; see its log";
    assert_eq!(told(gone, &[]), [(Cause::MissingRank, vec![0])]);
    assert_eq!(told("stopped answering for 5.0s", &[]), [(Cause::Failure, vec![])]);
    let replacement = Peer { id: "id4".into(), address: "10.0.0.0:7".into(), ..Peer::default() };
    assert_eq!(told(gone, &[replacement]), [(Cause::Failure, vec![])]);
}

#[test]
fn noise_and_loss_on_all_paths_alike_blame_no_path() {
    for seed in 0..100 {
        let (mut records, mut rng) = (job(4), fastrand::Rng::with_seed(seed));
        let chance = seed as f64 / 300.0;
        records.iter_mut().for_each(|record| spray(record, |_| (1 << rng.u32(5..15), rng.f64() < chance)));
        assert_eq!(causes(records), [], "seed {seed}");
    }
}

#[test]
fn paths_that_are_always_slow_or_lossy_are_named_by_their_ports() {
    for (slowdown, chance) in [(4, 0.0), (1, 0.4)] {
        let (mut records, mut rng) = (job(4), fastrand::Rng::with_seed(1));
        spray(&mut records[2], |path| match path % 8 {
            0 => (slowdown * rng.u32(500..1000), rng.f64() < chance),
            _ => (rng.u32(500..1000), false),
        });
        let found = findings(records);
        let [Finding { cause: Cause::SlowPath, routes, .. }] = &found[..] else { panic!("{found:?}") };
        assert_eq!((routes.len(), routes[0].from_rank, routes[0].to_rank), (1, Some(2), Some(0)));
        let ports = &routes[0].source_ports;
        assert!(ports.len() > 16 && ports.iter().all(|port| port % 8 == 0), "{ports:?}");
    }
}

#[test]
fn a_certain_fault_does_not_list_pairs_whose_losses_are_chance() {
    for seed in 0..40 {
        let (mut records, mut rng) = (job(4), fastrand::Rng::with_seed(seed));
        for (rank, record) in records.iter_mut().enumerate() {
            spray(record, |path| (100, if rank == 2 { path % 8 == 0 } else { rng.f64() < 0.03 }));
        }
        let found = findings(records);
        let senders: Vec<_> = found.iter().flat_map(|finding| &finding.routes).map(|route| route.from_rank).collect();
        assert_eq!(senders, [Some(2)], "seed {seed}");
    }
}

#[test]
fn paths_that_were_used_only_in_bad_moments_are_not_blamed() {
    let mut records = job(2);
    spray(&mut records[0], |_| (100, false));
    for history in &mut records[0].path_histories {
        [0, 7].into_iter().for_each(|second| history.uses[second].rtt_us = 20_000);
        history.uses.retain(|used| history.path >= 64 || used.rtt_us > 100);
    }
    assert_eq!(causes(records), []);
}

#[test]
fn a_slow_links_few_quarantined_paths_are_not_a_dead_link() {
    for (quarantined, expected) in [(3, &[Cause::SlowPath][..]), (40, &[Cause::DeadPath, Cause::SlowPath])] {
        let mut records = job(2);
        spray(&mut records[0], |path| (100, path < 80));
        for path in 0..quarantined {
            records[0].status.peers[0].paths[path].state = PathState::Quarantined;
            records[0].path_histories[path].uses.truncate(2);
        }
        assert_eq!(findings(records).iter().map(|finding| finding.cause).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_slow_link_that_tcp_gets_through_is_not_dead_though_it_keeps_many_paths_in_quarantine() {
    let (slow, both) = (&[Cause::SlowPath][..], &[Cause::DeadPath, Cause::SlowPath][..]);
    // The sockets are rank `from`'s, and go to its first peer. Ranks 0 and 1 have the quarantined paths between them.
    for (from, late, unanswered, expected) in
        [(0, 4, 0, slow), (1, 4, 0, slow), (2, 4, 0, both), (1, 4, 5, both), (1, 0, 0, &[Cause::DeadPath])]
    {
        let mut records = job(3);
        spray(&mut records[0], |_| (100, false));
        for path in 0..40 {
            records[0].status.peers[0].paths[path].state = PathState::Quarantined;
            records[0].path_histories[path].uses.truncate(2);
        }
        let working = Path { tcp: true, state: PathState::Usable, bytes_sent: 1, rtt_us: Some(100), ..Path::default() };
        let given_up = |rtt_us| Path { tcp: true, state: PathState::Quarantined, rtt_us, ..Path::default() };
        let sockets =
            [vec![working; 8], vec![given_up(Some(400_000)); late], vec![given_up(None); unanswered]].concat();
        records[from].status.peers[0]
            .paths
            .extend(sockets.into_iter().zip(256..).map(|(it, index)| Path { index, ..it }));
        let causes: Vec<_> = findings(records).iter().map(|finding| finding.cause).collect();
        assert_eq!(causes, expected, "rank {from} has {late} late sockets and {unanswered} unanswered");
    }
}

#[test]
fn paths_through_the_peers_kernel_may_be_slower() {
    let mut records = job(2);
    spray(&mut records[0], |path| (if path < 64 { 900 } else { 100 }, false));
    assert_eq!(causes(records.clone()), [(Cause::SlowPath, vec![])]);
    records[0].status.peers[0].paths[..64].iter_mut().for_each(|path| path.state = PathState::MissesXdp);
    assert_eq!(causes(records), []);
}

#[test]
fn endpoints_without_ranks_are_one_run_if_they_are_connected() {
    let mut records = job(4);
    for record in &mut records {
        let own = &mut record.status.endpoint;
        let half = own.rank.take().map(|rank| rank / 2);
        (own.job, own.world) = (None, None);
        record.status.peers.retain(|peer| peer.rank.map(|rank| rank / 2) == half);
    }
    assert_eq!(run::separate(records).iter().map(|run| run.records.len()).collect::<Vec<_>>(), [2, 2]);
}

#[test]
fn a_trace_lines_ranks_up_by_their_collectives_and_not_their_clocks() {
    let mut records = job(4);
    [[0, 3], [1, 3], [1, 2]].iter().for_each(|pair| meet(&mut records, pair, |rank| 10 * rank as u64));
    let mut notes = Vec::new();
    assert_eq!(align::offsets(&run::separate(records)[0], &mut notes), [9e6, 6e6, 3e6, 0.0]);
    assert!(notes.is_empty());
}

#[test]
fn no_number_in_a_record_makes_the_diagnosis_panic() {
    let (mut records, mut rng) = (job(2), fastrand::Rng::with_seed(1));
    (0..3).for_each(|_| meet(&mut records, &[0, 1], |rank| 500 * rank as u64));
    call(&mut records[0], &[0, 1], 0, 9000, Outcome::Failed);
    pause(&mut records[0], 5_000_000);
    spray(&mut records[0], |path| (100 + path as u32, path < 4));
    records[0].path_histories.truncate(8);
    records[0].status.peers[0].paths.truncate(8);
    let file = format!("{{\"braid\":{}}}", serde_json::to_string(&records[0]).unwrap());
    let numbers: Vec<_> = file.match_indices([':', ',', '[']).map(|(at, _)| at + 1).collect();
    let numbers: Vec<_> = numbers.into_iter().filter(|&at| file.as_bytes()[at].is_ascii_digit()).collect();
    let mut read = 0;
    for _ in 0..3000 {
        let at = numbers[rng.usize(..numbers.len())];
        let end = at + file[at..].find([',', ']', '}', '"']).unwrap();
        let value = rng.choice(["0", "1", "7", "4294967295", "18446744073709551615", "1e300", "-1", "null"]).unwrap();
        let mut mutant = format!("{}{value}{}", &file[..at], &file[end..]).into_bytes();
        if rng.u8(..8) == 0 {
            mutant.truncate(rng.usize(..mutant.len()));
        }
        let Ok(record) = Record::parse(&mutant) else { continue };
        let run = &run::separate(vec![record, records[1].clone()])[0];
        let mut notes = Vec::new();
        braid_observe::write_trace(&mut io::sink(), run.records.iter().zip(align::offsets(run, &mut notes))).unwrap();
        read += usize::from(Report::new(run, &[], examine(run, &mut notes), notes).text().starts_with("Run "));
    }
    assert!(read > 1000, "only {read} mutants got past the parser");
}

#[test]
fn a_restarted_job_is_one_run_that_tells_what_ended_its_first_attempt() {
    let attempt = |number: u32| {
        let mut records = job(4);
        for (own, record) in records.iter_mut().map(|it| (&mut it.status.endpoint, &mut it.opened_unix_us)) {
            (own.job, own.origin, own.restarts) = (Some(format!("job{number}")), Some("agent".into()), number);
            *record += u64::from(number) << 30;
        }
        records
    };
    let mut first = attempt(0);
    first.remove(2);
    first.iter_mut().for_each(|record| lose(record, 2, PeerState::Gone));
    let both: Vec<_> = first.into_iter().chain(attempt(1)).collect();
    assert_eq!(run::separate(both.clone()).len(), 1);
    assert_eq!(causes(both), [(Cause::MissingRank, vec![2])]);
    assert_eq!(causes(attempt(1)), [(Cause::Failure, vec![])]);
}
