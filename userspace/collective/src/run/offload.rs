//! The local steps of a plan whose buffers are on a device. They keep no order but that of their spans.

use std::collections::VecDeque;
use std::ops::Range;

use super::memory::Memory;
use crate::accelerator::{Accelerator, Arithmetic, Job};
use crate::element::{DataType, ReduceOp};
use crate::error::Error;
use crate::schedule::{Action, Buffer, Span, Step};

pub(crate) struct Offload<'a> {
    pub accelerator: &'a mut dyn Accelerator,
    pub inputs: &'a [Range<u64>],
    pub output: Range<u64>,
    pub scratch: Range<u64>,
    pub reduction: (DataType, ReduceOp),
    /// Steps that nothing blocks.
    pub ready: VecDeque<usize>,
    /// Each step that the device has, with its job's number.
    pub running: VecDeque<(usize, u64)>,
}

impl Offload<'_> {
    pub(super) fn is_busy(&self) -> bool {
        !self.ready.is_empty() || !self.running.is_empty()
    }

    pub(super) fn start(&mut self, steps: &[Step], memory: &Memory) {
        while let Some(index) = self.ready.pop_front() {
            let (step, from) = (steps[index], steps[index].source().expect("a local step reads"));
            let arithmetic = match step.action {
                Action::Combine(_, counts) => Arithmetic::Combine(counts),
                Action::Fold(_) => Arithmetic::Fold((from.len / step.span.len) as u32),
                _ => Arithmetic::Copy,
            };
            let [from, to] = [from, step.span].map(|span| self.address(span, memory));
            let (job, (data_type, op)) = (Job { arithmetic, from, to, len: step.span.len }, self.reduction);
            self.running.push_back((index, self.accelerator.start(job, data_type, op)));
        }
    }

    pub(super) fn next_ended(&mut self) -> Result<Option<usize>, Error> {
        let ended = self.accelerator.ended().map_err(Error::Aborted)?;
        Ok(self.running.pop_front_if(|(_, number)| *number <= ended).map(|(index, _)| index))
    }

    fn address(&self, span: Span, memory: &Memory) -> u64 {
        let buffer = match span.buffer {
            Buffer::DeviceInput(index) => &self.inputs[index],
            Buffer::DeviceOutput => &self.output,
            Buffer::DeviceScratch => &self.scratch,
            _ => return memory.address(span),
        };
        assert!(buffer.start + span.end() as u64 <= buffer.end, "a span lies within its buffer");
        buffer.start + span.start as u64
    }
}

impl Drop for Offload<'_> {
    /// The borrow of the host's buffers ends here, so the device must let go of them.
    fn drop(&mut self) {
        while !self.running.is_empty() && self.next_ended().is_ok() {
            std::thread::yield_now();
        }
    }
}
