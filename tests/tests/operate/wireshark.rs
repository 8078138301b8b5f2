//! The dissector reads what real endpoints put on a cable.

use std::collections::BTreeSet;
use std::fs;
use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use std::process::Command;

use braid::{Config, Endpoint, Region};
use braid_tests::{Testbed, eventually};
use xtask::lab::Settings;
use xtask::process::{Background, output_of};

use crate::shell;

const LARGE: usize = 300_000;
/// A port that no dissector of Wireshark's own claims.
const OTHER_PORT: u16 = 7391;

struct Capture {
    directory: tempfile::TempDir,
    ports: [u16; 2],
}

impl Capture {
    /// Two endpoints use every frame, and host 0 records it.
    fn of_conversation(settings: &[(&str, &str)]) -> Capture {
        let testbed = Testbed::with(Settings::pair());
        // With these on, a host captures batches, as it does on a real NIC.
        shell(&testbed, 0, "ethtool -K eth0 tx on gso on tx-udp-segmentation on");
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("capture");
        let mut dumpcap = testbed.lab().command(0, "dumpcap").unwrap();
        let _dumpcap = Background::start(dumpcap.args("-q -P -B 32 -i eth0 -f udp -w".split(' ')).arg(&file)).unwrap();
        let socket = testbed.on_host(0, || UdpSocket::bind(("0.0.0.0", OTHER_PORT)).unwrap());
        // These begin like a packet of braid's, and must not be taken for one.
        let await_capture_of = |text: &str| {
            eventually("the capture has caught up", || {
                let datagram = format!("\x04\0\0\0 this is no packet of braid's: {text}");
                socket.send_to(datagram.as_bytes(), (testbed.lab().address(1).unwrap(), OTHER_PORT)).unwrap();
                String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).contains(&datagram)
            });
        };
        await_capture_of("before");
        let common = [("BRAID_LINK", "udp"), ("BRAID_IFNAME", "eth0"), ("BRAID_CC", "eqds")];
        let lookup = |name: &str| settings.iter().chain(&common).find(|pair| pair.0 == name).map(|pair| pair.1.into());
        let config = Config::from_vars(lookup).unwrap();
        let endpoints = [0, 1].map(|host| testbed.on_host(host, || Endpoint::listen(&config).unwrap()));
        let ports = endpoints.each_ref().map(|endpoint| endpoint.address().plain_port());
        converse(endpoints);
        await_capture_of("after");
        Capture { directory, ports }
    }

    fn file(&self) -> PathBuf {
        self.directory.path().join("capture")
    }

    /// The capture as `editcap OPTIONS` leaves it.
    fn edited(&self, options: &str) -> PathBuf {
        let edited = self.directory.path().join("edited");
        output_of(Command::new("editcap").args(options.split(' ')).arg(self.file()).arg(&edited), "").unwrap();
        edited
    }
}

fn converse([left, right]: [Endpoint; 2]) {
    let (sender, receiver) = (left.connect(&right.address()).unwrap(), right.connect(&left.address()).unwrap());
    let (sender, receiver) = (sender.channel(5), receiver.channel(5));
    let zeros = |len| Region::zeroed(len).unwrap();
    let large = sender.send(8, zeros(LARGE));
    // Once this has arrived, the large message has been announced.
    sender.send(7, Region::copy_of(b"gradients").unwrap()).wait().unwrap();
    receiver.recv(8, zeros(LARGE)).wait().unwrap();
    large.wait().unwrap();
    let too_small = receiver.recv(9, zeros(1234));
    assert!(sender.send(9, zeros(LARGE)).wait().is_err() && too_small.wait().is_err());
    sender.close("the channel's cause");
    assert!(receiver.recv(10, zeros(1)).wait().is_err());
    left.abort("the connection's cause é");
}

/// For each datagram that matches `filter`, the values of the `fields`, with spaces between.
fn read(file: &Path, options: &[&str], filter: &str, fields: &str) -> Vec<String> {
    let script = xtask::cargo::root().join("tools/wireshark/braid.lua");
    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-X", &format!("lua_script:{}", script.display()), "-o", "udp.try_heuristic_first:true"]);
    tshark.args(options).args(["-Y", filter, "-T", "fields", "-E", "separator=/s", "-r"]).arg(file);
    tshark.args(fields.split(' ').flat_map(|field| ["-e", field]));
    output_of(&mut tshark, "").unwrap().lines().map(String::from).collect()
}

fn distinct(lines: &[String]) -> BTreeSet<&str> {
    lines.iter().flat_map(|line| line.split(',')).filter(|value| !value.is_empty()).collect()
}

