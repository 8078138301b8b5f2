//! The reductions on a device's buffers. They send what the host's would, so ranks of both kinds can meet.

use std::ops::Range;

use super::{Call, ensure_equal, whole_elements};
use crate::accelerator::OnDevice;
use crate::element::DataType;
use crate::error::Error;
use crate::operation::Collective;
use crate::reduce::Reduction;
use crate::run::{Buffers, Offload, Payload};
use crate::schedule::Task;

/// Each buffer's copy begins on a cache line.
const ALIGNMENT: usize = 64;

impl Call {
    pub async fn perform_on(
        &mut self,
        collective: Collective,
        data_type: DataType,
        device: OnDevice<'_>,
    ) -> Result<(), Error> {
        self.element = data_type.size();
        let outcome = async {
            self.runner.turn().await?;
            self.reduce_on(collective, data_type, device).await?;
            self.runner.check_threads().await
        };
        let outcome = outcome.await;
        self.runner.conclude(outcome)
    }

    async fn reduce_on(
        &mut self,
        collective: Collective,
        data_type: DataType,
        device: OnDevice<'_>,
    ) -> Result<(), Error> {
        let OnDevice { accelerator, inputs, output, scratch, host } = device;
        let (allocation, mut rest) = (host.allocation(), &mut **host);
        let mut copy_of = |buffer: &Range<u64>| {
            let len = (buffer.end - buffer.start) as usize;
            &mut rest.split_off_mut(..len.next_multiple_of(ALIGNMENT)).expect("the host has room")[..len]
        };
        let (sums, blocks) = (copy_of(&output), inputs.iter().map(|input| &*copy_of(input)).collect::<Vec<_>>());
        let (kind, mut len, mut lens) = (collective.kind(), whole_elements(sums, data_type)?, Vec::new());
        let mut signature = self.signature(kind, data_type);
        let (op, task) = match collective {
            Collective::AllReduce(op) => (op, Task::AllReduce { len }),
            Collective::Reduce(op, root) => {
                signature = self.rooted(signature, root)?;
                (op, Task::Reduce { len, root })
            }
            Collective::ReduceScatter(op) => {
                lens = self.block_lens(&blocks, data_type)?;
                let (own, in_place) = (self.rank().0, lens[self.rank().0] == 0);
                ensure_equal(if in_place { len } else { lens[own] }, len)?;
                lens[own] = len;
                len = lens.iter().sum();
                (op, Task::ReduceScatter { lens: lens.clone(), in_place })
            }
            _ => return Err(Error::Invalid(format!("{} is no reduction", kind.name()))),
        };
        let signature = signature.sized(len).reducing(op);
        let rounds = Reduction::of(data_type, op)?.fold.is_some() && !matches!(task, Task::Reduce { .. });
        let algorithm = self.choose(kind, signature, len, rounds).await?;
        let payload = if lens.is_empty() { Payload::None } else { Payload::BlockLens(&lens) };
        let (signature, plan) = self.plan(signature, (task, algorithm), &payload, true);
        if plan.scratch_len > rest.len().min((scratch.end - scratch.start) as usize) {
            return Err(Error::Invalid(format!("the device must give {} bytes of scratch memory", plan.scratch_len)));
        }
        let (reduction, (ready, running)) = ((data_type, op), Default::default());
        let offload = Offload { accelerator, inputs, output, scratch, reduction, ready, running };
        let buffers = Buffers { inputs: &blocks, outputs: &mut [sums], reduction: None };
        self.runner
            .run_in(signature, payload, &plan, buffers, (&mut rest[..plan.scratch_len], allocation), Some(offload))
            .await
    }
}
