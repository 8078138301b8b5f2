//! Junk at a job's ports and at its rendezvous changes no result and grows no memory.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};

use braid::Address;
use braid_tests::{PATIENCE, Ranks, Testbed, eventually, on_both_links};
use fastrand::Rng;

use crate::child::{Child, ask_all, finish_all, set_to_work};
use crate::messages::{MARKER, Order};
use crate::tap::{Datagram, Tap};
use crate::workers;

/// The host that sends the junk. The job is on hosts 0 and 1.
const STRANGER: usize = 2;

/// Small enough for the switch's queue, so that most of it arrives.
const VOLLEY: usize = 100;
const VOLLEYS: usize = 150;

/// What the flight recorder may add meanwhile, as it fills. It comes to 40 bytes for each datagram that is measured.
const HEAP_ALLOWANCE: u64 = 192 << 10;

/// Spare buffers, of up to 64 KiB each, are made as early messages and late acknowledgements first need them, with
/// or without junk.
const WARM_UP_ROUNDS: u64 = 200;

const KEY: (&str, &str) = ("BRAID_KEY", "a secret that the stranger lacks");

on_both_links!(
    junk_changes_nothing_in_an_open_job,
    junk_changes_nothing_in_a_keyed_job,
    junk_changes_nothing_in_an_encrypted_job
);

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Open,
    Keyed,
    Encrypted,
}

fn junk_changes_nothing_in_an_open_job(link: &str) {
    withstand_junk(link, Mode::Open);
}

fn junk_changes_nothing_in_a_keyed_job(link: &str) {
    withstand_junk(link, Mode::Keyed);
}

fn junk_changes_nothing_in_an_encrypted_job(link: &str) {
    withstand_junk(link, Mode::Encrypted);
}

/// Starts a job, and returns it with its ports and with what it sent at first, the handshake included.
fn overheard_job(testbed: &Testbed, link: &str, mode: Mode) -> (Vec<Child>, Vec<SocketAddr>, Vec<Datagram>) {
    let mut variables = vec![("BRAID_LINK", link), ("BRAID_PORTS", "7000-7099")];
    variables.extend((mode != Mode::Open).then_some(KEY));
    variables.extend((mode == Mode::Encrypted).then_some(("BRAID_ENCRYPT", "1")));
    let (tap, ranks) = (Tap::at(testbed, 0), workers(testbed, &[0, 1], &variables));
    let addresses = set_to_work(&ranks, 1).unwrap().into_iter().map(|text| text.parse::<Address>().unwrap());
    let ports = addresses.flat_map(|at| [at.socket_addr(), (at.socket_addr().ip(), at.plain_port()).into()]).collect();
    ranks[0].await_rounds(5).unwrap();
    (ranks, ports, tap.datagrams(1500))
}

fn withstand_junk(link: &str, mode: Mode) {
    let testbed = Testbed::fabric();
    let (earlier, _, mut heard) = overheard_job(&testbed, link, mode);
    finish_all(earlier).unwrap();
    let (ranks, ports, current) = overheard_job(&testbed, link, mode);
    let shows_payload = |datagram: &Datagram| datagram.payload.windows(MARKER.len()).any(|bytes| bytes == MARKER);
    assert!(current.len() > 300);
    assert_eq!(current.iter().any(shows_payload), mode != Mode::Encrypted);
    heard.extend(current);
    // Hellos are too rare to be picked by chance.
    let hellos: Vec<_> = heard.iter().filter(|datagram| datagram.payload[1] == 1).collect();
    assert!(hellos.len() >= 4);
    ranks[0].await_rounds(WARM_UP_ROUNDS).unwrap();

    let socket = testbed.on_host(STRANGER, || UdpSocket::bind("0.0.0.0:0").unwrap());
    let mut random = Rng::with_seed(6);
    let mut samples = Vec::new();
    for _ in 0..VOLLEYS {
        for _ in 0..VOLLEY {
            let model =
                if random.u8(..4) == 0 { *random.choice(&hellos).unwrap() } else { random.choice(&heard).unwrap() };
            // Mostly where it went at first, and otherwise to the other port or back to its sender.
            let to = if random.u8(..4) == 0 || !ports.contains(&model.to) {
                *random.choice(&ports).unwrap()
            } else {
                model.to
            };
            socket.send_to(&spoil(&model.payload, mode, &mut random), to).unwrap();
        }
        std::thread::sleep(std::time::Duration::from_millis(3));
        samples.push(ask_all(&ranks, &Order::Report).unwrap());
    }
    ranks[0].await_rounds(5).unwrap();

    for (rank, last) in ask_all(&ranks, &Order::Report).unwrap().iter().enumerate() {
        assert!(last.rejected > (VOLLEY * VOLLEYS / 10) as u64, "too little junk arrived: {last:?}");
        assert_eq!(last.usage.descriptors, samples[0][rank].usage.descriptors);
    }
    let floor = |part: usize, rank: usize| {
        samples.chunks(VOLLEYS / 3).nth(part).unwrap().iter().map(|reports| reports[rank].usage.heap).min().unwrap()
    };
    for rank in 0..ranks.len() {
        assert!(floor(2, rank) <= floor(0, rank) + HEAP_ALLOWANCE, "from {} to {}", floor(0, rank), floor(2, rank));
    }
    finish_all(ranks).unwrap();
}

