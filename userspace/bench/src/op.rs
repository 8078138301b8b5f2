//! The operations, and what a size and a bandwidth mean for each. The collectives follow nccl-tests.

use std::str::FromStr;

use braid_collective::Algorithm;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Pingpong,
    Stream,
    Incast,
    Allreduce,
    Alltoall,
    Allgather,
    Reducescatter,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
}

impl Op {
    pub const ALL: [Self; 11] = [
        Self::Pingpong,
        Self::Stream,
        Self::Incast,
        Self::Allreduce,
        Self::Alltoall,
        Self::Allgather,
        Self::Reducescatter,
        Self::Broadcast,
        Self::Reduce,
        Self::Gather,
        Self::Scatter,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pingpong => "pingpong",
            Self::Stream => "stream",
            Self::Incast => "incast",
            Self::Allreduce => "allreduce",
            Self::Alltoall => "alltoall",
            Self::Allgather => "allgather",
            Self::Reducescatter => "reducescatter",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
        }
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::Allreduce | Self::Reducescatter | Self::Reduce)
    }

    /// Whether it has several algorithms, which measurements choose among.
    pub fn has_choice(self) -> bool {
        self.algorithms().len() > 1
    }

    pub fn algorithms(self) -> &'static [Algorithm] {
        match self {
            Self::Pingpong | Self::Stream | Self::Incast => &[],
            Self::Allreduce => Algorithm::FOR_ALL_REDUCE,
            Self::Allgather => Algorithm::FOR_ALL_GATHER,
            Self::Reducescatter => Algorithm::FOR_REDUCE_SCATTER,
            Self::Broadcast | Self::Reduce => Algorithm::FOR_BROADCAST_AND_REDUCE,
            Self::Alltoall | Self::Gather | Self::Scatter => &[Algorithm::Direct],
        }
    }

    pub fn default_sizes(self) -> &'static [usize] {
        match self {
            Self::Pingpong => &[8, 64, KIB, 32 * KIB],
            Self::Stream => &[4 * KIB, 64 * KIB, MIB],
            Self::Incast => &[64 * KIB, MIB],
            Self::Allreduce | Self::Broadcast | Self::Reduce => &[8, KIB, 32 * KIB, MIB, 4 * MIB],
            _ => &[4 * KIB, 32 * KIB, MIB, 4 * MIB],
        }
    }

    /// Enough to move 32 MiB, which is under a second at 400 Mb/s, within bounds that keep tiny sizes as quick.
    pub fn default_iters(self, bytes: usize, world: usize) -> usize {
        let (moved, most) = match self {
            Self::Pingpong => (bytes.saturating_mul(2), 5_000),
            Self::Stream => (bytes, 50_000),
            Self::Incast => (bytes.saturating_mul(world - 1), 200),
            _ => (bytes.saturating_mul(2), 200),
        };
        (32 * MIB / moved.max(1)).clamp(5, most)
    }

    /// Sizes are rounded down to a multiple of this.
    pub fn granule(self, world: usize, element: usize) -> usize {
        match self {
            Self::Allreduce | Self::Broadcast | Self::Reduce => element,
            Self::Allgather | Self::Reducescatter | Self::Alltoall | Self::Gather | Self::Scatter => world * element,
            Self::Pingpong | Self::Stream | Self::Incast => 1,
        }
    }

    /// `algbw` and `busbw`, in Gb/s, for an iteration that takes `seconds`.
    pub fn bandwidths(self, bytes: usize, world: usize, seconds: f64) -> (f64, f64) {
        let (world, others) = (world as f64, world as f64 - 1.0);
        let (copies, bus_factor) = match self {
            // A round trip carries the message twice.
            Self::Pingpong => (2.0, 1.0),
            Self::Stream | Self::Broadcast | Self::Reduce => (1.0, 1.0),
            Self::Incast => (others, 1.0),
            Self::Allreduce => (1.0, 2.0 * others / world),
            Self::Allgather | Self::Reducescatter | Self::Alltoall | Self::Gather | Self::Scatter => {
                (1.0, others / world)
            }
        };
        let algbw = if seconds > 0.0 { copies * bytes as f64 * 8e-9 / seconds } else { 0.0 };
        (algbw, algbw * bus_factor)
    }
}

impl FromStr for Op {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|op| op.name() == name)
            .ok_or_else(|| format!("no such operation; choose from {}", Self::ALL.map(Self::name).join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bandwidths_follow_nccl_tests() {
        // 125 MB in one second is 1 Gb/s.
        let (whole, blocks) = ((1.0, 1.0), (1.0, 0.75));
        let expected =
            [(2.0, 2.0), whole, (3.0, 3.0), (1.0, 1.5), blocks, blocks, blocks, whole, whole, blocks, blocks];
        for (op, expected) in Op::ALL.into_iter().zip(expected) {
            let (algbw, busbw) = op.bandwidths(125_000_000, 4, 1.0);
            assert!((algbw - expected.0).abs() < 1e-9 && (busbw - expected.1).abs() < 1e-9, "{op:?}: {algbw} {busbw}");
        }
    }
}
