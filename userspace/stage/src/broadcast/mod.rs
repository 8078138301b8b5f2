//! A file or a tree from rank 0 to the other ranks, along a chain, so that no host sends or receives a byte twice.
//!
//! Rank 0 cuts the tree into batches, and offers each as a list of pieces with their digests (`sender`). Each rank
//! looks for them on its disk and asks for those that it, or a rank after it, lacks (`receiver`). Many batches are
//! under way at once. This file has the steps that come before and after that.

mod control;
mod destination;
mod failure;
mod footprint;
mod hop;
mod identity;
mod inventory;
mod offer;
mod overlap;
mod receiver;
mod relay;
mod sender;
#[cfg(test)]
mod tests;
mod writer;

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use braid::{Group, Rank};
use braid_collective::Communicator;
use braid_config::ConfigExt;
use serde::{Deserialize, Serialize};

use self::control::{Outline, PROTOCOL, Place, channel, hear, tell};
use self::destination::Destination;
use self::failure::{Failure, stopped};
use self::footprint::Listing;
use self::hop::{Downstream, Upstream};
#[cfg(fuzzing)]
pub(crate) use self::offer::Decoder;
use self::offer::PERMISSIONS;
use crate::error::{Error, OnFile, Result, shown};
use crate::name::Name;
use crate::walk::{Found, walk};

/// Measuring the network takes about as long as a bad order loses on this many bytes, on the lab's fabric.
const SURVEYS_ABOVE: u64 = 32 << 20;
/// Every ring of fewer hosts has the same hops.
const SURVEYS_FROM_HOSTS: usize = 4;
/// Ignored entries that get a warning each.
const WARNINGS_MAX: u64 = 10;

/// How far this rank has come, for another thread to read.
#[derive(Debug, Default)]
pub struct Progress {
    total: OnceLock<u64>,
    done: AtomicU64,
    on_begin: Option<fn()>,
}

impl Progress {
    /// Has [`broadcast`] call `on_begin` when this rank's part begins: after the network is measured, and before any
    /// file is read or written.
    pub fn calling(on_begin: fn()) -> Self {
        Self { on_begin: Some(on_begin), ..Self::default() }
    }

    /// Bytes that were copied or found in place, and bytes in all. `None` until this rank's part begins.
    pub fn bytes(&self) -> Option<(u64, u64)> {
        Some((self.done.load(Ordering::Relaxed), *self.total.get()?))
    }

    fn begin(&self, total: u64) {
        self.on_begin.inspect(|on_begin| on_begin());
        self.total.get_or_init(|| total);
    }

    fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Ordering::Relaxed);
    }
}

/// What was done at one destination, or at all of them together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub files_written: u64,
    /// Files that were there already.
    pub files_skipped: u64,
    pub bytes_received: u64,
    /// Bytes that were there already, in whole files, older versions or partial files.
    pub bytes_reused: u64,
}

/// The same on every rank. Its fields are those of `braid stage --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub files: u64,
    pub bytes: u64,
    /// Entries of the source that are neither files nor directories, or have a reserved name.
    pub ignored: u64,
    /// Rank 0, and then a rank for each destination, in the order that the data took.
    pub chain: Vec<usize>,
    /// By rank 0.
    pub bytes_sent: u64,
    #[serde(flatten)]
    pub receipts: Receipt,
    /// From when the ranks had met until every file was on every disk.
    pub seconds: f64,
}

/// Copies `source` on rank 0 to `destination` on the others, in the class of the group's endpoint. Every rank must call
/// it, once. If any rank fails they all do, with its cause, and the endpoint is aborted.
pub fn broadcast(group: &Group, source: &Path, destination: &Path, progress: &Progress) -> Result<Summary> {
    // It lasts until the ranks have parted, since dropping it ends a slower rank's survey.
    let mut communicator = Communicator::new(group.clone());
    let failure = Failure::new(group);
    let summary = failure.guard(|| match group.rank() {
        Rank(0) => lead(&mut communicator, source, progress, &failure),
        _ => follow(&mut communicator, destination, progress, &failure),
    });
    summary.ok_or_else(|| failure.into_first().unwrap_or_else(stopped))
}

fn lead(communicator: &mut Communicator, source: &Path, progress: &Progress, failure: &Failure) -> Result<Summary> {
    let (group, started) = (&communicator.group().clone(), Instant::now());
    let others = || 1..group.world();
    // Nothing can fail before this, since only a rank that is connected can be told why.
    let protocols = others().map(|rank| hear(group, rank)).collect::<Result<Vec<u32>>>()?;
    if let Some((rank, theirs)) = others().zip(protocols).find(|&(_, theirs)| theirs != PROTOCOL) {
        let text = format!("rank {rank} stages by protocol {theirs} and rank 0 by {PROTOCOL}");
        return Err(Error::Refused(format!("{text}; run the same release on every host")));
    }
    let (outline, mut summary, listing) = outline(group, source)?;
    others().try_for_each(|rank| tell(group, rank, &outline).map(drop))?;
    overlap::rule_out(group, source, &listing)?;
    drop(listing);
    let writes = others().map(|rank| hear(group, rank)).collect::<Result<Vec<bool>>>()?;
    let mut ring = ring(communicator, &outline)?;
    let own = ring.iter().position(|&rank| rank == 0).expect("a ring has every rank");
    ring.rotate_left(own);
    ring.retain(|&rank| rank == 0 || writes[rank - 1]);
    for at in 1..ring.len() {
        drop(tell(group, ring[at], &Place { previous: ring[at - 1], next: ring.get(at + 1).copied() })?);
    }

    if let Some(&first) = ring.get(1) {
        progress.begin(outline.bytes);
        let (file, next) = (file_name(&outline)?, Downstream(channel(group, first)?));
        let sent = sender::send(source, file.as_ref(), &next, ring.len() - 1, progress, failure)?;
        (summary.files, summary.bytes, summary.bytes_sent) = (sent.files, sent.bytes, sent.wanted);
    }
    for rank in others() {
        let (receipt, total): (Receipt, _) = (hear(group, rank)?, &mut summary.receipts);
        total.files_written += receipt.files_written;
        total.files_skipped += receipt.files_skipped;
        total.bytes_received += receipt.bytes_received;
        total.bytes_reused += receipt.bytes_reused;
    }
    (summary.chain, summary.seconds) = (ring, started.elapsed().as_secs_f64());
    let farewells = others().map(|rank| tell(group, rank, &summary)).collect::<Result<Vec<_>>>()?;
    // A rank that leaves as soon as it has its summary can fail the send that brought it.
    farewells.into_iter().for_each(|farewell| drop(farewell.wait()));
    Ok(summary)
}

