//! GPUDirect on two RDMA devices, named as in `BRAID_TEST_RDMA=r0,r1`, with a test device whose memory is the host's.
//!
//! The crate gives nobody a way to supply a device, so its source is compiled in here.
#![allow(unsafe_code, dead_code)]

#[path = "../src/copy.rs"]
mod copy;
#[path = "../src/cuda/mod.rs"]
mod cuda;
#[path = "../src/device.rs"]
mod device;
#[path = "../src/direct.rs"]
mod direct;
#[path = "../src/error.rs"]
mod error;
#[path = "../src/gpu.rs"]
mod gpu;
#[path = "direct/host_device.rs"]
mod host_device;
#[path = "../src/limits.rs"]
mod limits;
#[path = "cuda/loopback.rs"]
mod loopback;
#[path = "../src/pipe/mod.rs"]
#[allow(unused_imports)]
mod pipe;
#[path = "../src/pool.rs"]
mod pool;
#[path = "../src/region.rs"]
mod region;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use braid::{Config, Endpoint, Group, LinkChoice, Rank, Region};
use braid_collective::{Algorithm, Communicator, DataType};
use braid_fork::lock;

use self::error::{Error, Result};
use self::gpu::Gpu;
use self::host_device::{HostGpu, Refusal};
use self::limits::SEGMENT;
use self::loopback::{channel, noise, until};
use self::pipe::{Buffer, Done, Pipe, Request};
use self::region::DeviceRegion;

/// Two whole segments, and a third that is long enough to be placed.
const LEN: usize = 2 * SEGMENT + 70_001;

struct Pair {
    pipes: [Pipe; 2],
    groups: Vec<Group>,
    gpus: [HostGpu; 2],
    _turn: MutexGuard<'static, ()>,
}

impl Pair {
    fn open() -> Self {
        let names = std::env::var("BRAID_TEST_RDMA").expect("cargo xtask test --rdma gives this test a device");
        // An emulated CPU that is shared looks like a dead NIC.
        static TURN: Mutex<()> = Mutex::new(());
        let turn = lock(&TURN);
        let listen = |name: &str| {
            let mut config = Config::default();
            (config.link, config.rdma_device) = (LinkChoice::Rdma, Some(name.into()));
            (config.ifname, config.shm, config.paths) = (Some("lo".into()), Some(false), 2);
            config.peer_timeout = Duration::from_secs(120);
            Arc::new(Endpoint::listen(&config).unwrap())
        };
        let endpoints = <[_; 2]>::from(names.split_once(',').expect("two device names")).map(listen);
        let members = [0, 1].map(|rank| (Rank(rank), endpoints[rank].address()));
        let groups: Vec<_> = endpoints.into_iter().map(|endpoint| Group::over(endpoint, &members).unwrap()).collect();
        let channels = [0, 1].map(|rank| channel(&groups[rank], 0));
        until(|| channels.iter().all(braid::direct::is_placing));
        Self { pipes: channels.map(Pipe::new), groups, gpus: [HostGpu::new(), HostGpu::new()], _turn: turn }
    }

    /// From the first end to the second.
    fn carry(&self, from: impl Into<Buffer>, to: impl Into<Buffer>) -> Done {
        settle(self.pipes[1].recv(7, to), self.pipes[0].send(7, from))
    }

    fn placed(&self) -> usize {
        self.groups[1].endpoint().stats().rdma_bytes_placed as usize
    }

    /// The engine may send a tail probe as a datagram, so the NIC need not have placed quite all.
    #[track_caller]
    fn assert_placed(&self, len: usize) {
        let (placed, copied) = (self.placed(), self.gpus[1].copied());
        println!("{len} bytes: {placed} placed by the NIC, {copied} copied by the engine");
        assert!(placed >= len * 9 / 10, "the NIC placed {placed} of {len} bytes");
    }
}