/// A datagram that someone who has overheard `model` might send. Without encryption such a one can also forge data, which
/// is why there is encryption; so a forgery gets a right checksum only where the mode promises to stop it.
fn spoil(model: &[u8], mode: Mode, random: &mut Rng) -> Vec<u8> {
    let mut bytes = model.to_vec();
    let is_hello = model[1] == 1;
    let is_guarded = mode == Mode::Encrypted || is_hello;
    match random.u8(..6) {
        0 | 1 => return bytes,
        2 => bytes.truncate(random.usize(..model.len())),
        3 => bytes[random.usize(..model.len())] ^= 1 << random.u8(..8),
        4 => {
            bytes.resize(random.usize(..1400), 0);
            random.fill(&mut bytes);
        }
        _ => {
            // A well-formed header with a token that is nobody's.
            random.fill(&mut bytes[4..]);
            return with_checksum(bytes);
        }
    }
    if is_guarded && random.bool() { with_checksum(bytes) } else { bytes }
}

fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    if let Some((body, trailer)) = bytes.split_last_chunk_mut() {
        let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
        *trailer = (!body.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))).to_le_bytes();
    }
    bytes
}

#[test]
fn the_junk_s_checksum_is_crc32c() {
    assert_eq!(with_checksum(b"123456789....".to_vec())[9..], 0xe306_9283u32.to_le_bytes());
}

/// Connects to the master in one of several useless ways, and returns the connection, still open at this end.
fn pester(master: SocketAddr, keyed: bool, random: &mut Rng) -> TcpStream {
    let mut stream = TcpStream::connect(master).unwrap();
    let mut noise = vec![0; random.usize(1..20_000)];
    random.fill(&mut noise);
    // The master's own greeting will do for a stranger's, and shows that it has taken the connection.
    let mut greeting = [0; 26];
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.read_exact(&mut greeting).unwrap();
    assert_eq!(greeting[9], u8::from(keyed));
    let said = match random.u8(..6) {
        0 => Vec::new(),
        1 => noise,
        2 => greeting[..random.usize(..=26)].to_vec(),
        3 => [&greeting[..], &1000u32.to_le_bytes(), &noise[..noise.len() % 1000]].concat(),
        4 => [&greeting[..], &1000u32.to_le_bytes(), &noise].concat(),
        _ => [&greeting[..], &u32::MAX.to_le_bytes(), &noise].concat(),
    };
    // The master may hang up at the first wrong byte.
    let _ = stream.write_all(&said);
    stream
}

#[test]
#[ignore = "needs root"]
fn junk_and_silence_at_the_rendezvous_change_nothing() {
    let testbed = Testbed::fabric();
    for keyed in [false, true] {
        let job = testbed.job("allreduce", "udp").set("--world", 2).set("--sizes", "70000").set("--join-timeout", 120);
        let job = if keyed { job.set(KEY.0, KEY.1) } else { job };
        let (master, first) = (testbed.master(), job.start_rank(0));
        let _still_open = testbed.on_host(STRANGER, || {
            eventually("rank 0 listens", || TcpStream::connect(master).is_ok());
            let mut random = Rng::with_seed(7);
            let mut wave = || (0..400).map(|_| pester(master, keyed, &mut random)).collect::<Vec<_>>();
            drop(wave());
            let before = first.peak_resident_kib();
            (0..4).for_each(|_| drop(wave()));
            let last = wave();
            let after = first.peak_resident_kib();
            assert!(after <= before + 512, "from {before} KiB to {after} KiB");
            last
        });
        job.assert_exact(Ranks(vec![first, job.start_rank(1)]));
    }
}
