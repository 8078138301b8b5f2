//! Rank 0's end of the chain. It reads each byte once, and keeps a batch until it knows who wants what of it.

use std::collections::VecDeque;
use std::mem;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use braid::{Region, Transfer};

use super::Progress;
use super::failure::{Failure, stopped};
use super::hop::{self, DEPTH, Downstream};
use super::offer::{BATCH, Header, Item, OFFER_FULL};
use crate::digest::digest;
use crate::error::{OnFile, Result};
use crate::name::Name;
use crate::source::Source;
use crate::walk::{Found, walk};

/// Bounds rank 0's memory, at a mebibyte each.
pub(super) const WINDOW_MAX: usize = 512;

/// Batches that await their wants. An offer can be held up by a batch or two of data at each hop.
fn window(receivers: usize) -> usize {
    (16 + 2 * receivers).min(WINDOW_MAX)
}

#[derive(Default)]
pub(super) struct Sent {
    pub files: u64,
    pub bytes: u64,
    /// What some rank wanted.
    pub wanted: u64,
}

struct Batch {
    offer: Vec<u8>,
    data: Region,
    filled: usize,
    lens: Vec<usize>,
}

/// Sends the tree at `source`, or else the file there under the name `file`.
pub(super) fn send(
    source: &Path,
    file: Option<&Name>,
    next: &Downstream,
    receivers: usize,
    progress: &Progress,
    failure: &Failure,
) -> Result<Sent> {
    let (offered, waiting) = sync_channel(window(receivers));
    let mut packer = Packer { next, offered, batch: Batch::new()?, sent: Sent::default() };
    let (mut sent, wanted) = thread::scope(|scope| {
        let feeder = scope.spawn(move || failure.guard(|| feed(&waiting, next, progress)));
        failure.guard(|| packer.pack(source, file));
        drop(packer.offered);
        (packer.sent, feeder.join().ok().flatten())
    });
    sent.wanted = wanted.unwrap_or(0);
    failure.check().map(|()| sent)
}

/// Returns the bytes that were wanted.
fn feed(waiting: &Receiver<Batch>, next: &Downstream, progress: &Progress) -> Result<u64> {
    let (mut sending, mut wanted) = (VecDeque::new(), 0);
    let finish = |(transfer, filled): (Transfer, usize)| -> Result<()> {
        transfer.wait()?;
        progress.advance(filled as u64);
        Ok(())
    };
    for Batch { data, filled, lens, .. } in waiting {
        let wants = hop::read_wants(next.wants(lens.len())?)?;
        let data = hop::narrow(data, &lens, &vec![true; lens.len()], &wants);
        wanted += data.len() as u64;
        sending.push_back((next.data(data), filled));
        sending.drain(..sending.len().saturating_sub(DEPTH)).try_for_each(finish)?;
    }
    sending.into_iter().try_for_each(finish)?;
    Ok(wanted)
}

impl Batch {
    fn new() -> Result<Self> {
        Ok(Self { offer: Vec::new(), data: Region::zeroed(BATCH)?, filled: 0, lens: Vec::new() })
    }
}

struct Packer<'a> {
    next: &'a Downstream,
    offered: SyncSender<Batch>,
    batch: Batch,
    sent: Sent,
}

impl Packer<'_> {
    fn pack(&mut self, source: &Path, file: Option<&Name>) -> Result<()> {
        match file {
            Some(name) => self.add_file(source, name.clone())?,
            None => walk(source, &|_| true, &mut |found| match found {
                Found::Directory(name, metadata) => self.add(&Item::Directory { name, mode: metadata.mode() }),
                Found::File(name, _) => self.add_file(&source.join(&name), name),
                Found::Ignored(_) => Ok(()),
            })?,
        }
        Item::End.encode(&mut self.batch.offer);
        self.offer()
    }

    /// A piece is offered only if the file was unchanged after it was read, so the last one vouches for them all.
    fn add_file(&mut self, path: &Path, name: Name) -> Result<()> {
        let file = Source::open(path)?;
        let (size, modified) = (file.metadata.len(), file.metadata.modified().on("examine", path)?);
        file.notice_mapped_writes();
        file.ensure_unchanged()?;
        self.add(&Item::File(Header { name, size, mode: file.metadata.mode(), modified }))?;
        let mut offset = 0;
        while offset < size {
            let Batch { data, filled, lens, .. } = &mut self.batch;
            let len = (size - offset).min((BATCH - *filled) as u64) as usize;
            let piece = &mut data[*filled..*filled + len];
            file.read(piece, offset)?;
            // A file of one piece was opened a moment ago.
            if offset > 0 && offset + len as u64 == size {
                file.revalidate()?;
            }
            let digest = digest(piece);
            lens.push(len);
            *filled += len;
            offset += len as u64;
            self.add(&Item::Piece { len, digest })?;
        }
        self.sent.files += 1;
        self.sent.bytes += size;
        Ok(())
    }

    fn add(&mut self, item: &Item) -> Result<()> {
        item.encode(&mut self.batch.offer);
        if self.batch.filled == BATCH || self.batch.offer.len() >= OFFER_FULL { self.offer() } else { Ok(()) }
    }

    fn offer(&mut self) -> Result<()> {
        let batch = mem::replace(&mut self.batch, Batch::new()?);
        self.next.offer(&batch.offer)?;
        self.offered.send(batch).or(Err(stopped()))
    }
}
