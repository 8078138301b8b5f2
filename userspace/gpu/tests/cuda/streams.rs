//! Enqueued collectives. Nothing here waits on the host between a kernel and the operation that depends on it.
#![allow(unsafe_code)]

use std::time::Duration;

use braid_collective::{Collective, Communicator, DataType, Progress, ReduceOp};
use braid_gpu::{DeviceRegion, Launch, Stream};

use crate::application::Application;
use crate::loopback::{groups, until};
use crate::on_gpu::{gpu, holding};

const COUNT: usize = 100_000;
/// Long enough for whatever lacks a dependency to go ahead. A sound run passes however long this really is.
const HEAD_START: Duration = Duration::from_millis(300);

fn all(value: f32) -> Vec<u8> {
    value.to_ne_bytes().repeat(COUNT)
}

fn sum(stream: &mut Stream, on: &Communicator, after: &Application, buffer: &DeviceRegion) -> (Launch, Progress) {
    let what = Collective::AllReduce(ReduceOp::Sum);
    let (reserved, progress) = on.reserve(what, buffer.len());
    // SAFETY: the stream is never destroyed.
    let launch =
        unsafe { stream.enqueue(reserved, after.stream(), (what, DataType::F32), Vec::new(), vec![buffer.clone()]) };
    (launch.unwrap(), progress)
}

/// A rank on the GPU, and one on the host that the test moves by hand.
fn pair() -> [Communicator; 2] {
    let groups = groups(2);
    [0, 1].map(|rank| Communicator::on_channel(groups[rank].clone(), 0).unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_collective_follows_the_kernels_before_it() {
    let (gpu, application, _turn) = gpu();
    let (mut stream, [own, mut peer]) = (Stream::open(&gpu).unwrap(), pair());
    let [buffer, gradients] = [0.0, 1.0].map(|value| holding(&gpu, &all(value)));
    let spinning = application.spin();
    application.copy(&buffer, &gradients);
    let (_, progress) = sum(&mut stream, &own, &application, &buffer);
    let mut theirs = all(2.0);
    std::thread::scope(|scope| {
        scope.spawn(|| peer.all_reduce_in_place(&mut theirs, DataType::F32, ReduceOp::Sum).unwrap());
        progress.wait_for(HEAD_START);
        drop(spinning);
    });
    until(|| progress.is_done());
    assert!(theirs == all(3.0), "it read the buffer too soon");
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_kernels_after_a_collective_follow_it_and_the_host_does_not() {
    let (gpu, application, _turn) = gpu();
    let (mut stream, [own, mut peer]) = (Stream::open(&gpu).unwrap(), pair());
    let [buffer, weights] = [1.0, 0.0].map(|value| holding(&gpu, &all(value)));
    let (launch, progress) = sum(&mut stream, &own, &application, &buffer);
    // SAFETY: the stream is never destroyed.
    unsafe { launch.precede(application.stream()) }.unwrap();
    application.copy(&weights, &buffer);
    assert!(!progress.wait_for(HEAD_START));
    std::thread::scope(|scope| {
        scope.spawn(|| peer.all_reduce_in_place(&mut all(2.0), DataType::F32, ReduceOp::Sum).unwrap());
        application.synchronise();
    });
    assert!(application.read(&weights) == all(3.0), "the result was read too soon");
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_time_out_lets_the_stream_go_on_with_nan_in_every_queued_output() {
    let (gpu, application, _turn) = gpu();
    let (mut stream, [mut own, _peer]) = (Stream::open(&gpu).unwrap(), pair());
    own.set_timeout(Some(Duration::from_millis(100)));
    // More than the kernel's queue has room for.
    let buffers: Vec<_> = (0..80).map(|_| holding(&gpu, &all(1.0))).collect();
    let enqueued: Vec<_> = buffers.iter().map(|buffer| sum(&mut stream, &own, &application, buffer)).collect();
    // SAFETY: the stream is never destroyed.
    unsafe { enqueued[79].0.precede(application.stream()) }.unwrap();
    application.synchronise();
    assert!(buffers.iter().all(|buffer| application.read(buffer).iter().all(|&byte| byte == 0xff)));
    until(|| enqueued.iter().all(|(_, progress)| progress.is_done()));
    assert!(enqueued.iter().all(|(_, progress)| progress.failure().unwrap().to_string().contains("never arrived")));
}
