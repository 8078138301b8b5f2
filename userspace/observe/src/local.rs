//! The socket through which a live endpoint is asked, and the search for those sockets.
//!
//! Its name is abstract, so it goes with the process. Such a name has no file permissions, so both ends check who the
//! other is; and it belongs to a network namespace, so root enters each in turn.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use nix::unistd::geteuid;
use serde::de::DeserializeOwned;

use crate::record::{self, FormatError, Record, SIZE_MAX};
use crate::status::Status;

const PREFIX: &str = "braid/observe/";
/// The user that stands for all those of whom a user namespace knows nothing.
const UNMAPPED_USER: u32 = 65534;
/// Sockets asked at a time. Most of that is waiting, and a stopped process takes its whole time-out.
const AT_ONCE: usize = 64;

pub(crate) fn bind() -> io::Result<std::os::unix::net::UnixListener> {
    // A name that cannot be guessed cannot be taken first by somebody else.
    let unique = getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?;
    let name = format!("{PREFIX}{}/{unique:016x}", std::process::id());
    mio::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?).map(Into::into)
}

fn credentials(socket: &impl AsFd) -> io::Result<UnixCredentials> {
    Ok(getsockopt(socket, sockopt::PeerCredentials)?)
}

/// Whether the caller is this user or root.
pub(crate) fn may_ask(socket: &impl AsFd) -> bool {
    let all_are_mapped = || fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    credentials(socket).is_ok_and(|caller| {
        caller.uid() == 0 || (caller.uid() == geteuid().as_raw() && (caller.uid() != UNMAPPED_USER || all_are_mapped()))
    })
}

