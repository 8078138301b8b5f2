//! What only a real NIC's driver would switch on.

use std::fs::File;
use std::net::UdpSocket;
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use xtask::lab::{Lab, Settings};

use crate::interface::Interface;
use crate::{Envelope, Link, LinkChoice, LinkConfig, sys};

/// In copy mode the kernel stands in for a NIC that lacks the offload, and the receiving kernel checks its work.
#[test]
#[ignore = "needs root"]
fn a_checksum_that_is_left_to_the_nic_comes_out_right() {
    let lab = Lab::temporary(Settings::pair()).unwrap();
    let enter = |host: usize| {
        let script = format!(
            "echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6; ip link set eth0 address 02:00:00:00:00:0{host}
             ip address add fd00::1{host}/64 dev eth0 nodad; ip neighbour add fd00::11 dev eth0 lladdr 02:00:00:00:00:01"
        );
        lab.shell_on_host(host, &script).unwrap();
        setns(File::open(lab.namespace_file(host).unwrap()).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
    };
    let exchange = || {
        enter(1);
        let peer = UdpSocket::bind("[fd00::11]:7000").unwrap();
        peer.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        enter(0);
        let ip = peer.local_addr().unwrap().ip();
        let config = LinkConfig { choice: LinkChoice::Xdp, route_to: Some(ip), paths: 4, ..LinkConfig::default() };
        let mut interface = Interface::choose(&config).unwrap();
        interface.device.features.get_or_insert_default().tx_checksum = true;
        let mut link = Link::open_on(interface, &config).unwrap();
        assert_eq!(link.info().reason.contains("checksum offload"), sys::kernel_version() >= (6, 11));
        let (route, mut buffer) = (link.route(ip, 7000, 7000).unwrap(), [0; 2000]);
        for len in (1..1400).step_by(37) {
            link.send(Envelope { route, path: len as u8, tos: 0 }, |slot| {
                slot[..len].fill(len as u8);
                len
            });
            link.flush().unwrap();
            assert_eq!(peer.recv(&mut buffer).unwrap(), len);
        }
        assert_eq!(link.counters().kernel_bytes_sent, 0);
    };
    std::thread::scope(|scope| scope.spawn(exchange).join().unwrap());
}
