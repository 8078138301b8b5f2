//! Stages datagrams back to back, so that a run of like ones goes to the kernel as one GSO send.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::Paths;
use super::calls::{self, Outgoing};
use crate::error::During;
use crate::{Envelope, IPV6_AND_UDP_HEADERS, LinkError};

/// Four full GSO sends, which still fit in a core's L2 cache.
const STAGING_BYTES: usize = 256 << 10;
/// More sends than this in one flush would keep the caller from receiving for over a millisecond.
const MAX_BURSTS: usize = 256;
/// `UDP_MAX_SEGMENTS` in the oldest kernels with GSO.
const MAX_SEGMENTS: usize = 64;
/// A GSO send is one IP packet until it is cut.
const MAX_BURST_BYTES: usize = u16::MAX as usize - IPV6_AND_UDP_HEADERS;
/// How long a full socket may hold up the others. 100 Mb/s drains a whole staging buffer in this time, so a socket
/// that is still full is stuck, as behind a neighbour that does not answer.
const PATIENCE: Duration = Duration::from_millis(20);

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) address: SocketAddr,
    /// It is an address of this host, other than the link's own.
    pub(crate) other_local: bool,
}

/// Datagrams with one envelope and one size, but for a shorter last one, that lie together in the staging buffer.
#[derive(Clone, Copy)]
struct Burst {
    start: usize,
    len: usize,
    segment: usize,
    count: usize,
    to: Target,
    envelope: Envelope,
}