/// Matches any datagram that was misjudged.
fn mistakes() -> String {
    format!(
        "_ws.lua.error || braid.bad_crc || braid.malformed || (udp.srcport == {OTHER_PORT} && braid) || (udp.srcport != {OTHER_PORT} && !braid)"
    )
}

#[test]
#[ignore = "needs root"]
fn every_frame_of_a_real_conversation_is_decoded() {
    let capture = Capture::of_conversation(&[]);
    let read = |filter: &str, fields| read(&capture.file(), &[], filter, fields);
    assert_eq!(read(&mistakes(), "frame.number"), [""; 0]);
    assert!(distinct(&read("braid", "braid.frame")).into_iter().eq("0 1 2 3 4 5 6 7 8 9".split(' ')));

    let hellos = read("braid.kind == 1", "braid.hello.ip braid.hello.plain_port braid.hello.datagram");
    let expected = [0, 1].map(|host| format!("198.18.0.{} {} 3470", host + 1, capture.ports[host]));
    assert!(distinct(&hellos).into_iter().eq(&expected), "{hellos:?}");
    let small = read("braid.data.payload == \"gradients\"", "braid.data.eager braid.data.total _ws.col.Info");
    assert!(small[0].contains("DATA 5/7/0 0+9") && small[0].split(' ').nth(1) == Some("9"), "{small:?}");
    assert!(!read("braid.cancel.capacity == 1234 && braid.tag == 9", "frame.number").is_empty());
    assert!(
        distinct(&read("braid.cause", "braid.cause"))
            .is_superset(&["the channel's cause", "the connection's cause é"].into())
    );

    // Batches are taken apart, so that every byte of the large message is in some packet, which is acknowledged.
    let pieces = read(&format!("braid.data.total == {LARGE}"), "braid.data.offset braid.data.length");
    assert!(pieces.iter().any(|batch| batch.contains(',')));
    let numbers = |list: &str| list.split(',').map(|number| number.parse().unwrap()).collect::<Vec<usize>>();
    let pairs = |lines: &[String]| {
        let columns = lines.iter().map(|line| line.split_once(' ').unwrap());
        columns.flat_map(|(left, right)| numbers(left).into_iter().zip(numbers(right))).collect::<Vec<_>>()
    };
    let covered: BTreeSet<_> = pairs(&pieces).into_iter().flat_map(|(offset, len)| offset..offset + len).collect();
    assert!(covered.into_iter().eq(0..LARGE));
    let ranges = pairs(&read("ip.src == 198.18.0.2 && braid.ack.first", "braid.ack.first braid.ack.last"));
    let last_piece = read(&format!("braid.data.total == {LARGE}"), "braid.number").pop().unwrap();
    assert!(ranges.iter().any(|&(first, last)| (first..=last).contains(&numbers(&last_piece)[0])), "{ranges:?}");
}

#[test]
#[ignore = "needs root"]
fn damaged_and_shortened_captures_are_read_without_a_lua_error() {
    let capture = Capture::of_conversation(&[]);
    let ports = format!("braid.ports:{},{}", capture.ports[0], capture.ports[1]);
    // With no CRC to tell by, the heuristic of DCE/RPC, whose version is also 4, would take them.
    let by_port = ["-o", &ports, "-o", "udp.try_heuristic_first:false"];
    let shortened = read(&capture.edited("-s 96"), &by_port, &mistakes(), "frame.number udp.length _ws.expert.message");
    assert_eq!(shortened, [""; 0]);
    let mut complaints = 0;
    for seed in 1..=4 {
        let damaged = capture.edited(&format!("-E 0.05 -o 42 --seed {seed}"));
        let flagged = read(&damaged, &["-o", &ports], "_ws.lua.error || braid.bad_crc", "_ws.expert.message");
        assert!(!flagged.iter().any(|message| message.contains("Lua")), "{flagged:?}");
        complaints += flagged.len();
    }
    assert!(complaints > 0);
}

#[test]
#[ignore = "needs root"]
fn sealed_packets_are_known_by_the_tokens_in_their_hellos() {
    let capture = Capture::of_conversation(&[("BRAID_ENCRYPT", "1")]);
    let filter = format!("{} || braid.frame || (braid.kind == 0 && !braid.aead_tag)", mistakes());
    assert_eq!(read(&capture.file(), &[], &filter, "frame.number"), [""; 0]);
    assert!(distinct(&read(&capture.file(), &[], "braid.aead_tag", "braid.number")).len() > LARGE / 3470);
}
