//! A rank in the chain. Its disk is left to threads of their own, so that the network never waits for a hash or a flush:
//! one looks for the offered pieces, one verifies and writes those that come, and several flush and rename.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};
use std::thread;

use braid::Region;
use braid_fork::lock;

use super::destination::Destination;
use super::failure::{Failure, stopped};
use super::hop::{self, Downstream, Upstream};
use super::inventory::{Held, Inventory, Step};
use super::offer::Item;
use super::relay::{Disk, Plan, Relay};
use super::writer::{Whole, Writer};
use super::{Progress, Receipt};
use crate::error::Result;
use crate::waker::Waker;

/// Flushes that wait together share a commit of the journal, which is what limits small files.
const COMMITTERS: usize = 16;
/// Whole files that wait for a committer. Each has a descriptor, of the 1,024 that a process usually gets.
const UNCOMMITTED: usize = 128;

pub(super) fn receive(
    destination: &Destination,
    previous: &Upstream,
    next: Option<&Downstream>,
    progress: &Progress,
    failure: &Failure,
) -> Result<Receipt> {
    let ((to_check, offers), (plans, checked)) = (channel(), channel());
    let ((to_write, batches), (onward, written)) = (channel(), channel());
    let (whole, to_commit) = sync_channel(UNCOMMITTED);
    let (to_commit, waker) = (Mutex::new(to_commit), &Waker::new(failure.endpoint()));
    let writing = thread::scope(|scope| {
        scope.spawn(move || failure.guard(|| check(&offers, destination, &plans, waker)));
        let writing = scope.spawn(move || {
            let mut writer = Writer::new(destination, whole);
            failure.guard(|| write(&batches, &mut writer, &onward, waker, progress));
            writer.finish()
        });
        for _ in 0..COMMITTERS {
            scope.spawn(|| commit(&to_commit, destination, failure));
        }
        let mut relay = Relay::new(previous, next, Disk { to_check, checked, to_write, written });
        failure.guard(|| relay.run(waker, failure));
        drop(relay);
        writing.join()
    });
    failure.check()?;
    let (receipt, changed_directories) = writing.or(Err(stopped()))?;
    changed_directories.iter().try_for_each(|directory| destination.sync_directory(directory))?;
    Ok(receipt)
}

fn check(offers: &Receiver<Vec<Item>>, destination: &Destination, plans: &Sender<Plan>, waker: &Waker) -> Result<()> {
    let mut inventory = Inventory::new(destination);
    for items in offers {
        let steps = inventory.check(items)?;
        let piece = |step: &Step| match *step {
            Step::Piece { len, held, .. } => Some((len, held == Held::Nowhere)),
            Step::Begin { .. } => None,
        };
        let (lens, wanted): (Vec<_>, _) = steps.iter().filter_map(piece).unzip();
        plans.send(Plan { wanted_further: vec![false; lens.len()], steps, lens, wanted }).or(Err(stopped()))?;
        waker.ring();
    }
    Ok(())
}

fn write(
    batches: &Receiver<(Region, Plan)>,
    writer: &mut Writer,
    onward: &Sender<Region>,
    waker: &Waker,
    progress: &Progress,
) -> Result<()> {
    for (data, Plan { steps, lens, wanted, wanted_further }) in batches {
        writer.write(steps, &hop::split(&data, &lens, &wanted))?;
        progress.advance(lens.iter().sum::<usize>() as u64);
        onward.send(hop::narrow(data, &lens, &wanted, &wanted_further)).or(Err(stopped()))?;
        waker.ring();
    }
    Ok(())
}

/// Goes on after a failure: the files that it is given are whole and verified, whatever becomes of the rest.
fn commit(files: &Mutex<Receiver<Whole>>, destination: &Destination, failure: &Failure) {
    let next = || lock(files).recv().ok();
    while let Some(file) = next() {
        failure.guard(|| file.commit(destination));
    }
}