impl Burst {
    fn can_take(&self, len: usize, envelope: Envelope) -> bool {
        self.envelope == envelope
            && (1..=self.segment).contains(&len)
            && self.len == self.count * self.segment
            && self.count < MAX_SEGMENTS
            && self.len + len <= MAX_BURST_BYTES
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Gso {
    On,
    /// A burst failed with this error number. If its first datagram goes through alone, GSO was the cause.
    Suspect(i32),
    Refused,
}

pub(crate) struct Sender {
    paths: Paths,
    max_datagram: usize,
    staging: Box<[u8]>,
    staged: usize,
    bursts: VecDeque<Burst>,
    gso: Gso,
    blocked_since: Option<Instant>,
    /// The kernel refused a datagram since this was last asked.
    refused: bool,
    bytes_sent: u64,
}

impl Sender {
    pub(crate) fn new(paths: Paths, max_datagram: usize) -> Self {
        Self {
            paths,
            max_datagram,
            staging: vec![0; STAGING_BYTES].into(),
            staged: 0,
            bursts: VecDeque::with_capacity(MAX_BURSTS + MAX_SEGMENTS),
            gso: Gso::On,
            blocked_since: None,
            refused: false,
            bytes_sent: 0,
        }
    }

    #[inline]
    pub(crate) fn paths(&self) -> &Paths {
        &self.paths
    }

    #[inline]
    pub(crate) fn slot(&mut self) -> Option<&mut [u8]> {
        self.staging.get_mut(self.staged..self.staged + self.max_datagram).filter(|_| self.bursts.len() < MAX_BURSTS)
    }

    pub(crate) fn commit(&mut self, len: usize, to: &Target, envelope: Envelope) {
        match self.bursts.back_mut() {
            Some(last) if self.gso != Gso::Refused && last.can_take(len, envelope) => {
                last.len += len;
                last.count += 1;
            }
            _ => self.bursts.push_back(Burst { start: self.staged, len, segment: len, count: 1, to: *to, envelope }),
        }
        self.staged += len;
    }

    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        !self.bursts.is_empty()
    }

    #[inline]
    pub(crate) fn ends_in_long_burst(&self) -> bool {
        self.bursts.back().is_some_and(|burst| burst.len > MAX_BURST_BYTES / 2)
    }

    #[inline]
    pub(crate) fn take_refusal(&mut self) -> bool {
        std::mem::take(&mut self.refused)
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    pub(crate) fn flush(&mut self) -> Result<(), LinkError> {
        // Once retries has run out, every full socket in this flush loses its datagrams at once.
        let impatient = self.blocked_since.is_some_and(|since| since.elapsed() >= PATIENCE);
        while let Some(&first) = self.bursts.front() {
            match self.send_on(first.envelope.path, first.to.other_local) {
                Ok(sent) => self.retire(sent),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !impatient => {
                    self.blocked_since.get_or_insert_with(Instant::now);
                    return Ok(());
                }
                Err(error) => self.recover(first, error)?,
            }
        }
        self.staged = 0;
        self.blocked_since = None;
        Ok(())
    }

    /// One call for the bursts at the front that share a socket.
    fn send_on(&self, path: u8, other_local: bool) -> io::Result<usize> {
        let shares_socket = |burst: &&Burst| burst.envelope.path == path && burst.to.other_local == other_local;
        let outgoing = self.bursts.iter().take_while(shares_socket).map(|burst| Outgoing {
            bytes: &self.staging[burst.start..][..burst.len],
            to: &burst.to.address,
            tos: burst.envelope.tos,
            segment: (burst.count > 1).then_some(burst.segment as u16),
        });
        calls::send(self.paths.socket(path, other_local), outgoing)
    }

    fn retire(&mut self, sent: usize) {
        self.bytes_sent += self.bursts.drain(..sent).map(|burst| burst.len as u64).sum::<u64>();
        self.blocked_since = None;
        if let Gso::Suspect(code) = self.gso {
            self.gso = Gso::Refused;
            let error = io::Error::from_raw_os_error(code);
            tracing::warn!(
                "the kernel refuses UDP GSO ({error}), so datagrams are sent one by one, which is slower; \
                 older kernels need transmit checksum offload for it (ethtool -K IFNAME tx on)"
            );
        }
    }

    /// Drops the first burst, which the kernel refused, or queues it again as single datagrams.
    fn recover(&mut self, burst: Burst, error: io::Error) -> Result<(), LinkError> {
        use libc::{EACCES, EADDRNOTAVAIL, EAGAIN, ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, EINTR, EINVAL, EIO};
        use libc::{EMSGSIZE, ENETDOWN, ENETUNREACH, ENOBUFS, ENODEV, ENOMEM, ENXIO, EPERM};
        self.bursts.pop_front();
        self.refused = true;
        if self.gso != Gso::Refused {
            self.gso = Gso::On;
        }
        match error.raw_os_error() {
            Some(code @ (EIO | EINVAL | EMSGSIZE)) if burst.count > 1 => {
                if code != EMSGSIZE && self.gso == Gso::On {
                    self.gso = Gso::Suspect(code);
                }
                for offset in (0..burst.len).step_by(burst.segment).rev() {
                    let len = burst.segment.min(burst.len - offset);
                    self.bursts.push_front(Burst { start: burst.start + offset, len, segment: len, count: 1, ..burst });
                }
                Ok(())
            }
            // A blackhole route gives EINVAL, and a firewall EPERM.
            Some(
                EACCES | EADDRNOTAVAIL | EAGAIN | ECONNREFUSED | EHOSTDOWN | EHOSTUNREACH | EINTR | EINVAL | EMSGSIZE
                | ENETDOWN | ENETUNREACH | ENOBUFS | ENODEV | ENOMEM | ENXIO | EPERM,
            ) => Ok(()),
            _ => Err(error).during("send on a UDP socket"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, UdpSocket};

    use super::*;
    use crate::Route;

    fn pair() -> (Sender, UdpSocket) {
        let peer = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        peer.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        (Sender::new(Paths::bind(Ipv4Addr::LOCALHOST.into(), None, 2, None, &[]).unwrap(), 2000), peer)
    }

    fn stage(sender: &mut Sender, peer: &UdpSocket, path: u8, lens: &[usize]) {
        let to = Target { address: peer.local_addr().unwrap(), other_local: false };
        for &len in lens {
            sender.slot().unwrap()[..len].fill(len as u8);
            sender.commit(len, &to, Envelope { route: Route(0), path, tos: 0 });
        }
    }

    fn counts(sender: &Sender) -> Vec<usize> {
        sender.bursts.iter().map(|burst| burst.count).collect()
    }

    #[test]
    fn a_burst_ends_at_a_short_a_longer_or_an_empty_datagram_and_at_another_path() {
        let (mut sender, peer) = pair();
        stage(&mut sender, &peer, 0, &[100, 100, 40, 40, 50, 0, 0, 50]);
        stage(&mut sender, &peer, 1, &[50]);
        assert_eq!(counts(&sender), [3, 1, 1, 1, 1, 1, 1]);
    }

    #[test]
    fn a_burst_stays_within_the_kernels_limits() {
        let (mut sender, peer) = pair();
        stage(&mut sender, &peer, 0, &[10; 65]);
        stage(&mut sender, &peer, 1, &[2000; 33]);
        assert_eq!(counts(&sender), [64, 1, 32, 1]);
        sender.flush().unwrap();
        assert_eq!((sender.gso, sender.bytes_sent), (Gso::On, 66_650));
    }

    #[test]
    fn a_burst_is_long_past_half_a_send_and_until_another_follows() {
        let (mut sender, peer) = pair();
        let mut is_long_after = |path, lens: &[usize]| {
            stage(&mut sender, &peer, path, lens);
            sender.ends_in_long_burst()
        };
        let stages = [(0, &[2000; 16][..]), (0, &[2000]), (0, &[66]), (1, &[2000])];
        assert_eq!(stages.map(|(path, lens)| is_long_after(path, lens)), [false, true, true, false]);
    }

    #[test]
    fn datagrams_still_arrive_when_the_kernel_refuses_gso() {
        const SO_NO_CHECK: libc::c_int = 11;
        let (mut sender, peer) = pair();
        // The kernel refuses to segment for a socket that sends no checksums.
        crate::sys::set_option(sender.paths.socket(0, false), libc::SOL_SOCKET, SO_NO_CHECK, 1).unwrap();
        stage(&mut sender, &peer, 0, &[100, 100, 40]);
        sender.flush().unwrap();
        let mut buffer = [0; 2000];
        for len in [100, 100, 40] {
            assert_eq!(peer.recv(&mut buffer).unwrap(), len);
            assert_eq!(buffer[..len], vec![len as u8; len]);
        }
        stage(&mut sender, &peer, 0, &[100, 100]);
        assert_eq!(counts(&sender), [1, 1]);
    }
}
