//! A cloud's long route, as a process between two interfaces, since netem neither delays by flow nor is in every kernel.
//!
//! It has the route's queues too, and works out each frame's fate from when the kernel took it. Behind this process, a real
//! queue would overflow whenever the process had been kept waiting, and its timer would cost a VM most of a core.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use nix::ifaddrs::getifaddrs;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{self, AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockProtocol, SockType, sockopt};
use nix::sys::time::TimeSpec;

use super::Cloud;

/// How often it looks whether the lab is still there.
const TICK: Duration = Duration::from_millis(200);
/// The addresses and ports of an IPv4 frame. Of an IPv6 one, the ports.
const FLOW_V4: std::ops::Range<usize> = 26..38;
const FLOW_V6: std::ops::Range<usize> = 54..58;
/// The shortest sleep, since each costs a VM as much as several frames do.
const GRAIN: Duration = Duration::from_micros(100);

/// Times are those of the wall clock, by which the kernel stamps frames.
fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// A drop-tail queue before a link.
#[derive(Default)]
struct Queue {
    empty_at: Duration,
}

impl Queue {
    /// When a frame that comes `at` has left, unless there is no room for it.
    fn pass(&mut self, at: Duration, len: usize, mbit: u32, queue_kb: u32) -> Option<Duration> {
        let time_for = |bytes: u64| Duration::from_nanos(8000 * bytes / u64::from(mbit));
        let leaves = self.empty_at.max(at) + time_for(len as u64);
        let fits = self.empty_at <= at || leaves - at <= time_for(1024 * u64::from(queue_kb));
        fits.then_some(leaves).inspect(|&leaves| self.empty_at = leaves)
    }
}

/// One way of the route: each flow's cap and delay, and then the link.
#[derive(Default)]
struct Way {
    hasher: RandomState,
    count: u64,
    caps: HashMap<u64, Queue>,
    /// Frames by when they reach the link.
    delayed: BTreeMap<(Duration, u64), Vec<u8>>,
    link: Queue,
    queued: VecDeque<(Duration, Vec<u8>)>,
}

impl Way {
    fn take(&mut self, at: Duration, frame: &[u8], cloud: &Cloud) {
        let flow = self.hasher.hash_one(frame.get(if frame.get(12) == Some(&8) { FLOW_V4 } else { FLOW_V6 }));
        self.count += 1;
        if cloud.loss > 0 && self.hasher.hash_one(self.count) % 10_000 < cloud.loss.into() {
            return;
        }
        let capped = |mbit| self.caps.entry(flow).or_default().pass(at, frame.len(), mbit, cloud.queue_kb);
        let Some(leaves) = cloud.flow_mbit.map_or(Some(at), capped) else { return };
        let delay = Duration::from_micros(u64::from(cloud.rtt_us) / 2 + flow % (u64::from(cloud.spread_us) + 1));
        self.delayed.insert((leaves + delay, self.count), frame.into());
    }

    /// The next frame that has come through by `now`.
    fn give(&mut self, now: Duration, cloud: &Cloud) -> Option<Vec<u8>> {
        while let Some(due) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            let ((at, _), frame) = due.remove_entry();
            self.queued.extend(self.link.pass(at, frame.len(), cloud.mbit, cloud.queue_kb).zip(Some(frame)));
        }
        self.queued.pop_front_if(|(leaves, _)| *leaves <= now).map(|(_, frame)| frame)
    }

    fn next_due(&self) -> Option<Duration> {
        self.queued.front().map(|(leaves, _)| *leaves).or_else(|| Some(self.delayed.first_key_value()?.0.0))
    }
}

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
    socket::setsockopt(&tap, sockopt::ReceiveTimestampns, &true)?;
    Ok(tap)
}

/// The length of the next frame, and when the kernel took it.
fn receive(tap: &OwnedFd, buffer: &mut [u8], control: &mut [u8]) -> Option<(usize, Duration)> {
    let parts = &mut [IoSliceMut::new(buffer)];
    let message = socket::recvmsg::<()>(tap.as_raw_fd(), parts, Some(control), MsgFlags::empty()).ok()?;
    let Some(ControlMessageOwned::ScmTimestampns(at)) = message.cmsgs().ok()?.next() else { return None };
    Some((message.bytes, at.into()))
}

pub fn run(namespace: &Path, cloud: Cloud) -> Result<()> {
    setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)?;
    // A new lab may take the name.
    let inode = namespace.metadata()?.ino();
    // A route does not wait for the ranks' turns on the cores.
    let renice =
        std::process::Command::new("renice").args(["-n", "-10", "-p", &nix::unistd::gettid().to_string()]).output()?;
    ensure!(renice.status.success(), "cannot raise the route's priority");
    let (taps, mut ways) = ([tap("host0")?, tap("host1")?], [Way::default(), Way::default()]);
    let (mut buffer, mut control, mut checked) = (vec![0; 1 << 17], nix::cmsg_space!(TimeSpec), now());
    loop {
        let began = now();
        for (side, way) in ways.iter_mut().enumerate() {
            while let Some((len, at)) = receive(&taps[side], &mut buffer, &mut control) {
                way.take(at, &buffer[..len], &cloud);
                // A flood must not keep what is due from going out.
                if at > began {
                    break;
                }
            }
            while let Some(frame) = way.give(began, &cloud) {
                // A host that refuses it has lost a frame like any other.
                let _ = socket::send(taps[1 - side].as_raw_fd(), &frame, MsgFlags::empty());
            }
        }
        if began.abs_diff(checked) >= TICK {
            checked = began;
            if !namespace.metadata().is_ok_and(|it| it.ino() == inode) {
                return Ok(());
            }
        }
        // What arrives meanwhile is due no sooner than the shortest delay, so it need not end the sleep.
        let shortest = Duration::from_micros(u64::from(cloud.rtt_us) / 2);
        if let Some(due) = ways.iter().filter_map(Way::next_due).min() {
            std::thread::sleep(due.saturating_sub(now()).min(shortest).max(GRAIN));
        } else {
            let _ = ppoll(
                &mut taps.each_ref().map(|tap| PollFd::new(tap.as_fd(), PollFlags::POLLIN)),
                Some(TICK.into()),
                None,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each frame comes through, in microseconds, of 100 of 1,000 bytes that a flow sends `gap` apart.
    fn arrivals(cloud: Cloud, gap: u64, first_look: u64) -> Vec<u64> {
        let mut way = Way::default();
        (0..100).for_each(|index| way.take(Duration::from_micros(index * gap), &[0; 1000], &cloud));
        let through = |at| vec![at; std::iter::from_fn(|| way.give(Duration::from_micros(at), &cloud)).count()];
        (first_look..20_000).flat_map(through).collect()
    }

    #[test]
    fn a_burst_overflows_the_link_or_its_flows_cap_and_a_late_look_loses_nothing() {
        let cloud = Cloud { rtt_us: 2000, mbit: 80, queue_kb: 4, ..Cloud::default() };
        assert_eq!(arrivals(cloud, 0, 0), [1100, 1200, 1300, 1400]);
        assert_eq!(arrivals(Cloud { flow_mbit: Some(8), ..cloud }, 0, 0), [2100, 3100, 4100, 5100]);
        assert_eq!(arrivals(cloud, 100, 19_999).len(), 100);
        assert_eq!(arrivals(Cloud { loss: 10_000, ..cloud }, 100, 0), [0; 0]);
    }
}
