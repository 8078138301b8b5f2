//! The XDP link takes only its own packets, and leaves nothing behind.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;

use braid_tests::{PATIENCE, Testbed, eventually};
use xtask::process::output_of;

use crate::MIB;

fn hosts_with_xdp(testbed: &Testbed) -> usize {
    (0..testbed.lab().settings().host_count()).filter(|&host| testbed.lab().has_xdp_program(host).unwrap()).count()
}

fn sample(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|index| (index % 251) as u8).collect()
}

fn assert_tcp_is_carried(testbed: &Testbed) {
    let listener = testbed.on_host(1, || TcpListener::bind((testbed.lab().address(1).unwrap(), 0)).unwrap());
    let address = listener.local_addr().unwrap();
    let mut sender = testbed.on_host(0, || TcpStream::connect_timeout(&address, PATIENCE).unwrap());
    let (mut receiver, _) = listener.accept().unwrap();
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    let writing = thread::spawn(move || sender.write_all(&sample(1 << 20)));
    let mut arrived = Vec::new();
    receiver.read_to_end(&mut arrived).unwrap();
    writing.join().unwrap().unwrap();
    assert!(arrived == sample(1 << 20));
}

/// The largest datagram travels in fragments, of which only the first has a UDP header.
fn assert_udp_is_carried(testbed: &Testbed) {
    let bind = |host| testbed.on_host(host, || UdpSocket::bind((testbed.lab().address(host).unwrap(), 0)).unwrap());
    let mut arrived = vec![0; 1 << 16];
    for _ in 0..20 {
        let (sender, receiver) = (bind(0), bind(1));
        receiver.set_read_timeout(Some(PATIENCE)).unwrap();
        for bytes in [0, 100, 3000, 9000] {
            sender.send_to(&sample(bytes), receiver.local_addr().unwrap()).unwrap();
            let len = receiver.recv(&mut arrived).unwrap();
            assert!(arrived[..len] == sample(bytes), "{len} bytes arrived for {bytes}");
        }
    }
}

fn assert_pings_are_answered(testbed: &Testbed) {
    let lab = testbed.lab();
    // With its neighbours forgotten, the host needs ARP to pass as well.
    output_of(lab.command(0, "ip").unwrap().args(["neighbour", "flush", "dev", "eth0"]), "").unwrap();
    let arguments = format!("-c 20 -i 0.01 -w {} {}", PATIENCE.as_secs(), lab.address(1).unwrap());
    let summary = output_of(lab.command(0, "ping").unwrap().args(arguments.split(' ')), "").unwrap();
    assert!((1..=20).all(|number| summary.contains(&format!("icmp_seq={number} "))), "{summary}");
}

/// The job fills no queue, so a packet that goes missing was taken by the XDP program.
#[test]
#[ignore = "needs root"]
fn other_traffic_is_unharmed_during_a_run() {
    let testbed = Testbed::fabric();
    let mut ranks = testbed.job("pingpong", "xdp").set("--world", 2).endless("4K").start();
    ranks.await_traffic(&testbed, MIB);
    assert_eq!(hosts_with_xdp(&testbed), 2);
    assert_udp_is_carried(&testbed);
    assert_pings_are_answered(&testbed);
    assert_tcp_is_carried(&testbed);
    ranks.await_traffic(&testbed, MIB);
}

#[test]
#[ignore = "needs root"]
fn after_kill_9_no_program_stays_attached_and_a_new_run_starts_at_once() {
    let testbed = Testbed::fabric();
    let job = testbed.job("allreduce", "xdp");
    let kill_mid_run = || {
        let mut ranks = job.clone().endless("1M").start();
        ranks.await_traffic(&testbed, 8 * MIB);
        assert_eq!(hosts_with_xdp(&testbed), 4);
        // Dropping sends SIGKILL, and returns when the processes are gone.
        drop(ranks);
    };
    kill_mid_run();
    assert_eq!(hosts_with_xdp(&testbed), 0);
    // This time not even a look at the interfaces comes between the two runs.
    kill_mid_run();
    job.run_exact();
    assert_eq!(hosts_with_xdp(&testbed), 0);
}

#[test]
#[ignore = "needs root"]
fn a_second_job_runs_beside_one_that_holds_the_interface() {
    let testbed = Testbed::fabric();
    let first = testbed.job("allreduce", "xdp").long();
    let first_ranks = first.start();
    eventually("the first job holds every interface", || hosts_with_xdp(&testbed) == 4);
    let master = format!("{}:29501", testbed.lab().address(0).unwrap());
    testbed.job("alltoall", "auto").set("--master", master).run_exact();
    assert!(first.assert_exact(first_ranks)[0].xdp_share > 0.99);
}
