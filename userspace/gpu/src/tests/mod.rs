//! The pipeline on a test device, between real endpoints on loopback.

mod failures;
mod late_device;
#[path = "../../tests/cuda/loopback.rs"]
mod loopback;
mod pipes;

use self::late_device::TestGpu;
use self::loopback::{channel, groups, noise, until};
use crate::limits::{BOUNCE, SEGMENT};
use crate::{Buffer, Done, Pipe};

/// Written out again, since other releases rely on them.
const HEADERS: u32 = 1 << 30;
const BODIES: u32 = 1 << 31;

/// A pool that never runs out in these tests.
fn roomy(seed: u64) -> TestGpu {
    TestGpu::new(seed, 128 * SEGMENT, 4 * BOUNCE)
}

/// Both ends of a channel, and the groups that keep their endpoints open.
fn pipes() -> (Pipe, Pipe, Vec<braid::Group>) {
    let groups = groups(2);
    (Pipe::new(channel(&groups[0], 0)), Pipe::new(channel(&groups[1], 0)), groups)
}

fn host(bytes: &[u8]) -> Buffer {
    braid::Region::copy_of(bytes).unwrap().into()
}

fn contents(test: &TestGpu, done: &Done) -> Vec<u8> {
    match &done.buffer {
        Buffer::Host(region) => region.to_vec(),
        Buffer::Device(region) => test.contents(region),
    }
}

/// Advances every request until all are done.
fn settle<'a>(requests: impl IntoIterator<Item = &'a crate::Request> + Clone) {
    until(|| requests.clone().into_iter().filter(|request| !request.is_done() && !request.test()).count() == 0);
}
