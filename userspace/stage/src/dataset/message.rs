//! What a client asks, and what the server answers.
//!
//! A client learns the server's endpoint by an empty, sealed request to a TCP port. Each request then names the tag for
//! its reply, which is a status byte and a body.

use std::io::ErrorKind;

use braid::Region;
use braid_control::Protocol;

use crate::error::{Error, Result};
use crate::name::{NAME_MAX, Name};
use crate::source::Version;
use crate::wire::{Reader, put_name};

/// The version is that of everything in this file.
pub(super) const PROTOCOL: Protocol = Protocol { magic: *b"braid-ds", version: 3, max_request: 64, max_reply: 512 };
/// "data".
pub(super) const CHANNEL: u32 = 0x6461_7461;
pub(super) const REQUEST_TAG: u32 = 0;
pub(super) const REQUEST_MAX: usize = NAME_MAX + 64;
/// The unit of a request and of a cached range: a sample of a few hundred kilobytes costs one or two.
pub(super) const BLOCK: u64 = 512 << 10;
/// Bytes of a failure's text.
pub(super) const CAUSE_MAX: usize = 1000;
/// Bytes of a list of names: some ten million of them.
pub(super) const LIST_MAX: usize = 1 << 30;

const LIST: u8 = 0;
const DESCRIBE: u8 = 1;
const READ: u8 = 2;

const DONE: u8 = 0;
const MISSING: u8 = 1;
const CHANGED: u8 = 2;
const FAILED: u8 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Request {
    /// The reply has the list's length, and a second message on its tag has the names, each ended by a NUL.
    List,
    /// The reply has the file's version and size.
    Describe(Name),
    /// The reply has the block, unless the file is no longer at that version.
    Read { name: Name, version: Version, block: u64 },
}

impl Request {
    pub fn encode(&self, reply_tag: u32) -> Vec<u8> {
        let mut message = reply_tag.to_le_bytes().to_vec();
        match self {
            Self::List => message.push(LIST),
            Self::Describe(name) => {
                message.push(DESCRIBE);
                put_name(&mut message, name);
            }
            Self::Read { name, version, block } => {
                message.push(READ);
                put_name(&mut message, name);
                message.extend(version.0.to_le_bytes());
                message.extend(block.to_le_bytes());
            }
        }
        message
    }

    /// Reads what follows the reply's tag.
    pub fn decode(reader: &mut Reader) -> Result<Self> {
        let request = match reader.u8()? {
            LIST => Self::List,
            DESCRIBE => Self::Describe(reader.name()?),
            READ => Self::Read { name: reader.name()?, version: read_version(reader)?, block: reader.u64()? },
            _ => return Err(Error::Malformed("a request is of no known kind")),
        };
        if reader.0.is_empty() { Ok(request) } else { Err(Error::Malformed("a request is too long")) }
    }
}

pub(super) fn read_version(reader: &mut Reader) -> Result<Version> {
    Ok(Version(u128::from_le_bytes(reader.array()?)))
}

/// A reply that says all went well, with a body that `fill` writes.
pub(super) fn reply(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Region> {
    let mut reply = Region::zeroed(1 + len)?;
    reply[0] = DONE;
    fill(&mut reply[1..]).map(|()| reply)
}

pub(super) fn refusal(error: &Error) -> Result<Region> {
    let status = match error {
        Error::File { cause, .. } if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => MISSING,
        Error::Changed(_) => CHANGED,
        _ => FAILED,
    };
    let text = error.to_string();
    Ok(Region::copy_of(&[&[status], &text.as_bytes()[..text.len().min(CAUSE_MAX)]].concat())?)
}

/// The body of the reply to `request`.
pub(super) fn read_reply<'a>(reply: &'a [u8], request: &Request) -> Result<&'a [u8]> {
    let mut reader = Reader(reply);
    match (reader.u8()?, request) {
        (DONE, _) => Ok(reader.0),
        (MISSING, Request::Describe(name) | Request::Read { name, .. }) => Err(Error::NotServed(name.as_ref().into())),
        (CHANGED, Request::Describe(name) | Request::Read { name, .. }) => Err(Error::Outdated(name.as_ref().into())),
        _ => Err(Error::remote(&format!("the server failed: {}", String::from_utf8_lossy(reader.0)))),
    }
}

/// Feeds `bytes` to the parsers of this file.
#[cfg(any(test, fuzzing))]
pub(crate) fn exercise(bytes: &[u8]) {
    let _ = read_reply(bytes, &Request::List);
    let mut reader = Reader(bytes);
    if let (Ok(tag), Ok(request)) = (reader.u32(), Request::decode(&mut reader)) {
        assert_eq!(request.encode(tag), bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::mutated;

    #[test]
    fn a_damaged_request_is_refused_or_means_what_it_says() {
        let (name, mut random) = (Name::new(b"a./.b").unwrap(), fastrand::Rng::with_seed(1));
        for request in
            [Request::List, Request::Describe(name.clone()), Request::Read { name, version: Version(9), block: 3 }]
        {
            let message = request.encode(7);
            assert_eq!(Request::decode(&mut Reader(&message[4..])).unwrap(), request);
            (0..20_000).for_each(|_| exercise(&mutated(&message, &mut random)));
        }
    }
}
