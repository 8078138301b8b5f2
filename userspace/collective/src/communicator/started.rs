//! The collectives that do not block.

use std::sync::{Arc, Mutex};
use std::thread;

use braid::{EAGER_MAX, Region};
use braid_fork::lock;

use super::Communicator;
use crate::error::Error;
use crate::operation::{Collective, Operation};
use crate::run::Task;
use crate::work::{Progress, Work};

impl Communicator {
    /// Starts a collective, which goes on with no further call. Every rank must start the same ones in the same order.
    ///
    /// Up to 64 run at once, and end in any order. A large one starts as the last of like size nears its end, and a
    /// much smaller one does not wait for it.
    pub fn start(&self, operation: Operation) -> Work {
        let work = self.start_attended(operation);
        self.shared.tasks.hand_over();
        work
    }

    /// Like [`start`](Self::start), for a caller that waits at once. That saves waking a thread, but the collective may
    /// make no progress until then.
    pub fn start_attended(&self, mut operation: Operation) -> Work {
        let Operation { collective, data_type, ref inputs, ref outputs } = operation;
        let len = collective.size(
            self.group().rank(),
            inputs.iter().map(|it| it.len()),
            outputs.iter().map(|it| it.len()).sum(),
        );
        self.ensure_thread();
        let returned = Arc::new(Mutex::new(None));
        let progress = self.shared.tasks.add(&self.shared.members, || {
            let (mut call, returned) = (self.number(collective.kind(), len), returned.clone());
            let large = operation.inputs.iter().chain(&operation.outputs).filter(|it| it.len() > EAGER_MAX);
            call.runner.allocations.extend(large.filter_map(Region::allocation));
            let progress = Progress::of(&call.runner);
            let task: Task = Box::pin(async move {
                let inputs: Vec<&[u8]> = operation.inputs.iter().map(|input| &**input).collect();
                let mut outputs: Vec<&mut [u8]> = operation.outputs.iter_mut().map(|output| &mut **output).collect();
                // The call keeps its outcome, and ends with it when it is dropped.
                let _ = call.perform(collective, data_type, &inputs, &mut outputs).await;
                call.runner.allocations.clear();
                *lock(&returned) = Some(operation);
                drop((returned, call));
            });
            (task, progress)
        });
        Work::new(progress, returned)
    }

    /// Gives a collective of this [`size`](Collective::size) its place in the order now, for a thread that has copies to
    /// make first. The blocking calls of the result are that collective, or its parts, and dropping the result ends it.
    pub fn reserve(&self, collective: Collective, size: usize) -> (Self, Progress) {
        let call = self.number(collective.kind(), size);
        let progress = Progress::of(&call.runner);
        let mut reserved =
            Self::sharing(self.shared.clone(), self.planner.clone(), self.messenger(), self.settings.clone());
        (reserved.reserved, reserved.is_original) = (Some(call), false);
        (reserved, progress)
    }

    /// How many collectives have been started or reserved, blocking ones included.
    pub fn started(&self) -> u64 {
        lock(&self.shared.queue).last
    }

    fn ensure_thread(&self) {
        assert!(self.is_original, "a reserved collective is run by blocking calls");
        self.thread.get_or_init(|| {
            let shared = self.shared.clone();
            let thread = thread::Builder::new().name("braid-calls".into());
            let refused =
                |cause| drop(self.shared.members.fail(Error::Aborted(format!("cannot start a thread: {cause}"))));
            thread.spawn(move || shared.tasks.serve(&shared.members)).map_err(refused).ok()
        });
    }
}