fn follow(communicator: &mut Communicator, path: &Path, progress: &Progress, failure: &Failure) -> Result<Summary> {
    let group = &communicator.group().clone();
    drop(tell(group, 0, &PROTOCOL)?);
    let outline: Outline = hear(group, 0)?;
    let destination = claim(group, path, &outline)?;
    drop(tell(group, 0, &destination.is_some())?);
    ring(communicator, &outline)?;
    let mut receipt = Receipt::default();
    if let Some(destination) = destination {
        let place: Place = hear(group, 0)?;
        let previous = Upstream(channel(group, place.previous)?);
        let next = place.next.map(|rank| channel(group, rank).map(Downstream)).transpose()?;
        progress.begin(outline.bytes);
        receipt = receiver::receive(&destination, &previous, next.as_ref(), progress, failure)?;
        destination.tidy()?;
    }
    drop(tell(group, 0, &receipt)?);
    hear(group, 0)
}

/// Looks through the source, so that most of what is wrong with it shows before anything is written.
fn outline(group: &Group, source: &Path) -> Result<(Outline, Summary, Listing)> {
    let (metadata, mut summary) = (fs::metadata(source).on("read", source)?, Summary::default());
    let (mut listing, links) = (Listing::default(), RefCell::new(vec![source.to_owned()]));
    let follows = |link: &Path| {
        links.borrow_mut().push(link.into());
        true
    };
    if metadata.is_dir() {
        walk(source, &follows, &mut |found| {
            match found {
                Found::File(_, file) => {
                    (summary.files, summary.bytes) = (summary.files + 1, summary.bytes + file.len())
                }
                Found::Ignored(path) => {
                    summary.ignored += 1;
                    if summary.ignored <= WARNINGS_MAX {
                        tracing::warn!("ignoring {}, which is a special file or has a reserved name", shown(&path));
                    }
                }
                Found::Directory(name, _) => listing.directories.push(name),
            }
            Ok(())
        })?;
    } else if metadata.is_file() {
        (summary.files, summary.bytes) = (1, metadata.len());
    } else {
        return Err(Error::Refused(format!("{} is neither a regular file nor a directory", shown(source))));
    }
    links.take().iter().try_for_each(|link| listing.follow(link))?;
    let addresses = (0..group.world()).filter_map(|rank| group.address(Rank(rank)));
    let hosts: HashSet<_> = addresses.map(|address| address.socket_addr().ip()).collect();
    let outline = Outline {
        run: getrandom::u64().map_err(|cause| Error::Refused(format!("cannot get a random number: {cause}")))?,
        file: source.file_name().filter(|_| metadata.is_file()).map(|name| name.as_bytes().into()),
        mode: if metadata.is_dir() { metadata.mode() } else { PERMISSIONS },
        bytes: summary.bytes,
        surveys: summary.bytes > SURVEYS_ABOVE && hosts.len() >= SURVEYS_FROM_HOSTS,
    };
    Ok((outline, summary, listing))
}

fn file_name(outline: &Outline) -> Result<Option<Name>> {
    let name = outline.file.as_deref().map(Name::new).transpose()?;
    match name {
        Some(name) if name.bytes().contains(&b'/') => Err(Error::Malformed("a lone file's name has a directory")),
        name => Ok(name),
    }
}

/// `None` if the destination is the source itself, or another rank writes to it.
fn claim(group: &Group, path: &Path, outline: &Outline) -> Result<Option<Destination>> {
    let (directory, file) = destination::resolve(path, file_name(outline)?.as_ref())?;
    if !overlap::may_write(group, &directory, file.as_ref())? {
        return Ok(None);
    }
    // The ranks of a run that has just lost one are gone within their time-out.
    let patience = group.endpoint().config().short_timeout();
    Destination::claim(directory, file, outline.mode & PERMISSIONS, outline.run, patience)
}

/// Every rank, with those of a rack together if it pays to find out which they are.
fn ring(communicator: &mut Communicator, outline: &Outline) -> Result<Vec<usize>> {
    if outline.surveys {
        communicator.measure().map_err(|error| Error::remote(&error.to_string()))?;
    }
    Ok(communicator.ring_order().iter().map(|rank| rank.0).collect())
}
