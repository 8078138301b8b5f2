//! What the agent and its clients refuse of each other.

use std::io::IoSlice;
use std::net::{SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use braid_link::LinkChoice::{Auto, Xdp};
use braid_link::{Agent, AgentConfig, LinkKind};
use nix::sys::socket::{self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType};
use nix::sys::socket::{SockaddrIn, UnixAddr, setsockopt, sockopt};
use nix::sys::time::TimeVal;

use crate::lab::*;
use crate::processes::Office;

const ASK: &str = "braid-agent 2 ask eth0 0 255 false false false";

fn new_socket(family: AddressFamily, kind: SockType) -> OwnedFd {
    socket::socket(family, kind, SockFlag::SOCK_CLOEXEC, None).unwrap()
}

struct Client(OwnedFd);

impl Client {
    fn connect(path: &Path) -> Self {
        let client = new_socket(AddressFamily::Unix, SockType::SeqPacket);
        setsockopt(&client, sockopt::ReceiveTimeout, &TimeVal::new(40, 0)).unwrap();
        socket::connect(client.as_raw_fd(), &UnixAddr::new(path).unwrap()).unwrap();
        Self(client)
    }

    fn hear(&self) -> String {
        let mut bytes = [0; 2048];
        let len = socket::recv(self.0.as_raw_fd(), &mut bytes, MsgFlags::empty()).unwrap();
        String::from_utf8(bytes[..len].to_vec()).unwrap()
    }

    fn answer_to(path: &Path, text: &str, descriptors: &[&OwnedFd]) -> String {
        let client = Self::connect(path);
        assert_says(client.hear(), "greeting");
        let descriptors: Vec<_> = descriptors.iter().map(|descriptor| descriptor.as_raw_fd()).collect();
        let (text, rights) = ([IoSlice::new(text.as_bytes())], [ControlMessage::ScmRights(&descriptors)]);
        socket::sendmsg::<()>(client.0.as_raw_fd(), &text, &rights, MsgFlags::empty(), None).unwrap();
        client.hear()
    }
}

#[test]
#[ignore = "needs root"]
fn a_request_without_proof_of_its_port_or_that_makes_no_sense_is_refused_and_leaves_nothing() {
    let (_a, b) = pair();
    let office = Office::new();
    let agent = office.agent(&b);
    let descriptors = agent.descriptors();
    b.enter(|| {
        let bound = |ip: &str, prepare: &dyn Fn(&OwnedFd) -> nix::Result<()>| {
            let udp = new_socket(AddressFamily::Inet, SockType::Datagram);
            prepare(&udp).unwrap();
            socket::bind(udp.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(ip.parse().unwrap(), 0))).unwrap();
            udp
        };
        let connected = UdpSocket::bind((B, 0)).unwrap();
        connected.connect((A, 9)).unwrap();
        let proofs = [
            (TcpListener::bind((B, 0)).unwrap().into(), "not a bound UDP socket"),
            (new_socket(AddressFamily::Inet, SockType::Datagram), "not a bound UDP socket"),
            (std::fs::File::open("/dev/null").unwrap().into(), "not a bound UDP socket"),
            (connected.into(), "does not hold that port alone"),
            (bound(B, &|udp| setsockopt(udp, sockopt::ReuseAddr, &true)), "does not hold that port alone"),
            (bound(B, &|udp| setsockopt(udp, sockopt::BindToDevice, &"lo".into())), "does not hold that port alone"),
            (bound(A, &|udp| setsockopt(udp, sockopt::IpFreebind, &true)), "is not an address of \"eth0\""),
            (bound("0.0.0.0", &|_| Ok(())), "is not an address of \"eth0\""),
        ];
        for (proof, words) in &proofs {
            assert_says(Client::answer_to(&office.socket(), ASK, &[proof]), words);
        }
        let good = bound(B, &|_| Ok(()));
        let cases = [
            (ASK, 0, "without its descriptors"),
            ("braid-agent 2 mapped", 1, "out of turn"),
            ("braid-agent 2 ask eth0 0 255 true false false", 1, "--allow-zero-copy"),
            ("braid-agent 1 ask", 1, "version 1"),
            ("GET / HTTP/1.1\r\n", 40, "does not speak"),
            (&"x".repeat(50_000), 1, "does not speak"),
        ];
        for (text, copies, words) in cases {
            assert_says(Client::answer_to(&office.socket(), text, &vec![&good; copies]), words);
        }
        eventually("the agent to close what it was sent", || agent.descriptors() == descriptors);
        assert!(!b.has_program());
        // This client leaves in the middle, and its queue goes to the next.
        assert_says(Client::answer_to(&office.socket(), ASK, &[&good]), "offer");
    });
    assert_eq!(office.open_as(&b, NOBODY, Xdp).unwrap().info().queue, Some(0));
}

#[test]
#[ignore = "needs root"]
fn silent_clients_are_bounded_in_number_and_in_time() {
    let (_a, b) = pair();
    let office = Office::new();
    let _agent = office.agent(&b);
    let silent: Vec<_> = (0..129).map(|_| Client::connect(&office.socket())).collect();
    assert_says(silent[128].hear(), "128 clients are waiting");
    for client in &silent[..128] {
        assert_says(client.hear(), "greeting");
        assert_says(client.hear(), "refusal no word in");
    }
    assert_eq!(office.open_as(&b, NOBODY, Auto).unwrap().info().kind, LinkKind::Xdp);
}

#[test]
#[ignore = "needs root"]
fn an_agent_that_never_answers_leaves_a_client_with_udp() {
    let (_a, b) = pair();
    let (office, listener) = (Office::new(), new_socket(AddressFamily::Unix, SockType::SeqPacket));
    let path = office.socket();
    b.sh(&format!("mkdir -m 755 {}", path.parent().unwrap().display()));
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(&path).unwrap()).unwrap();
    b.sh(&format!("chmod 666 {}", path.display()));
    socket::listen(&listener, Backlog::MAXCONN).unwrap();
    assert_says(&office.open_as(&b, NOBODY, Auto).unwrap().info().reason, "gave no queue: no word in");
}

#[test]
#[ignore = "needs root"]
fn an_agent_does_not_start_over_another_over_a_file_or_without_privileges() {
    let host = Host::new();
    let office = Office::new();
    let _agent = office.agent(&host);
    let refusal = |socket: &Path, user| {
        let mut config = AgentConfig::default();
        config.socket = socket.into();
        host.enter(|| {
            become_user(user, &[]);
            Agent::listen(config).err().unwrap()
        })
    };
    let file = office.socket().with_file_name("notes");
    std::fs::write(&file, "kept").unwrap();
    assert_says(refusal(&office.socket(), 0), "another agent listens there");
    assert_says(refusal(&file, 0), "something other than a socket");
    assert_says(refusal(&office.socket(), NOBODY), "needs root");
    assert_eq!(std::fs::read_to_string(file).unwrap(), "kept");
    assert_says(Client::connect(&office.socket()).hear(), "greeting");
}