fn settle(receive: Request, send: Request) -> Done {
    until(|| receive.test() & send.test());
    send.wait().unwrap();
    receive.wait().unwrap()
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_nic_moves_device_memory_without_the_pool_and_it_is_flushed_before_the_receive_is_done() {
    let pair = Pair::open();
    let ([source, sink], message) = (&pair.gpus, noise(1, 131 + LEN));
    let (from, to) = (source.holding(&message).slice(131..131 + LEN), sink.holding(&vec![0; LEN + 1000]));
    let receive = pair.pipes[1].recv_watched(7, to.slice(128..LEN + 1000), |_, _| unreachable!("it is for the host"));
    assert_eq!(sink.gpu.0.pool.lent(), 0);
    let send = pair.pipes[0].send(7, from);
    until(|| {
        send.test();
        receive.test()
    });
    let expected = [&[0; 128], &message[131..], &[0; 872]].concat();
    assert!(sink.flushed(&to) == expected, "the last flush came before the last byte, or never");
    assert_eq!(settle(receive, send).len, LEN);
    assert!(sink.contents(&to) == expected);
    pair.assert_placed(LEN);
    assert_eq!([source.staged(), sink.staged(), source.state().flushes, sink.state().flushes], [0, 0, 0, 1]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn either_end_may_be_in_host_memory() {
    let pair = Pair::open();
    let ([source, sink], message) = (&pair.gpus, noise(2, LEN));
    let Buffer::Host(arrived) = pair.carry(source.holding(&message), Region::zeroed(LEN).unwrap()).buffer else {
        panic!("a host buffer was posted")
    };
    assert!(*arrived == *message);
    let to = sink.holding(&vec![0; LEN]);
    pair.carry(arrived, to.clone());
    assert!(sink.flushed(&to) == message);
    pair.assert_placed(2 * LEN);
    assert_eq!([source.staged(), sink.staged()], [0, 0]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn memory_that_cannot_be_registered_goes_through_the_pool_and_is_tried_only_once() {
    for (refusal, end) in [(Refusal::ByGpu, 0), (Refusal::ByNic, 1)] {
        let pair = Pair::open();
        let (refuser, other, message) = (&pair.gpus[end], &pair.gpus[1 - end], noise(3, LEN));
        refuser.state().refusal = Some(refusal);
        let (from, to) = (pair.gpus[0].holding(&message), pair.gpus[1].holding(&vec![0; LEN]));
        pair.carry(from, to.clone());
        assert!(pair.gpus[1].contents(&to) == message);
        assert_eq!([refuser.staged(), other.staged()], [LEN, 0], "{refusal:?}");
        assert_eq!([refuser.state().exposures, other.state().exposures], [1, 1]);
        assert_eq!(refuser.state().flushes, 0);
        assert!(refuser.gpu.probe_direct(pair.groups[end].endpoint()).is_err());
        other.gpu.probe_direct(pair.groups[1 - end].endpoint()).unwrap();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_nic_writes_small_messages_too_from_either_kind_of_memory() {
    let pair = Pair::open();
    let ([source, sink], message) = (&pair.gpus, noise(4, 3000));
    for capacity in [3001, SEGMENT] {
        for from in [source.holding(&message).into(), Buffer::from(Region::copy_of(&message).unwrap())] {
            let to = sink.holding(&vec![0; capacity]);
            assert_eq!(pair.carry(from, to.clone()).len, 3000);
            assert!(sink.flushed(&to)[..3001] == [&message[..], &[0]].concat());
        }
    }
    assert_eq!([source.state().copies.len(), sink.state().copies.len(), pair.placed()], [0, 0, 4 * 3000]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_region_is_registered_for_its_first_collective_only_and_a_slice_once_a_call() {
    let pair = Pair::open();
    let run = |group: &Group| {
        let mut communicator = Communicator::on_channel(group.clone(), 1).unwrap();
        communicator.set_algorithm(Some(Algorithm::Ring));
        let (mut region, mut seen) = (Region::zeroed(8 * SEGMENT).unwrap(), Vec::new());
        for call in 0..4 {
            let before = group.endpoint().stats().rdma_registrations;
            match call {
                0..3 => region = communicator.all_gather(region).unwrap(),
                _ => communicator.broadcast(&mut region, DataType::U8, Rank(0)).unwrap(),
            }
            seen.push(group.endpoint().stats().rdma_registrations - before);
        }
        assert!(seen[0] > 0 && seen[1..] == [0, 0, 1], "{seen:?}");
        communicator
    };
    std::thread::scope(|scope| {
        [0, 1].map(|rank| &pair.groups[rank]).map(|it| scope.spawn(move || run(it))).map(|it| it.join().unwrap())
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_registration_serves_every_slice_and_ends_with_the_last() {
    let pair = Pair::open();
    let ([source, sink], message) = (&pair.gpus, noise(5, 2 * (SEGMENT + 100)));
    let (from, to) = (source.holding(&message), sink.holding(&vec![0; message.len()]));
    for (from, to) in from.blocks(2).unwrap().into_iter().zip(to.blocks(2).unwrap()) {
        pair.carry(from, to);
    }
    assert!(sink.contents(&to) == message);
    pair.assert_placed(2 * SEGMENT);
    assert_eq!([source.staged(), sink.staged()], [0, 0]);
    assert_eq!([source.state().exposures, sink.state().exposures], [1, 1]);
    assert!(!from.is_shared() && !to.is_shared());
    drop((from, to));
    assert!(source.state().memory.is_empty() && sink.state().memory.is_empty());
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_nic_touches_nothing_that_a_stream_is_still_using() {
    let pair = Pair::open();
    let ([source, sink], message) = (&pair.gpus, noise(6, SEGMENT - 1));
    let zeros = vec![0; message.len()];
    let (from, to) = (source.holding(&zeros), sink.holding(&zeros));
    let (receive, send) = (pair.pipes[1].recv(7, sink.busy(&to)), pair.pipes[0].send(7, source.busy(&from)));
    // A later message, on another tag, gives the first the time to go wrong.
    let region = || Region::zeroed(SEGMENT).unwrap();
    settle(pair.pipes[1].recv(8, region()), pair.pipes[0].send(8, region()));
    source.overwrite(&from, &message);
    source.state().is_busy = false;
    until(|| !receive.test() & send.test());
    assert!(sink.contents(&to) == zeros);
    sink.state().is_busy = false;
    settle(receive, send);
    assert!(sink.contents(&to) == message);
    assert_eq!(source.staged(), 0);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_flush_that_fails_fails_the_receive() {
    let pair = Pair::open();
    pair.gpus[1].state().fails_to_flush = true;
    let receive = pair.pipes[1].recv(7, pair.gpus[1].holding(&[0; 70_000]));
    let send = pair.pipes[0].send(7, Region::zeroed(70_000).unwrap());
    until(|| receive.test() & send.test());
    assert_eq!(receive.wait().unwrap_err().to_string(), "no flush");
}