/// What one endpoint answered.
#[derive(Debug)]
pub struct Reply<T> {
    /// Its process, as this one numbers them.
    pub pid: u32,
    pub answer: Result<T, AskError>,
}

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("it does not answer: it is stopped, or has no core to run on")]
    Silent,
    #[error("cannot ask it: {0}")]
    System(#[from] io::Error),
    #[error("cannot read its answer: {0}")]
    Format(#[from] FormatError),
}

/// Asks this user's endpoints on this host, or everyone's for root.
#[derive(Clone, Debug)]
pub struct Survey {
    /// Only these processes, if there are any.
    pub pids: Vec<u32>,
    /// How long an endpoint has to answer.
    pub patience: Duration,
}

struct Found {
    name: String,
    /// A process in its network namespace, unless that is this one's.
    enter: Option<u32>,
    /// Its process's own idea of its number.
    pid: u32,
}

impl Survey {
    /// Fails if one of `pids` is no process.
    pub fn new(pids: &[u32], patience: Duration) -> io::Result<Self> {
        match pids.iter().find(|pid| !fs::exists(format!("/proc/{pid}")).unwrap_or(true)) {
            Some(pid) => Err(io::Error::other(format!("there is no process {pid}; check --pid"))),
            None => Ok(Self { pids: pids.to_vec(), patience }),
        }
    }

    /// Without the paths.
    pub fn statuses(&self) -> Vec<Reply<Status>> {
        self.ask_all("status\n", record::parse_bare)
    }

    /// With the paths, and only the peers that are called `peer`, if that is given.
    pub fn statuses_with_paths(&self, peer: Option<&str>) -> Vec<Reply<Status>> {
        self.ask_all(&format!("paths {}\n", peer.unwrap_or_default()), record::parse_bare)
    }

    pub fn records(&self) -> Vec<Reply<Record>> {
        self.ask_all("record\n", |bytes| record::parse_bare::<Record>(bytes)?.checked())
    }

    fn ask_all<T>(&self, request: &str, parse: fn(&[u8]) -> Result<T, FormatError>) -> Vec<Reply<T>>
    where
        T: DeserializeOwned + Send,
    {
        let ask = |found: &Found| {
            let (pid, socket) = match self.connect(found) {
                Ok(connected) => connected?,
                Err(error) => return Some(Reply { pid: found.pid, answer: Err(error) }),
            };
            match self.converse(socket, request) {
                // It has just closed.
                Ok(bytes) if bytes.is_empty() => None,
                Err(AskError::System(error)) if has_gone(&error) => None,
                bytes => Some(Reply { pid, answer: bytes.and_then(|bytes| Ok(parse(&bytes)?)) }),
            }
        };
        let mut replies = Vec::new();
        for batch in self.find().chunks(AT_ONCE) {
            thread::scope(|scope| {
                // A thread of its own also keeps a change of namespace from the caller.
                let threads: Vec<_> = batch.iter().map(|found| scope.spawn(|| ask(found))).collect();
                replies.extend(threads.into_iter().filter_map(|thread| thread.join().ok()?));
            });
        }
        replies.sort_by_key(|reply| reply.pid);
        replies
    }

    fn find(&self) -> Vec<Found> {
        let namespace = |process: &str| fs::metadata(format!("/proc/{process}/ns/net")).map(|file| file.ino()).ok();
        let own = namespace("thread-self");
        let listed = || fs::read_dir("/proc").into_iter().flatten().flatten();
        let processes = match self.pids.is_empty() {
            true if geteuid().is_root() => {
                listed().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
            }
            _ => self.pids.clone(),
        };
        let mut namespaces = BTreeMap::from([(own, None)]);
        for pid in processes {
            if let Some(other) = namespace(&pid.to_string()) {
                namespaces.entry(Some(other)).or_insert(Some(pid));
            }
        }
        let wanted: Vec<u32> = self.pids.iter().filter_map(|&pid| own_number(pid)).collect();
        let sockets = namespaces.into_values().flat_map(|enter| {
            let process = enter.map_or("thread-self".into(), |pid| pid.to_string());
            let table = fs::read(format!("/proc/{process}/net/unix")).unwrap_or_default();
            listeners(&String::from_utf8_lossy(&table)).into_iter().map(move |(name, pid)| Found { name, enter, pid })
        });
        sockets.filter(|found| self.pids.is_empty() || wanted.contains(&found.pid)).collect()
    }

    /// `None` for a socket that has gone, or is not one to ask.
    fn connect(&self, found: &Found) -> Result<Option<(u32, UnixStream)>, AskError> {
        let enter = |pid| Ok(setns(File::open(format!("/proc/{pid}/ns/net"))?, CloneFlags::CLONE_NEWNET)?);
        let connected = found
            .enter
            .map_or(Ok(()), enter)
            .and_then(|()| mio::net::UnixStream::connect_addr(&SocketAddr::from_abstract_name(&found.name)?));
        let socket: UnixStream = match connected {
            Ok(socket) => socket.into(),
            Err(error) if has_gone(&error) => return Ok(None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(AskError::Silent),
            Err(error) => return Err(error.into()),
        };
        let owner = credentials(&socket)?;
        let pid = owner.pid() as u32;
        // A forked child holds the socket open after its parent's death, and nobody answers there.
        let lives = pid == 0 || fs::exists(format!("/proc/{pid}")).unwrap_or(true);
        let is_ours = geteuid().is_root() || owner.uid() == geteuid().as_raw();
        let is_wanted = self.pids.is_empty() || self.pids.contains(&pid);
        Ok((lives && is_ours && is_wanted).then_some((if pid == 0 { found.pid } else { pid }, socket)))
    }

    fn converse(&self, mut socket: UnixStream, request: &str) -> Result<Vec<u8>, AskError> {
        let deadline = Instant::now() + self.patience;
        socket.write_all(request.as_bytes())?;
        socket.set_nonblocking(false)?;
        let (mut reply, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
        while (reply.len() as u64) < SIZE_MAX {
            let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
            socket.set_read_timeout(Some(left.ok_or(AskError::Silent)?))?;
            match socket.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => reply.extend(&buffer[..count]),
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(reply)
    }
}

fn has_gone(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | NotFound)
}

/// A process's number inside its container.
fn own_number(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let numbers = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    numbers.map_or(Some(pid), |numbers| numbers.split_whitespace().last()?.parse().ok())
}

/// braid's names in `/proc/net/unix`, each with the process in it. Accepted connections repeat their listener's name.
fn listeners(table: &str) -> BTreeMap<String, u32> {
    let listener = |line: &str| {
        let name = line.split_whitespace().nth(7)?.strip_prefix('@')?;
        Some((name.to_owned(), name.strip_prefix(PREFIX)?.split_once('/')?.0.parse().ok()?))
    };
    table.lines().filter_map(listener).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_braids_sockets_is_found_once() {
        let row = |path| format!("0000000000000000: 00000002 00000000 00010000 0001 01  4711 {path}\n");
        let names =
            ["@braid/observe/7/ab", "@braid/observe/7/ab", "/braid/observe/8/cd", "@braid/observe/x/", "@other", ""];
        assert_eq!(listeners(&names.map(row).concat()), BTreeMap::from([("braid/observe/7/ab".into(), 7)]));
    }
}
