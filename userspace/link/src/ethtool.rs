//! What a driver says of itself. None of these requests needs privileges or changes anything.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;

use zerocopy::IntoBytes;

use crate::sys;

// From linux/ethtool.h.
const GDRVINFO: u32 = 0x03;
const GCOALESCE: u32 = 0x0e;
const GSTRINGS: u32 = 0x1b;
const GSTATS: u32 = 0x1d;
const GSSET_INFO: u32 = 0x37;
const GFEATURES: u32 = 0x3a;
const GCHANNELS: u32 = 0x3c;
const SET_STATISTICS: u32 = 1;
const SET_FEATURES: u32 = 4;
const STRING_BYTES: usize = 32;
/// The sizes of `ethtool_drvinfo`, `ethtool_channels` and `ethtool_coalesce`.
const DRVINFO_WORDS: usize = 49;
const CHANNELS_WORDS: usize = 9;
const COALESCE_WORDS: usize = 23;

/// The kernel writes as many entries of a list as there are by then, whatever room it is told of. A change of queues
/// between two requests can add this many at most: mlx5 has some 100 counters for each of 256.
const MOST_ENTRIES_ADDED: usize = 1 << 15;

/// Sends a request that begins with `head`, and has room for an answer of `words`.
fn ask(socket: &impl AsRawFd, ifname: &str, head: &[u32], words: usize) -> io::Result<Vec<u32>> {
    let mut message = vec![0; words];
    message[..head.len()].copy_from_slice(head);
    let mut request = sys::interface_request(ifname);
    request.ifr_ifru.ifru_data = message.as_mut_ptr().cast();
    // SAFETY: the kernel reads one `ifreq`, and each caller gives its command room for all that it can write.
    sys::check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) })?;
    Ok(message)
}

/// A name in a field of fixed size, which it may fill.
pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)).into_owned()
}

pub(crate) fn driver(socket: &impl AsRawFd, ifname: &str) -> io::Result<Driver> {
    let answer = ask(socket, ifname, &[GDRVINFO], DRVINFO_WORDS)?;
    Ok(Driver { name: text(answer[1..9].as_bytes()), version: text(answer[9..17].as_bytes()) })
}

pub(crate) fn channels(socket: &impl AsRawFd, ifname: &str) -> io::Result<Channels> {
    let answer = ask(socket, ifname, &[GCHANNELS], CHANNELS_WORDS)?;
    let [max_rx, max_tx, max_combined, rx, tx, combined] = [1, 2, 4, 5, 6, 8].map(|at| answer[at]);
    Ok(Channels { rx, tx, combined, max_rx, max_tx, max_combined })
}

pub(crate) fn moderation(socket: &impl AsRawFd, ifname: &str) -> io::Result<Moderation> {
    let answer = ask(socket, ifname, &[GCOALESCE], COALESCE_WORDS)?;
    Ok(Moderation { micros: answer[1], adaptive: answer[10] != 0 })
}

fn names(socket: &impl AsRawFd, ifname: &str, set: u32) -> io::Result<Vec<String>> {
    let mask: [u32; 2] = zerocopy::transmute!(1u64 << set);
    let count = ask(socket, ifname, &[GSSET_INFO, 0, mask[0], mask[1]], 5)?[4] as usize;
    let answer = ask(socket, ifname, &[GSTRINGS, set], 3 + (count + MOST_ENTRIES_ADDED) * STRING_BYTES / 4)?;
    Ok(answer[3..].as_bytes().chunks(STRING_BYTES).take(answer[2] as usize).map(text).collect())
}

pub(crate) fn statistics(socket: &impl AsRawFd, ifname: &str) -> io::Result<Vec<(String, u64)>> {
    let names = names(socket, ifname, SET_STATISTICS)?;
    let answer = ask(socket, ifname, &[GSTATS], 2 + 2 * (names.len() + MOST_ENTRIES_ADDED))?;
    if answer[1] as usize != names.len() {
        return Err(io::ErrorKind::Interrupted.into());
    }
    let (values, _) = answer[2..].as_bytes().as_chunks();
    Ok(names.into_iter().zip(values.iter().map(|&value| u64::from_ne_bytes(value))).collect())
}

pub(crate) fn active_features(socket: &impl AsRawFd, ifname: &str) -> io::Result<Vec<String>> {
    let names = names(socket, ifname, SET_FEATURES)?;
    let blocks = names.len().div_ceil(32);
    // A block is four words: available, requested, active and fixed.
    let answer = ask(socket, ifname, &[GFEATURES, blocks as u32], 2 + 4 * blocks)?;
    let is_active = |bit: usize| answer[2 + bit / 32 * 4 + 2] >> (bit % 32) & 1 == 1;
    Ok(names.into_iter().enumerate().filter(|(bit, _)| is_active(*bit)).map(|(_, name)| name).collect())
}

/// What `ethtool -l` shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Channels {
    pub rx: u32,
    pub tx: u32,
    pub combined: u32,
    pub max_rx: u32,
    pub max_tx: u32,
    pub max_combined: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Driver {
    pub name: String,
    pub version: String,
}

/// How long the NIC holds back a receive interrupt, as `ethtool -c` shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moderation {
    pub micros: u32,
    pub adaptive: bool,
}
