//! Operations that return at once, and that the GPU orders among a program's kernels.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;

use braid_collective::{AbortHandle, Collective, Communicator, DataType};

use crate::cuda::launch::{Launch, Launcher};
use crate::limits::DRAIN_POLL;
use crate::queue::Queue;
use crate::{DeviceRegion, Error, Gpu, Result, collective};

type Task = Box<dyn FnOnce(&mut Queue) + Send>;

/// Runs operations one after another, each after the work that was in the caller's stream when it was enqueued.
///
/// Every call to the driver is made by the caller, in the program's own order, so the program may wait for the GPU at any
/// time. Later kernels cannot be told of a failure, so an operation that fails fills its outputs with NaN, and fails its
/// communicator. A stream has a thread, and 24 MiB each of pinned and of device memory.
pub struct Stream {
    launcher: Launcher,
    queue: u64,
    tasks: Sender<Task>,
}

impl Stream {
    /// It may wait for running kernels.
    pub fn open(gpu: &Gpu) -> Result<Self> {
        let (mut queue, (tasks, given)) = (Queue::take(gpu)?, mpsc::channel::<Task>());
        let stream = Self { launcher: queue.launcher.clone(), queue: queue.address(), tasks };
        let serve = move || loop {
            match if queue.is_drained() { given.recv().map_err(Into::into) } else { given.recv_timeout(DRAIN_POLL) } {
                Ok(task) => task(&mut queue),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return queue.give_back(),
            }
        };
        let thread = thread::Builder::new().name("braid-gpu".into()).spawn(serve);
        thread.map(|_| stream).map_err(|cause| Error::Refused(format!("cannot start a thread: {cause}")))
    }

    /// Enqueues the collective that `reserved` was [reserved](Communicator::reserve) for. Its `Progress` tells the outcome.
    ///
    /// # Safety
    /// `after` must be a live `CUstream` or `cudaStream_t` of this GPU, or 0 for the default stream.
    pub unsafe fn enqueue(
        &mut self,
        mut reserved: Communicator,
        after: usize,
        (collective, data_type): (Collective, DataType),
        inputs: Vec<DeviceRegion>,
        outputs: Vec<DeviceRegion>,
    ) -> Result<Launch> {
        let rank = reserved.group().rank();
        let is_written = match collective {
            Collective::Broadcast(root) => root != rank,
            Collective::Reduce(_, root) => root == rank,
            _ => true,
        };
        let (abort, written) = (reserved.abort_handle(), if is_written { outputs.clone() } else { Vec::new() });
        let run = move |queue: &mut Queue| {
            collective::perform(queue, &mut reserved, collective, data_type, &inputs, &outputs).inspect_err(|error| {
                // The network's part may have succeeded. A further part fails, and the call with it.
                reserved.abort(&error.to_string());
                let _ = reserved.barrier();
            })
        };
        // SAFETY: the same contract.
        unsafe { self.start(after, abort, written, run) }
    }

    /// Enqueues a copy to `to` of the bytes that `receive` waits for. `abort` is that of their communicator.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn enqueue_arrival(
        &mut self,
        abort: AbortHandle,
        after: usize,
        to: DeviceRegion,
        receive: impl FnOnce() -> Result<braid::Region> + Send + 'static,
    ) -> Result<Launch> {
        let (written, mut receive) = (vec![to.clone()], Some(receive));
        let run = move |queue: &mut Queue| {
            let arrived = receive.take().expect("a task runs once")()?;
            queue.upload(to.address(), &arrived[..arrived.len().min(to.len())])
        };
        // SAFETY: the same contract.
        unsafe { self.start(after, abort, written, run) }
    }

    /// `run` is dropped, which ends its call, once the GPU has done all that it asked or the failure is known.
    unsafe fn start(
        &mut self,
        after: usize,
        abort: AbortHandle,
        written: Vec<DeviceRegion>,
        mut run: impl FnMut(&mut Queue) -> Result<()> + Send + 'static,
    ) -> Result<Launch> {
        // SAFETY: the caller vouches for the stream, and the task below ends this launch.
        let launch = unsafe { self.launcher.follow(after).and_then(|()| self.launcher.launch(self.queue)) };
        let launch = launch.inspect_err(|error| abort.abort(&error.to_string()))?;
        let task = move |queue: &mut Queue| {
            let outcome = queue.begin(|| collective::ensure_open(&abort)).and_then(|()| {
                let outcome = catch_unwind(AssertUnwindSafe(|| run(queue)));
                let panicked = |_| Err(Error::Refused("an operation on a GPU panicked; please report this".into()));
                outcome.unwrap_or_else(panicked).and(queue.wait(queue.last()))
            });
            if let Err(error) = &outcome {
                tracing::error!("an operation on a GPU failed, so its outputs are filled with NaN: {error}");
                abort.abort(&error.to_string());
            }
            queue.end(if outcome.is_ok() { Vec::new() } else { written });
        };
        self.tasks.send(Box::new(task)).expect("the thread outlives its sender");
        Ok(launch)
    }
}
