//! A cloud's long route, as a process between two interfaces, since netem neither delays by flow nor is in every kernel.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::ifaddrs::getifaddrs;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, sockopt};

use super::Cloud;

/// How often it looks whether the lab is still there.
const TICK: Duration = Duration::from_millis(200);
/// The addresses and ports of an IPv4 frame. Of an IPv6 one, the ports.
const FLOW_V4: std::ops::Range<usize> = 26..38;
const FLOW_V6: std::ops::Range<usize> = 54..58;
/// So many arrivals are taken before what is due goes out.
const BATCH: usize = 32;

fn tap(interface: &str) -> Result<OwnedFd> {
    let mut own = getifaddrs()?.filter(|it| it.interface_name == interface);
    let address = own.find_map(|it| it.address?.as_link_addr().copied()).context("the route has no interface")?;
    let tap = socket::socket(
        AddressFamily::Packet,
        SockType::Raw,
        SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
        SockProtocol::EthAll,
    )?;
    socket::bind(tap.as_raw_fd(), &address)?;
    socket::setsockopt(&tap, sockopt::RcvBufForce, &(64 << 20))?;
    socket::setsockopt(&tap, sockopt::SndBufForce, &(64 << 20))?;
    Ok(tap)
}

pub fn run(namespace: &Path, cloud: Cloud) -> Result<()> {
    setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)?;
    // A new lab may take the name.
    let inode = namespace.metadata()?.ino();
    // A route does not wait for the ranks' turns on the cores.
    let renice =
        std::process::Command::new("renice").args(["-n", "-10", "-p", &nix::unistd::gettid().to_string()]).output()?;
    ensure!(renice.status.success(), "cannot raise the route's priority");
    let (taps, hasher, mut buffer) = ([tap("host0")?, tap("host1")?], RandomState::new(), vec![0; 1 << 17]);
    // Frames by when they are due, and when each capped flow has sent all that it has.
    let (mut held, mut busy_until) = (BTreeMap::<(Instant, u64), (usize, Vec<u8>)>::new(), HashMap::new());
    let (mut count, mut checked) = (0, Instant::now());
    loop {
        let now = Instant::now();
        while let Some(due) = held.first_entry().filter(|first| first.key().0 <= now) {
            let (side, frame) = due.remove();
            // The link's full queue refuses it, which is a loss like any other.
            let _ = socket::send(taps[side].as_raw_fd(), &frame, MsgFlags::empty());
        }
        if now - checked >= TICK {
            checked = now;
            if !namespace.metadata().is_ok_and(|it| it.ino() == inode) {
                return Ok(());
            }
        }
        let wait = held.first_key_value().map_or(TICK, |((due, _), _)| due.saturating_duration_since(Instant::now()));
        let _ =
            ppoll(&mut taps.each_ref().map(|tap| PollFd::new(tap.as_fd(), PollFlags::POLLIN)), Some(wait.into()), None);
        for (side, tap) in taps.iter().enumerate() {
            for _ in 0..BATCH {
                let Ok(len) = socket::recv(tap.as_raw_fd(), &mut buffer, MsgFlags::empty()) else { break };
                let (frame, mut leaves) = (&buffer[..len], Instant::now());
                let flow =
                    hasher.hash_one((side, frame.get(if frame.get(12) == Some(&8) { FLOW_V4 } else { FLOW_V6 })));
                count += 1;
                if hasher.hash_one(count) % 10_000 < cloud.loss.into() {
                    continue;
                }
                if let Some(mbit) = cloud.flow_mbit {
                    let time_for = |bytes: usize| Duration::from_nanos(8000 * bytes as u64) / mbit;
                    let free = busy_until.entry(flow).or_insert(leaves);
                    if *free > leaves + time_for(cloud.queue_kb as usize * 1024) {
                        continue;
                    }
                    leaves = leaves.max(*free) + time_for(len);
                    *free = leaves;
                }
                let delay =
                    Duration::from_micros(u64::from(cloud.rtt_us) / 2 + flow % (u64::from(cloud.spread_us) + 1));
                held.insert((leaves + delay, count), (1 - side, frame.into()));
            }
        }
    }
}
