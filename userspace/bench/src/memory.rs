//! Refuses sizes that do not fit. Linux would grant the allocation, and kill the process when it was touched.

use std::time::Duration;

use anyhow::{Result, bail};
use braid::Rank;
use braid_collective::{DataType, ReduceOp};

use super::op::Op;
use super::plan::{Case, Plan};
use super::workload::Workload;
use super::{pingpong, stream};

pub fn ensure_room(plan: &Plan, rank: Rank) -> Result<()> {
    let available = u128::from(braid_process::available_memory());
    for case in &plan.cases {
        let needed = needed_bytes(plan, case, rank);
        if needed > available {
            let (op, bytes, needed, available) = (plan.op.name(), case.bytes, needed >> 20, available >> 20);
            bail!(
                "{op} of {bytes} bytes needs {needed} MiB of memory on rank {rank}, and {available} MiB is available; \
                 lower --sizes or --iters"
            );
        }
    }
    Ok(())
}

fn needed_bytes(plan: &Plan, case: &Case, rank: Rank) -> u128 {
    let (bytes, (input, output)) = (case.bytes as u128, Workload::new(plan, case, rank).lens());
    let buffers = match plan.op {
        Op::Pingpong => 2 * pingpong::batch_len(case) as u128 * bytes,
        Op::Stream => stream::round_len(case) as u128 * bytes,
        Op::Incast if rank == Rank(0) => (plan.world - 1) as u128 * bytes,
        // The check of `reduce` makes a copy, and so does a pre-multiplied sum of what it may not change.
        Op::Reduce => 2 * bytes,
        Op::Reducescatter if matches!(plan.choices.reduce_op, ReduceOp::PremultipliedSum(_)) => {
            2 * bytes + output as u128
        }
        _ => input as u128 + output as u128,
    };
    use DataType::*;
    let growth = match (plan.choices.reduce_op, plan.choices.data_type) {
        // An average of integers sums a wider copy.
        (ReduceOp::Average, I8 | U8) => 4,
        (ReduceOp::Average, I16 | U16 | I32 | U32 | I64 | U64) => 2,
        _ => 0,
    };
    buffers + growth * (input as u128 + output as u128) + (case.iters * size_of::<Duration>()) as u128
}
