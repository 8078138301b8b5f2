//! Reading a lab's traffic at a switch, where AF_XDP does not hide it.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{iter, thread};

use braid_tests::Testbed;
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, setsockopt, socket, sockopt};

const UDP: u8 = 17;
const UDP_HEADER: usize = 8;

pub struct Datagram {
    pub to: SocketAddr,
    pub payload: Vec<u8>,
}

/// Keeps the first few megabytes that cross a host's leaf.
pub struct Tap(OwnedFd);

impl Tap {
    pub fn at(testbed: &Testbed, host: usize) -> Tap {
        let leaf = File::open(testbed.lab().leaf_namespace_file(host).unwrap()).unwrap();
        let open = || {
            setns(leaf, CloneFlags::CLONE_NEWNET).unwrap();
            socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, SockProtocol::EthAll).unwrap()
        };
        let tap = thread::scope(|scope| scope.spawn(open).join().unwrap());
        setsockopt(&tap, sockopt::RcvBufForce, &(8 << 20)).unwrap();
        Tap(tap)
    }

    /// The IPv4 UDP datagrams so far, less the empty ones that check a neighbour, but no more than `most`.
    pub fn datagrams(self, most: usize) -> Vec<Datagram> {
        let mut buffer = vec![0; 1 << 16];
        let next =
            || recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT).ok().map(|len| parse(&buffer[..len]));
        iter::from_fn(next).flatten().take(most).collect()
    }
}

fn parse(packet: &[u8]) -> Option<Datagram> {
    let (ip, udp) = packet.split_first_chunk::<20>().filter(|(ip, _)| ip[0] == 0x45 && ip[9] == UDP)?;
    let to = (Ipv4Addr::new(ip[16], ip[17], ip[18], ip[19]), u16::from_be_bytes([udp[2], udp[3]]));
    Some(Datagram { to: to.into(), payload: udp[UDP_HEADER..].to_vec() }).filter(|it| !it.payload.is_empty())
}
