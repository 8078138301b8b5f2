//! AF_XDP by xsk-rs, with none of braid's code on a packet's way but the XDP program.
//!
//! A frame's descriptor is in one place: `free`, `queued`, `spent` or the kernel's rings. Only frames in the first three
//! are touched, and every `unsafe` block here rests on that.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use aya::Ebpf;
use aya::maps::{Array, XskMap};
use aya::programs::{Xdp, XdpMode};
use braid_ebpf_maps::{self as maps, Owner};
use braid_link::LinkConfig;
use braid_raw::{Control, PAUSE, Wire};
use nix::libc;
use xsk_rs::config::{BindFlags, LibxdpFlags, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/../ebpf/braid-xdp.o"));

// The sizes of braid's link, so that only the code differs.
const FRAME: u32 = 4096;
const RECEIVE_FRAMES: u32 = 2048;
const SEND_FRAMES: u32 = 512;
const BATCH: usize = 64;

/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 42;
const ETHERNET_HEADER: usize = 14;
/// A frame, less the kernel's headroom.
const MAX_MTU: usize = FRAME as usize - 256 - ETHERNET_HEADER;
/// Paths are the source ports from here up. Nothing is sent to them, so they need no socket.
const FIRST_SOURCE_PORT: u16 = 20000;
/// From linux/if_xdp.h. braid raises it too.
const XDP_MAX_TX_SKB_BUDGET: libc::c_int = 9;

/// A queue's place in the program's table.
type Entry = [u32; size_of::<maps::Queue>() / 4];

pub(super) struct Bare {
    rx: RxQueue,
    fill: FillQueue,
    tx: TxQueue,
    completions: CompQueue,
    umem: Umem,
    free: Vec<FrameDesc>,
    queued: Vec<FrameDesc>,
    spent: Vec<FrameDesc>,
    batch: [FrameDesc; BATCH],
    in_ring: bool,
    /// The headers of a frame from the other rank, turned round, which spares a look at routes and neighbours.
    headers: [u8; HEADERS],
    max_datagram: usize,
    _port: UdpSocket,
    _program: Ebpf,
}

impl Wire for Bare {
    fn join(config: &LinkConfig, control: &mut Control, timeout: Duration) -> Result<Self> {
        let nic = braid_link::inspect(config)?;
        let IpAddr::V4(ip) = nic.ip else { bail!("this peer speaks only IPv4; use --sockets braid") };
        ensure!(nic.mtu <= MAX_MTU && nic.device == nic.interface, "jumbo frames and VLANs need --sockets braid");
        ensure!(!nic.loopback, "loopback has no native XDP; name a NIC with --ifname");
        ensure!(nic.program.is_none(), "{} has an XDP program already; stop its owner", nic.interface);
        let port = UdpSocket::bind((ip, 0))?;
        let ours = SocketAddrV4::new(ip, port.local_addr()?.port());
        let mut bare = Self::open(&nic.interface, nic.mtu, config.zero_copy, ours, port, timeout)?;
        let (theirs, start, mut heard) = (control.swap(&ours)?, Instant::now(), None);
        loop {
            // New source ports each time, until one lands on the other rank's queue.
            (0..BATCH).try_for_each(|_| UdpSocket::bind((ip, 0))?.send_to(&[], theirs).map(drop))?;
            sleep(PAUSE);
            bare.frames(|frame| heard = heard.or(frame.first_chunk::<HEADERS>().copied()));
            if let (true, Some(frame)) = (control.swap(&heard.is_some())?, heard) {
                bare.headers = reply_to(frame, theirs.port());
                return Ok(bare);
            }
            ensure!(start.elapsed() < timeout, "no datagram came by AF_XDP in {timeout:?}; is UDP blocked?");
        }
    }

    fn limits(&self) -> (usize, usize) {
        (self.max_datagram, (RECEIVE_FRAMES as usize - BATCH) * self.max_datagram)
    }

    fn try_queue(&mut self, len: usize, path: u8, write: impl FnOnce(&mut [u8])) -> bool {
        let Some(mut descriptor) = self.free.pop() else { return false };
        // SAFETY: the frame was free.
        let mut frame = unsafe { self.umem.data_mut(&mut descriptor) };
        frame.cursor().set_pos(HEADERS + len);
        let (headers, payload) = frame.contents_mut().split_at_mut(HEADERS);
        headers.copy_from_slice(&self.headers);
        let mut set = |at: usize, value: usize| headers[at..at + 2].copy_from_slice(&(value as u16).to_be_bytes());
        let ip_length = HEADERS - ETHERNET_HEADER + len;
        let sum = usize::from(u16::from_be_bytes([self.headers[24], self.headers[25]])) + ip_length;
        set(16, ip_length);
        set(24, !((sum & 0xffff) + (sum >> 16)));
        set(34, usize::from(FIRST_SOURCE_PORT) + usize::from(path));
        set(38, 8 + len);
        write(payload);
        self.queued.push(descriptor);
        true
    }

    fn flush(&mut self) -> Result<()> {
        // SAFETY: the frames are ours, and those that the ring takes leave `queued` at once.
        let taken = unsafe { self.tx.produce(&self.queued) };
        self.queued.drain(..taken);
        if self.tx.needs_wakeup() {
            self.tx.wakeup()?;
        }
        self.in_ring = self.tx.nb_free_exact() < SEND_FRAMES;
        loop {
            // SAFETY: the ring is this UMEM's, and a completed frame is ours again.
            let count = unsafe { self.completions.consume(&mut self.batch) };
            self.free.extend_from_slice(&self.batch[..count]);
            if count < BATCH {
                return Ok(());
            }
        }
    }

    fn has_unsent(&self) -> bool {
        self.in_ring || !self.queued.is_empty()
    }

    fn receive(&mut self, _: Instant, _: bool, mut each: impl FnMut(&[u8], bool)) -> Result<usize> {
        let count = self.frames(|frame| {
            let end = HEADERS - 8 + usize::from(u16::from_be_bytes([frame[38], frame[39]]));
            each(frame.get(HEADERS..end).unwrap_or_default(), true);
        });
        if self.fill.needs_wakeup() {
            self.fill.wakeup(self.rx.fd_mut(), 0)?;
        }
        Ok(count)
    }
}

impl Bare {
    fn open(
        ifname: &str,
        mtu: usize,
        zero_copy: bool,
        ours: SocketAddrV4,
        port: UdpSocket,
        timeout: Duration,
    ) -> Result<Self> {
        let mut object =
            aya::EbpfLoader::new().btf(None).load(OBJECT).context("cannot load the XDP program; run as root")?;
        let program: &mut Xdp = object.program_mut(maps::PROGRAM).context("no entry point")?.try_into()?;
        program.load()?;
        program.attach(ifname, XdpMode::Driver).context("the driver refused the XDP program")?;

        let mut config = UmemConfig::builder();
        config.frame_size(FRAME.try_into()?).fill_queue_size((2 * RECEIVE_FRAMES).try_into()?);
        let config = config.comp_queue_size(SEND_FRAMES.try_into()?).build()?;
        let (umem, mut frames) = Umem::new(config, (RECEIVE_FRAMES + SEND_FRAMES).try_into()?, false)?;
        let mode = if zero_copy { BindFlags::XDP_ZEROCOPY } else { BindFlags::XDP_COPY };
        let config = SocketConfig::builder()
            .rx_queue_size(RECEIVE_FRAMES.try_into()?)
            .tx_queue_size(SEND_FRAMES.try_into()?)
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(mode | BindFlags::XDP_USE_NEED_WAKEUP)
            .build();
        let (name, start) = (ifname.parse()?, Instant::now());
        let (tx, rx, rings) = loop {
            // SAFETY: the UMEM is not shared, and libxdp is told to load no program.
            match unsafe { Socket::new(config, &umem, &name, 0) } {
                // The last run's socket leaves its queue a little late.
                Err(_) if start.elapsed() < timeout => sleep(PAUSE),
                result => break result.context("cannot bind to queue 0")?,
            }
        };
        let (mut fill, completions) = rings.context("the socket came without a fill ring")?;
        let free = frames.split_off(RECEIVE_FRAMES as usize);
        // SAFETY: the frames are this UMEM's and new.
        unsafe { fill.produce(&frames) };
        for (level, name, value) in [
            (libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, SEND_FRAMES),
            (libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, SEND_FRAMES * FRAME),
        ] {
            // SAFETY: the kernel reads four bytes. One that lacks the option refuses braid's too.
            unsafe { libc::setsockopt(rx.fd().as_raw_fd(), level, name, (&raw const value).cast(), 4) };
        }

        let owner = Owner::ipv4(nix::net::if_::if_nametoindex(ifname)?, ours.ip().octets(), ours.port(), 0);
        // SAFETY: an `Owner` is eight words of plain numbers, with no gap.
        let owner: [u32; 8] = unsafe { std::mem::transmute(owner) };
        let entry: Entry = std::array::from_fn(|at| *owner.get(at).unwrap_or(&0));
        Array::<_, Entry>::try_from(object.map_mut(maps::TABLE).context("no table")?)?.set(0, entry, 0)?;
        XskMap::try_from(object.map_mut(maps::SOCKETS).context("no sockets")?)?.set(0, rx.fd().as_raw_fd(), 0)?;
        Ok(Self {
            rx,
            fill,
            tx,
            completions,
            umem,
            free,
            queued: Vec::new(),
            spent: Vec::new(),
            batch: [FrameDesc::default(); BATCH],
            in_ring: false,
            headers: [0; HEADERS],
            max_datagram: mtu + ETHERNET_HEADER - HEADERS,
            _port: port,
            _program: object,
        })
    }

    fn frames(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        // SAFETY: the ring is this UMEM's.
        let count = unsafe { self.rx.consume(&mut self.batch) };
        for descriptor in &self.batch[..count] {
            // SAFETY: the kernel has given this frame up, and gets it back only below.
            each(unsafe { self.umem.data(descriptor) }.contents());
        }
        self.spent.extend_from_slice(&self.batch[..count]);
        if self.spent.len() >= BATCH / 2 {
            // SAFETY: the frames are ours, and those that the ring takes leave `spent` at once.
            let taken = unsafe { self.fill.produce(&self.spent) };
            self.spent.drain(..taken);
        }
        count
    }
}

/// Headers with no lengths or source port. The IPv4 checksum's place holds the sum of the rest.
fn reply_to(frame: [u8; HEADERS], port: u16) -> [u8; HEADERS] {
    let ip = [&[0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, 17, 0, 0], &frame[30..34], &frame[26..30]].concat();
    let sum: u32 = ip.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
    let mut headers = [0; HEADERS];
    headers[..34].copy_from_slice(&[&frame[6..12], &frame[..6], &frame[12..14], &ip].concat());
    headers[24..26].copy_from_slice(&((sum % 0xffff) as u16).to_be_bytes());
    headers[36..38].copy_from_slice(&port.to_be_bytes());
    headers
}
