use std::io::Read;
use std::net::{Ipv4Addr, TcpStream};
use std::thread;
use std::time::Duration;

use crate::session::{Role, Session};
use crate::{Connection, Error, Protocol, Server, exercise};

const PROTOCOL: Protocol = Protocol { magic: *b"braid-te", version: 1, max_request: 64, max_reply: 1 << 20 };
const NEWER: Protocol = Protocol { version: 2, ..PROTOCOL };
const QUESTION: &str = "an endpoint's address";

fn end(protocol: &'static Protocol, role: Role, keys: &[&str]) -> Session {
    Session::new(protocol, role, &Vec::from_iter(keys.iter().map(|&key| key.into())), fastrand::u128(..).to_le_bytes())
}

/// What the server and the client each end with, and all that the client wrote. `tamper` gets each of those bytes.
fn converse(mut client: Session, mut server: Session, tamper: impl Fn(usize, u8) -> u8) -> ([String; 2], Vec<u8>) {
    let (mut heard, mut wire) = ([const { String::new() }; 2], Vec::new());
    client.send(&QUESTION);
    server.send(&"answer");
    for _ in 0..4 {
        for byte in client.output.drain(..) {
            server.input.push(tamper(wire.len(), byte));
            wire.push(byte);
        }
        client.input.append(&mut server.output);
        for (end, heard) in [&mut server, &mut client].into_iter().zip(&mut heard).filter(|it| it.1.is_empty()) {
            *heard = end.receive().unwrap_or_else(|error| Some(format!("{error:?}"))).unwrap_or_default();
        }
    }
    (heard, wire)
}

fn outcome(protocol: &'static Protocol, clients: &[&str], servers: &[&str]) -> [String; 2] {
    converse(end(protocol, Role::Client, clients), end(&PROTOCOL, Role::Server, servers), |_, byte| byte).0
}

#[test]
fn ends_talk_only_if_they_share_a_key_or_have_none() {
    for (clients, servers) in [(&["a"][..], &["a"][..]), (&["a", "b"], &["b"]), (&["c", "b"], &["a", "b"]), (&[], &[])]
    {
        assert_eq!(outcome(&PROTOCOL, clients, servers), [QUESTION, "answer"]);
    }
    assert_eq!(outcome(&PROTOCOL, &["a", "b"], &["c"]), ["WrongKey"; 2]);
    assert_eq!(outcome(&PROTOCOL, &[], &["a"]), ["Unkeyed", "KeyRequired"]);
    assert_eq!(outcome(&PROTOCOL, &["a"], &[]), ["KeyRequired", "Unkeyed"]);
}

#[test]
fn a_server_believes_another_version_only_of_a_client_with_the_key() {
    let clients = "Version { theirs: 1, ours: 2 }";
    assert_eq!(outcome(&NEWER, &["a"], &["a"]), ["Version { theirs: 2, ours: 1 }", clients]);
    assert_eq!(outcome(&NEWER, &["b"], &["a"]), ["WrongKey", clients]);
}

#[test]
fn what_passes_can_be_neither_read_nor_replayed_nor_changed() {
    let keyed = |role| end(&PROTOCOL, role, &["key"]);
    let (_, wire) = converse(keyed(Role::Client), keyed(Role::Server), |_, byte| byte);
    assert!(!String::from_utf8_lossy(&wire).contains("address"));
    assert_eq!(converse(keyed(Role::Client), keyed(Role::Server), |at, _| wire[at]).0[0], "WrongKey");
    // Either offer will do, so the bytes of the two are left out.
    for damaged in (0..26).chain(26 + 96..wire.len()) {
        let flip = |at, byte| byte ^ u8::from(at == damaged) << (at % 8);
        assert_ne!(converse(keyed(Role::Client), keyed(Role::Server), flip).0[0], QUESTION, "byte {damaged}");
    }
}

#[test]
fn seeded_junk_is_never_a_message() {
    let mut random = fastrand::Rng::with_seed(1);
    for start in [&b""[..], b"braid-te\x01\x01", b"\0\x10", b"\0\0"].iter().cycle().take(100) {
        let junk: Vec<u8> = (0..random.usize(..200)).map(|_| random.u8(..)).collect();
        exercise(&[start, &junk[..]].concat());
    }
}

#[test]
fn a_long_reply_arrives_whole_and_a_request_past_the_limit_is_refused() {
    let mut server = Server::bind((Ipv4Addr::LOCALHOST, 0).into(), &PROTOCOL, &[]).unwrap();
    let (address, long) = (server.address().unwrap(), "\n".repeat(500_000));
    let client = thread::spawn(move || {
        let mut connection = Connection::connect(address, &PROTOCOL, &[]).unwrap();
        [62, 63].map(|len| {
            connection.send(&"x".repeat(len));
            connection.receive::<String>(Duration::from_secs(60)).ok()
        })
    });
    while !client.is_finished() {
        server.wait(Duration::from_millis(10)).unwrap();
        while let Some((client, request)) = server.receive::<String>() {
            assert!(matches!(request, Ok(_) | Err(Error::Foreign)));
            server.send(client.id, &long);
        }
    }
    assert!(client.join().unwrap() == [Some(long), None]);
}

#[test]
fn a_silent_server_is_an_error_and_learns_only_a_greeting() {
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut connection = Connection::connect(listener.local_addr().unwrap(), &PROTOCOL, &["key".into()]).unwrap();
    let (mut accepted, mut heard): (TcpStream, _) = (listener.accept().unwrap().0, Vec::new());
    connection.send(&QUESTION);
    assert!(connection.receive::<()>(Duration::from_millis(20)).unwrap_err().to_string().contains("no answer"));
    drop(connection);
    assert_eq!(accepted.read_to_end(&mut heard).unwrap(), 26);
}
