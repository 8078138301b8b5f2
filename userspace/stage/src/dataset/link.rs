//! One process's connection to the server.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use braid::{Channel, Config, Endpoint, Region, Transfer};
use braid_config::{ConfigExt, Keyring};
use braid_control::{Connection, Error as ControlError};
use braid_fork::lock;

use super::message::{self, BLOCK, CAUSE_MAX, CHANNEL, LIST_MAX, PROTOCOL, REQUEST_TAG, Request};
use super::waiter::Waiter;
use crate::dataset::known::Known;
use crate::error::{Error, Result};
use crate::name::Name;
use crate::source::Version;
use crate::wire::Reader;

/// For one call to the server's port. Any one TCP connection may be on a dead path, so a new one soon takes its place.
const CALL_LIMIT: Duration = Duration::from_secs(2);
/// Blocks that are asked for ahead. They keep the network busy while one is flushed: 85 ms at 400 Mb/s.
const AHEAD: usize = 8;
/// Each is a socket in each worker, and they carry only requests and acknowledgements.
const PATHS: usize = 16;

pub(super) struct Link {
    channel: Channel,
    tags: Mutex<Tags>,
    _endpoint: Endpoint,
}

/// The tags of replies. One whose reply was not waited for is never used again.
struct Tags {
    highest: u32,
    free: Vec<u32>,
}

impl Tags {
    fn take(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.highest += 1;
            self.highest
        })
    }
}

struct Asked {
    request: Request,
    tag: u32,
    reply: Transfer,
}

impl Link {
    /// Waits for a server to start, or for one that `was_there` to restart or be heard again.
    pub fn open(server: &str, config: &Config, was_there: bool, waiter: &Waiter) -> Result<Self> {
        let (keyring, began) = (Keyring::of(config).map_err(braid::Error::from)?, Instant::now());
        let patience = |cause: &io::Error| match cause.kind() {
            _ if !was_there => config.join_timeout,
            ErrorKind::ConnectionRefused => config.short_timeout(),
            _ => config.peer_timeout,
        };
        let stranger = || Error::Refused(format!("{server:?} is not a data set's server of this release of braid"));
        let (ip, address) = loop {
            match call(server, &keyring) {
                Ok((ip, text)) => break (ip, text.parse().map_err(|_| stranger())?),
                Err(ControlError::Foreign | ControlError::Version { .. }) => return Err(stranger()),
                Err(refusal @ (ControlError::WrongKey | ControlError::KeyRequired | ControlError::Unkeyed)) => {
                    let advice = keyring.advice("the server");
                    return Err(Error::Refused(format!("the data set's server at {server:?} {refusal}; {advice}")));
                }
                Err(ControlError::Closed(cause)) if began.elapsed() < patience(&cause) => waiter.pause()?,
                Err(ControlError::Closed(cause)) => {
                    let patience = patience(&cause);
                    let fix = "start `braid stage --serve` or a DatasetServer there, and allow that TCP port";
                    return Err(Error::Refused(format!("no answer from {server:?} in {patience:.0?}: {cause}; {fix}")));
                }
            }
        };
        let mut config = config.clone();
        (config.route_to, config.paths) = (config.route_to.or(Some(ip)), config.paths.min(PATHS));
        let endpoint = Endpoint::listen(&config)?;
        let channel = endpoint.connect_named(&address, "the data set's server")?.channel(CHANNEL);
        Ok(Self { channel, tags: Mutex::new(Tags { highest: REQUEST_TAG, free: Vec::new() }), _endpoint: endpoint })
    }

    pub fn describe(&self, name: &Name, waiter: &Waiter) -> Result<(Version, u64)> {
        self.hear(self.ask(Request::Describe(name.clone()))?, waiter, |body, _| {
            let mut reader = Reader(body);
            Ok((message::read_version(&mut reader)?, reader.u64()?))
        })
    }

    pub fn list(&self, waiter: &Waiter) -> Result<Vec<Name>> {
        self.hear(self.ask(Request::List)?, waiter, |body, tag| {
            let len = usize::try_from(Reader(body).u64()?).ok().filter(|&len| len <= LIST_MAX);
            let room = Region::zeroed(len.ok_or(Error::Malformed("the list is too long"))?)?;
            let list = waiter.finish(self.channel.recv(tag, room))?;
            list.region[..list.len].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(Name::new).collect()
        })
    }

    /// Gives each of `blocks` to `take`, in order.
    pub fn read(
        &self,
        file: &Known,
        blocks: &[u64],
        waiter: &Waiter,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let request = |&block: &u64| self.ask(Request::Read { name: file.name.clone(), version: file.version, block });
        let (mut requests, mut asked) = (blocks.iter().map(request), VecDeque::new());
        for &block in blocks {
            for request in requests.by_ref().take(AHEAD - asked.len()) {
                asked.push_back(request?);
            }
            self.hear(asked.pop_front().expect("each block is asked for"), waiter, |bytes, _| {
                match bytes.len() as u64 {
                    len if len == file.block_len(block) => take(block, bytes),
                    _ => Err(Error::Malformed("a block has the wrong length")),
                }
            })?;
        }
        Ok(())
    }

    fn tags(&self) -> MutexGuard<'_, Tags> {
        lock(&self.tags)
    }

    fn ask(&self, request: Request) -> Result<Asked> {
        let tag = self.tags().take();
        let body = if matches!(request, Request::Read { .. }) { BLOCK as usize } else { CAUSE_MAX };
        let reply = self.channel.recv(tag, Region::zeroed(1 + body)?);
        // If this fails, so does the reply.
        drop(self.channel.send(REQUEST_TAG, Region::copy_of(&request.encode(tag))?));
        Ok(Asked { request, tag, reply })
    }

    fn hear<T>(&self, asked: Asked, waiter: &Waiter, read: impl FnOnce(&[u8], u32) -> Result<T>) -> Result<T> {
        let reply = waiter.finish(asked.reply)?;
        let body = message::read_reply(&reply.region[..reply.len], &asked.request);
        let (is_refusal, outcome) = (body.is_err(), body.and_then(|body| read(body, asked.tag)));
        if is_refusal || outcome.is_ok() {
            self.tags().free.push(asked.tag);
        }
        outcome
    }
}

/// The address that answered, and the text of the server's endpoint.
fn call(server: &str, keyring: &Keyring) -> std::result::Result<(IpAddr, String), ControlError> {
    let mut outcome = Err(io::Error::other("it has no address").into());
    for address in server.to_socket_addrs()? {
        if let Err(ControlError::Closed(_)) = outcome {
            outcome = Connection::connect(address, &PROTOCOL, keyring.keys()).map_err(Into::into).and_then(
                |mut connection| {
                    connection.send(&());
                    Ok((address.ip(), connection.receive(CALL_LIMIT)?))
                },
            );
        }
    }
    outcome
}
