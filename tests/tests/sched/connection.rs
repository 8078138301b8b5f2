//! Who is heard, and what a job does when it is not.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::Relaxed;

use braid::{Class, Endpoint};
use braid_sched_client::message::{Orders, Priority};
use braid_tests::{PATIENCE, Testbed, eventually};

use crate::rig::{KEY, Pair, Scheduler, StandIn, config};

#[test]
fn a_job_outlives_a_hung_scheduler_in_its_own_class_and_obeys_it_again_afterwards() {
    let scheduler = StandIn::listen("127.0.0.1:0".parse().unwrap());
    let mut config = config(scheduler.address, "lo", "udp");
    (config.class, config.scheduler) = (Class::Low, Some(format!("localhost:{}", scheduler.address.port())));
    let pair = Pair([(); 2].map(|()| Endpoint::listen(&config).unwrap()));
    let await_classes = |what, classes| {
        eventually(what, || {
            pair.transfer(1000);
            pair.0.each_ref().map(Endpoint::class) == classes
        });
    };
    pair.0.iter().for_each(|endpoint| scheduler.order(endpoint, Orders { class: Some(Priority::High), paths: vec![] }));
    await_classes("the orders arrive", [Class::High; 2]);
    pair.0[1].set_class(Class::Background);
    assert_eq!(pair.0[1].class(), Class::Background);
    scheduler.is_frozen.store(true, Relaxed);
    await_classes("the orders lapse", [Class::Low, Class::Background]);
    scheduler.is_frozen.store(false, Relaxed);
    await_classes("the job has rejoined", [Class::High, Class::Background]);
}

#[test]
fn garbage_idlers_and_wrong_keys_are_refused_and_keep_nobody_out() {
    let testbed = Testbed::loopback();
    let scheduler = Scheduler::start(&testbed, testbed.master());
    let named = |job: &str, key: Option<&str>| {
        let mut config = config(scheduler.address, "lo", "udp");
        (config.job, config.key, config.paths) = (Some(job.into()), key.map(String::from), 1);
        config.open = key.is_none();
        Endpoint::listen(&config).unwrap()
    };
    let refused =
        [Pair([named("a", Some("another")), named("a", Some("another"))]), Pair([named("b", None), named("b", None)])];
    let greeting = [&b"braid-sc\x01\x01"[..], &[7; 16]].concat();
    for garbage in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        [&b"braid-rv"[..], &greeting[8..]].concat(),
        [&b"braid-sc\x09"[..], &greeting[9..]].concat(),
        [&greeting[..], &u32::MAX.to_le_bytes()].concat(),
        [&greeting[..], &4_u32.to_le_bytes(), &[1; 36]].concat(),
    ] {
        let mut socket = TcpStream::connect(scheduler.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(&garbage).unwrap();
        socket.read_to_end(&mut Vec::new()).expect("the scheduler closes the connection");
    }
    let _idlers: Vec<_> = (0..300).map(|_| TcpStream::connect(scheduler.address).unwrap()).collect();
    let _member = named("member", Some(KEY));
    let jobs = scheduler.await_jobs("the job with the key has joined", |jobs| !jobs.is_empty());
    assert_eq!(jobs.iter().map(|job| &job["name"]).collect::<Vec<_>>(), ["member"]);
    refused.iter().for_each(|pair| pair.transfer(100_000));

    for (arguments, key, cause) in [
        ("status --scheduler", Some("another"), "has a different key; give this process the BRAID_KEY of"),
        ("status --scheduler", None, "has a different key; copy ~/.config/braid/key from the scheduler's host to /"),
        ("status --open --scheduler", None, "requires a key"),
        ("status --scheduler", Some(""), "bad BRAID_KEY"),
        ("serve --listen", Some(KEY), "a free port"),
    ] {
        let end = scheduler.run(arguments, key);
        assert!(end.status.code() == Some(1) && String::from_utf8_lossy(&end.stderr).contains(cause), "{end:?}");
    }
    let log = scheduler.kill();
    assert!(log.contains("refused 127.0.0.1") && !log.contains(KEY), "{log}");
}
